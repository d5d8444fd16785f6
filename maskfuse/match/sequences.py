"""Proves which axes of a model's inputs are one sequence, or one batch.

Two axes are one if they have one name, or if some node can only run when they are equal. They are not one because
both are dynamic, nor because both have the same fixed size.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from maskfuse.graph.axes import AxisLink, AxisLinks, links_of
from maskfuse.graph.dims import Dim, size_symbols
from maskfuse.graph.operators import operator_of
from maskfuse.graph.protos import required_inputs
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor
from maskfuse.ir.recurrence import LengthMask, Output, Recurrence, Sequence


class Place(NamedTuple):
    """One axis of one tensor."""

    tensor: Tensor
    axis: int

    @property
    def size(self) -> Dim:
        return self.tensor.dim(self.axis)


class _Origin(NamedTuple):
    """Where an axis first appears, and how many positions padding and cutting have added since."""

    place: Place
    added: int = 0


def steps_place(sequence: Sequence) -> Place:
    """The axis of a sequence's steps."""
    return Place(sequence.tensor, sequence.steps_axis)


def rows_place(sequence: Sequence) -> Place:
    """The axis of a sequence's batch."""
    return Place(sequence.tensor, sequence.batch_axis)


def in_turn(scope: Scope, layers: Iterable[Recurrence]) -> Iterator[Node | Recurrence]:
    """Yields the nodes in order, and between them each layer as soon as all that it reads exists."""
    ready_at: dict[Recurrence, int] = {}
    made_at: dict[Tensor, int] = {}

    def position_after(tensor: Tensor) -> int:
        """The position of the first node that can read the tensor."""
        if tensor in made_at:
            return made_at[tensor]
        if tensor.node and tensor.scope is scope:
            return tensor.node.position + 1
        return 0

    for layer in layers:
        ready_at[layer] = max(map(position_after, layer.operands))
        for output in layer.outputs:
            made_at[output.tensor] = ready_at[layer]
    waiting = collections.deque(sorted(ready_at, key=ready_at.__getitem__))
    for node in scope.nodes:
        while waiting and ready_at[waiting[0]] <= node.position:
            yield waiting.popleft()
        yield node


