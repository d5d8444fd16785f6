"""`stream`: makes the streaming model, and confirms its chunks against one whole run."""

from __future__ import annotations

from dataclasses import replace

from onnx import ModelProto

from maskfuse.adapt.states import SUFFIX
from maskfuse.adapt.stream import Stream, stream
from maskfuse.errors import MaskfuseError
from maskfuse.graph.analyse import analyse
from maskfuse.graph.protos import NATIVE_OPS, QUANTISED_LSTM, declared_shape
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.graph.view import Scope
from maskfuse.ir.recurrence import NATIVE_FORM, Recurrence, layer_name
from maskfuse.match.lengths import compacting_masks
from maskfuse.options import Options, Shapes
from maskfuse.parity.chunks import chunk_of, compare_in_chunks, zero_states
from maskfuse.parity.compare import not_run
from maskfuse.parity.input_usage import input_usages
from maskfuse.parity.inputs import Generator, NoInputs
from maskfuse.parity.subject import Subject
from maskfuse.parity.tolerance import Tolerance
from maskfuse.parity.user_inputs import fits, given_inputs
from maskfuse.pipeline.adapted import Adapted
from maskfuse.pipeline.prepare import best_rewrite
from maskfuse.pipeline.rewrite import Rewrite
from maskfuse.pipeline.selection import is_choice_by_batch
from maskfuse.report import Parity
from maskfuse.runtime.session import Runtime
from maskfuse.targets import target_named


def apply_stream(result: Adapted, large_weights: LargeWeights) -> None:
    options, source = result.options, Subject(result.model, large_weights, "the source model")
    generic = target_named("generic")
    rewrite, warnings = best_rewrite(source.model, large_weights, options, generic)
    needed = max(map(generic.opset_for, _understood(rewrite)), default=0)
    if rewrite.scope.opset < needed:
        result.model = rewrite.source
        result.raise_opset(needed)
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
    try:
        made = stream(rewrite.source, rewrite.scope, layers, refusals, likely_axes)
    except MaskfuseError as error:
        if any(name + SUFFIX in source.outputs for name in source.inputs):
            raise MaskfuseError(f"{error}. If --stream made this model, convert the original one again") from error
        raise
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
    sequences = (node.input(0) for node in scope.all_nodes() if node.op in NATIVE_OPS)
    if any(map(is_choice_by_batch, scope.all_nodes())) or any(map(compacting_masks, sequences)):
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
