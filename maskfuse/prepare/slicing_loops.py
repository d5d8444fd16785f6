"""Removes a Loop that only copies the slices of a tensor, as Keras 3 leaves of a `TimeDistributed` over dynamic steps.

for i in range(n):  y[i] = x[i]        becomes        y = x,  or if x has another length, Gather(x, range(n))
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from maskfuse.graph.dims import Dim, dim_of, symbols_in
from maskfuse.graph.layout import StepSlice, before_reshapes, cut_of
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node, NotKnown, Scope, Tensor, before
from maskfuse.ir.recurrence import layer_name
from maskfuse.options import Options
from maskfuse.prepare.findings import Findings, Replaced


class SlicingLoop(NamedTuple):
    node: Node
    trips: Dim
    # For each stacked output, the tensor whose first slices it holds, and their axis.
    copies: dict[Tensor, tuple[Tensor, int]]

    @property
    def name(self) -> str:
        return layer_name(self.node, "")


def slicing_loops(scope: Scope) -> Iterator[SlicingLoop]:
    for node in (node for inner in scope.all_scopes() for node in inner.live_nodes()):
        if not node.loop or node.loop.trips is None:
            continue
        used = {tensor for tensor in node.outputs if tensor in node.scope.live}
        stacked = (entry for entry in node.loop.stacked if entry.whole in used and not entry.axis and not entry.reverse)
        copies = {entry.whole: cut[:2] for entry in stacked if (cut := _slice_at_index(node.loop, entry.slice))}
        if copies.keys() == used:
            yield SlicingLoop(node, node.loop.trips, copies)


def remove_slicing_loops(findings: Findings, options: Options) -> Findings:
    patch = Patch(findings.model.scope)
    loops = list(slicing_loops(findings.model.scope))
    for loop in loops:
        replace_loop(patch, loop)
    return findings.of(patch.applied_to(findings.model), replaced=(Replaced(loop.node, "a copy") for loop in loops))


def replace_loop(root: Patch, loop: SlicingLoop, takes_all: bool = False) -> None:
    patch = root.inside(loop.node.scope)
    for tensor, (sequence, axis) in loop.copies.items():
        steps = patch.builder.name(sequence) if takes_all else patch.builder.window(sequence, axis, 0, loop.trips)
        order = [axis, *(other for other in range(sequence.rank or 0) if other != axis)]
        patch.define(tensor, patch.builder.op("Transpose", steps, perm=order) if axis else steps)


def _slice_at_index(loop: Loop, tensor: Tensor) -> StepSlice | None:
    """If the tensor is slice i of one from outside, in iteration i."""
    cut = _cut(loop, tensor)
    if not cut or tensor.shape != (cut.sequence.shape or ())[: cut.axis] + (cut.sequence.shape or ())[cut.axis + 1 :]:
        return None
    # tf2onnx looks the position up in a list that it has made of 0, 1, 2 and so on.
    symbols = symbols_in([cut.position])
    looked_up = _cut(loop, symbols[0].tensor) if len(symbols) == 1 and symbols[0].tensor else None
    if looked_up and cut.position == dim_of(symbols[0]) and looked_up[1:] == (0, loop.index):
        return cut if (looked_up.sequence.shape or ())[1:] in ((), (1,)) and _counts_up(looked_up.sequence) else None
    return cut if cut.position == loop.index else None


def _cut(loop: Loop, tensor: Tensor) -> StepSlice | None:
    try:
        cut = cut_of(before_reshapes(tensor))
    except NotKnown:
        return None
    return cut if cut and cut.sequence.scope is not loop.body else None


def _counts_up(tensor: Tensor) -> bool:
    """Whether its elements are 0, 1, 2 and so on."""
    pending = [tensor]
    seen = set()
    while pending:
        numbers = before_reshapes(pending.pop())
        if numbers in seen:
            continue
        seen.add(numbers)
        sources = _counts_up_with(numbers)
        if sources is None:
            return False
        pending += sources
    return True


def _counts_up_with(tensor: Tensor) -> list[Tensor] | None:
    """The tensors that must count up for this one to do so. None if nothing would prove that it does."""
    if tensor.value is not None:
        return [] if np.array_equal(tensor.value.reshape(-1), np.arange(tensor.value.size)) else None
    node = tensor.node
    if not node or tensor.rank != 1:
        return None
    if node.op == "Range" and (node.input(0).integer, node.input(2).integer) == (0, 1):
        return []
    if node.op == "Gather":
        return node.reads
    if node.op == "Where" and _is_longer_than_one(node.input(0), tensor) and node.input(2).uniform == 0:
        return [node.input(1)]
    if node.op in ("Add", "Mul"):
        for numbers, other in (node.reads, node.reads[::-1]):
            is_neutral = other.uniform == 0 if node.op == "Add" else _is_longer_than_one(other, tensor)
            if is_neutral and other.size == 1:
                return [numbers]
    return None


def _is_longer_than_one(test: Tensor, numbers: Tensor) -> bool:
    """Whether it tests just that. Where it fails, the only number is 0, which it may as well multiply by 0."""
    return before(test, lambda node: node.op == "Cast").negatives == (1 - (numbers.shape or ())[0],)
