"""A Loop or Scan taken apart, so that a pass can change its slots, inputs and outputs without minding which it is."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import NodeProto, ValueInfoProto, helper

from maskfuse.graph.protos import copy_without
from maskfuse.graph.view import Loop, Node, Tensor
from maskfuse.normalise.edit import Edit, Writer, with_nodes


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


def declared(name: str, like: Tensor) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, like.dtype, None if like.rank is None else [None] * like.rank)


class LoopDraft:
    def __init__(self, edit: Edit, node: Node, loop: Loop) -> None:
        self.edit, self.source, self.loop = edit, node, loop
        self.is_scan = node.op == "Scan"
        graph, count = loop.body.graph, len(loop.slots)
        # A Loop's iteration and condition come before its slots.
        inputs, outputs = (graph.input, graph.output) if self.is_scan else (graph.input[2:], graph.output[1:])
        self.slots = [
            Carried(slot.initial.name, before, after, slot.final.name if slot.final else edit.name("final"))
            for slot, before, after in zip(loop.slots, inputs, outputs, strict=False)
        ]
        self.scanned = [
            Sliced(entry.whole.name, value, entry.axis, entry.reverse)
            for entry, value in zip(loop.scanned, inputs[count:], strict=True)
        ]
        self.stacked = [
            Sliced(entry.whole.name, value, entry.axis, entry.reverse)
            for entry, value in zip(loop.stacked, outputs[count:][: len(node.outputs[count:])], strict=False)
        ]
        self.inside = Writer(edit, loop.body, [])
        self._dropped: set[Node | None] = set()

    def drop(self, node: Node) -> None:
        self._dropped.add(node)

    def commit(self) -> None:
        """Puts the draft in the loop's place, if any node was dropped from it."""
        if self._dropped:
            self.edit.replaced[self.source] = [self.node()]

    def read_step(self, tensor: Tensor, whole: str, axis: int, reverse: bool) -> None:
        """Makes a tensor of the body one step of a sequence that is as long as the loop."""
        self._dropped.add(tensor.node)
        if self.is_scan:
            self.scanned.append(Sliced(whole, declared(tensor.name, tensor), axis, reverse))
            return
        index = self.inside.scalar(self.loop.body.graph.input[0].name)
        if reverse:
            assert self.loop.trips is not None
            index = self.inside("Sub", self.edit.writer(self.source.scope).integer(self.loop.trips - 1), index)
        self.inside("Gather", whole, index, axis=axis, into=tensor.name)

    def node(self, suffix: str = "") -> NodeProto:
        source, graph = self.source.proto, self.loop.body.graph
        extra_inputs, extra_outputs = (0, 0) if self.is_scan else (2, 1)
        body = copy_without(graph, ["input", "output", "node"])
        body.input.extend(
            [*graph.input[:extra_inputs], *(slot.before for slot in self.slots), *(e.slice for e in self.scanned)]
        )
        body.output.extend(
            [*graph.output[:extra_outputs], *(slot.after for slot in self.slots), *(e.slice for e in self.stacked)]
        )
        staying = [node.proto for node in self.loop.body.nodes if node not in self._dropped]
        node = helper.make_node(
            source.op_type,
            [*source.input[:extra_inputs], *(slot.initial for slot in self.slots), *(e.whole for e in self.scanned)],
            [*(slot.final for slot in self.slots), *(entry.whole for entry in self.stacked)],
            source.name and source.name + suffix,
            body=with_nodes(body, [*staying, *self.inside.nodes]),
        )
        if self.is_scan:
            node.attribute.append(helper.make_attribute("num_scan_inputs", len(self.scanned)))
            for side, entries in (("input", self.scanned), ("output", self.stacked)):
                placement = {"axes": [e.axis for e in entries], "directions": [int(e.reverse) for e in entries]}
                node.attribute.extend(
                    helper.make_attribute(f"scan_{side}_{what}", values)
                    for what, values in placement.items()
                    if any(values)
                )
        return node
