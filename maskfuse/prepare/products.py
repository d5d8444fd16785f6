"""Writes a step's products as rows times a matrix, and moves the nodes after each product onto those rows.

    Einsum("ab,b->a", W, x)        (W @ x.T).T        x[1, batch, features] @ W        all become        x @ W'

The matcher knows only that last spelling. Each tensor of the source is also restored from its rows, and those restoring
nodes die where nothing reads them.
"""

from __future__ import annotations

import string
from typing import Any, NamedTuple

from maskfuse.graph.axes import einsum_terms, keeps_axis
from maskfuse.graph.builder import Operand
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.operators import ELEMENTWISE, PLAIN_PRODUCTS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import layer_name
from maskfuse.prepare.flattening import Columns, FeatureAxes, Flattening, flattening_of

_COLUMNS = Columns()


def respell_products(patch: Patch) -> None:
    """Rewrites each product with a constant matrix in one graph, unless it is rows times that matrix already."""
    writer = _RowWriter(patch)
    for node in patch.scope.live_nodes():
        result = node.outputs[0]
        if result.dtype in FLOATS and not result.is_constant and not result.alias:
            writer.rewrite(node)


class _Product(NamedTuple):
    """A node that multiplies data by a constant matrix. The product sums over one axis of each."""

    data: Tensor
    matrix: Tensor
    is_matrix_first: bool
    # Whether the product sums over the matrix's columns, and not over its rows.
    is_matrix_transposed: bool
    # The axis of the data that is summed over, and the axis of the result that takes its place.
    data_axis: int
    result_axis: int
    # Whether both of those axes come last. An Einsum's equation shows that even where the ranks are not known.
    has_features_last: bool


class _Rewritten(NamedTuple):
    """A tensor of the source that is computed as a matrix of rows now."""

    rows: str
    # How the source's shape differs from those rows.
    flattening: Flattening


