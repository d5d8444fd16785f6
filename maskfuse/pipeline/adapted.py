"""`repair` and `stream`: each makes a new source model and confirms it in its own way, before the usual rewrite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from onnx import ModelProto

from maskfuse._text import summary
from maskfuse.adapt.repair import Repair, RepairedLayer, faulty_nodes, repair
from maskfuse.adapt.stream import Stream, stream
from maskfuse.errors import MaskfuseError
from maskfuse.graph.analyse import analyse
from maskfuse.graph.layout import is_fed
from maskfuse.graph.protos import NATIVE_OPS, QUANTISED_LSTM, declared_shape, opset_of
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.recurrence import NATIVE_FORM, Recurrence, layer_name
from maskfuse.options import Options, Shapes
from maskfuse.parity.chunks import chunk_of, compare_in_chunks, zero_states
from maskfuse.parity.compare import not_run
from maskfuse.parity.input_usage import input_usages
from maskfuse.parity.inputs import Generator, NoInputs
from maskfuse.parity.rows_alone import WholeModel, compare_rows_alone, watched
from maskfuse.parity.subject import Subject
from maskfuse.parity.tolerance import Tolerance
from maskfuse.parity.user_inputs import fits, given_inputs
from maskfuse.pipeline.hazards import KEEPS_STEPS
from maskfuse.pipeline.prepare import best_rewrite, with_opset
from maskfuse.pipeline.rewrite import Rewrite
from maskfuse.pipeline.selection import is_choice_by_batch, is_compacted
from maskfuse.report import Layer, Parity, Report
from maskfuse.runtime.session import Runtime
from maskfuse.targets import target_named
from maskfuse.targets.base import MASKED_OPSET


@dataclass
class Adapted:
    """The model to rewrite and the options for that, with what the report has to say of how it came about."""

    model: ModelProto
    options: Options
    # The name and the source form of the layer behind each new Loop.
    origins: dict[str, tuple[str, str]] = field(default_factory=dict)
    checks: list[Parity] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    states: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def note(self, loops: dict[str, Recurrence]) -> None:
        self.origins |= {loop: self.origins.get(each.name, (each.name, each.form)) for loop, each in loops.items()}

    def told_in(self, report: Report) -> Report:
        def as_in_source(layer: Layer) -> Layer:
            name, form = self.origins.get(layer.name, (layer.name, layer.form))
            return replace(layer, name=name, form=form)

        return replace(
            report,
            layers=tuple(map(as_in_source, report.layers)),
            other_layers=tuple(map(as_in_source, report.other_layers)),
            parity=_worst([*self.checks, report.parity]),
            warnings=tuple(dict.fromkeys([*self.warnings, *report.warnings])),
            repaired=tuple(self.repaired),
            states=tuple(self.states),
        )


def _worst(checks: Sequence[Parity]) -> Parity:
    order = ("passed", "not_run", "failed")
    return max(checks, key=lambda check: (order.index(check.status), check.max_difference or 0))


def adapted(skeleton: ModelProto, large_weights: LargeWeights, options: Options) -> Adapted:
    result = Adapted(skeleton, options)
    if options.repair:
        _repair(result, large_weights)
    if options.stream:
        _stream(result, large_weights)
    return result


def _raise_opset(result: Adapted, needed: int) -> None:
    before = opset_of(result.model)
    if before >= needed:
        return
    if not result.options.may_raise_opset:
        raise MaskfuseError(f"the rewrite needs opset {needed}, and the model has opset {before}")
    try:
        result.model = with_opset(result.model, needed)
    except Exception as error:  # onnx's converter raises whatever its C++ adapters do
        raise MaskfuseError(f"onnx could not raise the opset to {needed}, which is needed: {summary(error)}") from error
    result.warnings.append(f"the opset was raised from {before} to {needed}, which the rewrite needs")


def _repair(result: Adapted, large_weights: LargeWeights) -> None:
    if not faulty_nodes(analyse(result.model, large_weights)):
        result.warnings.append("there was nothing to repair: no native op has the sum of a mask as its sequence_lens")
        return
    _raise_opset(result, MASKED_OPSET)
    old = Subject(result.model, large_weights, "the old model")
    repaired = repair(old.model, analyse(old.model, large_weights))
    result.model = repaired.draft.model()
    result.note(repaired.draft.loops)
    result.repaired += [layer_name(layer.node, NATIVE_FORM) for layer in repaired.layers]
    result.warnings += repaired.warnings
    if result.options.check:
        result.options.announce("checking the repair")
        result.checks += _check_repair(old, result.model, repaired, result.options)


def _check_repair(old: Subject, model: ModelProto, repaired: Repair, options: Options) -> list[Parity]:
    # A mask that is an input counts the steps only while it holds 0 and 1.
    flags = [_root(layer.mask.tensor).name for layer in repaired.layers if is_fed(layer.mask.tensor)]
    options = replace(options, assume_binary=[*options.assume_binary, *flags])
    generator = Generator(analyse(model, old.large_weights), options)
    try:
        cases = generator.cases()
    except NoInputs as error:
        return [not_run(options.provider, str(error)).parity]
    shown = (name for layer in repaired.layers for name in watched(layer))
    new = Subject(repaired.draft.model(also=shown), old.large_weights, "the repaired model")
    whole, checks = _as_whole_model(repaired.layers, generator), []
    with Runtime(options.provider) as runtime:
        for layer in repaired.layers:
            tolerance = Tolerance.choose(options, old.model)
            parity = compare_rows_alone(runtime, old, new, layer, cases, tolerance, whole).parity
            if parity.status == "failed":
                name = layer_name(layer.node, NATIVE_FORM)
                return [replace(parity, detail=f"layer {name!r}, beside a row's valid steps alone: {parity.detail}")]
            checks.append(parity)
    return checks


def _root(tensor: Tensor) -> Tensor:
    while (node := tensor.origin.node) and (varying := [operand for operand in node.reads if operand.varies]):
        tensor = varying[0]
    return tensor.origin


def _as_whole_model(layers: list[RepairedLayer], generator: Generator) -> WholeModel | None:
    """None unless taking steps out of the inputs takes just these out of what the layers read."""
    sequences = [usage for usage in generator.usages if usage.is_sequence and usage.sizes]
    scope, first = layers[0].node.scope, layers[0]
    if len({_root(layer.mask.tensor) for layer in layers}) > 1 or sum(not usage.is_mask for usage in sequences) != 1:
        return None
    time_axes = {usage.name: 1 if usage.time_axis is None else usage.time_axis for usage in sequences}
    sizes = {(scope.tensors[name].shape or ())[axis] for name, axis in time_axes.items()}
    is_fixed, repaired = any(isinstance(size, int) for size in sizes), {layer.node for layer in layers}
    if is_fixed and (len(sizes) > 1 or any(layer.is_flipped for layer in layers)):
        return None
    if (first.node.input(0).shape or ())[0] not in sizes:
        return None
    pending, seen = [layer.node.input(0) for layer in layers], set()
    pending += [state for layer in layers for state in layer.node.inputs[5:7] if state and state.uniform is None]
    while pending:
        tensor = pending.pop().origin
        if not tensor.varies and (tensor.rank or 0) > 1 and sizes.intersection((tensor.shape or ())[:-1]):
            return None  # it may hold a value for each position
        if (node := tensor.node) is None or node in seen or node in repaired or not tensor.varies or tensor.dims:
            continue
        if node.op not in KEEPS_STEPS | {"Equal", "Not", "Greater", "ReduceSum"} and not _is_lookup(node):
            return None
        if (
            node.op.startswith(("Reduce", "Softmax", "LogSoftmax"))
            and (tensor.shape or ())[:2] != (node.input(0).shape or ())[:2]
        ):
            return None
        seen.add(node)
        pending += node.reads[:1] if node.op == "ReverseSequence" else node.reads
    return WholeModel(time_axes, is_fixed)


def _is_lookup(node: Node) -> bool:
    return node.op == "Gather" and not node.input(0).varies


def _stream(result: Adapted, large_weights: LargeWeights) -> None:
    options, source = result.options, Subject(result.model, large_weights, "the source model")
    generic = target_named("generic")
    rewrite, warnings = best_rewrite(source.model, large_weights, options, generic)
    needed = max(map(generic.opset_for, _understood(rewrite)), default=0)
    if rewrite.scope.opset < needed:
        result.model = rewrite.source
        _raise_opset(result, needed)
        rewrite, _ = best_rewrite(result.model, large_weights, options, generic)
    layers = _understood(rewrite)
    _require_original(rewrite.scope)
    refusals = {
        kept.node: f"layer {layer_name(kept.node, kept.form)!r} cannot be rewritten: {kept.refusal.reason}"
        for kept in (*rewrite.kept, *rewrite.unchanged)
        if kept.refusal.code not in ("opset", "not-recurrent")
    }
    for node in (node for node in rewrite.scope.nodes if node.op == QUANTISED_LSTM):
        refusals[node] = f"layer {layer_name(node, NATIVE_FORM)!r} is quantised; stream the model before that is done"
    likely_axes = {
        usage.name: (1 if usage.time_axis is None else usage.time_axis) if usage.is_sequence else None
        for usage in input_usages(rewrite.scope)
    }
    made = stream(rewrite.source, rewrite.scope, layers, refusals, likely_axes)
    result.model, result.states, result.options = made.model, made.states, _for_chunks(options, source.model, made)
    result.warnings += [*warnings, *made.warnings]
    result.note(made.loops)
    if options.check:
        options.announce("checking chunks against one whole run")
        runs = all(layer.source_runs for layer in layers)
        result.checks.append(_check_stream(source, None if runs else rewrite.model, made, options))


def _understood(rewrite: Rewrite) -> list[Recurrence]:
    layers = [layer for block in rewrite.blocks for layer in block.recurrences] + rewrite.left
    layers += [kept.recurrence for kept in rewrite.kept if kept.recurrence and kept.refusal.code == "opset"]
    return sorted((each for each in layers if each.node.scope is rewrite.scope), key=lambda each: each.node.position)


def _require_original(scope: Scope) -> None:
    if any(is_choice_by_batch(node) or (node.op in NATIVE_OPS and is_compacted(node)) for node in scope.all_nodes()):
        raise MaskfuseError("cannot stream a model that maskfuse has fused; convert the original one with --stream")


def _check_stream(source: Subject, runnable: ModelProto | None, made: Stream, options: Options) -> Parity:
    """`runnable` stands in for a source with cuDNN nodes, which take padding only at the end."""
    try:
        cases = Generator(analyse(source.model, source.large_weights), options).cases()
    except NoInputs as error:
        return not_run(options.provider, str(error)).parity
    if runnable:
        source, cases = replace(source, model=runnable), [c for c in cases if c.pattern in ("end", "full", "given")]
    streamed = Subject(made.model, source.large_weights, "the streaming model")
    with Runtime(options.provider) as runtime:
        tolerance = Tolerance.choose(options, source.model)
        parity = compare_in_chunks(runtime, source, streamed, made, cases, tolerance).parity
    if parity.status == "failed":
        return replace(parity, detail=f"in chunks, {parity.detail}")
    if runnable:
        return Parity("not_run", detail="the source model has cuDNN nodes, which ONNX Runtime cannot run")
    return parity


def _for_chunks(options: Options, source: ModelProto, made: Stream) -> Options:
    """The user's inputs and shapes are those of a whole run of the source. Here they become one chunk's."""
    fix = options.fix or {}
    steps = next((sizes[made.time_axes[name]] for name, sizes in _fitting(fix, made).items()), None)
    if options.inputs is None:
        return replace(options, shapes=None if fix else options.shapes)
    feeds = given_inputs(options.inputs, source.graph)
    feeds = {**zero_states(made, feeds), **(chunk_of(made, feeds, 0, steps) if steps else feeds)}
    suits = all(name in feeds and fits(feeds[name].shape, list(sizes)) for name, sizes in fix.items())
    return replace(options, inputs=feeds if suits else None)


def _fitting(fix: Shapes, made: Stream) -> Shapes:
    ranks = {value.name: len(declared_shape(value) or []) for value in made.model.graph.input}
    return {name: sizes for name, sizes in fix.items() if name in made.time_axes and len(sizes) == ranks.get(name)}
