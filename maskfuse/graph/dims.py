"""Integers that are only known at run time, such as `batch` or `steps - 1 - i`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from maskfuse.graph.view import Scope, Tensor

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Symbol:
    """An unknown: an axis' size, a one-element tensor's value (no axis), or a loop's iteration (no tensor)."""

    scope: Scope
    tensor: Tensor | None = None
    axis: int | None = None
    serial: int = field(default_factory=lambda: next(_serials))


@dataclass(frozen=True)
class Broadcast:
    """The common size of axes that are each either that size or 1."""

    members: frozenset[Symbol]

    @property
    def serial(self) -> int:
        return -1 - min(member.serial for member in self.members)


Unknown = Symbol | Broadcast


@dataclass(frozen=True)
class Linear:
    """A constant plus whole multiples of unknowns. Arithmetic gives a plain int when they cancel."""

    terms: frozenset[tuple[Unknown, int]]
    constant: int = 0

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, Linear):
            return Linear(self.terms, self.constant + int(other))
        factors = dict(self.terms)
        for unknown, factor in other.terms:
            factors[unknown] = factors.get(unknown, 0) + factor
        terms = frozenset(term for term in factors.items() if term[1])
        return Linear(terms, self.constant + other.constant) if terms else self.constant + other.constant

    def __mul__(self, scale: int) -> Dim:
        scale = int(scale)
        return Linear(frozenset((u, f * scale) for u, f in self.terms), self.constant * scale) if scale else 0

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


Dim = int | Linear
Shape = tuple[Dim, ...]


def dim_of(unknown: Unknown) -> Linear:
    return Linear(frozenset({(unknown, 1)}))


def terms_of(dim: Dim) -> list[tuple[Unknown, int]]:
    """In an order that is the same on every run."""
    return sorted(dim.terms, key=lambda term: term[0].serial) if isinstance(dim, Linear) else []


def members_of(unknown: Unknown) -> list[Symbol]:
    return [unknown] if isinstance(unknown, Symbol) else sorted(unknown.members, key=lambda symbol: symbol.serial)


def symbols_in(dims: Iterable[Dim]) -> list[Symbol]:
    return [symbol for dim in dims for unknown, _ in terms_of(dim) for symbol in members_of(unknown)]


def size_symbols(dim: Dim) -> list[Symbol]:
    """The axes whose common size this is; empty if it is any other number."""
    if not isinstance(dim, Linear) or dim.constant or [factor for _, factor in dim.terms] != [1]:
        return []
    symbols = symbols_in([dim])
    return symbols if all(symbol.axis is not None for symbol in symbols) else []


def is_size(dim: Dim) -> bool:
    """Whether the number can stand in a shape, which takes a proof that it is not negative."""
    return dim >= 0 if isinstance(dim, int) else bool(size_symbols(dim))


def is_at_least(dim: Dim, bound: Dim) -> bool:
    """Whether `dim >= bound` is certain."""
    margin = dim - bound
    return isinstance(margin, int) and margin >= 0


def split_on(dim: Dim, symbol: Symbol) -> tuple[int, Dim]:
    """`(factor, rest)` such that `dim == factor * symbol + rest`."""
    factor = dict(terms_of(dim)).get(symbol, 0)
    return factor, dim - dim_of(symbol) * factor


def broadcast(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    return dim_of(Broadcast(frozenset(size_symbols(a) + size_symbols(b))))


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if shape != result:
            pairs = itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1)
            result = tuple(broadcast(a, b) for a, b in pairs)[::-1]
    return result


def without_ones(shape: Iterable[Dim]) -> Shape:
    return tuple(dim for dim in shape if dim != 1)


def evaluate(dim: Dim, values: Mapping[Symbol, int]) -> int:
    if isinstance(dim, int):
        return dim
    return dim.constant + sum(f * max(values[s] for s in members_of(unknown)) for unknown, f in dim.terms)
