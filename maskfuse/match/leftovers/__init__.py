"""Finds steps that look recurrent among the nodes that no form has claimed, so that nothing stays in silence.

The test is that a matrix multiplies what it has itself produced, while new inputs keep coming in. Layers that only
share their weights, as ALBERT's do, take no new inputs. Nor does a decoder, which `decoders.py` knows by its gates.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from maskfuse.graph import layout
from maskfuse.graph.operators import CONVOLUTIONS, PLAIN_PRODUCTS
from maskfuse.graph.products import data_operand, has_weights, weights_operand
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.recurrence import Kept, Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.match.leftovers.decoders import decoder_weights
from maskfuse.match.leftovers.lineage import AFFINE, Lineage, Weights, multiplies, reader_of, union
from maskfuse.match.leftovers.native_steps import chained_steps
from maskfuse.match.leftovers.step_inputs import step_inputs
from maskfuse.match.reasons import unsupported
from maskfuse.match.rows import row_width
from maskfuse.match.weights import not_constant

_IN_CELLS = AFFINE | PLAIN_PRODUCTS | {"Einsum", "Mul", "Div", "Neg", "Concat", "Cast", "Where", "Min", "Max", "Clip"}
_IN_CELLS |= {"Sigmoid", "HardSigmoid", "Tanh", "Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Softsign", "Softplus"}

_DECODER = "the input of each step is computed from the step before, as in a decoder, so no native op can run the steps"

# A node that looks recurrent, and the weights of its step.
_Sign = tuple[Node, Weights]


@dataclass(frozen=True)
class Leftover:
    """The steps of one layer."""

    node: Node
    lineage: Lineage
    weights: Weights
    # Whether the input of each step is computed from the step before.
    is_decoder: bool = False

    def kept(self) -> Kept:
        if self.is_decoder:
            return Kept("unrolled", self.node, Refusal("sequence", _DECODER))
        return Kept("unrolled", self.node, _refusal(self.lineage, self.weights))

    def inputs(self) -> dict[Tensor, list[Node]]:
        return step_inputs(self.lineage, self.weights)

    def includes(self, node: Node) -> bool:
        return not node.bodies and bool(self.lineage.nearest(*node.outputs) & self.weights)


def leftovers(scope: Scope, matched: Collection[Recurrence]) -> tuple[list[Leftover], list[Leftover]]:
    """The repeated steps, and what may be a single step whose caller feeds its state back. That proves nothing."""
    products = [node for node in _computing_nodes(scope, matched) if has_weights(node)]
    if not products:
        return [], []
    lineage = Lineage(scope, products)
    repeated = _merged(lineage, _feedback(lineage))
    repeated += _decoders(lineage, repeated)
    taken = union(steps.weights for steps in repeated)
    return repeated, _merged(lineage, (sign for sign in _fed_states(lineage) if not sign[1] & taken))


def _decoders(lineage: Lineage, known: list[Leftover]) -> list[Leftover]:
    signs = []
    for matrix in lineage.fed_back():
        if any(_are_one_layer(lineage, steps.weights, matrix) for steps in known):
            continue
        if weights := decoder_weights(lineage, matrix):
            signs.append((lineage.products_of(matrix)[0], weights))
    return [replace(steps, is_decoder=True) for steps in _merged(lineage, signs)]


def _merged(lineage: Lineage, signs: Iterable[_Sign]) -> list[Leftover]:
    layers: list[_Sign] = []
    for node, weights in signs:
        same = [layer for layer in layers if _are_one_layer(lineage, layer[1], weights)]
        layers = [layer for layer in layers if layer not in same]
        layers.append((same[0][0] if same else node, weights | union(layer[1] for layer in same)))
    return [Leftover(node, lineage, weights) for node, weights in layers]


def kept_native_steps(scope: Scope, matched: Collection[Recurrence]) -> Iterator[Kept]:
    reason = "each step is a native op of its own, and they are not one cell that reads one sequence in turn"
    for chain in chained_steps(_computing_nodes(scope, matched)):
        yield Kept("unrolled", chain[0], Refusal("sequence", reason))


def _are_one_layer(lineage: Lineage, some: Weights, others: Weights) -> bool:
    return bool(some & others) or (lineage.feeds(some, others) and lineage.feeds(others, some))


def _computing_nodes(scope: Scope, matched: Collection[Recurrence]) -> list[Node]:
    """The nodes whose values, and not only whose shapes, reach an output or a layer. A loop speaks for its body."""
    claimed = {tensor for layer in matched for tensor in layer.interior}
    needed = {*scope.outputs, *(layer.input.tensor for layer in matched)}
    needed |= {state.tensor for layer in matched for state in layer.given_states}
    found = []

    def visit(graph: Scope) -> None:
        for node in reversed(graph.nodes):
            results = [tensor for tensor in node.outputs if tensor in needed and tensor.fill is None]
            if not results or node.op in ("Shape", "Size") or results[0].is_constant or results[0] in claimed:
                continue
            found.append(node)
            if node.op == "If" and not node.is_ours:
                needed.add(node.input(0))
                for branch in node.bodies.values():
                    needed.update(branch.outputs)
                    visit(branch)
            else:
                needed.update(results[0].origin if results[0].alias and len(results) == 1 else t for t in node.reads)

    visit(scope)
    return found[::-1]


def _feedback(lineage: Lineage) -> Iterator[_Sign]:
    for matrix in lineage.fed_back():
        products = lineage.products_of(matrix)
        inputs = [{t for t in _met_by(product) if not lineage.upstream(t) & matrix} for product in products]
        if sum(map(bool, inputs)) > 1 and len(set().union(*inputs)) > 1:
            summed = (
                t for product, new in zip(products, inputs, strict=True) for t in new - {*reader_of(product).reads}
            )
            yield products[0], matrix | lineage.nearest(*summed)


def _fed_states(lineage: Lineage) -> Iterator[_Sign]:
    for product, own in lineage.products.items():
        operands = layout.joined_parts(data_operand(product).origin)
        if product.op not in CONVOLUTIONS and any(map(layout.is_fed, operands)):
            summed = lineage.nearest(*_met_by(product) - {*reader_of(product).reads})
            if summed or reader_of(product) is not product:
                yield product, own | summed


def _met_by(product: Node) -> set[Tensor]:
    """The values that a product's operand is joined with, and the first that its result is combined with."""
    own = set(product.outputs)
    pending = list(product.outputs)
    met = {*reader_of(product).reads} if reader_of(product) is not product else set(product.reads[2:])
    while pending:
        for user in (user for user in pending.pop().users if user.op not in ("Shape", "Size")):
            others = {tensor for tensor in user.reads if _is_data(tensor)} - own
            met |= others
            if not others and not multiplies(user, own) and user.outputs[0] not in own:
                own.update(user.outputs)
                pending += user.outputs
    steps = (tensor for tensor in met - own if _is_data(tensor))
    return {
        tensor.origin
        for tensor in steps
        if product.op in CONVOLUTIONS or row_width(tensor) is not None or tensor.rank is None
    }


