"""The preparations that concern a whole model: its functions, its layout and its opset."""

from __future__ import annotations

from dataclasses import replace

import onnx
from onnx import FunctionProto, ModelProto, NodeProto

from maskfuse._text import summary
from maskfuse.errors import MaskfuseError
from maskfuse.graph.analyse import MAX_NESTING
from maskfuse.graph.model import Model
from maskfuse.graph.native import INITIAL_CELL, INITIAL_HIDDEN, X, natives_in
from maskfuse.graph.operators import CUDNN_OPS, NATIVE_OPS, PRODUCTS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import all_graphs, subgraphs
from maskfuse.options import Options
from maskfuse.prepare.findings import Findings, Replaced
from maskfuse.prepare.loops import stands_for
from maskfuse.prepare.opset import raised

# Any of these in a local function may be all or part of a recurrent layer.
_RECURRENT_PARTS = {"Loop", "Scan", "Sigmoid", "Tanh", *PRODUCTS, *NATIVE_OPS, *CUDNN_OPS}


def with_native_ops_in_sight(findings: Findings, options: Options) -> Findings:
    """A native op in a local function is listed, warned of and repaired even where no rewrite would gain from it."""
    functions = findings.model.skeleton.functions
    if any(node.op_type in NATIVE_OPS for function in functions for node in _nodes_of(function)):
        return inline_functions(findings, options)
    return findings


def inline_functions(findings: Findings, options: Options) -> Findings:
    model = findings.model
    if not (functions := _recurrent_functions(model.skeleton)):
        return findings
    from onnx import inliner

    try:
        flat = inliner.inline_selected_functions(model.skeleton, functions)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        return findings.despite(f"local functions were not searched, since onnx cannot inline them: {summary(error)}")
    inlined = findings.of(replace(model, skeleton=flat), "local functions were inlined to reach the layers in them")
    return replace(inlined, before_inlining=model)


def _nodes_of(function: FunctionProto) -> list[NodeProto]:
    inner = (graph for node in function.node for top in subgraphs(node) for graph in all_graphs(top))
    return [*function.node, *(node for graph in inner for node in graph.node)]


def _recurrent_functions(model: ModelProto) -> list[tuple[str, str]]:
    calls = {}
    for function in model.functions:
        calls[function.domain, function.name] = {(node.domain, node.op_type) for node in _nodes_of(function)}
    chosen = {key for key, called in calls.items() if any(op in _RECURRENT_PARTS for _, op in called)}
    while callers := {key for key, called in calls.items() if called & chosen} - chosen:
        chosen |= callers
    # onnx's inliner would follow a cycle of calls until the process dies.
    waiting = calls if chosen else {}
    for _ in range(MAX_NESTING):
        waiting = {key: called for key, called in waiting.items() if not called.isdisjoint(waiting)}
    if waiting:
        raise MaskfuseError(f"the model's local functions call each other more than {MAX_NESTING} deep")
    return sorted(chosen)


def make_time_major(findings: Findings, options: Options) -> Findings:
    """ONNX Runtime cannot load a native op with `layout=1`."""
    root = Patch(findings.model.scope)
    replaced = []
    for scope in findings.model.scope.all_scopes():
        for node in (native.node for native in natives_in(scope) if native.is_batch_major):
            patch = root.inside(scope)
            builder = patch.builder
            proto = patch.edit(node)
            stands_for(proto, node)
            proto.name = proto.name or next(filter(None, node.proto.output))
            proto.attribute.remove(next(entry for entry in proto.attribute if entry.name == "layout"))
            for position in (X, INITIAL_HIDDEN, INITIAL_CELL):
                if tensor := node.optional(position):
                    proto.input[position] = builder.swap(tensor, 3)
            for position, tensor in enumerate(node.outputs):
                order = [1, 0, 2] if position else [2, 0, 1, 3]
                if tensor.name:
                    patch.define(tensor, builder.op("Transpose", patch.former(tensor), perm=order))
            replaced.append(Replaced(node, "a time-major op"))
    return findings.of(root.applied_to(findings.model), replaced=replaced)


def raise_opset(findings: Findings, options: Options) -> Findings:
    waiting = (kept.recurrence for kept in findings.kept if kept.refusal.code == "opset" and kept.recurrence)
    needed = max(map(findings.target.opset_for, waiting), default=0)
    if not needed or not options.may_raise_opset:
        return findings
    try:
        return findings.of(*with_opset(findings.model, needed))
    except MaskfuseError as error:
        return findings.despite(str(error))


def with_opset(model: Model, opset: int) -> tuple[Model, str]:
    """The model at a higher opset, and a note of that."""
    try:
        result = raised(model, opset)
    except Exception as error:  # the converter raises whatever its C++ adapters do
        raise MaskfuseError(
            f"onnx could not raise the opset to {opset}, so export at that: {summary(error)}"
        ) from error
    return result, f"the opset was raised from {model.opset} to {opset}, which the rewrite needs"
