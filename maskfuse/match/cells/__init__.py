"""Recognises a cell: guess its parts, rebuild the operator's equations from them, and compare."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from maskfuse.ir.recurrence import Cell
from maskfuse.ir.refusal import Refusal
from maskfuse.match.algebra import LEAF, LINEAR, Atom, Value
from maskfuse.match.cells import gru, lstm, rnn


@dataclass(frozen=True)
class CellMatch:
    """A proved cell, with the leaves of its hidden state and cell state, and the values that a step makes of them."""

    cell: Cell
    h: Atom
    c: Atom | None
    new_h: Value
    new_c: Value | None


def advance(cell: Cell, x: Value, h: Value, c: Value | None) -> tuple[Value, Value | None]:
    """The next hidden state and, for an LSTM, the next cell state. A cell state of None is zero."""
    if cell.kind == "LSTM":
        return lstm.advance(cell, x, h, c or Value(h.width, {}))
    if cell.kind == "GRU":
        return gru.advance(cell, x, h), None
    return rnn.advance(cell, x, h), None


def recognise(new_h: Value, x: Atom, projected: Atom | None = None) -> CellMatch:
    """The cell that computes `new_h` from `x` and its other leaves, or a Refusal. `projected` may have any width."""
    leaves = new_h.leaves()
    states = [leaf for leaf in leaves if leaf is not x]
    if x in leaves and all(state.width == new_h.width or state is projected for state in states):
        for cell, h, c in _guesses(new_h, x, states):
            rebuilt, new_c = advance(cell, x.value, h.value, c.value if c else None)
            if rebuilt.equals(new_h):
                return CellMatch(cell, h, c, new_h, new_c)
    raise _diagnose(new_h, states)


def _guesses(new_h: Value, x: Atom, states: list[Atom]) -> Iterator[tuple[Cell, Atom, Atom | None]]:
    """The cells that may compute `new_h`, each with the leaves that it takes for its hidden state and cell state."""
    if len(states) == 1:
        for cell in itertools.chain(rnn.guesses(new_h, x, states[0]), gru.guesses(new_h, x, states[0])):
            yield cell, states[0], None
    elif len(states) == 2:
        for h, c in itertools.permutations(states):
            for cell in lstm.guesses(new_h, x, h, c):
                yield cell, h, c


def _diagnose(new_h: Value, states: list[Atom]) -> Refusal:
    """Names the likeliest way in which a step differs from a known cell. It only words the refusal."""
    if _scales_an_activation(new_h):
        return Refusal("activation", "a scaled or clipped activation, such as relu6, has no native form")
    ends_in_a_matrix = any(weight.ndim == 2 for weight in new_h.terms.values())
    if ends_in_a_matrix or any(state.width != new_h.width for state in states):
        return Refusal("equation", "the cell projects its output, which no native operator does")
    if len(states) > 2:
        return Refusal("equation", f"the cell mixes {len(states)} states, and an LSTM has only two")
    if len(states) == 2:
        return _diagnose_lstm(new_h)
    return Refusal("equation", "the state update has a term that neither GRU nor a simple RNN computes")


def _diagnose_lstm(new_h: Value) -> Refusal:
    """Names the likeliest way in which a step with two states differs from an LSTM's."""
    # One of these is the new cell state.
    arguments = [atom.argument for atom in new_h.atoms() if atom.argument]
    for argument in arguments:
        if any(_is_clipped_product(atom) for atom in argument.atoms()):
            return Refusal("equation", "the cell clips its cell state, where the native LSTM can only clip its gates")
    if any(len(argument.terms) > 2 and _has_product(argument) for argument in arguments):
        return Refusal("equation", "the cell state has a term that LSTM does not compute")
    return Refusal("equation", "the cell has two states, but its gates are not those of an LSTM")


def _scales_an_activation(value: Value) -> bool:
    """Whether a term with an activation in it has a factor other than 1 or -1."""
    for product, weight in value.terms.items():
        has_activation = any(atom.kind not in (LEAF, LINEAR) for atom in product)
        if has_activation and weight.ndim == 1 and (abs(weight) != 1).any():
            return True
    return False


def _is_clipped_product(atom: Atom) -> bool:
    """Whether an atom clips a product of values, at both ends or at one."""
    is_clip = atom.kind == "HardSigmoid" or atom.kind == "Relu"
    return is_clip and atom.argument is not None and _has_product(atom.argument)


def _has_product(value: Value) -> bool:
    """Whether some term multiplies two or more atoms."""
    return any(len(product) > 1 for product in value.terms)
