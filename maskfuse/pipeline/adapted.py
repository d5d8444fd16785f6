"""What changes a model on purpose: mending a `TimeDistributed`, and the options `repair`, `add_mask` and `stream`.

Each makes a new source model, and confirms it against the one before.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from maskfuse.adapt import time_distributed
from maskfuse.adapt.padding.add_mask import add_mask
from maskfuse.adapt.padding.check import check_rows_alone
from maskfuse.adapt.padding.repair import repair_lengths
from maskfuse.adapt.padding.sorting import without_sorting
from maskfuse.adapt.padding.summed_lengths import summed_lengths
from maskfuse.adapt.padding.walk import Masked
from maskfuse.adapt.stream.chunked import Stream
from maskfuse.adapt.stream.readings import stream
from maskfuse.adapt.stream.rolling import rolled_up
from maskfuse.errors import MaskfuseError
from maskfuse.graph.model import Model
from maskfuse.ir.recurrence import Recurrence
from maskfuse.options import Options
from maskfuse.parity.chunks import Chunking
from maskfuse.parity.compare import on_generated, worst
from maskfuse.parity.inputs.generator import Generator
from maskfuse.parity.inputs.given import fits, given_inputs
from maskfuse.parity.streams import compare_in_chunks
from maskfuse.pipeline.confirm import NO_SOURCE
from maskfuse.prepare.binary import read_as_bool
from maskfuse.prepare.driver import prepare
from maskfuse.prepare.findings import Findings
from maskfuse.prepare.whole_model import with_opset
from maskfuse.report import NOTHING_REWRITTEN, Layer, Parity, Report
from maskfuse.targets import target_named
from maskfuse.targets.base import MASKED_OPSET
from maskfuse.targets.cpu import Cpu


class _EveryCell(Cpu):
    """Takes any cell as the source has it. Folding a projection is left to the user's target, after the change."""

    step_overhead = -sys.maxsize


