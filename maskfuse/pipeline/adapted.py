"""The passes that change a model on purpose: mending a `TimeDistributed`, `repair`, `dynamic`, `add_mask`, `stream`.

Each makes a new source model, and confirms it against the one before.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from maskfuse import advice
from maskfuse.adapt import time_distributed
from maskfuse.adapt.padding.add_mask import add_mask
from maskfuse.adapt.padding.check import check_rows_alone
from maskfuse.adapt.padding.repair import repair_lengths
from maskfuse.adapt.padding.sorting import without_sorting
from maskfuse.adapt.padding.summed_lengths import summed_lengths
from maskfuse.adapt.padding.walk import Masked
from maskfuse.adapt.sizes.check import check_freed
from maskfuse.adapt.sizes.rolling import rolled_up
from maskfuse.adapt.stream.chunked import Stream
from maskfuse.adapt.stream.readings import stream
from maskfuse.adapt.stream.unfolds import with_plain_unfolds
from maskfuse.errors import MaskfuseError, UncheckedError, UsageError
from maskfuse.graph.model import Model
from maskfuse.graph.protos import declared_shape
from maskfuse.graph.tidy import tidied
from maskfuse.ir.recurrence import NATIVE_FORM, Recurrence
from maskfuse.options import Options, Shapes
from maskfuse.parity.compare import on_generated, worst
from maskfuse.parity.feeding import Chunking
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.inputs.given import fits, given_inputs
from maskfuse.parity.streams import compare_in_chunks
from maskfuse.passes import keep_or_drop, run_pass
from maskfuse.pipeline.confirm import NO_SOURCE
from maskfuse.pipeline.resize import frees_sizes, options_for, resized
from maskfuse.prepare.binary import read_as_bool
from maskfuse.prepare.driver import at_masked_opset, prepare
from maskfuse.prepare.findings import Findings
from maskfuse.prepare.fixed_sizes import FREE, pinned
from maskfuse.report import NOTHING_REWRITTEN, Comparison, Layer, Parity, Report
from maskfuse.targets import target_named
from maskfuse.targets.base import MASKED_OPSET
from maskfuse.targets.cpu import Cpu

# The size of the chunks on which the rewrite of a stream with a hop is checked, after its warm-up.
_HOPS_TO_CHECK = 6
_ROWS_TO_CHECK = 7


class _EveryCell(Cpu):
    """Takes any cell as the source has it. Folding a projection is left to the user's target, after the change."""

    step_overhead = -sys.maxsize


