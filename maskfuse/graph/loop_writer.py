"""Writes a Loop or a Scan. This is the one place that knows the order of their inputs and outputs.

    node inputs     trip count, condition    initial states    scanned sequences
    body inputs     iteration, condition     states before     a slice of each scanned sequence
    body outputs    condition                states after      a slice of each stacked sequence
    node outputs                             final states      stacked sequences

Only a Loop has the first column, and only a Scan has scanned sequences. `NewLoop` writes a loop from nothing, and
`LoopDraft` in `prepare/loops.py` writes a changed copy of a loop of the source.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import AttributeProto, TensorProto, ValueInfoProto, helper

from maskfuse.graph.builder import Builder, Operand


@dataclass(frozen=True)
class Carried:
    """A value that passes from one iteration to the next. `initial` and `final` are its names outside the loop."""

    initial: str
    before: ValueInfoProto
    after: ValueInfoProto
    final: str


@dataclass(frozen=True)
class Sliced:
    """A sequence outside the loop, of which each iteration reads or writes one slice."""

    whole: str
    slice: ValueInfoProto
    axis: int = 0
    reverse: bool = False


def declared(name: str, dtype: int, rank: int | None) -> ValueInfoProto:
    """Declares a tensor by its type and its rank, with no size for any axis."""
    shape = None if rank is None else [None] * rank
    return helper.make_tensor_value_info(name, dtype, shape)


@dataclass
class LoopWriter:
    """What goes into a loop and comes out of it, and the order in which ONNX wants that listed."""

    slots: list[Carried] = field(default_factory=list)
    scanned: list[Sliced] = field(default_factory=list)
    stacked: list[Sliced] = field(default_factory=list)

    def node_inputs(self) -> list[str]:
        """The node's inputs after a Loop's trip count and condition."""
        return [slot.initial for slot in self.slots] + [entry.whole for entry in self.scanned]

    def body_inputs(self) -> list[ValueInfoProto]:
        """The body's inputs after a Loop's iteration number and condition."""
        return [slot.before for slot in self.slots] + [entry.slice for entry in self.scanned]

    def body_outputs(self) -> list[ValueInfoProto]:
        """The body's outputs after a Loop's condition."""
        return [slot.after for slot in self.slots] + [entry.slice for entry in self.stacked]

    def node_outputs(self) -> list[str]:
        return [slot.final for slot in self.slots] + [entry.whole for entry in self.stacked]

    def scan_attributes(self) -> list[AttributeProto]:
        """The attributes that tell a Scan along which axes, and in which directions, to read and to stack."""
        return [
            helper.make_attribute("num_scan_inputs", len(self.scanned)),
            *_axes_and_directions("scan_input", self.scanned),
            *_axes_and_directions("scan_output", self.stacked),
        ]


def _axes_and_directions(prefix: str, entries: Sequence[Sliced]) -> list[AttributeProto]:
    """The attributes `PREFIX_axes` and `PREFIX_directions`. One that holds only zeros, the default, is left out."""
    axes = [entry.axis for entry in entries]
    directions = [int(entry.reverse) for entry in entries]
    attributes = []
    if any(axes):
        attributes.append(helper.make_attribute(f"{prefix}_axes", axes))
    if any(directions):
        attributes.append(helper.make_attribute(f"{prefix}_directions", directions))
    return attributes


class NewLoop(LoopWriter):
    """A Loop that runs a given number of times, and whose states and stacked values are matrices of one type.

    Write the body with `builder`, and then call `close`. The loop's outputs have their names at once, so the outer
    builder may read them before the loop is closed.
    """

    def __init__(self, outer: Builder, dtype: int) -> None:
        super().__init__()
        self.outer = outer
        self.builder = outer.nested()
        self.dtype = dtype
        # The number of the iteration, inside the body.
        self.step = outer.names.tensor()

    def carry(self, initial: str) -> str:
        """Adds a state that starts as `initial`. Returns the state's name at the start of an iteration."""
        before = self.outer.names.tensor()
        final = self.outer.names.tensor()
        self.slots.append(Carried(initial, self._matrix(before), self._matrix(before), final))
        return before

    def update(self, before: str, after: str) -> None:
        """Makes `after` the next iteration's value of the state that `carry` named `before`."""
        self._slot(before).after.name = after

    def final(self, before: str) -> str:
        """The name, outside the loop, of the last value of the state that `carry` named `before`."""
        return self._slot(before).final

    def stack(self, value: str) -> str:
        """The name, outside the loop, of a matrix's values in all iterations, stacked along a new first axis."""
        whole = self.outer.names.tensor()
        for entry in self.stacked:
            if entry.slice.name == value:
                return entry.whole
        self.stacked.append(Sliced(whole, self._matrix(value)))
        return whole

    def close(self, trips: str, layer: str) -> None:
        """Adds the Loop node to the outer builder. It runs `trips` times, and is named after `layer`."""
        step = declared(self.step, TensorProto.INT64, 0)
        condition = declared(self.outer.names.tensor(), TensorProto.BOOL, 0)
        body = self.builder.graph([step, condition, *self.body_inputs()], [condition, *self.body_outputs()])
        # The condition is optional, but ONNX Runtime's symbolic shape inference fails without it.
        inputs: list[Operand] = [trips, np.array(True), *self.node_inputs()]
        outputs = self.node_outputs()
        self.outer.node("Loop", inputs, len(outputs), layer, body=body)
        self.outer.nodes[-1].output[:] = outputs

    def _slot(self, before: str) -> Carried:
        return next(slot for slot in self.slots if slot.before.name == before)

    def _matrix(self, name: str) -> ValueInfoProto:
        return declared(name, self.dtype, 2)
