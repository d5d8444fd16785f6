"""Gives a step one input, where it reads several sequences, or a context that is the same at every step.

cell(a[t], b[t], context)        becomes        x = Concat(a, b, context at every step);  cell(the parts of x[t])
"""

from __future__ import annotations

import itertools

from maskfuse.graph.axes import operands_of
from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import split_on
from maskfuse.graph.operators import PLAIN_PRODUCTS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Loop, Node, Tensor
from maskfuse.match import reads
from maskfuse.prepare.loops import LoopDraft
from maskfuse.prepare.matrices import step_slices


def join_inputs(patch: Patch, node: Node, loop: Loop) -> None:
    if loop.trips is None:
        return
    outside = patch.builder
    slices = step_slices(loop)
    inputs = {
        tensor: cut
        for tensor, cut in slices.items()
        if tensor in loop.body.live
        and _is_features(tensor)
        and cut.sequence.rank == 3
        and (read := reads.read_of(cut))
        and read.kind == "input"
    }
    computing = (inner for inner in loop.body.live_nodes() if not inner.outputs[0].alias and inner.op != "Shape")
    readers = [
        (inner, tensor)
        for inner in computing
        for tensor in (read.origin for read in operands_of(inner).values() if inner.outputs[0] not in slices)
        if tensor.scope is not loop.body and tensor.varies and tensor.fill is None and _is_features(tensor)
    ]
    contexts = {tensor: _before_widening(tensor) for _, tensor in readers}
    if not inputs or len(inputs) + len(contexts) < 2:
        return
    parts = []
    rows = [(tensor.shape or ())[0] for tensor in (*inputs, *contexts.values())]
    for sequence, axis, position in inputs.values():
        stride, first = split_on(position, loop.iteration)
        steps = outside.window(sequence, axis, first, loop.trips, stride)
        parts.append(outside.swap(steps, 3) if axis else steps)
    parts += map(outside.name, contexts.values())
    for at, own in enumerate(rows):
        # A lone row may stand for all. Each size goes in by itself, so that the view sees what the batch is made of.
        for size in dict.fromkeys(size for size in rows if size != own) or [own]:
            parts[at] = outside.op("Expand", parts[at], outside.sizes(loop.trips, size, 1))
    whole = outside.concat(parts, 2)
    draft = LoopDraft(patch, node, loop)
    step = draft.step_of(whole, next(iter(inputs)).dtype, 2)
    inside = draft.body.builder
    widths = [tensor.fixed_shape[-1] for tensor in (*inputs, *contexts.values())]
    cuts = [
        inside.slice(step, [end - width], [end], [1])
        for width, end in zip(widths, itertools.accumulate(widths), strict=True)
    ]
    for tensor, cut in zip(inputs, cuts, strict=False):
        draft.body.define(tensor, cut)
    values = {
        t: _widened(inside, t, narrow, cut)
        for (t, narrow), cut in zip(contexts.items(), cuts[len(inputs) :], strict=True)
    }
    for inner, tensor in readers:
        draft.body.redirect(inner, tensor, values[tensor])
    draft.commit()


def _is_features(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and tensor.rank == 2 and isinstance((tensor.shape or ())[1], int)


def _before_widening(context: Tensor) -> Tensor:
    """A context that is added to the gates was mostly made by a Dense layer, which a native op can take over."""
    narrowest = tensor = context
    while tensor.node and (tensor.op == "Add" or tensor.op in PLAIN_PRODUCTS):
        data = [read.origin for read in tensor.node.reads if not read.is_constant]
        if len(data) != 1 or not _is_features(data[0]) or not _keeps_rows(tensor.node, data[0]):
            break
        tensor = data[0]
        narrowest = min(narrowest, tensor, key=lambda each: each.fixed_shape[-1])
    return narrowest


def _keeps_rows(node: Node, data: Tensor) -> bool:
    if node.op == "Add":
        return True
    return data is node.input(0).origin and not node.attributes.get("transA")


def _widened(builder: Builder, tensor: Tensor, narrow: Tensor, value: str) -> str:
    """Writes the nodes between the narrow tensor and the context again, for another value of the narrow one."""
    nodes = []
    while tensor is not narrow and tensor.node:
        nodes.append(tensor.node)
        tensor = next(read.origin for read in tensor.node.reads if not read.is_constant)
    for node in reversed(nodes):
        inputs = [read if read.is_constant else value for read in node.reads]
        value = builder.copy(node, inputs)[0]
    return value