@dataclass
class Adapted:
    """The model to rewrite and the options for that, with what the report has to say of how it came about."""

    model: Model
    options: Options
    # The source form of each layer that has become a Loop.
    forms: dict[str, str] = field(default_factory=dict)
    checks: list[Parity] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    masked: list[str] = field(default_factory=list)
    states: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    time_axes: dict[str, int] = field(default_factory=dict)

    def told_in(self, report: Report) -> Report:
        def as_in_source(layer: Layer) -> Layer:
            return replace(layer, form=self.forms.get(layer.name, layer.form))

        # Where the new source had nothing to rewrite, its own check and its trial run are all that there is to confirm.
        is_final = self.checks and report.trial_run and report.parity == NOTHING_REWRITTEN
        return replace(
            report,
            layers=tuple(map(as_in_source, report.layers)),
            other_layers=tuple(map(as_in_source, report.other_layers)),
            parity=worst([*self.checks, (is_final and report.trial_run) or report.parity]),
            trial_run=None if self.checks else report.trial_run,
            warnings=tuple(dict.fromkeys([*self.warnings, *report.warnings])),
            repaired=tuple(self.repaired),
            masked=tuple(self.masked),
            states=tuple(self.states),
            time_axes=self.time_axes,
        )

    def _found(self, model: Model) -> Findings:
        """At an opset in which a Loop with a mask can be written."""
        findings = prepare(model, self.options, _EveryCell())
        if findings.model.opset < MASKED_OPSET:
            if not self.options.may_raise_opset:
                raise MaskfuseError(f"the rewrite needs opset {MASKED_OPSET}, and the model has {findings.model.opset}")
            findings = findings.of(*with_opset(findings.model, MASKED_OPSET))
        return findings

    def _become(self, model: Model, findings: Findings, layers: Iterable[Recurrence]) -> None:
        self.model, self.forms = model, {layer.name: layer.form for layer in layers} | self.forms
        self.warnings += findings.notes

    def mend_time_distributed(self) -> None:
        mended = time_distributed.mended(self.model, with_fixed_counts=self.options.repair)
        if not mended.names:
            return
        if self.options.check:
            self.checks.append(time_distributed.check(self.model, mended, self.options))
        self.model = mended.model
        self.repaired += mended.names

    def repair(self) -> None:
        unsorted = without_sorting(self.model)
        if summed_lengths(prepare(unsorted, self.options, target_named("generic"))):
            findings = read_as_bool(self._found(unsorted), self.options)
            findings = findings.of(without_sorting(findings.model))
            self.repaired += self._take(repair_lengths(findings, self.options.masked_steps), findings, "--repair")
        if not self.repaired:
            self.warnings.append("there was nothing to repair: no native op has the sum of a mask as its sequence_lens")

    def add_mask(self) -> None:
        findings = self._found(self.model)
        masked = add_mask(findings, self.options.masks, self.options.time_axis or {})
        self.masked += self._take(masked, findings, "--add-mask")

    def _take(self, masked: Masked, findings: Findings, option: str) -> list[str]:
        """Goes on with a masked model. Returns the names of the layers that it has changed."""
        layers = masked.walk.layers.rewritten
        if self.options.check:
            self.options.announce("checking each row's valid steps alone")
            self._record_check(check_rows_alone(self.model, masked, self.options), option)
        if masked.model is not findings.model:
            self._become(masked.model, findings, layers)
        for sequence in masked.walk.masking.sequences:
            self.time_axes |= {tensor.name: axis for tensor, axis in sequence.time_axes.items()}
        return list(dict.fromkeys(layer.name for layer in layers))

    def _record_check(self, parity: Parity, option: str) -> None:
        """A change on purpose has nothing but its own check to confirm it, so it is not written without one."""
        if parity.status == "not_run":
            raise MaskfuseError(
                f"the result of {option} cannot be checked: {parity.detail}. "
                "Pass --inputs that the model takes, or --no-check to write it unchecked"
            )
        self.checks.append(parity)

    def streamed(self) -> tuple[Stream, Findings]:
        if loops := time_distributed.over_the_batch(self.model):
            fault = time_distributed.describe(loops[0], self.model)
            raise MaskfuseError(f"cannot stream the model: {loops[0].name!r}: {fault}")
        findings = self._found(rolled_up(self.model))
        return stream(findings, self.options.time_axis or {}), findings

    def stream(self) -> None:
        source, options, (made, findings) = self.model, self.options, self.streamed()
        self._become(made.model, findings, made.layers)
        self.states, self.options = list(made.chunking.states), _for_chunks(options, source, made.model, made.chunking)
        self.warnings += made.warnings
        self.time_axes |= made.chunking.time_axes
        if not options.check:
            return
        options.announce("checking chunks against one whole run")
        if not all(layer.source_runs for layer in made.layers):
            raise MaskfuseError(
                f"the result of --stream cannot be checked: {NO_SOURCE}. Pass --no-check to write it unchecked"
            )
        parity = on_generated(
            Generator(source, options),
            lambda cases: compare_in_chunks(source, made.model, made.chunking, cases, options),
        ).parity
        if parity.status == "failed":
            parity = replace(parity, detail=f"in chunks, {parity.detail}")
        self._record_check(parity, "--stream")


def adapted(model: Model, options: Options) -> Adapted:
    result = Adapted(model, options)
    result.mend_time_distributed()
    if options.repair:
        result.repair()
    if options.masks:
        result.add_mask()
    if options.stream:
        result.stream()
    return result


def _for_chunks(options: Options, source: Model, streamed: Model, chunking: Chunking) -> Options:
    """The user's inputs and shapes are those of a whole run of the source. Here they become one chunk's."""
    fix = options.fix or {}
    if options.inputs is None:
        return replace(options, shapes=None if fix else options.shapes)
    steps = [size for name, axis in chunking.time_axes.items() for size in fix.get(name, ())[axis:][:1] if size > 0]
    feeds = chunking.with_zero_states(streamed, given_inputs(options.inputs, source.graph))
    feeds = chunking.chunk(feeds, 0, steps[0]) if steps else feeds
    wanted = ((name, [size if size > 0 else None for size in sizes]) for name, sizes in fix.items())
    suits = all(name in feeds and fits(feeds[name].shape, sizes) for name, sizes in wanted)
    return replace(options, inputs=feeds if suits else None)
