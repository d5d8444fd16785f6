"""OpenCV 5.1, tract 0.23 and MNN 3.6 compute Softplus as `log(1 + exp(x))`, which overflows in a state that has grown.

Softplus(x)        becomes        Relu(x) + Softplus(-Abs(x)),  in a step that maskfuse wrote
"""

from __future__ import annotations

from maskfuse.graph.names import NEW_PREFIX
from maskfuse.graph.patch import Patch


def keep_softplus_finite(patch: Patch) -> None:
    """Rewrites each Softplus that reads a tensor which maskfuse made, so that `exp` never gets a positive number."""
    op = patch.builder.op
    for node in patch.scope.live_nodes():
        if node.op == "Softplus" and node.input(0).name.startswith(NEW_PREFIX):
            x = node.input(0)
            never_positive = op("Neg", op("Abs", x))
            patch.define(node.outputs[0], op("Add", op("Relu", x), op("Softplus", never_positive)))
