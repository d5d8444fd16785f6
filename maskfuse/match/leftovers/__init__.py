"""Finds steps that look recurrent among the nodes that no form has claimed, so that nothing stays in silence.

The test is that a matrix multiplies what it has itself produced, while new inputs keep coming in. Layers that only
share their weights, as ALBERT's do, take no new inputs. Nor does a decoder, which `decoders.py` knows by its gates.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from maskfuse.graph.operators import SHAPE_READERS
from maskfuse.graph.products import has_weights
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.recurrence import Kept, Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.match.leftovers.lineage import Lineage, Weights, union
from maskfuse.match.leftovers.native_steps import chained_steps
from maskfuse.match.leftovers.reasons import why_unmatched
from maskfuse.match.leftovers.signs import Sign, decoder_sign, fed_state_signs, feedback_signs
from maskfuse.match.leftovers.step_inputs import step_inputs

_DECODER = "the input of each step is computed from the step before, as in a decoder, so no native op can run the steps"


@dataclass(frozen=True)
class Leftover:
    """The steps of one layer that was not matched."""

    node: Node
    lineage: Lineage
    weights: Weights
    # Whether the input of each step is computed from the step before.
    is_decoder: bool = False

    def kept(self) -> Kept:
        """The layer as the report lists it, with the likeliest reason."""
        if self.is_decoder:
            return Kept("unrolled", self.node, Refusal("sequence", _DECODER))
        return Kept("unrolled", self.node, why_unmatched(self.lineage, self.weights))

    def inputs(self) -> dict[Tensor, list[Node]]:
        """Each step's input with the nodes that read it, if stacking those inputs may make the steps a layer."""
        return step_inputs(self.lineage, self.weights)

    def includes(self, node: Node) -> bool:
        """Whether a node computes with the results of the layer's products, before any other product."""
        return not node.bodies and bool(self.lineage.nearest(*node.outputs) & self.weights)


def leftovers(scope: Scope, matched: Collection[Recurrence]) -> tuple[list[Leftover], list[Leftover]]:
    """The unmatched layers of repeated steps, and the products that may be one step whose caller feeds its state back.

    The second list is only a guess, since a dense layer with two inputs looks the same.
    """
    products = [node for node in _computing_nodes(scope, matched) if has_weights(node)]
    if not products:
        return [], []
    lineage = Lineage(scope, products)
    repeated = _layers_from(lineage, feedback_signs(lineage))
    repeated += _decoders(lineage, repeated)
    taken = union(layer.weights for layer in repeated)
    fed_states = [sign for sign in fed_state_signs(lineage) if not sign.weights & taken]
    return repeated, _layers_from(lineage, fed_states)


def kept_native_steps(scope: Scope, matched: Collection[Recurrence]) -> Iterator[Kept]:
    """Each unmatched layer that is written as one native op for each step."""
    reason = "each step is a native op of its own, and they are not one cell that reads one sequence in turn"
    for chain in chained_steps(_computing_nodes(scope, matched)):
        yield Kept("unrolled", chain[0], Refusal("sequence", reason))


def _decoders(lineage: Lineage, known: list[Leftover]) -> list[Leftover]:
    """The decoders among the matrices that feed themselves and belong to no known layer."""
    signs = []
    for matrix in lineage.fed_back():
        if any(_are_one_layer(lineage, layer.weights, matrix) for layer in known):
            continue
        sign = decoder_sign(lineage, matrix)
        if sign:
            signs.append(sign)
    return _layers_from(lineage, signs, are_decoders=True)


def _layers_from(lineage: Lineage, signs: Iterable[Sign], are_decoders: bool = False) -> list[Leftover]:
    """Merges the signs that belong to one layer. Each layer stands at the node of an earliest sign."""
    layers: list[Sign] = []
    for sign in signs:
        same = [layer for layer in layers if _are_one_layer(lineage, layer.weights, sign.weights)]
        layers = [layer for layer in layers if layer not in same]
        node = same[0].node if same else sign.node
        weights = sign.weights | union(layer.weights for layer in same)
        layers.append(Sign(node, weights))
    return [Leftover(layer.node, lineage, layer.weights, are_decoders) for layer in layers]


def _are_one_layer(lineage: Lineage, some: Weights, others: Weights) -> bool:
    """Whether two sets of matrices share one, or each feeds the other."""
    return bool(some & others) or (lineage.feeds(some, others) and lineage.feeds(others, some))


def _computing_nodes(scope: Scope, matched: Collection[Recurrence]) -> list[Node]:
    """The nodes whose values, and not only whose shapes, reach an output or a layer, in the order of the graph.

    It includes those in the branches of an If. It leaves out the matched layers, and the bodies of loops, which are
    reported as loops.
    """
    claimed = {tensor for layer in matched for tensor in layer.interior}
    needed = set(scope.outputs)
    for layer in matched:
        needed.add(layer.input.tensor)
        needed.update(state.tensor for state in layer.given_states)
    found = []

    def walk_backwards(graph: Scope) -> None:
        """Adds to `found` each unclaimed node whose values are needed, last to first, inside Ifs too."""
        for node in reversed(graph.nodes):
            results = [tensor for tensor in node.outputs if tensor in needed and tensor.fill is None]
            if not results or node.op in SHAPE_READERS or results[0].is_constant or results[0] in claimed:
                continue
            found.append(node)
            if node.op == "If" and not node.is_ours:
                needed.add(node.input(0))
                for branch in node.bodies.values():
                    needed.update(branch.outputs)
                    walk_backwards(branch)
            elif len(results) == 1 and results[0].alias:
                needed.add(results[0].origin)
            else:
                needed.update(node.reads)

    walk_backwards(scope)
    return found[::-1]
