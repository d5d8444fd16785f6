"""The RNN operator:

h' = f(x W + h R + b)
"""

from __future__ import annotations

from collections.abc import Iterator

from maskfuse.ir.recurrence import Cell
from maskfuse.match.algebra import Atom, Value
from maskfuse.match.cells.parts import activate, apply, guess_activation, guess_gate


def advance(cell: Cell, x: Value, h: Value) -> Value:
    """The hidden state after one step."""
    return activate(cell.activations[0], apply(cell.gates[0], x, h))


def guesses(new_h: Value, x: Atom, h: Atom) -> Iterator[Cell]:
    """The simple RNN cell that may turn `x` and `h` into `new_h`. The caller proves or drops it."""
    activation, argument = guess_activation(new_h)
    yield Cell("RNN", (guess_gate(argument, x, h),), (activation,))
