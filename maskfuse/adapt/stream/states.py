"""The inputs and outputs that carry a streamed model from one chunk to the next."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Hashable, Sequence

from onnx import ValueInfoProto, helper

from maskfuse.graph.labels import BATCH, Axis, Factor
from maskfuse.graph.model import STATE_SUFFIX
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import all_names
from maskfuse.graph.tracking import Untraceable


class StateStore:
    """Declares the states of a streamed model.

    To the caller, a state has the batch first and fixed sizes after it, whatever shape it has inside the graph.
    """

    def __init__(self, patch: Patch, batch: Factor) -> None:
        """`batch` is the label of the batch, or its size in the source if the batch stays fixed."""
        self.patch = patch
        self.batch = batch
        # The new inputs.
        self.declared: list[ValueInfoProto] = []
        self._taken_names = all_names(patch.scope.graph)
        # For each state, the axes that it has inside the graph.
        self._inner_axes: dict[str, Sequence[Axis]] = {}
        self._stems: dict[Hashable, str] = {}

    def stem_for(self, owner: Hashable, name: str) -> str:
        """What to name the states of a layer or a node after: `name`, with a number if another owner has that."""
        if owner not in self._stems:
            stem = re.sub(r"\W+", "_", name).strip("_") or "layer"
            candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            self._stems[owner] = next(each for each in candidates if each not in self._stems.values())
        return self._stems[owner]

    def new(self, owner: str, dtype: int, axes: Sequence[Axis]) -> tuple[str, str]:
        """Declares a state input named after `owner`. Returns its name, and its value rearranged to have `axes`."""
        name = self._free_name(owner)
        factors = self._factors_of(axes)
        order = _batch_first_order(factors)
        ordered = [factors[position] for position in order]
        sizes = [factor if isinstance(factor, int) else BATCH.name for factor in ordered]
        self.declared.append(helper.make_tensor_value_info(name, dtype, sizes))
        self._taken_names.add(name)
        self._inner_axes[name] = axes
        inverse_order = [order.index(position) for position in range(len(order))]
        value = self._transposed(name, inverse_order)
        if len(factors) != len(axes):
            value = self.patch.builder.op("Reshape", value, _reshape_target(axes))
        return name, value

    def hand_on(self, name: str, value: str) -> None:
        """Makes `value`, which has the state's inner axes, the output that the next chunk gets as that state."""
        axes = self._inner_axes[name]
        factors = self._factors_of(axes)
        if len(factors) != len(axes):
            unmerged_axes = [(factor,) for factor in factors]
            value = self.patch.builder.op("Reshape", value, _reshape_target(unmerged_axes))
        self.patch.define(name + STATE_SUFFIX, self._transposed(value, _batch_first_order(factors)))

    def _free_name(self, stem: str) -> str:
        """The first name of the form `<stem>_state_<n>` that is free, both for the input and for its output."""
        candidates = (f"{stem}_state_{number}" for number in itertools.count())
        return next(name for name in candidates if self._taken_names.isdisjoint((name, name + STATE_SUFFIX)))

    def _factors_of(self, axes: Sequence[Axis]) -> list[Factor]:
        """The sizes that the axes are products of, in order. Raises if any but the batch is dynamic."""
        factors = list(itertools.chain.from_iterable(axes))
        dynamic = [factor for factor in factors if not isinstance(factor, int)]
        if dynamic and dynamic != [self.batch]:
            raise Untraceable("would need a state whose sizes are not fixed")
        return factors

    def _transposed(self, value: str, order: list[int]) -> str:
        if order == sorted(order):
            return value
        return self.patch.builder.op("Transpose", value, perm=order)


def _batch_first_order(factors: Sequence[Factor]) -> list[int]:
    """The permutation that moves the dynamic size to the front, and keeps the fixed ones in their order."""
    dynamic = [position for position, factor in enumerate(factors) if not isinstance(factor, int)]
    fixed = [position for position, factor in enumerate(factors) if isinstance(factor, int)]
    return dynamic + fixed


def _reshape_target(axes: Sequence[Axis]) -> list[int]:
    """The sizes of the axes as a Reshape takes them, with -1 for the axis that holds the batch."""
    target = []
    for axis in axes:
        fixed = [factor for factor in axis if isinstance(factor, int)]
        target.append(math.prod(fixed) if len(fixed) == len(axis) else -1)
    return target
