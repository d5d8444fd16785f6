"""A Loop or Scan taken apart, so that a pass can change its slots, inputs and outputs without minding which it is."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import NodeProto, ValueInfoProto, helper

from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node

_ORIGIN = "prepared from "


def origin_of(loop: Node) -> str:
    """What a loop of the source is known by, from one view of a model to the next, and in the loops made of it."""
    note = str(loop.proto.doc_string)
    return note.removeprefix(_ORIGIN) if note.startswith(_ORIGIN) else " ".join(loop.proto.output)


def stands_for(new: NodeProto, source: Node) -> None:
    new.doc_string = _ORIGIN + origin_of(source)


@dataclass(frozen=True)
class Carried:
    initial: str
    before: ValueInfoProto
    after: ValueInfoProto
    final: str


@dataclass(frozen=True)
class Sliced:
    """A Scan's input, or a stacked output."""

    whole: str
    slice: ValueInfoProto
    axis: int = 0
    reverse: bool = False


def declared(name: str, dtype: int, rank: int | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, None if rank is None else [None] * rank)


class LoopDraft:
    """Its outputs have new names, and `commit` has the `results` stand for the source's."""

    def __init__(self, patch: Patch, node: Node, loop: Loop) -> None:
        self.patch, self.source, self.loop = patch, node, loop
        self.body = Patch(loop.body, patch.names)
        graph, count, new_name = loop.body.graph, len(loop.slots), patch.names.tensor
        # A Loop's iteration and condition come before its slots.
        self._extra_inputs, self._extra_outputs = (0, 0) if node.op == "Scan" else (2, 1)
        inputs, outputs = graph.input[self._extra_inputs :], graph.output[self._extra_outputs :]
        self.slots = [
            Carried(slot.initial.name, before, after, new_name())
            for slot, before, after in zip(loop.slots, inputs, outputs, strict=False)
        ]
        self.scanned = [
            Sliced(entry.whole.name, value, entry.axis, entry.reverse)
            for entry, value in zip(loop.scanned, inputs[count:], strict=True)
        ]
        self.stacked = [
            Sliced(new_name(), value, entry.axis, entry.reverse)
            for entry, value in zip(loop.stacked, outputs[count:][: len(node.outputs[count:])], strict=False)
        ]
        names = [*(slot.final for slot in self.slots), *(entry.whole for entry in self.stacked)]
        # What each output of the source's loop is to be.
        self.results = dict(zip(node.outputs, names, strict=False))

    def commit(self) -> None:
        """Puts the draft in the loop's place, if its body was changed."""
        if not self.body.is_empty:
            self.patch.builder.nodes.append(self.node())
            for tensor, value in self.results.items():
                self.patch.define(tensor, value)

    def step_of(self, whole: str, dtype: int, rank: int | None, axis: int = 0, reverse: bool = False) -> str:
        """This iteration's step of a sequence that is as long as the loop. The type and the rank are the step's."""
        builder = self.body.builder
        if self.source.op == "Scan":
            value = declared(builder.names.tensor(), dtype, rank)
            self.scanned.append(Sliced(whole, value, axis, reverse))
            return str(value.name)
        index = builder.op("Reshape", self.loop.body.graph.input[0].name, [])
        if reverse:
            assert self.loop.trips is not None
            index = builder.op("Sub", self.patch.builder.scalar(self.loop.trips - 1), index)
        return builder.op("Gather", whole, index, axis=axis)

    def node(self, suffix: str = "") -> NodeProto:
        source, graph = self.source.proto, self.loop.body.graph
        # A scanned slice that a pass has defined anew is no longer an input.
        scanned = [entry for entry in self.scanned if not self.body.defines(entry.slice.name)]
        inputs = [*(slot.before for slot in self.slots), *(entry.slice for entry in scanned)]
        outputs = [*(slot.after for slot in self.slots), *(entry.slice for entry in self.stacked)]
        body = self.body.graph(
            [*graph.input[: self._extra_inputs], *inputs], [*graph.output[: self._extra_outputs], *outputs]
        )
        node = helper.make_node(
            source.op_type,
            [*source.input[: self._extra_inputs], *(slot.initial for slot in self.slots), *(e.whole for e in scanned)],
            [*(slot.final for slot in self.slots), *(entry.whole for entry in self.stacked)],
            source.name and source.name + suffix,
            body=body,
        )
        stands_for(node, self.source)
        if source.op_type == "Scan":
            node.attribute.append(helper.make_attribute("num_scan_inputs", len(scanned)))
            for side, entries in (("input", scanned), ("output", self.stacked)):
                placement = {"axes": [e.axis for e in entries], "directions": [int(e.reverse) for e in entries]}
                node.attribute.extend(
                    helper.make_attribute(f"scan_{side}_{what}", values)
                    for what, values in placement.items()
                    if any(values)
                )
        return node