class Sequences:
    """The axes of one graph, sorted into sets that are proved to be equally long. It takes one pass."""

    def __init__(self, scope: Scope, layers: Iterable[Recurrence]) -> None:
        self._origins: dict[Place, _Origin] = {}
        # A union-find over the places where axes first appear.
        self._parents: dict[Place, Place] = {}
        self.input_axes: list[Place] = []
        self._outputs = scope.outputs
        self._start(scope)
        for item in in_turn(scope, layers):
            if isinstance(item, Recurrence):
                self._follow_layer(item)
            elif not scope.live.isdisjoint(item.outputs):
                self._follow_node(item)
        self._inputs_by_root = collections.defaultdict[Place, list[Place]](list)
        for place in self.input_axes:
            self._inputs_by_root[self._root(place)].append(place)

    def inputs_along(self, place: Place) -> list[Place]:
        """The axes of the model's inputs that `place` comes from or must equal. Empty if none is proved."""
        return self._inputs_by_root.get(self._root(self._origin(place).place), [])

    def inputs_as_long_as(self, place: Place) -> list[Place]:
        """Like `inputs_along`, but empty if padding or cutting has changed the length on the way."""
        return [] if self._origin(place).added else self.inputs_along(place)

    def is_in_an_output(self, place: Place) -> bool:
        """Whether an output of the model has this axis."""
        root = self._root(self._origin(place).place)
        for tensor in self._outputs:
            for axis in range(len(tensor.dims)):
                if self._root(self._origin(Place(tensor, axis)).place) == root:
                    return True
        return False

    def is_repetition(self, place: Place) -> bool:
        """Whether the model makes the axis itself, by repeating something, so that it is no axis of an input."""
        first = self._origin(place).place.tensor
        return operator_of(first.op).rule == "repeat" and not self.inputs_along(place)

    def _start(self, scope: Scope) -> None:
        """Lists the axes of the graph's inputs, and joins those that are declared with one name."""
        by_name = collections.defaultdict[str, list[Place]](list)
        for value in required_inputs(scope.graph):
            tensor = scope.tensors[value.name]
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                self.input_axes.append(Place(tensor, axis))
                if dim.dim_param:
                    by_name[dim.dim_param].append(Place(tensor, axis))
        for places in by_name.values():
            # Some exporters give every dynamic axis one name, such as "?". That shows when an input has it twice.
            if len({place.tensor for place in places}) == len(places):
                self._join(map(_Origin, places))

    def _root(self, place: Place) -> Place:
        """The axis that represents the set of equally long axes which `place` is in."""
        root = place
        while root in self._parents:
            root = self._parents[root]
        if root != place:
            self._parents[place] = root
        return root

    def _origin(self, place: Place) -> _Origin:
        """The axis upstream that `place` continues, with the positions added since, or else `place` itself."""
        place = Place(place.tensor.origin, place.axis)
        return self._origins.get(place, _Origin(place))

    def _join(self, origins: Iterable[_Origin]) -> None:
        """Merges the sets of the given origins, whose axes some node or shared name requires to be equally long."""
        # Axes were equally long at their origins only if as many positions have been added to each.
        roots: dict[int, Place] = {}
        for origin in origins:
            root = self._root(origin.place)
            first_root = roots.setdefault(origin.added, root)
            if first_root != root:
                self._parents[root] = first_root

    def _record(self, place: Place, meeting: list[_Origin]) -> None:
        """Records the origin of an axis of a node's result, and joins all the axes that it must equal.

        Those are the input axes in `meeting`, and the axes that its symbolic size refers to. The first becomes its
        origin.
        """
        origins = list(meeting)
        for symbol in size_symbols(place.size):
            if symbol.tensor and symbol.axis is not None and symbol.tensor is not place.tensor:
                origins.append(self._origin(Place(symbol.tensor, symbol.axis)))
        self._join(origins)
        if origins:
            self._origins.setdefault(Place(place.tensor.origin, place.axis), origins[0])

    def _follow_node(self, node: Node) -> None:
        """Records which axes of a node's inputs each axis of its outputs continues."""
        for index, result in enumerate(node.outputs):
            if result.alias or not result.varies or not result.shape:
                continue
            meeting: list[list[_Origin]] = [[] for _ in result.shape]
            for place, link in _linked_axes(node, index):
                origin = self._origin(place)
                added = origin.added + link.front + link.end - link.reach
                meeting[link.axis].append(_Origin(origin.place, added))
            for axis, origins in enumerate(meeting):
                self._record(Place(result, axis), origins)
        if node.op == "MatMul":
            self._join_summed_axes(node.input(0), node.input(1))

    def _join_summed_axes(self, left: Tensor, right: Tensor) -> None:
        """Joins the two axes that a MatMul sums over, if neither operand is a constant."""
        if left.varies and right.varies and left.rank and right.rank:
            summed = [Place(left, left.rank - 1), Place(right, max(right.rank - 2, 0))]
            self._join(map(self._origin, summed))

    def _follow_layer(self, layer: Recurrence) -> None:
        """Joins the steps of a layer's input and mask, and the rows of its input, mask and initial states.

        The axes of the layer's outputs continue those of its input.
        """
        steps = [steps_place(layer.input)]
        rows = [rows_place(layer.input)]
        if isinstance(layer.mask, LengthMask):
            rows.append(Place(layer.mask.tensor, 0))
        elif layer.mask:
            steps.append(steps_place(layer.mask.sequence))
            rows.append(rows_place(layer.mask.sequence))
        for state in layer.given_states:
            is_stacked_first = state.slice_at is not None and state.slice_at[0] == 0
            rows.append(Place(state.tensor, 1 if is_stacked_first else 0))
        steps_origins = self._unless_broadcast(steps)
        rows_origins = self._unless_broadcast(rows)
        self._join(steps_origins)
        self._join(rows_origins)
        for output in layer.outputs:
            steps_axis, rows_axis = output_axes(output)
            self._origins[Place(output.tensor.origin, rows_axis)] = rows_origins[0]
            if steps_axis is not None:
                self._origins[Place(output.tensor.origin, steps_axis)] = steps_origins[0]

    def _unless_broadcast(self, places: list[Place]) -> list[_Origin]:
        """The origins of the given axes, without those that may be broadcast against the first."""
        first, *others = places
        equally_long = [place for place in others if _must_be_as_long(place, first)]
        return [self._origin(place) for place in (first, *equally_long)]


def output_axes(output: Output) -> tuple[int | None, int]:
    """The axis of steps and the axis of rows in an output of a layer. The first is None unless it is a sequence."""
    kinds = ["rows", "units"]
    if output.part == "sequence":
        kinds.insert(1 if output.batch_major else 0, "steps")
    if output.stack_axis is not None:
        kinds.insert(output.stack_axis, "directions")
    steps_axis = kinds.index("steps") if output.part == "sequence" else None
    return steps_axis, kinds.index("rows")


def _must_be_as_long(place: Place, other: Place) -> bool:
    """Whether `place` must be as long as `other`, with which a node combines it.

    An axis of a constant need not be, nor an axis of size 1 that may be broadcast.
    """
    if not place.tensor.varies or place.tensor.shape is None:
        return False
    if place.tensor.shape[place.axis] != 1:
        return True
    return other.tensor.shape is not None and other.tensor.shape[other.axis] == 1


def _linked_axes(node: Node, output: int) -> Iterator[tuple[Place, AxisLink]]:
    """Yields each axis of a node's inputs that continues in the given output, with its link to the axis there."""
    try:
        links: dict[int, AxisLinks] = links_of(node, output)
    except NotKnown:
        return
    if node.op == "ReverseSequence":  # it moves steps within each row, and keeps their number
        links[0] = [AxisLink(axis) for axis in range(len(links[0]))]
    result = node.outputs[output]
    for position, links_of_input in links.items():
        tensor = node.input(position)
        for axis, link in enumerate(links_of_input[: tensor.rank]):
            if link is None or link.axis >= len(result.dims):
                continue
            place = Place(tensor, axis)
            if _must_be_as_long(place, Place(result, link.axis)) or (tensor.varies and not link.is_kept):
                yield place, link
