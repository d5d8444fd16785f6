"""Reads the activations of a native node."""

from __future__ import annotations

from maskfuse.graph.native import Native
from maskfuse.graph.view import Node
from maskfuse.ir.recurrence import DEFAULT_ACTIVATIONS, Activation
from maskfuse.ir.refusal import Refusal

# Each activation's defaults for the parameters that it takes, alpha first. One that has None must be given:
# ThresholdedRelu's alpha is 1 by the standard, and 0 in ONNX Runtime.
_PARAMETERS: dict[str, tuple[float | None, ...]] = {
    "Sigmoid": (),
    "Tanh": (),
    "Relu": (),
    "Softsign": (),
    "Softplus": (),
    "Affine": (None, None),
    "ScaledTanh": (None, None),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "Elu": (1.0,),
    "ThresholdedRelu": (None,),
}
# A node may write a name in any case.
_NAME_BY_LOWER_CASE = {name.lower().encode(): name for name in _PARAMETERS}


def native_activations(node: Node) -> tuple[Activation, ...]:
    """The activations of one direction of a native node. Raises unless every direction has the same."""
    defaults = DEFAULT_ACTIVATIONS[node.op]
    listed = _listed_activations(node)
    if not listed:
        return defaults
    directions = 2 if Native(node).direction == "bidirectional" else 1
    # Releases of ONNX Runtime disagree on which parameters belong to which direction of an RNN.
    if node.op == "RNN" and directions == 2 and any(activation.alpha is not None for activation in listed):
        raise _ambiguous()
    of_first_direction = listed[: len(defaults)]
    # A node of one direction may list them twice, as the default of an RNN does.
    is_repeated = listed in (of_first_direction * directions, of_first_direction * 2)
    if len(of_first_direction) != len(defaults) or not is_repeated:
        raise Refusal("activation", "its directions have different activations")
    return of_first_direction


def _listed_activations(node: Node) -> tuple[Activation, ...]:
    """All that a node's attribute lists. Only an activation that takes an alpha or a beta uses up the next one."""
    alphas = iter(node.attributes.get("activation_alpha", ()))
    betas = iter(node.attributes.get("activation_beta", ()))
    activations = []
    for written in node.attributes.get("activations", ()):
        name = _NAME_BY_LOWER_CASE.get(written.lower())
        if name is None:
            raise _ambiguous()
        parameters = []
        for given, default in zip((alphas, betas), _PARAMETERS[name], strict=False):
            parameters.append(next(given, default))
        if None in parameters:
            raise _ambiguous()
        activations.append(Activation(name, *parameters))
    return tuple(activations)


def _ambiguous() -> Refusal:
    return Refusal("activation", "runtimes disagree on what its activations and their parameters mean")
