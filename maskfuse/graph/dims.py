"""Integers that are only known at run time, such as `batch` or `steps - 1 - i`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from maskfuse.graph.view import Scope, Tensor

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Symbol:
    """A number that is only known at run time.

    With a tensor and an axis, it is the size of that axis. With a tensor alone, it is the value of that one-element
    tensor. With neither, it is the iteration number of the loop whose body is `scope`.
    """

    scope: Scope
    tensor: Tensor | None = None
    axis: int | None = None
    # Orders symbols the same way on every run.
    serial: int = field(default_factory=lambda: next(_serials))


@dataclass(frozen=True)
class Broadcast:
    """The common size of axes that are each either that size or 1."""

    members: frozenset[Symbol]

    @property
    def serial(self) -> int:
        """A key for sorting, which is negative so that it differs from that of every symbol."""
        return -1 - min(member.serial for member in self.members)


Unknown = Symbol | Broadcast


@dataclass(frozen=True)
class Linear:
    """A constant plus whole multiples of unknowns. Arithmetic gives a plain int when they cancel."""

    # Each unknown, with its factor.
    terms: frozenset[tuple[Unknown, int]]
    constant: int = 0

    def __add__(self, other: Dim) -> Dim:
        """The sum, which is a plain int if all unknowns cancel."""
        if not isinstance(other, Linear):
            return Linear(self.terms, self.constant + int(other))
        factors = dict(self.terms)
        for unknown, factor in other.terms:
            factors[unknown] = factors.get(unknown, 0) + factor
        terms = frozenset((unknown, factor) for unknown, factor in factors.items() if factor != 0)
        constant = self.constant + other.constant
        return Linear(terms, constant) if terms else constant

    def __mul__(self, scale: int) -> Dim:
        scale = int(scale)
        if scale == 0:
            return 0
        terms = frozenset((unknown, factor * scale) for unknown, factor in self.terms)
        return Linear(terms, self.constant * scale)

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
    """The unknown as a number that can be computed with."""
    return Linear(frozenset({(unknown, 1)}))


def terms_of(dim: Dim) -> list[tuple[Unknown, int]]:
    """The unknowns of a number, each with its factor, in an order that is the same on every run."""
    return sorted(dim.terms, key=lambda term: term[0].serial) if isinstance(dim, Linear) else []


def members_of(unknown: Unknown) -> list[Symbol]:
    """The symbols that an unknown stands for: itself, or those that were broadcast against one another."""
    return [unknown] if isinstance(unknown, Symbol) else sorted(unknown.members, key=lambda symbol: symbol.serial)


def symbols_in(dims: Iterable[Dim]) -> list[Symbol]:
    """All the symbols that the numbers depend on. A symbol may come more than once."""
    symbols = []
    for dim in dims:
        for unknown, _ in terms_of(dim):
            symbols += members_of(unknown)
    return symbols


def size_symbols(dim: Dim) -> list[Symbol]:
    """The symbols of the axes whose size, or common size, the number is. Empty for any other number, such as 2 * n."""
    if not isinstance(dim, Linear) or dim.constant != 0 or len(dim.terms) != 1:
        return []
    [(unknown, factor)] = dim.terms
    symbols = members_of(unknown)
    if factor != 1 or any(symbol.axis is None for symbol in symbols):
        return []
    return symbols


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
    """The size that two axes have when they are broadcast against each other."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    # An unknown size that meets a number other than 1 must be that number or 1.
    if isinstance(a, int):
        return a
    if isinstance(b, int):
        return b
    return dim_of(Broadcast(frozenset(size_symbols(a) + size_symbols(b))))


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    """The shape that results from broadcasting all the shapes together, as numpy does."""
    result: Shape = ()
    for shape in shapes:
        if shape != result:
            pairs = itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1)
            result = tuple(broadcast(a, b) for a, b in pairs)[::-1]
    return result


def without_ones(shape: Iterable[Dim]) -> Shape:
    return tuple(dim for dim in shape if dim != 1)


def evaluate(dim: Dim, values: Mapping[Symbol, int]) -> int:
    """The value of a number, given the values of its symbols."""
    if isinstance(dim, int):
        return dim
    total = dim.constant
    for unknown, factor in dim.terms:
        total += factor * max(values[symbol] for symbol in members_of(unknown))
    return total


def with_symbols(tensor: Tensor, sizes: Sequence[Dim | None]) -> Shape:
    """A shape for the tensor, in which each size that is None has become a new symbol for that axis."""
    shape = []
    for axis, size in enumerate(sizes):
        shape.append(dim_of(Symbol(tensor.scope, tensor, axis)) if size is None else size)
    return tuple(shape)


def is_inside(dim: Dim, body: Scope) -> bool:
    """Whether the number depends on something that only exists in this subgraph, or in one within it."""
    return any(symbol.scope.depth >= body.depth for symbol in symbols_in([dim]))


def seen_from_outside(shape: Sequence[Dim] | None, body: Scope) -> list[Dim | None] | None:
    """The shape of a subgraph's tensor, with None for each size that means nothing outside that subgraph."""
    if shape is None:
        return None
    return [None if is_inside(dim, body) else dim for dim in shape]
