"""Cells that no native op computes, and spellings that one does. What is right comes from running the source."""

import dataclasses
import random

import numpy as np
import onnx
import pytest
from graphs import ROW_MIXING, ROW_WISE, build
from natives import FLOAT, INT64, UNITS, Sketch
from onnx import TensorProto, helper
from samples import random_spec
from support import (
    CONTROL,
    NATIVE,
    ROOT,
    TARGETS,
    assert_close,
    assert_same,
    body,
    first,
    fuse_all,
    lowerings,
    nodes,
    ops,
    refusal,
    run,
    stored,
)

import maskfuse

# One batch for each branch of the cpu target.
SIZES = [(1, 5), (7, 6), (50, 3)]


def custom_spec(seed, twists, **changes):
    rng = random.Random(-seed)
    spec = dataclasses.replace(random_spec(seed), twist=rng.choice(twists), form=rng.choice(["loop", "scan"]))
    activation = rng.choice(["swish", "selu", "softplus"]) if spec.twist is None else "tanh"
    return dataclasses.replace(spec, activation=activation, scale=0.3, **{"units": max(spec.units, 3), **changes})


@pytest.mark.parametrize("seed", range(80))
@pytest.mark.quick("0", "1", "2")
def test_random_cell_gets_a_lean_loop(seed):
    source = build(custom_spec(seed, [None, *ROW_WISE]))
    result = maskfuse.fuse(source, target="cpu", check=seed % 8 == 0)
    assert {layer.status for layer in result.report.layers} == {"fused"} and lowerings(result) == {"lean Loop"}
    assert result.report.confirmed == (seed % 8 == 0) and not ops(result.model, NATIVE)
    onnx.checker.check_model(result.model, full_check=True)
    assert_same(result.model, source, SIZES)


@pytest.mark.parametrize("seed", range(100, 160))
@pytest.mark.quick("100", "101")
def test_random_cell_as_plain_steps(seed):
    target = ("unrolled", "unrolled", "portable", "cuda")[seed % 4]
    source = build(custom_spec(seed, [None, *ROW_WISE, *ROW_MIXING * (target == "unrolled")], steps=3))
    result = maskfuse.fuse(source, target=target, check=False)
    assert lowerings(result) == {"plain steps"} and not ops(result.model, CONTROL | NATIVE)
    onnx.checker.check_model(result.model, full_check=True)
    assert_same(result.model, source)


@pytest.mark.parametrize("seed", range(200, 240))
@pytest.mark.quick("20*")
def test_random_cell_that_mixes_rows_is_kept(seed):
    # With a fixed batch, the count of the rows is a constant like any other.
    batch, twists = (3, sorted(set(ROW_MIXING) - {"row_count"})) if seed % 2 else (None, ROW_MIXING)
    source = build(custom_spec(seed, twists, batch=batch, units=3))
    result = maskfuse.fuse(source, target="cpu", check=False)
    assert result.model == source and {layer.status for layer in result.report.layers} == {"kept"}


@pytest.mark.parametrize("state", [1, 2])
@pytest.mark.parametrize("masked", ["reset", "runs on"])
def test_a_masked_step_that_changes_a_state_is_only_unrolled(masked, state):
    source = build(activation="swish", steps=4)
    blend = [node for node in body(source).node if node.op_type == "Where"][state]
    blend.input[2] = blend.input[1] if masked == "runs on" else "nothing"
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0), "nothing"))
    assert refusal(source, target="cpu")
    assert_same(fuse_all(source, target="unrolled"), source)


