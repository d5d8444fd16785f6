"""A Dense layer that reads a rewritten layer."""

import numpy as np
import pytest
from graphs import Graph, Spec, build, feeds_for
from onnx import TensorProto, helper
from support import assert_same, fuse_all, run


def with_flattening_head(order):
    """The head's result is reshaped to the sequence's first two sizes, taken in this order."""
    source = build(vocabulary=5)
    g = Graph(Spec(), names=(f"head{number}" for number in range(99)))
    y = source.graph.output[0].name
    product = g("MatMul", g("Reshape", y, [-1, 4]), np.arange(8.0).reshape(4, 2))
    shape = g("Concat", g("Gather", g("Shape", y), order), [2], axis=0)
    source.graph.output[0].name = g("Reshape", product, shape)
    source.graph.node.extend(g.nodes)
    source.graph.initializer.extend(g.stored)
    return source


@pytest.mark.parametrize(("order", "last"), [([0, 1], "MatMul"), ([1, 0], "Reshape")])
def test_only_reshapes_that_undo_each_other_go(order, last):
    source = with_flattening_head(order)
    fused = fuse_all(source)
    assert fused.graph.node[-1].op_type == last
    assert_same(fused, source)


def test_the_product_takes_an_empty_batch():
    source = with_flattening_head([0, 1])
    (result,) = run(fuse_all(source), feeds_for(source, 0, 3))
    assert result.shape == (0, 3, 2)


@pytest.mark.parametrize(("bias_shape", "last"), [((2,), "Gemm"), ((1, 1, 2), "Add")], ids=["a vector", "more axes"])
def test_a_dense_layer_after_the_last_step_is_one_gemm(bias_shape, last):
    source = build(vocabulary=5, outputs=("last",))
    g = Graph(Spec(), names=(f"head{number}" for number in range(99)))
    product = g("MatMul", source.graph.output[0].name, np.arange(8.0).reshape(4, 2))
    total = g("Add", product, np.arange(2.0).reshape(bias_shape))
    source.graph.output[0].CopyFrom(
        helper.make_tensor_value_info(total, TensorProto.FLOAT, [None] * max(2, len(bias_shape)))
    )
    source.graph.node.extend(g.nodes)
    source.graph.initializer.extend(g.stored)
    fused = fuse_all(source)
    assert fused.graph.node[-1].op_type == last
    assert_same(fused, source)
