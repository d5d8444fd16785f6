"""Keys that tell whether two steps of an unrolled graph do the same work.

An exporter that traces a loop writes each node again for every step, and often each small constant as well. Two steps
do the same work if their nodes have equal operation keys, and read operands with equal keys.
"""

from __future__ import annotations

from collections.abc import Hashable

from maskfuse.graph.view import Node, Tensor

# Exporters share a larger constant between the steps, so its values need not be read.
_MOST_ELEMENTS_COMPARED = 4096


def operation_key(node: Node) -> Hashable:
    """Equal for nodes with the same operator and the same attributes."""
    attributes = tuple(attribute.SerializeToString() for attribute in node.proto.attribute)
    return node.op, attributes


def operand_key(tensor: Tensor) -> Hashable:
    """Equal for small tensors that are known to hold the same values. Any other tensor equals only itself."""
    if tensor.symbolic:
        return tensor.dtype, tensor.shape, tensor.symbolic
    is_small = tensor.size is not None and tensor.size <= _MOST_ELEMENTS_COMPARED
    if not is_small or tensor.value is None:
        return tensor
    if tensor.value.dtype == object:  # strings, whose bytes in the array are only addresses
        return tensor.dtype, tensor.shape, tuple(tensor.value.flat)
    return tensor.dtype, tensor.shape, tensor.value.tobytes()
