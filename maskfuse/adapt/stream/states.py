"""The inputs and outputs that carry a streamed model from one chunk to the next."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

from onnx import ValueInfoProto, helper

from maskfuse.graph.labels import BATCH, Axis, Factor
from maskfuse.graph.model import STATE_SUFFIX
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import all_names
from maskfuse.graph.tracking import Untraceable


class StateStore:
    """A state has the batch first and fixed sizes after it, whatever shape it has inside the graph."""

    def __init__(self, patch: Patch, batch: Factor) -> None:
        """`batch` is the label of the batch, or its size in the source if that is not followed."""
        self.patch, self.batch = patch, batch
        self.declared: list[ValueInfoProto] = []
        self._taken = all_names(patch.scope.graph)
        self._axes: dict[str, Sequence[Axis]] = {}

    def new(self, owner: str, dtype: int, axes: Sequence[Axis]) -> tuple[str, str]:
        """The name of a new input, and its value with these axes."""
        stem = re.sub(r"\W+", "_", owner).strip("_") or "layer"
        candidates = (f"{stem}_state_{number}" for number in itertools.count())
        name = next(name for name in candidates if self._taken.isdisjoint((name, name + STATE_SUFFIX)))
        factors, order = self._factors(axes)
        sizes = [size if isinstance(size, int) else BATCH.name for size in (factors[axis] for axis in order)]
        self.declared.append(helper.make_tensor_value_info(name, dtype, sizes))
        self._taken.add(name)
        self._axes[name] = axes
        value = self._transposed(name, sorted(range(len(order)), key=order.__getitem__))
        return name, value if len(factors) == len(axes) else self.patch.builder.op("Reshape", value, _numbers(axes))

    def hand_on(self, name: str, value: str) -> None:
        factors, order = self._factors(self._axes[name])
        if len(factors) != len(self._axes[name]):
            value = self.patch.builder.op("Reshape", value, _numbers([(factor,) for factor in factors]))
        self.patch.define(name + STATE_SUFFIX, self._transposed(value, order))

    def _factors(self, axes: Sequence[Axis]) -> tuple[list[Factor], list[int]]:
        """The sizes one by one, and the order that puts the batch first."""
        factors = [factor for axis in axes for factor in axis]
        if [factor for factor in factors if not isinstance(factor, int)] not in ([], [self.batch]):
            raise Untraceable("would need a state whose sizes are not fixed")
        return factors, sorted(range(len(factors)), key=lambda axis: isinstance(factors[axis], int))

    def _transposed(self, value: str, order: list[int]) -> str:
        return value if order == sorted(order) else self.patch.builder.op("Transpose", value, perm=order)


def _numbers(axes: Sequence[Axis]) -> list[int]:
    """As a Reshape takes them, with -1 for the axis that holds the batch."""
    sizes = ([factor for factor in axis if isinstance(factor, int)] for axis in axes)
    return [math.prod(own) if len(own) == len(axis) else -1 for own, axis in zip(sizes, axes, strict=True)]
