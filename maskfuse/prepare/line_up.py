"""Stacks the inputs of repeated steps into the sequence that the graph does not have.

    cell(a), cell(b), cell(c)        becomes        x = stack(a, b, c);  cell(x[0]), cell(x[1]), cell(x[2])

The inputs may be separate tensors, rows of one matrix, or the sums of a residual stack. One step is a sequence too.
"""

from __future__ import annotations

from maskfuse.graph.patch import Patch
from maskfuse.match.leftovers import Leftover


def line_up(root: Patch, steps: Leftover) -> None:
    """Stacks the inputs of the steps, and has each step read its input from that stack."""
    readers_of = steps.inputs()
    if not readers_of:
        return
    first_readers = next(iter(readers_of.values()))
    patch = root.inside(first_readers[0].scope)
    builder = patch.builder
    sequence = builder.concat([builder.unsqueeze(tensor, 0) for tensor in readers_of], 0)
    for position, (tensor, readers) in enumerate(readers_of.items()):
        for reader in readers:
            patch.redirect(reader, tensor, builder.op("Gather", sequence, position))