class _RowWriter:
    """Rewrites the nodes of one graph, which must be given in the graph's order."""

    def __init__(self, patch: Patch) -> None:
        self._patch = patch
        self._builder = patch.builder
        self._rewritten: dict[Tensor, _Rewritten] = {}

    def rewrite(self, node: Node) -> None:
        """Writes a node on rows, if it is a product or reads a tensor that is computed as rows now."""
        self._patch.names.layer = layer_name(node, "unrolled")
        if node.op in PLAIN_PRODUCTS or node.op == "Einsum":
            self._rewrite_product(node)
            return
        operands = [self._rewritten[tensor.origin] for tensor in node.reads if tensor.origin in self._rewritten]
        flattenings = {operand.flattening for operand in operands}
        if len(flattenings) != 1:
            return
        flattening = flattenings.pop()
        result = node.outputs[0]
        if flattening == _COLUMNS and _swaps_two_axes(node):
            self._patch.define(result, operands[0].rows)
        elif flattening in (_COLUMNS, flattening_of(result.shape)):
            self._rewrite_on_rows(node, flattening)

    def _rewrite_product(self, node: Node) -> None:
        """Writes a product with a constant matrix as a MatMul or a Gemm, with the rows first and the matrix second."""
        product = _as_product(node)
        if product is None:
            return
        builder = self._builder
        weights = builder.swap(product.matrix, 2) if product.is_matrix_transposed else builder.name(product.matrix)
        flattenings = _flattenings_around(product, node.outputs[0])
        if flattenings is None:
            return
        of_data, of_result = flattenings
        is_plain_already = not of_data and not of_result and node.op != "Einsum" and not product.is_matrix_first
        if is_plain_already:
            return
        if of_data:
            self._rewrite_maker(product.data.origin, node, of_data)
        rows = self._rows_of(product.data, of_data)
        biases = [self._rows_of(bias, of_result) for bias in node.reads[2:]]
        factors = {name: node.attributes[name] for name in ("alpha", "beta") if name in node.attributes}
        op = "Gemm" if node.op == "Gemm" else "MatMul"
        self._define(node.outputs[0], builder.op(op, rows, weights, *biases, **factors), of_result)

    def _rewrite_maker(self, data: Tensor, product: Node, flattening: Flattening) -> None:
        """Moves the elementwise node that makes a product's data onto rows, if no earlier product has led to that.

        A first step has no product of its own, if the exporter has folded the product with the initial state.
        """
        maker = data.node
        if maker and maker.scope is product.scope and maker.op in ELEMENTWISE and data not in self._rewritten:
            self._rewrite_on_rows(maker, flattening)

    def _rewrite_on_rows(self, node: Node, flattening: Flattening) -> None:
        """Writes a node on rows, if it is elementwise, or cuts or joins features. Any other node stays."""
        if node.op in ELEMENTWISE:
            results = self._elementwise(node, flattening)
        elif node.op == "Slice":
            results = self._slice(node, flattening)
        elif node.op == "Split":
            results = self._split_or_concat(node, flattening, data_count=1)
        elif node.op == "Concat":
            results = self._split_or_concat(node, flattening, data_count=len(node.reads))
        else:
            return
        if results:
            for tensor, rows in zip(node.outputs, results, strict=True):
                self._define(tensor, rows, flattening)

    def _elementwise(self, node: Node, flattening: Flattening) -> list[str] | None:
        """The results of an elementwise node on rows. None if it is not known how its operands broadcast."""
        if any(tensor.rank is None for tensor in node.reads):
            return None
        if flattening == _COLUMNS and node.outputs[0].rank != 2:
            return None
        inputs = [self._rows_of(tensor, flattening) if tensor else None for tensor in node.inputs]
        return self._builder.copy(node, inputs)

    def _split_or_concat(self, node: Node, flattening: Flattening, data_count: int) -> list[str] | None:
        """The results on rows, or None unless the node's axis is the features. Its first inputs are its data."""
        rank = len(node.outputs[0].dims)
        if rank == 0 or node.attributes.get("axis", 0) % rank != _features_axis(node.outputs[0], flattening):
            return None
        inputs: list[Operand] = [self._rows_of(tensor, flattening) for tensor in node.reads[:data_count]]
        inputs += node.reads[data_count:]
        settings: dict[str, Any] = {**node.attributes, "axis": 1}
        return self._builder.node(node.op, inputs, len(node.outputs), **settings)

    def _slice(self, node: Node, flattening: Flattening) -> list[str] | None:
        """The result of a Slice on rows. None unless the Slice cuts the features and no other axis."""
        ranges = slice_ranges(node)
        features_axis = _features_axis(node.outputs[0], flattening)
        if list(ranges) != [features_axis]:
            return None
        start, end, step = ranges[features_axis]
        builder = self._builder
        rows = self._rows_of(node.input(0), flattening)
        return [builder.slice(rows, builder.sizes(start), builder.sizes(end), [1], [step])]

    def _rows_of(self, operand: Tensor, flattening: Flattening | None) -> str:
        """An operand in the form that a node on rows needs. `flattening` is None where the source has rows already."""
        tensor = operand.origin
        rewritten = self._rewritten.get(tensor)
        if rewritten and rewritten.flattening == flattening:
            return rewritten.rows
        if flattening == _COLUMNS and tensor.rank == 1:
            # Beside columns, a vector has one number for each sequence.
            return self._builder.unsqueeze(tensor, 1)
        if flattening == _COLUMNS and tensor.node and _swaps_two_axes(tensor.node):
            return self._builder.name(tensor.node.input(0))
        if flattening and tensor.rank == flattening.rank:
            return flattening.to_matrix(self._builder, tensor)
        # An operand of a lower rank is the same for every row, and broadcasts as it is.
        return self._builder.name(tensor)

    def _define(self, tensor: Tensor, rows: str, flattening: Flattening | None) -> None:
        """Has a tensor of the source come from these rows, and notes the rows for the nodes that read the tensor."""
        if flattening is None:
            self._patch.define(tensor, rows)
            return
        self._patch.define(tensor, flattening.from_matrix(self._builder, rows))
        self._rewritten[tensor] = _Rewritten(rows, flattening)


