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
    name, alpha, beta = activation.name, activation.alpha or 0.0, activation.beta or 0.0
    if name == "Affine":
        return value * alpha + beta
    if name == "HardSigmoid":
        return (value * alpha + beta).through(name)
    if name == "ScaledTanh":
        return (value * beta).through("Tanh") * alpha
    return value.through(name, activation.alpha)


def apply(gate: Gate, x: Value, h: Value, c: Value | None = None) -> Value:
    total = x @ gate.kernel + h @ gate.recurrent + Value.constant(gate.bias, len(gate.bias))
    return total if c is None or gate.peephole is None else total + c * gate.peephole


def guess_activation(value: Value) -> tuple[Activation, Value]:
    """An activation and the argument for which it gives the value."""
    atoms = value.atoms()
    if len(atoms) != 1 or atoms[0].kind in (LEAF, LINEAR) or atoms[0].argument is None:
        return IDENTITY, value
    kind, argument, parameter = atoms[0].kind, atoms[0].argument, atoms[0].tag
    scale = uniform(value.terms.get((atoms[0],), np.zeros(1)))
    if kind == "Tanh" and scale and scale != 1:
        return Activation("ScaledTanh", scale, 1.0), argument
    if kind == "HardSigmoid":
        return Activation(kind, 1.0, 0.0), 1 - argument if scale == -1 else argument
    activation = Activation(kind, parameter if isinstance(parameter, float) else None)
    return activation, -argument if scale == -1 else argument


def guess_gate(argument: Value, x: Atom, h: Atom, c: Value | None = None) -> Gate:
    peephole = None
    if c is not None and c.terms:
        product = max(c.terms, key=len)
        if (weight := argument.terms.get(product)) is not None and weight.ndim == c.terms[product].ndim == 1:
            peephole = weight / c.terms[product]
    return Gate(argument.matrix_of(x), argument.matrix_of(h), argument.offset, peephole)


def leading_scale(value: Value) -> float:
    """The size of the coefficient on the longest product, if it is one number."""
    return abs(uniform(value.terms[max(value.terms, key=len)]) or 1.0) if value.terms else 1.0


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
