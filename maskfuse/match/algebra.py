"""A normal form for what one step computes, in which every spelling of an equation comes out the same.

A `Value` is a [batch, width] tensor written as a sum of terms. A term is an element-wise product of atoms, times a
constant vector or matrix. An atom is an input, a state, an activation of another value, or an affine map that had to
be kept whole inside a product. Split, Slice, Gemm and bias adds all dissolve into the constants.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from maskfuse.graph.protos import Array
from maskfuse.ir.refusal import Refusal

# Two constants are the same if they differ by no more than float32's rounding, as after an exporter's folding.
ROUNDING = 3e-7
# Biases beyond this are switches rather than learned values, and lend their neighbours no slack.
LARGEST_BIAS = 16.0
# An LSTM with peepholes and coupled gates has five terms of degree three.
MAX_TERMS, MAX_DEGREE = 32, 6
LEAF, LINEAR = "leaf", "linear"


@dataclass(eq=False, repr=False)
class Atom:
    table: Atoms
    serial: int
    kind: str
    width: int
    argument: Value | None = None
    # What a leaf stands for, or an activation's parameter.
    tag: Hashable = None
    # How many atoms lie one inside the other in it, itself included.
    depth: int = 1

    @property
    def value(self) -> Value:
        if self.kind == LINEAR and self.argument:
            return self.argument
        return Value(self.width, {(self,): np.ones(self.width)})


Product = tuple[Atom, ...]


@dataclass
class Atoms:
    """Makes equal atoms the same object, so that like terms combine."""

    known: list[Atom] = field(default_factory=list)

    def find(self, kind: str, argument: Value | None, tag: Hashable = None) -> Atom | None:
        for atom in self.known:
            same = atom.kind == kind and atom.tag == tag
            if same and (argument is None or (atom.argument is not None and atom.argument.equals(argument))):
                return atom
        return None

    def atom(self, kind: str, width: int, argument: Value | None, tag: Hashable = None) -> Atom:
        if not (atom := self.find(kind, argument, tag)):
            depth = 1 + argument.depth if argument else 1
            atom = Atom(self, len(self.known), kind, width, argument, tag, depth)
            self.known.append(atom)
        return atom

    def leaf(self, tag: Hashable, width: int) -> Atom:
        return self.atom(LEAF, width, None, tag)


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    width: int
    terms: dict[Product, Array]
    # Set if the value is `clip(argument, low, high)`, so that a Min after a Max reads as one clip.
    clipped: tuple[Value, float, float] | None = None

    @staticmethod
    def constant(value: float | Array, width: int) -> Value:
        offset = np.full(width, value, np.float64)
        return Value(width, {(): offset} if offset.any() else {})

    @property
    def is_constant(self) -> bool:
        return not any(self.terms)

    @property
    def offset(self) -> Array:
        return self.terms[()] if () in self.terms else np.zeros(self.width)

    @property
    def scalar(self) -> float | None:
        return uniform(self.offset) if self.is_constant else None

    @property
    def depth(self) -> int:
        return max((atom.depth for atom in self.atoms()), default=0)

    def __add__(self, other: Value | float) -> Value:
        other = other if isinstance(other, Value) else Value.constant(other, self.width)
        if not other.terms or not self.terms:
            return self if self.terms else other
        return _sum(self.width, [*self.terms.items(), *other.terms.items()])

    def __neg__(self) -> Value:
        return self * -1.0

    def __sub__(self, other: Value | float) -> Value:
        return self + -other

    def __rsub__(self, other: float) -> Value:
        return -self + other

    def __mul__(self, other: Value | float | Array) -> Value:
        if not isinstance(other, Value):
            if (other == 1).all() if isinstance(other, np.ndarray) else other == 1:
                return self
            return _sum(self.width, [(product, weight * other) for product, weight in self.terms.items()])
        if not other.terms or not self.terms:
            return other if self.terms else self
        if other.is_constant or self.is_constant:
            return self * other.offset if other.is_constant else other * self.offset
        pairs = itertools.product(self._factors(), other._factors())
        return from_products(self.width, [((*p, *q), v * w) for (p, v), (q, w) in pairs])

    def __matmul__(self, matrix: Array) -> Value:
        terms = [(p, w @ matrix if w.ndim == 2 or not p else _rows_scaled(matrix, w)) for p, w in self.terms.items()]
        return _sum(matrix.shape[1], terms)

    def _factors(self) -> list[tuple[Product, Array]]:
        """The terms with vector weights only: all matrix terms and the offset are wrapped as one atom."""
        affine = {p: w for p, w in self.terms.items() if w.ndim == 2 or not p}
        if not any(affine):
            return list(self.terms.items())
        whole = self.table.atom(LINEAR, self.width, Value(self.width, affine))
        return [((whole,), np.ones(self.width)), *((p, w) for p, w in self.terms.items() if p not in affine)]

    @property
    def table(self) -> Atoms:
        if self.is_constant:
            raise Refusal("equation", "a gate of the cell depends on neither the input nor the state")
        return next(product for product in self.terms if product)[0].table

    def through(self, kind: str, parameter: float | None = None) -> Value:
        """This value after an activation. HardSigmoid here is `clip(x, 0, 1)`: its slope is part of the argument."""
        # The complement of a gate is a gate too. Coupled LSTM gates and flipped GRU updates rely on that.
        if kind in ("Sigmoid", "HardSigmoid") and not self.table.find(kind, self):
            complement = self.table.find(kind, -self if kind == "Sigmoid" else 1 - self)
            if complement:
                return 1 - complement.value
        return self.table.atom(kind, self.width, self, parameter).value

    def clip(self, low: float, high: float) -> Value:
        argument = self
        if self.clipped:
            argument, inner_low, inner_high = self.clipped
            low = max(low, inner_low)
            high = min(high, inner_high)
        if not low < high or (np.isinf(low) and np.isinf(high)):
            raise Refusal("activation", "a clip in the cell has no native form")
        if np.isinf(high):
            result = (argument - low).through("Relu") + low
        elif np.isinf(low):
            result = high - (high - argument).through("Relu")
        else:
            result = ((argument - low) * (1 / (high - low))).through("HardSigmoid") * (high - low) + low
        return Value(self.width, result.terms, (argument, low, high))

    def columns(self, chosen: slice) -> Value:
        cuts: dict[Atom, Value] = {}
        for atom in self._nested(past_matrices=False):
            if atom.argument is None:
                cuts[atom] = atom.value @ np.eye(atom.width)[:, chosen]
                continue
            inner = atom.argument._columns_from(cuts, chosen)
            if atom.kind == LINEAR:
                cuts[atom] = inner
            else:
                cuts[atom] = atom.table.atom(atom.kind, inner.width, inner, atom.tag).value
        return self._columns_from(cuts, chosen)

    def _columns_from(self, cuts: dict[Atom, Value], chosen: slice) -> Value:
        """`cuts` has the chosen columns of each atom that no matrix multiplies."""
        width = len(range(self.width)[chosen])
        result = Value(width, {})
        for product, weight in self.terms.items():
            if weight.ndim == 2 or not product:
                result += Value(width, {product: weight[..., chosen]})
                continue
            part = Value.constant(weight[chosen], width)
            for atom in product:
                part *= cuts[atom]
            result += part
        return result

    def rounded(self, dtype: np.dtype[np.generic]) -> Value:
        """With coefficients that round to 1 made exactly 1, as in `6 * clip(...) * (1 / 6)`."""
        ones = {p: np.sign(w) for p, w in self.terms.items() if p and w.ndim == 1 and (abs(w.astype(dtype)) == 1).all()}
        return Value(self.width, self.terms | ones, self.clipped)

    def equals(self, other: Value) -> bool:
        if self is other:
            return True
        products = self.terms.keys() - {()}
        if self.width != other.width or products != other.terms.keys() - {()}:
            return False
        same_terms = all(_close(self.terms[product], other.terms[product]) for product in products)
        return same_terms and _close(self.offset, other.offset, floor=bool(products))

    def divided_by(self, atom: Atom) -> tuple[Value, Value]:
        """`(quotient, rest)` such that this is `quotient * atom + rest`."""
        inside = {p: w for p, w in self.terms.items() if atom in p and w.ndim == 1}
        quotient = [(p[: p.index(atom)] + p[p.index(atom) + 1 :], w) for p, w in inside.items()]
        rest = {p: w for p, w in self.terms.items() if p not in inside}
        return from_products(self.width, quotient), Value(self.width, rest)

    def matrix_of(self, atom: Atom) -> Array:
        """The matrix that the atom alone is multiplied by."""
        return _as_matrix(self.terms.get((atom,), np.zeros((atom.width, self.width))))

    def atoms(self) -> list[Atom]:
        """The atoms of the terms, without those inside them."""
        return list(dict.fromkeys(atom for product in self.terms for atom in product))

    def leaves(self) -> list[Atom]:
        return [atom for atom in self._nested(past_matrices=True) if atom.kind == LEAF]

    def _nested(self, past_matrices: bool) -> list[Atom]:
        """Its atoms at any depth, each once, and each after those inside it."""
        found: set[Atom] = set()
        pending = [self]
        while pending:
            for product, weight in pending.pop().terms.items():
                if weight.ndim == 2 and not past_matrices:
                    continue
                new = set(product) - found
                found |= new
                pending += [atom.argument for atom in new if atom.argument]
        return sorted(found, key=lambda atom: atom.serial)


def uniform(weight: Array) -> float | None:
    return float(weight[0]) if weight.ndim == 1 and weight.size and (weight == weight[0]).all() else None


def from_products(width: int, terms: list[tuple[Product, Array]]) -> Value:
    """The sum of products with vector weights. An affine map that stands alone is unwrapped again."""
    flat: list[tuple[Product, Array]] = []
    for product, weight in terms:
        if len(product) == 1 and product[0].kind == LINEAR:
            flat.extend((product[0].value * weight).terms.items())
        else:
            flat.append((_ordered(product), weight))
    return _sum(width, flat)


def _sum(width: int, terms: list[tuple[Product, Array]]) -> Value:
    total: dict[Product, Array] = {}
    for product, weight in terms:
        if len(product) > 1:
            product, weight = _absorbed(product, weight)
        if (other := total.get(product)) is not None:
            weight = weight + other if weight.ndim == other.ndim else _as_matrix(weight) + _as_matrix(other)
        total[product] = weight
    if len(total) > MAX_TERMS or max(map(len, total), default=0) > MAX_DEGREE:
        raise Refusal("equation", "the cell computes more than an LSTM, a GRU or a simple RNN does")
    # Looking at one element first spares a pass over a matrix.
    return Value(width, {p: w for p, w in total.items() if w.size and (w.flat[0] or w.any())})


def _absorbed(product: Product, weight: Array) -> tuple[Product, Array]:
    """An affine factor takes the product's coefficient, so that `2 * r * (h @ R)` equals `r * (h @ 2R)`."""
    linear = next((atom for atom in product if atom.kind == LINEAR), None)
    if linear is None or weight.ndim == 2 or (weight == 1).all() or not weight.any():
        return product, weight
    scaled = linear.table.atom(LINEAR, linear.width, linear.value * weight)
    at = product.index(linear)
    return _ordered((*product[:at], scaled, *product[at + 1 :])), np.ones(linear.width)


def _ordered(product: Product) -> Product:
    return tuple(sorted(product, key=lambda atom: atom.serial))


def _as_matrix(weight: Array) -> Array:
    return weight if weight.ndim == 2 else np.diag(weight)


def _rows_scaled(matrix: Array, scale: Array) -> Array:
    return matrix if (scale == 1).all() else scale[:, None] * matrix


def _close(a: Array, b: Array, floor: bool = False) -> bool:
    """With `floor`, small elements may also differ by the rounding of large ones: sums of biases cancel."""
    if a.ndim != b.ndim:
        a = _as_matrix(a)
        b = _as_matrix(b)
    if a is b:
        return True
    if not floor and abs(a.item(0) - b.item(0)) > ROUNDING * abs(a.item(0)):
        return False  # most comparisons end here, without a pass over a matrix
    if (a == b).all():
        return True
    size = np.maximum(np.abs(a), min(np.abs(a).max(), LARGEST_BIAS)) if floor else np.abs(a)
    return bool((np.abs(a - b) <= ROUNDING * size).all())
