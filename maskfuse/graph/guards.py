"""Writes a 1 that no optimiser can fold away, and recognises it again.

    number --> Less(number, number) --> Not --> Cast --> guard operators --> 1

No number is less than itself, NaN included. The 1 comes of the model's inputs all the same, so a tool that folds
constants leaves it. A guard passes it through an operator that some runtime lacks, which then refuses the model.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import FLOATS, INDEX_TYPES, Array
from maskfuse.graph.view import Node, Tensor


class Guard(NamedTuple):
    """An operator that makes a lone 1 of a lone 1, given these other inputs and attributes."""

    # The runtimes that do not have the operator.
    lacked_by: tuple[str, ...]
    first_opset: int
    inputs: tuple[Array, ...] = ()
    attributes: Mapping[str, list[int]] = {}
    # How many axes its result has fewer than its input.
    drops_axes: int = 0


# In the order in which they are applied. A runtime gets the first that it lacks and that the opset has.
GUARDS = {
    "Hardmax": Guard(("MNN",), 1),
    "MaxUnpool": Guard(("tract", "OpenCV"), 9, (np.zeros((1, 1, 1), np.int64),), {"kernel_shape": [1]}),
    "Det": Guard(("OpenVINO",), 11, drops_axes=2),
    "Compress": Guard(("OpenVINO",), 9, (np.array([True]),), drops_axes=2),
}


def guards_against(runtimes: Collection[str], opset: int) -> list[str]:
    """Guard operators of this opset, such that each of the runtimes lacks at least one of them."""
    chosen = []
    waiting = set(runtimes)
    for op, guard in GUARDS.items():
        if opset >= guard.first_opset and not waiting.isdisjoint(guard.lacked_by):
            chosen.append(op)
            waiting.difference_update(guard.lacked_by)
    return chosen


def hidden_one(builder: Builder, number: str, dtype: int) -> str:
    """Writes a 1 that no optimiser can fold, in the shape of `number`, which has one element."""
    never = builder.op("Less", number, number)
    return builder.cast(builder.op("Not", never), dtype)


def guarded(builder: Builder, data: str, dtype: int, operators: Collection[str]) -> str:
    """Multiplies the data by a hidden 1 that passes through these operators. The data has three axes, none empty."""
    corner = builder.op("Gather", builder.flat(data), np.zeros((1, 1, 1), np.int64))
    one = hidden_one(builder, corner, TensorProto.FLOAT)
    for op in operators:
        one = builder.op(op, one, *GUARDS[op].inputs, **GUARDS[op].attributes)
    if dtype != TensorProto.FLOAT:
        one = builder.cast(one, dtype)
    return builder.op("Mul", data, one)


def narrowest_output(outputs: Iterable[Tensor]) -> Tensor | None:
    """The computed, numeric output with the fewest axes and elements, which costs least to multiply by a 1."""
    numbers = [tensor for tensor in outputs if tensor.dtype in FLOATS | INDEX_TYPES]
    computed = [tensor for tensor in numbers if tensor.node and tensor.rank is not None]
    return min(computed, key=lambda tensor: (tensor.rank, math.prod(tensor.fixed_shape)), default=None)


def guards_on(data: Tensor) -> set[str]:
    """The guard operators that `guarded` put on this tensor. Empty if `guarded` did not make the tensor."""
    found: set[str] = set()
    if data.node is None or data.op != "Mul":
        return found
    node = data.node.input(1).node
    while node and (node.op in GUARDS or node.op == "Cast"):
        found.add(node.op)
        node = node.input(0).node
    return found - {"Cast"}


def shape_of_one(node: Node) -> list[int] | None:
    """The shape of the node's result, if that is proved to be a hidden 1, before or after a guard operator."""
    if node.op != "Cast" and node.op not in GUARDS:
        return None
    data = node.input(0)
    if data.rank is None or data.size != 1:
        return None
    if node.op == "Cast":
        return [1] * data.rank if _is_never_less(data) else None
    guard = GUARDS[node.op]
    if data.rank == 3 and data.uniform == 1 and _has_settings(node, guard):
        return [1] * (data.rank - guard.drops_axes)
    return None


def _is_never_less(flag: Tensor) -> bool:
    """Whether the flag is `Not(Less(x, x))`, which is always true."""
    if flag.node is None or flag.op != "Not":
        return False
    less = flag.node.input(0).node
    return less is not None and less.op == "Less" and less.input(0) is less.input(1)


def _has_settings(node: Node, guard: Guard) -> bool:
    """Whether the node has exactly the guard's attributes and further inputs."""
    given = [tensor.elements for tensor in node.reads[1:]]
    if node.attributes != guard.attributes or len(given) != len(guard.inputs):
        return False
    pairs = zip(given, guard.inputs, strict=True)
    return all(value is not None and np.array_equal(value, wanted) for value, wanted in pairs)
