"""The preparations that concern a whole model: its functions, its layout and its opset."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import onnx
from onnx import FunctionProto, ModelProto, NodeProto

from maskfuse._text import summary
from maskfuse.errors import MaskfuseError
from maskfuse.graph.analyse import MAX_NESTING
from maskfuse.graph.model import Model
from maskfuse.graph.native import INITIAL_CELL, INITIAL_HIDDEN, X, natives_in
from maskfuse.graph.operators import NATIVE_OPS, RECURRENT_PARTS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import all_nodes, subgraphs
from maskfuse.graph.view import Node
from maskfuse.options import Options
from maskfuse.prepare.findings import Findings, Replaced
from maskfuse.prepare.loops import stands_for
from maskfuse.prepare.opset import raised

# The domain and the name of an operator or of a local function.
_Callee = tuple[str, str]


def with_native_ops_in_sight(findings: Findings, options: Options) -> Findings:
    """Inlines the local functions if one of them holds a native op, even if no rewrite would gain from that.

    Such an op must be in sight to be listed in the report, to be warned of, and to be repaired.
    """
    for function in findings.model.skeleton.functions:
        if any(node.op_type in NATIVE_OPS for node in _nodes_of(function)):
            return inline_functions(findings, options)
    return findings


def inline_functions(findings: Findings, options: Options) -> Findings:
    """Replaces each call of a local function that may hold part of a recurrent layer by the function's nodes."""
    model = findings.model
    functions = _recurrent_functions(model.skeleton)
    if not functions:
        return findings
    from onnx import inliner

    try:
        flat = inliner.inline_selected_functions(model.skeleton, functions)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        return findings.despite(f"local functions were not searched, since onnx cannot inline them: {summary(error)}")
    inlined = findings.of(replace(model, skeleton=flat), "local functions were inlined to reach the layers in them")
    return replace(inlined, before_inlining=model)


def with_functions_inlined(model: Model, ops: Collection[str]) -> Model:
    """Inlines all local functions, if the graph or a function has one of the operators. A call hides every shape.

    Functions that onnx cannot inline stay.
    """
    functions = model.skeleton.functions
    if not functions:
        return model
    nodes = [*all_nodes(model.graph), *(node for function in functions for node in _nodes_of(function))]
    if not any(node.op_type in ops for node in nodes):
        return model
    _require_shallow_calls(_calls_in(model.skeleton))
    from onnx import inliner

    try:
        return replace(model, skeleton=inliner.inline_local_functions(model.skeleton))
    except (RuntimeError, ValueError, onnx.checker.ValidationError):
        return model


def _calls_in(model: ModelProto) -> dict[_Callee, set[_Callee]]:
    """For each local function, the operators and the functions that it calls."""
    calls = {}
    for function in model.functions:
        calls[function.domain, function.name] = {(node.domain, node.op_type) for node in _nodes_of(function)}
    return calls


def _nodes_of(function: FunctionProto) -> list[NodeProto]:
    """The nodes of a function, and those of its subgraphs at any depth."""
    nodes = list(function.node)
    for node in function.node:
        for graph in subgraphs(node):
            nodes += all_nodes(graph)
    return nodes


def _recurrent_functions(model: ModelProto) -> list[_Callee]:
    """The local functions that may hold part of a recurrent layer, themselves or in the functions that they call."""
    calls = _calls_in(model)
    chosen = {function for function, called in calls.items() if any(op in RECURRENT_PARTS for _, op in called)}
    if not chosen:
        return []
    while True:
        callers = {function for function, called in calls.items() if called & chosen}
        if callers <= chosen:
            break
        chosen |= callers
    _require_shallow_calls(calls)
    return sorted(chosen)


def _require_shallow_calls(calls: dict[_Callee, set[_Callee]]) -> None:
    """Raises if functions call each other too deeply. onnx's inliner would follow a cycle until the process dies."""
    # Each round drops the functions that call none of the others that are left.
    remaining = calls
    for _ in range(MAX_NESTING):
        remaining = {function: called for function, called in remaining.items() if not called.isdisjoint(remaining)}
    if remaining:
        raise MaskfuseError(f"the model's local functions call each other more than {MAX_NESTING} deep")


def make_time_major(findings: Findings, options: Options) -> Findings:
    """Rewrites each native op with `layout=1`, which ONNX Runtime cannot load, as a time-major op and Transposes."""
    root = Patch(findings.model.scope)
    replaced = []
    for scope in findings.model.scope.all_scopes():
        for native in natives_in(scope):
            if native.is_batch_major:
                _make_op_time_major(root.inside(scope), native.node)
                replaced.append(Replaced(native.node, "a time-major op"))
    return findings.of(root.applied_to(findings.model), replaced=replaced)


def _make_op_time_major(patch: Patch, node: Node) -> None:
    """Drops a native op's `layout` attribute, and transposes the op's inputs and outputs to make up for that."""
    builder = patch.builder
    proto = patch.edit(node)
    stands_for(proto, node)
    if not proto.name:
        # The report calls a nameless node by its first output, and the outputs are about to be renamed.
        proto.name = next(name for name in node.proto.output if name)
    layout = next(attribute for attribute in proto.attribute if attribute.name == "layout")
    proto.attribute.remove(layout)
    for position in (X, INITIAL_HIDDEN, INITIAL_CELL):
        if tensor := node.optional(position):
            proto.input[position] = builder.swap(tensor, 3)
    for position, output in enumerate(node.outputs):
        # The first output is [steps, directions, batch, hidden], and the others are [directions, batch, hidden].
        batch_first = [2, 0, 1, 3] if position == 0 else [1, 0, 2]
        if output.name:
            patch.define(output, builder.op("Transpose", patch.former(output), perm=batch_first))


def raise_opset(findings: Findings, options: Options) -> Findings:
    """Raises the model's opset as far as is needed by the layers that stay only because the opset is too low."""
    waiting = [kept.recurrence for kept in findings.kept if kept.refusal.code == "opset" and kept.recurrence]
    needed = max(map(findings.target.opset_for, waiting), default=0)
    if not needed or not options.may_raise_opset:
        return findings
    try:
        model, note = with_opset(findings.model, needed)
        return findings.of(model, note)
    except MaskfuseError as error:
        return findings.despite(str(error))


def with_opset(model: Model, opset: int) -> tuple[Model, str]:
    """The model at a higher opset, and a note for the report that says so."""
    try:
        result = raised(model, opset)
    except Exception as error:  # the converter raises whatever its C++ adapters do
        raise MaskfuseError(
            f"onnx could not raise the opset to {opset}, so export at that: {summary(error)}"
        ) from error
    return result, f"the opset was raised from {model.opset} to {opset}, which the rewrite needs"
