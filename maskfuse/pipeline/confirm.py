"""Checks a rewrite: each block alone in ONNX Runtime, and then the whole model where the user will run it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from maskfuse.errors import MaskfuseError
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
    whole: Comparison
    blocks: dict[Block, Comparison] = field(default_factory=dict)
    trial_run: Parity | None = None

    @staticmethod
    def skipped(rewrite: Rewrite, options: Options, reason: str) -> Checks:
        nothing = not_run(options.provider, reason)
        return Checks(nothing, dict.fromkeys(rewrite.findings.blocks, nothing))

    @property
    def warnings(self) -> list[str]:
        """Where the whole model ran, its warnings are the ones about tensors that the user knows."""
        telling = [self.whole] if self.whole.grid else self.blocks.values()
        return list(dict.fromkeys(warning for comparison in telling for warning in comparison.warnings))


def confirm(source: Model, rewrite: Rewrite, options: Options) -> Checks:
    findings, generator = rewrite.findings, Generator(source, options)
    with runtimes_for(options) as (reference_runtime, user_runtime):
        reference = Runner(reference_runtime, source, "the source model")
        fused = Runner(user_runtime, rewrite.model, "the fused model")
        checks = Checks.skipped(rewrite, options, "an earlier check failed")
        if not findings.blocks and not findings.replaced:
            checks = Checks(Comparison(options.provider, NOTHING_REWRITTEN), {}, _trial_run(reference, generator))
            if rewrite.model is source and user_runtime is reference_runtime:
                return checks
        checker = LayerChecker(reference_runtime, findings.model, rewrite.with_plain_outputs, options)
        for number, block in enumerate(findings.blocks, 1):
            options.announce(f"checking rewrite {number} of {len(findings.blocks)}")
            checks.blocks[block] = checker.check(block, findings.target.lengths_are_hints(block))
            if checks.blocks[block].parity.status == "failed":
                return checks
        whole = _check_whole(reference, fused, generator, options, findings)
    return replace(checks, whole=with_advice(whole, rewrite.model, options, source))


def _check_whole(source: Runner, fused: Runner, generator: Generator, options: Options, found: Findings) -> Comparison:
    runs, forgets = all(layer.source_runs for layer in found.fused), any(b.may_forget_nans for b in found.blocks)
    tolerance = replace(Tolerance.choose(options, source.model), may_lose_nans=forgets)

    def announce(text: str) -> None:
        options.announce(f"checking the whole model, {text}")

    def against(reference: Runner) -> Comparison:
        return on_generated(generator, lambda cases: compare_as_deployed(reference, fused, cases, tolerance, announce))

    result = against(source) if runs else not_run(options.provider, NO_SOURCE)
    if fused.runtime is source.runtime or result.parity.status != "not_run":
        return result
    # With no source to go by nothing can be confirmed, but the user's runtime can still refuse or misread the result.
    try:
        with fused.started():
            pass
    except (Rejected, Crashed) as error:
        return failed(options.provider, f"cannot load {fused.label}: {error}")
    itself = against(replace(fused, runtime=source.runtime))
    return itself if itself.parity.status == "failed" else result


def require_sizes_taken(free: Model, pinned: Model, options: Options) -> None:
    """If a model runs until its sizes are pinned, those are at fault."""
    with Runtime(options.provider) as runtime:
        after = _trial_run(Runner(runtime, pinned, ""), Generator(pinned, options), with_hint=False)
        if after.status == "passed" or not runtime.is_running:
            return
        runner = Runner(runtime, free, "")
        cause = after.detail
        if _trial_run(runner, Generator(pinned, options)).status == "passed":
            raise MaskfuseError(f"the model takes the sizes given to --fix, but once they are pinned, {cause}")
        if _trial_run(runner, Generator(free, Options())).status == "passed":
            raise MaskfuseError(f"the sizes given to --fix contradict each other or the model: with them, {cause}")


def _trial_run(model: Runner, generator: Generator, with_hint: bool = True) -> Parity:
    """Whether ONNX Runtime loads the model, and takes any input at all.

    With `with_hint`, a failure on generated inputs also tells the user how to supply other inputs.
    """
    provider, errors = model.runtime.provider, list[Rejected]()

    def attempt(cases: list[Case]) -> Comparison:
        for case in cases:
            try:
                run(case, ())
                return Comparison(provider, Parity("passed"))
            except Rejected as error:
                errors.append(error)
        return not_run(provider, "")

    try:
        with model.started() as run:
            parity = on_generated(generator, attempt).parity
    except (Rejected, Crashed) as error:
        verb = "run" if isinstance(error, Crashed) else "load"
        return Parity("failed", detail=f"ONNX Runtime cannot {verb} the model: {error}")
    if parity.status == "passed" or not errors:
        return parity
    detail = f"ONNX Runtime cannot run the model: {errors[0]}"
    if with_hint and not generator.given:
        detail += "; if no generated input suits it, pass --inputs or --shape"
    return Parity("failed", detail=detail)
