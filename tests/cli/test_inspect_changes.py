"""`inspect` says what would stop an option that changes a model, and agrees with `convert`."""

import json
import subprocess

import onnx
import pytest
from graphs import build

import maskfuse


def over_all_steps():
    """A Softmax along time follows the layer, which no stream can compute."""
    source = build(masking=None, outputs=("sequence",))
    output = source.graph.output[0]
    source.graph.node.append(onnx.helper.make_node("Softmax", [output.name], ["weights"], axis=1))
    output.name = "weights"
    return source


def with_a_weight_for_each_step():
    source = build(masking=None, steps=5, outputs=("sequence",))
    output = source.graph.output[0]
    weights = onnx.helper.make_tensor("by_step", onnx.TensorProto.FLOAT, [5, 1], [1, 2, 3, 4, 5])
    source.graph.initializer.append(weights)
    source.graph.node.append(onnx.helper.make_node("Mul", [output.name, "by_step"], ["weighed"]))
    output.name = "weighed"
    return source


@pytest.mark.parametrize(
    ("make", "flags"),
    [(over_all_steps, "--stream"), (with_a_weight_for_each_step, "--add-mask x"), (build, "--dynamic --time-axis z:1")],
)
def test_an_obstacle_is_the_error_of_convert(make, flags, cli):
    onnx.save(make(), "b.onnx")
    error = json.loads(cli("convert", "b.onnx", *flags.split(), "--no-check", "--json", status=2).out)
    document = json.loads(cli("inspect", "b.onnx", *flags.split(), "--json").out)
    assert document["obstacles"] == [{"code": error["code"], "message": error["message"]}]
    assert document["layers"][0]["status"] == "fusable"
    assert f"convert would stop: {error['message']}" in cli("inspect", "b.onnx", *flags.split()).out


def test_each_option_has_its_own_obstacle():
    first, second = maskfuse.inspect(over_all_steps(), add_mask="x", stream=True).obstacles
    assert first.message.startswith("cannot add a mask") and second.message.startswith("cannot stream")


@pytest.mark.parametrize(
    "options", [{"stream": True}, {"add_mask": "lengths"}, {"dynamic": True}, {"fix": {"x": [1, 9, 3]}}], ids=str
)
@pytest.mark.fresh_runtime
def test_it_lists_the_inputs_and_outputs_that_convert_would_change(options, monkeypatch):
    source = build(masking=None, steps=5)
    monkeypatch.setattr(subprocess, "Popen", None)
    inspection = maskfuse.inspect(source, **options)
    assert not inspection.obstacles and inspection.interface
    assert inspection.interface == maskfuse.fuse(source, check=False, **options).report.interface
