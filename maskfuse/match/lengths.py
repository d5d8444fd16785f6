"""Proves that a layer's lengths count a mask, and that the layer's steps are that mask's steps in a known order."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from onnx import TensorProto

from maskfuse import advice
from maskfuse.graph.dims import Dim, is_at_least, size_symbols
from maskfuse.graph.operators import COUNTING_REDUCTIONS, MOVES, RESHAPES
from maskfuse.graph.protos import FLOATS, INDEX_TYPES
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor, before, upstream
from maskfuse.ir import recurrence as ir
from maskfuse.ir.recurrence import LengthMask, Recurrence, StepMask
from maskfuse.match.sequences import Place, Sequences
from maskfuse.match.timeline import Timeline, declared_names, is_like


class Unproved(Exception):
    """The lengths come from a sum, and the message says what could not be proved of it."""

    def __init__(self, reason: str, is_of_mask: bool = True) -> None:
        super().__init__(reason)
        # Whether that sum may be one of a mask.
        self.is_of_mask = is_of_mask


@dataclass(frozen=True)
class Count:
    """The number of steps at which a boolean tensor is true, or with `inverted` false."""

    flags: Tensor
    time_axis: int
    inverted: bool
    # The output of the node that sums the flags.
    total: Tensor = field(compare=False)


def count_behind(lengths: Tensor) -> Count | None:
    """The count of a mask that the lengths are. None if they come from no sum.

    Raises Unproved if they come from a sum, and may differ from such a count.
    """
    sources = upstream([lengths], _keeps_a_number_a_row)
    total = next((tensor for tensor in sources if tensor.op in COUNTING_REDUCTIONS), None)
    if total is None or total.node is None:
        return None
    flags = _summed_booleans(total.node)
    count = Count(flags, _summed_axis(total.node, flags), inverted=False, total=total)
    tensor = lengths.origin
    while tensor is not total:
        tensor, count = _one_node_back(tensor, count)
    return count


def _keeps_a_number_a_row(node: Node) -> bool:
    """Whether a node may lie between the sum of a mask and the lengths."""
    is_summary = node.op.startswith("Reduce") or node.op == "Shape" or node.op == "TopK"
    return not is_summary and not node.bodies and len(node.outputs[0].dims) < 3


def _summed_booleans(reduction: Node) -> Tensor:
    """The boolean tensor that is cast to numbers and then summed. Raises Unproved if anything else is summed."""

    def is_cast_to_number(node: Node) -> bool:
        return node.op == "Cast" and node.outputs[0].dtype != TensorProto.BOOL

    flags = before(reduction.input(0), is_cast_to_number)
    if flags.dtype == TensorProto.BOOL:
        return flags
    source = before(flags, lambda node: node.op in MOVES)
    reason = f"{source.name!r}, which is summed, is not boolean"
    if source.node:
        raise Unproved(reason, is_of_mask=False)
    flags_to_add = f"--assume-binary {source.name}" + advice.unless_given("repair", " --repair")
    raise Unproved(f"{reason}; if it holds only 0 and 1, pass {flags_to_add}")


def _summed_axis(reduction: Node, flags: Tensor) -> int:
    """Which of a mask's first two axes is summed. Raises Unproved for any other sum, or a shape that no mask has."""
    if flags.rank in (2, 3) and flags.dims[2:] in ((), (1,)):
        with contextlib.suppress(NotKnown):
            listed = reduction.integers("axes", 1) or []
            # A third axis has size 1, so summing it changes nothing.
            axes: set[int] = {axis % len(flags.dims) for axis in listed} - {2}
            if len(axes) == 1:
                return axes.pop()
    raise Unproved("the sum is not along one axis of a matrix of batch and steps", is_of_mask=False)


def _one_node_back(tensor: Tensor, count: Count) -> tuple[Tensor, Count]:
    """The operand from which a tensor gets its count, and what is counted with that node taken into account.

    Raises Unproved if the node may change the count. Only making an empty row one step long is allowed.
    """
    node = tensor.node
    assert node is not None
    if node.op in RESHAPES or (node.op == "Cast" and tensor.dtype in INDEX_TYPES | FLOATS):
        return node.input(0).origin, count
    steps = count.flags.dim(count.time_axis)
    counted = [operand for operand in node.reads if count.total in upstream([operand], _keeps_a_number_a_row)]
    if len(counted) == 1:
        (operand,) = counted
        # `steps - count` counts the other value of the mask.
        is_complement = node.op == "Sub" and operand is node.input(1) and node.input(0).uniform == steps
        if is_complement and not count.inverted:
            return operand.origin, replace(count, inverted=True)
        if _clamps_harmlessly(node, operand, steps):
            return operand.origin, count
    raise Unproved(f"{node.mention} changes the count")


def _clamps_harmlessly(node: Node, counts: Tensor, steps: Dim) -> bool:
    """Whether a node only raises the counts to at least 0 or 1, or lowers them to at most `steps` or more."""
    bounds = [operand for operand in node.inputs if operand is not counts]
    if node.op == "Max":
        return all(bound and bound.uniform in (0, 1) for bound in bounds)
    if node.op == "Min":
        return all(_is_at_least(bound, steps) for bound in bounds)
    if node.op != "Clip" or node.attributes or counts is not node.input(0):
        return False
    floor = node.optional(1)
    has_harmless_floor = floor is None or floor.uniform in (0, 1)
    return has_harmless_floor and all(_is_at_least(cap, steps) for cap in bounds[1:])


