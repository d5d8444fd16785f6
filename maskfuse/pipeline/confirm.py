"""Checks a rewrite: each block alone in ONNX Runtime, and then the whole model where the user will run it."""

from __future__ import annotations

from onnx import ModelProto

from maskfuse.graph.analyse import analyse
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.ir.block import Block
from maskfuse.options import Options
from maskfuse.parity.compare import compare, failed, not_run
from maskfuse.parity.elsewhere import runtimes_for, with_advice
from maskfuse.parity.inputs import Case, Generator, NoInputs
from maskfuse.parity.layer import LayerChecker
from maskfuse.parity.subject import Subject
from maskfuse.parity.tolerance import Tolerance
from maskfuse.pipeline.rewrite import Rewrite
from maskfuse.report import Comparison
from maskfuse.runtime import REFERENCE
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime


def confirm(
    skeleton: ModelProto, large_weights: LargeWeights, rewrite: Rewrite, options: Options
) -> tuple[dict[Block, Comparison], Comparison | None]:
    generator = Generator(rewrite.scope if rewrite.source is skeleton else analyse(skeleton, large_weights), options)
    generator.narrow_to(rewrite.model)
    has_work = bool(rewrite.blocks) or options.runtime != REFERENCE
    if not has_work and options.provider == "cpu":
        return {}, None
    with runtimes_for(options) as (home, away):
        if not has_work:
            return {}, None
        checker = LayerChecker(home, rewrite.source, rewrite.model, large_weights, options)
        stopped = not_run(options.provider, "an earlier check failed")
        comparisons = dict.fromkeys(rewrite.blocks, stopped)
        for number, block in enumerate(rewrite.blocks, 1):
            options.announce(f"checking rewrite {number} of {len(rewrite.blocks)}")
            comparisons[block] = checker.check(block, rewrite.target.lengths_are_hints(block))
            if comparisons[block].parity.status == "failed":
                return comparisons, stopped
        source = Subject(skeleton, large_weights, "the source model")
        whole = _check_whole(home, away, source, rewrite, generator, options)
    return comparisons, with_advice(whole, rewrite.model, options)


def _check_whole(
    home: Runtime, away: Runtime, source: Subject, rewrite: Rewrite, generator: Generator, options: Options
) -> Comparison:
    fused = Subject(rewrite.model, source.large_weights, "the fused model")
    tolerance, cases, obstacle = Tolerance.choose(options, source.model), list[Case](), None

    def announce(text: str) -> None:
        options.announce(f"checking the whole model, {text}")

    try:
        cases = generator.cases()
    except NoInputs as error:
        obstacle = str(error)
    if not all(recurrence.source_runs for block in rewrite.blocks for recurrence in block.recurrences):
        obstacle = "the source model has cuDNN nodes, which ONNX Runtime cannot run"
    if obstacle:
        result = not_run(options.provider, obstacle)
    else:
        result = compare(home, source, fused, cases, tolerance, announce, away)
    if away is home or result.parity.status != "not_run":
        return result

    # With no source to go by nothing can be confirmed, but the user's runtime can still refuse or misread the result.
    try:
        with away.load(fused.model, fused.large_weights):
            pass
    except (Rejected, Crashed) as error:
        return failed(options.provider, f"cannot load {fused.label}: {error}")
    itself = compare(home, fused, fused, cases, tolerance, announce, away)
    return itself if itself.parity.status == "failed" else result
