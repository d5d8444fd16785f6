"""A small or saturated output hides no fault, and the check says what it could not compare."""

import numpy as np
import pytest
from graphs import build, feeds_for
from onnx import TensorProto
from samples import value

import maskfuse
from maskfuse.parity.deviation import measure
from maskfuse.parity.tolerance import Limit
from parity.support import DENSE, count, features, pooled


def moved_to_the_front(g, mask):
    return g("Less", count(g, 1), g("ReduceSum", g("Cast", mask, to=TensorProto.INT64), [1]))


def fresh_softmax(g, y):
    return g("Softmax", g("MatMul", y, DENSE * 1e-3))


HEADS = {
    "tiny": lambda g, y: [g("Mul", y, 1e-7)],
    "softmax": lambda g, y: [fresh_softmax(g, y)],
    "label": lambda g, y: [g("ArgMax", fresh_softmax(g, y), axis=1)],
    "constant label": lambda g, y: [g("ArgMax", g("Add", y, [99.0, 0, 0, 0]), axis=1)],
    "saturated": lambda g, y: [g("Sigmoid", g("Add", y, 40.0))],
    "offset": lambda g, y: [g("Add", g("Mul", y, 0.01), 1000.0)],
    "float16 beside": lambda g, y: [g("Mul", y, 1e-3), g("Cast", "ids", to=TensorProto.FLOAT16)],
    "float16": lambda g, y: [g("Cast", g("Mul", y, 1e-3), to=TensorProto.FLOAT16)],
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_no_output_hides_the_sum_of_the_mask(check, head):
    same = check(pooled(head=head), pooled(head=head))
    assert (same.passed, same.warnings) == (True, ())
    result = check(pooled(head=head), pooled(moved_to_the_front, head))
    assert (result.parity.status, result.failure.pattern) == ("failed", "front")
    assert {entry.output for entry in result.grid if not entry.passed} == {result.failure.output}


def test_a_check_that_cannot_see_past_an_output_says_that_it_was_weak(check):
    saturated = pooled(head=HEADS["saturated"])
    result = check(saturated, pooled(moved_to_the_front, lambda g, y: [g("Tanh", g("Add", y, 40.0))]))
    assert result.passed and "was weak" in result.warnings[0]


def test_float16_elsewhere_does_not_loosen_an_output(check):
    def model(factor):
        return pooled(head=lambda g, y: [g("Mul", y, factor), g("Cast", y, to=TensorProto.FLOAT16)])

    assert not check(model(1.0), model(1.002)).passed


def test_values_that_were_not_compared_are_counted(check):
    source = build(masking="blend", outputs=("hidden",))
    feeds = feeds_for(source, 6, 6)
    feeds["x"][~feeds["mask"]] = np.nan
    result = check(source, maskfuse.fuse(source, check=False).model, inputs=feeds)
    assert result.passed
    assert result.warnings[0].startswith("20 of 24 values") and "gives numbers for 20" in result.warnings[0]


def test_fewer_shapes_are_warned_of():
    (warning,) = maskfuse.check(build(), build(batch=2)).warnings[:1]
    assert warning == "model B takes fewer shapes than model A: input 'x' is [2, ?, 3], not [?, ?, 3]"


def test_garbage_in_the_empty_rows_of_the_reference_is_no_alarm(check):
    def reversed_twice(g):
        once = g("ReverseSequence", "x", "lengths", batch_axis=0, time_axis=1)
        return g("ReverseSequence", once, "lengths", batch_axis=0, time_axis=1)

    lengths = value("lengths", ["batch"], TensorProto.INT64)
    unchanged = features(lengths, compute=lambda g: g("Identity", "x"))
    assert check(features(lengths, compute=reversed_twice), unchanged).passed


def test_a_difference_is_placed_in_any_piece():
    want = np.zeros((3, 2**18), np.float32)
    got = want.copy()
    got[0, 1], got[2, 5] = 1, 2
    deviation = measure(got, want, Limit(1e-5, 0))
    assert (deviation.passed, deviation.index, deviation.largest) == (False, (2, 5), 2)
