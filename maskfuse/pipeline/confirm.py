"""Checks a rewrite: each block alone in ONNX Runtime, and then the whole model where the user will run it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from maskfuse import advice
from maskfuse.errors import UsageError
from maskfuse.graph.model import Model
from maskfuse.ir.block import Block
from maskfuse.options import Options
from maskfuse.parity.compare import failed, not_run, on_generated
from maskfuse.parity.elsewhere import compare_as_deployed, runtimes_for, with_advice
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.layer import LayerChecker
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.pipeline.lower import Rewrite
from maskfuse.prepare.findings import Findings
from maskfuse.report import NOTHING_REWRITTEN, Comparison, Parity
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime

NO_SOURCE = "the source model has cuDNN nodes, which ONNX Runtime cannot run"


@dataclass
class Checks:
    """The outcomes of checking one rewrite."""

    whole: Comparison
    blocks: dict[Block, Comparison] = field(default_factory=dict)
    # For a model with nothing to rewrite: whether ONNX Runtime loads and runs it.
    trial_run: Parity | None = None

    @staticmethod
    def skipped(rewrite: Rewrite, options: Options, reason: str) -> Checks:
        """Checks that all have the status `not_run`, for this reason."""
        nothing = not_run(options.provider, reason)
        return Checks(nothing, dict.fromkeys(rewrite.findings.blocks, nothing))

    @property
    def warnings(self) -> list[str]:
        """The whole model's warnings, which name tensors that the user knows. If it did not run, the blocks'."""
        comparisons = [self.whole] if self.whole.grid else self.blocks.values()
        return list(dict.fromkeys(warning for comparison in comparisons for warning in comparison.warnings))


def confirm(source: Model, rewrite: Rewrite, options: Options, unpinned: Model | None = None) -> Checks:
    """Checks each block and then the whole model, and stops at the first failure.

    If `unpinned` is given, it runs in place of `source`, at that model's sizes. It is the source before `--fix`.
    Pinning alone can change results, since ONNX Runtime folds a Shape to the inferred size even where it computes
    another. And a pinned model does not load if one of its branches cannot run at those sizes.
    """
    findings = rewrite.findings
    generator = Generator(source, options)
    with runtimes_for(options) as (reference_runtime, user_runtime):
        reference = Runner(reference_runtime, unpinned or source, "the source model")
        fused = Runner(user_runtime, rewrite.model, "the fused model")
        if findings.blocks or findings.replaced:
            checks = Checks.skipped(rewrite, options, "an earlier check failed")
        else:
            checks = Checks(Comparison(options.provider, NOTHING_REWRITTEN), trial_run=_trial_run(reference, generator))
            if rewrite.model is source and not options.fix and user_runtime is reference_runtime:
                return checks
        checker = LayerChecker(reference_runtime, findings.model, rewrite.with_plain_outputs, options)
        for number, block in enumerate(findings.blocks, 1):
            options.announce(f"checking rewrite {number} of {len(findings.blocks)}")
            checks.blocks[block] = checker.check(block, findings.target.lengths_are_hints(block))
            if checks.blocks[block].parity.status == "failed":
                return checks
        whole = _check_whole(reference, fused, generator, options, findings)
    return replace(checks, whole=with_advice(whole, rewrite.model, options, source))


def _check_whole(
    source: Runner, fused: Runner, generator: Generator, options: Options, findings: Findings
) -> Comparison:
    """Compares the fused model with the source.

    If the source cannot run, nothing can be confirmed. Another runtime can still be caught out: it must load the fused
    model, and agree with what ONNX Runtime computes for that same model.
    """
    may_lose_nans = any(block.may_forget_nans for block in findings.blocks)
    tolerance = replace(Tolerance.choose(options, source.model), may_lose_nans=may_lose_nans)

    def announce(text: str) -> None:
        options.announce(f"checking the whole model, {text}")

    def compare_with(reference: Runner) -> Comparison:
        return on_generated(generator, lambda cases: compare_as_deployed(reference, fused, cases, tolerance, announce))

    source_runs = all(layer.source_runs for layer in findings.fused)
    result = compare_with(source) if source_runs else not_run(options.provider, NO_SOURCE)
    if fused.runtime is source.runtime or result.parity.status != "not_run":
        return result
    try:
        with fused.started():
            pass
    except (Rejected, Crashed) as error:
        return failed(options.provider, f"cannot load {fused.label}: {error}")
    between_runtimes = compare_with(replace(fused, runtime=source.runtime))
    if between_runtimes.parity.status == "failed":
        return between_runtimes
    return result


def require_sizes_taken(unpinned: Model, pinned: Model, options: Options) -> None:
    """Raises if a model runs until the sizes of `--fix` are pinned, and says whether the sizes or the pinning fail."""
    with Runtime(options.provider) as runtime:
        pinned_run = _trial_run(Runner(runtime, pinned, ""), Generator(pinned, options), with_hint=False)
        if pinned_run.status == "passed" or not runtime.is_running:
            return
        cause = pinned_run.detail
        runner = Runner(runtime, unpinned, "")
        with_those_sizes = _trial_run(runner, Generator(pinned, options))
        if with_those_sizes.status == "passed":
            raise UsageError(f"the model takes the sizes given to --fix, but once they are pinned, {cause}")
        with_other_sizes = _trial_run(runner, Generator(unpinned, Options()))
        if with_other_sizes.status == "passed":
            raise UsageError(f"the sizes given to --fix contradict each other or the model: with them, {cause}")


def _trial_run(model: Runner, generator: Generator, with_hint: bool = True) -> Parity:
    """Whether ONNX Runtime loads the model, and takes any input at all.

    With `with_hint`, a failure on generated inputs also tells the user how to supply other inputs.
    """
    provider = model.runtime.provider
    rejections: list[Rejected] = []

    def run_until_one_is_taken(cases: list[Case]) -> Comparison:
        """Passes as soon as the model runs one case.

        Each rejection is kept, and if all are rejected it is "not run".
        """
        for case in cases:
            try:
                run(case, ())
                return Comparison(provider, Parity("passed"))
            except Rejected as error:
                rejections.append(error)
        return not_run(provider, "")

    try:
        with model.started() as run:
            parity = on_generated(generator, run_until_one_is_taken).parity
    except (Rejected, Crashed) as error:
        verb = "run" if isinstance(error, Crashed) else "load"
        return Parity("failed", detail=f"ONNX Runtime cannot {verb} the model: {error}")
    if parity.status == "passed" or not rejections:
        return parity
    detail = f"ONNX Runtime cannot run the model: {rejections[0]}"
    if with_hint and not generator.given:
        detail += f"; if no generated input suits it, {advice.other_inputs()}"
    return Parity("failed", detail=detail)
