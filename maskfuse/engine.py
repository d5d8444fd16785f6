"""The one engine behind the CLI, the Python API and the tf2onnx plugin: rewrite, confirm, report."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from onnx import ModelProto

from maskfuse.describe import layers_of
from maskfuse.errors import MaskfuseError, ParityError
from maskfuse.graph.analyse import analyse
from maskfuse.graph.bulk import Bulk, attach, detach
from maskfuse.graph.protos import all_names, count_nodes, opset_of
from maskfuse.lower.blocks import Block
from maskfuse.options import Options
from maskfuse.parity.alone import AloneChecker
from maskfuse.parity.compare import compare, not_run
from maskfuse.parity.gaps import Tolerance
from maskfuse.parity.inputs import Generator, NoInputs
from maskfuse.parity.rounding import Subject
from maskfuse.parity.runtime import Runtime
from maskfuse.prepare import best_rewrite
from maskfuse.report import Comparison, Inspection, Parity, Report, Result
from maskfuse.rewrite import Rewrite
from maskfuse.text import summary


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """A damaged model can break assumptions anywhere, and the caller is still owed one clear error."""
    try:
        yield
    except MaskfuseError:
        raise
    except MemoryError as error:
        raise MaskfuseError("there is not enough memory for this model") from error
    except Exception as error:
        raise MaskfuseError(f"the model may be malformed: {type(error).__name__}: {summary(error)}") from error


def inspect_model(model: ModelProto, options: Options) -> Inspection:
    with contained():
        rewrite, _ = best_rewrite(*detach(model), options)
        layers = layers_of(rewrite, options.target, "fusable", {})
    return Inspection(options.target, tuple(layers), count_nodes(model), opset_of(model))


def fuse_model(model: ModelProto, options: Options) -> Result:
    with contained():
        skeleton, bulk = detach(model)
        rewrite, warnings = best_rewrite(skeleton, bulk, options)
        skipped = Parity("not_run", detail="nothing was rewritten" if options.check else "the check was turned off")
        checks, whole = dict.fromkeys(rewrite.blocks, skipped), skipped
        if options.check:
            comparisons, whole_model = _confirm(skeleton, bulk, rewrite, options)
            checks = {block: comparison.parity for block, comparison in comparisons.items()}
            whole = whole_model.parity if whole_model else skipped
            # Where the whole model ran, its warnings are the ones about tensors that the user knows.
            telling = [whole_model] if whole_model and whole_model.grid else comparisons.values()
            warnings += dict.fromkeys(warning for comparison in telling for warning in comparison.warnings)
        layers = layers_of(rewrite, options.target, "fused", checks)
        warnings += [f"{layer.name}: {text}" for layer in layers if layer.status == "native" for text in layer.warnings]
        report = Report(
            target=options.target,
            provider=options.provider,
            layers=tuple(layer for layer in layers if layer.status != "native"),
            nodes_before=count_nodes(skeleton),
            nodes_after=count_nodes(rewrite.model),
            opset_before=opset_of(skeleton),
            opset_after=opset_of(rewrite.model),
            parity=whole,
            warnings=tuple(warnings),
        )
        for name, parity in (*((f"layer {x.name!r}", x.parity) for x in report.layers), ("the whole model", whole)):
            if parity and parity.status == "failed":
                raise ParityError(f"parity failed for {name}: {parity.detail}", report)
        return Result(attach(rewrite.model, bulk), report)


def _confirm(
    skeleton: ModelProto, bulk: Bulk, rewrite: Rewrite, options: Options
) -> tuple[dict[Block, Comparison], Comparison | None]:
    generator = Generator(rewrite.scope if rewrite.source is skeleton else analyse(skeleton, bulk), options)
    if not rewrite.blocks and options.provider == "cpu":
        return {}, None
    with Runtime(options.provider) as runtime:
        if not rewrite.blocks:
            return {}, None
        checker = AloneChecker(runtime, bulk, options, rewrite.scope.opset, all_names(rewrite.source.graph))
        stopped = not_run(options.provider, "an earlier check failed")
        comparisons = dict.fromkeys(rewrite.blocks, stopped)
        for number, block in enumerate(rewrite.blocks, 1):
            options.announce(f"checking rewrite {number} of {len(rewrite.blocks)}")
            comparisons[block] = checker.check(block)
            if comparisons[block].parity.status == "failed":
                return comparisons, stopped
        if any(recurrence.form == "cudnn" for block in rewrite.blocks for recurrence in block.recurrences):
            return comparisons, not_run(
                options.provider, "the source model has cuDNN nodes, which ONNX Runtime cannot run"
            )
        try:
            cases = generator.cases()
        except NoInputs as error:
            return comparisons, not_run(options.provider, str(error))
        subjects = Subject(skeleton, bulk, "the source model"), Subject(rewrite.model, bulk, "the fused model")
        tolerance = Tolerance.choose(options, skeleton)
        return comparisons, compare(
            runtime, *subjects, cases, tolerance, lambda text: options.announce(f"checking the whole model, {text}")
        )
