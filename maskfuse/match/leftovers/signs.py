"""The three signs of a recurrent step: feedback with new inputs, a decoder's gates, and a state fed by the caller."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from maskfuse.graph import layout
from maskfuse.graph.operators import CONVOLUTIONS, SHAPE_READERS
from maskfuse.graph.products import data_operand
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Tensor
from maskfuse.match.leftovers.decoders import decoder_weights
from maskfuse.match.leftovers.lineage import Lineage, Weights, multiplies, reader_of
from maskfuse.match.rows import row_width


class Sign(NamedTuple):
    """A product that looks recurrent, and all the weights of its step."""

    node: Node
    weights: Weights


def feedback_signs(lineage: Lineage) -> Iterator[Sign]:
    """A sign for each matrix that multiplies its own results, while several steps each bring in a new input."""
    for matrix in lineage.fed_back():
        products = lineage.products_of(matrix)
        steps_with_input = 0
        inputs: set[Tensor] = set()
        weights = matrix
        for product in products:
            new = {tensor for tensor in _met_by(product) if not lineage.upstream(tensor) & matrix}
            if new:
                steps_with_input += 1
            inputs |= new
            weights |= _weights_summed_in(lineage, product, new)
        if steps_with_input > 1 and len(inputs) > 1:
            yield Sign(products[0], weights)


def decoder_sign(lineage: Lineage, matrix: Weights) -> Sign | None:
    """The sign for a matrix that multiplies its own results, if it does so in the gates of a cell."""
    weights = decoder_weights(lineage, matrix)
    if not weights:
        return None
    return Sign(lineage.products_of(matrix)[0], weights)


def fed_state_signs(lineage: Lineage) -> Iterator[Sign]:
    """A sign for each product of a model's input that is joined or summed with other data, as a state would be."""
    for product, matrix in lineage.products.items():
        operands = layout.joined_parts(data_operand(product).origin)
        if product.op in CONVOLUTIONS or not any(layout.is_fed(operand) for operand in operands):
            continue
        summed = _weights_summed_in(lineage, product, _met_by(product))
        has_joined_operands = reader_of(product) is not product
        if summed or has_joined_operands:
            yield Sign(product, matrix | summed)


def _weights_summed_in(lineage: Lineage, product: Node, met: set[Tensor]) -> Weights:
    """The matrices that last made the tensors which a product meets, leaving out what the product itself reads."""
    return lineage.nearest(*met.difference(reader_of(product).reads))


def _met_by(product: Node) -> set[Tensor]:
    """The data that a product's operand is joined with, and the first data that its result is combined with."""
    reader = reader_of(product)
    # A Gemm adds its third input.
    met = set(product.reads[2:]) if reader is product else set(reader.reads)
    results, combined = _combined_with_result(product)
    data = [tensor for tensor in (met | combined) - results if _is_data(tensor)]
    if product.op not in CONVOLUTIONS:
        data = [tensor for tensor in data if tensor.rank is None or row_width(tensor) is not None]
    return {tensor.origin for tensor in data}


def _combined_with_result(product: Node) -> tuple[set[Tensor], set[Tensor]]:
    """Follows a product's result until it meets other data or another product.

    Returns the tensors on the way, which are made from that result alone, and the other data that they meet.
    """
    results = set(product.outputs)
    met: set[Tensor] = set()
    pending = list(product.outputs)
    while pending:
        for user in pending.pop().users:
            if user.op in SHAPE_READERS:
                continue
            others = {tensor for tensor in user.reads if _is_data(tensor)} - results
            met |= others
            if not others and not multiplies(user, results) and user.outputs[0] not in results:
                results.update(user.outputs)
                pending += user.outputs
    return results, met


def _is_data(tensor: Tensor) -> bool:
    """Whether a tensor may be a step's input or state. A scalar, such as the scale of a quantised product, is not."""
    return tensor.varies and tensor.fill is None and tensor.dtype in FLOATS and tensor.rank != 0
