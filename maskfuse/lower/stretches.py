"""Runs only the valid steps, for ONNX Runtime's CPU kernels, which multiply a row for as long as any row lasts.

Rows are sorted by length and time is cut into stretches. Each stretch runs the rows that reach it, from the states
that the stretch before left. Short stretches also keep the input projection in cache. Small batches, where the
bookkeeping would cost more than it saves, take one plain call instead; an If chooses at run time.
"""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, TensorProto

from maskfuse.graph.builder import END, Builder
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.native import Kernel, States, Wanted
from maskfuse.lower.packing import Stream
from maskfuse.lower.runners import Ran
from maskfuse.recurrence import Cell

INT32, INT64, FLOAT = TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT

# Costs are in multiply-adds, which makes them hold across machines better than times would.
# Below this many a step, indexing a step costs about as much as running it.
MIN_STEP_COST = 6_000
# Starting one stretch.
STRETCH_COST = 400_000
# Sorting the rows and planning the stretches must be won back many times over.
MIN_BATCH_COST = 8_000_000
# Handing one row's states from stretch to stretch, as a share of a step.
HANDOVER_SHARE = 0.1


def step_cost(cell: Cell) -> int:
    return len(cell.gates) * cell.hidden_size * (cell.input_size + cell.hidden_size)


def forward_in_stretches(packing: Compaction, cell: Cell, stream: Stream, initial: States, wanted: Wanted) -> Ran:
    builder = packing.builder
    run = _Run(packing, cell, Kernel.create(builder, [cell], packing.block.dtype), stream, initial, wanted)
    # Steps of the longest row do not count: it has to run them in any case.
    avoidable = builder.op("Mul", packing.steps, builder.op("Sub", packing.rows, 3))
    is_large = builder.op("Greater", avoidable, MIN_BATCH_COST // step_cost(cell))
    branches = {"then_branch": run.in_stretches(builder.nested()), "else_branch": run.at_once(builder.nested())}
    present = [wanted.sequence, *wanted]
    results = iter(builder.node("If", [is_large], [True] * sum(present), **branches))
    table, index, *final = (next(results) if want else "" for want in present)
    return Ran(Stream.indexed(builder, table, index) if table else Stream(""), States(*final))


class _Run:
    """Both branches give what is wanted of a table of outputs, its index, and the final states."""

    def __init__(
        self, packing: Compaction, cell: Cell, kernel: Kernel, stream: Stream, initial: States, wanted: Wanted
    ) -> None:
        self.packing, self.cell, self.kernel, self.stream, self.wanted = packing, cell, kernel, stream, wanted
        self.initial = initial[: 1 + (cell.kind == "LSTM")]
        self.dtype = packing.block.dtype

    def _branch(self, builder: Builder, outputs: str, index: str, final: list[str]) -> GraphProto:
        table = outputs and builder.op("Flatten", outputs, axis=-1)
        results = [(table, self.dtype), (index, INT64), *((state, self.dtype) for state in final)]
        present = [self.wanted.sequence, *self.wanted]
        return builder.graph([], [result for result, want in zip(results, present, strict=False) if want])

    def at_once(self, builder: Builder) -> GraphProto:
        packing, x = self.packing, builder.op("Gather", self.stream.table, self.stream.index)
        initial = States(*(state and builder.unsqueeze(state, 0) for state in self.initial))
        outputs, final = self.kernel.call(builder, x, builder.cast(packing.lengths, INT32), initial, self.wanted)
        index = builder.grid(packing.steps, packing.rows)
        return self._branch(builder, outputs, index, [state and builder.squeeze(state, 0) for state in final])

    def in_stretches(self, builder: Builder) -> GraphProto:
        steps, rows = self.packing.steps, self.packing.rows
        lengths, by_length = builder.node("TopK", [self.packing.lengths, rows], [True, True])
        place = builder.op("ScatterElements", by_length, by_length, builder.count(rows))

        span = self._span(builder)
        last = builder.op("Sub", steps, 1)
        times = builder.grid(builder.op("Add", builder.op("Div", last, span), 1), span)
        index = builder.op(
            "Gather", builder.op("Gather", self.stream.index, by_length, axis=1), builder.minimum(times, last)
        )
        left = builder.op("Sub", lengths, builder.slice(times, [0], [1], [1]))
        active = builder.reduce_sum(builder.cast(builder.op("Greater", left, 0), INT64), 1, keepdims=True)
        scanned = [builder.cast(index, INT64), builder.cast(builder.minimum(left, span), INT32), active]

        zeros = builder.full(builder.concat([[1], rows, [self.cell.hidden_size]], 0), 0, self.dtype)
        states = [builder.unsqueeze(builder.op("Gather", s, by_length), 0) if s else zeros for s in self.initial]
        count = len(states) + self.wanted.sequence
        body = self._stretch(builder.nested())
        results = builder.node("Scan", [*states, *scanned], [True] * count, body=body, num_scan_inputs=len(scanned))

        final = [builder.op("Gather", builder.squeeze(state, 0), place) for state in results[: len(states)]]
        located = builder.op("Add", builder.op("Mul", builder.unsqueeze(builder.count(steps), 1), rows), place)
        return self._branch(builder, results[-1] if self.wanted.sequence else "", located, final)

    def _span(self, builder: Builder) -> str:
        """The length of a stretch. Each row wastes half a stretch at its end, and each stretch has a price."""
        steps, rows = (builder.cast(size, FLOAT) for size in (self.packing.steps, self.packing.rows))
        start = builder.op("Div", np.array(2 * STRETCH_COST / step_cost(self.cell), np.float32), rows)
        price = builder.op("Add", start, np.array(2 * HANDOVER_SHARE, np.float32))
        return builder.cast(builder.op("Ceil", builder.op("Sqrt", builder.op("Mul", steps, price))), INT64)

    def _stretch(self, builder: Builder) -> GraphProto:
        """Rows that have ended keep their states, and get zeros for outputs: a Scan's shapes may not change."""
        states = [next(builder.names) for _ in self.initial]
        index, lengths, active = (next(builder.names) for _ in range(3))
        x = builder.op("Gather", self.stream.table, builder.slice(index, [0], active, [1]))
        running = States(*(builder.slice(state, [0], active, [1]) for state in states))
        wanted = Wanted(self.wanted.sequence, True, len(states) == 2)
        outputs, final = self.kernel.call(builder, x, builder.slice(lengths, [0], active, [0]), running, wanted)
        results = [
            builder.concat([new, builder.slice(old, active, [END], [1])], 1)
            for new, old in zip(final, states, strict=False)
        ]
        if outputs:
            ended = builder.op("Sub", self.packing.rows, active)
            results.append(builder.op("Pad", outputs, builder.concat([[0] * 6, ended, [0]], 0)))
        inputs = [*((state, self.dtype) for state in states), (index, INT64), (lengths, INT32), (active, INT64)]
        return builder.graph(inputs, [(result, self.dtype) for result in results])
