"""Walks once through the body of a loop whose cell is unknown, to find its input, its mask and its rows."""

from __future__ import annotations

from maskfuse.graph.axes import operands_of
from maskfuse.graph.labels import BATCH
from maskfuse.graph.layout import StepSlice, before_reshapes
from maskfuse.graph.operators import SLICES
from maskfuse.graph.tracking import Obstacle, Tracker
from maskfuse.graph.view import Node, Tensor
from maskfuse.match import reads
from maskfuse.match.blends import Blends
from maskfuse.match.branches import Branches
from maskfuse.match.loop_cells import Body, step_slice_in
from maskfuse.match.reads import Read


class CustomBody:
    """What is known of a loop's step without knowing its equations."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.loop = body.loop
        # Follows the axis of the batch through the step.
        self.tracker = Tracker()
        self.where_true = Blends()
        self.where_false = Blends()
        self.mask: Read | None = None
        # The tensors that are this step of an input sequence.
        self.inputs: dict[Tensor, Read] = {}
        # Tensors from outside the loop that are taken to have a row for each sequence.
        self.contexts: list[Tensor] = []
        # A buffer that is filled step by step is another way to stack the outputs, and no state.
        buffers = {entry.whole for entry in self.loop.stacked}
        self.slots = [slot for slot in body.states.values() if slot.final not in buffers]
        self._walk()

    def _walk(self) -> None:
        """Follows the rows through every live node of the body, starting from the states, the input and the mask."""
        for slot in self.slots:
            if slot.before.rank != 2 or slot.before.dtype != self.body.dtype or slot.initial.rank != 2:
                raise Obstacle("has a state that is no matrix")
            self.tracker.start(slot.before, {0: BATCH})
        for entry in self.loop.scanned:
            self._start_at(entry.slice)
        for node in self.loop.body.live_nodes():
            result = node.outputs[0]
            if not self._start_at(result) and not result.alias:
                self._follow(node)

    def _start_at(self, tensor: Tensor) -> bool:
        """If the tensor is this step of the input or of the mask: records it, labels its rows, and returns True."""
        cut_out = before_reshapes(tensor)
        cut = step_slice_in(self.loop, cut_out)
        if not self._may_start_at(tensor, cut_out, cut):
            return False
        read = reads.read_of(cut) if cut and self.body.is_step(cut.position) else None
        flag = self.body.value(cut_out) if read and read.kind == "mask" else self.body.flag(cut_out)
        if not self._record_mask(tensor, flag) and not self._record_input(tensor, read):
            return False
        self.tracker.start(tensor, {0: BATCH})
        return True

    def _may_start_at(self, tensor: Tensor, cut_out: Tensor, cut: StepSlice | None) -> bool:
        """Whether a tensor may be the first to hold a step of a sequence with its rows on the first axis.

        `cut_out` is the tensor before any reshapes, and `cut` the step of a sequence which that is, if any.
        """
        if tensor.alias or tensor.rank not in (1, 2) or cut_out in self.tracker.layouts:
            return False
        if cut is None:
            return True
        is_cut_of_state = any(cut.sequence is slot.before for slot in self.loop.slots)
        keeps_time_first = tensor is cut_out and tensor.op in SLICES and cut.axis == 0
        return not is_cut_of_state and not keeps_time_first

    def _record_mask(self, tensor: Tensor, flag: Branches | None) -> bool:
        """Records the tensor as a step of the mask, if `flag` is one number for each value of the mask."""
        if flag is None or flag.true.scalar is None or flag.false.scalar is None:
            return False
        if self.mask not in (None, flag.mask):
            raise Obstacle("reads several masks")
        self.mask = flag.mask
        self.where_true.numbers[tensor] = flag.true.scalar
        self.where_false.numbers[tensor] = flag.false.scalar
        return True

    def _record_input(self, tensor: Tensor, read: Read | None) -> bool:
        """Records the tensor as a step of an input, if it has the features of the sequence that is read."""
        if read is None or tensor.dims[1:] != read.tensor.dims[2:]:
            return False
        self.inputs[tensor] = read
        return True

    def _follow(self, node: Node) -> None:
        """Follows the rows and the mask through a node, and records as a context any outer data that it reads whole."""
        result = node.outputs[0]
        cuts_outer_sequence = step_slice_in(self.loop, result) and node.input(0).origin.scope is not self.loop.body
        if not cuts_outer_sequence and not self.tracker.is_sizes(result):
            for operand in operands_of(node).values():
                self._record_context(operand.origin)
        self.tracker.follow(node)
        self.where_true.follow(node)
        self.where_false.follow(node)

    def _record_context(self, tensor: Tensor) -> None:
        """Records the tensor as a context, if it is data from outside the loop that was not met before."""
        is_outer_data = tensor.scope is not self.loop.body and tensor.varies and not self.tracker.is_sizes(tensor)
        if is_outer_data and tensor.shape and tensor not in self.tracker.layouts:
            self.contexts.append(tensor)
            self.tracker.start(tensor, {0: BATCH})
