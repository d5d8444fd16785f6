"""A model with nothing to rewrite is still run, and looked at for what no comparison with it can show."""

import json

import onnx
import pytest
from graphs import build
from natives import FEATURES, FLOAT, UNITS, Sketch
from samples import unmasked
from support import said

import maskfuse


def test_a_model_that_runs():
    report = maskfuse.fuse(unmasked(op="RNN")).report
    assert (report.trial_run.status, report.warnings, report.layers) == ("passed", (), ())


def test_a_model_that_onnx_runtime_cannot_load(cli, error):
    g = Sketch()
    onnx.save(g.model(g("MatMul", g.input("x", [1, 2, 3]), g.weights(4, 4))), "b.onnx")
    assert "ONNX Runtime cannot load the model" in error("convert", "b.onnx", "--strict", status=3)
    assert "ONNX Runtime cannot load the model" in cli("convert", "b.onnx").out
    assert json.loads(cli("convert", "b.onnx", "--json").out)["trial_run"]["status"] == "failed"
    cli("convert", "b.onnx", "--strict", "--no-check")


def test_weights_that_the_exporter_joined_wrongly():
    """As PyTorch's default exporter does for an LSTM with a projection."""
    g = Sketch()
    kernel = g("Concat", g.weights(1, 16, FEATURES), g.weights(1, 2, UNITS), axis=0)
    x, recurrent = g.input("x", [5, 2, FEATURES]), g.weights(2, 16, UNITS)
    source = g.model(g("LSTM", x, kernel, recurrent, hidden_size=UNITS, direction="bidirectional"))
    assert "cannot load the model" in maskfuse.fuse(source).report.trial_run.detail


def test_shared_weights_beside_a_mask_that_is_shaped_like_their_result():
    g = Sketch()
    x, shared = g.input("x", ["batch", UNITS]), g.name(g.weights(UNITS, UNITS))
    mask, outputs = g.input("mask", ["batch", UNITS]), []
    for _ in range(3):
        x = g("MatMul", x, shared)
        outputs.append(g("Reshape", g("Neg", mask), g("Shape", x)))
    assert maskfuse.inspect(g.model(x, *outputs)).layers == ()


def test_a_dense_layer_that_is_used_twice_is_no_recurrent_layer():
    g = Sketch()
    x, shared = g.input("x", ["batch", "steps", UNITS]), g.name(g.weights(UNITS, UNITS))
    for _ in range(3):
        x = g("Tanh", g("MatMul", x, shared))
    assert maskfuse.inspect(g.model(x)).layers == ()


def test_unrolled_steps_of_any_cell_are_listed():
    (layer,) = maskfuse.inspect(build(form="unrolled", steps=4, twist="layer_norm")).layers
    assert (layer.status, layer.form) == ("kept", "unrolled")


@pytest.mark.parametrize("twist", [None, "layer_norm"])
def test_steps_that_were_traced_on_a_dynamic_axis(twist):
    source = build(form="unrolled", steps=5, masking=None, twist=twist)
    assert "traced" not in said(maskfuse.fuse(source, check=False).report)
    source.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "steps"
    assert "traced at 5 steps" in said(maskfuse.fuse(source, check=False).report)


def with_head(head):
    source, g = build(), Sketch()
    g.names = (f"head{number}" for number in range(99))
    source.graph.output[0].name = head(g, source.graph.output[0].name)
    source.graph.node.extend(g.nodes)
    source.graph.initializer.extend(g.stored)
    return source


def attention(g, y, bias=None):
    scores = g("MatMul", y, g("Transpose", y, perm=[0, 2, 1]))
    return g("MatMul", g("Softmax", g("Add", scores, bias) if bias else scores), y)


def weights_of(g, axis):
    return g("Unsqueeze", g("Cast", "mask", to=FLOAT), [axis])


@pytest.mark.parametrize(
    ("head", "is_lost"),
    [
        (lambda g, y: g("ReduceMean", y, axes=[1]), True),
        (attention, True),
        (lambda g, y: g("Mul", y, g("Softmax", g("MatMul", y, g.weights(UNITS, 1)), axis=1)), True),
        (lambda g, y: g("ReduceMean", g("Mul", y, weights_of(g, 2)), axes=[1]), False),
        (lambda g, y: attention(g, y, g("Mul", g("Sub", weights_of(g, 1), 1.0), 1e9)), False),
        (lambda g, y: g("Softmax", g("Sub", y, g("ReduceMean", y, axes=[2]))), False),
    ],
)
@pytest.mark.quick("attention-True", "*-True0", "*-False0")
def test_a_mask_that_is_lost_before_pooling_or_attention(head, is_lost):
    assert ("the mask is lost" in said(maskfuse.fuse(with_head(head), check=False).report)) == is_lost


def test_the_check_finds_sizes_that_the_source_takes():
    source, g = build(masking=None), Sketch()
    g.names = (f"front{number}" for number in range(99))
    frames = g("Conv", g.input("audio", ["batch", 1, "samples"]), g.weights(FEATURES, 1, 800), strides=[400])
    source.graph.node[0].input[0] = g("Transpose", frames, perm=[0, 2, 1])
    for node in g.nodes[::-1]:
        source.graph.node.insert(0, node)
    source.graph.initializer.extend(g.stored)
    source.graph.input[0].CopyFrom(g.inputs[0])
    assert maskfuse.fuse(source).report.confirmed
