"""The LSTM operator, with gates in the order i, o, f, c:

    i  = f(x Wi + h Ri + Pi * c + bi)
    f' = f(x Wf + h Rf + Pf * c + bf)
    c' = f' * c + i * g(x Wc + h Rc + bc)
    o  = f(x Wo + h Ro + Po * c' + bo)
    h' = o * h(c')

Coupled gates need no attribute: `1 - f'` is a gate of its own, with the weights negated.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from maskfuse.ir.recurrence import Activation, Cell
from maskfuse.match.algebra import Atom, Value, uniform
from maskfuse.match.cells.parts import (
    activate,
    apply,
    guess_activation,
    guess_complemented,
    guess_factors,
    guess_gate,
    leading_scale,
)


def advance(cell: Cell, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
    """The hidden state and the cell state after one step, by the equations above."""
    into, out, forget, candidate = cell.gates
    gate, squash_in, squash_out = cell.activations
    admitted = activate(gate, apply(into, x, h, c)) * activate(squash_in, apply(candidate, x, h))
    new_c = activate(gate, apply(forget, x, h, c)) * c + admitted
    return activate(gate, apply(out, x, h, new_c)) * activate(squash_out, new_c), new_c


def guesses(new_h: Value, x: Atom, h: Atom, c: Atom) -> Iterator[Cell]:
    """The LSTM cells that may turn `x`, `h` and `c` into `new_h`. The caller proves or drops each."""
    # new_h = out * squashed(new_c), where new_c = forget * c + admitted, and admitted = into * candidate
    for out, squashed in guess_factors(new_h):
        squash_out, new_c = _unsquash(squashed, c)
        forget, admitted = new_c.divided_by(c)
        if not forget.terms:
            continue
        coupled = ((1 - forget, candidate) for candidate in guess_complemented(admitted, forget))
        for into, candidate in itertools.chain(guess_factors(admitted), coupled):
            gate, i = guess_activation(into)
            gate_o, o = guess_activation(out)
            gate_f, f = guess_activation(forget)
            squash_in, g = guess_activation(candidate)
            if gate == gate_o == gate_f:
                peeped = (guess_gate(i, x, h, c.value), guess_gate(o, x, h, new_c), guess_gate(f, x, h, c.value))
                yield Cell("LSTM", (*peeped, guess_gate(g, x, h)), (gate, squash_in, squash_out))


def _unsquash(squashed: Value, c: Atom) -> tuple[Activation, Value]:
    """Splits `activation(new_c)` into the two. There are no weights to fold a slope into, so it becomes a parameter."""
    activation, argument = guess_activation(squashed)
    terms_with_c = {product: weight for product, weight in argument.terms.items() if c in product}
    slope = leading_scale(Value(argument.width, terms_with_c))
    if activation.name == "HardSigmoid":
        shift = uniform(argument.offset) or 0.0
        return Activation("HardSigmoid", slope, shift), (argument - shift) * (1 / slope)
    if activation.name.endswith("Tanh") and slope != 1:
        return Activation("ScaledTanh", activation.alpha or 1.0, slope), argument * (1 / slope)
    return activation, argument
