"""Exports from PyTorch, flax, TensorFlow 1 and other setups of Keras 3, against what the framework computed."""

import json

import numpy as np
import onnx
import pytest
from support import (
    CONTROL,
    NATIVE,
    ROOT,
    TARGETS,
    assert_close,
    assert_matches_stored,
    export_id,
    ops,
    refusal,
    run,
    stored,
)

import maskfuse
from maskfuse.cli import main

FOLDER = ROOT / "models" / "exporters"
EXPORTS = sorted(path for path in FOLDER.glob("*/*.onnx") if not path.name.endswith(".fused.onnx"))
BINARY = [path for path in EXPORTS if path.stem.startswith("binary_")]
FUSABLE = [path for path in EXPORTS if not path.stem.startswith(("keep_", "binary_", "not_"))]
REASONS = {
    "keep_cell_clip": "equation: the cell clips its cell state",
    "keep_steps_under_if": "masking: each step runs under an If of its own",
    "keep_scripted_norm": "operator: the cell normalises its values",
    "keep_scripted_swish": "activation: activation swish has no native form",
    "keep_block_lstm": "operator: BlockLSTM is a TensorFlow op that no ONNX runtime loads",
}


def assert_all_native(result, path):
    """One native op for each layer at most, and nothing left of the steps."""
    assert {layer.status for layer in result.report.layers} == {"fused"}
    assert 0 < len(ops(result.model, NATIVE)) <= len(result.report.layers) <= 2
    assert not ops(result.model, CONTROL | {"Tanh", "Sigmoid"})
    assert result.report.confirmed
    assert_matches_stored(result.model, path)


@pytest.mark.parametrize("path", FUSABLE, ids=export_id)
@pytest.mark.quick(
    "flax/gru_lengths",
    "keras3-jax/lstm_last",
    "keras3-torch/gru_sequence",
    "pytorch/dynamo_blend",
    "pytorch/scripted_writes_by_index",
    "tensorflow1/*joined*",
)
def test_fuses_to_what_the_framework_computes(path):
    source = onnx.load(path)
    result = maskfuse.fuse(source)
    assert_all_native(result, path)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.model.graph.input == source.graph.input
    for before, after in zip(source.graph.output, result.model.graph.output, strict=True):
        # PyTorch declares an axis too many after a scripted unbind.
        rank = stored(path)[1][before.name].ndim
        assert after == before or len(after.type.tensor_type.shape.dim) == rank != len(
            before.type.tensor_type.shape.dim
        )


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
def test_every_target_matches_and_leaves_nothing_that_looks_unfused(target):
    for path in FUSABLE:
        fused = maskfuse.fuse(path, check=False, target=target).model
        assert_matches_stored(fused, path)
        again = maskfuse.fuse(fused, check=False, target=target)
        assert (again.report.layers, again.model) == ((), fused), path


@pytest.mark.parametrize("name", REASONS)
def test_what_stays_is_listed_with_its_reason(name):
    assert refusal(onnx.load(next(FOLDER.glob(f"*/{name}.onnx")))).startswith(REASONS[name])


def test_strict_fails_on_steps_that_stay(tmp_path):
    path = FOLDER / "tensorflow1" / "keep_steps_under_if.onnx"
    arguments = ["convert", str(path), "-o", str(tmp_path / "out.onnx")]
    assert main(arguments) == 0
    assert main([*arguments, "--strict"]) == 3


def test_gates_and_shared_weights_alone_are_no_layer():
    assert maskfuse.inspect(FOLDER / "pytorch" / "not_recurrent.onnx").layers == ()


@pytest.mark.parametrize("path", BINARY, ids=export_id)
@pytest.mark.quick("pytorch/binary_traced_float")
def test_a_mask_of_numbers_is_fused_only_on_the_users_word(path):
    reason = refusal(onnx.load(path))
    assert reason.startswith("masking: the mask comes from the input 'mask'")
    assert "--assume-binary mask" in reason
    result = maskfuse.fuse(path, assume_binary=["mask"])
    assert_all_native(result, path)
    assert result.report.assumed_binary == ("mask",)


def test_the_command_line_records_the_assumption(tmp_path, capsys):
    output = tmp_path / "out.onnx"
    assert main(["convert", str(BINARY[0]), "-o", str(output), "--assume-binary", "mask", "--strict", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["assumed_binary"] == ["mask"]
    assert_matches_stored(onnx.load(output), BINARY[0])


def test_only_an_input_can_be_assumed_binary():
    with pytest.raises(maskfuse.MaskfuseError, match="the model's inputs are 'x', 'mask'"):
        maskfuse.fuse(BINARY[0], assume_binary=["attention_mask"])


def test_the_weights_that_an_old_opset_lists_as_inputs_are_built_in():
    (warning,) = [
        warning
        for warning in maskfuse.fuse(FOLDER / "tensorflow1" / "static_opset8.onnx", check=False).report.warnings
        if "lists its weights as inputs" in warning
    ]
    assert "built in" in warning


def test_a_stack_with_fed_states_takes_other_sizes():
    path = FOLDER / "tensorflow1" / "dynamic_fed_stack.onnx"
    feeds = {name: array[2:3] for name, array in stored(path)[0].items()}
    feeds["x:0"] = np.tile(feeds["x:0"], (1, 3, 1))
    assert_close(run(maskfuse.fuse(path, check=False).model, feeds), run(path, feeds))
