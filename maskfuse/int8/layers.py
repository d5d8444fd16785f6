"""Groups a model's weights by layer, so that one layer can stay in float32 while the others are rounded."""

from __future__ import annotations

from typing import NamedTuple

from maskfuse.graph.model import Model
from maskfuse.int8.storage import stored_weights
from maskfuse.ir.recurrence import layer_name


class WeightedLayer(NamedTuple):
    """A layer's name for people to read, and the names of its stored weights."""

    name: str
    weights: frozenset[str]


def weighted_layers(model: Model) -> list[WeightedLayer]:
    """The layers whose weights int8 would round. Nodes that share weights, as in the branches of an If, are one."""
    layers: list[WeightedLayer] = []
    for node in model.scope.all_nodes():
        weights = frozenset(tensor.name for tensor in stored_weights([node]))
        if not weights:
            continue
        sharing = [layer for layer in layers if layer.weights & weights]
        name = sharing[0].name if sharing else layer_name(node, "native")
        layers = [layer for layer in layers if layer not in sharing]
        layers.append(WeightedLayer(name, weights.union(*(layer.weights for layer in sharing))))
    return layers
