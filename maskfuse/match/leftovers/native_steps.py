"""Spots a layer that is unrolled into one native op for each step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from maskfuse.graph.native import RECURRENT, Native
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Tensor


def chained_steps(nodes: Iterable[Node]) -> Iterator[list[Node]]:
    """For nodes in order: the one-step ops with equal weights, if one starts from what another has computed."""
    layers: dict[bytes, list[Node]] = {}
    chained: dict[bytes, None] = {}
    # The weights of the last such ops on the way to each tensor.
    sources: dict[Tensor, set[bytes]] = {}
    for node in nodes:
        if node.op in NATIVE_OPS:
            recurrent, state = node.input(RECURRENT).origin, Native(node).initial[0]
            if (node.input(0).shape or ())[:1] != (1,) or recurrent.value is None:
                continue
            # Exporters may copy the weights for each step, and a sample tells them from another layer's.
            weights = recurrent.value.flat[:256].tobytes()
            layers.setdefault(weights, []).append(node)
            if state and weights in sources.get(state.origin, ()):
                chained[weights] = None
            sources |= {output: {weights} for output in node.outputs}
        elif sources and (reaching := [sources[t.origin] for t in node.reads if t.origin in sources]):
            sources |= {output: set().union(*reaching) for output in node.outputs if output.dtype in FLOATS}
    return (layers[weights] for weights in chained)
