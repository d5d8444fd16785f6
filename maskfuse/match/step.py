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
from maskfuse.graph.operators import NATIVE_OPS, PLAIN_PRODUCTS
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import Cell
from maskfuse.ir.refusal import Refusal, mention
from maskfuse.match import cells, reads, rounding
from maskfuse.match.algebra import LEAF, Atoms, Value
from maskfuse.match.branches import Branches, lift, mask_branches
from maskfuse.match.operators import COMBINING, combine, unary, widen
from maskfuse.match.reasons import unsupported
from maskfuse.match.rows import chosen_columns, not_rows, row_width
from maskfuse.match.weights import native_cells, not_constant, weights_of

# Real cells are about 25 operators deep.
MAX_DEPTH = 120

_COMPARISONS: dict[str, Callable[..., bool]] = {"Equal": operator.eq, "Less": operator.lt, "Greater": operator.gt}
_COMPARISONS |= {"LessOrEqual": operator.le, "GreaterOrEqual": operator.ge}


class Step:
    """Subclasses say which tensors are the step's inputs and states."""

    def __init__(self, dtype: int) -> None:
        self.dtype = dtype
        self.atoms = Atoms()
        self.values: dict[Tensor, Branches] = {}
        # Values to be treated as given, such as the output of the cell below in a stack.
        self.named: list[tuple[Value, Value]] = []
        self._depth = 0
        self._cuts_a_leaf = False

    def given(self, tensor: Tensor, consumer: Node | None) -> Branches | None:
        """The value of a tensor that is not to be computed from its node."""
        raise NotImplementedError

    def is_step(self, position: Dim) -> bool:
        """Whether an index can be this step's place in a sequence."""
        raise NotImplementedError

    def value(self, tensor: Tensor, consumer: Node | None = None) -> Branches:
        tensor = tensor.origin
        if tensor not in self.values:
            if self._depth > MAX_DEPTH:
                raise Refusal("limit", f"one step is more than {MAX_DEPTH} operators deep")
            self._depth += 1
            try:
                found = self.constant(tensor) or self.given(tensor, consumer) or self._computed(tensor)
            finally:
                self._depth -= 1
            self.values[tensor] = lift(self._by_name, found) if self.named else found
        return self.values[tensor]

    def constant(self, tensor: Tensor) -> Branches | None:
        return _constant(tensor)

    def require_all_features(self, cell: Cell) -> None:
        """A native op multiplies a feature that the step cuts off by zero, and so would not ignore a NaN in it."""
        if self._cuts_a_leaf and not np.any([gate.kernel.any(axis=1) for gate in cell.gates], axis=0).all():
            raise Refusal("sequence", "the step uses only some features of its input; cut them out before the layer")

    def _by_name(self, value: Value) -> Value:
        return next((name for known, name in self.named if known.equals(value)), value)

    def leaf(self, tag: Hashable, width: Dim | None) -> Branches:
        if not isinstance(width, int):
            raise Refusal("shape", "the size of the layer's input or state is not fixed in the graph")
        return Branches.of(self.atoms.leaf(tag, width).value)

    def flag(self, tensor: Tensor) -> Branches | None:
        """The tensor as this step of a mask."""
        tests = [test for test in reads.length_tests(tensor) if self.is_step(test[0].index)]
        step_slice = layout.step_slice_of(tensor)
        width = 1
        if (
            step_slice
            and self.is_step(step_slice.position)
            and (read := reads.read_of(step_slice))
            and read.kind == "mask"
        ):
            return mask_branches(read, step_slice)
        if step_slice and self.is_step(step_slice.position) and (read := reads.complement_of(step_slice)):
            tests.append((read, True))
        if (padded := reads.padding_test(tensor)) and self.is_step(padded[0].position):
            tests.append((reads.padded_read(*padded[:2]), padded[2]))
        if not tests:
            return None
        read, opposite = tests[0]
        return Branches(Value.constant(not opposite, width), Value.constant(opposite, width), read)

    def _computed(self, tensor: Tensor) -> Branches:
        node = tensor.node
        if node is None:
            raise not_constant(tensor)
        op = node.op
        if layout.only_moves_unit_axes(tensor) or layout.takes_only_entry(tensor):
            return self.value(node.input(0), node)
        if op in _COMPARISONS:
            return self._compared(node)
        if op in COMBINING:
            return self._elementwise(node)
        if op in PLAIN_PRODUCTS:
            return self._product(node)
        if op in ("Split", "Slice"):
            chosen = chosen_columns(node, tensor)
            whole = self._rows(node.input(0), node)
            self._cuts_a_leaf |= any(
                weight.ndim == 1 and p and p[0].kind == LEAF for p, weight in whole.true.terms.items()
            )
            return lift(lambda value: value.columns(chosen), whole)
        if op in ("Tile", "Expand") or op in ("ReduceMin", "ReduceMax"):
            return self._across_units(node)
        if op in NATIVE_OPS:
            return self._native(node, tensor)
        return lift(unary(node, self.dtype), self.value(node.input(0), node))

    def _rows(self, tensor: Tensor, consumer: Node) -> Branches:
        """An operand that must be laid out as [batch, width]."""
        found = self.value(tensor, consumer)
        width = row_width(tensor)
        # An input's width may be dynamic. It is then the one that its matrix requires.
        is_input = consumer.op in PLAIN_PRODUCTS and tensor.rank == 2 and [a.kind for a in found.true.atoms()] == [LEAF]
        if width != found.true.width and (width is None or isinstance(width, int) or not is_input):
            raise not_rows(tensor)
        return found

    def _elementwise(self, node: Node) -> Branches:
        tensors = [node.input(index) for index in range(len(node.inputs))]
        lone = sum(not (tensor.is_constant and tensor.size == 1) for tensor in tensors) == 1
        operands = [self.value(tensor, node) if lone else self._rows(tensor, node) for tensor in tensors]
        if not lone and row_width(node.outputs[0]) is None:
            raise not_rows(node.outputs[0])
        width = max(operand.true.width for operand in operands)
        widened = [o if o.true.width == width else lift(functools.partial(widen, width=width), o) for o in operands]
        result = lift(functools.partial(self._combined, node.op), *widened)
        if node.op in ("Mul", "Div") and any(tensor.is_constant for tensor in tensors):
            return lift(lambda value: value.rounded(numpy_type(self.dtype)), result)
        return result

    def _compared(self, node: Node) -> Branches:
        """A mask that was made a number, and is made a mask again, as in `k > 0`."""

        def compare(*sides: Value) -> Value:
            numbers = [side.scalar for side in sides]
            if any(n is None or not (t.is_constant or n in (0, 1)) for t, n in zip(node.reads, numbers, strict=True)):
                raise unsupported(node)
            return Value.constant(_COMPARISONS[node.op](*numbers), max(side.width for side in sides))

        if not any(tensor.is_constant and tensor.size == 1 for tensor in node.reads):
            raise unsupported(node)
        return lift(compare, self.value(node.input(0), node), self.value(node.input(1), node))

    def _combined(self, op: str, *values: Value) -> Value:
        result = combine(op, *values)
        rounding.require_foldable_arithmetic(op, values, result, self.dtype)
        return result

    def _times(self, matrix: Array, value: Value) -> Value:
        rounding.require_foldable_product(value, matrix, self.dtype)
        return value @ matrix

    def _product(self, node: Node) -> Branches:
        left = node.input(0).origin
        matrix = weights_of(node.input(1))
        if matrix.ndim != 2 or node.attributes.get("transA"):
            raise Refusal("equation", "a matrix product in the cell mixes the rows of the batch")
        matrix = matrix.T if node.attributes.get("transB") else matrix
        if (alpha := node.attributes.get("alpha", 1.0)) != 1:
            matrix = matrix * alpha
        parts = [self._rows(tensor, node) for tensor in joined_parts(left)]
        ends = np.cumsum([part.true.width for part in parts])
        if ends[-1] != len(matrix):
            raise Refusal("shape", f"{mention(left)} does not fit the matrix that it is multiplied by")
        terms = [
            lift(functools.partial(self._times, matrix[end - part.true.width : end]), part)
            for part, end in zip(parts, ends, strict=True)
        ]
        bias = node.optional(2)
        beta = node.attributes.get("beta", 1.0)
        if bias and beta:
            offset = self._rows(bias, node)
            terms.append(lift(lambda value: widen(value, matrix.shape[1]) * beta, offset))
        return lift(functools.partial(self._combined, "Sum"), *terms)

    def _across_units(self, node: Node) -> Branches:
        """Repeating a mask across the units, or reducing such a mask, leaves it what it is."""
        source = node.input(0)
        result = node.outputs[0]
        operand = self._rows(source, node)
        if node.op.startswith("Reduce"):
            keeps_rows = source.rank == 2 and node.integers("axes", 1) in ([1], [-1])
        else:
            same_rows = source.rank == 2 and (result.shape or ())[:1] == (source.shape or ())[:1]
            keeps_rows = result.rank == 2 and (node.op == "Expand" or same_rows)
        width = 1 if node.op.startswith("Reduce") else (result.shape or (None,))[-1]
        if not keeps_rows or not isinstance(width, int) or operand.true.scalar is None or operand.false.scalar is None:
            raise unsupported(node)
        return lift(lambda value: Value.constant(value.scalar or 0.0, width), operand)

    def _native(self, node: Node, tensor: Tensor) -> Branches:
        native = Native(node)
        if native.direction != "forward" or native.lengths:
            raise Refusal("operator", f"each step runs a native {node.op} with options that maskfuse does not merge")
        (cell,) = native_cells(node)
        sequence = native.x
        zero = Branches.of(Value(cell.hidden_size, {}))
        x, h, c = (self.value(t, node) if t else zero for t in (sequence, *native.initial, None)[:3])
        widths = [branches.true.width for branches in (x, h, c)]
        if not sequence.shape or sequence.shape[0] != 1 or widths != [cell.input_size, *[cell.hidden_size] * 2]:
            raise unsupported(node)
        wants_cell = node.outputs.index(tensor) == 2
        return lift(lambda *operands: cells.advance(cell, *operands)[wants_cell] or zero.true, x, h, c)


def _constant(tensor: Tensor) -> Branches | None:
    """A tensor that is the same for every row."""
    width = tensor.shape[-1] if tensor.shape else 1
    if tensor.shape is None or not isinstance(width, int) or not width or tensor.size == 0:
        return None
    if isinstance(tensor.fill, (int, float)):
        return Branches.of(Value.constant(tensor.fill, width))
    if not tensor.is_constant:
        return None
    rows = weights_of(tensor).reshape(-1, width)
    return Branches.of(Value.constant(rows[0], width)) if (rows == rows[0]).all() else None
