"""Finds steps that look recurrent among the nodes that no form has claimed, so that nothing stays in silence.

Steps look recurrent if they have a cell's gates, or if one matrix multiplies what it has itself produced while new
inputs keep coming in. Layers that only share their weights, as ALBERT's do, take no new inputs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from maskfuse.graph import layout
from maskfuse.graph.protos import FLOATS, NATIVE_OPS
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Kept, Refusal
from maskfuse.match.leftovers.flow import AFFINE, WEIGHTED, Flow, Weights, affine_nodes, reader_of, union
from maskfuse.match.leftovers.gates import cell_gates
from maskfuse.match.leftovers.native_steps import chained_steps
from maskfuse.match.leftovers.step_inputs import step_inputs
from maskfuse.match.reasons import unsupported
from maskfuse.match.weights import not_constant

_IN_CELLS = AFFINE | {"MatMul", "Mul", "Div", "Neg", "Concat", "Cast", "Where", "Min", "Max", "Clip"}
_IN_CELLS |= {"Sigmoid", "HardSigmoid", "Tanh", "Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Softsign", "Softplus"}

# A node that looks recurrent, and the weights of its step.
_Sign = tuple[Node, Weights]


@dataclass(frozen=True)
class Leftover:
    """The steps of one layer."""

    node: Node
    flow: Flow
    weights: Weights

    def kept(self) -> Kept:
        return Kept("unrolled", self.node, _refusal(self.flow, self.weights))

    def inputs(self) -> dict[Tensor, list[Node]]:
        return step_inputs(self.flow, self.weights)

    def includes(self, node: Node) -> bool:
        return not node.bodies and bool(self.flow.nearest(*node.outputs) & self.weights)


def leftovers(scope: Scope, matched: Collection[Recurrence]) -> list[Leftover]:
    nodes = _computing_nodes(scope, matched)
    products = [node for node in nodes if node.op in WEIGHTED and not node.input(1).varies]
    if not products:
        return []
    flow = Flow(scope, products)
    gated = [(node, flow.nearest(gate)) for node, gate in cell_gates(nodes)]
    layers: list[_Sign] = []
    for node, weights in (*gated, *_feedback(flow), *_streamed_simple_cells(flow, scope)):
        if weights:
            same = [layer for layer in layers if _are_one_layer(flow, layer[1], weights)]
            layers = [layer for layer in layers if layer not in same]
            layers.append((same[0][0] if same else node, weights | union(layer[1] for layer in same)))
    return [Leftover(node, flow, weights) for node, weights in layers]


def kept_native_steps(scope: Scope, matched: Collection[Recurrence]) -> Iterator[Kept]:
    reason = "each step is a native op of its own, and they are not one cell that reads one sequence in turn"
    for chain in chained_steps(_computing_nodes(scope, matched)):
        yield Kept("unrolled", chain[0], Refusal("sequence", reason))


def _are_one_layer(flow: Flow, some: Weights, others: Weights) -> bool:
    return bool(some & others) or (flow.feeds(some, others) and flow.feeds(others, some))


def _computing_nodes(scope: Scope, matched: Collection[Recurrence]) -> list[Node]:
    """The nodes whose values, and not only whose shapes, reach an output or a layer. A loop speaks for its body."""
    claimed = {tensor for layer in matched for tensor in layer.interior}
    needed = {*scope.outputs, *(layer.input.tensor for layer in matched)}
    needed |= {state.tensor for layer in matched for state in layer.states}
    found = []

    def visit(graph: Scope) -> None:
        for node in reversed(graph.nodes):
            results = [tensor for tensor in node.outputs if tensor in needed and tensor.fill is None]
            if not results or node.op in ("Shape", "Size") or results[0].compute or results[0] in claimed:
                continue
            found.append(node)
            if node.op == "If" and not _offers_a_native_op(node):
                needed.add(node.input(0))
                for branch in node.bodies.values():
                    needed.update(branch.outputs)
                    visit(branch)
            else:
                needed.update(results[0].origin if results[0].alias and len(results) == 1 else t for t in node.reads)

    visit(scope)
    return found[::-1]


def _offers_a_native_op(choice: Node) -> bool:
    """Steps in the other branch are then the same layer, spelled out for the sizes at which that is faster."""
    return any(node.op in NATIVE_OPS for branch in choice.bodies.values() for node in branch.all_nodes())


def _feedback(flow: Flow) -> Iterator[_Sign]:
    for matrix in flow.fed_back():
        products, inputs, weights = flow.products_of(matrix), set(), matrix
        for node in {node for product in products for node in (reader_of(product), *affine_nodes(product))}:
            data = [t.origin for t in node.reads if t.varies and t.fill is None and t.dtype in FLOATS]
            new = [tensor for tensor in data if not flow.upstream(tensor) & matrix and tensor.rank in (1, 2)]
            if new and len(new) < len(data):
                inputs.update(new)
                weights |= flow.nearest(*new) if node.op != "Concat" else 0
        if len(inputs) > 1:
            yield products[0], weights


def _streamed_simple_cells(flow: Flow, scope: Scope) -> Iterator[_Sign]:
    """One step of a simple RNN has no gates. It shows by a state that the model both takes and returns."""
    for result in layout.returned_matrices(scope):
        if result.node and result.op == "Tanh" and result.shape and result.rank == 2:
            operands = {operand.tensor for operand in flow.operands(flow.nearest(result))}
            states = [t for t in operands if layout.is_fed(t) and (t.shape or ())[1:] == result.shape[1:]]
            if len(operands) == 2 and states:
                yield result.node, flow.nearest(result)


def _refusal(flow: Flow, weights: Weights) -> Refusal:
    products = flow.products_of(weights)
    if len({product.scope for product in products}) > 1:
        return Refusal(
            "masking",
            "each step runs under an If of its own, as static_rnn with sequence_length writes it; "
            "export with dynamic_rnn, or without the lengths",
        )
    if products[0].op == "Conv":
        return Refusal("operator", "the cell is convolutional, and ONNX has no native ConvLSTM")
    if overridable := [product.input(1) for product in products if not product.input(1).compute]:
        return not_constant(overridable[0])
    if foreign := [node for node in _between_steps(flow, weights) if node.op not in _IN_CELLS]:
        return unsupported(min(foreign, key=lambda node: node.position))
    if not flow.feeds(weights, weights):
        return Refusal(
            "equation",
            "it is one step whose state the exporter folded away, or that no native op computes",
        )
    return Refusal("sequence", "the repeated steps are not one LSTM, GRU or RNN cell that reads one input in turn")


def _between_steps(flow: Flow, weights: Weights) -> set[Node]:
    """The nodes on the way from one step's products to the next one's."""
    found, pending = set(), [product.input(0) for product in flow.products_of(weights)]
    while pending:
        tensor = pending.pop().origin
        if tensor.node and tensor.node not in found and tensor.dtype in FLOATS and flow.upstream(tensor) & weights:
            found.add(tensor.node)
            pending += tensor.node.reads
    return found
