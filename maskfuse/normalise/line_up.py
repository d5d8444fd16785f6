"""Stacks the inputs of repeated steps into the sequence that the graph does not have.

    cell(a), cell(b), cell(c)        becomes        x = stack(a, b, c);  cell(x[0]), cell(x[1]), cell(x[2])

The inputs may be separate tensors, rows of one matrix, or the sums of a residual stack. One step is a sequence too.
"""

from __future__ import annotations

from maskfuse.match.leftovers import Leftover
from maskfuse.normalise.edit import Edit


def line_up(edit: Edit, steps: Leftover) -> None:
    if not (inputs := steps.inputs()):
        return
    write = edit.writer(next(iter(inputs.values()))[0].scope)
    sequence = write("Concat", *(write.unsqueeze(tensor, 0) for tensor in inputs), axis=0)
    for position, (tensor, readers) in enumerate(inputs.items()):
        step = write("Gather", sequence, write.integer(position))
        for reader in readers:
            edit.redirected |= {(reader, read): step for read in reader.reads if read.origin is tensor}
