"""One step of a custom cell: the source's own nodes, without the blends, for any number of rows.

x --> [ what depends on the input alone ] --> prepared --> [ the rest ] --> new states
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from maskfuse.graph.builder import Builder
from maskfuse.graph.labels import BATCH
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.view import Tensor
from maskfuse.ir.recurrence import CustomCell
from maskfuse.lower.native import States


def input_work(cell: CustomCell) -> list[Tensor]:
    """The last tensors that come of the input alone and have its rows along their first axis."""
    given = [cell.x, *cell.contexts, *filter(None, cell.states)]
    of_input, last = {cell.x}, dict[Tensor, None]()
    for node in cell.step.parts(cell.updates, given)[0]:
        reads = [cell.step.resolved(tensor) for tensor in node.reads]
        rows = [tensor for tensor in reads if cell.step.tracker.labelled(tensor) and tensor.fill is None]
        layouts = (cell.step.tracker.labelled(tensor) for tensor in node.outputs)
        # A Split is cheaper in the step than a lookup for each of its parts.
        is_alone = len(node.outputs) == 1 and bool(rows) and of_input.issuperset(rows)
        if is_alone and all(layout and layout.axes[0] == (BATCH,) for layout in layouts):
            of_input.update(node.outputs)
        else:
            last |= dict.fromkeys(tensor for tensor in rows if tensor in of_input)
    return list(last | dict.fromkeys(t for t in map(cell.step.resolved, cell.updates) if t in of_input))


def prepared(builder: Builder, cell: CustomCell, rows: str, count: str = "") -> list[str]:
    """The input work for a matrix with any number of steps as its rows. `count` is that number, if it is at hand."""
    speller = Respeller(cell.step.tracker, builder, {BATCH.name: count or builder.axis_size(rows, 0)}, {cell.x: rows})
    return cell.step.write(speller, input_work(cell))


def advance(
    builder: Builder, cell: CustomCell, given: Mapping[Tensor, str], states: Sequence[str], rows: int | str
) -> States:
    """`given` has the contexts, and the input or the work on it."""
    names = {**given, **{tensor: name for tensor, name in zip(cell.states, states, strict=True) if tensor}}
    return tuple(cell.step.write(Respeller(cell.step.tracker, builder, {BATCH.name: rows}, names), cell.updates))


def store_constants(builder: Builder, cell: CustomCell) -> dict[Tensor, str]:
    """The constants that the source computes inside its loop, stored where this builder writes."""
    _, constants = cell.step.parts(cell.updates, [cell.x, *cell.contexts, *filter(None, cell.states)])
    return {tensor: builder.name(tensor) for tensor in constants}
