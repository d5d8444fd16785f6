"""Evaluates the nodes of one time step into the algebra, once with the mask true and once with it false.

A mask is then just the constant 1 in one branch and 0 in the other, so `Where`, a multiply-and-add blend and
`step < length` all come out the same. Only operators that keep rows apart are evaluated.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable

import numpy as np

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim
from maskfuse.graph.layout import joined_parts
from maskfuse.graph.native import Native
from maskfuse.graph.operators import EXTREME_REDUCTIONS, NATIVE_OPS, PLAIN_PRODUCTS, REPEATS, SCALINGS, SLICES
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import Cell
from maskfuse.ir.refusal import Refusal, mention
from maskfuse.match import cells, reads, rounding
from maskfuse.match.algebra import LEAF, Atoms, Value
from maskfuse.match.branches import Branches, lift, mask_branches
from maskfuse.match.operators import can_combine, combine, unary, widen
from maskfuse.match.reads import Read
from maskfuse.match.reasons import unsupported
from maskfuse.match.rows import chosen_columns, not_rows, row_width
from maskfuse.match.weights import native_cells, not_constant, weights_of

# Real cells are about 25 operators deep.
MAX_DEPTH = 120

_COMPARISONS: dict[str, Callable[..., bool]] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
}
# Which output of a native LSTM is its last cell state.
_CELL_STATE_OUTPUT = 2


class Step:
    """Evaluates the tensors of one step on demand. Subclasses say which tensors are the step's inputs and states."""

    def __init__(self, dtype: int) -> None:
        self.dtype = dtype
        self.atoms = Atoms()
        self.values: dict[Tensor, Branches] = {}
        # Values to be treated as given, such as the output of the cell below in a stack, each with its leaf.
        self.named: list[tuple[Value, Value]] = []
        self._depth = 0
        # Whether the step takes only some columns of an input or a state, before any product.
        self._cuts_a_leaf = False

    def given(self, tensor: Tensor, consumer: Node | None) -> Branches | None:
        """The value of a tensor that is not to be computed from its node. None for one that is."""
        raise NotImplementedError

    def is_step(self, position: Dim) -> bool:
        """Whether an index can be this step's place in a sequence."""
        raise NotImplementedError

    def value(self, tensor: Tensor, consumer: Node | None = None) -> Branches:
        """A tensor in the algebra, or a Refusal if it has no such form. `consumer` is the node that asks for it."""
        tensor = tensor.origin
        if tensor in self.values:
            return self.values[tensor]
        if self._depth > MAX_DEPTH:
            raise Refusal("limit", f"one step is more than {MAX_DEPTH} operators deep")
        self._depth += 1
        try:
            found = self.constant(tensor) or self.given(tensor, consumer) or self._computed(tensor)
        finally:
            self._depth -= 1
        if self.named:
            found = lift(self._leaf_if_named, found)
        self.values[tensor] = found
        return found

    def constant(self, tensor: Tensor) -> Branches | None:
        """The value of a constant tensor whose rows are all the same. None for any other tensor."""
        if tensor.shape is None or tensor.size == 0:
            return None
        width = tensor.shape[-1] if tensor.shape else 1
        if not isinstance(width, int) or width == 0:
            return None
        if isinstance(tensor.fill, (int, float)):
            return Branches.of(Value.constant(tensor.fill, width))
        if not tensor.is_constant:
            return None
        rows = weights_of(tensor).reshape(-1, width)
        if (rows != rows[0]).any():
            return None
        return Branches.of(Value.constant(rows[0], width))

    def require_all_features(self, cell: Cell) -> None:
        """Raises if the step cuts off features of its input, which none of the cell's gates then reads.

        A native op would multiply such a feature by zero, and so would not ignore a NaN in it.
        """
        if not self._cuts_a_leaf:
            return
        is_read = np.any([gate.kernel.any(axis=1) for gate in cell.gates], axis=0)
        if not is_read.all():
            raise Refusal("sequence", "the step uses only some features of its input; cut them out before the layer")

    def leaf(self, tag: Hashable, width: Dim | None) -> Branches:
        """The value of an input or a state, which `tag` tells from the others."""
        if not isinstance(width, int):
            raise Refusal("shape", "the size of the layer's input or state is not fixed in the graph")
        return Branches.of(self.atoms.leaf(tag, width).value)

    def flag(self, tensor: Tensor) -> Branches | None:
        """The value of a tensor that says whether this step is valid, by a mask or by lengths. None for any other."""
        step_slice = layout.step_slice_of(tensor)
        if step_slice and not self.is_step(step_slice.position):
            step_slice = None
        if step_slice:
            read = reads.read_of(step_slice)
            if read and read.kind == "mask":
                return mask_branches(read, step_slice)
        for read, is_opposite in reads.length_tests(tensor):
            if self.is_step(read.index):
                return _flag_branches(read, is_opposite)
        complement = reads.complement_of(step_slice) if step_slice else None
        if complement:
            return _flag_branches(complement, is_opposite=True)
        test = reads.padding_test(tensor)
        if test and self.is_step(test.step_slice.position):
            return _flag_branches(reads.padded_read(test.step_slice, test.padding), test.is_true_at_padding)
        return None

    def _leaf_if_named(self, value: Value) -> Value:
        for known, leaf in self.named:
            if known.equals(value):
                return leaf
        return value

    def _computed(self, tensor: Tensor) -> Branches:
        """A tensor's value, worked out from its node's operands."""
        node = tensor.node
        if node is None:
            raise not_constant(tensor)
        if layout.only_moves_unit_axes(tensor) or layout.takes_only_entry(tensor):
            return self.value(node.input(0), node)
        if node.op in _COMPARISONS:
            return self._compared(node)
        if can_combine(node.op):
            return self._elementwise(node)
        if node.op in PLAIN_PRODUCTS:
            return self._product(node)
        if node.op in SLICES:
            return self._cut(node, tensor)
        if node.op in REPEATS or node.op in EXTREME_REDUCTIONS:
            return self._across_units(node)
        if node.op in NATIVE_OPS:
            return self._native(node, tensor)
        return lift(unary(node, self.dtype), self.value(node.input(0), node))

    def _rows(self, tensor: Tensor, consumer: Node) -> Branches:
        """The value of an operand that must be laid out as [batch, width]."""
        found = self.value(tensor, consumer)
        width = row_width(tensor)
        if width == found.true.width:
            return found
        # An input's width may be dynamic. It is then the one that its matrix requires.
        is_dynamic = width is not None and not isinstance(width, int)
        is_one_leaf = [atom.kind for atom in found.true.atoms()] == [LEAF]
        if is_dynamic and is_one_leaf and consumer.op in PLAIN_PRODUCTS and tensor.rank == 2:
            return found
        raise not_rows(tensor)

    def _cut(self, node: Node, tensor: Tensor) -> Branches:
        """The columns that one output of a Split or Slice takes."""
        chosen = chosen_columns(node, tensor)
        whole = self._rows(node.input(0), node)
        for product, weight in whole.true.terms.items():
            if weight.ndim == 1 and product and product[0].kind == LEAF:
                self._cuts_a_leaf = True
        return lift(lambda value: value.columns(chosen), whole)

    def _elementwise(self, node: Node) -> Branches:
        """The result of an operator that combines its operands element by element."""
        tensors = [node.input(index) for index in range(len(node.inputs))]
        operands = self._elementwise_operands(node, tensors)
        width = max(operand.true.width for operand in operands)
        widened = [_widened(operand, width) for operand in operands]
        result = lift(functools.partial(self._combined, node.op), *widened)
        if node.op in SCALINGS and any(tensor.is_constant for tensor in tensors):
            return lift(lambda value: value.rounded(numpy_type(self.dtype)), result)
        return result

    def _elementwise_operands(self, node: Node, tensors: list[Tensor]) -> list[Branches]:
        """The operands' values. They and the result must be rows, unless all operands but one are single numbers."""
        arrays = [tensor for tensor in tensors if not _is_one_number(tensor)]
        if len(arrays) == 1:
            return [self.value(tensor, node) for tensor in tensors]
        operands = [self._rows(tensor, node) for tensor in tensors]
        if row_width(node.outputs[0]) is None:
            raise not_rows(node.outputs[0])
        return operands

    def _compared(self, node: Node) -> Branches:
        """The result of comparing a mask that was made a number with a constant, as in `k > 0`."""

        def compare(*sides: Value) -> Value:
            """Evaluates a comparison whose sides are each a constant scalar, or a mask's 0 or 1. Refuses any other."""
            numbers = [side.scalar for side in sides]
            for tensor, number in zip(node.reads, numbers, strict=True):
                if number is None or not (tensor.is_constant or number in (0, 1)):
                    raise unsupported(node)
            width = max(side.width for side in sides)
            return Value.constant(_COMPARISONS[node.op](*numbers), width)

        if not any(_is_one_number(tensor) for tensor in node.reads):
            raise unsupported(node)
        return lift(compare, self.value(node.input(0), node), self.value(node.input(1), node))

    def _combined(self, op: str, *values: Value) -> Value:
        """Applies an element-wise operator. Raises if folding that into the weights would lose precision."""
        result = combine(op, *values)
        rounding.require_foldable_arithmetic(op, values, result, self.dtype)
        return result

    def _times(self, matrix: Array, value: Value) -> Value:
        """`value @ matrix`. Raises if folding the value's own constants into the matrix would lose precision."""
        rounding.require_foldable_product(value, matrix, self.dtype)
        return value @ matrix

    def _product(self, node: Node) -> Branches:
        """The result of a MatMul or Gemm. Each part of a concatenated operand meets its own rows of the matrix."""
        left = node.input(0).origin
        matrix = _matrix_of(node)
        parts = [self._rows(tensor, node) for tensor in joined_parts(left)]
        if sum(part.true.width for part in parts) != len(matrix):
            raise Refusal("shape", f"{mention(left)} does not fit the matrix that it is multiplied by")
        terms = []
        start = 0
        for part in parts:
            end = start + part.true.width
            terms.append(lift(functools.partial(self._times, matrix[start:end]), part))
            start = end
        bias = node.optional(2)
        beta = node.attributes.get("beta", 1.0)
        if bias and beta:
            offset = self._rows(bias, node)
            terms.append(lift(lambda value: widen(value, matrix.shape[1]) * beta, offset))
        return lift(functools.partial(self._combined, "Sum"), *terms)

    def _across_units(self, node: Node) -> Branches:
        """The result of repeating a mask across the units, or of reducing such a mask. Only its width changes."""
        operand = self._rows(node.input(0), node)
        width = _width_across_units(node)
        if width is None or operand.true.scalar is None or operand.false.scalar is None:
            raise unsupported(node)
        return lift(lambda value: Value.constant(value.scalar or 0.0, width), operand)

    def _native(self, node: Node, tensor: Tensor) -> Branches:
        """One output of a native op that runs a single step."""
        native = Native(node)
        if native.direction != "forward" or native.lengths:
            raise Refusal("operator", f"each step runs a native {node.op} with options that maskfuse does not merge")
        (cell,) = native_cells(node)
        zeros = Branches.of(Value(cell.hidden_size, {}))
        x = self.value(native.x, node)
        # The hidden state and the cell state. A state that is not given is zero, as is one that the cell lacks.
        states = [zeros, zeros]
        for index, state in enumerate(native.initial):
            if state:
                states[index] = self.value(state, node)
        states_fit = all(state.true.width == cell.hidden_size for state in states)
        if native.x.dims[:1] != (1,) or x.true.width != cell.input_size or not states_fit:
            raise unsupported(node)

        def advance(x: Value, h: Value, c: Value) -> Value:
            new_h, new_c = cells.advance(cell, x, h, c)
            if node.outputs.index(tensor) == _CELL_STATE_OUTPUT:
                return new_c or zeros.true
            return new_h

        return lift(advance, x, *states)


