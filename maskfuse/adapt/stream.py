"""Makes a model that runs in chunks: its states become inputs and outputs, and its steps and batch dynamic.

Each node is followed from the inputs on, and must treat every step alone. A node that does not is only an obstacle
if an output needs it, since exports are full of shape arithmetic that the new graph has no use for.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from onnx import GraphProto, ModelProto, ValueInfoProto

from maskfuse.adapt.axes import ACROSS_TIME, BATCH, STEPS, AcrossBatch, Axis, Flow, Free, Obstacle
from maskfuse.adapt.draft import Draft
from maskfuse.adapt.rules import follow
from maskfuse.adapt.rules.moving import REPEATS
from maskfuse.adapt.sorting import skip_sorting
from maskfuse.adapt.states import SUFFIX, StateWriter, count_uses, operands_of
from maskfuse.adapt.tracker import Tracker
from maskfuse.errors import MaskfuseError
from maskfuse.graph.contents import UNKNOWABLE
from maskfuse.graph.dims import Dim, symbols_in
from maskfuse.graph.fold import RESHAPES
from maskfuse.graph.protos import required_inputs
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.recurrence import Recurrence

_MAX_READINGS = 16
_KEEPS_POSITIONS = RESHAPES | {"Cast", "Identity", "Transpose", "Expand", "Tile"}


@dataclass(frozen=True)
class Stream:
    model: ModelProto
    loops: dict[str, Recurrence]
    # The inputs whose next values are the outputs of the same name plus `_out`.
    states: list[str]
    # For the source's inputs and outputs that have steps.
    time_axes: dict[str, int]
    # For its inputs that have the batch, unless that stayed fixed.
    batch_axes: dict[str, int]
    lengths: list[str]
    warnings: list[str]


class _Named(Obstacle):
    """One that says where it is."""


def stream(
    model: ModelProto,
    scope: Scope,
    layers: list[Recurrence],
    refusals: Mapping[Node, str],
    likely_axes: Mapping[str, int | None],
) -> Stream:
    """`refusals` are the recurrent nodes that were not understood. `likely_axes` guesses each input's axis of time."""
    if backward := [layer for layer in layers if layer.input.reverse]:
        raise MaskfuseError(f"cannot stream the model: layer {backward[0].name!r} runs backwards, so it {ACROSS_TIME}")
    if not layers:
        raise MaskfuseError(f"cannot stream the model: {next(iter(refusals.values()), 'it has no recurrent layer')}")
    obstacles = []
    for time_axes in itertools.islice(_readings(scope, layers[0].steps, likely_axes), _MAX_READINGS):
        for frees_batch in (True, False):
            try:
                return _Attempt(model, scope, layers, time_axes, frees_batch).run(refusals)
            except Obstacle as obstacle:
                obstacles.append(str(obstacle))
    # The likeliest reading's, from the attempt with a fixed batch unless that only failed for want of one.
    telling = [text for text in obstacles[1::-1] if "has rows that" not in text and "cannot be followed" not in text]
    raise MaskfuseError(f"cannot stream the model: {[*telling, *obstacles, 'no input has an axis of time'][0]}")


def _readings(scope: Scope, steps: Dim, likely_axes: Mapping[str, int | None]) -> Iterator[dict[Tensor, int]]:
    """Which axis of which input is time, the likeliest choice first. Only one that is right gets through the graph."""
    choices: dict[Tensor, list[int | None]] = {}
    for name, likely in likely_axes.items():
        shape = scope.tensors[name].shape or ()
        fitting = [axis for axis, size in enumerate(shape) if len(shape) > 1 and _is_like(size, steps)]
        fitting.sort(key=lambda axis: (shape[axis] != steps, axis != likely, axis == 0))
        choices[scope.tensors[name]] = [None, *fitting] if likely is None else [*fitting, None]
    if all(axes == [None] for axes in choices.values()):  # something changes the number of steps, and will be named
        choices = {scope.tensors[name]: [likely] for name, likely in likely_axes.items()}
    for axes in itertools.product(*choices.values()):
        if reading := {tensor: axis for tensor, axis in zip(choices, axes, strict=True) if axis is not None}:
            yield reading


def _is_like(size: Dim, other: Dim) -> bool:
    return size == other or not (isinstance(size, int) or isinstance(other, int))


