"""Takes the step of a loop as it is, for a cell that no native op computes.

Two things are proved, and they make compaction exact: a masked step holds every state, and a step keeps rows apart.
"""

from __future__ import annotations

from maskfuse.graph.labels import BATCH
from maskfuse.graph.respelling import RowWise
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node, NotKnown, Slot, Tensor
from maskfuse.ir.recurrence import CustomCell, InitialState, Output, Recurrence
from maskfuse.ir.refusal import Refusal, mention
from maskfuse.match.custom_body import CustomBody
from maskfuse.match.emits import LoopOutputs
from maskfuse.match.inputs import mask_from, sequence_from
from maskfuse.match.loop_cells import Body, initial_of
from maskfuse.match.reads import Read


def custom_recurrence(node: Node, body: Body, refusal: Refusal) -> Recurrence:
    """The loop as a layer with a custom cell.

    `refusal` says why no native op computes the step. It is raised if the step cannot be taken as it is either.
    """
    try:
        return _with_either_mask(node, CustomBody(body), refusal)
    except Obstacle as obstacle:
        # A step that mixes rows can be no layer under any target, which says more than the way its cell differs.
        if obstacle.label and refusal.code in ("activation", "equation", "operator"):
            reason = f"{refusal.reason}; and its rows depend on each other, since {obstacle}"
            raise Refusal(refusal.code, reason) from None
        raise refusal from None
    except (NotKnown, Refusal):
        raise refusal from None


def _with_either_mask(node: Node, walked: CustomBody, refusal: Refusal) -> Recurrence:
    """Reads the mask as true at valid steps, and else as true at padding. If both fail, raises the first obstacle."""
    try:
        return _CustomLayer(node, walked, inverted=False).recurrence(refusal)
    except Obstacle as first_obstacle:
        if not walked.mask:
            raise
        try:
            return _CustomLayer(node, walked, inverted=True).recurrence(refusal)
        except Obstacle:
            raise first_obstacle from None


