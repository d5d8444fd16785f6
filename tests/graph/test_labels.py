"""Where a Reshape puts the steps and the batch."""

import itertools
import math

import numpy as np
import pytest

from maskfuse.graph.labels import BATCH, STEPS, Label, regrouped
from maskfuse.graph.view import NotKnown


def sizes_with(**labels):
    """Gives the size of a number, and of each label that is named here. Other labels are dynamic."""

    def fixed(factor):
        return labels.get(factor.name) if isinstance(factor, Label) else factor

    return fixed


# The factors of the old axes, the new axes with None for -1, and what each new axis then holds.
RESHAPES = {
    "rows merge": ([BATCH, STEPS, 6], [None, (6,)], [(BATCH, STEPS), (6,)]),
    "steps are found by -1": ([BATCH, STEPS, 6], [(BATCH,), None, (6,)], [(BATCH,), (STEPS,), (6,)]),
    "heads split": ([BATCH, STEPS, 6], [(BATCH,), (STEPS,), (2,), (3,)], [(BATCH,), (STEPS,), (2,), (3,)]),
    "heads join": ([BATCH, STEPS, 2, 3], [(BATCH,), (STEPS,), None], [(BATCH,), (STEPS,), (2, 3)]),
    "split behind -1": ([BATCH, STEPS, 6], [None, (3,)], [(BATCH, STEPS, 2), (3,)]),
    "product of labels": ([BATCH, STEPS, 6], [(STEPS, BATCH), (6,)], [(BATCH, STEPS), (6,)]),
    "axes of one": ([STEPS, 1, BATCH], [(STEPS,), (BATCH,), (1,)], [(STEPS,), (BATCH,), ()]),
}


@pytest.mark.parametrize(("factors", "target", "expected"), RESHAPES.values(), ids=RESHAPES)
def test_what_each_new_axis_holds(factors, target, expected):
    assert regrouped(factors, target, sizes_with()) == expected


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ([(STEPS,), (BATCH,), (6,)], "cut up"),
        ([None, (4,)], "cut up"),
        ([(BATCH,), (STEPS,)], "do not add up"),
        ([None, (STEPS,), None], "not known"),
    ],
    ids=["swapped", "across a step", "too few", "two unknown"],
)
def test_a_reshape_that_cannot_be_followed(target, reason):
    with pytest.raises(NotKnown, match=reason):
        regrouped([BATCH, STEPS, 6], target, sizes_with())


def test_a_fixed_batch_of_one_keeps_an_axis_of_its_own():
    fixed = sizes_with(batch=1)
    assert regrouped([STEPS, BATCH, 6], [(STEPS,), (1,), (6,)], fixed) == [(STEPS,), (BATCH,), (6,)]
    assert regrouped([STEPS, BATCH, 6], [(STEPS,), (6,)], fixed) == [(STEPS, BATCH), (6,)]


def test_padded_steps_are_not_as_long_as_the_steps():
    padded = Label("steps", lead=2)
    assert regrouped([padded, 6], [(Label("steps", trail=2),), (6,)], sizes_with()) == [(padded,), (6,)]
    with pytest.raises(NotKnown, match="cut up"):
        regrouped([padded, 6], [(STEPS,), (6,)], sizes_with())


def test_the_steps_are_where_numpy_puts_them():
    batch, steps, features = 2, 4, 6
    fixed = sizes_with(batch=batch, steps=steps)
    step_numbers = np.indices((batch, steps, features))[1]
    shapes = [shape for shape in itertools.product(range(1, 49), repeat=3) if math.prod(shape) == step_numbers.size]
    followed = []
    for shape in shapes:
        try:
            axes = regrouped([BATCH, STEPS, features], [(size,) for size in shape], fixed)
        except NotKnown:
            continue
        followed.append(shape)
        reshaped = step_numbers.reshape(shape)
        for axis, factors in enumerate(axes):
            assert (STEPS in factors) == np.diff(reshaped, axis=axis).any(), shape
    assert {(2, 4, 6), (8, 2, 3), (1, 2, 24)} <= set(followed)
