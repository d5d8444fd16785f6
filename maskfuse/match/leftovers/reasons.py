"""Finds the likeliest reason why steps that look recurrent were not matched."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from maskfuse import advice
from maskfuse.graph.operators import CONVOLUTIONS, PLAIN_CELL_PARTS
from maskfuse.graph.products import data_operand, weights_operand
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Tensor
from maskfuse.graph.walk import walk
from maskfuse.ir.refusal import Refusal
from maskfuse.match.leftovers.lineage import Lineage, Weights
from maskfuse.match.reasons import unsupported
from maskfuse.match.weights import not_constant


def why_unmatched(lineage: Lineage, weights: Weights) -> Refusal:
    """The refusal for the steps that multiply by these weights."""
    products = lineage.products_of(weights)
    if len({product.scope for product in products}) > 1:
        return Refusal(
            "masking",
            "each step runs under an If of its own, as static_rnn with sequence_length writes it; "
            "export with dynamic_rnn, or without the lengths",
        )
    if products[0].op in CONVOLUTIONS:
        return Refusal("operator", "the cell is convolutional, and ONNX has no native ConvLSTM")
    if products[0].op == "MatMulInteger":
        flag = advice.unless_given("int8", ", and pass --int8")
        return Refusal("operator", f"the steps are quantised; convert the model before that is done{flag}")
    for matrix in map(weights_operand, products):
        if not matrix.is_constant:
            return not_constant(matrix)
    foreign = [node for node in _between_steps(lineage, weights) if node.op not in PLAIN_CELL_PARTS]
    if foreign:
        return unsupported(min(foreign, key=lambda node: node.position))
    if not lineage.feeds(weights, weights):
        return Refusal("equation", "it is one step whose state the exporter folded away, or that no native op computes")
    return Refusal("sequence", "the repeated steps are not one LSTM, GRU or RNN cell that reads one input in turn")


def _between_steps(lineage: Lineage, weights: Weights) -> set[Node]:
    """The nodes on the way from one step's products to the next one's."""

    def producers(tensors: Iterable[Tensor]) -> Iterator[Node]:
        """The nodes that make those of the tensors which are floats, and depend on the weights."""
        for tensor in tensors:
            origin = tensor.origin
            if origin.node and origin.dtype in FLOATS and lineage.upstream(origin) & weights:
                yield origin.node

    step_inputs = [data_operand(product) for product in lineage.products_of(weights)]
    return set(walk(producers(step_inputs), lambda node: producers(node.reads)))
