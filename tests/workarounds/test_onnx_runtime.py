"""Sources whose plain rewrite would trip over ONNX Runtime's kernels or its optimiser."""

import numpy as np
import pytest
from graphs import build, feeds_for
from natives import Sketch
from onnx import TensorProto, helper
from support import BOTH, NATIVE, assert_same, fuse_all, ops, run

import maskfuse


@pytest.mark.parametrize("value", [np.nan, 3e38])
@pytest.mark.parametrize("masking", ["where", None])
@pytest.mark.parametrize(("cell", "state"), [("lstm", "h"), ("lstm", "c"), ("gru", "h"), ("rnn", "h")])
@pytest.mark.quick("lstm-c-where-*", "gru-h-None-nan")
def test_one_directions_state_does_not_reach_the_other_in_a_merged_op(cell, state, masking, value):
    source = build(cell=cell, masking=masking, directions=BOTH, given_state=True, batch=7)
    fused = fuse_all(source, target="cuda")
    assert len(ops(fused, NATIVE)) == 1
    feeds = feeds_for(source)
    feeds[f"state0_forward_{state}"][4] = value
    (got,) = run(fused, feeds)
    (want,) = run(source, feeds)
    np.testing.assert_allclose(got[..., 4:], want[..., 4:], atol=2e-5)
    if np.isnan(value):
        np.testing.assert_allclose(got, want, atol=2e-5)


def behind(model, op, **attributes):
    """With one more node between the input `x` and its readers, and no sizes declared for it."""
    for node in model.graph.node:
        node.input[:] = ["x_after_" + op if name == "x" else name for name in node.input]
    model.graph.node.insert(0, helper.make_node(op, ["x"], ["x_after_" + op], **attributes))
    return model


def with_channels_first(model):
    """As after a convolution."""
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    steps = type(sizes[1])()
    steps.CopyFrom(sizes[1])
    sizes[1].CopyFrom(sizes[2])
    sizes[2].CopyFrom(steps)
    return behind(model, "Transpose", perm=[0, 2, 1])


@pytest.mark.parametrize("target", ["generic", "cuda"])
def test_an_empty_batch_behind_a_transpose(target):
    source = with_channels_first(behind(build(masking=None), "Relu"))
    (sequence,) = run(fuse_all(source, target=target), {"x": np.zeros((0, 3, 6), np.float32)})
    assert sequence.shape == (0, 6, 4)


@pytest.mark.parametrize("target", ["generic", "cuda", "unrolled"])
@pytest.mark.parametrize("batch", [None, 4])
def test_float16_behind_a_transpose(target, batch):
    source = with_channels_first(build(masking=None, dtype=np.float16, batch=batch, steps=3, directions=BOTH))
    assert_same(fuse_all(source, target=target), source, tolerance=1e-2)


@pytest.mark.parametrize("opset", [11, 12, 13])
def test_float16_before_cumsum_took_it(opset):
    source = build(dtype=np.float16, opset=opset, directions=BOTH)
    assert_same(fuse_all(source), source, tolerance=1e-2)


def with_nodes_after(model, write):
    g = Sketch(opset=model.opset_import[0].version)
    g.names = (f"head{number}" for number in range(100))
    model.graph.output[0].name = write(g, model.graph.output[0].name)
    model.graph.node.extend(g.nodes)
    model.graph.initializer.extend(g.stored)
    return model


@pytest.mark.parametrize("target", ["generic", "cpu"])
def test_a_head_that_was_quantised_dynamically(target):
    def head(g, y):
        quantised, scale, zero_point = g("DynamicQuantizeLinear", y, outputs=3)
        product = g("MatMulInteger", quantised, np.eye(4, dtype=np.uint8), zero_point)
        return g("Mul", g("Cast", product, to=TensorProto.FLOAT), scale)

    source = with_nodes_after(build(), head)
    assert_same(fuse_all(source, target=target), source, tolerance=1e-2)


def test_a_scale_for_each_step_after_the_layer():
    source = with_nodes_after(build(steps=5), lambda g, y: g("LayerNormalization", y, g.weights(5, 4), axis=-1))
    source.opset_import[0].version = 17
    feeds = feeds_for(source)
    try:
        (want,) = run(source, feeds)
    except Exception:
        pytest.skip("this ONNX Runtime does not broadcast the scale of a LayerNormalization")
    (got,) = run(maskfuse.fuse(source, target="cpu", check=False).model, feeds)
    np.testing.assert_allclose(got, want, atol=1e-3)


def test_a_lookup_after_the_layer_never_sees_a_step_of_zeros():
    def head(g, y):
        is_silent = g("Equal", g("ReduceMax", g("Abs", y), axes=[2], keepdims=0), 0.0)
        return g("Gather", g.weights(2, 3), g("Mul", g("Cast", is_silent, to=TensorProto.INT64), 99))

    source = with_nodes_after(build(), head)
    feeds = feeds_for(source)
    feeds["mask"][:, 0] = True
    np.testing.assert_array_equal(run(fuse_all(source, target="cpu"), feeds)[0], run(source, feeds)[0])


def test_a_state_that_fixes_the_batch_is_confirmed():
    g = Sketch()
    x = g.swap(g.input("x", ["batch", "steps", 3]))
    state = g("Slice", g.input("state", [4, 1, 4]), [0], [2], [0])
    sequence, _ = g.native(x, op="GRU", direction="bidirectional", states=[state])
    assert maskfuse.fuse(g.model(g.swap(sequence)), target="cpu").report.confirmed
