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
from maskfuse.graph.operators import RESIZES, WITH_FLOAT_SETTINGS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import STANDARD_DOMAINS, all_names, all_nodes, copy_without, numpy_type, set_opset
from maskfuse.graph.view import Node

_OPSET_WITH_SETTINGS_AS_INPUTS = 11


def raised(model: Model, opset: int) -> Model:
    """A copy of the model at a higher opset. Fails with a ValueError, or with any error of the converter's C++ code."""
    if any(node.op_type in RESIZES for node in all_nodes(model.graph)):
        raise ValueError("its converter changes what Resize and Upsample compute")
    settings_become_inputs = model.opset < _OPSET_WITH_SETTINGS_AS_INPUTS <= opset
    if not settings_become_inputs:
        return _converted(model, opset)
    stripped = model.copy()
    originals = _strip_settings(stripped)
    return _with_settings(_converted(stripped, opset), originals)


def _converted(model: Model, opset: int) -> Model:
    """A copy of the model with the nodes, and any new initializers, that onnx's converter makes for the opset.

    Nothing else is taken from the converter, which would also rewrite declared shapes and drop metadata.
    """
    converted = onnx.version_converter.convert_version(model.skeleton, opset).graph
    known = {tensor.name for tensor in model.graph.initializer}
    result = model.copy()
    set_opset(result.skeleton, opset)
    del result.graph.node[:]
    result.graph.node.extend(converted.node)
    result.graph.initializer.extend(tensor for tensor in converted.initializer if tensor.name not in known)
    return result


def _strip_settings(model: Model) -> dict[str, NodeProto]:
    """Removes the float settings of each Clip and Pad of the model, in place, and gives each a unique name.

    Returns the nodes as they were, by those new names.
    """
    taken = all_names(model.graph)
    names = Names(lambda: taken)
    originals = {}
    for node in all_nodes(model.graph):
        if node.op_type not in WITH_FLOAT_SETTINGS or node.domain not in STANDARD_DOMAINS:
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
    """The converted model, with the name and the settings of each stripped Clip and Pad put back."""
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
    """Gives a converted Clip or Pad its old name, and its old float attributes as inputs."""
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
    # Optional inputs at the end are left out, and not given empty names.
    while not proto.input[-1]:
        del proto.input[-1]


def _scalar(patch: Patch, node: Node, value: float | None) -> str:
    """A constant with the value, in the type of the node's data. None gives the empty name of an absent input."""
    if value is None:
        return ""
    dtype = node.input(0).dtype
    if not dtype:
        raise ValueError(f"the type that a {node.op} node reads is not known")
    with np.errstate(over="ignore"):  # a bound beyond float16's range becomes infinite
        return patch.builder.name(np.array(value).astype(numpy_type(dtype)))
