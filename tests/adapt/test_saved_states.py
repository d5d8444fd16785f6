"""The names, shapes and meaning of a stream's states are public: states that were saved must carry on."""

import numpy as np
from natives import FEATURES, UNITS, Sketch
from stream_runs import run

import maskfuse


def named(g, op, name):
    """Names the latest node of this operator."""
    next(node for node in reversed(g.nodes) if node.op_type == op).name = name


def interface(result):
    dims = {value.name: value.type.tensor_type.shape.dim for value in result.model.graph.input}
    return {name: [dim.dim_value or dim.dim_param for dim in shape] for name, shape in dims.items()}


def test_states_that_are_worked_out_by_hand_carry_on():
    g = Sketch()
    x = g("Transpose", g.input("x", ["n", "t", FEATURES]), perm=[0, 2, 1])
    convolved = g("Conv", x, g.weights(FEATURES, FEATURES, 3), pads=[4, 0], dilations=[2])
    named(g, "Conv", "/front/Conv")
    pooled = g("MaxPool", convolved, kernel_shape=[2], pads=[1, 0])
    named(g, "MaxPool", "/pool/MaxPool")
    y, (hidden, cell) = g.native(g("Transpose", pooled, perm=[2, 0, 1]))
    named(g, "LSTM", "memory")
    y = g.swap(y)
    source = g.model(y)
    result = maskfuse.fuse(source, stream=True, check=False)
    assert interface(result) == {
        "x": ["batch", "steps", FEATURES],
        "front_state_0": ["batch", FEATURES, 4],
        "pool_state_0": ["batch", FEATURES, 1],
        "pool_state_1": ["batch", FEATURES, 1],
        "memory_state_0": ["batch", UNITS],
        "memory_state_1": ["batch", UNITS],
    }

    signal = np.random.default_rng(0).normal(size=(2, 10, FEATURES)).astype(np.float32)
    frames, last_hidden, last_cell = run(g.model(convolved, hidden, cell), {"x": signal[:, :6]})
    saved = {
        "front_state_0": signal[:, 2:6].transpose(0, 2, 1),
        "pool_state_0": frames[:, :, -1:],
        # Ones mark the frames that were there, and are no padding.
        "pool_state_1": np.ones((2, FEATURES, 1), np.float32),
        "memory_state_0": last_hidden[0],
        "memory_state_1": last_cell[0],
    }
    got = run(result.model, {"x": signal[:, 6:], **saved})[0]
    np.testing.assert_allclose(got, run(source, {"x": signal})[0][:, 6:], atol=1e-5)


def test_two_layers_never_share_a_name():
    g = Sketch()
    y, _ = g.native(g.swap(g.input("x", ["n", "t", FEATURES])), op="GRU")
    named(g, "GRU", "encoder/rnn")
    y, _ = g.native(y, op="GRU", width=UNITS)
    named(g, "GRU", "decoder/rnn")
    assert maskfuse.fuse(g.model(g.swap(y)), stream=True, check=False).report.states == ("rnn_state_0", "rnn_2_state_0")


def test_a_cut_that_is_only_measured_gets_no_state():
    g = Sketch()
    x = g.input("x", ["n", "t", FEATURES])
    rows = g("Gather", g("Shape", g("Slice", x, [0], [-1], [1])), [0])
    zeros = g("ConstantOfShape", g("Concat", [1], rows, [UNITS], axis=0))
    y, _ = g.native(g.swap(x), op="GRU", states=[zeros])
    assert len(maskfuse.fuse(g.model(g.swap(y)), stream=True, check=False).report.states) == 1