@dataclass
class Adapted:
    """The model to rewrite and the options for that, with what the report has to say of how the model came about.

    Each pass is a method that replaces `model`, and returns the new one.
    """

    model: Model
    options: Options
    # The source form of each layer that has become a Loop, by the layer's name.
    forms: dict[str, str] = field(default_factory=dict)
    # The outcome of each pass's own check.
    checks: list[Parity] = field(default_factory=list)
    # The model as it was before `--add-mask` changed it.
    unmasked: Model | None = None
    # What only the check of `--add-mask` could show, in words, if that check is turned off.
    unproved: str = ""
    # The rest goes into the fields of `Report` that have the same names.
    repaired: list[str] = field(default_factory=list)
    masked: list[str] = field(default_factory=list)
    states: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    time_axes: dict[str, int] = field(default_factory=dict)
    hop: int | None = None
    delays: dict[str, int] = field(default_factory=dict)

    def added_to(self, report: Report) -> Report:
        """The report of the rewrite of `model`, with the checks and the changes that led to that model."""
        rewrite_parity = report.parity
        trial_run = report.trial_run
        if self.checks:
            # Where the changed model had nothing to rewrite, its trial run stands in for the check of the rewrite.
            if trial_run and rewrite_parity == NOTHING_REWRITTEN:
                rewrite_parity = trial_run
            trial_run = None
        return replace(
            report,
            layers=self.with_source_forms(report.layers),
            other_layers=self.with_source_forms(report.other_layers),
            parity=worst([*self.checks, rewrite_parity]),
            trial_run=trial_run,
            warnings=tuple(dict.fromkeys([*self.warnings, *report.warnings])),
            repaired=tuple(self.repaired),
            masked=tuple(self.masked),
            states=tuple(self.states),
            time_axes=self.time_axes,
            hop=self.hop,
            delays=self.delays,
        )

    def with_source_forms(self, layers: Iterable[Layer]) -> tuple[Layer, ...]:
        return tuple(replace(layer, form=self.forms.get(layer.name, layer.form)) for layer in layers)

    def mend_time_distributed(self) -> Model:
        """Makes each `TimeDistributed` that was exported to run over the batch run over the steps."""
        mended = time_distributed.mended(self.model, with_fixed_counts=self.options.repair)
        if mended.names:
            if self.options.check:
                self.checks.append(time_distributed.check(self.model, mended, self.options))
            self.model = mended.model
            self.repaired += mended.names
        return self.model

    def repair(self) -> Model:
        """Rewrites each native op whose `sequence_lens` is the sum of a mask, so that it follows the mask itself."""
        unsorted = _without_sorting(self.model)
        if summed_lengths(prepare(unsorted, self.options, target_named("generic"))):
            findings = _found_for_masking(unsorted, self.options)
            findings = run_pass("read masks as booleans", findings, partial(read_as_bool, findings, self.options))
            findings = findings.of(_without_sorting(findings.model))
            repaired = repair_lengths(findings, self.options.masked_steps)
            self.repaired += self._accept_masked(repaired, findings, "--repair")
        else:
            keep_or_drop("remove sorting by length", self.model, unsorted, "no sequence_lens is the sum of a mask")
        if not self.repaired:
            self.warnings.append("there was nothing to repair: no native op has the sum of a mask as its sequence_lens")
        return self.model

    def free_sizes(self) -> Model:
        """Makes the batch and the steps dynamic: both for `--dynamic`, and for `--fix` those that it changes."""
        result = resized(self.model, self.options, partial(_found_for_freeing, options=self.options))
        if self.options.check:
            self.options.announce("checking the freed sizes")
            parity = check_freed(result.source, result.freed, options_for(result.source, self.options))
            self._record_check(parity, "--dynamic" if self.options.dynamic else "--fix")
        self._go_on_with(result.freed.model, result.findings, result.freed.layers)
        self.options = options_for(pinned(self.model, _of_inputs(self.options.fix, self.model)), self.options)
        self.warnings += result.warnings
        self.time_axes |= result.time_axes
        return self.model

    def add_mask(self) -> Model:
        """Makes the model ignore the padding that the inputs named in the options mark."""
        findings = _found_for_masking(self.model, self.options)
        masked = add_mask(findings, self.options.masks, self.options.time_axis or {}, self.options.stream)
        if masked.model is not findings.model:
            self.unmasked = self.model
        self.masked += self._accept_masked(masked, findings, "--add-mask")
        if masked.walk.may_mix_rows and not self.options.check:
            self.unproved = f"{masked.walk.may_mix_rows[0].mention} keeps the rows of a batch apart"
        return self.model

    def stream(self) -> Model:
        """Makes the model run in chunks, with its states as inputs and outputs."""
        whole_run_options = self.options
        source, streamed, findings = self._streamed()
        _require_whole_hops(streamed.chunking, whole_run_options.fix or {})
        self.hop = streamed.chunking.hop
        self.delays = dict(streamed.chunking.delays)
        self._go_on_with(streamed.model, findings, streamed.layers)
        self.states = list(streamed.chunking.states)
        self.options = _options_for_one_chunk(whole_run_options, source, streamed)
        self.warnings += streamed.warnings
        self.time_axes |= streamed.chunking.time_axes
        if whole_run_options.check:
            self._record_check(_check_chunks(source, streamed, whole_run_options), "--stream")
        return self.model

    def _streamed(self) -> tuple[Model, Stream, Findings]:
        """Streams the model. An error does not name the nodes that `--add-mask` has written, which no user knows."""
        try:
            return _streamed_at_some_sizes(self.model, self.options)
        except MaskfuseError:
            if self.unmasked is None:
                raise
        # This raises if the source's own nodes are in the way.
        _streamed_at_some_sizes(self.unmasked, self.options)
        raise MaskfuseError(
            "cannot stream the model with --add-mask: its last step, or a window over its steps, then goes by all the "
            "valid steps of a row, which one chunk does not show. Export the layer's sequence or final state as the "
            "output, or leave out --add-mask"
        )

    def _accept_masked(self, masked: Masked, findings: Findings, flag: str) -> list[str]:
        """Checks a masked model and goes on with it. Returns the names of the layers that were changed."""
        layers = masked.walk.layers.rewritten
        if self.options.check:
            self.options.announce("checking each row's valid steps alone")
            self._record_check(check_rows_alone(self.model, masked, self.options), flag)
        if masked.model is not findings.model:
            self._go_on_with(masked.model, findings, layers)
        for sequence in masked.walk.masking.sequences:
            self.time_axes |= {tensor.name: axis for tensor, axis in sequence.time_axes.items()}
        return list(dict.fromkeys(layer.name for layer in layers))

    def _go_on_with(self, model: Model, findings: Findings, layers: Iterable[Recurrence]) -> None:
        """Takes a model that was made from `findings`, in which `layers` have become Loops."""
        self.model = model
        # After an earlier pass a layer is a Loop already, so the form that was recorded first is the source's.
        self.forms = {layer.name: layer.form for layer in layers} | self.forms
        self.warnings += findings.notes

    def _record_check(self, parity: Parity, flag: str) -> None:
        """Raises if the check could not run: nothing else can confirm a change that was made on purpose."""
        if parity.status == "not_run":
            inputs = advice.unless_given("inputs", "--inputs", instead="other inputs")
            raise UncheckedError(
                f"the result of {flag} cannot be checked: {parity.detail}. "
                f"Pass {inputs} that the model takes, or --no-check to write it unchecked"
            )
        self.checks.append(parity)


