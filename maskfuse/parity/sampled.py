"""Finds the outputs that come of random numbers. No two runs agree on those, so only the others can be compared."""

from __future__ import annotations

from dataclasses import dataclass

from maskfuse.graph.model import Model
from maskfuse.graph.operators import NATIVE_OPS, Trait, has_trait
from maskfuse.graph.protos import all_nodes
from maskfuse.graph.view import Node, Tensor, upstream

_TRAINING_MODE = 2


@dataclass(frozen=True)
class Sampling:
    outputs: frozenset[str] = frozenset()
    # One of the operators that draw the numbers.
    op: str = ""
    # Whether the other outputs are too few to tell anything: there are none, or none comes of some recurrent layer.
    hides_too_much: bool = False


def sampling_in(model: Model) -> Sampling:
    if not any(has_trait(node.op_type, Trait.RANDOM) or node.op_type == "Dropout" for node in all_nodes(model.graph)):
        return Sampling()
    scope = model.scope
    random: set[Tensor] = set()
    ops: list[str] = []
    for node in scope.live_nodes():
        drawing = [each.op for each in _with_inner_nodes(node) if _draws(each)]
        ops += drawing
        if drawing or not random.isdisjoint(node.reads):
            random.update(node.outputs)
    sampled = frozenset(name for name in model.outputs if scope.tensors[name] in random)
    if not sampled:
        return Sampling()
    others = [scope.tensors[name] for name in model.outputs if name not in sampled]
    shown = {tensor.node for tensor in upstream(others)}
    layers = [node for node in scope.live_nodes() if _is_recurrent(node) and random.isdisjoint(node.outputs)]
    return Sampling(sampled, min(ops), hides_too_much=not others or not shown.issuperset(layers))


def _with_inner_nodes(node: Node) -> list[Node]:
    return [node, *(inner for body in node.bodies.values() for inner in body.all_nodes())]


def _draws(node: Node) -> bool:
    if node.op == "Dropout":
        training = node.optional(_TRAINING_MODE)
        return training is not None and bool(training.uniform)
    return has_trait(node.op, Trait.RANDOM)


def _is_recurrent(node: Node) -> bool:
    return any(each.op in (*NATIVE_OPS, "Loop", "Scan") for each in _with_inner_nodes(node))
