"""Turns the reads that a step makes into the input sequence and the mask of a recurrence."""

from __future__ import annotations

import numpy as np

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim, Shape
from maskfuse.graph.operators import CELL_ENTRIES, PLAIN_PRODUCTS
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.recurrence import InitialState, LengthMask, Mask, Output, Sequence, StepMask
from maskfuse.match import reads
from maskfuse.match.algebra import Value
from maskfuse.match.branches import Branches
from maskfuse.match.reads import Read
from maskfuse.match.step import Step


def consumers(tensor: Tensor) -> list[Node]:
    """The nodes that compute with a tensor, past those that only rename or reshape it."""
    found = []
    pending = [tensor]
    while pending:
        for user in pending.pop().users:
            if _only_passes_on(user):
                pending.append(user.outputs[0])
            else:
                found.append(user)
    return found


def _only_passes_on(node: Node) -> bool:
    """Whether a node gives its input under another name, or with axes of size 1 added or dropped."""
    if len(node.outputs) != 1:
        return False
    return node.outputs[0].alias is not None or layout.only_moves_unit_axes(node.outputs[0])


class InputStep:
    """One step of an input sequence, as a tensor of the graph holds it."""

    def __init__(self, tensor: Tensor, read: Read) -> None:
        self.tensor = tensor
        self.read = read
        self.width: Dim = read.tensor.dim(2)
        products = [user for user in consumers(tensor) if user.op in CELL_ENTRIES]
        # A step that goes into the gates without a product was projected before the loop. A Dense layer in front of
        # an ordinary cell looks the same from outside, and is left alone.
        self._projection = None if products else reads.hoisted_projection(read)
        if self._projection:
            self.read = self._projection.inputs
            self.width = len(self._projection.kernel)
        elif not isinstance(self.width, int):
            # A dynamic width must be the one that the cell's matrix takes.
            for product in products:
                if product.op in PLAIN_PRODUCTS and product.input(1).rank == 2:
                    summed_axis = 1 if product.attributes.get("transB") else 0
                    self.width = product.input(1).dim(summed_axis)

    def value_in(self, step: Step) -> Branches:
        """The tensor's value in a step's algebra: a leaf, or a leaf times the kernel that was applied beforehand."""
        x = step.leaf(self.read, self.width)
        if self._projection is None:
            return x
        projected = x.true @ self._projection.kernel.astype(np.float64)
        bias = 0 if self._projection.bias is None else self._projection.bias
        return Branches.of(projected + Value.constant(bias, projected.width))


def sequence_from(read: Read, first: Dim, reverse: bool) -> Sequence:
    """The sequence that a layer reads, if its first step makes this read at the index `first`."""
    return Sequence(read.tensor, read.batch_major, first, reverse)


def mask_from(read: Read, first: Dim, reverse: bool, inverted: bool) -> Mask:
    """The mask of a layer, if its first step makes this read of a mask or of lengths at the index `first`."""
    if read.kind == "length":
        return LengthMask(read.tensor, first, reverse, inverted)
    return StepMask(sequence_from(read, first, reverse), read.padding, inverted)


def hand_over(scope: Scope, dtype: int, shape: Shape, reverse: bool) -> tuple[Output, Sequence]:
    """Makes up a tensor for the steps that one cell of a stack hands to the next, since the source graph has none.

    Returns the tensor as an output of the lower cell, and as the input of the upper one.
    """
    tensor = Tensor("", scope, None, dtype, shape)
    first = shape[0] - 1 if reverse else 0
    output = Output(tensor, "sequence", reverse=reverse)
    return output, Sequence(tensor, batch_major=False, first=first, reverse=reverse)


def mask_of_lengths(lengths: Tensor | None, steps: Dim, reverse: bool) -> LengthMask | None:
    """The mask of one direction of a native or cuDNN node. None if it has no lengths, or every row is full."""
    if lengths is None or lengths.uniform == steps:
        return None
    mask = LengthMask(lengths.origin)
    return mask.mirrored(steps) if reverse else mask


def stacked_state(states: Tensor | None, axis: int, direction: int) -> InitialState | None:
    """One direction's initial state, in a tensor that stacks the directions along an axis. None stands for zeros."""
    if states is None or states.uniform == 0:
        return None
    return InitialState(states.origin, slice_at=(axis, direction))
