"""The one engine behind the CLI, the Python API and the tf2onnx plugin: rewrite, confirm, report."""

from __future__ import annotations

from onnx import ModelProto

from maskfuse.errors import MaskfuseError, ParityError, contained
from maskfuse.graph.protos import count_nodes, opset_of
from maskfuse.graph.skeleton import attach, detach
from maskfuse.match.forms.cudnn import UNKNOWN_ORDER
from maskfuse.options import Options
from maskfuse.pipeline.adapted import Adapted
from maskfuse.pipeline.confirm import confirm
from maskfuse.pipeline.describe import layers_of
from maskfuse.pipeline.fixed_sizes import has_fixed_sizes, pinned, with_shapes_folded
from maskfuse.pipeline.prepare import best_rewrite
from maskfuse.pipeline.repairing import apply_repair
from maskfuse.pipeline.streaming import apply_stream
from maskfuse.pipeline.tune import tuned_rewrite
from maskfuse.report import Inspection, Parity, Report, Result

_UNTOUCHED = ("native", "unchanged")


def inspect_model(model: ModelProto, options: Options) -> Inspection:
    with contained():
        skeleton, large_weights = detach(model)
        skeleton = pinned(skeleton, large_weights, options.fix) if options.fix else skeleton
        rewrite, _ = best_rewrite(skeleton, large_weights, options)
        layers = layers_of(rewrite, rewrite.target, "fusable", {})
    return Inspection(options.target_name, tuple(layers), count_nodes(model), opset_of(model))


def fuse_model(model: ModelProto, options: Options) -> Result:
    with contained():
        source, large_weights = detach(model)
        changed = Adapted(source, options)
        if options.repair:
            apply_repair(changed, large_weights)
        if options.stream:
            apply_stream(changed, large_weights)
        skeleton, options = changed.model, changed.options
        skeleton = pinned(skeleton, large_weights, options.fix) if options.fix else skeleton
        rewrite, warnings, trials = tuned_rewrite(skeleton, large_weights, options)
        if any(kept.refusal is UNKNOWN_ORDER for kept in rewrite.kept):
            raise MaskfuseError(UNKNOWN_ORDER.reason)
        if rewrite.blocks and (options.fix or has_fixed_sizes(skeleton)):
            rewrite.model = with_shapes_folded(rewrite.model, large_weights)
        skipped = Parity("not_run", detail="nothing was rewritten" if options.check else "the check was turned off")
        checks, whole = dict.fromkeys(rewrite.blocks, skipped), skipped
        if options.check:
            comparisons, whole_model = confirm(skeleton, large_weights, rewrite, options)
            checks = {block: comparison.parity for block, comparison in comparisons.items()}
            whole = whole_model.parity if whole_model else skipped
            # Where the whole model ran, its warnings are the ones about tensors that the user knows.
            telling = [whole_model] if whole_model and whole_model.grid else comparisons.values()
            warnings += dict.fromkeys(warning for comparison in telling for warning in comparison.warnings)
        layers = layers_of(rewrite, rewrite.target, "fused", checks)
        warnings += [
            f"{layer.name}: {text}" for layer in layers if layer.status in _UNTOUCHED for text in layer.warnings
        ]
        report = Report(
            target=options.target_name,
            provider=options.provider,
            layers=tuple(layer for layer in layers if layer.status not in _UNTOUCHED),
            nodes_before=count_nodes(source),
            nodes_after=count_nodes(rewrite.model),
            opset_before=opset_of(source),
            opset_after=opset_of(rewrite.model),
            parity=whole,
            warnings=tuple(warnings),
            runtime=options.runtime,
            other_layers=tuple(layer for layer in layers if layer.status in _UNTOUCHED),
            assumed_binary=tuple(options.assume_binary),
            tuning=trials,
        )
        report = changed.told_in(report)
        by_layer = ((f"layer {layer.name!r}", layer.parity) for layer in report.layers)
        for name, parity in (*by_layer, ("the whole model", report.parity)):
            if parity and parity.status == "failed":
                raise ParityError(f"parity failed for {name}: {parity.detail}", report)
        return Result(attach(rewrite.model, large_weights), report)
