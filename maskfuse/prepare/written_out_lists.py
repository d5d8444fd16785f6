"""Replaces lists of tensors by their items, where the items are known, as they are once a loop is written out.

    ConcatFromSequence(SequenceInsert(SequenceConstruct(a), b))        becomes        Concat(a, b)

Few runtimes have lists, and the shape of an item is not known while it is in one.
"""

from __future__ import annotations

from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node, Tensor
from maskfuse.lower.plain_steps import MAX_STEPS

_Items = list[Operand]


def without_known_lists(model: Model) -> Model:
    """The model in which each node that reads a list of known items reads those items instead."""
    root = Patch(model.scope)
    lists: dict[Tensor, _Items] = {}
    for node in model.scope.all_nodes():
        first = node.optional(0)
        items = lists.get(first.origin) if first else None
        patch = root.inside(node.scope)
        made = _new_list(patch.builder, node) if items is None else _changed_list(node, items)
        if made is not None:
            lists[node.outputs[0]] = made
        elif items is not None and node.outputs[0] in node.scope.live:
            value = _read_from_list(patch.builder, node, items)
            if value is not None:
                patch.define(node.outputs[0], value)
    return root.applied_to(model)


def _new_list(builder: Builder, node: Node) -> _Items | None:
    """The items of the list that the node makes from tensors. None for any other node."""
    if node.op == "SequenceEmpty" or node.op == "SequenceConstruct":
        return list(node.reads)
    parts = node.outputs[0].parts
    if node.op != "SplitToSequence" or parts is None:
        return None
    _, axis = parts
    count = node.input(0).dim(axis)
    if not isinstance(count, int) or count > MAX_STEPS:
        return None
    return [builder.op("Gather", node.input(0), index, axis=axis) for index in range(count)]


def _changed_list(node: Node, items: _Items) -> _Items | None:
    """The items after the node has inserted or erased one at a known position. None for any other node."""
    changed = list(items)
    if node.op == "SequenceInsert":
        position = _position(node.optional(2), default=len(items))
        if position is not None and -len(items) <= position <= len(items):
            changed.insert(position, node.input(1))
            return changed
    if node.op == "SequenceErase":
        position = _position(node.optional(1), default=-1)
        if position is not None and -len(items) <= position < len(items):
            del changed[position]
            return changed
    return None


def _read_from_list(builder: Builder, node: Node, items: _Items) -> Operand | None:
    """The tensor that the node computes from a list with these items. None if that is not known."""
    if node.op == "SequenceLength":
        return len(items)
    if node.op == "SequenceAt":
        position = _position(node.input(1), default=0)
        if position is not None and -len(items) <= position < len(items):
            return items[position]
    if node.op == "ConcatFromSequence" and items:
        axis = node.attributes["axis"]
        if node.attributes.get("new_axis"):
            items = [builder.unsqueeze(item, axis) for item in items]
        return builder.concat(items, axis)
    return None


def _position(tensor: Tensor | None, default: int) -> int | None:
    """The number that an optional input holds. None if it is only known at run time."""
    position = default if tensor is None else tensor.integer
    return position if isinstance(position, int) else None
