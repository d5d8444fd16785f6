"""Arithmetic on sizes that are known only at run time."""

import pytest

from maskfuse.graph.dims import Symbol, broadcast, broadcast_shapes, dim_of, evaluate, is_at_least, is_size, split_on

BATCH, STEPS, ITERATION = Symbol(None, axis=0), Symbol(None, axis=1), Symbol(None)
batch, steps, iteration = map(dim_of, (BATCH, STEPS, ITERATION))


def test_terms_cancel_to_a_plain_number():
    assert (steps - 1 - iteration) + iteration - steps == -1
    assert steps * 0 == 0
    assert 2 * steps - steps == steps != batch


def test_a_backward_index_splits_into_its_direction_and_its_start():
    assert split_on(steps - 1 - iteration, ITERATION) == (-1, steps - 1)
    assert split_on(7, ITERATION) == (0, 7)


@pytest.mark.parametrize(
    ("dim", "expected"), [(0, True), (-1, False), (steps, True), (steps - 1, False), (iteration, False)]
)
def test_only_what_cannot_be_negative_is_a_size(dim, expected):
    assert is_size(dim) == expected


def test_an_order_is_claimed_only_where_it_is_certain():
    assert is_at_least(steps + 1, steps)
    assert not is_at_least(steps, 1)
    assert not is_at_least(steps, batch)


def test_broadcasting_remembers_both_unknowns():
    both = broadcast(batch, steps)
    assert both == broadcast(steps, batch) == broadcast(both, batch) != batch
    assert evaluate(both + 2, {BATCH: 1, STEPS: 6}) == evaluate(both + 2, {BATCH: 6, STEPS: 1}) == 8
    assert broadcast_shapes([(batch, 1), (4,), (2, 1, 1)]) == (2, batch, 4)
