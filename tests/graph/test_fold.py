"""A folded constant is what ONNX Runtime computes, or it is not folded."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto

from .support import computed, one_node, seen

MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4) - 5
BOUNDS = [-(2**63), -9, -5, -4, -1, 0, 2, 4, 9]


def assert_folds(model):
    got, want = seen(model).value, computed(model)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("Transpose", [MATRIX], {}),
        ("Reshape", [MATRIX, [0, 2, -1]], {}),
        ("Gather", [MATRIX, [[-1, 0]]], {"axis": 1}),
        ("Tile", [MATRIX, [2, 1]], {}),
        ("Expand", [MATRIX[:1], [2, 1, 1]], {}),
        ("Concat", [MATRIX, MATRIX], {"axis": -1}),
        ("Div", [[-7, 7, -7], [2, -2, -2]], {}),
        ("Gemm", [MATRIX, MATRIX, MATRIX[:, 0]], {"transB": 1, "alpha": 0.5, "beta": 2.0}),
        ("ReduceSum", [MATRIX, [-1]], {"keepdims": 0}),
        ("Where", [MATRIX > 0, MATRIX, np.float32(9)], {}),
        ("Cast", [MATRIX / 2], {"to": TensorProto.INT32}),
        ("Cast", [[2**32 + 5, -(2**31) - 1]], {"to": TensorProto.INT32}),
        ("Cast", [np.float32([1e6, -1e6])], {"to": TensorProto.FLOAT16}),
        ("QuantizeLinear", [MATRIX * 40, np.float32(0.7), np.int8(3)], {}),
        ("DequantizeLinear", [np.int8(MATRIX), np.float32([1, 2, 3]), np.int8([0, 1, -1])], {"axis": 0}),
        ("Squeeze", [MATRIX[None, :, None], np.zeros(0, np.int64)], {}),
    ],
)
def test_operators(op, operands, attributes):
    assert_folds(one_node(op, *operands, **attributes))


@pytest.mark.parametrize("step", [-3, -1, 1, 2])
def test_slices_clamp_their_bounds(step):
    for start, end in itertools.product(BOUNDS, BOUNDS):
        assert_folds(one_node("Slice", MATRIX, [start], [end], [1], [step]))


def test_a_slice_on_which_runtimes_disagree_is_not_folded():
    assert seen(one_node("Slice", MATRIX, [-1], [2**63 - 1], [1], [-1])).value is None


@pytest.mark.parametrize(
    ("values", "to"),
    [
        ([3e9], TensorProto.INT32),
        ([300.0], TensorProto.UINT8),
        ([-2.0], TensorProto.UINT8),
        ([np.nan], TensorProto.INT64),
        ([1e6], TensorProto.FLOAT8E4M3FN),
        ([1e6], TensorProto.FLOAT8E5M2),
        ([1.001], TensorProto.BFLOAT16),
    ],
)
def test_a_cast_that_may_saturate_is_not_folded(values, to):
    assert seen(one_node("Cast", np.float32(values), to=to, opset=19)).value is None
