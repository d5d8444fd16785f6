"""How each operator carries the steps and the batch, and its spelling for any number of them.

A rule writes the node and returns the axes of its outputs, or raises an Obstacle.
"""

from __future__ import annotations

from maskfuse.adapt.axes import ACROSS_TIME, Obstacle
from maskfuse.adapt.rules import computing, moving
from maskfuse.adapt.tracker import Axes, Tracker
from maskfuse.graph.view import Node

_RULES = computing.RULES | moving.RULES


def follow(tracker: Tracker, node: Node) -> Axes:
    if rule := _RULES.get(node.op):
        return rule(tracker, node)
    if not any(tracker.flow(tensor).has_steps for tensor in node.reads):
        raise Obstacle("is not known to treat each row alone")
    mixes = "Pool" in node.op or "Conv" in node.op or "Attention" in node.op or node.op == "ReverseSequence"
    raise Obstacle(ACROSS_TIME if mixes else "is not known to treat each step alone")
