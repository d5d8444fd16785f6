"""Gives a step one input, where it reads several sequences, or a context that is the same at every step.

    cell(a[t], b[t], context)        becomes        x = Concat(a, b, context at every step);  cell(the parts of x[t])

A native op has only one input sequence. A context is a matrix from outside the loop with a row for each sequence.
"""

from __future__ import annotations

from collections.abc import Mapping

from maskfuse.graph.axes import operands_of
from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import Dim
from maskfuse.graph.layout import StepSlice
from maskfuse.graph.operators import PLAIN_PRODUCTS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Loop, Node, Tensor
from maskfuse.match import reads
from maskfuse.prepare.loops import LoopDraft
from maskfuse.prepare.step_slices import all_steps_read, step_slices


def join_inputs(patch: Patch, node: Node, loop: Loop) -> None:
    """Lays a loop's input sequences and contexts side by side before the loop, and cuts them apart in the body."""
    if loop.trips is None:
        return
    slices = step_slices(loop)
    inputs = {tensor: cut for tensor, cut in slices.items() if tensor in loop.body.live and _is_input(tensor, cut)}
    context_reads = _context_reads(loop, slices)
    # For each context, the narrowest tensor that the context can be computed from. That one is joined.
    narrow_sources = {context: _narrowest_source(context) for _, context in context_reads}
    if not inputs or len(inputs) + len(narrow_sources) < 2:
        return
    joined = _joined_sequence(patch.builder, loop, inputs, list(narrow_sources.values()))

    draft = LoopDraft(patch, node, loop)
    inside = draft.body.builder
    parts = [*inputs, *narrow_sources.values()]
    step = draft.step_of(joined, parts[0].dtype, 2)
    columns = _cut_apart(inside, step, parts)
    for tensor, value in zip(inputs, columns[: len(inputs)], strict=True):
        draft.body.define(tensor, value)
    new_contexts = {}
    for context, value in zip(narrow_sources, columns[len(inputs) :], strict=True):
        new_contexts[context] = _recompute(inside, context, narrow_sources[context], value)
    for reader, context in context_reads:
        draft.body.redirect(reader, context, new_contexts[context])
    draft.commit()


def _is_input(step: Tensor, cut: StepSlice) -> bool:
    """Whether a step that the loop cuts from a sequence holds features, and not a mask."""
    if not _is_features(step) or cut.sequence.rank != 3:
        return False
    read = reads.read_of(cut)
    return read is not None and read.kind == "input"


def _is_features(tensor: Tensor) -> bool:
    """Whether a tensor is a matrix of floats with a fixed number of columns."""
    return tensor.dtype in FLOATS and tensor.rank == 2 and isinstance(tensor.dim(1), int)


def _context_reads(loop: Loop, slices: Mapping[Tensor, StepSlice]) -> list[tuple[Node, Tensor]]:
    """Each node of the body that computes with a context, together with that context."""
    found = []
    for node in loop.body.live_nodes():
        result = node.outputs[0]
        if result.alias or node.op == "Shape" or result in slices:
            continue
        for operand in operands_of(node).values():
            tensor = operand.origin
            is_fed_from_outside = tensor.scope is not loop.body and tensor.varies and tensor.fill is None
            if is_fed_from_outside and _is_features(tensor):
                found.append((node, tensor))
    return found


def _joined_sequence(builder: Builder, loop: Loop, inputs: Mapping[Tensor, StepSlice], contexts: list[Tensor]) -> str:
    """Writes the inputs and the contexts as one tensor of [steps, batch, all their features]."""
    assert loop.trips is not None
    parts = [all_steps_read(builder, loop, cut) for cut in inputs.values()]
    parts += [builder.name(context) for context in contexts]
    row_counts = [tensor.dim(0) for tensor in (*inputs, *contexts)]
    expanded = []
    for part, row_count in zip(parts, row_counts, strict=True):
        other_counts = [count for count in dict.fromkeys(row_counts) if count != row_count]
        expanded.append(_expanded(builder, part, loop.trips, other_counts or [row_count]))
    return builder.concat(expanded, 2)


def _expanded(builder: Builder, part: str, steps: Dim, row_counts: list[Dim]) -> str:
    """Broadcasts a part to all the steps, and to each of the numbers of rows, since a lone row may stand for all.

    Each number gets an Expand of its own, so that the analysis of shapes sees which sizes the batch is made of.
    """
    for row_count in row_counts:
        part = builder.op("Expand", part, builder.sizes(steps, row_count, 1))
    return part


def _cut_apart(builder: Builder, step: str, parts: list[Tensor]) -> list[str]:
    """Cuts one step of the joined sequence into a matrix for each of the parts."""
    columns = []
    start = 0
    for part in parts:
        end = start + part.fixed_shape[-1]
        columns.append(builder.slice(step, [start], [end], [1]))
        start = end
    return columns


def _narrowest_source(context: Tensor) -> Tensor:
    """Follows a context upstream through Dense layers without activation, and returns the tensor with fewest columns.

    A context that is added to the gates was mostly widened by such a layer, which a native op can take over.
    """
    narrowest = context
    source = _input_of_linear_node(context)
    while source:
        if source.fixed_shape[-1] < narrowest.fixed_shape[-1]:
            narrowest = source
        source = _input_of_linear_node(source)
    return narrowest


def _input_of_linear_node(tensor: Tensor) -> Tensor | None:
    """If a tensor is `rows + constant` or `rows @ constant`, those rows."""
    node = tensor.node
    if node is None or (node.op != "Add" and node.op not in PLAIN_PRODUCTS):
        return None
    data = [operand.origin for operand in node.reads if not operand.is_constant]
    if len(data) != 1 or not _is_features(data[0]):
        return None
    keeps_rows = node.op == "Add" or (data[0] is node.input(0).origin and not node.attributes.get("transA"))
    return data[0] if keeps_rows else None


def _recompute(builder: Builder, context: Tensor, source: Tensor, new_source: str) -> str:
    """Copies the nodes that lead from `source` to `context`, and has the first copy read `new_source`."""
    nodes = []
    tensor = context
    while tensor is not source and tensor.node:
        nodes.append(tensor.node)
        tensor = next(operand.origin for operand in tensor.node.reads if not operand.is_constant)
    value = new_source
    for node in reversed(nodes):
        inputs = [operand if operand.is_constant else value for operand in node.reads]
        value = builder.copy(node, inputs)[0]
    return value