def _swaps_two_axes(node: Node) -> bool:
    """Whether a node is a Transpose that moves the first axis to second place, as that of a matrix does."""
    return node.op == "Transpose" and keeps_axis(node, 0, 0) == 1


def _features_axis(tensor: Tensor, flattening: Flattening) -> int:
    return 0 if flattening == _COLUMNS else len(tensor.dims) - 1


def _as_product(node: Node) -> _Product | None:
    """Reads a MatMul, Gemm or Einsum as data times a constant matrix. None if the node does anything else."""
    matrix_sides = [side for side, tensor in enumerate(node.reads[:2]) if tensor.is_constant and tensor.rank == 2]
    has_bias = node.op == "Gemm" and node.optional(2) is not None
    operand_count = 3 if has_bias else 2
    if len(matrix_sides) != 1 or len(node.reads) != operand_count:
        return None
    matrix_side = matrix_sides[0]
    data = node.input(1 - matrix_side)
    letters = _axis_letters(node, matrix_side, len(data.dims))
    if letters is None:
        return None
    # The axis of the matrix that is summed over is the one that the result lacks.
    summed, new = sorted(letters.matrix, key=lambda letter: letter in letters.result)
    if summed in letters.result or new not in letters.result:
        return None
    if letters.data.replace(summed, "") != letters.result.replace(new, ""):
        return None  # the other axes of the data do not come through in their order
    return _Product(
        data=data,
        matrix=node.input(matrix_side),
        is_matrix_first=matrix_side == 0,
        is_matrix_transposed=letters.matrix[0] != summed,
        data_axis=letters.data.find(summed),
        result_axis=letters.result.find(new),
        has_features_last=letters.data.endswith(summed) and letters.result.endswith(new),
    )


class _Letters(NamedTuple):
    """A letter for each axis of a product's tensors, as in an Einsum's equation. Axes that match share a letter."""

    matrix: str
    data: str
    result: str


def _axis_letters(node: Node, matrix_side: int, data_rank: int) -> _Letters | None:
    """The equation of a product whose input `matrix_side` is a matrix. A `data_rank` of 0 stands for unknown."""
    if node.op == "Einsum":
        terms, result = einsum_terms(node)
        if len(set(terms[matrix_side])) != 2:
            return None
        return _Letters(terms[matrix_side], terms[1 - matrix_side], result)
    if data_rank == 0 or (matrix_side == 0 and data_rank > 2):
        return None
    # "k" is the axis that is summed over, and "n" is the new one.
    others = string.ascii_uppercase[: data_rank - 1]
    if matrix_side == 0:
        terms = ["nk", "k" + others]
        result = "n" + others
    else:
        terms = [others + "k", "kn"]
        result = others + "n"
    for side, attribute in enumerate(("transA", "transB")):
        if node.attributes.get(attribute):
            last_two = terms[side][-2:]
            terms[side] = terms[side][:-2] + last_two[::-1]
    return _Letters(terms[matrix_side], terms[1 - matrix_side], result)


def _flattenings_around(product: _Product, result: Tensor) -> tuple[Flattening | None, Flattening | None] | None:
    """How to make rows of a product's data and of its result. Each is None if that tensor is taken as it is.

    None in place of the pair means that the product cannot be written as rows times a matrix.
    """
    of_data = _flattening_to_rows(product.data, product.data_axis)
    of_result = _flattening_to_rows(result, product.result_axis)
    if product.data.rank == 2 or (of_data and of_result):
        return of_data, of_result
    # A MatMul takes data of any rank, as long as the features come last.
    return (None, None) if product.has_features_last else None


def _flattening_to_rows(tensor: Tensor, features_axis: int) -> Flattening | None:
    """How a tensor differs from rows of features. None if it does not, or does in more than axes of size 1."""
    if tensor.rank == 2:
        return _COLUMNS if features_axis == 0 else None
    flattening = flattening_of(tensor.shape)
    if isinstance(flattening, FeatureAxes) or features_axis != len(tensor.dims) - 1:
        return None
    return flattening
