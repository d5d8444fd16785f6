"""No walk takes exponential time, or recurses as deep as the graph. One that does overflows here, or never ends."""

import itertools

import numpy as np
import pytest
from natives import Sketch
from onnx import TensorProto, helper
from support import assert_close, ops, run

import maskfuse

FLOAT = TensorProto.FLOAT
# So many residual blocks are deeper than Python's stack, at two frames for each node.
DEEP = 180


def residual_blocks(g, x, count):
    for _ in range(count):
        x = g("Mul", g("Add", x, g("Tanh", x)), 0.6)
    return x


def loop(g, count, state, step_of):
    """The last state of a Loop. `step_of` takes the body, the iteration and the state."""
    body, tensor = g.inner(), helper.make_tensor_value_info
    index, go, before = (next(g.names) for _ in range(3))
    after = step_of(body, index, before)
    inputs = [tensor(index, TensorProto.INT64, []), tensor(go, TensorProto.BOOL, []), tensor(before, FLOAT, None)]
    outputs = [tensor(body("Identity", go), TensorProto.BOOL, []), tensor(after, FLOAT, None)]
    return g("Loop", count, np.array(True), state, body=helper.make_graph(body.nodes, "step", inputs, outputs))


def recurrent(form, before=None, after=None, weights=None):
    g = Sketch()
    x, state = g.input("x", [2, 3, 4]), g.input("h", [2, 4])
    kernel, matrix = g.name(g.weights(4, 4)), weights(g) if weights else g.name(g.weights(4, 4))

    def step(body, index, hidden):
        row = body("Gather", x, index, axis=1)
        row = before(body, row) if before else row
        hidden = body("Tanh", body("Add", body("MatMul", row, kernel), body("MatMul", hidden, matrix)))
        return after(body, hidden) if after else hidden

    if form == "loop":
        state = loop(g, 3, state, step)
    else:
        for index in range(3):
            state = step(g, index, state)
    return g.model(g("Unsqueeze", state, [0]))


def assert_converts(source, **options):
    result = maskfuse.fuse(source, check=False, **options)
    rng = np.random.default_rng(0)
    feeds = {"x": rng.normal(size=(2, 3, 4)).astype(np.float32), "h": np.ones((2, 4), np.float32)}
    assert_close(run(result.model, feeds), run(source, feeds), 1e-4)
    return result


@pytest.mark.parametrize(
    ("form", "place", "count"), list(itertools.product(["loop", "unrolled"], ["before", "after"], [36, DEEP]))
)
@pytest.mark.quick("loop-before-36", "unrolled-after-36")
def test_residual_blocks_in_a_step(form, place, count):
    assert_converts(recurrent(form, **{place: lambda g, x: residual_blocks(g, x, count)}))


@pytest.mark.parametrize("form", ["loop", "unrolled"])
def test_columns_that_are_cut_from_residual_blocks(form):
    def cut(g, x):
        twice = g("MatMul", x, np.eye(4, 8))
        for _ in range(25):
            twice = g("Tanh", g("Add", g("Tanh", twice), g("Sigmoid", twice)))
        return g("Slice", twice, [0], [4], [1])

    assert_converts(recurrent(form, after=cut))


def test_weights_behind_a_long_chain_of_constants():
    def weights(g):
        matrix = g.weights(20, 4)
        for _ in range(4 * DEEP):
            matrix = g("Neg", matrix)
        return g("Slice", matrix, [0], [4])

    assert "Loop" not in ops(assert_converts(recurrent("loop", weights=weights)).model)


def test_a_column_of_deeply_nested_concats():
    g = Sketch()
    whole = column = g.input("x", ["batch", 1])
    for _ in range(7 * DEEP):
        whole = g("Concat", whole, column, axis=1)
    assert maskfuse.inspect(g.model(g("Slice", whole, [0], [1], [1]), whole)).layers == ()


@pytest.mark.parametrize(("count", "stays"), [(4, False), (50, True)])
def test_the_limit_on_plain_steps_counts_those_of_nested_loops(count, stays):
    g = Sketch()
    x, matrix = g.input("x", [2, 3, 4]), g.name(g.weights(4, 4) / 4)

    def inner(body, index, state):
        return body("Tanh", body("Add", body("MatMul", state, matrix), body("Gather", x, 0, axis=1)))

    state = loop(g, count, g.input("h", [2, 4]), lambda body, _, state: loop(body, count, state, inner))
    result = assert_converts(g.model(g("Unsqueeze", state, [0])), target="unrolled")
    assert ops(result.model).count("Loop") == stays
    assert [layer.reason_code for layer in result.report.layers if layer.status == "kept"] == ["limit"] * stays
