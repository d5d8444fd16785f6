"""What of a whole run could survive into a streamed model. The right value is the source's, in one run."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from stream_draws import WIDTH, Draw, loop, native
from stream_runs import assert_right, axes_named

import maskfuse

STEPS = 6


def around(before=None, after=None, **settings):
    """A GRU between two pieces, over fixed steps."""
    g = Draw(0, **{"steps": STEPS, "is_fixed": (False, True), **settings})
    x = g.sequence("x", [0, 1, 2])
    y, _ = native(g, g.turned(before(g, x) if before else x, [1, 0, 2]), "GRU")
    y = g.turned(y, [1, 0, 2])
    g.outputs.append((after(g, y) if after else y, 3))
    return g


def with_cell(outside=None, initial=None, is_valid=None, op="Sin", **settings):
    """A Loop over dynamic steps. `outside(g, x)` gives a function that gives a step one more term."""
    g = Draw(0, steps=STEPS, **settings)
    x = g.sequence("x", [0, 1, 2])
    term = outside(g, x) if outside else lambda body: 0.5

    def advance(body, step, state):
        of_input = body("Add", body("MatMul", step, g.weights(WIDTH, WIDTH)), term(body))
        if op == "Max":
            return body("Max", of_input, state)
        return body(op, body("Add", of_input, body("MatMul", state, g.weights(WIDTH, WIDTH))))

    shape = g.shape(g.size(x, 0), [WIDTH])
    start = initial(g, shape) if initial else g.filled(shape, 0)
    y, _ = loop(g, x, start, advance, is_valid and is_valid(g))
    g.outputs.append((y, 3))
    return g


def streamed(g, **options):
    result = maskfuse.fuse(g.model(), stream=True, **{"check": False, **options})
    assert_right(g, result)
    return result


def over_steps_and_features(g, x, op, *weights, **attributes):
    y = g("Squeeze", g(op, g("Unsqueeze", x, [1]), *weights, **attributes), [1])
    return g("Add", x, g.reduce("ReduceMean", y, 2))


def pooled_bytes(dtype):
    def pooled(g, x):
        whole = g("Mul", g("Abs", x), -20.0 if dtype == TensorProto.INT8 else 20.0)
        frames = g("Cast", g.turned(whole, [0, 2, 1]), to=dtype)
        largest = g("MaxPool", frames, kernel_shape=[3], pads=[2, 0])
        return g("Div", g.turned(g.as_float(largest), [0, 2, 1]), 20.0)

    return pooled


def after_a_delayed_mask(g, x):
    mask = g.input("mask", ["n", STEPS], lambda shape: g.numbers.random(shape) < 0.5)
    delayed = g.cut(g("Pad", mask, [0, 1, 0, 0], True), 0, -1, 1)
    return g("Where", g("Unsqueeze", delayed, [2]), x, 0.0)


def with_zero_point(g, x):
    frames = g("Cast", g("Mul", g("Abs", g.turned(x, [0, 2, 1])), 20.0), to=TensorProto.UINT8)
    kernel = g.numbers.integers(0, 4, (WIDTH, WIDTH, 2)).astype(np.uint8)
    sums = g("ConvInteger", frames, kernel, np.uint8(7), pads=[1, 0])
    return g("Div", g.turned(g.as_float(sums), [0, 2, 1]), 100.0)


def to_a_shape(g, y):
    return over_steps_and_features(g, y, "ConvTranspose", g.weights(1, 1, 1, 2), output_shape=[STEPS, WIDTH])


def same_with_a_long_stride(g, x):
    return over_steps_and_features(g, x, "Conv", g.weights(1, 1, 2, 1), auto_pad="SAME_LOWER", strides=[1, WIDTH])


def with_an_open_batch(g, y):
    """The Softmax over its one row keeps the batch fixed."""
    rows = g("Reshape", g("Add", y, g("Softmax", y, axis=0)), [-1, WIDTH])
    return g("Reshape", g("Tanh", rows), g.shape([-1], g.size(y, 1), [WIDTH]))


RIGHT = {
    "a Reshape that leaves a batch of one open": {"after": with_an_open_batch, "rows": 1, "is_fixed": (True, False)},
    "a Gather of all steps": {"after": lambda g, y: g("Gather", y, np.arange(STEPS), axis=1)},
    "a Gather of all rows": {"after": lambda g, y: g("Gather", y, [0, 1]), "is_fixed": (True, True)},
    "a transposed convolution of one step to a shape": {"after": to_a_shape},
    "a pooling of unsigned bytes": {"before": pooled_bytes(TensorProto.UINT8)},
    "a pooling of negative bytes": {"before": pooled_bytes(TensorProto.INT8)},
    "a mask that is padded with true": {"before": after_a_delayed_mask},
    "a convolution that pads with its zero point": {"before": with_zero_point},
}


@pytest.mark.parametrize("name", RIGHT)
def test_sizes_and_pad_values_of_the_whole_run_are_written_again(name):
    streamed(around(**RIGHT[name]))


def plus(term):
    return lambda g, y: g("Add", y, term(g, y))


def counts(g, y):
    return g.as_float(g("Expand", g.count(y), g.shape(g.size(y, 0), [1, WIDTH])))


def last_step_in_a_branch(g, y):
    last = g("Gather", y, [-1], axis=1)
    branches = {}
    for name in ("then_branch", "else_branch"):
        inner = g.inner()
        result = helper.make_tensor_value_info(inner("Neg", last), g.float, [None, 1, WIDTH])
        branches[name] = helper.make_graph(inner.nodes, name, [], [result])
    return g("If", g.input("switch", [], lambda shape: np.array(True)), **branches)


def cut_by_the_last_step(g, y):
    start = g("ArgMax", g("Gather", g("Gather", y, -1, axis=1), 0), axis=0)
    return g("Reshape", g("Slice", g.weights(2 * WIDTH), start, g("Add", start, [WIDTH])), [WIDTH])


def scaled_by_step(g, y):
    return g("LayerNormalization", y, g.weights(STEPS, WIDTH), axis=-1)


def dilated_same_pooling(g, y):
    return over_steps_and_features(g, y, "MaxPool", kernel_shape=[1, 2], dilations=[1, 2], auto_pad="SAME_LOWER")


def in_a_cell(term):
    """For a term that is computed before the loop."""

    def outside(g, x):
        value = term(g, x)
        return lambda body: value

    return outside


def last_step(g, x):
    return g("Tanh", g("Gather", x, -1, axis=1))


def step_count(g, x):
    count = g.count(x)
    return lambda body: body("Cast", count, to=g.float)


def last_step_of_the_input(g, shape):
    return g("Gather", "x", -1, axis=1)


def noise(g, y):
    return g("RandomNormal", shape=[WIDTH])


REFUSED = {
    "at every step, which depends on a whole sequence": lambda: with_cell(in_a_cell(last_step)),
    "starts from a state that depends on a whole sequence": lambda: with_cell(initial=last_step_of_the_input),
    "layer .* counts the steps": lambda: with_cell(step_count),
    "starts from a random state": lambda: with_cell(initial=lambda g, shape: g("Expand", noise(g, None), shape)),
    "Expand node .* counts the steps": lambda: around(after=plus(counts), is_fixed=(False, False)),
    "spreads a layer's last output": lambda: around(after=plus(last_step_in_a_branch)),
    "spreads a layer's last output over the steps": lambda: around(after=plus(cut_by_the_last_step)),
    "spreads one random draw": lambda: around(after=plus(noise)),
    "LayerNormalization node .* differ along the steps": lambda: around(after=scaled_by_step),
    "runtimes disagree on where auto_pad begins": lambda: around(before=same_with_a_long_stride),
    "runtimes disagree on how auto_pad pads": lambda: around(after=dilated_same_pooling),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_chunk_cannot_know_is_refused_without_the_check(reason):
    with pytest.raises(maskfuse.MaskfuseError, match=f"cannot stream the model: .*{reason}"):
        maskfuse.fuse(REFUSED[reason]().model(), stream=True, check=False)


def test_a_cell_reads_a_context_that_is_computed_before_the_loop():
    def pooled(g, x):
        return g.reduce("ReduceMean", g.sequence("other", [0, 1, 2], 9), 1, keepdims=0)

    streamed(with_cell(in_a_cell(pooled), is_fixed=(True, False), rows=3))


def test_a_context_with_a_row_for_each_sequence_frees_the_batch():
    g = with_cell(in_a_cell(lambda g, x: g.input("context", [3, WIDTH])), is_fixed=(True, False), rows=3)
    assert "context" in axes_named(streamed(g).model.graph.input, "batch")


def test_the_batch_of_a_time_major_second_sequence_is_found_by_its_name():
    def pooled(g, x):
        return g.reduce("ReduceMean", g.sequence("other", [1, 0, 2], "s"), 1, keepdims=0)

    assert axes_named(streamed(with_cell(in_a_cell(pooled))).model.graph.input, "batch")["other"] == 1


def test_units_are_not_taken_for_a_batch_of_their_size():
    def one_row(g, shape):
        return g("Expand", g.input("h", [1, WIDTH]), shape)

    result = streamed(with_cell(initial=one_row, op="Tanh", is_fixed=(True, False), rows=WIDTH))
    assert "h" not in axes_named(result.model.graph.input, "batch")


def test_a_dynamic_batch_after_the_features_is_named():
    g = Draw(0)
    y, _ = native(g, g.turned(g.sequence("x", [2, 1, 0]), [1, 0, 2]), "GRU")
    g.outputs.append((y, 3))
    with pytest.raises(maskfuse.MaskfuseError, match="'x' has a dynamic batch on axis 2"):
        maskfuse.fuse(g.model(), stream=True)


@pytest.mark.parametrize("lowest", [-np.inf, -1e30])
def test_a_running_maximum_keeps_its_digits(lowest):
    streamed(with_cell(initial=lambda g, shape: g.filled(shape, lowest), op="Max"))


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.INT64])
@pytest.mark.parametrize("op", ["Tanh", "Sin"])
@pytest.mark.quick("Tanh-7")
def test_a_fraction_of_a_length_counts_as_it_does_in_the_source(op, dtype):
    def below_lengths(g):
        lengths = g("Cast", g.input("lengths", ["n"], lambda shape: np.float32([2.5, 4.25])), to=dtype)
        return lambda body, index: body("Less", body("Cast", index, to=dtype), lengths)

    g = with_cell(is_valid=below_lengths, op=op)
    assert streamed(g, check=True, inputs=g.feeds()).report.confirmed


@pytest.mark.parametrize("returned", ["sequence", "other state"])
def test_an_output_is_not_the_next_state_by_its_name_alone(returned):
    g = Draw(0, steps=STEPS)
    x = g.turned(g.sequence("x", [0, 1, 2]), [1, 0, 2])
    y, _ = native(g, x, "GRU", states=[g.input("h", [1, "n", WIDTH])])
    z, final = native(g, y, "GRU")
    g.nodes.append(helper.make_node("Identity", [y if returned == "sequence" else final], ["h_out"]))
    g.outputs += [(z, 3), ("h_out", 3 if returned == "sequence" else 2)]
    assert "h" not in streamed(g).report.states