def _flag_branches(read: Read, is_opposite: bool) -> Branches:
    """One number for each row: 1 where the read is true and 0 where it is false, or the other way round."""
    one = Value.constant(1, 1)
    zero = Value.constant(0, 1)
    if is_opposite:
        return Branches(zero, one, read)
    return Branches(one, zero, read)


def _is_one_number(tensor: Tensor) -> bool:
    return tensor.is_constant and tensor.size == 1


def _widened(operand: Branches, width: int) -> Branches:
    """An operand broadcast to the given width."""
    if operand.true.width == width:
        return operand
    return lift(functools.partial(widen, width=width), operand)


def _matrix_of(product: Node) -> Array:
    """The matrix that a MatMul or Gemm multiplies each row by, with Gemm's `transB` and `alpha` applied."""
    matrix = weights_of(product.input(1))
    if matrix.ndim != 2 or product.attributes.get("transA"):
        raise Refusal("equation", "a matrix product in the cell mixes the rows of the batch")
    if product.attributes.get("transB"):
        matrix = matrix.T
    alpha = product.attributes.get("alpha", 1.0)
    return matrix if alpha == 1 else matrix * alpha


def _width_across_units(node: Node) -> int | None:
    """The fixed width of what a repetition or a reduction gives. None unless it keeps the rows as they are."""
    source = node.input(0)
    result = node.outputs[0]
    if node.op in EXTREME_REDUCTIONS:
        reduces_units = source.rank == 2 and node.integers("axes", 1) in ([1], [-1])
        return 1 if reduces_units else None
    if result.rank != 2:
        return None
    has_same_rows = source.rank == 2 and result.dim(0) == source.dim(0)
    # An Expand can only repeat a single row, which leaves the rows apart.
    if node.op != "Expand" and not has_same_rows:
        return None
    width = result.dim(1)
    return width if isinstance(width, int) else None
