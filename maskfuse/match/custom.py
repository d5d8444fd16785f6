"""Takes the step of a loop as it is, for a cell that no native op computes.

Two things are proved, and they make compaction exact: a masked step holds every state, and a step keeps rows apart.
"""

from __future__ import annotations

from collections.abc import Iterator

from maskfuse.graph.axes import operands_of
from maskfuse.graph.labels import BATCH
from maskfuse.graph.layout import before_reshapes
from maskfuse.graph.respelling import RowWise
from maskfuse.graph.tracking import Obstacle, Tracker
from maskfuse.graph.view import Node, NotKnown, Slot, Tensor
from maskfuse.ir.recurrence import CustomCell, Emit, Output, Recurrence
from maskfuse.ir.refusal import Refusal, mention
from maskfuse.match import reads
from maskfuse.match.blends import Blends
from maskfuse.match.inputs import mask_from, sequence_from
from maskfuse.match.loop_cells import Body, initial_of, step_slice_in
from maskfuse.match.reads import Read


def custom_recurrence(node: Node, body: Body, refusal: Refusal) -> Recurrence:
    """`refusal` is why no native op computes it. That is raised, if the step cannot be taken as it is either."""
    try:
        step = _CustomStep(body)
        obstacles = []
        for inverted in (False, True)[: 2 if step.mask else 1]:
            try:
                return step.recurrence(node, inverted, refusal)
            except Obstacle as obstacle:
                obstacles.append(obstacle)
        raise obstacles[0]
    except (Obstacle, NotKnown, Refusal) as error:
        # A step that mixes rows can be no layer under any target, which says more than the way its cell differs.
        if isinstance(error, Obstacle) and error.label and refusal.code in ("activation", "equation", "operator"):
            raise Refusal(refusal.code, f"{refusal.reason}; and its rows depend on each other, since {error}") from None
        raise refusal from None


