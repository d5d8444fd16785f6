"""The five reported models, each through the command line, the API and the plugin, against Keras' own outputs."""

import numpy as np
import onnx
import pytest

import maskfuse
from maskfuse.cli import main

from .support import assert_close, assert_native, definitions, keras_outputs, reference, run, specs_of, tf2onnx

REPORTS = [name for name in definitions.DEFINITIONS if name.startswith("report")]


def through_the_command_line(model, feeds, folder):
    model.save(folder / "model.keras")
    assert main(["convert", str(folder / "model.keras"), "--strict"]) == 0
    return onnx.load(folder / "model.fused.onnx")


def through_the_api(model, feeds, folder):
    result = maskfuse.from_keras(model)
    assert result.report.confirmed
    assert result.report.keras.status == "passed"
    return result.model


def through_the_plugin(model, feeds, folder):
    from maskfuse.rewriters import REWRITERS

    return tf2onnx.convert.from_keras(model, specs_of(model, feeds), custom_rewriter=REWRITERS)[0]


@pytest.mark.parametrize("door", [through_the_command_line, through_the_api, through_the_plugin])
@pytest.mark.parametrize("name", REPORTS)
def test_a_reported_model_is_native_and_matches_keras(name, door, tmp_path):
    model, feeds = reference(name)
    fused = door(model, feeds, tmp_path)
    assert_native(fused)
    has_state = name == "report5_stateful" and door is not through_the_plugin
    states = {"gru_state_0": np.zeros((2, definitions.UNITS), np.float32)} if has_state else {}
    assert [value.name for value in fused.graph.input] == [*feeds, *states]
    got = run(fused, feeds | states)[: len(model.outputs)]
    assert_close(got, keras_outputs(model, feeds))

    if name == "report3_explicit_mask":
        flipped = feeds | {"mask": ~feeds["mask"]}
        assert_close(run(fused, flipped), keras_outputs(model, flipped))
        assert not np.allclose(run(fused, flipped)[0], got[0], atol=1e-2)
    if name == "report4_eight_ways":
        forward, _, backward, backward_zeroed = got[:4]  # the numbers are those of the report, from TensorFlow 2.11
        np.testing.assert_allclose(forward[0, :2], [-0.02429421, -0.09013332], atol=1e-6)
        np.testing.assert_allclose(backward[0, :2], [-0.05535218, -0.11682055], atol=1e-6)
        assert not backward_zeroed.any()