def adapted(model: Model, options: Options) -> Adapted:
    """Runs the passes that the options ask for. A `TimeDistributed` is mended without being asked."""
    result = Adapted(model, options)
    for name, change in _passes_asked_for(result):
        run_pass(name, result.model, change)
    if result.unproved:
        raise UncheckedError(f"cannot add a mask: only the check can show that {result.unproved}. Leave out --no-check")
    return result


def adapted_where_possible(model: Model, options: Options) -> tuple[Adapted, list[MaskfuseError]]:
    """For `inspect`: runs the passes unchecked, and goes on without any that fails. Returns their errors too.

    If no change is asked for, a `TimeDistributed` stays as it is, so that it is listed as a fault of the source.
    """
    result = Adapted(model, replace(options, check=False))
    errors: list[MaskfuseError] = []
    if not (options.repair or options.masks or options.stream or frees_sizes(model, options)):
        return result, errors
    for name, change in _passes_asked_for(result):
        try:
            run_pass(name, result.model, change)
        except MaskfuseError as error:
            errors.append(error)
    return result, errors


def _passes_asked_for(result: Adapted) -> Iterator[tuple[str, Callable[[], Model]]]:
    """The names and the methods of the passes, in their order. Each must have run before the next is asked for."""
    options = result.options
    yield "mend TimeDistributed", result.mend_time_distributed
    if options.repair:
        yield "repair", result.repair
    if frees_sizes(result.model, options):
        yield "free sizes", result.free_sizes
    if options.masks:
        yield "add mask", result.add_mask
    if options.stream:
        yield "stream", result.stream


def streamed_model(model: Model, options: Options) -> tuple[Stream, Findings]:
    """The model as one that runs in chunks, unchecked, and the findings that it was written from."""
    faulty_loops = time_distributed.over_the_batch(model)
    if faulty_loops:
        loop = faulty_loops[0]
        raise MaskfuseError(f"cannot stream the model: {loop.name!r}: {time_distributed.describe(loop, model)}")
    rolled = run_pass("roll up steps", model, partial(rolled_up, model))
    unfolded = run_pass("respell unfolds", rolled, partial(with_plain_unfolds, rolled))
    findings = _found_for_masking(unfolded, options)
    streamed = stream(findings, options.time_axis or {})
    # A native op's sequence gets its axis of directions back, only for the source's next node to remove it.
    results = [output.tensor.name for layer in streamed.layers for output in layer.outputs]
    tidy = run_pass("tidy", streamed, partial(tidied, streamed.model, findings.model, results))
    return replace(streamed, model=tidy), findings


def _streamed_at_some_sizes(model: Model, options: Options) -> tuple[Model, Stream, Findings]:
    """Streams the model as it is, or else with the sizes of `--fix` beside time. Returns the source that was used too.

    A Reshape may keep the steps apart only for the batch that `--fix` asks for.
    """
    try:
        return model, *streamed_model(model, options)
    except MaskfuseError:
        found = []
        for name, axis, sizes in _sizes_with_one_axis_free(model, options.fix or {}):
            source = pinned(model, sizes)
            with contextlib.suppress(MaskfuseError):
                streamed, findings = streamed_model(source, options)
                if streamed.chunking.time_axes.get(name) == axis:
                    found.append((source, streamed, findings))
        if len(found) != 1:
            raise
        return found[0]


def _sizes_with_one_axis_free(model: Model, fix: Shapes) -> Iterator[tuple[str, int, Shapes]]:
    """For each dynamic axis of the first fixed input, if it has several: the input, the axis, and its other sizes."""
    for name, sizes in list(fix.items())[:1]:
        declared = declared_shape(model.inputs[name]) if name in model.inputs else None
        if declared is None or len(declared) != len(sizes) or declared.count(None) < 2:
            return
        for axis in (axis for axis, size in enumerate(declared) if size is None):
            yield name, axis, {name: [*sizes[:axis], FREE, *sizes[axis + 1 :]]}


