"""Writes a step's products as rows times a matrix, and what follows them on those rows.

Einsum("ab,b->a", W, x)        (W @ x.T).T        x[1, batch, features] @ W        all become        x @ W'
"""

from __future__ import annotations

import string
from typing import Any

from maskfuse.graph.axes import einsum_terms, keeps_axis
from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.operators import ELEMENTWISE, PLAIN_PRODUCTS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import layer_name
from maskfuse.prepare.matrices import Flattening


class _Columns(Flattening):
    """A matrix that has a column for each sequence."""

    def flat(self, builder: Builder, data: Operand, leading: int = 0) -> str:
        return builder.swap(data, 2)

    def restored(self, builder: Builder, data: str, leading: int = 0) -> str:
        return builder.swap(data, 2)


_COLUMNS = _Columns()


def respell_products(patch: Patch) -> None:
    rows = _Rows(patch)
    for node in patch.scope.live_nodes():
        if node.outputs[0].dtype in FLOATS and not node.outputs[0].is_constant and not node.outputs[0].alias:
            rows.follow(node)


class _Rows:
    def __init__(self, patch: Patch) -> None:
        self.patch, self.builder = patch, patch.builder
        # The tensors that are computed as rows now, with those rows and how the source has them.
        self.known: dict[Tensor, tuple[str, Flattening]] = {}

    def follow(self, node: Node) -> None:
        self.patch.names.layer = layer_name(node, "unrolled")
        ways = {self.known[tensor.origin][1] for tensor in node.reads if tensor.origin in self.known}
        if node.op in PLAIN_PRODUCTS or node.op == "Einsum":
            self._product(node)
        elif node.op == "Transpose" and ways == {_COLUMNS} and keeps_axis(node, 0, 0) == 1:
            self.patch.define(node.outputs[0], self.known[node.input(0).origin][0])
        elif len(ways) == 1 and (way := ways.pop()) in (_COLUMNS, Flattening.of(node.outputs[0].shape)):
            self._on_rows(node, way)

    def _as_rows(self, tensor: Tensor, way: Flattening | None) -> str:
        tensor = tensor.origin
        if tensor in self.known and self.known[tensor][1] == way:
            return self.known[tensor][0]
        if way == _COLUMNS and tensor.rank == 1:
            return self.builder.unsqueeze(tensor, 1)
        if way == _COLUMNS and tensor.node and tensor.op == "Transpose" and keeps_axis(tensor.node, 0, 0) == 1:
            return self.builder.name(tensor.node.input(0))
        # An operand of a lower rank is the same for every row, and broadcasts as it is.
        rank = 2 + len(way.unit_axes) if way and (way == _COLUMNS or way.unit_axes) else 1
        return way.flat(self.builder, tensor) if way and tensor.rank == rank else self.builder.name(tensor)

    def _define(self, tensor: Tensor, rows: str, way: Flattening | None) -> None:
        self.patch.define(tensor, way.restored(self.builder, rows) if way else rows)
        if way:
            self.known[tensor] = rows, way

    def _product(self, node: Node) -> None:
        sides = [side for side, tensor in enumerate(node.reads[:2]) if tensor.is_constant and tensor.rank == 2]
        if len(sides) != 1 or len(node.reads) != 2 + (node.op == "Gemm" and bool(node.optional(2))):
            return
        matrix = node.input(sides[0])
        data = node.input(1 - sides[0])
        result = node.outputs[0]
        if not (letters := _letters(node, sides[0], data.rank or 0)):
            return
        of_matrix, of_data, of_result = letters
        summed, new = sorted(of_matrix, key=lambda letter: letter in of_result)
        if summed in of_result or new not in of_result or of_data.replace(summed, "") != of_result.replace(new, ""):
            return
        source = _way(data, of_data.find(summed))
        target = _way(result, of_result.find(new))
        weights = self.builder.name(matrix) if of_matrix[0] == summed else self.builder.swap(matrix, 2)
        if data.rank != 2 and not (source and target):
            source = target = None
            if (of_data[-1:], of_result[-1:]) != (summed, new):
                return
        if not source and not target and node.op != "Einsum" and sides == [1]:
            return
        maker = data.origin.node
        if source and maker and maker.scope is node.scope and maker.op in ELEMENTWISE and data.origin not in self.known:
            # A first step has no product of its own, if the exporter has folded the one with the initial state.
            self._on_rows(maker, source)
        inputs = [self._as_rows(data, source), weights, *(self._as_rows(bias, target) for bias in node.reads[2:])]
        settings = {name: node.attributes[name] for name in ("alpha", "beta") if name in node.attributes}
        self._define(result, self.builder.op("Gemm" if node.op == "Gemm" else "MatMul", *inputs, **settings), target)

    def _on_rows(self, node: Node, way: Flattening) -> None:
        rank = node.outputs[0].rank or 0
        features = 0 if way == _COLUMNS else rank - 1
        if (
            node.op in ELEMENTWISE
            and all(tensor.rank is not None for tensor in node.reads)
            and (way != _COLUMNS or rank == 2)
        ):
            results = self.builder.copy(node, [tensor and self._as_rows(tensor, way) for tensor in node.inputs])
        elif node.op in ("Split", "Concat") and node.attributes.get("axis", 0) % rank == features:
            data = node.reads if node.op == "Concat" else node.reads[:1]
            inputs: list[Operand] = [*(self._as_rows(tensor, way) for tensor in data), *node.reads[len(data) :]]
            settings: dict[str, Any] = {**node.attributes, "axis": 1}
            results = self.builder.node(node.op, inputs, len(node.outputs), **settings)
        elif node.op == "Slice" and [*(ranges := slice_ranges(node))] == [features]:
            start, end, step = ranges[features]
            sizes = self.builder.sizes
            results = [self.builder.slice(self._as_rows(node.input(0), way), sizes(start), sizes(end), [1], [step])]
        else:
            return
        for tensor, rows in zip(node.outputs, results, strict=True):
            self._define(tensor, rows, way)


def _letters(node: Node, matrix_side: int, rank: int) -> tuple[str, str, str] | None:
    """A letter for each axis of the matrix, of the data and of the result, as an Einsum has them."""
    if node.op == "Einsum":
        terms, result = einsum_terms(node)
        return (terms[matrix_side], terms[1 - matrix_side], result) if len(set(terms[matrix_side])) == 2 else None
    if not rank or (matrix_side == 0 and rank > 2):
        return None
    others = string.ascii_uppercase[: rank - 1]
    terms, result = ([others + "k", "kn"], others + "n") if matrix_side else (["nk", "k" + others], "n" + others)
    for side, attribute in enumerate(("transA", "transB")):
        if node.attributes.get(attribute):
            stacks, last_two = terms[side][:-2], terms[side][-2:]
            terms[side] = stacks + last_two[::-1]
    return terms[matrix_side], terms[1 - matrix_side], result


def _way(tensor: Tensor, features: int) -> Flattening | None:
    """How a tensor differs from rows of features. None if it does not, or does in more than axes of size 1."""
    if tensor.rank == 2:
        return _COLUMNS if features == 0 else None
    way = Flattening.of(tensor.shape)
    return way if way and not way.joined and features == (tensor.rank or 0) - 1 else None
