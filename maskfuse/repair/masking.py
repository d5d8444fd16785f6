"""Gives layers a mask, and confirms that against the old model on each row's valid steps alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import TensorProto, ValueInfoProto, helper

from maskfuse.graph.labels import BATCH, STEPS
from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import Array
from maskfuse.graph.tracking import Layout, Obstacle
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import Emit, Recurrence
from maskfuse.lower import plain_loop
from maskfuse.lower.plain_loop import Stepped
from maskfuse.match.timeline import Timeline
from maskfuse.options import Options
from maskfuse.parity.compare import compare, not_run, worst
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.inputs.values import NoInputs
from maskfuse.parity.rows_alone import Place, RowsAlone
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Parity
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime

# Each row takes a run of its own.
_MAX_BATCH = 64


@dataclass
class Group:
    """Inputs whose steps go together, and the layers that run along them."""

    time_axes: dict[Tensor, int]
    # As [batch, steps], in the order of those inputs.
    flags: str
    layers: list[Recurrence] = field(default_factory=list)


def write_masked(patch: Patch, layers: Mapping[Recurrence, tuple[Stepped, Emit]]) -> None:
    """Each layer gets its flags, in the order of its input's steps, and what its sequence shows at a masked one."""
    builder, values, handed_over = patch.builder, [], dict[Tensor, str]()
    for layer, (valid, emit) in layers.items():
        source = layer.input
        x = Stepped(handed_over.get(source.tensor) or builder.name(source.tensor), int(source.batch_major))
        # The Gather gives 0, or raises if the mask has another number of steps than the layer.
        surplus = builder.op("Abs", builder.op("Sub", builder.axis_size(*valid), builder.axis_size(*x)))
        flags = builder.slice(valid.name, builder.op("Gather", [0], surplus), builder.axis_size(*x), [valid.axis])
        run = plain_loop.write_loop(
            builder, layer, x, Stepped(flags, valid.axis), plain_loop.initial_states(builder, layer, x)
        )
        for output in layer.outputs:
            shown = replace(output, emit=emit if output.part == "sequence" or output.step >= 0 else "state")
            values.append((output, plain_loop.value_of(builder, shown, run)))
            handed_over |= {} if output.tensor.name else {output.tensor: values[-1][1]}
    plain_loop.define_outputs(patch, values)


class _Rows(Timeline):
    """Follows the batch too. Where a masked layer reads what has mixed the steps, the comparison starts anew."""

    def __init__(
        self, model: Model, layers: Sequence[Recurrence], group: Group, mirrors: Sequence[Node], restarts_all: bool
    ) -> None:
        self.group, self.restarts_all = group, restarts_all
        # The inputs of those layers, which the old model is then fed as the new one computes them.
        self.fed: list[Tensor] = []
        self.readers: list[Node] = []
        super().__init__(model.scope, layers, group.time_axes, mirrors, follows_batch=True)

    def mixing_at(self, layer: Recurrence, layout: Layout) -> Node | None:
        if layer not in self.group.layers:
            return super().mixing_at(layer, layout)
        self.readers += [layout.mixed_by] if layout.mixed_by else []
        self.fed += [layer.input.tensor] if (layout.mixed_by or self.restarts_all) and layer.input.tensor.name else []
        return None

    def place_of(self, tensor: Tensor) -> Place | None:
        layout = self.labelled(tensor)
        if not layout or any(
            axis not in ((), (BATCH,), (STEPS,), (replace(STEPS, mirrored=True),)) for axis in layout.axes
        ):
            return None
        is_mirrored = any(label.mirrored for label in layout.labels)
        return Place(layout.axis_of(BATCH), layout.axis_of(STEPS), self.group.flags, is_mirrored)

    def padding_readers(self, outputs: Sequence[Tensor]) -> Iterator[Node]:
        """The nodes that mix the steps, other than the layers themselves."""
        yield from self.readers
        for found in (self.layouts.get(tensor) for tensor in outputs):
            is_of_steps = isinstance(found, Obstacle) and found.label and found.label.name == STEPS.name
            node = found.mixed_by if isinstance(found, Layout) else found.node if found and is_of_steps else None
            yield from [node] if node else []


