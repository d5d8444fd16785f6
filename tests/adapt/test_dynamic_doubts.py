"""Numbers that may follow from the steps keep them fixed, and numbers that are read from a shape follow it."""

import math

import numpy as np
import pytest
from natives import FLOAT
from onnx import TensorProto, helper
from sized import WIDTH, Sized, feeds, window
from support import assert_close, run

import maskfuse

BATCH = 3
END = 2**63 - 1


def channels_first(g, y):
    return g("Transpose", y, perm=[0, 2, 1])


def pooled(g, y, size):
    return g("MaxPool", channels_first(g, y), kernel_shape=[size], strides=[size])


def padded(g, y, front, end):
    return g("Pad", y, [0, front, 0, 0, end, 0])


def best_step(g, y):
    return g("ArgMax", g.sum(y, 2), axis=1)


def relative_lengths(g, y):
    return g("Mul", g.sum(y, 1), g("Div", g.input("lengths", [BATCH, 1]), np.array(12.0)))


def upsampled_and_cut(g, y):
    upsampled = g("ConvTranspose", channels_first(g, y), g.weights(WIDTH, 2, 2), strides=[2])
    return g("Slice", upsampled, [0], [12], [2])


def summed_copies(g, y):
    return g.sum(g("Expand", g.sum(y, 1, keepdims=1), [BATCH, 12, WIDTH]), 1)


# The reason, the steps of the export, and the head.
HIDDEN_COUNTS = [
    ("computes with 12", 12, relative_lengths),
    ("computes with 2.48", 12, lambda g, y: g("Sub", g.sum(y, 1), np.array(math.log(12)))),
    ("Pow node .* computes with 0.083", 12, lambda g, y: g("Pow", g.sum(y, 1), np.array(1 / 12))),
    ("Gemm node .* computes with 0.083", 12, lambda g, y: g("Gemm", g.sum(y, 1), g.weights(WIDTH, 2), alpha=1 / 12)),
    ("has something repeated 12 times", 12, summed_copies),
]
DOUBTS = [
    ("has a scale of 1.71", 7, lambda g, y: g("Resize", channels_first(g, y), "", np.array([1, 1, 12 / 7]))),
    ("has a depth of 12", 12, lambda g, y: g("OneHot", best_step(g, y), 12, np.array([0.0, 1.0]))),
    ("a list of 12 positions", 12, lambda g, y: g("Cast", g("Equal", best_step(g, y), np.arange(12)), to=FLOAT)),
    (r"takes the steps \[0:12\] of 24", 12, upsampled_and_cut),
    (r"takes the steps \[3:\] of 7", 7, lambda g, y: g("Slice", y, [3], [END], [1])),
    (r"takes the steps \[-6:\] of 12", 12, lambda g, y: g("Slice", y, [-6], [END], [1])),
    ("has a window of 6", 12, lambda g, y: pooled(g, y, 6)),
    ("has a window of 2", 2, lambda g, y: pooled(g, y, 2)),
    ("changes the length of the steps by 4", 12, lambda g, y: padded(g, y, 0, 4)),
    ("changes the length of the steps by 12", 12, lambda g, y: g("Concat", y, np.zeros((BATCH, 12, WIDTH)), axis=1)),
    ("makes an axis of 4", WIDTH, lambda g, y: g("Reshape", y, [BATCH, WIDTH, WIDTH])),
    ("makes an axis of 8", 2, lambda g, y: g("Reshape", y, [BATCH, -1, 2 * WIDTH])),
]


@pytest.mark.parametrize(("reason", "steps", "head"), HIDDEN_COUNTS + DOUBTS)
def test_a_sign_of_doubt_keeps_the_steps(reason, steps, head):
    with pytest.raises(maskfuse.MaskfuseError, match=f"{reason}.*may or may not follow from the number of steps"):
        maskfuse.fuse(window(BATCH, steps, head), fix={"x": (BATCH, 30, WIDTH)}, check=False)