class _CustomLayer:
    """A loop's step under one reading of its mask, with its slots sorted into states. It is an `emits.MaskedStep`."""

    def __init__(self, node: Node, walked: CustomBody, inverted: bool) -> None:
        self.node = node
        self.walked = walked
        self.inverted = inverted
        self.valid = walked.where_false if inverted else walked.where_true
        self.masked = walked.where_true if inverted else walked.where_false
        self.x, self.read = _only_input(walked)
        copies_of_x = {tensor: self.x for tensor in walked.inputs if tensor is not self.x}
        self.step = RowWise(walked.tracker, self.valid.same | copies_of_x)
        self.returned = _returned_tensors(node, walked)
        self.output = self.returned[0]
        self.states = self._states()
        # The state that is the output. There is none if no later step reads the output.
        self.hidden = next((slot for slot in self.states if self.is_output(slot.after)), None)
        self.other_states = [slot for slot in self.states if slot is not self.hidden]

    @property
    def has_mask(self) -> bool:
        return self.walked.mask is not None

    def is_output(self, tensor: Tensor) -> bool:
        return self.valid.source(tensor) == self.valid.source(self.output) and tensor.shape == self.output.shape

    def is_zeroed(self, tensor: Tensor) -> bool:
        return self.masked.number(self.masked.source(tensor).tensor) == 0

    def repeats(self, tensor: Tensor, slot: Slot) -> bool:
        return self.masked.is_copy(slot.after, slot.before) and self.masked.is_copy(tensor, slot.before)

    def recurrence(self, refusal: Refusal) -> Recurrence:
        """The layer. Raises an Obstacle if something that makes a rewrite exact cannot be proved."""
        body = self.walked.body
        mask = self.walked.mask
        if mask and not all(self.masked.is_copy(slot.after, slot.before) for slot in self.states):
            raise Obstacle("changes a state at a masked step")
        cell = self._cell(refusal)
        if self.read.tensor.dtype not in (0, body.dtype) or 0 in cell.state_sizes:
            raise Obstacle("has an input of another type, or a state of no fixed width")
        outputs = self._outputs()
        with_every_row = self.states[0].after if self.states else self.x
        return Recurrence(
            form=self.node.op.lower(),
            node=self.node,
            cell=cell,
            dtype=body.dtype,
            input=sequence_from(self.read, *body.course(self.read)),
            steps=body.trips,
            batch=with_every_row.dim(0),
            mask=mask_from(mask, *body.course(mask), self.inverted) if mask else None,
            initial=(self._initial_hidden(), *map(initial_of, self.other_states)),
            outputs=tuple(outputs),
            interior=frozenset(self.node.outputs),
        )

    def _states(self) -> list[Slot]:
        """The slots that a valid step reads, and those whose final value is used and is not the layer's output.

        Any other slot only remembers the output for masked steps.
        """
        slots = self.walked.slots
        results = [*self.returned, *(slot.after for slot in slots)]
        _, sources = self.step.parts(results, [self.x, *self.walked.contexts])
        states = []
        for slot in slots:
            is_returned = slot.final in self.node.scope.live
            if slot.before in sources or (is_returned and not self.is_output(slot.after)):
                states.append(slot)
        return states

    def _initial_hidden(self) -> InitialState | None:
        return initial_of(self.hidden) if self.hidden else None

    def _cell(self, refusal: Refusal) -> CustomCell:
        """The nodes of a valid step, with all that they read. Raises an Obstacle unless they keep the rows apart."""
        contexts = self.walked.contexts
        updates = (self.output, *(slot.after for slot in self.other_states))
        given = [self.x, *contexts, *(slot.before for slot in self.states)]
        nodes, weights = self.step.parts(updates, given)
        self._require_rows_apart(weights)
        used = {self.step.resolved(update) for update in updates}
        for node in nodes:
            used.update(map(self.step.resolved, node.reads))
        hidden_before = self.hidden.before if self.hidden else None
        return CustomCell(
            step=self.step,
            x=self.x,
            states=(hidden_before, *(slot.before for slot in self.other_states)),
            updates=updates,
            contexts=tuple(tensor for tensor in contexts if tensor in used),
            weights=tuple(tensor for tensor in weights if tensor.scope is not self.walked.loop.body),
            refusal=refusal,
        )

    def _require_rows_apart(self, weights: list[Tensor]) -> None:
        """Raises unless each row of a result comes from the same row of the inputs, and from constant `weights`.

        The results include the blends, so this also proves that each row is masked by its own flag.
        """
        walked = self.walked
        for tensor in (*self.returned, *(slot.after for slot in self.states)):
            if walked.tracker.layout(tensor).axes != ((BATCH,), ()) or tensor.dtype != walked.body.dtype:
                raise Obstacle(f"{mention(tensor)} is not one row for each sequence")
        if any(tensor.scope is walked.loop.body and tensor.value is None for tensor in weights):
            raise Obstacle("computes with its mask, or with the number of the step")

    def _outputs(self) -> list[Output]:
        """The layer's states and outputs among the loop's results. Raises an Obstacle if any other one is used."""
        loop = self.walked.loop
        outputs = []
        for index, slot in enumerate(self.other_states, start=1):
            if slot.final:
                outputs.append(Output(slot.final, "state", state=index))
        outputs.extend(LoopOutputs(self, loop, self.walked.slots, self._initial_hidden()))
        # TorchScript gives its steps as a list, which has no element type, and stacks that after the loop.
        results = {tensor for tensor in self.node.outputs if tensor.dtype}
        results.update(entry.whole for entry in loop.stacked)
        unexplained = results - {output.tensor for output in outputs}
        if unexplained & self.node.scope.live:
            raise Obstacle("returns more than its output and its states")
        return outputs


def _only_input(walked: CustomBody) -> tuple[Tensor, Read]:
    """The first tensor that holds this step of the input, and what it reads. Raises unless there is one sequence."""
    if len(set(walked.inputs.values())) == 1:
        x, read = next(iter(walked.inputs.items()))
        if isinstance(x.dim(1), int):
            return x, read
    raise Obstacle("does not read one sequence of a fixed width")


def _returned_tensors(node: Node, walked: CustomBody) -> list[Tensor]:
    """The tensors of the body that are used after the loop, stacked or as final values. The first is the output."""
    live = node.scope.live
    returned = [entry.slice for entry in walked.loop.stacked if entry.whole in live]
    returned += [slot.after for slot in walked.slots if slot.final in live]
    if not returned:
        raise Obstacle("returns nothing")
    return returned
