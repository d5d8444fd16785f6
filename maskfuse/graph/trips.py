"""Proves how often a Loop runs, from its limit, its first condition and the condition that its body gives."""

from __future__ import annotations

from dataclasses import dataclass

from maskfuse.graph.contents import conditions
from maskfuse.graph.dims import Dim, Symbol, dim_of, is_at_least, is_inside, is_size, split_on, symbols_in
from maskfuse.graph.shapes import ENDLESS
from maskfuse.graph.view import Node, Scope


@dataclass(frozen=True)
class _Bounds:
    """The numbers that decide how often a Loop runs."""

    # The node's maximum trip count, if it has one.
    limits: list[Dim]
    # The body's condition ends the loop after this many iterations, but not before the first is done.
    stops: list[Dim]
    # The loop only starts if all of these are positive.
    gates: list[Dim]

    def prove(self, trips: Dim) -> bool:
        """Whether the loop runs `trips` times if that is positive, and not at all otherwise."""
        stops_at_zero = is_at_least(trips, 1) or trips in self.limits or trips in self.gates
        starts = all(is_at_least(gate, 1) or is_at_least(gate, trips) for gate in self.gates)
        lasts = all(_allows(bound, trips) for bound in self.limits + self.stops)
        return stops_at_zero and starts and lasts


def trip_count(node: Node, body: Scope, iteration: Symbol) -> Dim | None:
    """N, if the Loop runs N times when N is positive and not at all otherwise. None if no such N is proved."""
    bounds = _bounds_of(node, body, iteration)
    if bounds is None:
        return None
    for trips in bounds.limits + bounds.stops:
        if bounds.prove(trips):
            return trips if _can_be_a_length(trips) else None
    return None


def _bounds_of(node: Node, body: Scope, iteration: Symbol) -> _Bounds | None:
    """None if the limit or one of the conditions cannot be put as numbers."""
    limit = node.optional(0)
    limits = []
    if limit:
        if limit.integer is None:
            return None
        limits.append(limit.integer)

    first_condition = node.optional(1)
    to_start = conditions(first_condition) if first_condition else ()
    to_go_on = conditions(body.outputs[0])
    if to_start is None or to_go_on is None:
        return None
    if to_go_on and not first_condition:
        return None  # runtimes disagree on whether the body's condition counts when the node is given none

    stops = []
    for negative in to_go_on:
        factor, rest = split_on(negative, iteration)
        if factor != 1 or is_inside(rest, body):
            return None
        stops.append(1 - rest)  # the loop goes on after iteration i while i + rest < 0
    return _Bounds(limits, stops, gates=[-negative for negative in to_start])


def _allows(bound: Dim, trips: Dim) -> bool:
    """Whether a bound on the number of iterations is certain not to end the loop before `trips`."""
    return is_at_least(bound, trips) or (is_at_least(bound, ENDLESS) and not isinstance(trips, int))


def _can_be_a_length(trips: Dim) -> bool:
    """Whether the count is a size, or the plain value of a tensor. Any other expression might be negative."""
    if is_at_least(trips, ENDLESS):
        return False
    tensor_values = [dim_of(symbol) for symbol in symbols_in([trips]) if symbol.tensor]
    return is_size(trips) or tensor_values == [trips]
