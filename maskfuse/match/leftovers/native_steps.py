"""Spots a layer that is unrolled into one native op for each step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from maskfuse.graph.native import RECURRENT, Native
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Tensor

# Exporters may copy the weights for each step. This many of them tell one layer's from another's.
_SAMPLE_SIZE = 256


def chained_steps(nodes: Iterable[Node]) -> Iterator[list[Node]]:
    """Each group of one-step native ops with equal weights, of which one starts from what another has computed.

    The nodes must be in the order of the graph.
    """
    steps_by_layer: dict[bytes, list[Node]] = {}
    chained_layers: list[bytes] = []
    # For each tensor, the layers of the last one-step ops on the way to it.
    sources: dict[Tensor, set[bytes]] = {}
    for node in nodes:
        if node.op not in NATIVE_OPS:
            if sources:
                sources.update(_passed_on(node, sources))
            continue
        layer = _layer_of_step(node)
        if layer is None:
            continue
        steps_by_layer.setdefault(layer, []).append(node)
        state = Native(node).initial[0]
        if state and layer in sources.get(state.origin, ()) and layer not in chained_layers:
            chained_layers.append(layer)
        for output in node.outputs:
            sources[output] = {layer}
    return (steps_by_layer[layer] for layer in chained_layers)


def _layer_of_step(native: Node) -> bytes | None:
    """A sample of a native op's recurrent weights. None unless they are constant and the op runs one step."""
    if native.input(0).dims[:1] != (1,):
        return None
    recurrent = native.input(RECURRENT).origin.value
    return None if recurrent is None else recurrent.flat[:_SAMPLE_SIZE].tobytes()


def _passed_on(node: Node, sources: dict[Tensor, set[bytes]]) -> dict[Tensor, set[bytes]]:
    """For each floating-point output of a node, the layers that reach its operands. Empty if no layer does."""
    layers: set[bytes] = set()
    for operand in node.reads:
        layers.update(sources.get(operand.origin, ()))
    if not layers:
        return {}
    return {output: layers for output in node.outputs if output.dtype in FLOATS}
