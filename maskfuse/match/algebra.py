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

from maskfuse.graph.operators import SIGMOIDS
from maskfuse.graph.protos import Array
from maskfuse.ir.refusal import Refusal

# Two constants are the same if they differ by no more than float32's rounding, as after an exporter's folding.
ROUNDING = 3e-7
# Biases beyond this are switches rather than learned values, and lend their neighbours no slack.
LARGEST_BIAS = 16.0
# An LSTM with peepholes and coupled gates has five terms of degree three.
MAX_TERMS = 32
MAX_DEGREE = 6
# The kinds of atom that are no activation: an input or a state, and an affine map that is kept whole.
LEAF = "leaf"
LINEAR = "linear"


@dataclass(eq=False, repr=False)
class Atom:
    """A factor that the algebra does not take apart: a leaf, an activation of `argument`, or `argument` itself."""

    table: Atoms
    serial: int
    kind: str
    width: int
    argument: Value | None = None
    # What a leaf stands for, or an activation's parameter.
    tag: Hashable = None
    # The length of the longest chain of atoms, one inside the other, that starts with this one.
    depth: int = 1

    @property
    def value(self) -> Value:
        """This atom as a value. An affine map is unwrapped again."""
        if self.kind == LINEAR and self.argument:
            return self.argument
        return Value(self.width, {(self,): np.ones(self.width)})


Product = tuple[Atom, ...]


@dataclass
class Atoms:
    """Makes equal atoms the same object, so that like terms combine."""

    known: list[Atom] = field(default_factory=list)

    def find(self, kind: str, argument: Value | None, tag: Hashable = None) -> Atom | None:
        """The known atom of this kind and tag whose argument equals the given one, if there is one."""
        for atom in self.known:
            if atom.kind != kind or atom.tag != tag:
                continue
            if argument is None or (atom.argument is not None and atom.argument.equals(argument)):
                return atom
        return None

    def atom(self, kind: str, width: int, argument: Value | None, tag: Hashable = None) -> Atom:
        """The atom with these parts. It is made only if no equal one is known."""
        atom = self.find(kind, argument, tag)
        if atom is None:
            depth = 1 + argument.depth if argument else 1
            atom = Atom(self, len(self.known), kind, width, argument, tag, depth)
            self.known.append(atom)
        return atom

    def leaf(self, tag: Hashable, width: int) -> Atom:
        """The atom for an input or a state, which `tag` tells from the others."""
        return self.atom(LEAF, width, None, tag)


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A sum of terms. Each maps a product of atoms to its weight: a vector that scales it, or a matrix to multiply by.

    The empty product holds the constant offset. A value without terms is zero.
    """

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
        """Whether no term has an atom."""
        return not any(self.terms)

    @property
    def offset(self) -> Array:
        """The constant term, with one number for each column."""
        return self.terms[()] if () in self.terms else np.zeros(self.width)

    @property
    def scalar(self) -> float | None:
        """The one number that a constant value is in every column. None for any other value."""
        return uniform(self.offset) if self.is_constant else None

    @property
    def depth(self) -> int:
        return max((atom.depth for atom in self.atoms()), default=0)

    def __add__(self, other: Value | float) -> Value:
        """The element-wise sum. A number is added to every element."""
        if not isinstance(other, Value):
            other = Value.constant(other, self.width)
        if not self.terms:
            return other
        if not other.terms:
            return self
        return _sum(self.width, [*self.terms.items(), *other.terms.items()])

    def __neg__(self) -> Value:
        return self * -1.0

    def __sub__(self, other: Value | float) -> Value:
        return self + -other

    def __rsub__(self, other: float) -> Value:
        return -self + other

    def __mul__(self, other: Value | float | Array) -> Value:
        """The element-wise product with another value, a number or a constant vector."""
        if not isinstance(other, Value):
            return self._scaled(other)
        if not self.terms:
            return self
        if not other.terms:
            return other
        if other.is_constant:
            return self._scaled(other.offset)
        if self.is_constant:
            return other._scaled(self.offset)
        terms = []
        for (left, left_weight), (right, right_weight) in itertools.product(self._factors(), other._factors()):
            terms.append((left + right, left_weight * right_weight))
        return from_products(self.width, terms)

    def _scaled(self, factor: float | Array) -> Value:
        """This value times a number, or times one number for each column."""
        is_one = (factor == 1).all() if isinstance(factor, np.ndarray) else factor == 1
        if is_one:
            return self
        return _sum(self.width, [(product, weight * factor) for product, weight in self.terms.items()])

    def __matmul__(self, matrix: Array) -> Value:
        """The product with a constant matrix, which is folded into the weight of each term."""
        terms = []
        for product, weight in self.terms.items():
            if weight.ndim == 2 or not product:
                terms.append((product, weight @ matrix))
            else:
                terms.append((product, _rows_scaled(matrix, weight)))
        return _sum(matrix.shape[1], terms)

    def _factors(self) -> list[tuple[Product, Array]]:
        """The terms with vector weights only: all matrix terms and the offset are wrapped as one atom."""
        affine = {product: weight for product, weight in self.terms.items() if weight.ndim == 2 or not product}
        has_matrix = any(affine)
        if not has_matrix:
            return list(self.terms.items())
        whole = self.table.atom(LINEAR, self.width, Value(self.width, affine))
        others = [(product, weight) for product, weight in self.terms.items() if product not in affine]
        return [((whole,), np.ones(self.width)), *others]

    @property
    def table(self) -> Atoms:
        """The table that this value's atoms are in. Raises for a constant, which has none."""
        if self.is_constant:
            raise Refusal("equation", "a gate of the cell depends on neither the input nor the state")
        return next(product for product in self.terms if product)[0].table

    def through(self, kind: str, parameter: float | None = None) -> Value:
        """This value after an activation. HardSigmoid here is `clip(x, 0, 1)`: its slope is part of the argument."""
        # The complement of a gate is a gate too. Coupled LSTM gates and flipped GRU updates rely on that.
        if kind in SIGMOIDS and not self.table.find(kind, self):
            complement = self.table.find(kind, -self if kind == "Sigmoid" else 1 - self)
            if complement:
                return 1 - complement.value
        return self.table.atom(kind, self.width, self, parameter).value

    def clip(self, low: float, high: float) -> Value:
        """This value clipped to the range, written as a Relu if one end is open, and else as a HardSigmoid."""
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
        """The chosen columns of this value. The cut goes through activations and products, down to the matrices."""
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
        """The chosen columns of this value, given in `cuts` those of each atom that no matrix multiplies."""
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
        terms = dict(self.terms)
        for product, weight in self.terms.items():
            if product and weight.ndim == 1 and (abs(weight.astype(dtype)) == 1).all():
                terms[product] = np.sign(weight)
        return Value(self.width, terms, self.clipped)

    def equals(self, other: Value) -> bool:
        """Whether two values have the same terms, with weights that differ by no more than rounding."""
        if self is other:
            return True
        products = self.terms.keys() - {()}
        if self.width != other.width or products != other.terms.keys() - {()}:
            return False
        same_terms = all(_close(self.terms[product], other.terms[product]) for product in products)
        return same_terms and _close(self.offset, other.offset, floor=bool(products))

    def divided_by(self, atom: Atom) -> tuple[Value, Value]:
        """`(quotient, rest)` such that this is `quotient * atom + rest`."""
        quotient = []
        rest = {}
        for product, weight in self.terms.items():
            if atom in product and weight.ndim == 1:
                at = product.index(atom)
                quotient.append((product[:at] + product[at + 1 :], weight))
            else:
                rest[product] = weight
        return from_products(self.width, quotient), Value(self.width, rest)

    def matrix_of(self, atom: Atom) -> Array:
        """The matrix that the atom alone is multiplied by."""
        return _as_matrix(self.terms.get((atom,), np.zeros((atom.width, self.width))))

    def atoms(self) -> list[Atom]:
        """The atoms of the terms, without those inside them."""
        return list(dict.fromkeys(atom for product in self.terms for atom in product))

    def leaves(self) -> list[Atom]:
        """The inputs and states that this value is computed from, at any depth."""
        return [atom for atom in self._nested(past_matrices=True) if atom.kind == LEAF]

    def _nested(self, past_matrices: bool) -> list[Atom]:
        """The atoms at any depth, each after those inside it. Those that a matrix multiplies need `past_matrices`."""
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
    """The one number in a vector whose elements are all equal. None for any other array."""
    if weight.ndim == 1 and weight.size and (weight == weight[0]).all():
        return float(weight[0])
    return None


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
    """Adds up like terms, and drops those that come to zero. Raises if the sum is larger than any known cell's."""
    total: dict[Product, Array] = {}
    for product, weight in terms:
        if len(product) > 1:
            product, weight = _absorbed(product, weight)
        other = total.get(product)
        if other is not None:
            weight = weight + other if weight.ndim == other.ndim else _as_matrix(weight) + _as_matrix(other)
        total[product] = weight
    if len(total) > MAX_TERMS or max(map(len, total), default=0) > MAX_DEGREE:
        raise Refusal("equation", "the cell computes more than an LSTM, a GRU or a simple RNN does")
    return Value(width, {product: weight for product, weight in total.items() if not _is_zero(weight)})


