"""Gives NaN wherever the source does. ONNX Runtime's recurrent kernels clip their gates, which swallows a NaN.

    x        a   NaN  .   b
    marks    0   NaN  0   0        zero for a masked step, whatever it holds
    running  0   NaN  NaN NaN      CumSum in the layer's direction, which is then added to its outputs

A step with one infinite feature only saturates the gates. With two, `x W` is NaN too, and so is the mark.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper

from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.ir.block import Block, BlockOutput, Stage
from maskfuse.ir.recurrence import AnyCell, CustomCell, Recurrence
from maskfuse.lower.finite import is_finite
from maskfuse.lower.mask import as_block_grid
from maskfuse.lower.states import matrix_of

_OPSET_WITH_CUMSUM = 11
_OPSET_WITH_FLOAT16_CUMSUM = 14
# From this opset on, MNN ignores the axes of a ReduceSumSquare.
_OPSET_WITH_AXES_AS_INPUT = 18


class _LayerMarks(NamedTuple):
    """Two grids of marks for one direction of one layer."""

    # NaN at each valid step at which the layer reads a NaN.
    read: str = ""
    # NaN from the first such step on, in the layer's direction.
    running: str = ""


class NanMarks:
    """Works out where the outputs of a block's layers must be NaN.

    A grid of marks is [batch, steps], and holds 0 or NaN. The empty name is a grid that is known to hold no NaN.
    """

    def __init__(self, builder: Builder, block: Block, is_valid: str) -> None:
        self.builder = builder
        self.block = block
        self.is_valid = is_valid
        self.zero = np.zeros((), numpy_type(block.dtype))
        self._layers: dict[Recurrence, _LayerMarks] = {}
        for stage in block.stages:
            if stage.source:
                of_inputs = [self._layers[member].running for member in stage.source.members]
            else:
                of_inputs = [self._of_input()]
            for member in stage.recurrences:
                self._layers[member] = self._of_layer(stage, member, of_inputs)

    def of_sequence(self, output: BlockOutput) -> list[str]:
        """The marks to add to a sequence output: a grid for each direction, or none if no NaN can come."""
        running = [self._layers[member].running for member in output.members]
        if not any(running):
            return []
        zeros = self._zeros(self.builder.sizes(self.block.batch, self.block.steps))
        grids = [grid or zeros for grid in running]
        if output.emit == "zero":
            return [self._zero_where_masked(grid) for grid in grids]
        return grids

    def of_final(self, output: BlockOutput) -> list[str]:
        """The marks to add to a final state: a [batch, 1] column for each direction, or none if no NaN can come."""
        grids = [self._layers[member].read for member in output.members]
        zeros = self._zeros(self.builder.sizes(self.block.batch, 1))
        if not any(grids):
            return []
        return [self.builder.row_sums(grid) if grid else zeros for grid in grids]

    def _zeros(self, shape: Operand) -> str:
        return self.builder.full(shape, 0, self.block.dtype)

    def _of_layer(self, stage: Stage, member: Recurrence, of_inputs: list[str]) -> _LayerMarks:
        """The marks of one direction of a stage, from its initial states and from the marks of what it reads."""
        of_states = [self._of_state(member, index) for index in range(len(member.initial))]
        marks = self._sum([*of_inputs, *of_states])
        if not marks or _may_swallow_nans(member.cell):
            return _LayerMarks()
        if stage.source and of_inputs == [marks]:
            below = stage.source.members[0]
            if below.input.reverse == member.input.reverse:
                # The layer is NaN from the same step on as the layer below.
                return self._layers[below]
        read = self._as_grid(marks, has_steps=any(of_inputs))
        return _LayerMarks(read, self._from_first_nan_on(read, member.input.reverse))

    def _of_input(self) -> str:
        """The grid of marks for the block's input."""
        builder = self.builder
        block = self.block
        if block.finite_embedding is not None:
            return ""
        x = builder.op("Gather", *block.lookup) if block.lookup else builder.name(block.input.tensor)
        marks = self._of_vectors(x, block.recurrences[0].cell.input_size, rank=3)
        return as_block_grid(builder, block, marks, block.input)

    def _of_state(self, member: Recurrence, index: int) -> str:
        """A column with a mark for each row of one initial state, or the empty name if the state is finite."""
        state = member.initial[index]
        if state is None or is_finite(state):
            return ""
        width = member.cell.state_sizes[index]
        # A lone row may stand for all. After the Reshape, ONNX Runtime does not plan its buffers by the declared batch.
        rows = self.builder.rows_of(matrix_of(self.builder, state), width)
        return self._of_vectors(rows, width, rank=2)

    def _of_vectors(self, values: str, width: int, rank: int) -> str:
        """A matrix with a mark for each vector along the last axis: NaN if it holds a NaN or two infinities, else 0."""
        builder = self.builder
        # Quantisation tools would rewrite a product with an initializer, and lose the NaN.
        signs = numpy_helper.from_array(_sign_columns(width).astype(self.zero.dtype))
        products = builder.op("MatMul", values, builder.op("Constant", value=signs))
        # Squares have no sign to cancel. MNN's Abs would swallow the NaN.
        # Without a mask the last axis is kept, since adding the marks to the outputs would only need it again.
        drops_axis = rank == 3 and bool(self.is_valid)
        along_columns = {"axes": [rank - 1], "keepdims": int(not drops_axis)}
        if builder.opset < _OPSET_WITH_AXES_AS_INPUT:
            total = builder.op("ReduceSumSquare", products, **along_columns)
        else:
            total = builder.op("ReduceSum", builder.op("Mul", products, products), **along_columns)
        # `0 / (total + 1)` is 0 for every total but NaN, an infinite one included.
        marks = builder.op("Div", self.zero, builder.op("Add", total, np.ones_like(self.zero)))
        return marks if drops_axis or rank == 2 else builder.squeeze(marks, 2)

    def _sum(self, grids: Sequence[str]) -> str:
        """Adds up marks, and skips the empty names. The sum is the empty name if all are."""
        named = [grid for grid in grids if grid]
        if not named:
            return ""
        total = named[0]
        for grid in named[1:]:
            total = self.builder.op("Add", total, grid)
        return total

    def _as_grid(self, marks: str, has_steps: bool) -> str:
        """Marks as [batch, steps], with zero at the masked steps. Unless `has_steps`, they come as one column."""
        if self.is_valid or has_steps:
            return self._zero_where_masked(marks)
        return self.builder.op("Expand", marks, self.builder.sizes(self.block.batch, self.block.steps))

    def _zero_where_masked(self, grid: str) -> str:
        if not self.is_valid:
            return grid
        return self.builder.where(self.is_valid, grid, self.zero)

    def _from_first_nan_on(self, marks: str, reverse: bool) -> str:
        """A grid that is NaN from each row's first NaN to the row's end. With `reverse`, rows are read backwards."""
        builder = self.builder
        # ONNX Runtime's conversion to float16 breaks a model that has a CumSum of floats in a subgraph.
        if builder.opset >= _OPSET_WITH_CUMSUM and not builder.is_in_subgraph:
            return self._running_sum(marks, reverse)
        # Without CumSum, the steps from the first NaN on get the row's sum.
        positions = builder.cast(builder.count(builder.sizes(self.block.steps)), TensorProto.FLOAT)
        if reverse:
            positions = builder.op("Neg", positions)
        never = np.array(2.0**30, np.float32)
        is_number = builder.op("Less", marks, np.ones_like(self.zero))
        first_nan = builder.op("ReduceMin", builder.op("Where", is_number, never, positions), axes=[1])
        is_before = builder.op("Less", positions, first_nan)
        return builder.op("Where", is_before, self.zero, builder.row_sums(marks))

    def _running_sum(self, marks: str, reverse: bool) -> str:
        """A CumSum along the steps, which goes through float32 where the opset has none for float16."""
        builder = self.builder
        dtype = self.block.dtype
        direction = {"reverse": 1} if reverse else {}
        if dtype == TensorProto.FLOAT16 and builder.opset < _OPSET_WITH_FLOAT16_CUMSUM:
            sums = builder.op("CumSum", builder.cast(marks, TensorProto.FLOAT), 1, **direction)
            return builder.cast(sums, dtype)
        with_last_axis = builder.before_squeeze(marks)
        sums = builder.op("CumSum", with_last_axis, 1, **direction)
        # This Squeeze cancels the Unsqueeze of `with_nans`.
        return sums if with_last_axis == marks else builder.squeeze(sums, 2)


