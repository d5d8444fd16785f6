"""The numbers 0, 1, 2 and so on are recognised in a constant and in a Range, and nothing else is taken for them."""

import pytest

from maskfuse.graph.counting import count_of, counts_from_zero

from .support import computed, one_node, seen


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("Identity", [[0, 1, 2]]),
        ("Identity", [[[0], [1], [2]]]),
        ("Identity", [[0, 2, 1]]),
        ("Identity", [[1, 2, 3]]),
        ("Range", [0, 4, 1]),
        ("Range", [1, 4, 1]),
        ("Range", [0, 4, 2]),
    ],
)
def test_counts(op, operands):
    model = one_node(op, *operands)
    numbers = computed(model).reshape(-1).tolist()
    is_count = numbers == list(range(len(numbers)))
    assert counts_from_zero(seen(model)) == is_count
    assert count_of(seen(model)) == (len(numbers) if is_count else None)
