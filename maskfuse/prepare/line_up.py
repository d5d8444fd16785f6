"""Stacks the inputs of repeated steps into the sequence that the graph does not have.

    cell(a), cell(b), cell(c)        becomes        x = stack(a, b, c);  cell(x[0]), cell(x[1]), cell(x[2])

The inputs may be separate tensors, rows of one matrix, or the sums of a residual stack. One step is a sequence too.
"""

from __future__ import annotations

from maskfuse.graph.patch import Patch
from maskfuse.match.leftovers import Leftover


def line_up(root: Patch, steps: Leftover) -> None:
    if not (inputs := steps.inputs()):
        return
    patch = root.inside(next(iter(inputs.values()))[0].scope)
    sequence = patch.builder.concat([patch.builder.unsqueeze(tensor, 0) for tensor in inputs], 0)
    for position, (tensor, readers) in enumerate(inputs.items()):
        for reader in readers:
            patch.redirect(reader, tensor, patch.builder.op("Gather", sequence, position))
