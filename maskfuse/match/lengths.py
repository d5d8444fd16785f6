"""Proves that a layer's lengths count a mask, and that the layer's steps are that mask's steps in a known order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from onnx import TensorProto

from maskfuse.graph.dims import is_at_least, size_symbols
from maskfuse.graph.operators import MOVES, RESHAPES
from maskfuse.graph.protos import FLOATS, INDEX_TYPES
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor, before, upstream
from maskfuse.ir import recurrence as ir
from maskfuse.ir.recurrence import LengthMask, Recurrence, StepMask
from maskfuse.match.sequences import Place, Sequences
from maskfuse.match.timeline import Timeline, is_like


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
    total: Tensor = field(compare=False)


def count_behind(lengths: Tensor) -> Count | None:
    """None if the lengths come from no sum. Raises Unproved if they come from one, and may differ from a count."""
    sums = (tensor for tensor in upstream([lengths], _keeps_a_number_a_row) if tensor.op in ("ReduceSum", "ReduceL1"))
    if (total := next(sums, None)) is None or total.node is None:
        return None
    summed = total.node.input(0)
    flags = before(summed, lambda node: node.op == "Cast" and node.outputs[0].dtype != TensorProto.BOOL)
    if flags.dtype != TensorProto.BOOL:
        name = before(flags, lambda node: node.op in MOVES)
        advice = f"; if it holds only 0 and 1, pass --assume-binary {name.name} --repair" if not name.node else ""
        raise Unproved(f"{name.name!r}, which is summed, is not boolean{advice}", is_of_mask=not name.node)
    try:
        axes = {axis % (flags.rank or 1) for axis in total.node.integers("axes", 1) or ()} - {2}
    except NotKnown:
        axes = set()
    if not flags.shape or flags.rank not in (2, 3) or flags.shape[2:] not in ((), (1,)) or len(axes) != 1:
        raise Unproved("the sum is not along one axis of a matrix of batch and steps", is_of_mask=False)
    count = Count(flags, axes.pop(), False, total)
    tensor = lengths.origin
    while tensor is not total:
        tensor, count = _one_step_back(tensor, count)
    return count


def _keeps_a_number_a_row(node: Node) -> bool:
    return not node.op.startswith(("Reduce", "Shape", "TopK")) and not node.bodies and (node.outputs[0].rank or 0) < 3


def _one_step_back(tensor: Tensor, count: Count) -> tuple[Tensor, Count]:
    """Past a node that changes no count, except that it may make an empty row one step long."""
    node, steps = tensor.node, (count.flags.shape or ())[count.time_axis]
    assert node is not None
    if node.op in RESHAPES or (node.op == "Cast" and tensor.dtype in INDEX_TYPES | FLOATS):
        return node.input(0).origin, count
    counts = [read for read in node.reads if count.total in upstream([read], _keeps_a_number_a_row)]
    bounds = [read.uniform if read else None for read in node.inputs if read not in counts]
    if node.op == "Sub" and counts == node.reads[1:] and bounds == [steps] and not count.inverted:
        return counts[0].origin, replace(count, inverted=True)
    low, high = {"Max": (bounds, []), "Min": ([], bounds)}.get(node.op, (bounds[:1], bounds[1:]))
    is_guard = node.op in ("Max", "Min") or (node.op == "Clip" and not node.attributes and counts == node.reads[:1])
    floors = all(bound in (0, 1) or (bound is None and not node.optional(1)) for bound in low)
    caps = all(
        bound is not None and is_at_least(bound if not isinstance(bound, float) else int(bound), steps)
        for bound in high
    )
    if is_guard and len(counts) == 1 and floors and caps:
        return counts[0].origin, count
    raise Unproved(f"{node.mention} changes the count")


class Lengths:
    """The proofs for one graph."""

    def __init__(self, scope: Scope, layers: Sequence[Recurrence]) -> None:
        self.scope = scope
        self.layers = layers
        self._timelines: dict[Place, Timeline] = {}

    @cached_property
    def reversals(self) -> dict[Node, Count]:
        """The nodes that turn each row's first `sum(mask)` steps round, to make a backward layer of a forward one."""
        found = {}
        for node in (node for node in self.scope.live_nodes() if node.op == "ReverseSequence"):
            try:
                if count := count_behind(node.input(1)):
                    found[node] = count
            except Unproved:
                continue
        return found

    @cached_property
    def sequences(self) -> Sequences:
        return Sequences(self.scope, self.layers)

    def _timeline(self, place: Place) -> Timeline:
        """Follows an input's axis, together with those that are proved to equal it."""
        equal = self.sequences.inputs_along(place)
        if equal[0] not in self._timelines:
            time_axes = dict(equal)
            self._timelines[equal[0]] = Timeline(self.scope, self.layers, time_axes, self.reversals)
        return self._timelines[equal[0]]

    def mask_of(self, layer: Recurrence) -> StepMask | None:
        """The mask whose count the layer has as its lengths, in the order that it runs. See `count_behind`."""
        mask, source = layer.mask, layer.input
        if not isinstance(mask, LengthMask) or (count := count_behind(mask.tensor)) is None:
            return None
        if self.scope.parent:
            raise Unproved("it is inside a Loop, Scan or If")
        forward = mask.mirrored(layer.steps) if source.reverse else mask
        if forward != LengthMask(mask.tensor) or not source.is_whole(layer.steps):
            raise Unproved("it does not compare the lengths with the number of each step")
        is_turned = self.is_mirrored(source.tensor, int(source.batch_major), count)
        flags = ir.Sequence(count.flags, bool(count.time_axis), 0, False)
        return StepMask(flags.mirrored(layer.steps) if is_turned != source.reverse else flags, None, count.inverted)

    def is_mirrored(self, sequence: Tensor, axis: int, count: Count) -> bool:
        """Whether the sequence has the mask's steps in the opposite order. Raises unless it has them in either."""
        own, marked = self.sources(sequence, axis), self.sources(count.flags, count.time_axis)
        shared = [key for key in marked if key in own]
        if not shared and not any(tensor in upstream([sequence], self._reads_values) for tensor, _ in marked):
            pairs = [(a, b) for a in own for b in marked if _may_be_one_axis(a, b)]
        else:
            pairs = [(key, key) for key in shared]
        if len(ways := {own[a] != marked[b] for a, b in pairs}) != 1:
            obstacles = (self._timeline(key).layouts.get(sequence) for key in marked)
            why = next((f", since {each}" for each in obstacles if isinstance(each, Obstacle)), "")
            raise Unproved(f"the layer's steps are not known to be the mask's steps{why}")
        return ways.pop()

    def sources(self, tensor: Tensor, axis: int) -> dict[Place, bool]:
        """The axes of the model's inputs that this one holds, each with whether it is mirrored."""
        size = (tensor.shape or ())[axis]
        candidates = self.sequences.inputs_along(Place(tensor, axis)) or [
            place for place in self.sequences.input_axes if is_like((place.tensor.shape or ())[place.axis], size)
        ]
        found = {}
        for place in candidates:
            line = self._timeline(place)
            if line.labelled(tensor) and (label := line.steps_of(tensor, axis)):
                found[place] = label.mirrored
        return found

    def _reads_values(self, node: Node) -> bool:
        """Whether a tensor that reaches the node may decide which step stands where after it."""
        return node not in self.reversals and all(layer.node is not node for layer in self.layers)


def _may_be_one_axis(a: tuple[Tensor, int], b: tuple[Tensor, int]) -> bool:
    """For a sequence and a mask that are separate inputs: whether their declarations allow that.

    Some exporters number every dynamic axis apart, so names tell two axes apart only if the inputs share another.
    """
    sizes = [(tensor.shape or ())[axis] for tensor, axis in (a, b)]
    if not all(map(size_symbols, sizes)):
        return sizes[0] == sizes[1]
    declared = {value.name: value.type.tensor_type.shape.dim for value in a[0].scope.graph.input}
    first, second = ([dim.dim_param for dim in declared[tensor.name]] for tensor, _ in (a, b))
    return first[a[1]] == second[b[1]] or not {*first} & {*second} - {""}
