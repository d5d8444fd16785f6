"""ONNX Runtime 1.18 aborts on a LayerNormalization without a bias, once its result has a second reader.

LayerNormalization(x, scale)        becomes        LayerNormalization(x, scale, scale - scale)
"""

from __future__ import annotations

from maskfuse.graph.patch import Patch


def give_norms_a_bias(patch: Patch) -> None:
    """Adds a bias of zeros to each LayerNormalization that has no bias, and has several readers."""
    for node in patch.scope.live_nodes():
        if node.op == "LayerNormalization" and len(node.inputs) == 2 and len(node.outputs[0].users) > 1:
            scale = node.input(1)
            patch.edit(node).input.append(patch.builder.op("Sub", scale, scale))
