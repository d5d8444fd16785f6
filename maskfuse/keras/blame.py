"""When a model cannot be exported: which layer it is, and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from onnx import NodeProto

from maskfuse.errors import MaskfuseError
from maskfuse.keras.frameworks import gist, tensorflow
from maskfuse.keras.layers import all_layers
from maskfuse.keras.tf_graph import tf_nodes
from maskfuse.keras.trace import Traced

_REMEDIES = (
    (
        r"String|Regex|Unicode|Ragged",
        "turn the text into token ids outside the model, and export the layers after that",
    ),
    (r"FFT|Complex|^Real$|^Imag$", "compute the spectrum outside the model, and export the layers after that"),
)
_ANY_OTHER = "try a higher opset (--opset), or else compute that part outside the model, or write it with other ops"


def require_no_bfloat16(traced: Traced) -> None:
    """tf2onnx takes bfloat16 for float16, and ONNX Runtime has next to no kernels for it."""
    nodes, bfloat16 = (node.proto for node in tf_nodes(traced.function)), tensorflow().bfloat16.as_datatype_enum
    if names := [node.name for node in nodes if any(value.type == bfloat16 for value in node.attr.values())]:
        raise MaskfuseError(
            f"tf2onnx cannot export bfloat16{_places(traced, names)}: build the model with the float32 dtype policy, "
            "copy the weights over with set_weights, and convert that"
        )


def unconverted(traced: Traced, nodes: Sequence[NodeProto], opset: int) -> MaskfuseError:
    ops = sorted({node.op_type for node in nodes})
    remedies = [remedy for pattern, remedy in _REMEDIES if any(re.search(pattern, op) for op in ops)]
    return MaskfuseError(
        f"tf2onnx cannot convert these ops at opset {opset}: {', '.join(ops)}"
        f"{_places(traced, [node.name for node in nodes])}: {'; '.join(remedies) or _ANY_OTHER}"
    )


def failed(traced: Traced, error: Exception) -> MaskfuseError:
    quoted_nodes = re.findall(r"[\w.-]+(?:/[\w.-]+)+", str(error))
    return MaskfuseError(
        f"tf2onnx cannot export {traced.name}{_places(traced, quoted_nodes)}: {gist(error).rstrip('.')}. "
        f"Give the inputs fixed sizes, or {_ANY_OTHER}"
    )


def _places(traced: Traced, node_names: Sequence[str]) -> str:
    """The layers that made these nodes, going by TensorFlow's name scopes. A SavedModel has only the scopes."""
    scopes = [name.split("/")[:-1] for name in node_names]
    if hasattr(traced.owner, "_flatten_layers"):
        leaves = {layer.name: layer for layer in all_layers(traced.owner) if not hasattr(layer, "layers")}
        # A scope that is entered twice gets a number.
        names = ([name for part in scope for name in (part, re.sub(r"_\d+$", "", part))] for scope in scopes)
        outermost = (next((name for name in each if name in leaves), None) for each in names)
        places = [f"layer {name} ({type(leaves[name]).__name__})" for name in outermost if name]
    else:
        places = ["/".join(scope) for scope in scopes if scope]
    places = list(dict.fromkeys(places))
    return f", in {', '.join(places[:3])}{' and others' * (len(places) > 3)}" if places else ""
