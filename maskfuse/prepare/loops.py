"""A Loop or Scan taken apart, so that a pass can change its slots, inputs and outputs without minding which it is."""

from __future__ import annotations

from onnx import NodeProto, helper

from maskfuse.graph.loop_writer import Carried, LoopWriter, Sliced, declared
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node

_ORIGIN = "prepared from "


def origin_of(loop: Node) -> str:
    """A key for the source's loop that this node is, or was made of. It stays the same as passes change the model."""
    note = str(loop.proto.doc_string)
    if note.startswith(_ORIGIN):
        return note.removeprefix(_ORIGIN)
    return " ".join(loop.proto.output)


def stands_for(new: NodeProto, source: Node) -> None:
    """Notes in a new node which loop it was made of, so that `origin_of` gives the same key for both."""
    new.doc_string = _ORIGIN + origin_of(source)


class LoopDraft(LoopWriter):
    """A copy of a loop that a pass may change: its `body`, and its lists `slots`, `scanned` and `stacked`.

    The copy's outputs have new names. `results` says which new tensor is to replace each output of the source's loop.
    """

    def __init__(self, patch: Patch, node: Node, loop: Loop) -> None:
        super().__init__()
        self.patch = patch
        self.source = node
        self.loop = loop
        self.body = Patch(loop.body, patch.names)
        self._is_scan = node.op == "Scan"
        # A Loop's body first takes the iteration and the condition, and first gives the condition.
        self._control_inputs = 0 if self._is_scan else 2
        self._control_outputs = 0 if self._is_scan else 1
        self._copy_interface()
        self.results = dict(zip(node.outputs, self.node_outputs(), strict=False))

    def _copy_interface(self) -> None:
        """Fills `slots`, `scanned` and `stacked` from the source's loop, with a new name for each output."""
        loop = self.loop
        inputs = loop.body.graph.input[self._control_inputs :]
        outputs = loop.body.graph.output[self._control_outputs :]
        slot_count = len(loop.slots)
        for slot, before, after in zip(loop.slots, inputs, outputs, strict=False):
            self.slots.append(Carried(slot.initial.name, before, after, self.patch.names.tensor()))
        for scanned, value in zip(loop.scanned, inputs[slot_count:], strict=True):
            self.scanned.append(Sliced(scanned.whole.name, value, scanned.axis, scanned.reverse))
        # The node may name fewer outputs than its body has.
        stacked_outputs = outputs[slot_count : len(self.source.outputs)]
        for stacked, value in zip(loop.stacked, stacked_outputs, strict=False):
            self.stacked.append(Sliced(self.patch.names.tensor(), value, stacked.axis, stacked.reverse))

    def commit(self) -> None:
        """Puts the draft in the loop's place, if its body was changed."""
        if self.body.is_empty:
            return
        self.patch.builder.nodes.append(self.node())
        for tensor, value in self.results.items():
            self.patch.define(tensor, value)

    def step_of(self, whole: str, dtype: int, rank: int | None, axis: int = 0, reverse: bool = False) -> str:
        """Gives the body this iteration's step of an outer sequence that is as long as the loop.

        `dtype` and `rank` are those of the step. With `reverse`, the first iteration gets the last step.
        """
        builder = self.body.builder
        if self._is_scan:
            value = declared(builder.names.tensor(), dtype, rank)
            self.scanned.append(Sliced(whole, value, axis, reverse))
            return str(value.name)
        iteration = self.loop.body.graph.input[0].name
        index = builder.op("Reshape", iteration, [])
        if reverse:
            assert self.loop.trips is not None
            last_index = self.patch.builder.scalar(self.loop.trips - 1)
            index = builder.op("Sub", last_index, index)
        return builder.op("Gather", whole, index, axis=axis)

    def node(self, suffix: str = "") -> NodeProto:
        """Writes the draft as a Loop or a Scan. The node's name is the source's, followed by `suffix`."""
        source = self.source.proto
        graph = self.loop.body.graph
        # A scanned slice that a pass has defined anew is no longer an input.
        self.scanned = [entry for entry in self.scanned if not self.body.defines(entry.slice.name)]
        body = self.body.graph(
            [*graph.input[: self._control_inputs], *self.body_inputs()],
            [*graph.output[: self._control_outputs], *self.body_outputs()],
        )
        inputs = [*source.input[: self._control_inputs], *self.node_inputs()]
        name = source.name + suffix if source.name else ""
        node = helper.make_node(source.op_type, inputs, self.node_outputs(), name, body=body)
        stands_for(node, self.source)
        if self._is_scan:
            node.attribute.extend(self.scan_attributes())
        return node