class _CustomStep:
    def __init__(self, body: Body) -> None:
        self.body, self.loop, self.tracker = body, body.loop, Tracker()
        self.true, self.false = Blends(), Blends()
        self.mask: Read | None = None
        self.inputs: dict[Tensor, Read] = {}
        self.contexts: list[Tensor] = []
        # A buffer that is filled step by step is another way to stack the outputs.
        filled = {entry.whole for entry in self.loop.stacked}
        self.slots = [slot for slot in body.states.values() if slot.final not in filled]
        for slot in self.slots:
            if slot.before.rank != 2 or slot.before.dtype != body.dtype or slot.initial.rank != 2:
                raise Obstacle("has a state that is no matrix")
            self.tracker.start(slot.before, {0: BATCH})
        for entry in self.loop.scanned:
            self._start(entry.slice)
        for node in self.loop.body.live_nodes():
            if not self._start(node.outputs[0]) and not node.outputs[0].alias:
                self._follow(node)

    def _start(self, tensor: Tensor) -> bool:
        """Labels the tensor if it is this step of the input or of the mask."""
        cut_out = before_reshapes(tensor)
        cut = step_slice_in(self.loop, cut_out)
        keeps_time_first = cut and tensor is cut_out and tensor.op in ("Slice", "Split") and cut.axis == 0
        if cut and any(cut.sequence is slot.before for slot in self.loop.slots):
            return False
        if tensor.alias or tensor.rank not in (1, 2) or keeps_time_first or cut_out in self.tracker.layouts:
            return False
        read = reads.read_of(cut) if cut and self.body.is_step(cut.position) else None
        flag = self.body.value(cut_out) if read and read.kind == "mask" else self.body.flag(cut_out)
        if flag and flag.true.scalar is not None and flag.false.scalar is not None:
            if self.mask not in (None, flag.mask):
                raise Obstacle("reads several masks")
            self.mask, self.true.numbers[tensor], self.false.numbers[tensor] = (
                flag.mask,
                flag.true.scalar,
                flag.false.scalar,
            )
        elif read and tensor.shape and tensor.shape[1:] == (read.tensor.shape or ())[2:]:
            self.inputs[tensor] = read
        else:
            return False
        self.tracker.start(tensor, {0: BATCH})
        return True

    def _follow(self, node: Node) -> None:
        is_cut = step_slice_in(self.loop, node.outputs[0]) and node.input(0).origin.scope is not self.loop.body
        for tensor in () if is_cut or self.tracker.is_sizes(node.outputs[0]) else operands_of(node).values():
            outer = tensor.origin
            is_given = outer.scope is not self.loop.body and outer.varies and not self.tracker.is_sizes(outer)
            if is_given and outer.shape and outer not in self.tracker.layouts:
                self.contexts.append(outer)
                self.tracker.start(outer, {0: BATCH})
        self.tracker.follow(node)
        self.true.follow(node)
        self.false.follow(node)

    def recurrence(self, node: Node, inverted: bool, refusal: Refusal) -> Recurrence:
        valid, masked = (self.false, self.true) if inverted else (self.true, self.false)
        if len(set(self.inputs.values())) != 1 or not isinstance((next(iter(self.inputs)).shape or ())[1], int):
            raise Obstacle("does not read one sequence of a fixed width")
        (x, read), *_ = self.inputs.items()
        step = RowWise(self.tracker, valid.same | {tensor: x for tensor in self.inputs if tensor is not x})
        slots, live = self.slots, node.scope.live
        returned = [entry.slice for entry in self.loop.stacked if entry.whole in live]
        returned += [slot.after for slot in slots if slot.final in live]
        if not returned:
            raise Obstacle("returns nothing")
        output = returned[0]

        def is_output(tensor: Tensor) -> bool:
            return valid.source(tensor) == valid.source(output) and tensor.shape == output.shape

        # A slot that no valid step reads only remembers the output for masked ones.
        read_tensors = set(step.parts([*returned, *(slot.after for slot in slots)], [x, *self.contexts])[1])
        states = [s for s in slots if s.before in read_tensors or (s.final in live and not is_output(s.after))]
        first = next((slot for slot in states if is_output(slot.after)), None)
        others = [slot for slot in states if slot is not first]
        if self.mask and not all(masked.source(slot.after) == (slot.before, ()) for slot in states):
            raise Obstacle("changes a state at a masked step")
        updates = (output, *(slot.after for slot in others))
        given = [x, *self.contexts, *(slot.before for slot in states)]
        nodes, weights = step.parts(updates, given)
        self._require_rows_apart([*returned, *(slot.after for slot in states)], weights)
        reads_of_step = [*updates, *(tensor for inner in nodes for tensor in inner.reads)]
        used = {step.resolved(tensor) for tensor in reads_of_step}
        cell = CustomCell(
            step=step,
            x=x,
            states=(first.before if first else None, *(slot.before for slot in others)),
            updates=updates,
            contexts=tuple(tensor for tensor in self.contexts if tensor in used),
            weights=tuple(tensor for tensor in weights if tensor.scope is not self.loop.body),
            refusal=refusal,
        )
        if read.tensor.dtype not in (0, self.body.dtype) or 0 in cell.state_sizes:
            raise Obstacle("has an input of another type, or a state of no fixed width")
        showing = [slot for slot in slots if is_output(slot.after)]
        outputs = [Output(slot.final, "state", state=at) for at, slot in enumerate(others, 1) if slot.final]
        outputs += self._shown(masked, first, showing, [e.slice for e in self.loop.stacked if is_output(e.slice)])
        # TorchScript gives its steps as a list, which has no element type, and stacks that after the loop.
        results = {*(tensor for tensor in node.outputs if tensor.dtype), *(entry.whole for entry in self.loop.stacked)}
        if not results & live <= {each.tensor for each in outputs}:
            raise Obstacle("returns more than its output and its states")
        return Recurrence(
            form=node.op.lower(),
            node=node,
            cell=cell,
            dtype=self.body.dtype,
            input=sequence_from(read, *self.body.course(read)),
            steps=self.body.trips,
            batch=(states[0].after.shape or ())[0] if states else (x.shape or ())[0],
            mask=mask_from(self.mask, *self.body.course(self.mask), inverted) if self.mask else None,
            initial=(initial_of(first) if first else None, *map(initial_of, others)),
            outputs=tuple(outputs),
            interior=frozenset(node.outputs),
        )

    def _require_rows_apart(self, results: list[Tensor], weights: list[Tensor]) -> None:
        """The results include the blends, so this also proves that each row is masked by its own flag."""
        for tensor in results:
            if self.tracker.layout(tensor).axes != ((BATCH,), ()) or tensor.dtype != self.body.dtype:
                raise Obstacle(f"{mention(tensor)} is not one row for each sequence")
        if any(tensor.scope is self.loop.body and tensor.value is None for tensor in weights):
            raise Obstacle("computes with its mask, or with the number of the step")

    def _shown(self, masked: Blends, first: Slot | None, slots: list[Slot], slices: list[Tensor]) -> Iterator[Output]:
        """For the slots and the stacked slices that are the output at a valid step."""

        def start(slot: Slot) -> Emit | None:
            initial = initial_of(slot)
            return "state" if initial == (first and initial_of(first)) else None if initial else "previous"

        def emit(tensor: Tensor) -> Emit | None:
            if not self.mask:
                return "state"
            source = masked.source(tensor)
            held = (slot for slot in slots if masked.source(slot.after) == source == (slot.before, ()))
            return "zero" if masked.number(source[0]) == 0 else next(map(start, held), None)

        for slot in slots:
            if slot.final and (begins := start(slot)) and (not self.mask or emit(slot.after) == begins):
                yield Output(slot.final, "step", begins)
            elif slot.final and emit(slot.after) == "zero" and slot.initial.uniform == 0:
                yield Output(slot.final, "step", "zero")
        for entry in self.loop.stacked:
            if entry.slice in slices and entry.axis < 2 and (emits := emit(entry.slice)):
                yield Output(entry.whole, "sequence", emits, batch_major=entry.axis == 1, reverse=entry.reverse)
