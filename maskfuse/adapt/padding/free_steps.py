"""Frees the steps of a source that has their number built in, so that the check can run it on a row's valid steps."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from maskfuse.adapt.padding.tracker import steps_in
from maskfuse.adapt.padding.walk import Walk
from maskfuse.adapt.padding.windows import pools_all_steps
from maskfuse.graph.builder import END
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.labels import BATCH, Axis, Label
from maskfuse.graph.layout import cut_of
from maskfuse.graph.model import Model
from maskfuse.graph.operators import INDEXED_PICKS, WITH_TARGET_SHAPE, operator_of
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import copy_without
from maskfuse.graph.tracking import AxisLabels
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import NATIVE_FORM, Output, Recurrence, StepMask
from maskfuse.lower import plain_loop
from maskfuse.lower.mask import Stepped, flags_below, flags_of


def with_free_steps(walk: Walk) -> Model:
    """A copy of the source that takes any number of steps. It gets no mask, and so reads every step it is given."""
    model = walk.masking.model
    freer = _Freer(walk)
    for node in model.scope.live_nodes():
        if isinstance(walk.tracker.layouts.get(node.outputs[0]), AxisLabels) and not freer.is_of_a_layer(node):
            freer.free(node)
    freer.free_layers()
    inputs = [copy_without(value) for value in model.graph.input]
    for value in inputs:
        for axis in walk.tracker.steps_axes(model.scope.tensors[value.name]):
            value.type.tensor_type.shape.dim[axis].Clear()
    graph = freer.patch.graph(inputs, model.showing(model.outputs).graph.output)
    del graph.value_info[:]
    return model.with_graph(graph)


class _Freer:
    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._tracker = walk.tracker
        self.patch = Patch(walk.masking.model.scope)
        self._builder = self.patch.builder
        self._of_layers = {output.tensor for layer in walk.layers.along_steps for output in layer.outputs}

    def is_of_a_layer(self, node: Node) -> bool:
        """Whether a node produces an output of a recurrent layer that runs along the steps."""
        return not self._of_layers.isdisjoint(node.outputs)

    def free(self, node: Node) -> None:
        """Rewrites a node that has the fixed number of steps built into a shape, an index, a window or a table."""
        result = node.outputs[0]
        data = node.optional(0)
        has_steps = data is not None and bool(self._tracker.steps_axes(data))
        if has_steps and node.op in INDEXED_PICKS and self._free_index(node):
            return
        if not self._tracker.steps_axes(result) and not has_steps:
            return
        if node.op in WITH_TARGET_SHAPE:
            self.patch.edit(node).input[1] = self._shape_of(result)
        elif operator_of(node.op).rule == "window" and pools_all_steps(self._tracker, node):
            norm = {"p": node.attributes["p"]} if "p" in node.attributes else {}
            self.patch.define(result, self._builder.op(f"Global{node.op}", node.input(0), **norm))
        elif node.op == "ReverseSequence" and node.input(1).is_constant:
            self.patch.define(result, self._builder.flip(node.input(0).name, node.attributes.get("time_axis", 0)))
        elif operator_of(node.op).rule not in ("unknown", "reshape", "repeat", "gather"):
            self._cut_tables(node)

    def _size_of(self, axis: Axis) -> str:
        """Writes the run-time size of an axis, the product of its factors, as a one-element vector."""
        builder = self._builder
        total = builder.name([1])
        for factor in axis:
            if factor == BATCH:
                size = builder.name(builder.sizes(self._tracker.sizes[BATCH.name]))
            elif isinstance(factor, Label):
                size = self._number_of(factor)
            else:
                size = builder.name(builder.sizes(factor))
            total = builder.op("Mul", total, size)
        return total

    def _number_of(self, label: Label) -> str:
        """Writes the run-time number of a label's steps: the input's, as changed by each window on the way."""
        masking = self._walk.masking
        sequence = next(each for each in masking.sequences if label.name.startswith(each.label.name))
        steps = self._builder.axis_size(*sequence.lead)
        for resizing in masking.valid(label).resizings:
            steps = resizing.written(self._builder, steps)
        return steps

    def _shape_of(self, tensor: Tensor) -> str:
        """Writes the shape that a tensor has at the run-time batch and number of steps."""
        pairs = zip(self._tracker.layout(tensor).axes, tensor.dims, strict=True)
        return self._builder.concat([self._size_of(axis or (size,)) for axis, size in pairs], 0)

    def _cut_tables(self, node: Node) -> None:
        """Cuts each operand that has a value for every fixed step, such as a position table, to the run-time steps."""
        axes = self._tracker.layout(node.outputs[0]).axes
        for position, index, axis in self._tracker.without_labels(node, self._tracker.links(node), axes):
            if steps_in(axis) and node.input(position).dim(index) != 1:
                inputs = self.patch.edit(node).input
                inputs[position] = self._builder.slice(inputs[position], [0], self._size_of(axis), [index])

    def _free_index(self, node: Node) -> bool:
        """Rewrites a Gather or Slice so that what meant the last step counts from the end.

        Returns whether the node needs no further change.
        """
        builder = self._builder
        data = node.input(0)
        result = node.outputs[0]
        steps_axes = self._tracker.steps_axes(data)
        cut = cut_of(result)
        if cut and cut.axis in steps_axes:
            if cut.position == data.dim(cut.axis) - 1:
                added_axes = (result.rank or 0) - (data.rank or 0) + 1
                self.patch.define(result, builder.op("Gather", data, np.full([1] * added_axes, -1), axis=cut.axis))
            return True
        if node.op == "Gather":
            axis = node.attributes.get("axis", 0) % (data.rank or 1)
            link = self._tracker.links(node)[0][axis] if axis in steps_axes else None
            if link:
                self.patch.define(result, builder.flip(data.name, axis) if link.mirrored else data)
            return link is not None
        value = data.name
        for axis, (start, end, stride) in slice_ranges(node).items():
            link = self._tracker.links(node)[0][axis] if axis in steps_axes else None
            if link and link.mirrored:
                value = builder.flip(value, axis)
            else:
                start, end = (-link.front, link.end or END) if link else (start, end)
                value = builder.slice(value, builder.sizes(start), builder.sizes(end), [axis], [stride])
        self.patch.define(result, value)
        return True

    def free_layers(self) -> None:
        """Rewrites the recurrent layers along the steps as Loops that run any number of steps.

        A native node that has lengths is left as it is.
        """
        values: list[tuple[Output, str]] = []
        handed_over: dict[Tensor, str] = {}
        for layer in self._walk.layers.along_steps:
            if layer.form == NATIVE_FORM and layer.mask:
                continue
            run = self._run(layer, handed_over)
            for output in layer.outputs:
                if output.tensor.name and output.tensor not in output.tensor.scope.live:
                    continue
                if output.step not in (-1, layer.steps - 1):
                    continue
                values.append((output, plain_loop.value_of(self._builder, replace(output, step=-1), run)))
                handed_over[output.tensor] = values[-1][1]
        plain_loop.define_outputs(self.patch, values)

    def _run(self, layer: Recurrence, handed_over: dict[Tensor, str]) -> plain_loop.Run:
        """Writes a layer as a plain Loop, with the mask that it has in the source.

        `handed_over` names the sequences between stacked cells, which have no name in the source.
        """
        builder = self._builder
        source = layer.input
        x = Stepped(source.tensor.name or handed_over[source.tensor], source.steps_axis)
        valid = flags_of(builder, layer.mask) if isinstance(layer.mask, StepMask) else None
        if layer.mask and not isinstance(layer.mask, StepMask):
            valid = flags_below(builder, layer.mask.tensor, x, layer.mask.inverted)
        return plain_loop.write_loop(builder, layer, x, valid, plain_loop.initial_states(builder, layer, x))
