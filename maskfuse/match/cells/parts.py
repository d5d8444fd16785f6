"""What the cells share: activations, gates, and ways to guess them from a value.

A guess may be wrong. Each cell proves its guess by rebuilding the operator's equations from it.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from maskfuse.ir.recurrence import Activation, Gate
from maskfuse.match.algebra import LEAF, LINEAR, Atom, Value, uniform

IDENTITY = Activation("Affine", 1.0, 0.0)


def activate(activation: Activation, value: Value) -> Value:
    """A value after an activation."""
    name = activation.name
    alpha = activation.alpha or 0.0
    beta = activation.beta or 0.0
    if name == "Affine":
        return value * alpha + beta
    if name == "HardSigmoid":
        return (value * alpha + beta).through(name)
    if name == "ScaledTanh":
        return (value * beta).through("Tanh") * alpha
    return value.through(name, activation.alpha)


def apply(gate: Gate, x: Value, h: Value, c: Value | None = None) -> Value:
    """What goes into a gate's activation: `x @ kernel + h @ recurrent + bias`, and `c * peephole` if it has one."""
    total = x @ gate.kernel + h @ gate.recurrent + Value.constant(gate.bias, len(gate.bias))
    if c is None or gate.peephole is None:
        return total
    return total + c * gate.peephole


def guess_activation(value: Value) -> tuple[Activation, Value]:
    """An activation and the argument for which it gives the value. If none is found, that is the identity."""
    atoms = value.atoms()
    if len(atoms) != 1 or atoms[0].kind in (LEAF, LINEAR) or atoms[0].argument is None:
        return IDENTITY, value
    kind = atoms[0].kind
    argument = atoms[0].argument
    parameter = atoms[0].tag
    scale = uniform(value.terms.get((atoms[0],), np.zeros(1)))
    if kind == "Tanh" and scale and scale != 1:
        return Activation("ScaledTanh", scale, 1.0), argument
    # The algebra writes a gate as `1 - f(a)` if it knows the complement. That is `f(-a)`, or `f(1 - a)` for a clip.
    is_complement = scale == -1
    if kind == "HardSigmoid":
        return Activation(kind, 1.0, 0.0), (1 - argument if is_complement else argument)
    activation = Activation(kind, parameter if isinstance(parameter, float) else None)
    return activation, (-argument if is_complement else argument)


def guess_gate(argument: Value, x: Atom, h: Atom, c: Value | None = None) -> Gate:
    """Reads a gate's weights off the value that goes into its activation. With a cell state `c`, also its peephole."""
    peephole = None
    if c is not None and c.terms:
        product = max(c.terms, key=len)
        weight = argument.terms.get(product)
        if weight is not None and weight.ndim == c.terms[product].ndim == 1:
            peephole = weight / c.terms[product]
    return Gate(argument.matrix_of(x), argument.matrix_of(h), argument.offset, peephole)


def leading_scale(value: Value) -> float:
    """The magnitude of the coefficient on the longest product, if that is one number, and else 1."""
    if not value.terms:
        return 1.0
    longest = max(value.terms, key=len)
    return abs(uniform(value.terms[longest]) or 1.0)


def guess_complemented(value: Value, gate: Value) -> Iterator[Value]:
    """Sums n for which the value may be `(1 - gate) * n`. A linear activation leaves no atom to factor out."""
    for atom in gate.atoms():
        yield from value.divided_by(atom)


def guess_factors(value: Value) -> Iterator[tuple[Value, Value]]:
    """Pairs `(gate, signal)` whose product is the value."""
    scale = leading_scale(value)
    for atom in value.atoms():
        quotient, rest = value.divided_by(atom)
        if not rest.terms:
            yield quotient * (1 / scale), atom.value * scale
            yield atom.value, quotient
