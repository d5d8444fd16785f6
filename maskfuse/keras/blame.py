"""When a model cannot be exported: which layer it is, and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from onnx import NodeProto

from maskfuse.errors import MaskfuseError
from maskfuse.keras.frameworks import gist, tensorflow
from maskfuse.keras.layers import all_layers
from maskfuse.keras.tf_graph import tf_nodes
from maskfuse.keras.trace import Traced

# A pattern for the names of TensorFlow's ops, and what to do about a model that has such ops.
_REMEDIES = (
    (
        r"String|Regex|Unicode|Ragged",
        "turn the text into token ids outside the model, and export the layers after that",
    ),
    (r"FFT|Complex|^Real$|^Imag$", "compute the spectrum outside the model, and export the layers after that"),
)
_ANY_OTHER = "try a higher opset (--opset), or else compute that part outside the model, or write it with other ops"
# The ops by which TextVectorization splits a text into words or characters.
_SPLITTING_OPS = ("StringSplitV2", "UnicodeDecode")
# How many layers an error names.
_MOST_PLACES = 3


def require_no_bfloat16(traced: Traced) -> None:
    """tf2onnx takes bfloat16 for float16, and ONNX Runtime has next to no kernels for it."""
    bfloat16 = tensorflow().bfloat16.as_datatype_enum
    names = [node.proto.name for node in tf_nodes(traced.function) if bfloat16 in node.types]
    if names:
        raise MaskfuseError(
            f"tf2onnx cannot export bfloat16{_places(traced, names)}: build the model with the float32 dtype policy, "
            "copy the weights over with set_weights, and convert that"
        )


def unconverted(traced: Traced, nodes: Sequence[NodeProto], opset: int) -> MaskfuseError:
    """The error for nodes that tf2onnx has left as TensorFlow's."""
    ops = sorted({node.op_type for node in nodes})
    remedies = [remedy for pattern, remedy in _REMEDIES if any(re.search(pattern, op) for op in ops)]
    advice = "; ".join(remedies) or _ANY_OTHER
    is_saved_model = not hasattr(traced.owner, "_flatten_layers")
    if is_saved_model and any(op in _SPLITTING_OPS for op in ops):
        advice += "; or, if that is a TextVectorization layer, convert the .keras file, which then takes token ids"
    places = _places(traced, [node.name for node in nodes])
    return MaskfuseError(f"tf2onnx cannot convert these ops at opset {opset}: {', '.join(ops)}{places}: {advice}")


def failed(traced: Traced, error: Exception) -> MaskfuseError:
    """The error for an exception in tf2onnx, whose text may name nodes as scope/scope/node."""
    quoted_nodes = re.findall(r"[\w.-]+(?:/[\w.-]+)+", str(error))
    return MaskfuseError(
        f"tf2onnx cannot export {traced.name}{_places(traced, quoted_nodes)}: {gist(error).rstrip('.')}. "
        f"Give the inputs fixed sizes, or {_ANY_OTHER}"
    )


def _places(traced: Traced, node_names: Sequence[str]) -> str:
    """Words such as ", in layer A, layer B" for where these nodes come from. A SavedModel has only name scopes."""
    scopes = [name.split("/")[:-1] for name in node_names]
    if hasattr(traced.owner, "_flatten_layers"):
        places = _layers_of(traced.owner, scopes)
    else:
        places = ["/".join(scope) for scope in scopes if scope]
    places = list(dict.fromkeys(places))
    if not places:
        return ""
    words = f", in {', '.join(places[:_MOST_PLACES])}"
    if len(places) > _MOST_PLACES:
        words += " and others"
    return words


def _layers_of(model: Any, scopes: list[list[str]]) -> list[str]:
    """For each of TensorFlow's name scopes, the outermost layer in it that is not a model itself."""
    by_name = {layer.name: layer for layer in all_layers(model) if not hasattr(layer, "layers")}
    places = []
    for scope in scopes:
        names = [name for name in _possible_layer_names(scope) if name in by_name]
        if names:
            outermost = names[0]
            places.append(f"layer {outermost} ({type(by_name[outermost]).__name__})")
    return places


def _possible_layer_names(scope: list[str]) -> Iterator[str]:
    for part in scope:
        yield part
        # A scope that is entered twice gets a number.
        yield re.sub(r"_\d+$", "", part)
