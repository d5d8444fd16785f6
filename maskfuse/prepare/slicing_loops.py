"""Removes a Loop that only copies the slices of a tensor, as Keras 3 leaves of a `TimeDistributed` over dynamic steps.

    for i in range(n):  y[i] = x[i]        becomes        y = x

If x may have another length than n, the loop becomes `Gather(x, range(n))`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from maskfuse.graph.counting import is_count, is_range_from_zero
from maskfuse.graph.dims import Dim, dim_of, symbols_in
from maskfuse.graph.layout import before_reshapes
from maskfuse.graph.operators import SUM_AND_PRODUCT
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node, Scope, Tensor, before
from maskfuse.graph.walk import walk
from maskfuse.ir.recurrence import layer_name
from maskfuse.options import Options
from maskfuse.prepare.findings import Findings, Replaced
from maskfuse.prepare.step_slices import cut_from_outside, shape_of_step, with_axis_first


class Copied(NamedTuple):
    """A tensor whose first slices along one axis a loop copies."""

    sequence: Tensor
    axis: int


class SlicingLoop(NamedTuple):
    """A loop whose only used outputs are copies of the slices of tensors from outside."""

    node: Node
    trips: Dim
    # What each of the used outputs is a copy of.
    copies: dict[Tensor, Copied]

    @property
    def name(self) -> str:
        return layer_name(self.node, "")


def remove_slicing_loops(findings: Findings, options: Options) -> Findings:
    """Replaces each loop of the model that only copies slices by nodes that take those slices at once."""
    patch = Patch(findings.model.scope)
    loops = list(slicing_loops(findings.model.scope))
    for loop in loops:
        replace_loop(patch, loop)
    replaced = [Replaced(loop.node, "a copy") for loop in loops]
    return findings.of(patch.applied_to(findings.model), replaced=replaced)


def slicing_loops(scope: Scope) -> Iterator[SlicingLoop]:
    """The loops that only copy slices, in a graph and in all its subgraphs."""
    for inner in scope.all_scopes():
        for node in inner.live_nodes():
            if found := _as_slicing_loop(node):
                yield found


def replace_loop(root: Patch, loop: SlicingLoop, takes_all: bool = False) -> None:
    """Defines the loop's outputs without the loop. With `takes_all` they get every slice, whatever the trip count."""
    patch = root.inside(loop.node.scope)
    builder = patch.builder
    for output, (sequence, axis) in loop.copies.items():
        steps = builder.name(sequence) if takes_all else builder.window(sequence, axis, 0, loop.trips)
        patch.define(output, with_axis_first(builder, steps, axis, len(sequence.dims)))


def _as_slicing_loop(node: Node) -> SlicingLoop | None:
    """The node as a slicing loop, if it is a loop and every output that is used is a copy of slices."""
    loop = node.loop
    if loop is None or loop.trips is None:
        return None
    used = {tensor for tensor in node.outputs if tensor in node.scope.live}
    copies = {}
    for stacked in loop.stacked:
        if stacked.whole not in used or stacked.axis != 0 or stacked.reverse:
            continue
        if copied := _copied_by(loop, stacked.slice):
            copies[stacked.whole] = copied
    return SlicingLoop(node, loop.trips, copies) if copies.keys() == used else None


def _copied_by(loop: Loop, tensor: Tensor) -> Copied | None:
    """If in iteration i a tensor of the body is slice i of a tensor from outside: that tensor, and the axis."""
    cut = cut_from_outside(loop, before_reshapes(tensor))
    if not cut or tensor.shape != shape_of_step(cut):
        return None
    if cut.position == loop.index or _is_looked_up_index(loop, cut.position):
        return Copied(cut.sequence, cut.axis)
    return None


def _is_looked_up_index(loop: Loop, position: Dim) -> bool:
    """Whether a position is `numbers[i]` in iteration i, for the numbers 0, 1, 2 and so on. tf2onnx writes i so."""
    symbols = symbols_in([position])
    if len(symbols) != 1 or not symbols[0].tensor or position != dim_of(symbols[0]):
        return False
    lookup = cut_from_outside(loop, before_reshapes(symbols[0].tensor))
    if not lookup or lookup.axis != 0 or lookup.position != loop.index:
        return False
    is_vector_or_column = lookup.sequence.dims[1:] in ((), (1,))
    return is_vector_or_column and _counts_up(lookup.sequence)


def _counts_up(tensor: Tensor) -> bool:
    """Whether a tensor's elements are 0, 1, 2 and so on, also if TensorFlow's `vectorized_map` has worked on them."""

    def next_to_prove(numbers: Tensor) -> list[Tensor]:
        sources = _must_count_up(numbers)
        return [before_reshapes(source) for source in sources] if sources else []

    to_prove = walk([before_reshapes(tensor)], next_to_prove)
    return all(_must_count_up(numbers) is not None for numbers in to_prove)


def _must_count_up(numbers: Tensor) -> list[Tensor] | None:
    """The tensors that must be 0, 1, 2 and so on for `numbers` to be so too.

    The list is empty if `numbers` is known to count up. The result is None if nothing could prove that it does.
    """
    if numbers.value is not None:
        return [] if is_count(numbers.value) else None
    node = numbers.node
    if not node or numbers.rank != 1:
        return None
    if is_range_from_zero(node):
        return []
    if node.op == "Gather":
        return node.reads
    source = _unchanged_operand(node)
    return [source] if source else None


def _unchanged_operand(node: Node) -> Tensor | None:
    """The operand whose numbers a node passes on unchanged, provided that they are 0, 1, 2 and so on.

    TensorFlow reads a sequence at `where(length > 1, i, 0)`, so that a lone slice can stand for all. That equals i,
    since the only position of a lone slice is 0. tf2onnx writes it as `i * (length > 1) + 0`.
    """
    if node.op not in SUM_AND_PRODUCT:
        return None
    result = node.outputs[0]
    left, right = node.reads
    for operand, other in ((left, right), (right, left)):
        changes_nothing = other.uniform == 0 if node.op == "Add" else _tests_for_several(other, result)
        if changes_nothing and other.size == 1:
            return operand
    return None


def _tests_for_several(flag: Tensor, vector: Tensor) -> bool:
    """Whether a flag, before any casts, is true exactly when the vector has more than one element."""
    comparison = before(flag, lambda node: node.op == "Cast")
    return comparison.negatives == (1 - vector.dim(0),)
