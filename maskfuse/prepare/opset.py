"""Raises a model's opset with onnx's converter, and does by hand what that gets wrong.

At opset 11 the settings of Clip and Pad became inputs. The converter makes them float32 whatever the type of the data,
and leaves a `value` attribute on a Pad that is not constant. So it is given these nodes without their settings.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

from maskfuse.graph.model import Model
from maskfuse.graph.names import Names
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import STANDARD_DOMAINS, all_names, all_nodes, copy_without, numpy_type, set_opset
from maskfuse.graph.view import Node

_OPSET_WITH_SETTINGS_AS_INPUTS = 11


def raised(model: Model, opset: int) -> Model:
    """Raises ValueError, or whatever the converter's C++ adapters do."""
    if any(node.op_type in ("Resize", "Upsample") for node in all_nodes(model.graph)):
        raise ValueError("its converter changes what Resize and Upsample compute")
    if not model.opset < _OPSET_WITH_SETTINGS_AS_INPUTS <= opset:
        return _converted(model, opset)
    stripped = model.copy()
    originals = _strip_settings(stripped)
    return _with_settings(_converted(stripped, opset), originals)


def _converted(model: Model, opset: int) -> Model:
    """Only the nodes are taken from the converter, which would also rewrite declared shapes and drop metadata."""
    converted = onnx.version_converter.convert_version(model.skeleton, opset).graph
    known = {tensor.name for tensor in model.graph.initializer}
    result = model.copy()
    set_opset(result.skeleton, opset)
    del result.graph.node[:]
    result.graph.node.extend(converted.node)
    result.graph.initializer.extend(tensor for tensor in converted.initializer if tensor.name not in known)
    return result


def _strip_settings(model: Model) -> dict[str, NodeProto]:
    """Changes each Clip and Pad in place, and gives it a new name. Returns the nodes as they were, by those names."""
    taken = all_names(model.graph)
    names = Names(lambda: taken)
    originals = {}
    for node in all_nodes(model.graph):
        if node.op_type not in ("Clip", "Pad") or node.domain not in STANDARD_DOMAINS:
            continue
        original = copy_without(node)
        node.name = names.node(node.op_type)
        originals[node.name] = original
        del node.attribute[:]
        if node.op_type == "Pad":
            # In this mode the converter adds no value.
            node.attribute.append(helper.make_attribute("mode", "edge"))
            node.attribute.extend(attribute for attribute in original.attribute if attribute.name == "pads")
    return originals


def _with_settings(model: Model, originals: dict[str, NodeProto]) -> Model:
    if not originals:
        return model
    root = Patch(model.scope)
    stripped = [node for node in model.scope.all_nodes() if node.proto.name in originals]
    if len(stripped) != len(originals):
        raise ValueError("a Clip or a Pad is inside an operator that is not known")
    for node in stripped:
        _restore(root.inside(node.scope), node, originals[node.proto.name])
    return root.applied_to(model)


def _restore(patch: Patch, node: Node, original: NodeProto) -> None:
    settings: dict[str, Any] = {entry.name: helper.get_attribute_value(entry) for entry in original.attribute}
    proto = patch.edit(node)
    proto.name = original.name
    del proto.attribute[:]
    if original.op_type == "Clip":
        proto.input[1:] = [_scalar(patch, node, settings.get(bound)) for bound in ("min", "max")]
    else:
        mode = settings.get("mode", b"constant")
        proto.attribute.append(helper.make_attribute("mode", mode))
        if mode == b"constant":
            proto.input[2:] = [_scalar(patch, node, settings.get("value"))]
    while not proto.input[-1]:
        del proto.input[-1]


def _scalar(patch: Patch, node: Node, value: float | None) -> str:
    """In the type of the node's data. For None, the empty name."""
    if value is None:
        return ""
    dtype = node.input(0).dtype
    if not dtype:
        raise ValueError(f"the type that a {node.op} node reads is not known")
    with np.errstate(over="ignore"):  # a bound beyond float16's range becomes infinite
        return patch.builder.name(np.array(value).astype(numpy_type(dtype)))
