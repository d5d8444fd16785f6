"""The GRU operator, with gates in the order z, r, h:

z  = f(x Wz + h Rz + bz)
r  = f(x Wr + h Rr + br)
n  = g(x Wh + (r * h) Rh + bh)          reset before the product
n  = g(x Wh + r * (h Rh + Rbh) + bh)    reset after it: Keras' reset_after, ONNX's linear_before_reset
h' = z * h + (1 - z) * n
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from maskfuse.graph.protos import Array
from maskfuse.ir.recurrence import Cell, Gate
from maskfuse.match.algebra import Atom, Value
from maskfuse.match.cells.parts import activate, apply, guess_activation, guess_complemented, guess_factors, guess_gate


def advance(cell: Cell, x: Value, h: Value) -> Value:
    """The hidden state after one step, by the equations above."""
    update, reset, candidate = cell.gates
    gate, squash = cell.activations
    z = activate(gate, apply(update, x, h))
    r = activate(gate, apply(reset, x, h))
    if cell.reset_bias is None:
        remembered = (r * h) @ candidate.recurrent
    else:
        remembered = r * (h @ candidate.recurrent + Value.constant(cell.reset_bias, h.width))
    n = activate(squash, x @ candidate.kernel + remembered + Value.constant(candidate.bias, h.width))
    return z * h + (1 - z) * n


def guesses(new_h: Value, x: Atom, h: Atom) -> Iterator[Cell]:
    """The GRU cells that may turn the input `x` and the state `h` into `new_h`. The caller proves or drops each."""
    # new_h = z * h + renewed, where renewed = (1 - z) * n
    z, renewed = new_h.divided_by(h)
    if z.is_constant:
        return
    gate, update = guess_activation(z)
    signals = (signal for _, signal in guess_factors(renewed))
    for n in itertools.chain(signals, guess_complemented(renewed, z)):
        squash, argument = guess_activation(n)
        for r, recurrent, reset_bias in _resets(argument, h):
            gate_r, reset = guess_activation(r)
            if gate_r == gate:
                candidate = Gate(argument.matrix_of(x), recurrent, argument.offset)
                gates = (guess_gate(update, x, h), guess_gate(reset, x, h), candidate)
                yield Cell("GRU", gates, (gate, squash), reset_bias)


def _resets(argument: Value, h: Atom) -> Iterator[tuple[Value, Array, Array | None]]:
    """Guesses, from the candidate's argument: the reset gate, its matrix, and its bias if it follows the product."""
    for product, weight in argument.terms.items():
        if len(product) != 2:
            continue
        for r, other in itertools.permutations(product):
            if weight.ndim == 2 and other is h:
                yield r.value, weight, None
            elif weight.ndim == 1:
                inner = other.value * weight
                yield r.value, inner.matrix_of(h), inner.offset
