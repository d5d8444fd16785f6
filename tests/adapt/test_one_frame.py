"""A stream of one fixed frame, which gets its fastest form. What is right is one whole run of the source."""

import numpy as np
import onnx
import pytest
from graphs import build, feeds_for
from natives import Sketch
from support import CONTROL, assert_close, ops, run, session

import maskfuse

WIDTH, STEPS = 4, 9
NATIVE = {"LSTM", "GRU", "RNN"}


def frame_by_frame(result, x):
    model, names = session(result.model), [value.name for value in result.model.graph.output]
    states = {i.name: np.zeros(i.shape, np.float32) for i in model.get_inputs() if i.name in result.report.states}
    frames = []
    for step in range(x.shape[1]):
        outputs = dict(zip(names, model.run(None, {"x": x[:, step : step + 1], **states}), strict=True))
        states = {name: outputs[f"{name}_out"] for name in states}
        frames.append(outputs[names[0]])
    return np.concatenate(frames, 1)


def assert_one_frame(source, x, **options):
    result = maskfuse.fuse(source, stream=True, fix={"x": [len(x), 1, *x.shape[2:]]}, **{"check": False, **options})
    onnx.checker.check_model(result.model, full_check=True)
    np.testing.assert_allclose(frame_by_frame(result, x), run(source, {"x": x})[0], atol=2e-5, rtol=1e-5)
    return result


def signal(rows):
    return np.random.default_rng(0).standard_normal((rows, STEPS, WIDTH)).astype(np.float32)


def conv(g, x, size=3, dilation=1, group=1, filters=WIDTH, has_bias=True):
    operands = [g.weights(filters, WIDTH // group, size), *([g.weights(filters)] if has_bias else [])]
    return g("Conv", x, *operands, pads=[(size - 1) * dilation, 0], dilations=[dilation], group=group)


def as_keras_does(g, x):
    wide = g("Conv", g("Unsqueeze", x, [2]), g.weights(WIDTH, WIDTH, 1, 3), pads=[0, 4, 0, 0], dilations=[1, 2])
    return g("Add", g("Squeeze", wide, [2]), g.weights(1, WIDTH, 1))


def halves_swapped(g, x):
    both = g("Concat", x, conv(g, x), axis=1)
    return g("Sub", g("Slice", both, [WIDTH], [2 * WIDTH], [1]), g("Tanh", g("Slice", both, [0], [WIDTH], [1])))


def across_the_channels(g, x, pads):
    image = g("Conv", g("Unsqueeze", x, [1]), g.weights(1, 1, 3, 2), pads=pads)
    return g("Squeeze", image, [1])


def model_with(channels_first, has_layer=True):
    g = Sketch()
    x = g.input("x", ["batch", "steps", WIDTH])
    y = g("Transpose", channels_first(g, g("Transpose", x, perm=[0, 2, 1])), perm=[2, 0, 1])
    if has_layer:
        y, _ = g.native(y, op="GRU", width=WIDTH, linear_before_reset=1)
    gains = g("Sigmoid", g("Add", g("MatMul", g.swap(y), g.weights(WIDTH, WIDTH)), g.weights(WIDTH)))
    return g.model(g("Mul", x, gains))


AS_PRODUCTS = {
    "plain": lambda g, x: g("Relu", conv(g, x)),
    "of one past frame": lambda g, x: conv(g, conv(g, x, size=2), size=2),
    "beside halves of a Concat": halves_swapped,
    "dilated": lambda g, x: conv(g, x, dilation=3, has_bias=False),
    "depthwise": lambda g, x: g("Add", x, conv(g, g("Relu", conv(g, x, dilation=2, group=WIDTH)), size=1)),
    "of two axes": as_keras_does,
    "with a slope for each channel": lambda g, x: g("PRelu", conv(g, x), g.weights(WIDTH, 1)),
    "clipped": lambda g, x: g("Clip", conv(g, x), "", np.float32(0.5)),
    "gated by a mean": lambda g, x: g("Mul", g("ReduceMean", conv(g, x), axes=[1]), conv(g, x)),
    "with a softmax": lambda g, x: g("Softmax", conv(g, x), axis=1),
}
AS_THEY_ARE = {
    "in two groups": lambda g, x: conv(g, x, group=2),
    "two filters for each channel": lambda g, x: g("Slice", conv(g, x, group=WIDTH, filters=8), [2], [6], [1]),
    "of several windows": lambda g, x: across_the_channels(g, x, [1, 1, 1, 0]),
}


@pytest.mark.parametrize("rows", [1, WIDTH])
@pytest.mark.parametrize("name", AS_PRODUCTS)
@pytest.mark.quick("plain-1", "depthwise-4", "of two axes-1", "with a slope for each channel-4")
def test_a_convolution_of_one_window_becomes_a_product(name, rows):
    result = assert_one_frame(model_with(AS_PRODUCTS[name]), signal(rows))
    assert not ops(result.model, {"Conv", "Transpose", "Squeeze"})


@pytest.mark.parametrize("name", AS_THEY_ARE)
@pytest.mark.quick("in two groups")
def test_other_convolutions_stay(name):
    assert ops(assert_one_frame(model_with(AS_THEY_ARE[name]), signal(1)).model, {"Conv"})


@pytest.mark.parametrize("has_layer", [True, False])
@pytest.mark.parametrize("target", ["generic", "cpu"])
@pytest.mark.quick("generic-True")
def test_the_frame_is_checked(target, has_layer):
    result = assert_one_frame(model_with(AS_PRODUCTS["depthwise"], has_layer), signal(1), target=target, check=True)
    assert result.report.confirmed and not ops(result.model, {"Conv"})
    assert bool(ops(result.model, NATIVE)) == has_layer


@pytest.mark.parametrize("target", ["portable", "unrolled"])
@pytest.mark.quick("portable")
def test_targets_for_other_runtimes_keep_convolutions(target):
    assert ops(assert_one_frame(model_with(AS_PRODUCTS["plain"]), signal(1), target=target).model, {"Conv"})


def test_a_nan_stays_in_its_channel_of_a_depthwise_convolution():
    g, x = Sketch(), signal(1)
    y = conv(g, g("Transpose", g.input("x", ["batch", "steps", WIDTH]), perm=[0, 2, 1]), dilation=2, group=WIDTH)
    x[0, 1, 2] = np.nan
    assert_one_frame(g.model(g("Transpose", y, perm=[0, 2, 1])), x)


@pytest.mark.parametrize("target", ["generic", "cpu"])
@pytest.mark.parametrize(
    "changes",
    [{"layers": 2, "masking": None}, {"cell": "gru", "vocabulary": 9}, {"twist": "layer_norm", "masking": None}],
    ids=["stack", "masked", "custom"],
)
@pytest.mark.quick("masked-generic")
def test_a_loop_becomes_one_plain_step(changes, target):
    source = build(**changes)
    x = feeds_for(source)["x"]
    result = maskfuse.fuse(source, stream=True, target=target, fix={"x": [len(x), 1, *x.shape[2:]]})
    assert result.report.confirmed and not ops(result.model, NATIVE | set(CONTROL))
    assert {layer.lowerings for layer in result.report.layers} == {("plain steps",)}
    assert_close([frame_by_frame(result, x)], run(source, {"x": x})[:1])