def _is_zero(weight: Array) -> bool:
    # Looking at one element first spares a pass over a matrix.
    return weight.size == 0 or (weight.flat[0] == 0 and not weight.any())


def _absorbed(product: Product, weight: Array) -> tuple[Product, Array]:
    """Moves a term's coefficient into its affine factor, so that `2 * r * (h @ R)` equals `r * (h @ 2R)`."""
    linear = next((atom for atom in product if atom.kind == LINEAR), None)
    if linear is None or weight.ndim == 2 or (weight == 1).all() or not weight.any():
        return product, weight
    scaled = linear.table.atom(LINEAR, linear.width, linear.value * weight)
    at = product.index(linear)
    return _ordered((*product[:at], scaled, *product[at + 1 :])), np.ones(linear.width)


def _ordered(product: Product) -> Product:
    """A product with its atoms in the order that they were made, so that equal products are equal tuples."""
    return tuple(sorted(product, key=lambda atom: atom.serial))


def _as_matrix(weight: Array) -> Array:
    """A weight as a matrix. A vector that scales each column is a diagonal one."""
    return weight if weight.ndim == 2 else np.diag(weight)


def _rows_scaled(matrix: Array, scale: Array) -> Array:
    """`diag(scale) @ matrix`, without a copy if the scale is all ones."""
    return matrix if (scale == 1).all() else scale[:, None] * matrix


def _close(a: Array, b: Array, floor: bool = False) -> bool:
    """Whether two weights differ by no more than rounding.

    With `floor`, small elements may also differ by the rounding of large ones, since sums of biases cancel.
    """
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