def _require_whole_hops(chunking: Chunking, fix: Shapes) -> None:
    steps = _fixed_chunk_steps(chunking, fix)
    if steps is not None and steps % chunking.hop:
        raise UsageError(f"--fix asks for chunks of {steps} steps, but the model needs a multiple of {chunking.hop}")


def _without_sorting(model: Model) -> Model:
    return run_pass("remove sorting by length", model, partial(without_sorting, model))


def _found_for_masking(model: Model, options: Options) -> Findings:
    """Finds layers of any cell, at an opset in which a Loop with a mask can be written."""
    findings = prepare(model, options, _EveryCell())
    if findings.model.opset >= MASKED_OPSET:
        return findings
    if not options.may_raise_opset:
        raise MaskfuseError(f"the rewrite needs opset {MASKED_OPSET}, and the model has {findings.model.opset}")
    return at_masked_opset(findings)


def _found_for_freeing(model: Model, options: Options) -> Findings:
    """Finds layers of any cell. The opset is only raised for one that has to be written as a Loop."""
    findings = prepare(model, options, _EveryCell())
    if findings.model.opset >= MASKED_OPSET or all(layer.form == NATIVE_FORM for layer in findings.layers):
        return findings
    return _found_for_masking(model, options)


def _of_inputs(sizes: Shapes | None, model: Model) -> Shapes:
    """The sizes of those inputs that the model has. A later pass may add others."""
    return {name: shape for name, shape in (sizes or {}).items() if name in model.inputs}


def _check_chunks(source: Model, streamed: Stream, options: Options) -> Parity:
    """Compares the streamed model, fed in chunks, with one whole run of the source."""
    options.announce("checking chunks against one whole run")
    if not all(layer.source_runs for layer in streamed.layers):
        raise UncheckedError(
            f"the result of --stream cannot be checked: {NO_SOURCE}. Pass --no-check to write it unchecked"
        )

    def compare(cases: list[Case]) -> Comparison:
        return compare_in_chunks(source, streamed.model, streamed.chunking, cases, options)

    parity = on_generated(Generator(source, options), compare).parity
    if parity.status == "failed":
        return replace(parity, detail=f"in chunks, {parity.detail}")
    return parity


def _options_for_one_chunk(options: Options, source: Model, streamed: Stream) -> Options:
    """Turns the user's inputs and shapes, which are those of a whole run of the source, into those of one chunk.

    Inputs or shapes that do not suit the sizes of `--fix` are left out, so that the later checks generate their own.
    """
    fix = options.fix or {}
    chunking = streamed.chunking
    if options.inputs is None:
        return replace(options, shapes=_shapes_of_a_chunk(streamed, options))
    feeds = chunking.with_zero_states(streamed.model, given_inputs(options.inputs, source.graph))
    steps = _fixed_chunk_steps(chunking, fix)
    if steps is None and chunking.hop > 1:
        steps = chunking.steps_of(feeds) // chunking.hop * chunking.hop
    if steps is not None:
        feeds = chunking.chunk(feeds, 0, steps)
    for name, sizes in fix.items():
        wanted = [size if size > 0 else None for size in sizes]
        if name not in feeds or not fits(feeds[name].shape, wanted):
            return replace(options, inputs=None)
    return replace(options, inputs=feeds)


def _shapes_of_a_chunk(streamed: Stream, options: Options) -> Shapes | None:
    """The shapes for which the later checks generate inputs. With a hop, most numbers of steps would be rejected."""
    chunking = streamed.chunking
    fix = options.fix or {}
    if chunking.hop == 1 or _fixed_chunk_steps(chunking, fix):
        return None if fix else options.shapes
    shapes = {} if fix else dict(options.shapes or {})
    steps = (chunking.warm_up // chunking.hop + _HOPS_TO_CHECK) * chunking.hop
    pinned_model = pinned(streamed.model, fix)
    for name, axis in chunking.time_axes.items():
        declared = declared_shape(pinned_model.inputs[name]) or []
        sizes = list(shapes.get(name) or [size or _ROWS_TO_CHECK for size in declared])
        sizes[axis] = steps
        shapes[name] = sizes
    return shapes


def _fixed_chunk_steps(chunking: Chunking, fix: Shapes) -> int | None:
    """The number of steps in a chunk, if `--fix` pins an axis of time."""
    for name, axis in chunking.time_axes.items():
        sizes = fix.get(name, ())
        if axis < len(sizes) and sizes[axis] > 0:
            return sizes[axis]
    return None
