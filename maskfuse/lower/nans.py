"""Gives NaN wherever the source does. ONNX Runtime's recurrent kernels clip their gates, which swallows a NaN.

    x        a   NaN  .   b
    marks    0   NaN  0   0        zero for a masked step, whatever it holds
    running  0   NaN  NaN NaN      CumSum in the layer's direction, which is then added to its outputs

A step with one infinite feature only saturates the gates. With two, `x W` is NaN too, and so is the mark.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import AnyCell, CustomCell, InitialState, Recurrence
from maskfuse.lower.mask import fit

_OPSET_WITH_FLOAT16_CUMSUM = 14


class NanMarks:
    """Grids of [batch, steps] that hold 0 or NaN. The empty name is a grid that is known to hold no NaN."""

    def __init__(self, builder: Builder, block: Block, is_valid: str) -> None:
        self.builder, self.block, self.is_valid = builder, block, is_valid
        self.zero = np.zeros((), numpy_type(block.dtype))
        self._read: dict[Recurrence, str] = {}
        self._running: dict[Recurrence, str] = {}
        for stage in block.stages:
            below = [self._running[member] for member in stage.source.members] if stage.source else [self._of_input()]
            for member in stage.recurrences:
                marks = self._sum([*below, *(self._of_state(member, index) for index in range(len(member.initial)))])
                swallows = _may_swallow_nans(member.cell)
                lower = stage.source.members[0] if stage.source and [marks] == below else None
                if lower and lower.input.reverse == member.input.reverse and not swallows:
                    # It is NaN from the same step on as the layer below.
                    self._read[member], self._running[member] = self._read[lower], self._running[lower]
                    continue
                self._read[member] = "" if swallows or not marks else self._as_grid(marks, any(below))
                self._running[member] = self._read[member] and self._run(self._read[member], member.input.reverse)

    def of_sequence(self, output: BlockOutput) -> list[str]:
        """One grid for each direction, or none at all."""
        grids = [self._running[member] for member in output.members]
        if not any(grids):
            return []
        zeros = self.builder.full(self.builder.sizes(self.block.batch, self.block.steps), 0, self.block.dtype)
        return [self._masked(grid or zeros) if output.emit == "zero" else grid or zeros for grid in grids]

    def of_final(self, output: BlockOutput) -> list[str]:
        """The same as columns, for the states after the last step."""
        grids = [self._read[member] for member in output.members]
        zeros = self.builder.full(self.builder.sizes(self.block.batch, 1), 0, self.block.dtype)
        return [self.builder.row_sums(grid) if grid else zeros for grid in grids] if any(grids) else []

    def _of_input(self) -> str:
        builder, block, source = self.builder, self.block, self.block.input
        if block.finite_embedding is not None:
            return ""
        x = builder.op("Gather", *block.lookup) if block.lookup else builder.name(source.tensor)
        width = block.recurrences[0].cell.input_size
        return fit(builder, block, self._marks(x, width, rank=3), source)

    def _of_state(self, member: Recurrence, index: int) -> str:
        state = member.initial[index]
        if state is None or is_finite(state):
            return ""
        rows = self.builder.name(state.tensor)
        rows = self.builder.op("Gather", rows, state.slice_at[1], axis=state.slice_at[0]) if state.slice_at else rows
        # A lone row may stand for all, so ONNX Runtime must not plan its buffers by the declared batch.
        width = member.cell.state_sizes[index]
        return self._marks(self.builder.rows_of(rows, width), width, rank=2)

    def _marks(self, values: str, width: int, rank: int) -> str:
        """A matrix with one for each vector along the last axis."""
        builder = self.builder
        products = builder.op("MatMul", values, self._computed(_probes(width)))
        # Squares have no sign to cancel. MNN's Abs would swallow the NaN.
        total = builder.op("ReduceSum", builder.op("Mul", products, products), axes=[rank - 1])
        total = builder.squeeze(total, 2) if rank == 3 else total
        # This is 0 for an infinity too.
        return builder.op("Div", self.zero, builder.op("Add", total, np.ones_like(self.zero)))

    def _computed(self, probes: Array) -> str:
        """Quantisation tools would rewrite a product with a stored matrix, and lose the NaN."""
        stored = probes.astype(self.zero.dtype)
        if self.block.dtype == TensorProto.FLOAT16:
            # ONNX Runtime prints a warning for a Neg of this type, which it cannot fold.
            return self.builder.op("Reshape", stored, [0, -1])
        return self.builder.op("Neg", stored)

    def _sum(self, grids: Sequence[str]) -> str:
        total, *others = [*filter(None, grids)] or [""]
        for other in others:
            total = self.builder.op("Add", total, other)
        return total

    def _as_grid(self, marks: str, has_steps: bool) -> str:
        if self.is_valid or has_steps:
            return self._masked(marks)
        return self.builder.op("Expand", marks, self.builder.sizes(self.block.batch, self.block.steps))

    def _masked(self, grid: str) -> str:
        return self.builder.op("Where", self.is_valid, grid, self.zero) if self.is_valid else grid

    def _run(self, marks: str, reverse: bool) -> str:
        builder, op = self.builder, self.builder.op
        if builder.opset >= 11:
            return self._running_sum(marks, reverse)
        # Without CumSum, the steps from the first NaN on get the row's sum.
        places = builder.cast(builder.count(builder.sizes(self.block.steps)), TensorProto.FLOAT)
        if reverse:
            places = op("Neg", places)
        never = np.array(2.0**30, np.float32)
        first = op("ReduceMin", op("Where", op("Less", marks, np.ones_like(self.zero)), never, places), axes=[1])
        return op("Where", op("Less", places, first), self.zero, builder.row_sums(marks))

    def _running_sum(self, marks: str, reverse: bool) -> str:
        builder, dtype = self.builder, self.block.dtype
        direction = {"reverse": 1} if reverse else {}
        if dtype == TensorProto.FLOAT16 and builder.opset < _OPSET_WITH_FLOAT16_CUMSUM:
            return builder.cast(builder.op("CumSum", builder.cast(marks, TensorProto.FLOAT), 1, **direction), dtype)
        return builder.op("CumSum", marks, 1, **direction)


def _probes(width: int) -> Array:
    """Columns of signs in which any two features both agree and disagree, so that their infinities cancel in one."""
    bits = (np.arange(width)[:, None] >> np.arange((width - 1).bit_length() + 1)) & 1
    return np.asarray((1 - 2 * bits) / 256)


def with_nans(builder: Builder, output: BlockOutput, values: str, marks: Sequence[str], rank: int) -> str:
    """Each of the marks has the shape of the values without their last axis."""
    if not marks:
        return values
    columns = [builder.unsqueeze(each, rank - 1) for each in marks]
    if len(marks) == 1:
        return builder.op("Add", values, columns[0])
    if not output.is_side_by_side or output.narrowing:
        return builder.op("Add", values, builder.op("Add", *columns))
    leading = [0] * (rank - 1)
    halves = builder.op("Reshape", values, [*leading, 2, output.width // 2])
    marked = builder.op("Add", halves, builder.unsqueeze(builder.concat(columns, rank - 1), rank))
    return builder.op("Reshape", marked, [*leading, output.width])


def is_finite(state: InitialState | None) -> bool:
    """Whether an initial state is known to hold no NaN and no infinity."""
    if state is None:
        return True
    values = state.tensor.value
    return values is not None and bool(np.isfinite(values).all())


def _may_swallow_nans(cell: AnyCell) -> bool:
    """Whether a cell may make a number of a NaN. A threshold is the one activation that does."""
    if isinstance(cell, CustomCell):
        return True
    return all(activation.name == "ThresholdedRelu" for activation in cell.activations)


def finite_limit(block: Block) -> Array:
    """The largest feature with which `x W` cannot overflow."""
    kernels = (gate.kernel for member in block.stages[0].recurrences for gate in member.gated_cell.gates)
    return _largest_factor(kernels, block.dtype)


def _largest_factor(matrices: Iterable[Array], dtype: int) -> Array:
    gain = max(1.0, *(float(abs(matrix).sum(axis=0).max()) for matrix in matrices))
    # Runtimes add up products of float16 in float32.
    limit = float(np.finfo(np.float32).max) / (4 * gain)
    return np.array(min(limit, float(np.finfo(numpy_type(dtype)).max)), numpy_type(dtype))


def made_finite(builder: Builder, block: Block, x: str) -> str:
    """For an op that runs rows or layers together, where a NaN or an infinity in one would reach another."""
    limit = finite_limit(block)
    if block.finite_embedding is not None and block.finite_embedding <= limit:
        return x
    return _within(builder, x, limit)


def states_made_finite(builder: Builder, member: Recurrence, states: Sequence[str]) -> tuple[str, ...]:
    """The same for initial states. No matrix multiplies an LSTM's cell state, so that may stay infinite."""
    hidden, *cells = states
    if not is_finite(member.initial[0]):
        limit = _largest_factor((gate.recurrent for gate in member.gated_cell.gates), member.dtype)
        hidden = _within(builder, hidden, limit)
    if cells and not is_finite(member.initial[1]):
        cells = [_without_nan(builder, cells[0], member.dtype)]
    return hidden, *cells


def _within(builder: Builder, values: str, limit: Array) -> str:
    """Clipped on both sides, and with zero for NaN."""
    clipped = builder.op("Clip", values, min=np.array(-limit), max=limit)
    if builder.opset < 10:
        return builder.op("Where", builder.op("IsNaN", clipped), np.zeros_like(limit), clipped)
    # The threshold passes all but NaN, and is faster than Where.
    return builder.op("ThresholdedRelu", clipped, alpha=-2 * float(limit))


def _without_nan(builder: Builder, values: str, dtype: int) -> str:
    zero = np.zeros((), numpy_type(dtype))
    if builder.opset < 11:
        return builder.op("Where", builder.op("IsNaN", values), zero, values)
    # More releases of the CUDA provider have Equal than IsNaN.
    return builder.op("Where", builder.op("Equal", values, values), values, zero)
