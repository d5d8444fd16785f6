"""Runs only the valid steps, for ONNX Runtime's CPU kernels, which multiply a row for as long as any row lasts.

Rows are sorted by length and time is cut into stretches. Each stretch runs the rows that reach it, from the states
that the stretch before left. Short stretches also keep the input projection in cache.
"""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, TensorProto, helper

from maskfuse.graph.builder import END, Builder
from maskfuse.ir.block import Block, NeededOutputs
from maskfuse.ir.recurrence import Cell
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.native import Kernel, States
from maskfuse.lower.packing import PackedSequence
from maskfuse.lower.stages import DirectionResult

INT32, INT64, FLOAT = TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT

# Costs are in multiply-adds, which hold across machines better than times would.
# Below this many a step, indexing a step costs about as much as running it.
MIN_STEP_COST = 6_000
# Starting one stretch.
STRETCH_COST = 700_000
# Handing one row's states from stretch to stretch, as a share of a step.
HANDOVER_SHARE = 0.06
# Sorting the rows and planning the stretches pays only in a batch that costs this much.
MIN_BATCH_COST = 16_000_000
# The kernel takes about as long for this many rows as for one, so dropping them saves nothing.
FREE_ROWS = 3
# Before this opset, a Loop cannot carry the list that collects the outputs.
LIST_OPSET = 13


def step_cost(cell: Cell) -> int:
    return len(cell.gates) * cell.hidden_size * (cell.input_size + cell.hidden_size)


def can_stretch(cell: Cell, needed: NeededOutputs, opset: int) -> bool:
    return step_cost(cell) >= MIN_STEP_COST and (opset >= LIST_OPSET or not needed.sequence)


def min_avoidable_steps(block: Block) -> int:
    """How many steps a batch must have beyond its free rows for stretches to pay."""
    return MIN_BATCH_COST // max(MIN_STEP_COST, *(step_cost(member.cell) for member in block.recurrences))


def is_large(packing: Compaction) -> str:
    builder = packing.builder
    avoidable = builder.op("Mul", packing.steps, builder.op("Sub", packing.rows, FREE_ROWS))
    return builder.op("Greater", avoidable, min_avoidable_steps(packing.block))


def forward_in_stretches(
    packing: Compaction, kernel: Kernel, stream: PackedSequence, initial: States, needed: NeededOutputs
) -> DirectionResult:
    builder, steps, rows, cell = packing.builder, packing.steps, packing.rows, kernel.cell
    lengths, by_length = builder.ops("TopK", 2, packing.lengths, rows)
    columns = builder.op("ScatterElements", by_length, by_length, builder.count(rows))
    # Moving whole rows between two Transposes is several times faster than a Gather along the last axis.
    index = builder.swap(builder.op("Gather", builder.swap(stream.index, 2), by_length), 2)

    span, last = _span(packing, cell), builder.op("Sub", steps, 1)
    count = builder.op("Add", builder.op("Div", last, span), 1)
    times = builder.grid(count, span)
    left = builder.op("Sub", lengths, builder.slice(times, [0], [1], [1]))
    active = builder.reduce_sum(builder.cast(builder.op("Greater", left, 0), INT64), 1, keepdims=True)
    schedule = (
        builder.op("Gather", index, builder.minimum(times, last)),
        builder.cast(builder.minimum(left, span), INT32),
        active,
    )

    zeros = builder.full(builder.concat([[1], rows, [cell.hidden_size]], 0), 0, packing.block.dtype)
    given = initial[: 1 + (cell.kind == "LSTM")]
    carried = [builder.unsqueeze(builder.op("Gather", state, by_length), 0) if state else zeros for state in given]
    if needed.sequence:
        carried.append(builder.op("SequenceConstruct", builder.squeeze(zeros, 0)))
    body = _stretch(builder.nested(), kernel, stream.table, schedule, needed, packing.block.dtype)
    results = builder.node("Loop", [builder.squeeze(count, 0), "", *carried], [True] * len(carried), body=body)

    final = States(*(builder.op("Gather", builder.squeeze(state, 0), columns) for state in results[: len(given)]))
    if not needed.sequence:
        return DirectionResult(PackedSequence(""), final)
    widths = builder.op("Reshape", builder.op("Expand", active, span), [-1])
    offsets = builder.op("CumSum", builder.concat([rows, widths], 0), 0, exclusive=1)

    def locate(places: str) -> str:
        return builder.op("Add", builder.op("Gather", offsets, places), builder.unsqueeze(columns, 1))

    return DirectionResult(packing.located(builder.op("ConcatFromSequence", results[-1], axis=0), locate), final)


def _span(packing: Compaction, cell: Cell) -> str:
    """The length of a stretch. Each row wastes half a stretch at its end, and each stretch has a price."""
    builder = packing.builder
    steps, rows = (builder.cast(size, FLOAT) for size in (packing.steps, packing.rows))
    start = builder.op("Div", np.array(2 * STRETCH_COST / step_cost(cell), np.float32), rows)
    price = builder.op("Add", start, np.array(2 * HANDOVER_SHARE, np.float32))
    return builder.cast(builder.op("Ceil", builder.op("Sqrt", builder.op("Mul", steps, price))), INT64)


def _stretch(
    builder: Builder, kernel: Kernel, table: str, schedule: tuple[str, ...], needed: NeededOutputs, dtype: int
) -> GraphProto:
    """`schedule` has, for each stretch, the index of its inputs, each row's steps in it, and its number of rows."""
    is_lstm = kernel.cell.kind == "LSTM"
    number, go, pieces, *states = (builder.names.tensor() for _ in range(4 + is_lstm))
    index, lengths, active = (builder.op("Gather", entries, number) for entries in schedule)
    x = builder.op("Gather", table, builder.slice(index, [0], active, [1]))
    running = States(*(builder.slice(state, [0], active, [1]) for state in states))
    lengths = builder.slice(lengths, [0], active, [0])
    outputs, final = kernel.call(builder, x, lengths, running, NeededOutputs(needed.sequence, True, is_lstm))
    # A state that is asked for keeps the rows that have ended. The others shrink with the batch.
    after = [
        builder.concat([new, builder.slice(old, active, [END], [1])], 1) if is_needed else new
        for new, old, is_needed in zip(final, states, needed[1:], strict=False)
    ]
    scalars = [helper.make_tensor_value_info(*entry, []) for entry in ((number, INT64), (go, TensorProto.BOOL))]
    inputs, results = ([helper.make_tensor_value_info(name, dtype, None) for name in end] for end in (states, after))
    if outputs:
        more = builder.op("SequenceInsert", pieces, builder.op("Flatten", outputs, axis=3))
        inputs.append(helper.make_tensor_sequence_value_info(pieces, dtype, None))
        results.append(helper.make_tensor_sequence_value_info(more, dtype, None))
    return builder.graph([*scalars, *inputs], [scalars[1], *results])
