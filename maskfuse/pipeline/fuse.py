"""The one engine behind the CLI, the Python API and the tf2onnx plugin: rewrite, confirm, report."""

from __future__ import annotations

from dataclasses import replace

from onnx import ModelProto

from maskfuse.errors import MaskfuseError, ParityError, contained
from maskfuse.graph.model import Model
from maskfuse.graph.protos import copy_without, count_nodes, opset_of
from maskfuse.match.forms.cudnn import UNKNOWN_ORDER
from maskfuse.options import Options
from maskfuse.parity.elsewhere import fix_flags
from maskfuse.pipeline.adapted import adapted
from maskfuse.pipeline.confirm import Checks, confirm, require_sizes_taken
from maskfuse.pipeline.describe import UNTOUCHED, layers_and_faults
from maskfuse.pipeline.hazards import hazards_of
from maskfuse.pipeline.loading import require_loading
from maskfuse.pipeline.lower import Rewrite
from maskfuse.pipeline.quantise import quantised
from maskfuse.pipeline.rewrite import rewrite
from maskfuse.pipeline.tune import tuned
from maskfuse.prepare.driver import prepare
from maskfuse.prepare.findings import Findings
from maskfuse.prepare.fixed_sizes import pinned
from maskfuse.prepare.listed_weights import relisted
from maskfuse.report import Inspection, Report, Result
from maskfuse.targets import target_named
from maskfuse.targets.base import NATIVE


def inspect_model(proto: ModelProto, options: Options) -> Inspection:
    with contained():
        source = pinned(Model.of(proto), options.fix)
        findings = rewrite(prepare(source, options), options).findings
        layers, faults = layers_and_faults(findings, hazards_of(source, findings, options), None)
    return Inspection(
        target=options.target_name,
        layers=tuple(layers),
        nodes=count_nodes(proto),
        opset=opset_of(proto),
        warnings=tuple(fault.warning for fault in faults),
        faults=tuple(faults),
    )


def fuse_model(proto: ModelProto, options: Options) -> Result:
    with contained():
        original = Model.of(proto)
        changed = adapted(original, options)
        source, options = pinned(changed.model, options.fix), changed.options
        result = rewrite(prepare(source, options), options)
        _require_writable(result.findings)
        result, trials = tuned(source, result, options) if options.tune else (result, ())
        result = _with_listed_inputs(result, source, options)
        if options.check:
            checks = confirm(source, result, options)
            if options.fix and checks.whole.parity.status == "not_run":
                require_sizes_taken(changed.model, source, options)
        else:
            checks = Checks.skipped(result, options, "the check was turned off")
        model, report = result.model, replace(_report(proto, source, result, checks, options), tuning=trials)
        report = changed.told_in(report)
        _require_no_failure(report)
        if options.int8:
            model, int8 = quantised(model, options)
            report = replace(
                report, int8=int8.parity, quantised=int8.quantised, nodes_after=count_nodes(model.skeleton)
            )
            report = replace(report, warnings=(*report.warnings, *int8.warnings))
            _require_no_failure(report)
        require_loading(model, original, source, report, options)
        return Result(copy_without(proto) if model is original else model.whole(), report)


def _with_listed_inputs(result: Rewrite, source: Model, options: Options) -> Rewrite:
    """Gives back the inputs that were built in, unless the model is meant to be small, or for other runtimes."""
    findings = result.findings
    if not findings.frozen or options.int8 or not findings.target.allows_source:
        return result
    return Rewrite(findings, relisted(result.model, source, findings.frozen), untied=result.with_plain_outputs)


def _require_writable(findings: Findings) -> None:
    """Raises where the result would be of no use, and an option would mend that."""
    if any(kept.refusal is UNKNOWN_ORDER for kept in findings.kept):
        raise MaskfuseError(UNKNOWN_ORDER.reason)
    dynamic = [kept for kept in findings.kept if kept.has_dynamic_steps]
    if dynamic and not findings.target.has_recurrent_ops and (flags := fix_flags(findings.model)):
        raise MaskfuseError(
            f"--target unrolled needs a fixed number of steps, and {dynamic[0].name!r} has none; pin it, as in {flags}"
        )


def _report(proto: ModelProto, source: Model, result: Rewrite, checks: Checks, options: Options) -> Report:
    findings = result.findings
    layers, faults = layers_and_faults(findings, hazards_of(source, findings, options), checks)
    others = tuple(layer for layer in layers if layer.status in UNTOUCHED)
    warnings = list(findings.notes)
    if findings.kept:
        warnings += findings.setbacks
    warnings += checks.warnings
    warnings += [fault.warning for fault in faults]
    warnings += [f"{layer.name}: {text}" for layer in others for text in layer.warnings]
    return Report(
        target=options.target_name,
        provider=options.provider,
        layers=tuple(layer for layer in layers if layer.status not in UNTOUCHED),
        nodes_before=count_nodes(proto),
        nodes_after=count_nodes(result.model.skeleton),
        opset_before=opset_of(proto),
        opset_after=result.model.opset,
        parity=checks.whole.parity,
        warnings=tuple(dict.fromkeys(warnings)),
        runtime=options.runtime,
        other_layers=others,
        assumed_binary=tuple(options.assume_binary),
        trial_run=checks.trial_run,
        advice=_advice(findings, options),
        faults=tuple(faults),
    )


def _advice(findings: Findings, options: Options) -> tuple[str, ...]:
    if options.target is not None or options.target_name != "generic" or options.provider != "cpu" or options.stream:
        return ()
    gains = any(target_named("cpu").lowerings(block) != [NATIVE] for block in findings.blocks)
    # Its RNN kernel is so slow that the op can lose to the source.
    loses = any(layer.cell.kind == "RNN" for layer in findings.fused)
    return (
        "batches on a CPU are faster with --target cpu" + ", and a plain RNN op can be slower than the source" * loses,
    ) * gains


def _require_no_failure(report: Report) -> None:
    by_layer = ((f"layer {layer.name!r}", layer.parity) for layer in report.layers if layer.parity != report.parity)
    for name, parity in (*by_layer, ("the whole model", report.parity), ("int8", report.int8)):
        if parity and parity.status == "failed":
            raise ParityError(f"parity failed for {name}: {parity.detail}", report)
