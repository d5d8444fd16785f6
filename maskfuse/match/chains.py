"""Links the steps of an unrolled layer into chains.

Each slice of an input sequence is evaluated as a step of its own. Once a cell is recognised in one of them, its
equations predict what the neighbouring steps must compute, and the chain grows for as long as they do. The first
step needs no special pattern: its prediction is made from a zero state, and folds as the exporter's did.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim
from maskfuse.graph.view import Tensor
from maskfuse.ir.recurrence import Cell
from maskfuse.ir.refusal import Refusal
from maskfuse.match import cells
from maskfuse.match.algebra import Atom, Value
from maskfuse.match.branches import Branches
from maskfuse.match.chain_steps import ChainStep
from maskfuse.match.flat_step import FlatStep
from maskfuse.match.landmarks import Landmarks
from maskfuse.match.reads import Read

# A chain may run forward or backward through a sequence.
_EITHER_WAY = (1, -1)


class Chain(NamedTuple):
    """The steps that repeat one cell, in the order that they run."""

    cell: Cell
    steps: list[ChainStep]


class _Seed(NamedTuple):
    """A cell that was recognised in one step, from which a chain may grow."""

    cell: Cell
    # The index of the step before, and the hidden state which that step gives.
    previous_index: int
    hidden: Tensor
    # 1 if the chain runs forward, and -1 if it runs backward.
    stride: int


class UnrolledSteps:
    """The steps over one input sequence, by their index in it."""

    def __init__(self, source: Read, landmarks: Landmarks) -> None:
        self.source = source
        self.landmarks = landmarks
        self.steps: dict[int, FlatStep] = {}
        # For each step, the leaf that stands for its input.
        self.inputs: dict[int, Atom] = {}
        # The tensors that belong to a chain already.
        self.claimed: set[Tensor] = set()
        # Why the first value that is passed from step to step, as a state is, comes from no known cell.
        self.refusal: Refusal | None = None

    def add(self, index: int, step: FlatStep, seeds: dict[Tensor, Branches]) -> None:
        """Evaluates a step, starting from `seeds`, the tensors that hold its input. The step's first leaf is that."""
        self.inputs[index] = step.atoms.known[0]
        step.explore(seeds)
        self.steps[index] = step

    def chains(self) -> Iterator[Chain]:
        """Each chain of two or more steps."""
        for index, step in sorted(self.steps.items()):
            for tensor, found in reversed(step.computed.items()):
                if tensor in self.claimed:
                    continue
                seed = self._seed_at(index, tensor, found)
                if seed is None:
                    continue
                chain_steps = self._grow(seed)
                self._claim(chain_steps)
                if len(chain_steps) > 1:
                    yield Chain(seed.cell, chain_steps)

    def lone_steps(self) -> Iterator[Chain]:
        """The cells over a sequence of one step, whose states come from elsewhere."""
        ((index, step),) = self.steps.items()
        for tensor, found in reversed(step.computed.items()):
            values = [found.true, found.false] if found.mask else [found.true]
            for value in values:
                chain = self._lone_step(index, tensor, value)
                if chain:
                    yield chain

    def _lone_step(self, index: int, tensor: Tensor, value: Value) -> Chain | None:
        """The chain of one step whose output is a tensor with this value, if that is a layer not yet found."""
        if tensor in self.claimed:
            return None
        try:
            cell = cells.recognise(value, self.inputs[index]).cell
            step = self._step_that_gives(cell, index, tensor)
        except Refusal:
            return None
        if step is None:
            return None
        step = step.with_results(previous=None)
        is_new = step.outputs and self.claimed.isdisjoint(step.outputs)
        self._claim([step])
        # One step of a simple RNN is a dense layer with two inputs, unless the caller carries its state.
        if is_new and (cell.kind != "RNN" or _caller_carries_state(step)):
            return Chain(cell, [step])
        return None

    def _claim(self, chain_steps: list[ChainStep]) -> None:
        """Marks the tensors of a finished chain as claimed, so that no other chain uses them."""
        for step in chain_steps:
            self.claimed.update(step.outputs)
            self.claimed.update(step.inner_tensors())
        # Other layers may start from the same state as the first step.
        for step in chain_steps[1:]:
            self.claimed.update(step.dependents())

    def _seed_at(self, index: int, tensor: Tensor, found: Branches) -> _Seed | None:
        """The cell that computes a tensor from this step's input and from the states of a neighbouring step."""
        values = [found.true] if found.true is found.false else [found.true, found.false]
        for value, stride in itertools.product(values, _EITHER_WAY):
            previous = self.steps.get(index - stride)
            states = _states_in(value)
            if not previous or not states or not all(state in previous.computed for state in states):
                continue
            try:
                match = cells.recognise(value, self.inputs[index])
            except Refusal as refusal:
                following = self.steps.get(index + stride)
                if following and tensor in following.states and not self.refusal:
                    self.refusal = refusal
                continue
            if isinstance(match.h.tag, Tensor):
                return _Seed(match.cell, index - stride, match.h.tag, stride)
        return None

    def _grow(self, seed: _Seed) -> list[ChainStep]:
        """The steps of a seed's chain, found by walking back to the first step and from there forward."""
        first = self._first_step(seed)
        chain_steps: list[ChainStep] = []
        step = first.with_results(previous=None) if first else None
        while step:
            chain_steps.append(step)
            step = self._next_step(seed.cell, chain_steps, seed.stride)
        return chain_steps

    def _first_step(self, seed: _Seed) -> ChainStep | None:
        """The earliest step that is reached by following the hidden state back from a seed."""
        first = None
        index = seed.previous_index
        hidden: Tensor | None = seed.hidden
        while hidden is not None and hidden not in self.claimed:
            step = self._step_that_gives(seed.cell, index, hidden)
            if step is None or (first and not _masks_continue(step, first, _EITHER_WAY)):
                break
            first = step
            index -= seed.stride
            hidden = step.h
        return first

    def _next_step(self, cell: Cell, chain_steps: list[ChainStep], stride: int) -> ChainStep | None:
        """The step that continues a chain from the states of its last one, if there is such a step."""
        last = chain_steps[-1]
        index = last.index + stride
        step = self.steps.get(index)
        if step is None:
            return None
        hidden_states = [tensor for tensor, emits in last.outputs.items() if "state" in emits and tensor in step.states]
        cell_states = [tensor for tensor in last.cell_states if tensor in step.states]
        for h, c in _pairs_of_states(cell, hidden_states, cell_states):
            predicted = self._predict(cell, index, h, c)
            masked = _under_next_mask(predicted, chain_steps) if predicted else None
            if masked:
                return masked
        return None

    def _predict(self, cell: Cell, index: int, h: Tensor | None, c: Tensor | None) -> ChainStep | None:
        """What the cell computes at a step from these states. None if they are not as wide as the cell's."""
        step = self.steps[index]
        zeros = Value(cell.hidden_size, {})
        old_h = step.states[h].value if h else zeros
        old_c = step.states[c].value if c else zeros
        if old_h.width != cell.hidden_size or old_c.width != cell.hidden_size:
            return None
        new_h, new_c = cells.advance(cell, self.inputs[index].value, old_h, old_c)
        return ChainStep(index, step, h, c, new_h, new_c)

    def _step_that_gives(self, cell: Cell, index: int, hidden: Tensor) -> ChainStep | None:
        """The step at this index, if the cell's equations make the tensor `hidden` its new hidden state."""
        step = self.steps.get(index)
        if step is None or hidden not in step.computed:
            return None
        found = step.computed[hidden]
        readings = (False, True) if found.mask else (False,)
        for inverted in readings:
            valid = found.at_valid_step(inverted)
            states = _states_in(valid)
            # The first step may start from zeros, which the exporter has folded away.
            choices = [*states, None]
            for h, c in _pairs_of_states(cell, choices, choices):
                if not {h, c}.issuperset(states):
                    continue
                predicted = self._predict(cell, index, h, c)
                if predicted and predicted.new_h.equals(valid):
                    return replace(predicted, mask=found.mask, inverted=inverted)
        return None


