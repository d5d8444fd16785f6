"""A loop that reads two sequences gets one joined input, whichever axis its steps are on."""

import numpy as np
import pytest
from natives import FLOAT, INT64, Sketch
from onnx import TensorProto, helper
from support import assert_close, ops, run

import maskfuse

UNITS = 3


def rnn_over_two_sequences(shape, steps_axis, batch_axis):
    """`h = tanh(a[t] @ W + b[t] @ V + h @ R)`, where each step has four features."""
    g = Sketch()
    a = g.input("a", shape)
    b = g.input("b", shape)
    body = g.inner()
    total = body("MatMul", "h", g.weights(UNITS, UNITS))
    for sequence in (a, b):
        step = body("Gather", sequence, "i", axis=steps_axis)
        total = body("Add", total, body("MatMul", step, g.weights(4, UNITS)))
    state_shape = [shape[batch_axis], UNITS]
    inputs = [("i", INT64, []), ("on", TensorProto.BOOL, []), ("h", FLOAT, state_shape)]
    outputs = [(body("Identity", "on"), TensorProto.BOOL, []), (body("Tanh", total), FLOAT, state_shape)]
    graph = helper.make_graph(
        body.nodes,
        "body",
        [helper.make_tensor_value_info(*value) for value in inputs],
        [helper.make_tensor_value_info(*value) for value in outputs],
    )
    final = g("Loop", shape[steps_axis], np.array(True), np.zeros(state_shape, np.float32), body=graph)
    return g.model(g("Reshape", final, [-1, UNITS]))


@pytest.mark.parametrize(
    ("shape", "steps_axis", "batch_axis"),
    [((5, 2, 4), 0, 1), ((2, 5, 4), 1, 0), ((2, 4, 5), 2, 0), ((4, 4, 4), 2, 0)],
)
def test_the_steps_may_be_on_any_axis(shape, steps_axis, batch_axis):
    source = rnn_over_two_sequences(shape, steps_axis, batch_axis)
    result = maskfuse.fuse(source, check=False)
    rng = np.random.default_rng(0)
    feeds = {name: rng.normal(size=shape).astype(np.float32) for name in "ab"}
    assert_close(run(result.model, feeds), run(source, feeds))
    assert not ops(result.model, {"Loop"})
