"""Writes a forward layer so that it takes its states from the chunk before, and hands them to the next."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from maskfuse.adapt.axes import BATCH, STEPS, Axis, Flow, Obstacle
from maskfuse.adapt.plain_loop import Lengths, Stepped, flags_of, matrix_of, write_loop
from maskfuse.adapt.tracker import Tracker
from maskfuse.graph.fold import RESHAPES
from maskfuse.graph.layout import before_reshapes
from maskfuse.graph.protos import all_names
from maskfuse.graph.view import Scope, Tensor
from maskfuse.ir.recurrence import NATIVE_FORM, Emit, LengthMask, Output, Recurrence, Sequence, State
from maskfuse.lower.native import States
from maskfuse.match.lengths import summed_mask

SUFFIX = "_out"


@dataclass
class StateWriter:
    tracker: Tracker
    uses: Counter[Tensor]
    states: list[ValueInfoProto] = field(default_factory=list)
    # The inputs that count a chunk's valid steps.
    lengths: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The sequences between stacked cells, which have no name in the source.
    _handed_over: dict[Tensor, str] = field(default_factory=dict)

    @functools.cached_property
    def _taken(self) -> set[str]:
        return all_names(self.tracker.draft.source.graph)

    def write(self, layer: Recurrence) -> None:
        tracker, draft, builder = self.tracker, self.tracker.draft, self.tracker.draft.builder
        rows, order = self._rows(layer, layer.input), tracker.row_order(operands_of(layer))
        if not rows and not isinstance(layer.batch, int):
            raise Obstacle("has rows that are not those of the model's input")
        x = Stepped(self._handed_over.get(layer.input.tensor, layer.input.tensor.name), int(layer.input.batch_major))
        valid, names = self._valid(layer), self._names(layer)
        given = (layer.initial_hidden, layer.initial_cell)[: 1 + (layer.cell.kind == "LSTM")]
        starts = [self._start(layer, state, rows, names) for state in given]

        def emit_of(output: Output) -> Emit:
            # From zeros, the state is the previous output.
            return "state" if not valid or (output.emit == "previous" and not any(given)) else output.emit

        emits: list[Emit] = ["state", "zero"] if valid else ["state"]
        initial = States(*(builder.op("Add", name, offset) if offset else name for name, offset in starts))
        run = write_loop(draft, layer, x, valid, initial, emits)
        for (name, offset), final in zip(starts, run.final, strict=False):
            self._hand_on(name, builder.op("Sub", final, offset) if offset else final)

        @functools.cache
        def previous(part: int) -> tuple[str, str]:
            """The input with what was last shown, and what is shown after this chunk."""
            assert valid
            name = self._declare(layer, next(names), rows)
            last = builder.op("Where", builder.op("Gather", self._begun(x, valid), -1), run.final[part], name)
            self._hand_on(name, last)
            return name, last

        for output in layer.outputs:
            emit, part = emit_of(output), int(output.part == "cell")
            if (
                output.reverse
                or output.step >= 0
                or (output.tensor.name and output.tensor not in output.tensor.scope.live)
            ):
                continue
            axes: list[Axis] = [rows, ()]
            if output.part != "sequence":
                value = run.final[part] if emit == "state" else previous(part)[1] if emit == "previous" else ""
                value = value or builder.op("Gather", run.sequences["zero"], -1)
            else:
                value = run.sequences["zero" if emit == "zero" else "state"]
                if emit == "previous" and valid:
                    # MNN's Where is wrong if it has to broadcast both its condition and a matrix.
                    before = builder.op("Expand", previous(0)[0], builder.op("Shape", value))
                    value = builder.op("Where", self._begun(x, valid), value, before)
                value = builder.swap(value, 3) if output.batch_major else value
                axes.insert(int(output.batch_major), (STEPS,))
            if output.stack_axis is not None:
                value = builder.unsqueeze(value, output.stack_axis)
                axes.insert(output.stack_axis, ())
            if not output.tensor.name:
                self._handed_over[output.tensor] = value
            draft.define(output.tensor, value)
            tracker.record(output.tensor, Flow(tuple(axes), is_final=output.part != "sequence", sorted_by=order))

    def _rows(self, layer: Recurrence, sequence: Sequence) -> Axis:
        """The batch's axis, for a sequence that the layer reads from the first step to the last."""
        axes, time = self.tracker.axes(sequence.tensor), int(sequence.batch_major)
        is_whole = sequence.length == layer.steps or self.tracker.axis_of(layer.steps) == (STEPS,)
        if self.tracker.flow(sequence.tensor).is_position:
            raise Obstacle("reads the position of each step")
        if axes[time] != (STEPS,) or any(axes[2:]) or axes[1 - time] not in ((), (BATCH,)):
            raise Obstacle("does not run along the steps of the model's input")
        if sequence.first != 0 or sequence.reverse or not is_whole:
            raise Obstacle("reads only some of the steps")
        return axes[1 - time]

    def _valid(self, layer: Recurrence) -> Stepped | Lengths | None:
        mask, builder = layer.mask, self.tracker.draft.builder
        if mask is None:
            return None
        if not isinstance(mask, LengthMask):
            self._require_rows(layer, mask.sequence)
            return Stepped(flags_of(builder, mask.tensor, mask.padding, mask.inverted), int(mask.sequence.batch_major))
        summed = summed_mask(layer.node) if layer.form in (NATIVE_FORM, "cudnn") else None
        if summed and layer.form == NATIVE_FORM:
            raise Obstacle("has the sum of a mask as its sequence_lens, which looks across time; add --repair")
        if summed:  # cuDNN takes padding only at the end, where a mask and its sum are the same
            self._require_rows(layer, Sequence(summed.tensor, summed.batch_major, 0, False))
            return Stepped(flags_of(builder, summed.tensor, None, summed.inverted), int(summed.batch_major))
        if mask.first != 0 or mask.reverse:
            raise Obstacle("does not count its lengths from the first step")
        self.count_within_chunk(mask.tensor)
        column = builder.unsqueeze(mask.tensor.name, 1) if mask.tensor.rank == 1 else mask.tensor.name
        return Lengths(builder.cast(column, TensorProto.INT64), mask.inverted)

    def count_within_chunk(self, lengths: Tensor) -> None:
        self.tracker.flow(lengths)
        given = lengths.origin
        while given.node and (given.op in (*RESHAPES, "Cast") or self._is_skipped_sort(given)):
            given = given.node.input(0).origin
        if given.node or not given.varies or self.tracker.flow(given).has_steps:
            raise Obstacle("compares the position of a step with something else than an input of lengths")
        if given.name not in self.lengths:
            self.lengths.append(given.name)
            self.warnings.append(f"input {given.name!r} now counts the steps within each chunk")

    def _is_skipped_sort(self, tensor: Tensor) -> bool:
        return tensor.op == "TopK" and self.tracker.flow(tensor).sorted_by is not None

    def _require_rows(self, layer: Recurrence, mask: Sequence) -> None:
        if self._rows(layer, mask) != self._rows(layer, layer.input) and mask.batch != 1:
            raise Obstacle("has a mask whose rows are not those of its input")

    def _begun(self, x: Stepped, valid: Stepped | Lengths) -> str:
        """As [steps, batch, 1]: whether the chunk has had a valid step yet."""
        builder = self.tracker.draft.builder
        if isinstance(valid, Stepped):
            flags = builder.unsqueeze(builder.swap(valid.name, 2) if valid.axis else valid.name, 2)
        else:
            flags = builder.op("Less", builder.unsqueeze(builder.count(builder.axis_size(*x)), 1, 2), valid.name)
            flags = builder.op("Not", flags) if valid.inverted else flags
        count = builder.op("CumSum", builder.cast(flags, TensorProto.FLOAT), 0)
        return builder.op("Greater", count, np.zeros((), np.float32))

    def _start(self, layer: Recurrence, state: State | None, rows: Axis, names: Iterator[str]) -> tuple[str, str]:
        """The state's input, and what is added to it so that zeros stand for the layer's own initial state."""
        tracker, builder = self.tracker, self.tracker.draft.builder
        if state is None:
            return self._declare(layer, next(names), rows), ""
        tensor, flow = state.tensor, tracker.flow(state.tensor)
        if flow.is_final or flow.has_steps:
            raise Obstacle("starts from a state that depends on a whole sequence")
        if self._can_be_state(given := before_reshapes(tensor), layer):
            return self._declare(layer, given.name, rows), ""
        axes: list[Axis] = [rows, ()]
        if state.slice_at:
            axes.insert(state.slice_at[0], ())
        fitted = Tensor(tracker.fitted(tensor, axes), tensor.scope)
        name = self._declare(layer, next(names), rows)
        advice = ", so keep the inputs that this follows from the same for every chunk" if tensor.varies else ""
        self.warnings.append(f"state {name!r} is relative to the initial state of layer {layer.name!r}{advice}")
        return name, matrix_of(builder, State(fitted, state.slice_at))

    def _can_be_state(self, given: Tensor, layer: Recurrence) -> bool:
        """Whether it is an input of the model that serves as one initial state and as nothing else."""
        if given.node or not given.varies or given.rank != 2 or self.uses[given] != 1:
            return False
        out = given.scope.tensors.get(given.name + SUFFIX)
        finals = {before_reshapes(output.tensor) for output in layer.outputs if output.part != "sequence"}
        return out is None or (out in given.scope.outputs and before_reshapes(out) in finals)

    def _names(self, layer: Recurrence) -> Iterator[str]:
        stem = re.sub(r"\W+", "_", layer.name.rpartition("/")[2]).strip("_") or layer.cell.kind.lower()
        candidates = (f"{stem}_state_{number}" for number in itertools.count())
        return (name for name in candidates if self._taken.isdisjoint((name, name + SUFFIX)))

    def _declare(self, layer: Recurrence, name: str, rows: Axis) -> str:
        batch = layer.batch if not rows and isinstance(layer.batch, int) else BATCH.value
        self.states.append(helper.make_tensor_value_info(name, layer.dtype, [batch, layer.cell.hidden_size]))
        self._taken.add(name)
        return name

    def _hand_on(self, name: str, value: str) -> None:
        if name + SUFFIX not in self._taken:
            self.tracker.draft.define(name + SUFFIX, value)


def operands_of(layer: Recurrence) -> list[Tensor]:
    return [layer.input.tensor, *([layer.mask.tensor] if layer.mask else []), *(state.tensor for state in layer.states)]


def count_uses(scope: Scope, layers: list[Recurrence]) -> Counter[Tensor]:
    """How often the values of each tensor are read, if a layer reads nothing but its operands."""
    owners = {output.tensor: layer for layer in layers for output in layer.outputs}
    uses, seen, pending = Counter[Tensor](), set(), list(scope.outputs)
    while pending:
        tensor = pending.pop()
        uses[tensor] += 1
        if (maker := owners.get(tensor) or tensor.node) and maker not in seen and tensor.op != "Shape":
            seen.add(maker)
            reads = operands_of(maker) if isinstance(maker, Recurrence) else maker.reads
            pending += [read if read in owners else before_reshapes(read) for read in reads]
    return uses
