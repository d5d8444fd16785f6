"""Arithmetic on a step's input that would lose digits if it were folded into the weights.

The check is off: it must not be what stands between these and a wrong model.
"""

import numpy as np
import pytest
from graphs import build, feeds_for
from support import TARGETS, assert_close, assert_same, fuse_all, ops, run

FORMS = ["loop", "scan", "unrolled"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.quick("*-generic")
def test_centring_inside_the_step_is_done_before_the_native_op(form, target):
    source = build(form=form, steps=4, in_step="centred", centre=5e4)
    fused = fuse_all(source, target=target)
    feeds = feeds_for(source, centre=5e4)
    assert_close(run(fused, feeds), run(source, feeds))


def test_centring_in_float16():
    source = build(in_step="centred", centre=1000.0, dtype=np.float16)
    feeds = feeds_for(source, centre=1000.0)
    assert_close(run(fuse_all(source), feeds), run(source, feeds), tolerance=2e-3)


def test_a_small_shift_is_folded_into_the_bias():
    source = build(in_step="centred", centre=0.5, masking=None, steps=4, batch=2)
    fused = fuse_all(source)
    assert not ops(fused, {"Sub"})
    assert_same(fused, source)


@pytest.mark.parametrize("form", FORMS)
def test_a_difference_of_two_features_is_taken_before_the_native_op(form):
    source = build(form=form, steps=4, in_step="differences")
    feeds = feeds_for(source, centre=5e4)
    assert_close(run(fuse_all(source), feeds), run(source, feeds))