EXPORTS = [f"keras3/keep_{name}" for name in ("swish", "layer_norm", "conv_lstm", "softplus")]
EXPORTS += [f"exporters/pytorch/keep_scripted_{name}" for name in ("norm", "swish")]


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("target", ["cpu", "unrolled"])
@pytest.mark.quick("cpu-keras3/keep_conv_lstm", "cpu-*scripted_norm", "unrolled-keras3/keep_layer_norm")
def test_exports_give_what_their_framework_gives(name, target):
    path = ROOT / "models" / f"{name}.onnx"
    feeds, outputs = stored(path)
    fused = fuse_all(path, target=target, fix={key: x.shape for key, x in feeds.items() if target == "unrolled"})
    assert_close(run(fused, feeds), [outputs[value.name] for value in fused.graph.output])
    assert not [node.op_type for node in nodes(fused.graph) if "Sequence" in node.op_type]
    assert all(word in maskfuse.inspect(path).layers[0].reason for word in ("--target cpu", "unrolled"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("given_state", [False, True])
@pytest.mark.parametrize("twist", ["projection", "context"])
@pytest.mark.quick("*-generic")
def test_a_projection_or_a_context_becomes_a_native_op(twist, given_state, target):
    source = build(twist=twist, given_state=given_state, outputs=("sequence", "hidden", "cell"))
    fused = fuse_all(source, target=target, check=target == "generic")
    assert ops(fused, NATIVE | CONTROL) == ["LSTM"]
    assert_same(fused, source)


def as_einsum(node):
    return [helper.make_node("Einsum", node.input, node.output, equation="bi,io->bo")]


def as_transposed(node):
    (x, w), (y,) = node.input, node.output
    turned = [helper.make_node("Transpose", [name], [f"{y}.{name}"]) for name in (w, x)]
    product = helper.make_node("MatMul", [each.output[0] for each in turned], [f"{y}.t"])
    return [*turned, product, helper.make_node("Transpose", product.output, [y])]


@pytest.mark.parametrize("spelling", [as_einsum, as_transposed])
def test_other_spellings_of_a_product(spelling):
    source = build(cell="gru")
    graph = body(source)
    respelled = [new for node in graph.node for new in (spelling(node) if node.op_type == "MatMul" else [node])]
    graph.CopyFrom(helper.make_graph(respelled, "body", graph.input, graph.output))
    assert_same(fuse_all(source), source)


@pytest.mark.parametrize("op", ["Tanh", "Softplus", "Erf", "Abs"])
def test_any_elementwise_operator_on_a_steps_input(op):
    source = build()
    step = first(helper.make_model(body(source)), "Gather").output[0]
    graph = body(source)
    graph.node.insert(1, helper.make_node(op, ["raw"], [step]))
    graph.node[0].output[0] = "raw"
    assert_same(fuse_all(source), source)


@pytest.mark.parametrize("target", TARGETS)
def test_a_batch_major_op_becomes_time_major(target):
    def model(layout):
        g = Sketch()
        x, weights = g.input("x", ["batch", "steps", 3]), (g.weights(1, 12, 3), g.weights(1, 12, UNITS))
        y = g("GRU", x if layout else g.swap(x), *weights, hidden_size=UNITS, layout=layout, linear_before_reset=1)
        return g.model(y if layout else g("Transpose", y, perm=[2, 0, 1, 3]))

    result = maskfuse.fuse(model(1), target=target, check=False)
    assert [(layer.status, layer.cell) for layer in result.report.layers] == [("fused", "GRU")]
    assert_same(result.model, model(0))


def time_distributed(count_axis=1):
    """A GRU, and then a Loop that copies slices as often as the input is long along an axis."""
    g = Sketch()
    x = g.input("x", ["batch", "steps", 3])
    y, inner = g.native(g.swap(x), op="GRU", linear_before_reset=1)[0], g.inner()
    scalars = [helper.make_tensor_value_info(name, kind, []) for name, kind in (("i", INT64), ("on", TensorProto.BOOL))]
    ends = [(inner("Identity", "on"), TensorProto.BOOL, []), (inner("Gather", y, "i"), FLOAT, [None, None])]
    graph = helper.make_graph(inner.nodes, "body", scalars, [helper.make_tensor_value_info(*end) for end in ends])
    copied = g("Loop", g("Gather", g("Shape", x), count_axis), np.array(True), body=graph)
    return g.model(g("MatMul", g.swap(copied), g.weights(UNITS, 2)))


def test_a_loop_that_only_slices_is_removed():
    result = maskfuse.fuse(time_distributed())
    assert result.report.confirmed and lowerings(result) == {"a copy"} and not ops(result.model, CONTROL)
    assert_same(result.model, time_distributed())
    assert maskfuse.fuse(time_distributed(), stream=True).report.confirmed


def test_a_loop_over_the_batch_is_mended():
    assert maskfuse.fuse(time_distributed(0), stream=True).report.confirmed
    result = maskfuse.fuse(time_distributed(0))
    assert result.report.confirmed and result.report.repaired
    assert_same(result.model, time_distributed(1))


def test_a_users_if_is_not_taken_for_maskfuses():
    ours = fuse_all(build(steps=3, features=40, units=64), target="cpu")
    assert "convert the original" in maskfuse.inspect(ours, target="unrolled").layers[0].reason
    onnx.helper.strip_doc_string(ours)
    again = maskfuse.fuse(ours, check=False, target="unrolled", fix={"x": [7, 3, 40]})
    assert "kept" in {layer.status for layer in again.report.layers}
    assert_same(again.model, ours, [(7, 3)])


def test_a_state_of_zeros_that_no_step_changes():
    """It is the same in every step, but has a row for each sequence. So it is no part of the work on all steps."""
    source = onnx.load(ROOT / "models" / "keras2" / "keep_extra_term.onnx")
    graph = body(source)
    graph.node.append(helper.make_node("Identity", [graph.input[4].name], ["unchanged"]))
    graph.output[3].name = "unchanged"
    assert_same(fuse_all(source, target="cpu"), source, SIZES)


def test_a_first_step_whose_product_was_folded():
    """`nn.RNN` from PyTorch's default exporter, with fixed sizes and its sequence returned."""
    g = Sketch()
    inputs = g("MatMul", g.input("x", [3, 2, 5]), g.weights(5, UNITS))
    recurrent, bias, steps = g.name(g.weights(UNITS, UNITS)), g.weights(UNITS), []
    for step in range(3):
        carried = g("Add", g("MatMul", steps[-1], recurrent), bias) if steps else np.tile(bias, (1, 2, 1))
        steps.append(g("Tanh", g("Add", carried, g("Squeeze", g("Slice", inputs, [step], [step + 1], [0]), [0]))))
    source = g.model(g("Concat", *steps, axis=0))
    fused = fuse_all(source)
    assert ops(fused, NATIVE | {"Tanh"}) == ["RNN"]
    assert_same(fused, source)


def scanned(g, step, shape, *sequences):
    """A Scan with one state. `step` makes the new one of "h", and of the slices "s0" and "s1"."""
    inner = g.inner()
    inner.weights = g.weights
    names = ["h", *(f"s{at}" for at in range(len(sequences))), step(inner)]
    values = [helper.make_tensor_value_info(name, FLOAT, [None] * len(shape)) for name in names]
    graph = helper.make_graph(inner.nodes, "body", values[:-1], values[-1:], inner.stored)
    return g.model(g("Scan", np.zeros(shape, np.float32), *sequences, body=graph, num_scan_inputs=len(sequences)))


def as_a_channel(g):
    """Keras' LayerNormalization, for one row."""
    image = g("Reshape", "h", [1, 1, UNITS, 1])
    centred = g("Reshape", g("Sub", image, g("ReduceMean", image, axes=[0, 2, 3])), [1, UNITS])
    return g("MatMul", centred, g.weights(UNITS, UNITS))


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize(
    ("shape", "work"),
    [([1, UNITS], as_a_channel), ([1, 3, 5], lambda g: g("Conv", "h", g.weights(3, 3, 3), pads=[1, 1]))],
    ids=["normalised", "convolved"],
)
def test_a_batch_of_one_is_not_taken_for_another_axis(shape, work, target):
    g = Sketch()
    source = scanned(g, lambda g: g("Tanh", g("Add", work(g), "s0")), shape, g.input("x", [4, *shape]))
    assert_same(fuse_all(source, target=target), source)


def test_a_cell_that_forgets_a_nan_is_confirmed():
    """Only the source's blend keeps it, by multiplying the old state by zero."""

    def step(g):
        new = g("Add", g("MatMul", "s0", g.weights(UNITS, UNITS)), g("Cast", g("Greater", "h", 0.0), to=FLOAT))
        return g("Add", g("Mul", "s1", new), g("Mul", g("Sub", 1.0, "s1"), "h"))

    g = Sketch()
    mask = g("Cast", g("Unsqueeze", g.input("mask", [6, 3], TensorProto.BOOL), [2]), to=FLOAT)
    report = maskfuse.fuse(scanned(g, step, [3, UNITS], g.input("x", [6, 3, UNITS]), mask), target="cpu").report
    assert report.confirmed and report.layers[0].status == "fused"