class _Attempt:
    def __init__(
        self, model: ModelProto, scope: Scope, layers: list[Recurrence], time_axes: dict[Tensor, int], frees_batch: bool
    ) -> None:
        self.scope, self.layers, self.draft = scope, layers, Draft(model)
        self.tracker = tracker = Tracker(self.draft)
        self.writer = StateWriter(tracker, count_uses(scope, layers))
        lead, time = next(iter(time_axes.items()))
        for free, position in ((STEPS, time), (BATCH, int(time == 0)))[: 1 + frees_batch]:
            tracker.sizes[free], tracker.measures[free] = (lead.shape or ())[position], (lead.name, position)
        self.inputs = [scope.tensors[value.name] for value in required_inputs(model.graph)]
        for tensor in self.inputs:
            axes: list[Axis] = [(STEPS,) if i == time_axes.get(tensor) else () for i in range(tensor.rank or 0)]
            for position, size in enumerate((tensor.shape or ())[:2] if frees_batch else ()):
                if not axes[position] and (BATCH,) not in axes and _is_like(size, tracker.sizes[BATCH]):
                    axes[position] = (BATCH,)
            tracker.record(tensor, Flow(tuple(axes)))

    def run(self, refusals: Mapping[Node, str]) -> Stream:
        # An unrolled layer's results appear long after its first node, by when all that it reads exists.
        place: dict[Recurrence, int] = {}
        for layer in self.layers:
            reads = operands_of(layer)
            below = [place[other] for other in place if any(o.tensor in reads for o in other.outputs)]
            place[layer] = max([*below, *(tensor.node.position + 1 for tensor in reads if tensor.node)], default=0)
        for node in self.scope.nodes:
            for layer in (layer for layer in self.layers if place[layer] == node.position):
                self._write_layer(layer)
            if any(tensor in self.tracker.known for tensor in node.outputs):
                for tensor in node.outputs:
                    if tensor not in self.tracker.known and not self._write_size(tensor):
                        self.tracker.known[tensor] = _Named(f"{tensor.name!r}, an inner value of a layer, is used")
            elif node in refusals:
                self.tracker.known |= dict.fromkeys(node.outputs, _Named(refusals[node]))
            elif len(node.outputs) != 1 or not self._write_size(node.outputs[0]):
                self._write_node(node)
        return self._finish()

    def _write_layer(self, layer: Recurrence) -> None:
        try:
            self.writer.write(layer)
        except Obstacle as obstacle:
            named = obstacle if isinstance(obstacle, _Named) else _Named(f"layer {layer.name!r} {obstacle}")
            self.tracker.known |= dict.fromkeys((output.tensor for output in layer.outputs), named)

    def _write_size(self, tensor: Tensor) -> bool:
        """Writes what comes of a Shape without it, if it does not count the steps."""
        tracker, builder, elements = self.tracker, self.draft.builder, tensor.elements
        if elements is None or not tensor.node or all(operand.compute for operand in tensor.node.reads):
            return False
        if not tensor.dims:
            self.draft.define(tensor, builder.name(elements))
            return True
        for symbol in symbols_in(tensor.dims):
            is_there = symbol.tensor and isinstance(tracker.known.get(symbol.tensor), Flow)
            if symbol.axis is None or not is_there or STEPS in tracker.symbols.get(symbol, ()):
                return False
        sizes = builder.op("Reshape", builder.sizes(*tensor.dims), list(elements.shape))
        self.draft.define(tensor, builder.cast(sizes, tensor.dtype))
        return True

    def _write_node(self, node: Node) -> None:
        tracker = self.tracker
        if unsorted := skip_sorting(tracker, node):
            tracker.known |= dict.fromkeys(node.outputs, _Named("the order of the rows, sorted by length, is used"))
            tracker.record(node.outputs[0], unsorted)
            return
        try:
            results = self._follow(node)
        except (Obstacle, *UNKNOWABLE) as error:
            what = error if isinstance(error, Obstacle) else "has sizes that cannot be followed"
            label = node.proto.name or next(iter(node.proto.output), "")
            named = error if isinstance(error, _Named) else _Named(f"the {node.op} node {label!r} {what}")
            tracker.known |= dict.fromkeys(node.outputs, named)
            return
        for tensor, flow in zip(node.outputs, results, strict=True):
            tracker.record(tensor, flow)

    def _follow(self, node: Node) -> list[Flow]:
        tracker = self.tracker
        flows = [found for tensor in node.reads if isinstance(found := tracker.known.get(tensor), Flow)]
        had_steps, is_final = any(flow.has_steps for flow in flows), any(flow.is_final for flow in flows)
        is_tracked = any(axis for flow in flows for axis in flow.axes)
        order = tracker.row_order(node.reads)
        if node.op == "Range" and tracker.axis_of((node.outputs[0].shape or (0,))[0]) == (STEPS,):
            builder = self.draft.builder
            self.draft.define(node.outputs[0], builder.cast(builder.count(tracker.size((STEPS,))), node.input(0).dtype))
            return [Flow(((STEPS,),), is_position=True)]
        is_position = any(flow.is_position for flow in flows) and not self._tests_lengths(node)
        if is_position and node.op not in _KEEPS_POSITIONS:
            raise Obstacle("depends on the position of a step")
        if node.op in ("Shape", "Size") and had_steps:
            raise Obstacle("counts the steps, and the results depend on that")
        axes: tuple[Axis, ...] | None = None
        try:
            if is_tracked or node.op in REPEATS:
                axes = tuple(follow(tracker, node))
        except (Obstacle, *UNKNOWABLE) as error:
            # A node that mixes rows has to be given as many as the source gave it, which may be any number.
            if order or (is_tracked and isinstance(tracker.sizes.get(BATCH, 1), int)):
                raise
            if had_steps and not isinstance(error, AcrossBatch):
                raise
            axes = self._whatever_the_rows(node) if had_steps else None
        if axes is None:
            tracker.keep(node)
            return [Flow(tuple(map(tracker.axis_of, tensor.shape or ())), is_final) for tensor in node.outputs]
        count = sum(axis.count(STEPS) for axis in axes)
        if count > 1:
            raise Obstacle(ACROSS_TIME)
        if count and is_final:
            raise Obstacle(f"spreads a layer's last output over the steps, so it {ACROSS_TIME}")
        return [Flow(axes, is_final or (had_steps and not count), is_position, order)] * len(node.outputs)

    def _tests_lengths(self, node: Node) -> bool:
        """Whether it is `position < lengths`, or the opposite."""
        side = {"Less": 0, "GreaterOrEqual": 0, "Greater": 1, "LessOrEqual": 1}.get(node.op)
        if side is None or not self.tracker.flow(node.input(side)).is_position:
            return False
        self.writer.count_within_chunk(node.input(1 - side))
        return True

    def _whatever_the_rows(self, node: Node) -> tuple[Axis, ...]:
        known = self.tracker.known
        flows = {tensor: flow for tensor in node.reads if isinstance(flow := known.get(tensor), Flow)}
        known |= {t: Flow(tuple(() if axis == (BATCH,) else axis for axis in f.axes)) for t, f in flows.items()}
        try:
            return tuple(follow(self.tracker, node))
        finally:
            known |= flows

    def _finish(self) -> Stream:
        tracker, source, interface = self.tracker, self.draft.source.graph, GraphProto()
        interface.input.extend(source.input)
        interface.output.extend(source.output)
        places: dict[Free, dict[str, int]] = {STEPS: {}, BATCH: {}}
        for value in (*interface.input, *interface.output):
            flow = tracker.flow(self.scope.tensors[value.name])
            if flow.is_position:
                raise Obstacle(f"output {value.name!r} depends on the position of a step")
            if flow.sorted_by:
                raise Obstacle(f"output {value.name!r} has its rows sorted by length, which differs in each chunk")
            for position, axis in enumerate(axes := flow.axes):
                if len(axis) > 1 and (STEPS in axis or tracker.sizes[BATCH] == 1):
                    raise Obstacle(f"output {value.name!r} has its steps flattened together with another axis")
                dims = value.type.tensor_type.shape.dim
                if axis and len(dims) == len(axes):
                    dims[position].Clear()
                if len(axis) == 1 and isinstance(free := axis[0], Free):
                    places[free][value.name] = position
                    if len(dims) == len(axes):
                        dims[position].dim_param = free.value
        for state in self.writer.states:
            out = ValueInfoProto(name=state.name + SUFFIX, type=state.type)
            for values, new in ((interface.input, state), (interface.output, out)):
                if all(value.name != new.name for value in values):
                    values.append(new)
        warnings = self.writer.warnings
        if BATCH not in tracker.sizes:
            warnings.append("the batch stays fixed, since the graph depends on its size")
        states = [state.name for state in self.writer.states]
        model = self.draft.model(interface)
        return Stream(model, self.draft.loops, states, places[STEPS], places[BATCH], self.writer.lengths, warnings)
