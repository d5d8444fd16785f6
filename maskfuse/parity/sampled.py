"""Finds the outputs that come of random numbers. No two runs agree on those, so only the others can be compared."""

from __future__ import annotations

from dataclasses import dataclass

from maskfuse.graph.model import Model
from maskfuse.graph.operators import LOOPS, NATIVE_OPS, Trait, has_trait
from maskfuse.graph.protos import all_nodes
from maskfuse.graph.view import Node, Tensor, upstream
from maskfuse.parity.nesting import with_inner_nodes

# The position of the input that turns a Dropout on.
_TRAINING_MODE = 2


@dataclass(frozen=True)
class Sampling:
    """What random numbers do to a model."""

    # The outputs that depend on random numbers.
    outputs: frozenset[str] = frozenset()
    # One of the operators that draw the numbers.
    op: str = ""
    # Whether the other outputs are too few for a check: there are none, or they leave out some recurrent layer.
    hides_too_much: bool = False


def sampling_in(model: Model) -> Sampling:
    """Finds which of the model's outputs are random, and whether enough is left to compare."""
    if not any(has_trait(node.op_type, Trait.RANDOM) or node.op_type == "Dropout" for node in all_nodes(model.graph)):
        return Sampling()
    random_tensors: set[Tensor] = set()
    drawing_ops: list[str] = []
    for node in model.scope.live_nodes():
        drawing_here = [each.op for each in with_inner_nodes(node) if _draws_random_numbers(each)]
        drawing_ops += drawing_here
        if drawing_here or not random_tensors.isdisjoint(node.reads):
            random_tensors.update(node.outputs)
    sampled = frozenset(name for name in model.outputs if model.scope.tensors[name] in random_tensors)
    if not sampled:
        return Sampling()
    return Sampling(sampled, min(drawing_ops), _hides_too_much(model, random_tensors))


def _hides_too_much(model: Model, random_tensors: set[Tensor]) -> bool:
    """Whether all outputs are random, or some recurrent layer that is not random leads to random outputs alone."""
    outputs = [model.scope.tensors[name] for name in model.outputs]
    comparable_outputs = [tensor for tensor in outputs if tensor not in random_tensors]
    if not comparable_outputs:
        return True
    checked_nodes = {tensor.node for tensor in upstream(comparable_outputs)}
    layers = [node for node in model.scope.live_nodes() if _is_recurrent(node)]
    return any(random_tensors.isdisjoint(layer.outputs) and layer not in checked_nodes for layer in layers)


def _draws_random_numbers(node: Node) -> bool:
    if node.op == "Dropout":
        training = node.optional(_TRAINING_MODE)
        return training is not None and bool(training.uniform)
    return has_trait(node.op, Trait.RANDOM)


def _is_recurrent(node: Node) -> bool:
    """Whether the node is, or has in a subgraph, a native recurrent op or a loop."""
    return any(each.op in NATIVE_OPS or each.op in LOOPS for each in with_inner_nodes(node))