def _sign_columns(width: int) -> Array:
    """A matrix of small numbers of either sign, with a row for each of `width` features.

    The signs in row i are the bits of i. So any two rows agree in one column and differ in another, and two infinite
    features, whatever their signs, give a NaN in some column of a product with this matrix.
    """
    # The last column is for a bit that is 0 in every row. A sum over one column is unreliable in cuDNN.
    column_count = max((width - 1).bit_length() + 1, 2)
    bits = (np.arange(width)[:, None] >> np.arange(column_count)) & 1
    signs = 1 - 2 * bits
    return np.asarray(signs / 256)


def _may_swallow_nans(cell: AnyCell) -> bool:
    """Whether a cell may make a number of a NaN. A threshold is the one activation that does."""
    if isinstance(cell, CustomCell):
        return True
    return all(activation.name == "ThresholdedRelu" for activation in cell.activations)


def with_nans(builder: Builder, output: BlockOutput, values: str, marks: Sequence[str], rank: int) -> str:
    """Adds each direction's marks to the features of `values` that the direction has a part in.

    `rank` is that of the values. Each of the marks has the shape of the values without their last axis.
    """
    if not marks:
        return values
    last_axis = rank - 1
    columns = [builder.unsqueeze(each, last_axis) for each in marks]
    if len(marks) == 1:
        return builder.op("Add", values, columns[0])
    if not output.is_side_by_side or output.narrowing:
        # Every feature comes of both directions.
        return builder.op("Add", values, builder.op("Add", *columns))
    same_leading_axes = [0] * last_axis
    halves = builder.op("Reshape", values, [*same_leading_axes, 2, output.width // 2])
    marks_by_half = builder.unsqueeze(builder.concat(columns, last_axis), rank)
    marked = builder.op("Add", halves, marks_by_half)
    return builder.op("Reshape", marked, [*same_leading_axes, output.width])
