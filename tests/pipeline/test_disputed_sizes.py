"""`--fix` where onnx infers a size that ONNX Runtime does not compute. What is right is the unpinned source."""

import numpy as np
import pytest
from natives import FLOAT, Sketch
from stream_runs import run

import maskfuse
from maskfuse.errors import ParityError, UncheckedError

# The node, and the number of steps at which its size is in dispute.
DISPUTED = {
    "window in the padding": (lambda g, x: g("MaxPool", x, kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1), 7),
    "window past the end": (lambda g, x: g("AveragePool", x, kernel_shape=[2], strides=[3], ceil_mode=1), 6),
    "dilated": (lambda g, x: g("MaxPool", x, kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER"), 7),
    "scale": (lambda g, x: g("Resize", x, "", np.array([1, 1, 0.7])), 10),
    "transposed": (
        lambda g, x: g("ConvTranspose", x, g.weights(2, 2, 3), strides=[2], auto_pad="SAME_UPPER", output_padding=[1]),
        7,
    ),
}


def mean_after(layer):
    g = Sketch(17)
    y = layer(g, g.input("x", ("n", 2, "t")))
    return g.model(g("Div", g.sum(y, 2, keepdims=1), g("Cast", g("Gather", g("Shape", y), 2), to=FLOAT)))


def feeds_of(steps):
    return {"x": np.random.default_rng(0).normal(size=(1, 2, steps)).astype(np.float32)}


@pytest.mark.parametrize("name", DISPUTED)
def test_a_disputed_size_is_not_read_unchecked(name):
    layer, steps = DISPUTED[name]
    with pytest.raises(UncheckedError, match=r"may disagree on the size that the .* node .* Leave that axis dynamic"):
        maskfuse.fuse(mean_after(layer), fix={"x": [1, 2, steps]}, check=False)


@pytest.mark.parametrize("name", DISPUTED)
def test_the_other_axes_can_be_pinned(name):
    layer, steps = DISPUTED[name]
    source = mean_after(layer)
    result = maskfuse.fuse(source, fix={"x": [1, 2, -1]}, check=False)
    np.testing.assert_allclose(run(result.model, feeds_of(steps)), run(source, feeds_of(steps)), rtol=1e-5)


def test_a_size_that_all_agree_on_is_folded():
    layer, _ = DISPUTED["window past the end"]
    result = maskfuse.fuse(mean_after(layer), fix={"x": [1, 2, 7]})
    assert "Shape" not in [node.op_type for node in result.model.graph.node]


def test_nothing_is_written_if_pinning_alone_changes_the_results():
    layer, steps = DISPUTED["dilated"]
    with pytest.raises(ParityError, match="the whole model"):
        maskfuse.fuse(mean_after(layer), fix={"x": [1, 2, steps]})
