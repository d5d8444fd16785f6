"""Changes to a whole model that some rewrites need first. Each is kept only if it lets more layers fuse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx
from onnx import ModelProto, TensorProto

from maskfuse._text import summary
from maskfuse.errors import MaskfuseError
from maskfuse.graph.analyse import MAX_NESTING
from maskfuse.graph.protos import CUDNN_OPS, all_graphs, all_nodes, copy_without, required_inputs, set_opset, subgraphs
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.ir.refusal import Refusal
from maskfuse.normalise import listed_weights
from maskfuse.normalise.binary import possible_masks
from maskfuse.options import Options
from maskfuse.pipeline.attempts import Attempts, fused, with_reasons_of
from maskfuse.pipeline.rewrite import Rewrite
from maskfuse.targets import target_named
from maskfuse.targets.base import Target

# Any of these in a local function may be all or part of a recurrent layer.
_RECURRENT_PARTS = {"Loop", "Scan", "MatMul", "Gemm", "Sigmoid", "Tanh", *CUDNN_OPS}


def best_rewrite(
    skeleton: ModelProto, large_weights: LargeWeights, options: Options, target: Target | None = None
) -> tuple[Rewrite, list[str]]:
    """The rewrite, and warnings about what was done, or could not be done, to get it."""
    _require_inputs(skeleton, options.assume_binary)
    attempts = Attempts(large_weights, target or target_named(options.target_name), options.traced_on)
    best, warnings = attempts.plain(skeleton), []

    if functions := _recurrent_functions(skeleton):
        try:
            flat = _inline(skeleton, functions)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            warnings.append(f"local functions were not searched, since onnx cannot inline them: {summary(error)}")
        else:
            inlined, notes = _improved(attempts.plain(flat), attempts, options)
            if fused(inlined) > fused(best):
                return inlined, ["local functions were inlined to reach the layers in them", *notes]
            if len(inlined.kept) > len(best.kept) and not best.blocks:
                best.kept = inlined.kept
                return best, notes

    best, notes = _improved(best, attempts, options)
    return best, [*warnings, *notes]


def _require_inputs(model: ModelProto, names: Sequence[str]) -> None:
    inputs = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    for name in names:
        if name not in inputs:
            known = ", ".join(repr(value.name) for value in required_inputs(model.graph))
            raise MaskfuseError(f"cannot assume that {name!r} is binary: the model's inputs are {known}")
        if inputs[name] in (TensorProto.UNDEFINED, TensorProto.STRING):
            raise MaskfuseError(f"cannot assume that {name!r} is binary: it is not a tensor of numbers")


def _improved(plain: Rewrite, attempts: Attempts, options: Options) -> tuple[Rewrite, list[str]]:
    best, warnings = _second_attempt(plain, attempts, options, options.assume_binary)
    suspects = [name for name in possible_masks(plain.scope) if name not in options.assume_binary] if best.kept else []
    if suspects:
        trusting, _ = _second_attempt(plain, attempts, options, [*options.assume_binary, *suspects])
        if fused(trusting) > fused(best):
            left = {(node.op_type, *node.output) for node in all_nodes(trusting.model.graph)}
            best.kept = [
                kept if (kept.node.op, *kept.node.proto.output) in left else replace(kept, refusal=_unproved(suspects))
                for kept in best.kept
            ]
    return best, warnings


def _unproved(masks: list[str]) -> Refusal:
    flags = " ".join(f"--assume-binary {name}" for name in masks)
    return Refusal(
        "masking",
        f"the mask comes from the input {' and '.join(map(repr, masks))}, which is not boolean; "
        f"if it holds only 0 and 1, say so with {flags} (assume_binary={masks})",
    )


def _second_attempt(
    plain: Rewrite, attempts: Attempts, options: Options, binary: Sequence[str]
) -> tuple[Rewrite, list[str]]:
    """With the kept layers in normal form, and at the opset that they need."""
    if not plain.kept:
        return plain, []
    frozen = listed_weights.unlisted(plain.source)
    best, warnings = attempts.normalised(attempts.plain(frozen) if frozen else plain, binary), []

    needs = [attempts.target.opset_for(k.recurrence) for k in best.kept if k.refusal.code == "opset" and k.recurrence]
    if needs and options.may_raise_opset:
        try:
            converted = with_opset(best.source, max(needs))
        except Exception as error:  # onnx's converter raises whatever its C++ adapters do
            warnings.append(f"onnx could not raise the opset to {max(needs)}, so export at that: {summary(error)}")
        else:
            raised = attempts.plain(converted)
            if fused(raised) > fused(best):
                warnings.append(
                    f"the opset was raised from {best.scope.opset} to {max(needs)}, which the rewrite needs"
                )
                best = raised

    if fused(best) <= fused(plain):
        return with_reasons_of(best, plain), warnings
    if frozen:
        listed_weights.relist(best.model, plain.source)
        warnings.append("the model lists its weights as inputs; the fused layers have them built in, and ignore those")
    return best, warnings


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


def with_opset(model: ModelProto, opset: int) -> ModelProto:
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
