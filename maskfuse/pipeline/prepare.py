"""Changes to a whole model that some rewrites need first. Each is kept only if it lets more layers fuse."""

from __future__ import annotations

import onnx
from onnx import ModelProto

from maskfuse._text import summary
from maskfuse.errors import MaskfuseError
from maskfuse.graph.analyse import MAX_NESTING
from maskfuse.graph.protos import CUDNN_OPS, all_graphs, all_nodes, copy_without, set_opset, subgraphs
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.options import Options
from maskfuse.pipeline.rewrite import Rewrite, rewrite
from maskfuse.targets import target_named

# Any of these in a local function may be all or part of a recurrent layer.
_RECURRENT_PARTS = {"Loop", "Scan", "MatMul", "Gemm", "Sigmoid", "Tanh", *CUDNN_OPS}


def best_rewrite(skeleton: ModelProto, large_weights: LargeWeights, options: Options) -> tuple[Rewrite, list[str]]:
    """The rewrite, and warnings about what was done, or could not be done, to get it."""
    target = target_named(options.target_name)
    best, warnings = rewrite(skeleton, large_weights, target), []

    if functions := _recurrent_functions(skeleton):
        try:
            flat = _inline(skeleton, functions)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            warnings.append(f"local functions were not searched, since onnx cannot inline them: {summary(error)}")
        else:
            inlined = rewrite(flat, large_weights, target)
            if _fused(inlined) > _fused(best):
                warnings.append("local functions were inlined to reach the layers in them")
                best = inlined
            elif len(inlined.kept) > len(best.kept) and not best.blocks:
                best.kept = inlined.kept

    needs = [
        target.opset_for(kept.recurrence) for kept in best.kept if kept.refusal.code == "opset" and kept.recurrence
    ]
    if needs and options.may_raise_opset:
        try:
            converted = _with_opset(best.source, max(needs))
        except Exception as error:  # onnx's converter raises whatever its C++ adapters do
            warnings.append(f"onnx could not raise the opset to {max(needs)}, so export at that: {summary(error)}")
        else:
            raised = rewrite(converted, large_weights, target)
            if _fused(raised) > _fused(best):
                warnings.append(
                    f"the opset was raised from {best.scope.opset} to {max(needs)}, which the rewrite needs"
                )
                best = raised
    return best, warnings


def _fused(result: Rewrite) -> int:
    return sum(len(block.recurrences) for block in result.blocks)


def _recurrent_functions(model: ModelProto) -> list[tuple[str, str]]:
    calls = {}
    for function in model.functions:
        inner = (graph for node in function.node for top in subgraphs(node) for graph in all_graphs(top))
        nodes = [*function.node, *(node for graph in inner for node in graph.node)]
        calls[function.domain, function.name] = {(node.domain, node.op_type) for node in nodes}
    chosen = {key for key, called in calls.items() if any(op in _RECURRENT_PARTS for _, op in called)}
    while callers := {key for key, called in calls.items() if called & chosen} - chosen:
        chosen |= callers
    if chosen:
        _require_no_recursion(calls)
    return sorted(chosen)


def _require_no_recursion(calls: dict[tuple[str, str], set[tuple[str, str]]]) -> None:
    """onnx's inliner would follow a cycle of calls until the process dies."""
    waiting = dict(calls)
    for _ in range(MAX_NESTING):
        waiting = {key: called for key, called in waiting.items() if not called.isdisjoint(waiting)}
    if waiting:
        raise MaskfuseError(f"the model's local functions call each other more than {MAX_NESTING} deep")


def _inline(model: ModelProto, functions: list[tuple[str, str]]) -> ModelProto:
    from onnx import inliner

    return inliner.inline_selected_functions(model, functions)


def _with_opset(model: ModelProto, opset: int) -> ModelProto:
    """Only the nodes are taken from the converter, which would also rewrite declared shapes and drop metadata."""
    if any(node.op_type in ("Resize", "Upsample") for node in all_nodes(model.graph)):
        raise ValueError("its converter changes what Resize and Upsample compute")
    converted = onnx.version_converter.convert_version(model, opset).graph
    result = copy_without(model)
    set_opset(result, opset)
    known = {tensor.name for tensor in model.graph.initializer}
    del result.graph.node[:]
    result.graph.node.extend(converted.node)
    result.graph.initializer.extend(tensor for tensor in converted.initializer if tensor.name not in known)
    return result
