"""Goes through the graph once, follows the batch and the steps, and writes each node that has their old size again.

A node that cannot take other sizes is only an obstacle if the new graph still needs it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from onnx import GraphProto, ValueInfoProto

from maskfuse.adapt.padding.hidden_counts import HiddenCounts
from maskfuse.adapt.padding.hidden_places import require_plain_places
from maskfuse.adapt.padding.tracker import Crossing, MayBeTheSteps, follows_from_data
from maskfuse.adapt.sizes import doubts, picks
from maskfuse.adapt.sizes.axes import InputAxes
from maskfuse.adapt.sizes.crossings import outcome_of
from maskfuse.adapt.sizes.layers import LayerFreer
from maskfuse.adapt.sizes.measures import Measures
from maskfuse.adapt.sizes.single_row import moves_the_row
from maskfuse.adapt.sizes.tracker import SizeTracker
from maskfuse.graph.axes import operands_of
from maskfuse.graph.counting import is_range_from_zero
from maskfuse.graph.labels import BATCH, Axis, Label, holds, labels_in
from maskfuse.graph.model import Model
from maskfuse.graph.operators import (
    ELEMENTWISE,
    MERGING_RESHAPES,
    NATIVE_OPS,
    SHAPE_READERS,
    Trait,
    has_trait,
    operator_of,
)
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import copy_without, names_read
from maskfuse.graph.tracking import AxisLabels, Carried, Obstacle, Untraceable, is_even
from maskfuse.graph.view import SMALL, Node, NotKnown, Tensor
from maskfuse.ir.recurrence import NATIVE_FORM, Recurrence
from maskfuse.match.sequences import Place, Sequences, in_turn, steps_place


class Freed(NamedTuple):
    """A model with dynamic sizes, and what its check needs to know."""

    model: Model
    # The layers that have become Loops.
    layers: list[Recurrence]
    # What each axis of the inputs and of the outputs holds, by their names.
    axes: Mapping[str, tuple[Axis, ...]]
    # The outputs whose steps stay as they are if further steps are fed after them.
    causal: list[str]


class Walk:
    """One try at freeing some axes of a model's inputs."""

    def __init__(self, model: Model, layers: list[Recurrence], input_axes: InputAxes) -> None:
        self._model = model
        self._layers = [layer for layer in layers if layer.form != NATIVE_FORM]
        self._patch = Patch(model.scope)
        self.tracker = SizeTracker(self._patch)
        self._measures = Measures(self.tracker)
        self._freer = LayerFreer(self.tracker, self._measures)
        self._hidden_counts = HiddenCounts(self.tracker, Sequences(model.scope, layers))
        self._inside_layers: set[Tensor] = set()
        # The tensors in which a step may depend on later steps, or on how many there are.
        self._looking_ahead: set[Tensor] = set()
        for name, labels in input_axes.items():
            tensor = model.scope.tensors[name]
            for axis, label in labels.items():
                self.tracker.measure(label, tensor, axis)
            self.tracker.start(tensor, labels)

    def run(self) -> None:
        """Visits every layer and node. An obstacle is stored for the results that it stands in the way of."""
        scope = self._model.scope
        for item in in_turn(scope, self._layers):
            if isinstance(item, Recurrence):
                self._visit_layer(item)
            elif not scope.live.isdisjoint(item.outputs):
                self._visit_node(item)
        self._freer.finish()

    def _block(self, tensors: Iterable[Tensor], error: Obstacle | NotKnown, node: Node, place: str = "") -> None:
        obstacle = error if isinstance(error, Obstacle) else Untraceable(f"cannot be followed: {error}")
        self.tracker.layouts |= dict.fromkeys(tensors, obstacle.at(node, place))

    def _changes(self, tensors: Iterable[Tensor]) -> bool:
        """Whether any of the tensors changes with the sizes. Raises what stands in the way of one."""
        changing = [tensor for tensor in tensors if self.tracker.layout(tensor).labels or tensor in self._measures]
        return bool(changing)

    def _visit_layer(self, layer: Recurrence) -> None:
        """Rewrites a recurrent layer whose operands change size, or records on its outputs why it cannot be.

        Also notes which of its outputs depend on later steps.
        """
        results = [output.tensor for output in layer.outputs]
        try:
            self._require_no_repetition(steps_place(layer.input))
            if not self._changes(layer.operands):
                return
            self._hidden_counts.require_none_in_cell(layer)
            self._freer.free_layer(layer)
        except (Obstacle, NotKnown) as error:
            self._block(results, error, layer.node, f"layer {layer.name!r}")
        self._inside_layers |= {*layer.interior, *results}
        self._hidden_counts.note_results(layer.operands, results)
        if layer.input.reverse or not self._looking_ahead.isdisjoint(layer.operands):
            self._looking_ahead.update(results)
        self._looking_ahead.update(each.tensor for each in layer.outputs if each.reverse or each.part != "sequence")

    def _visit_node(self, node: Node) -> None:
        """Follows a node, or records on its outputs why it cannot take other sizes.

        Its outputs are noted as depending on later steps if an operand does, or is computed from a size.
        """
        if not self._inside_layers.isdisjoint(node.outputs):
            inner = [tensor for tensor in node.outputs if tensor not in self.tracker.layouts]
            self._block(inner, Obstacle("gives an inner value of a recurrent layer"), node)
            return
        try:
            self._follow(node)
        except (Obstacle, NotKnown) as error:
            self._block(node.outputs, error, node)
        if any(tensor in self._looking_ahead or tensor in self._measures for tensor in operands_of(node).values()):
            self._looking_ahead.update(node.outputs)

    def _follow(self, node: Node) -> None:
        """Hands a node to the rule for its kind. Raises an Obstacle if it cannot take other sizes."""
        kind = operator_of(node.op).rule
        if node.op in SHAPE_READERS:
            self._measures.follow_shape(node)
        elif node.op in NATIVE_OPS:
            self._follow_native(node)
        elif not self._changes(self._reads_that_matter(node)):
            self._hidden_counts.note_results(node.reads, node.outputs)
            self._require_no_hidden_count(node)
        elif self._is_size_arithmetic(node):
            self._measures.follow_arithmetic(node)
        elif node.op == "Range" or (kind == "repeat" and node.reads[-1] in self._measures):
            self._follow_measured_repeat(node)
        elif kind == "slice":
            self._follow_slice(node)
        else:
            self._follow_values(node)

    def _reads_that_matter(self, node: Node) -> list[Tensor]:
        """All that a node reads, but for a tensor that only gives a type."""
        return node.reads[:1] if node.op == "CastLike" else node.reads

    def _is_size_arithmetic(self, node: Node) -> bool:
        """Whether the node makes a few numbers from sizes and constants, and as many whatever the sizes are."""
        reads = self._reads_that_matter(node)
        makes_an_axis = node.op == "Range" or operator_of(node.op).rule in ("repeat", "slice", "pad")
        if makes_an_axis and any(tensor in self._measures for tensor in reads[1:] or reads):
            return False
        if node.bodies or any(map(self.tracker.labelled, reads)):
            return False
        is_small = all(tensor.size is not None and tensor.size <= SMALL for tensor in node.outputs)
        return is_small and not any(map(follows_from_data, reads))

    def _follow_native(self, node: Node) -> None:
        """Frees the sizes of a native recurrent node, and notes which of its outputs depend on later steps."""
        self._require_no_repetition(Place(node.input(0), 0))
        if self.tracker.layout(node.input(0)).labels or self._changes(node.reads):
            self._freer.free_native(node)
        self._hidden_counts.note_results(node.reads, node.outputs)
        is_forward = node.attributes.get("direction", b"forward") == b"forward"
        # Only the sequence of a forward node is causal. Final states depend on all the steps.
        self._looking_ahead.update(node.outputs[1:] if is_forward else node.outputs)

    def _follow_slice(self, node: Node) -> None:
        """Follows a Slice, and notes that its result may depend on later steps if it picks or reverses steps."""
        picks.Cut(self.tracker, self._measures, node).follow()
        self._hidden_counts.note_results(node.reads, node.outputs)
        data = node.input(0)
        links = self.tracker.links(node)[0]
        for axis in self.tracker.steps_axes(data):
            link = links[axis]
            if link is None or link.mirrored:
                self._looking_ahead.update(node.outputs)

    def _follow_measured_repeat(self, node: Node) -> None:
        """For a node that makes an axis as long as one that it has measured, such as `zeros(batch, 8)`."""
        result = node.outputs[0]
        if node.op == "Range":
            if not is_range_from_zero(node) or node.input(1) not in self._measures:
                raise Untraceable("cannot be followed: it does not count from 0 to a size")
            self.tracker.record(result, AxisLabels(tuple(self._measures.sizes_in(node.input(1)))))
            return
        asked = self._measures.sizes_in(node.reads[-1])
        rank = len(result.dims)
        axes: list[Axis] = [()] * (rank - len(asked)) + asked
        if node.op != "ConstantOfShape":
            axes = self._with_axes_of_data(node, axes)
        self.tracker.record(result, AxisLabels(tuple(axes)))
        self._hidden_counts.note_results(node.reads, node.outputs)
        if node.op == "Expand":
            # The shape may have one size measured, and another built in.
            self._patch.edit(node).input[1] = self._patch.builder.name(self.tracker.speller.shape(result))

    def _with_axes_of_data(self, node: Node, asked: list[Axis]) -> list[Axis]:
        """The labels after an Expand or a Tile. Data with a fixed number of equal rows is cut down to one."""
        data = node.input(0)
        axes = list(asked)
        added = len(asked) - len(data.dims)
        for index, held in enumerate(self.tracker.layout(data).axes):
            wanted = asked[added + index]
            is_repeated = node.outputs[0].dim(added + index) != data.dim(index)
            if held and (wanted not in ((), held) or (node.op == "Tile" and (wanted or is_repeated))):
                raise Untraceable("cannot be followed: it repeats the batch or the steps")
            axes[added + index] = held or wanted
            if wanted and not held and data.dim(index) != 1:
                if node.op == "Tile" or not is_even(data, index):
                    self.tracker.meets_values(data, labels_in([wanted])[0])
                inputs = self._patch.edit(node).input
                inputs[0] = self._patch.builder.slice(inputs[0], [0], [1], [index])
        return axes

    def _follow_values(self, node: Node) -> None:
        """For a node that computes with labelled tensors, or with their sizes."""
        tracker = self.tracker
        kind = operator_of(node.op).rule
        self._require_plain_use_of_sizes(node)
        require_plain_places(tracker, node)
        crossings = [] if kind in ("reshape", "repeat") else list(tracker.crossings(node))
        if any(map(_may_look_ahead, crossings)):
            self._looking_ahead.update(node.outputs)
        takes_all_steps = operator_of(node.op).neutral is not None or has_trait(node.op, Trait.PRODUCT)
        if len(crossings) == 1 and crossings[0].link and crossings[0].link.mirrored:
            picks.reverse(tracker, node, crossings[0].axis)
        else:
            outcomes = {crossing: self._outcome_of(node, crossing) for crossing in crossings}
            tracker.allow(node, crossings, {crossing: kept for crossing, kept in outcomes.items() if kept})
            tracker.follow(node)
            tracker.layout(node.outputs[0])
            self._respell(node)
        is_after_all_steps = bool(crossings) and takes_all_steps and kind != "window"
        self._hidden_counts.note_results(node.reads, node.outputs, is_after_all_steps)
        self._require_no_hidden_count(node)

    def _outcome_of(self, node: Node, crossing: Crossing) -> Carried | None:
        if node.op == "Gather":
            return picks.gathered(self.tracker, self._measures, node, crossing)
        return outcome_of(self.tracker, node, crossing)

    def _respell(self, node: Node) -> None:
        """Writes a node again without the old sizes in its constants, unless that is done or not needed."""
        if self._patch.defines(node.outputs[0].name):
            return
        if node.op in MERGING_RESHAPES and moves_the_row(self.tracker, node):
            return
        if node.op == "Gather" and self.tracker.links(node)[0][node.attributes.get("axis", 0)] is None:
            return  # It picks some steps, and the respeller would take it for a list of all of them.
        for tensor, name in zip(node.outputs, self.tracker.speller.respelled(node) or [], strict=False):
            self._patch.define(tensor, name)

    def _require_plain_use_of_sizes(self, node: Node) -> None:
        """Raises if a node that computes values counts the rows, or is steered by a size in a way that has no rule."""
        kind = operator_of(node.op).rule
        if kind == "unknown":
            raise Untraceable(f"cannot be followed: nothing is known of {node.op}")
        measured = [tensor for tensor in self._reads_that_matter(node) if tensor in self._measures]
        is_written_anew = kind in ("reshape", "resize", "reverse") and self.tracker.labelled(node.input(0))
        if not measured or is_written_anew:
            return
        if kind not in ("elementwise", "gather", "concat", "repeat"):
            raise Untraceable("cannot be followed: its settings are computed from the batch or the steps")
        if any(BATCH in self._measures.labels_counted(tensor) for tensor in measured):
            raise Obstacle("counts the rows, and its results depend on that", BATCH)

    def _require_no_hidden_count(self, node: Node) -> None:
        """Raises if the node computes with a constant that may be the number of steps."""
        if node.op in ELEMENTWISE and any(tensor in self._measures for tensor in node.reads):
            return
        self._hidden_counts.require_none_in_arithmetic(node)
        result = node.outputs[0]
        if node.op == "OneHot":
            doubts.require_no_count_as_depth(self.tracker, node)
        elif node.op == "Reshape" and node.input(1) not in self._measures:
            doubts.require_plain_reshape(self.tracker, node)
        elif node.op in ELEMENTWISE and follows_from_data(result) and not self.tracker.steps_axes(result):
            doubts.require_no_count_as_operand(self.tracker, node)

    def _require_no_repetition(self, place: Place) -> None:
        axes = self.tracker.layout(place.tensor).axes
        if axes and not axes[place.axis]:
            self._hidden_counts.require_no_repetition(place)

    def freed(self, names: Mapping[Label, str]) -> Freed:
        """The new model, whose axes are called by `names`. Raises any obstacle that its outputs depend on."""
        source = self._model.graph
        tensors = self._model.scope.tensors
        for tensor in self._model.scope.outputs:
            self._require_fit_for_caller(tensor)
        inputs = [self._declared(value, names) for value in source.input]
        outputs = [self._declared(value, names) for value in source.output]
        graph = self._patch.graph(inputs, outputs)
        del graph.value_info[:]
        self._require_no_obstacle_left(graph)
        axes = {value.name: self.tracker.layout(tensors[value.name]).axes for value in (*inputs, *outputs)}
        causal = [name for name in self._model.outputs if tensors[name] not in self._looking_ahead]
        return Freed(self._model.with_graph(graph), self._freer.rewritten, axes, causal)

    def _require_fit_for_caller(self, output: Tensor) -> None:
        """Raises if the source does not show what shape an output should have at other sizes."""
        axes = self.tracker.layout(output).axes
        try:
            if output.uniform in self.tracker.fixed_counts() and not self._measures.may_count_steps(output):
                raise MayBeTheSteps(f"is always {output.uniform:g}")
            for index, axis in enumerate(axes):
                self._require_no_repetition(Place(output, index))
                # A batch of 1 that is merged into another axis leaves no trace, so more rows have no known place.
                if len(axis) > 1 and holds([axis], BATCH) and self.tracker.fixed(BATCH) == 1:
                    raise Obstacle("has no axis for the batch", BATCH)
        except Obstacle as obstacle:
            raise Obstacle(f"output {output.name!r} {obstacle}", obstacle.label) from None

    def _declared(self, source: ValueInfoProto, names: Mapping[Label, str]) -> ValueInfoProto:
        """The declaration of an input or an output, with its labelled axes dynamic."""
        value = copy_without(source)
        axes = self.tracker.layout(self._model.scope.tensors[source.name]).axes
        for dim, axis in zip(value.type.tensor_type.shape.dim, axes, strict=False):
            if axis and not dim.dim_param:
                dim.Clear()
                if len(axis) == 1 and isinstance(axis[0], Label) and axis[0] in names:
                    dim.dim_param = names[axis[0]]
        return value

    def _require_no_obstacle_left(self, graph: GraphProto) -> None:
        """Raises if the new graph reads a tensor that is right at the old sizes only, even for its shape."""
        tensors = self._model.scope.tensors
        for node in graph.node:
            for name in names_read(node):
                if name in tensors:
                    self.tracker.layout(tensors[name])  # raises the obstacle that the tensor has run into


def _may_look_ahead(crossing: Crossing) -> bool:
    link = crossing.link
    return link is None or link.mirrored or link.mixes or link.end > 0
