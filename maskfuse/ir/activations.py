"""Reads the activations of a native node."""

from __future__ import annotations

from maskfuse.graph.native import Native
from maskfuse.graph.view import Node
from maskfuse.ir.recurrence import DEFAULT_ACTIVATIONS, Activation
from maskfuse.ir.refusal import Refusal

# Each activation's defaults for the parameters that it takes. One that has None must be given: ThresholdedRelu's alpha
# is 1 by the standard, and 0 in ONNX Runtime.
_PARAMETERS: dict[str, tuple[float | None, ...]] = {
    **dict.fromkeys(("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("Affine", "ScaledTanh"), (None, None)),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "Elu": (1.0,),
    "ThresholdedRelu": (None,),
}


def native_activations(node: Node) -> tuple[Activation, ...]:
    """The parameters are packed: only an activation that takes one consumes one."""
    usual, spellings = DEFAULT_ACTIVATIONS[node.op], {name.lower().encode(): name for name in _PARAMETERS}
    given = [iter(node.attributes.get(f"activation_{which}", ())) for which in ("alpha", "beta")]
    directions, found = 2 if Native(node).direction == "bidirectional" else 1, []
    for spelled in node.attributes.get("activations", ()):
        name = spellings.get(spelled.lower(), "")
        parameters = [next(values, default) for values, default in zip(given, _PARAMETERS.get(name, ()), strict=False)]
        # Releases of ONNX Runtime disagree on which parameters belong to which direction of an RNN.
        if not name or None in parameters or (parameters and node.op == "RNN" and directions > 1):
            raise Refusal("activation", "runtimes disagree on what its activations and their parameters mean")
        found.append(Activation(name, *parameters))
    own = tuple(found[: len(usual)]) or usual
    if found and (len(own) != len(usual) or tuple(found) not in (own * directions, own * 2)):
        raise Refusal("activation", "its directions have different activations")
    return own
