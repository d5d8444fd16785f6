"""Checks a rewrite: each block alone, and then the whole model."""

from __future__ import annotations

from onnx import ModelProto

from maskfuse.graph.analyse import analyse
from maskfuse.graph.protos import all_names
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.ir.block import Block
from maskfuse.options import Options
from maskfuse.parity.compare import compare, not_run
from maskfuse.parity.inputs import Generator, NoInputs
from maskfuse.parity.layer import LayerChecker
from maskfuse.parity.rounding import Subject
from maskfuse.parity.tolerance import Tolerance
from maskfuse.pipeline.rewrite import Rewrite
from maskfuse.report import Comparison
from maskfuse.runtime.session import Runtime


def confirm(
    skeleton: ModelProto, large_weights: LargeWeights, rewrite: Rewrite, options: Options
) -> tuple[dict[Block, Comparison], Comparison | None]:
    generator = Generator(rewrite.scope if rewrite.source is skeleton else analyse(skeleton, large_weights), options)
    if not rewrite.blocks and options.provider == "cpu":
        return {}, None
    with Runtime(options.provider) as runtime:
        if not rewrite.blocks:
            return {}, None
        checker = LayerChecker(runtime, large_weights, options, rewrite.scope.opset, all_names(rewrite.source.graph))
        stopped = not_run(options.provider, "an earlier check failed")
        comparisons = dict.fromkeys(rewrite.blocks, stopped)
        for number, block in enumerate(rewrite.blocks, 1):
            options.announce(f"checking rewrite {number} of {len(rewrite.blocks)}")
            comparisons[block] = checker.check(block)
            if comparisons[block].parity.status == "failed":
                return comparisons, stopped
        if not all(recurrence.source_runs for block in rewrite.blocks for recurrence in block.recurrences):
            return comparisons, not_run(
                options.provider, "the source model has cuDNN nodes, which ONNX Runtime cannot run"
            )
        try:
            cases = generator.cases()
        except NoInputs as error:
            return comparisons, not_run(options.provider, str(error))
        subjects = (
            Subject(skeleton, large_weights, "the source model"),
            Subject(rewrite.model, large_weights, "the fused model"),
        )
        tolerance = Tolerance.choose(options, skeleton)
        return comparisons, compare(
            runtime, *subjects, cases, tolerance, lambda text: options.announce(f"checking the whole model, {text}")
        )
