"""One step of an unrolled layer that does what a cell predicts, and the tensors that hold its results."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from maskfuse.graph import layout
from maskfuse.graph.view import Tensor
from maskfuse.graph.walk import walk
from maskfuse.ir.recurrence import Emit
from maskfuse.match.algebra import Value
from maskfuse.match.emits import emits_of_start, possible_emits
from maskfuse.match.flat_step import FlatStep
from maskfuse.match.reads import Read


@dataclass(frozen=True)
class ChainStep:
    """A step with the states that go into it, and the values that the cell's equations make of them."""

    # The step's place in the input sequence.
    index: int
    step: FlatStep
    # The hidden state and the cell state before the step. None stands for zeros.
    h: Tensor | None
    c: Tensor | None
    new_h: Value
    new_c: Value | None
    mask: Read | None = None
    # Whether the mask is true at padding.
    inverted: bool = False
    # The tensors that hold the step's output, each with the kinds of output that it is right for at a masked step.
    outputs: dict[Tensor, set[Emit]] = field(default_factory=dict)
    # The tensors that hold an LSTM's new cell state.
    cell_states: list[Tensor] = field(default_factory=list)

    def with_results(self, previous: ChainStep | None) -> ChainStep:
        """A copy that lists the tensors of the step's output and cell state. The first step has no `previous`."""
        outputs = {}
        cell_states = []
        for tensor, found in self.step.computed.items():
            valid = found.at_valid_step(self.inverted)
            masked = found.at_masked_step(self.inverted)
            if found.mask != self.mask or tensor.dims[1:] != (valid.width,) or tensor.dtype != self.step.dtype:
                continue
            if valid.equals(self.new_h):
                emits = self._emits(masked, previous)
                if emits:
                    outputs[tensor] = emits
            elif self.new_c and valid.equals(self.new_c) and self._holds_cell_state(masked):
                cell_states.append(tensor)
        return replace(self, outputs=outputs, cell_states=cell_states)

    def _emits(self, masked: Value, previous: ChainStep | None) -> set[Emit]:
        """The kinds of output that a tensor is right for, given its value at a masked step."""
        is_zero = not masked.terms
        held = _held_tensor(masked)
        repeated: set[Emit] = set()
        if previous and held:
            repeated = previous.outputs.get(held, set())
        elif not previous and (held or is_zero):
            repeated = emits_of_start(held, self.h)
        return possible_emits(self.mask is not None, is_zero, repeated)

    def _holds_cell_state(self, masked: Value) -> bool:
        """Whether a tensor with this value at a masked step keeps the cell state as it was. True without a mask."""
        if not self.mask:
            return True
        if self.c is None:
            return not masked.terms
        return _held_tensor(masked) is self.c

    def valid_outputs(self) -> list[Tensor]:
        """The matrices that hold the step's output wherever the step is valid, whatever they are elsewhere."""
        tensors = []
        for tensor, found in self.step.computed.items():
            fits = tensor.rank == 2 and found.mask in (None, self.mask)
            if fits and found.at_valid_step(self.inverted).equals(self.new_h):
                tensors.append(tensor)
        return tensors

    def dependents(self) -> list[Tensor]:
        """All that the step computes from the chain's own hidden state. No other chain can be made of those."""
        if self.h is None:
            return []
        state = self.step.states[self.h]
        computed = self.step.computed.items()
        return [tensor for tensor, found in computed if state in found.at_valid_step(self.inverted).leaves()]

    def inner_tensors(self) -> set[Tensor]:
        """What the step computes on the way to its results, leaving out mere reshapes."""
        computed = self.step.computed

        def operands(tensor: Tensor) -> list[Tensor]:
            if tensor.node and (tensor in computed or tensor.op == "Concat"):
                return [read.origin for read in tensor.node.reads]
            return []

        results = [tensor.origin for tensor in (*self.outputs, *self.cell_states)]
        inner = [tensor for tensor in walk(results, operands) if tensor.node and tensor in computed]
        return {tensor for tensor in inner if not layout.only_moves_unit_axes(tensor)}


def _held_tensor(value: Value) -> Tensor | None:
    """The earlier tensor that a value is, unchanged. None if the value is anything else."""
    atoms = value.atoms()
    if len(atoms) == 1 and isinstance(atoms[0].tag, Tensor) and value.equals(atoms[0].value):
        return atoms[0].tag
    return None
