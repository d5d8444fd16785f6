"""The one engine behind the CLI, the Python API and the tf2onnx plugin: rewrite, confirm, report."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

from onnx import ModelProto

from maskfuse import advice
from maskfuse.errors import ParityError, UsageError, contained
from maskfuse.graph.model import Model
from maskfuse.graph.protos import copy_without, count_nodes, opset_of
from maskfuse.match.forms.cudnn import UNKNOWN_ORDER
from maskfuse.options import Options
from maskfuse.parity.elsewhere import fix_flags
from maskfuse.passes import dumping, run_pass
from maskfuse.pipeline.adapted import adapted, adapted_where_possible
from maskfuse.pipeline.confirm import Checks, confirm, require_sizes_taken
from maskfuse.pipeline.describe import UNTOUCHED, layers_and_faults
from maskfuse.pipeline.finish import for_fixed_sizes
from maskfuse.pipeline.folding import folds_everything, what_is_left, with_branches_decided
from maskfuse.pipeline.hazards import hazards_of
from maskfuse.pipeline.interface import interface_changes
from maskfuse.pipeline.loading import require_agreed_sizes, require_loading
from maskfuse.pipeline.lower import Rewrite
from maskfuse.pipeline.quantise import quantised
from maskfuse.pipeline.rewrite import rewrite
from maskfuse.pipeline.tune import tuned
from maskfuse.prepare.dead_branches import Pruned
from maskfuse.prepare.driver import prepare
from maskfuse.prepare.findings import Findings
from maskfuse.prepare.fixed_sizes import pinned
from maskfuse.prepare.listed_weights import relisted
from maskfuse.report import Inspection, Obstacle, Report, Result, Trial
from maskfuse.targets import target_named
from maskfuse.targets.base import NATIVE


def inspect_model(proto: ModelProto, options: Options) -> Inspection:
    """Lists the layers and the faults of a model. It is rewritten too, since only lowering shows some refusals."""
    with contained(), advice.given_in(options):
        original = Model.of(proto)
        adaptation, errors = adapted_where_possible(original, options)
        options = adaptation.options
        # The sizes may be meant for inputs that a failed pass would have freed or added.
        with_sizes = adaptation.model if errors else _with_sizes_pinned(adaptation.model, options)
        source = _with_branches_decided(with_sizes, options).model
        findings = rewrite(prepare(source, options), options).findings
        layers, faults = layers_and_faults(findings, hazards_of(source, findings, options), checks=None)
    return Inspection(
        target=options.target_name,
        layers=adaptation.with_source_forms(layers),
        nodes=count_nodes(proto),
        opset=opset_of(proto),
        warnings=(*adaptation.warnings, *(fault.warning for fault in faults)),
        faults=tuple(faults),
        obstacles=tuple(Obstacle(error.code, str(error)) for error in errors),
        interface=interface_changes(original.graph, with_sizes.graph),
    )


def fuse_model(proto: ModelProto, options: Options) -> Result:
    """Converts a model. Raises ParityError if a check fails, and MaskfuseError for anything else."""
    dump_folder = None if options.dump is None else Path(options.dump)
    with contained(), advice.given_in(options):
        original = Model.of(proto)
        with dumping(dump_folder, original):
            model, report = _convert(proto, original, options)
        if model is original:
            return Result(copy_without(proto), report)
        return Result(model.whole(), report)


def _convert(proto: ModelProto, original: Model, options: Options) -> tuple[Model, Report]:
    """Runs all passes and all checks, in their order."""
    adaptation = adapted(original, options)
    options = adaptation.options
    with_sizes = _with_sizes_pinned(adaptation.model, options)
    source, notes_on_branches = _with_branches_decided(with_sizes, options)
    adaptation.warnings += notes_on_branches

    result = rewrite(prepare(source, options), options)
    _require_useful(result.findings)
    trials: tuple[Trial, ...] = ()
    if options.tune:
        result, trials = tuned(source, result, options)
    result = for_fixed_sizes(result, options)
    result = _with_listed_inputs(result, source, options)

    checks = _run_checks(adaptation.model, with_sizes, source, result, options)
    report = replace(_report(proto, source, result, checks, options), tuning=trials)
    require_agreed_sizes(result.model, adaptation.model, with_sizes, report)
    report = adaptation.added_to(report)
    _require_no_failure(report)

    model = result.model
    if options.int8:
        model, report = _with_int8(model, report, options)
        _require_no_failure(report)
    require_loading(model, original, source, report, options)
    return model, replace(report, interface=interface_changes(original.graph, model.graph))


def _with_sizes_pinned(model: Model, options: Options) -> Model:
    if not options.fix:
        return model
    return run_pass("pin sizes", model, partial(pinned, model, options.fix))


def _with_branches_decided(model: Model, options: Options) -> Pruned:
    return with_branches_decided(model) if folds_everything(options) else Pruned(model, notes=())


def _require_useful(findings: Findings) -> None:
    """Raises where the result would be of no use, and an option would mend that."""
    if any(kept.refusal is UNKNOWN_ORDER for kept in findings.kept):
        raise UsageError(UNKNOWN_ORDER.reason)
    dynamic = [kept for kept in findings.kept if kept.has_dynamic_steps]
    if not dynamic or findings.target.has_recurrent_ops:
        return
    flags = fix_flags(findings.model)
    if flags:
        name = dynamic[0].name
        lack = advice.unless_given("fix", f"{name!r} has none", instead=f"the given sizes leave it open for {name!r}")
        raise UsageError(f"--target unrolled needs a fixed number of steps, and {lack}; pin it, as in {flags}")


def _with_listed_inputs(result: Rewrite, source: Model, options: Options) -> Rewrite:
    """Lists the built-in weights as inputs again, unless the model is meant to be small, or for other runtimes."""
    findings = result.findings
    if not findings.frozen or options.int8 or not findings.target.allows_source:
        return result
    model = run_pass("list weights as inputs", result, partial(relisted, result.model, source, findings.frozen))
    return Rewrite(findings, model, untied=result.with_plain_outputs)


def _run_checks(unpinned: Model, with_sizes: Model, source: Model, result: Rewrite, options: Options) -> Checks:
    """Confirms the result. `with_sizes` is `unpinned` after `--fix`, and `source` is that with its branches decided."""
    if not options.check:
        return Checks.skipped(result, options, "the check was turned off")
    checks = confirm(with_sizes, result, options, unpinned)
    if options.fix and source is with_sizes and checks.whole.parity.status == "not_run":
        # A source with stale declarations may only run at these sizes once pinning has corrected them.
        checks = confirm(with_sizes, result, options)
    parity = checks.whole.parity
    has_run = parity.status == "passed" or (parity.status == "failed" and parity.max_difference is not None)
    if options.fix and not has_run:
        require_sizes_taken(unpinned, source, options)
    return checks


def _with_int8(model: Model, report: Report, options: Options) -> tuple[Model, Report]:
    """The quantised model, and the report with its comparison against float32."""
    small, comparison = quantised(model, options)
    return small, replace(
        report,
        int8=comparison.parity,
        quantised=comparison.quantised,
        nodes_after=count_nodes(small.skeleton),
        warnings=(*report.warnings, *comparison.warnings),
    )


def _report(proto: ModelProto, source: Model, result: Rewrite, checks: Checks, options: Options) -> Report:
    """Builds the report of a conversion from what was found, rewritten and checked."""
    findings = result.findings
    layers, faults = layers_and_faults(findings, hazards_of(source, findings, options), checks)
    untouched = tuple(layer for layer in layers if layer.status in UNTOUCHED)
    warnings = list(findings.notes)
    if findings.kept:
        warnings += findings.setbacks
    if not findings.target.has_recurrent_ops:
        warnings += what_is_left(result.model)
    warnings += checks.warnings
    warnings += [fault.warning for fault in faults]
    warnings += [f"{layer.name}: {text}" for layer in untouched for text in layer.warnings]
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
        other_layers=untouched,
        assumed_binary=tuple(options.assume_binary),
        trial_run=checks.trial_run,
        advice=_advice(findings, options),
        check_requested=options.check,
        allows_loops=findings.target.allows_loops,
        faults=tuple(faults),
    )


def _advice(findings: Findings, options: Options) -> tuple[str, ...]:
    """Suggests `--target cpu` to a user who chose no target, if that target would write something faster."""
    has_default_target = options.target is None and options.target_name == "generic"
    if not has_default_target or options.provider != "cpu" or options.stream:
        return ()
    cpu = target_named("cpu")
    if all(cpu.lowerings(block) == [NATIVE] for block in findings.blocks):
        return ()
    suggestion = "batches on a CPU are faster with --target cpu"
    # ONNX Runtime's RNN kernel is so slow that the op can lose to the source's Loop.
    if any(layer.cell.kind == "RNN" for layer in findings.fused):
        suggestion += ", and a plain RNN op can be slower than the source"
    return (suggestion,)


def _require_no_failure(report: Report) -> None:
    """Raises ParityError for the first failed check. A layer that has no check of its own is not named."""
    checks = [(f"layer {layer.name!r}", layer.parity) for layer in report.layers if layer.parity != report.parity]
    checks.append(("the whole model", report.parity))
    checks.append(("int8", report.int8))
    for subject, parity in checks:
        if parity and parity.status == "failed":
            raise ParityError(f"parity failed for {subject}: {parity.detail}", report)
