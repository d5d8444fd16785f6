"""Removes the branch of an If that cannot run at the model's sizes, since it stops runtimes from loading the model.

    If(rate == 8000, for_short_frames(x), for_long_frames(x))        with x fixed to a long frame becomes

    for_long_frames(x) --> Unsqueeze --> Gather(rate == 8000) --> Where(rate == 8000, NaN, ...)

An input that chooses the removed branch made the source raise an error. It still does, because the Gather's index is
then out of range. A runtime that does not test indices gives NaN.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.defects import axis_defect
from maskfuse.graph.model import Model
from maskfuse.graph.operators import NEED_FITTING_SHAPES
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.shapes import InferenceFailed, ask_onnx
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.prepare.decided_branches import BranchInliner, can_inline
from maskfuse.prepare.known_shapes import with_doubtful_shapes
from maskfuse.targets.base import UNMASKED_OPSET

_TYPES_WITH_NAN = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


class Pruned(NamedTuple):
    """A model without dead branches, and a sentence for the report on each branch that was removed."""

    model: Model
    notes: tuple[str, ...]


class _HalfDeadIf(NamedTuple):
    node: Node
    live_branch: Scope
    # The node of the other branch that does not take the shapes of its inputs.
    misfit: Node


def without_dead_branches(model: Model) -> Pruned:
    """Replaces each outermost If of which only one branch can run by that branch."""
    inliner = BranchInliner(model)
    notes = []
    for node, branch, misfit in _half_dead_ifs(model.scope):
        builder = inliner.root.inside(node.scope).builder
        is_refused = builder.op("Reshape", node.input(0), [])
        if branch is node.bodies["then_branch"]:
            is_refused = builder.op("Not", is_refused)
        results = zip(inliner.write(node, branch), branch.outputs, strict=True)
        inliner.replace(node, [_unless(builder, is_refused, name, tensor.dtype) for name, tensor in results])
        notes.append(
            f"one branch of {node.mention} was removed, since {misfit.mention} cannot run at these sizes; "
            "inputs that choose that branch still fail"
        )
    return Pruned(inliner.root.applied_to(model), tuple(notes))


def _unless(builder: Builder, is_refused: str, data: str, dtype: int) -> str:
    """The data as it is, or an error at run time if the scalar `is_refused` is true."""
    index = builder.cast(is_refused, TensorProto.INT64)
    stacked = builder.unsqueeze(data, 0)
    (checked,) = builder.node("Gather", [stacked, index], 1, layer="the chosen branch cannot run at the fixed sizes")
    if dtype not in _TYPES_WITH_NAN or builder.opset < UNMASKED_OPSET:
        return checked
    return builder.op("Where", is_refused, np.array(np.nan, numpy_type(dtype)), checked)


def _half_dead_ifs(main: Scope) -> Iterator[_HalfDeadIf]:
    """Yields each If that has one branch which cannot run. Subgraphs are searched too, except those of such an If."""
    doubtful = with_doubtful_shapes(main)
    pending = [main]
    while pending:
        for node in pending.pop().live_nodes():
            found = _as_half_dead(node, doubtful)
            if found:
                yield found
            else:
                pending += node.bodies.values()


def _as_half_dead(node: Node, doubtful: set[Tensor]) -> _HalfDeadIf | None:
    """Recognises an If that gives only tensors, and has one branch that can run and one that cannot."""
    if node.op != "If":
        return None
    misfits = {branch: _misfit_in(branch, doubtful) for branch in node.bodies.values()}
    live = [branch for branch, misfit in misfits.items() if misfit is None]
    found = [misfit for misfit in misfits.values() if misfit]
    if len(live) != 1 or len(found) != 1 or not can_inline(node, live[0]):
        return None
    if not all(tensor.dtype for tensor in live[0].outputs):
        return None  # a list has no type in the view
    return _HalfDeadIf(node, live[0], found[0])


def _misfit_in(branch: Scope, doubtful: set[Tensor]) -> Node | None:
    """The first node that makes every run of the branch fail, if there is one."""
    for node in branch.live_nodes():
        if node.op == "If" and node.bodies:
            misfits = [_misfit_in(inner, doubtful) for inner in node.bodies.values()]
            if all(misfits):
                return misfits[0]
        elif doubtful.isdisjoint(node.reads) and _rejects_its_shapes(node):
            return node
    return None


def _rejects_its_shapes(node: Node) -> bool:
    """Whether it is proved that the node cannot take inputs of the shapes that it gets."""
    if node.defect:
        return axis_defect(node) is not None
    if node.op not in NEED_FITTING_SHAPES or not all(tensor.dtype for tensor in node.reads):
        return False
    result = node.outputs[0]
    if any(size < 0 for size in result.fixed_shape):
        return True
    counts = {node.input(0).size, result.size}
    if node.op == "Reshape" and len(counts - {None}) == 2:
        return True
    try:
        ask_onnx(node)
    except InferenceFailed:
        return True
    return False