@dataclass
class Masking:
    old: Model
    patch: Patch
    # Every layer of the graph, whether it gets a mask or not.
    layers: Sequence[Recurrence]
    groups: list[Group]
    mirrors: Sequence[Node] = ()
    new_inputs: Sequence[ValueInfoProto] = ()
    # Whether the old model is right on rows that are padded at the end.
    takes_end_padding: bool = False

    def model(self, also: Sequence[str] = ()) -> Model:
        outputs = [
            *self.old.graph.output,
            *(ValueInfoProto(name=name) for name in also if name not in self.old.outputs),
        ]
        return self.old.with_graph(self.patch.graph([*self.old.graph.input, *self.new_inputs], outputs))

    def padding_readers(self) -> list[Node]:
        lines = (_Rows(self.old, self.layers, group, self.mirrors, False) for group in self.groups)
        return list(dict.fromkeys(node for line in lines for node in line.padding_readers(self.old.scope.outputs)))

    def check(self, options: Options) -> Parity:
        """Nothing that the rewrite has proved is taken on trust: a wrong flag or axis makes the old model disagree."""
        new = self.model()
        try:
            cases = [case for case in Generator(new, options).cases() if (case.batch or 1) <= _MAX_BATCH]
        except NoInputs as error:
            return not_run(options.provider, str(error)).parity
        cases = [case for case in cases if not case.uneven and not case.has_nan]
        with Runtime(options.provider) as runtime:
            old, candidate = Runner(runtime, self.old, "the old model"), Runner(runtime, new, "the new model")
            tolerance, checks = Tolerance.choose(options, self.old), []
            for group in self.groups:
                checks.append(self._check_rows_alone(old, group, cases, tolerance))
            flags = self._seen(runtime, [group.flags for group in self.groups], cases)
            if unpadded := [case for case, seen in flags.items() if all(grid.all() for grid in seen.values())]:
                checks.append(_in_words(compare(old, candidate, unpadded, tolerance).parity, "on unpadded rows"))
        return worst(checks)

    def _check_rows_alone(self, old: Runner, group: Group, cases: list[Case], tolerance: Tolerance) -> Parity:
        is_fixed = any(isinstance((tensor.shape or ())[axis], int) for tensor, axis in group.time_axes.items())
        line = _Rows(self.old, self.layers, group, self.mirrors, restarts_all=is_fixed and not self.takes_end_padding)
        own = [[o.tensor for o in layer.outputs if o.tensor in self.old.scope.live] for layer in group.layers]
        wanted = [*(() if line.restarts_all else self.old.scope.outputs), *(tensor for each in own for tensor in each)]
        places = {
            t: place
            for t in wanted
            if (place := line.place_of(t)) and place.batch_axis is not None and not line.layout(t).mixed_by
        }
        if not places or any(each and places.keys().isdisjoint(each) for each in own):
            return Parity("not_run", detail="the rows of a layer could not be followed, so they were not run alone")
        inputs = [self.old.scope.tensors[name] for name in self.old.inputs]
        fed = {tensor: line.place_of(tensor) or Place(None) for tensor in (*inputs, *line.fed)}
        if line.restarts_all:
            fed |= {tensor: Place(fed[tensor].batch_axis) for tensor in inputs if tensor not in line.fed}
        is_mirrored = any((line.place_of(layer.input.tensor) or Place(None)).is_mirrored for layer in group.layers)
        keeps_length = is_fixed and self.takes_end_padding and not is_mirrored
        names = [tensor.name for tensor in places]
        reference = RowsAlone(
            old.runtime,
            _taking(self.old, {} if keeps_length else fed, line.fed, names),
            old.label,
            places={tensor.name: place for tensor, place in (places | fed).items()},
            seen=(seen := self._seen(old.runtime, [group.flags, *names, *(tensor.name for tensor in line.fed)], cases)),
            keeps_length=keeps_length,
        )
        candidate = Runner(old.runtime, self.model(names).showing(names), "the new model")
        return _in_words(
            compare(reference, candidate, list(seen), tolerance).parity, "beside a row's valid steps alone"
        )

    def _seen(self, runtime: Runtime, names: list[str], cases: list[Case]) -> dict[Case, dict[str, Array]]:
        """Tensors of the new model, for each case that it takes."""
        names, seen = list(dict.fromkeys(names)), {}
        try:
            with Runner(runtime, self.model(names).showing(names), "").started(is_reference=True) as run:
                for case in cases:
                    try:
                        seen[case] = dict(zip(names, run(case, ()), strict=True))
                    except Rejected:
                        continue
        except (Rejected, Crashed):
            return {}
        return seen


def _taking(model: Model, places: Mapping[Tensor, Place], fed: Sequence[Tensor], outputs: list[str]) -> Model:
    """The model with more inputs and other outputs, and with any number of steps where the places have them."""
    patch = Patch(model.scope)
    for node in (tensor.node for tensor in fed if tensor.node):
        patch.edit(node).output[:] = [patch.former(t) if t in fed else t.name for t in node.outputs]
    inputs = [*model.graph.input]
    for tensor in (tensor for tensor in dict.fromkeys(fed) if tensor.node):
        sizes = [size if isinstance(size, int) else None for size in tensor.shape or ()]
        inputs.append(helper.make_tensor_value_info(tensor.name, tensor.dtype or TensorProto.FLOAT, sizes))
    graph = patch.graph(inputs, [ValueInfoProto(name=name) for name in outputs])
    del graph.value_info[:]
    for value in graph.input:
        place = places.get(model.scope.tensors[value.name])
        if place and place.time_axis is not None:
            value.type.tensor_type.shape.dim[place.time_axis].Clear()
    return model.with_graph(graph)


def _in_words(parity: Parity, circumstance: str) -> Parity:
    return parity if parity.status == "passed" else replace(parity, detail=f"{circumstance}: {parity.detail}")
