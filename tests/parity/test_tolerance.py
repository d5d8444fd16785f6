"""How far an output may be from its reference, and how the distance is measured."""

import math

import numpy as np
import pytest

from maskfuse.parity.deviation import measure
from maskfuse.parity.tolerance import Limit, Spread, Tolerance

# Each column moves by 1 over the rows.
MOVING = np.linspace(0, 1, 8, dtype=np.float32)[:, None].repeat(3, axis=1)


def passes(error, want, tolerance):
    return measure(want + np.float32(error), want, tolerance.limit("y", Spread(want))).passed


def test_a_bias_is_no_spread():
    assert Spread(MOVING + np.float32([0, 100, -100])).scale == pytest.approx(1)


def test_the_spread_grows_over_several_runs():
    assert Spread(MOVING, MOVING + 2).scale == pytest.approx(3)


def test_values_that_are_not_finite_are_no_spread():
    assert Spread(MOVING, np.float32([[np.nan, np.inf, -np.inf]])).scale == pytest.approx(1)


def test_a_few_rows_are_judged_by_their_size():
    assert Spread(np.float32([[5.0], [5.001]])).scale == pytest.approx(5.001)
    assert Spread().scale == math.inf


def test_an_output_that_barely_moves_is_weak():
    limit = Limit(1e-5, 1e-4)
    assert Spread(1 + 1e-4 * MOVING).is_weak(limit)
    assert not Spread(MOVING).is_weak(limit)


@pytest.mark.parametrize("scale", [1, 1e-3, 1e-8])
def test_a_small_output_gets_a_small_limit(scale):
    want = MOVING * np.float32(scale)
    assert passes(1e-6 * scale, want, Tolerance())
    assert not passes(1e-3 * scale, want, Tolerance())


def test_an_offset_does_not_widen_the_limit():
    assert not passes(0.01, MOVING + 1000, Tolerance())


def test_only_an_output_in_float16_gets_its_limit():
    assert passes(5e-3, MOVING, Tolerance(in_float16=frozenset({"y"})))
    assert not passes(5e-3, MOVING, Tolerance(in_float16=frozenset({"other"})))


def test_the_users_limit_holds_whatever_the_spread():
    tolerance = Tolerance(atol=0.1, rtol=0)
    assert passes(0.09, MOVING * 1e-6, tolerance)
    assert not passes(0.11, MOVING * 1000, tolerance)


def test_integers_must_be_equal_unless_the_user_sets_a_limit():
    want = np.array([10**6, 3])
    assert not measure(want + 1, want, Limit(2, 1e-4)).passed
    assert measure(want + 1, want, Limit(2, 0, exact=True)).passed


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_no_limit_excuses_a_value_that_is_not_finite(value):
    deviation = measure(np.float32([1, value]), np.float32([1, 2]), Limit(1e30, 1))
    assert (deviation.passed, deviation.index) == (False, (1,))


def test_another_shape_or_type_fails():
    limit = Limit(1, 1)
    assert measure(MOVING[None], MOVING, limit).problem == "is float32[1, 8, 3], not float32[8, 3]"
    assert measure(MOVING.astype(float), MOVING, limit).problem == "is float64[8, 3], not float32[8, 3]"


@pytest.mark.parametrize("error", [1e-3, 0.0123, 0.5, 99.9])
def test_the_tolerance_that_is_suggested_passes_and_is_tight(error):
    got = MOVING + np.float32(error)
    suggested = measure(got, MOVING, Limit(1e-5, 0)).passing_atol
    assert measure(got, MOVING, Limit(suggested, 0, exact=True)).passed
    assert suggested < 1.2 * error