def _is_at_least(bound: Tensor | None, steps: Dim) -> bool:
    """Whether a tensor holds one number throughout, which is proved to be at least `steps`."""
    number = bound.uniform if bound else None
    if number is None:
        return False
    return is_at_least(int(number) if isinstance(number, float) else number, steps)


class Lengths:
    """Proves, for the layers of one graph, which mask their lengths count."""

    def __init__(self, scope: Scope, layers: Sequence[Recurrence]) -> None:
        self.scope = scope
        self.layers = layers
        self._timelines: dict[Place, Timeline] = {}

    @cached_property
    def reversals(self) -> dict[Node, Count]:
        """The nodes that turn each row's first `sum(mask)` steps round, to make a backward layer of a forward one."""
        found = {}
        for node in self.scope.live_nodes():
            if node.op != "ReverseSequence":
                continue
            with contextlib.suppress(Unproved):
                count = count_behind(node.input(1))
                if count:
                    found[node] = count
        return found

    @cached_property
    def sequences(self) -> Sequences:
        return Sequences(self.scope, self.layers)

    def _timeline(self, place: Place) -> Timeline:
        """The timeline that follows an input's axis, together with the axes that are proved to equal it."""
        equal = self.sequences.inputs_along(place)
        if equal[0] not in self._timelines:
            time_axes = dict(equal)
            self._timelines[equal[0]] = Timeline(self.scope, self.layers, time_axes, self.reversals)
        return self._timelines[equal[0]]

    def mask_of(self, layer: Recurrence) -> StepMask | None:
        """The mask that a layer's lengths count, in the order that the layer runs.

        None if the layer has no lengths that come from a sum. Raises Unproved if the mask cannot stand in for them.
        """
        lengths = layer.mask
        if not isinstance(lengths, LengthMask):
            return None
        count = count_behind(lengths.tensor)
        if count is None:
            return None
        if self.scope.parent:
            raise Unproved("it is inside a Loop, Scan or If")
        source = layer.input
        read_forward = lengths.mirrored(layer.steps) if source.reverse else lengths
        if read_forward != LengthMask(lengths.tensor) or not source.is_whole(layer.steps):
            raise Unproved("it does not compare the lengths with the number of each step")
        flags = ir.Sequence(count.flags, batch_major=count.time_axis == 1, first=0, reverse=False)
        if self.is_mirrored(source.tensor, source.steps_axis, count) != source.reverse:
            flags = flags.mirrored(layer.steps)
        return StepMask(flags, inverted=count.inverted)

    def is_mirrored(self, sequence: Tensor, axis: int, count: Count) -> bool:
        """Whether a sequence has a mask's steps in the opposite order. Raises Unproved unless it has them in either."""
        of_sequence = self.sources(sequence, axis)
        of_mask = self.sources(count.flags, count.time_axis)
        pairs = [(place, place) for place in of_mask if place in of_sequence]
        if not pairs and not any(self._may_reorder(place.tensor, sequence) for place in of_mask):
            # The sequence and the mask are separate inputs.
            pairs = [pair for pair in itertools.product(of_sequence, of_mask) if _may_be_one_axis(*pair)]
        answers = {of_sequence[sequence_place] != of_mask[mask_place] for sequence_place, mask_place in pairs}
        if len(answers) == 1:
            return answers.pop()
        reason = "the layer's steps are not known to be the mask's steps"
        for place in of_mask:
            layout = self._timeline(place).layouts.get(sequence)
            if isinstance(layout, Obstacle):
                raise Unproved(f"{reason}, since {layout}")
        raise Unproved(reason)

    def sources(self, tensor: Tensor, axis: int) -> dict[Place, bool]:
        """The axes of the model's inputs whose steps a tensor has along an axis, each with whether it is mirrored."""
        size = tensor.dim(axis)
        candidates = self.sequences.inputs_along(Place(tensor, axis))
        if not candidates:
            candidates = [place for place in self.sequences.input_axes if is_like(place.size, size)]
        found = {}
        for place in candidates:
            timeline = self._timeline(place)
            label = timeline.steps_of(tensor, axis) if timeline.labelled(tensor) else None
            if label:
                found[place] = label.mirrored
        return found

    def _may_reorder(self, mask_input: Tensor, sequence: Tensor) -> bool:
        """Whether a mask may decide where the steps of a sequence stand, other than in a layer or a known reversal."""

        def may_move_steps(node: Node) -> bool:
            return node not in self.reversals and all(layer.node is not node for layer in self.layers)

        return mask_input in upstream([sequence], may_move_steps)


def _may_be_one_axis(first: Place, second: Place) -> bool:
    """Whether the declarations of two separate inputs allow these axes of theirs to be one.

    Some exporters number every dynamic axis apart, so names tell two axes apart only if the inputs share another.
    """
    if not size_symbols(first.size) or not size_symbols(second.size):
        return first.size == second.size
    first_names = declared_names(first.tensor)
    second_names = declared_names(second.tensor)
    share_a_name = any(name and name in second_names for name in first_names)
    return first_names[first.axis] == second_names[second.axis] or not share_a_name