@pytest.mark.parametrize(("reason", "steps", "head"), HIDDEN_COUNTS)
def test_a_hidden_count_gets_no_mask(reason, steps, head):
    g = Sized(BATCH, steps)
    source = g.model(head(g, g.layer(g.x)))
    source.graph.input.append(helper.make_tensor_value_info("valid", TensorProto.INT64, [BATCH]))
    with pytest.raises(maskfuse.MaskfuseError, match=reason):
        maskfuse.fuse(source, add_mask="valid", check=False)


def test_an_output_that_may_be_the_steps_keeps_them():
    g = Sized(BATCH, 12)
    source = g.model(g.layer(g.x), g("Identity", np.full(BATCH, 12.0)))
    with pytest.raises(maskfuse.MaskfuseError, match="is always 12"):
        maskfuse.fuse(source, fix={"x": (BATCH, 30, WIDTH)}, check=False)


ORDINARY_HEADS = {
    "pool": lambda g, y: pooled(g, y, 2),
    "shift": lambda g, y: g("Slice", padded(g, y, 1, 0), [0], [-1], [1]),
    "causal convolution": lambda g, y: g("Conv", channels_first(g, padded(g, y, 2, 0)), g.weights(2, WIDTH, 3)),
    "remainder": lambda g, y: g("Add", y, g("Cast", g("Mod", g.measured(y, 1), [2]), to=FLOAT)),
    "threshold": lambda g, y: g("Where", g("Greater", g.measured(y, 1), [8]), y, g("Neg", y)),
}


@pytest.mark.parametrize("name", ORDINARY_HEADS)
def test_an_ordinary_head_takes_other_steps(name):
    result = maskfuse.fuse(window(BATCH, 11, ORDINARY_HEADS[name]), dynamic=True, check=False)
    assert_close(run(result.model, feeds(2, 6)), run(window(2, 6, ORDINARY_HEADS[name]), feeds(2, 6)))


@pytest.mark.parametrize("options", [{"dynamic": True}, {"fix": {"x": (BATCH, 14, WIDTH)}}])
def test_lengths_that_are_clipped_stay(options):
    def build(steps):
        g = Sized(BATCH, steps)
        lengths = g("Expand", g("Min", g.measured(g.x, 1), [10]), g.measured(g.x, 0))
        weights = g.weights(1, WIDTH, WIDTH), g.weights(1, WIDTH, WIDTH)
        _, last = g(
            "RNN", g.swap(g.x), *weights, "", g("Cast", lengths, to=TensorProto.INT32), hidden_size=4, outputs=2
        )
        return g.model(last)

    result = maskfuse.fuse(build(6), check=False, **options)
    assert_close(run(result.model, feeds(BATCH, 14)), run(build(14), feeds(BATCH, 14)))


def test_padding_by_a_remainder_is_no_constant():
    def head(g, y):
        return g("Pad", y, g("Concat", [0, 0, 0, 0], g("Mod", g.measured(y, 1), [2]), [0], axis=0))

    with pytest.raises(maskfuse.MaskfuseError, match="its settings are computed from the batch or the steps"):
        maskfuse.fuse(window(BATCH, 7, head), fix={"x": (BATCH, 10, WIDTH)}, check=False)


@pytest.mark.parametrize(
    ("batch", "head", "subject", "reason"),
    [
        (2, lambda g, y: g("Reshape", y, [2, 3, 2 * WIDTH]), "the number of steps", "looks across time"),
        (1, lambda g, y: g("Softmax", g("Reshape", g.sum(y, 2), [-1]), axis=0), "the batch", "looks across the batch"),
    ],
)
def test_the_reason_names_the_axis_that_stays(batch, head, subject, reason):
    (warning,) = maskfuse.fuse(window(batch, 6, head), dynamic=True, check=False).report.warnings
    assert warning.startswith(subject)
    assert warning.endswith(reason)


def test_an_input_that_is_not_proved_to_have_the_batch_is_named():
    g = Sized(BATCH, 12)
    source = g.model(g.layer(g.x, "LSTM"), g.dense(g.input("other", [BATCH, WIDTH])))
    warnings = maskfuse.fuse(source, dynamic=True, check=False).report.warnings
    assert "axis 0 of 'other' stays 3, since nothing proves that it is the batch" in warnings
