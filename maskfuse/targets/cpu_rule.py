"""Which way of writing a block is fastest on ONNX Runtime's CPU provider, for each size of batch.

The numbers are where the ways' times crossed, for 8 to 256 units on one thread and on two.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import AnyCell
from maskfuse.lower import steering
from maskfuse.lower.lanes import can_use_lanes
from maskfuse.lower.lean_loop import can_project
from maskfuse.targets.base import LANES, LEAN_LOOP, NATIVE

# A cell with fewer units gains nothing from lanes.
_MIN_UNITS_FOR_LANES = 32
# Up to this many multiplications in a step, moving the steps of a batch takes a noticeable share of one row's time.
_MOST_WORK_FOR_ONE_ROW = 2**18
# Where lanes are used, they run at least the batches between these two sizes.
_LANES_FROM_ROWS = 6
_LANES_TO_ROWS = 24
# The number of lanes from each number of rows on. Each lane needs a few rows to even out their lengths. The LSTM kernel
# gives each thread an equal share of the lanes for all steps, and multiplies 4, 6 or 12 of them in one pass. The GRU
# kernel shares out nothing but its products.
_LANES_FOR_ONE_THREAD = {0: 3, 10: 4, 24: 6}
_LANES_FOR_THREADS = {0: 4, 12: 8, 60: 12, 108: 24, 228: 48, 468: 96}


@dataclass(frozen=True)
class Way:
    """One way to write a block, and the batches that it is for."""

    lowering: str
    # The smallest batch that takes this way.
    from_rows: int = 0
    # The number of lanes. None lets it grow with the batch.
    lanes: int | None = None
    # For the lean Loop; see `LeanLoops`.
    shrinks: bool = True
    hoists: bool = True


def fastest_ways(block: Block, is_one_thread: bool) -> list[Way]:
    """The ways to write a block, by rising batch. Each is the fastest from its `from_rows` up to the next way's."""
    if not block.has_native_ops:
        return [Way(LEAN_LOOP, shrinks=False), Way(LEAN_LOOP, from_rows=6), Way(LEAN_LOOP, from_rows=48, hoists=False)]
    cells = [recurrence.cell for recurrence in block.recurrences]
    widest = max(cells, key=lambda cell: cell.hidden_size)
    is_small = widest.hidden_size < _MIN_UNITS_FOR_LANES
    if is_small and _has_fast_kernel(widest) and block.mask:
        return [Way(NATIVE)]
    ways = [Way(NATIVE)]
    has_lanes = can_use_lanes(block) and not is_small
    if has_lanes:
        ways.append(Way(LANES, _first_batch_for_lanes(widest)))
    # The LSTM kernel shares all its work out among the threads, and a Loop only its products.
    skips_padding = has_lanes or not block.mask
    kernel_always_wins = _has_fast_kernel(widest) and not is_one_thread and skips_padding
    if not kernel_always_wins:
        ways.append(Way(LEAN_LOOP, _first_batch_for_loop(block, widest, has_lanes, is_one_thread)))
    return ways


def gains_from_one_row_apart(block: Block) -> bool:
    """Whether a masked block is so quick for one row that a branch for that batch alone pays."""
    if not block.mask or not block.has_native_ops:
        return False
    cells = [member.gated_cell for member in block.recurrences]
    work = sum(len(cell.gates) * cell.hidden_size * (cell.input_size + cell.hidden_size) for cell in cells)
    return work <= _MOST_WORK_FOR_ONE_ROW


def lanes_by_batch(block: Block, is_one_thread: bool) -> dict[int, int]:
    """For each of several sizes of batch, the number of lanes to use from that size on."""
    has_lstm = any(member.cell.kind == "LSTM" for member in block.recurrences)
    if has_lstm and not is_one_thread:
        return _LANES_FOR_THREADS
    return _LANES_FOR_ONE_THREAD


def _has_fast_kernel(cell: AnyCell) -> bool:
    """Whether the cell is the usual LSTM, the one cell for which ONNX Runtime's native op is fully vectorised."""
    return cell.kind == "LSTM" and cell.is_usual


def _first_batch_for_lanes(cell: AnyCell) -> int:
    # A narrow GRU needs more rows to earn back its longer resets.
    if steering.reset_leaks(cell) and cell.hidden_size < 64:
        return 3 * _LANES_FROM_ROWS
    return _LANES_FROM_ROWS


def _first_batch_for_loop(block: Block, cell: AnyCell, has_lanes: bool, is_one_thread: bool) -> int:
    """The smallest batch for which the lean Loop is the fastest way.

    A step of the Loop has a fixed cost, which it earns back on each row. A wider cell earns more on a row.
    """
    cost = _cost_of_loop_step(block, cell, has_lanes)
    if cell.kind == "LSTM" and not is_one_thread:
        cost *= 2
    gain_per_row: float = cell.hidden_size + 8
    if can_project(block):
        # An embedding that is multiplied beforehand spares the Loop the input product too.
        gain_per_feature = 3 if _has_fast_kernel(cell) else 1.5
        gain_per_row += block.recurrences[0].cell.input_size * gain_per_feature
    fewest_rows = _LANES_TO_ROWS if has_lanes else 2
    return max(fewest_rows, math.ceil(cost / gain_per_row))


def _cost_of_loop_step(block: Block, cell: AnyCell, has_lanes: bool) -> int:
    """The number of rows times units from which the lean Loop beats the native op, on one thread."""
    if cell.kind == "RNN":
        return 1600 if block.mask else 400
    if _has_fast_kernel(cell):
        return 15000 if has_lanes else 6000
    if has_lanes:
        return 5000 if cell.is_usual else 3200
    return 2400
