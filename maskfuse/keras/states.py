"""What a model carries from one call to the next, which an ONNX model can only take as inputs and give as outputs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from maskfuse import advice
from maskfuse.errors import MaskfuseError
from maskfuse.graph.model import STATE_SUFFIX
from maskfuse.keras import layers
from maskfuse.keras.tf_graph import TfNode, tf_nodes

_ASSIGNING_OP = re.compile(r"Assign\w*VariableOp|ResourceScatter\w+|ResourceStridedSliceAssign")
# The names that Keras gives to a layer's steps: a loop, unrolled cells, cuDNN, or a function of Keras 2.
_STEPS = r"(while|\w*cell|CudnnRNN|PartitionedCall)"


def state_names(stateful: Sequence[Any]) -> list[str]:
    names = []
    for layer in stateful:
        count = len(layers.state_variables(layer))
        names += [f"{layer.name}_state_{number}" for number in range(count)]
    return names


def are_exposed(inputs: Sequence[str], outputs: Sequence[str]) -> bool:
    """Whether an ONNX model with these inputs and outputs has states."""
    return any(re.search(r"_state_\d+$", name) and name + STATE_SUFFIX in outputs for name in inputs)


def assignments(function: Any) -> list[TfNode]:
    """The nodes by which a call changes variables.

    Keras advances its random seeds even where nothing uses them. Those assignments are left out, by their data type.
    """
    variables = (variable for variable in function.variables if "seed_generator_state" not in variable.name)
    dtypes = {variable.dtype.as_datatype_enum for variable in variables}
    assigning = (node for node in tf_nodes(function) if _ASSIGNING_OP.fullmatch(node.proto.op))
    return [node for node in assigning if node.types & dtypes]


def is_in_recurrent_layer(node: TfNode) -> bool:
    """Whether the node's name scope also holds the steps of a recurrent layer."""
    scope, separator, _ = node.proto.name.rpartition("/")
    return any(re.match(re.escape(scope + separator) + _STEPS, name) for name in node.body)


def require_none_lost(lost: Sequence[TfNode]) -> None:
    """Raises if there are assignments that the ONNX model would lose, since only its first run would be right."""
    if not lost:
        return
    remedies = []
    if all(map(is_in_recurrent_layer, lost)) and not advice.was_given(advice.KERAS_MODEL):
        remedies.append("convert the .keras file")
        if not advice.was_given("stream"):
            # Keras 3 saves a signature of any batch size, which the check would try on states of one size.
            remedies.append("pass --stream and each input's --shape")
    remedy = ", or ".join(remedies) or "make that state an input and an output of the model"
    raise MaskfuseError(
        f"the model keeps a state that cannot be exposed (at {lost[0].proto.name}): {remedy}; or, to start every run "
        "from the state that it has now, pass --no-expose-states (expose_states=False)"
    )
