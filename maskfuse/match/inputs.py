"""Turns the reads that a step makes into the input sequence and the mask of a recurrence."""

from __future__ import annotations

import numpy as np

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim, Shape
from maskfuse.graph.operators import NATIVE_OPS, PLAIN_PRODUCTS
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.recurrence import LengthMask, Mask, Output, Sequence, StepMask
from maskfuse.match import reads
from maskfuse.match.algebra import Value
from maskfuse.match.branches import Branches
from maskfuse.match.reads import Read
from maskfuse.match.step import Step


def consumers(tensor: Tensor) -> list[Node]:
    """The nodes that compute with a tensor, past those that only rename or reshape it."""
    found, pending = [], [tensor]
    while pending:
        for user in pending.pop().users:
            passes = len(user.outputs) == 1 and (user.outputs[0].alias or layout.only_moves_unit_axes(user.outputs[0]))
            if passes:
                pending.append(user.outputs[0])
            else:
                found.append(user)
    return found


class InputStep:
    """One step of an input sequence, as a tensor of the graph holds it."""

    def __init__(self, tensor: Tensor, read: Read) -> None:
        self.tensor, self.read, self.kernel, self.bias = tensor, read, None, None
        self.width: Dim = (read.tensor.shape or ())[2]
        users = consumers(tensor)
        products = [user for user in users if user.op in (*PLAIN_PRODUCTS, *NATIVE_OPS, "Concat")]
        # A step that goes into the gates without a product was projected before the loop. A Dense layer in front of
        # an ordinary cell looks the same from outside, and is left alone.
        if not products and (hoisted := reads.hoisted_projection(read)):
            self.read, self.kernel, self.bias = hoisted
            self.width = len(self.kernel)
        elif not isinstance(self.width, int):
            for user in products:
                if user.op in PLAIN_PRODUCTS and (matrix := user.input(1).shape) and len(matrix) == 2:
                    self.width = matrix[1] if user.attributes.get("transB") else matrix[0]

    def value_in(self, step: Step) -> Branches:
        x = step.leaf(self.read, self.width)
        if self.kernel is None:
            return x
        projected = x.true @ self.kernel.astype(np.float64)
        return Branches.of(projected + Value.constant(0 if self.bias is None else self.bias, projected.width))


def sequence_from(read: Read, first: Dim, reverse: bool) -> Sequence:
    return Sequence(read.tensor, read.batch_major, first, reverse)


def mask_from(read: Read, first: Dim, reverse: bool, inverted: bool) -> Mask:
    if read.kind == "length":
        return LengthMask(read.tensor, first, reverse, inverted)
    return StepMask(sequence_from(read, first, reverse), read.padding, inverted)


def hand_over(scope: Scope, dtype: int, shape: Shape, reverse: bool) -> tuple[Output, Sequence]:
    """A cell's outputs as the input of the cell above it. The source graph has no tensor for that sequence."""
    tensor = Tensor("", scope, None, dtype, shape)
    return Output(tensor, "sequence", reverse=reverse), Sequence(tensor, False, shape[0] - 1 if reverse else 0, reverse)
