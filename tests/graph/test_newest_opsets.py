"""What the newest opsets allow and the older ones did not. Values come from onnx's own reference evaluator."""

import itertools

import numpy as np
import onnx
import pytest
from natives import Sketch
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import maskfuse
from maskfuse.graph.analyse import analyse
from maskfuse.graph.axes import links_of

pytestmark = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx does not have opset 29")
SHAPES = [(3,), (2, 3), (5, 2, 3), (3, 3, 3), (2, 5, 2, 3)]
GEMMS = list(itertools.product(SHAPES, [0, 1], [0, 1]))


def gemm(g, data, shape, transposes_a, transposes_b):
    inner = shape[-2] if transposes_a and len(shape) > 1 else shape[-1]
    matrix = g.weights(4, inner) if transposes_b else g.weights(inner, 4)
    return g("Gemm", data, matrix, g.weights(4), transA=transposes_a, transB=transposes_b)


def evaluated(model, **feeds):
    return ReferenceEvaluator(model).run(None, feeds)[0]


@pytest.mark.parametrize(("shape", "transposes_a", "transposes_b"), GEMMS)
def test_where_the_axes_of_a_gemm_go(shape, transposes_a, transposes_b):
    g = Sketch(opset=29)
    model = g.model(gemm(g, g.input("x", shape), shape, transposes_a, transposes_b))
    x = g.weights(*shape).astype(np.float32)
    links = links_of(analyse(model).nodes[-1])
    assert links[2][0].axis == len(shape) - 1
    assert links[0].count(None) == 1
    for axis, link in enumerate(links[0]):
        if link:
            flipped = np.flip(evaluated(model, x=x), link.axis)
            np.testing.assert_allclose(evaluated(model, x=np.flip(x, axis)), flipped, atol=1e-5)


@pytest.mark.parametrize(("shape", "transposes_a", "transposes_b"), GEMMS)
def test_a_gemm_of_constants(shape, transposes_a, transposes_b):
    g = Sketch(opset=29)
    model = g.model(gemm(g, g.weights(*shape), shape, transposes_a, transposes_b))
    np.testing.assert_allclose(analyse(model).outputs[0].value, evaluated(model), atol=1e-5)


def test_an_offset_with_a_beta_of_zero_is_not_read():
    g = Sketch(opset=29)
    model = g.model(g("Gemm", np.eye(2), np.eye(2), np.full(2, np.inf), beta=0.0))
    np.testing.assert_array_equal(analyse(model).outputs[0].value, np.eye(2))


def test_weights_that_are_dequantised_in_another_type_than_their_scale_are_not_folded():
    g = Sketch(opset=29)
    scale = g("Cast", 0.013, to=TensorProto.FLOAT16)
    model = g.model(g("DequantizeLinear", np.array([101], np.int8), scale, output_dtype=TensorProto.FLOAT))
    assert analyse(model).outputs[0].value is None


def test_unrolled_steps_whose_gemms_have_three_axes():
    g = Sketch(opset=29)
    x, state = g.input("x", [5, 2, 3]), g.input("h", [1, 2, 4])
    kernel, recurrent = g.name(g.weights(3, 4)), g.name(g.weights(4, 4))
    for step in range(5):
        state = g("Tanh", g("Gemm", state, recurrent, g("Gemm", g("Gather", x, [step]), kernel), transB=1))
    source = g.model(state)
    result = maskfuse.fuse(source, check=False)
    assert [layer.status for layer in result.report.layers] == ["fused"]
    feeds = {"x": g.weights(5, 2, 3).astype(np.float32), "h": g.weights(1, 2, 4).astype(np.float32)}
    np.testing.assert_allclose(evaluated(result.model, **feeds), evaluated(source, **feeds), atol=1e-5)