def _states_in(value: Value) -> list[Tensor]:
    """The earlier tensors that a value is computed from."""
    return [leaf.tag for leaf in value.leaves() if isinstance(leaf.tag, Tensor)]


def _pairs_of_states(
    cell: Cell, hidden_states: Sequence[Tensor | None], cell_states: Sequence[Tensor | None]
) -> list[tuple[Tensor | None, Tensor | None]]:
    """Each way to choose a hidden state and a cell state. For any cell but an LSTM, the second is always None."""
    if cell.kind == "LSTM":
        return list(itertools.product(hidden_states, cell_states))
    return [(hidden, None) for hidden in hidden_states]


def _under_next_mask(predicted: ChainStep, chain_steps: list[ChainStep]) -> ChainStep | None:
    """A predicted step with its results, under the step of the mask that follows the chain's. None if it has none."""
    last = chain_steps[-1]
    strides = _mask_strides(chain_steps)
    for mask in dict.fromkeys(found.mask for found in predicted.step.computed.values()):
        step = replace(predicted, mask=mask, inverted=last.inverted)
        if _masks_continue(last, step, strides):
            step = step.with_results(previous=last)
            if step.outputs:
                return step
    return None


def _mask_strides(chain_steps: list[ChainStep]) -> Collection[Dim]:
    """The ways in which a chain may go on through its mask. Its last two steps settle that."""
    if len(chain_steps) > 1:
        earlier, later = chain_steps[-2:]
        if earlier.mask and later.mask:
            return (later.mask.index - earlier.mask.index,)
    return _EITHER_WAY


def _masks_continue(earlier: ChainStep, later: ChainStep, strides: Collection[Dim]) -> bool:
    """Whether two steps read positions of one mask that are one of `strides` apart, or both read no mask."""
    if earlier.mask is None or later.mask is None:
        return earlier.mask is later.mask
    is_same_mask = replace(later.mask, index=earlier.mask.index) == earlier.mask
    return is_same_mask and earlier.inverted == later.inverted and later.mask.index - earlier.mask.index in strides


def _caller_carries_state(step: ChainStep) -> bool:
    """Whether the model takes the step's hidden state as an input, and returns the new one."""
    if step.h is None or not layout.is_fed(step.h):
        return False
    return any(tensor in layout.returned_matrices(tensor.scope) for tensor in step.outputs)