def _is_data(tensor: Tensor) -> bool:
    """A scalar, such as the scale of a quantised product, is no step's data."""
    return tensor.varies and tensor.fill is None and tensor.dtype in FLOATS and tensor.rank != 0


def _refusal(lineage: Lineage, weights: Weights) -> Refusal:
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
        return Refusal("operator", "the steps are quantised; convert the model before that is done, and pass --int8")
    if overridable := [matrix for matrix in map(weights_operand, products) if not matrix.is_constant]:
        return not_constant(overridable[0])
    if foreign := [node for node in _between_steps(lineage, weights) if node.op not in _IN_CELLS]:
        return unsupported(min(foreign, key=lambda node: node.position))
    if not lineage.feeds(weights, weights):
        return Refusal(
            "equation",
            "it is one step whose state the exporter folded away, or that no native op computes",
        )
    return Refusal("sequence", "the repeated steps are not one LSTM, GRU or RNN cell that reads one input in turn")


def _between_steps(lineage: Lineage, weights: Weights) -> set[Node]:
    """The nodes on the way from one step's products to the next one's."""
    found = set()
    pending = [data_operand(product) for product in lineage.products_of(weights)]
    while pending:
        tensor = pending.pop().origin
        if tensor.node and tensor.node not in found and tensor.dtype in FLOATS and lineage.upstream(tensor) & weights:
            found.add(tensor.node)
            pending += tensor.node.reads
    return found
