"""How int8 judges a state that is fed back, which layer it leaves in float32, and which outputs have labels."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import run, session

import maskfuse

UNITS = 32
FEATURES = 16


def model_of(nodes, inputs, outputs, weights):
    def declared(shapes):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    stored = [numpy_helper.from_array(np.asarray(value, "f"), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "model", declared(inputs), declared(outputs), stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=8)


def half_chaotic(steps, reads, final_axes=()):
    """An RNN whose first half is calm, and whose second half magnifies any rounding. `y` has the units in `reads`."""
    rng = np.random.default_rng(0)
    half = UNITS // 2
    recurrent = np.zeros((1, UNITS, UNITS))
    recurrent[0, :half, :half] = rng.normal(size=(half, half)) * 0.05
    recurrent[0, half:, half:] = rng.normal(size=(half, half)) * 1.2
    weights = {"w": rng.normal(size=(1, UNITS, FEATURES)) * 0.2, "r": recurrent, "keep": np.zeros(UNITS)}
    weights["keep"][reads] = 1
    nodes = [
        helper.make_node("RNN", ["x", "w", "r", "", "", "h"], ["all", "last"], hidden_size=UNITS, name="cell"),
        helper.make_node("Mul", ["all", "keep"], ["y"]),
        helper.make_node("Identity", ["last"], ["final"]),
    ]
    state = [1, "batch", UNITS]
    outputs = {"y": [steps, 1, "batch", UNITS], "final": state}
    if final_axes:
        nodes[-1] = helper.make_node("Squeeze", ["last"], ["final"], axes=final_axes)
        outputs["final"] = state[1:]
    return model_of(nodes, {"x": [steps, "batch", FEATURES], "h": state}, outputs, weights)


def test_a_state_is_judged_by_the_other_outputs():
    source = half_chaotic(40, reads=slice(UNITS // 2))
    result = maskfuse.fuse(source, int8=True)
    assert any("state 'final' is off" in warning for warning in result.report.warnings)
    rng = np.random.default_rng(1)
    exact, small = session(source), session(result.model)
    exact_state = small_state = np.zeros((1, 2, UNITS), "f")
    for x in rng.normal(size=(20, 40, 2, FEATURES)).astype("f"):
        want, exact_state = exact.run(None, {"x": x, "h": exact_state})
        got, small_state = small.run(None, {"x": x, "h": small_state})
        assert np.abs(got - want).max() < 0.05


def test_an_output_that_cannot_be_fed_back_is_judged_as_a_result():
    with pytest.raises(maskfuse.ParityError, match="output 'final' is off"):
        maskfuse.fuse(half_chaotic(40, reads=slice(UNITS // 2), final_axes=[0]), int8=True)


@pytest.mark.thorough
def test_drift_that_no_single_call_shows_fails():
    feeds = {"x": np.random.default_rng(1).normal(size=(1, 8, FEATURES)).astype("f"), "h": np.zeros((1, 8, UNITS), "f")}
    with pytest.raises(maskfuse.ParityError, match=r"over a long run .* layer 'cell'") as error:
        maskfuse.fuse(half_chaotic(1, reads=slice(None)), int8=True, inputs=feeds)
    assert "--inputs" not in str(error.value)


def test_a_failure_on_generated_inputs_names_the_option():
    with pytest.raises(maskfuse.ParityError, match=r"layer 'cell'.* generated inputs.* --inputs"):
        maskfuse.fuse(half_chaotic(40, reads=slice(None)), int8=True)


def test_the_layer_to_blame_stays_in_float():
    rng = np.random.default_rng(0)
    shapes = {"w1": (1, UNITS, FEATURES), "r1": (1, UNITS, UNITS), "w2": (1, UNITS, FEATURES), "r2": (1, UNITS, UNITS)}
    weights = {name: rng.normal(size=shape) * (0.8 if name == "r2" else 0.1) for name, shape in shapes.items()}
    nodes = [
        helper.make_node("RNN", ["x", "w1", "r1"], ["a"], hidden_size=UNITS, name="calm"),
        helper.make_node("RNN", ["x", "w2", "r2"], ["b"], hidden_size=UNITS, name="chaotic"),
        helper.make_node("Add", ["a", "b"], ["y"]),
    ]
    source = model_of(nodes, {"x": [30, "batch", FEATURES]}, {"y": [30, 1, "batch", UNITS]}, weights)
    result = maskfuse.fuse(source, int8=True)
    assert any(warning.startswith("float32 is kept for layer 'chaotic', since") for warning in result.report.warnings)
    assert {tensor.name for tensor in result.model.graph.initializer} & set(shapes) == {"w2", "r2"}
    feeds = {"x": rng.normal(size=(30, 4, FEATURES)).astype("f")}
    assert 0 < np.abs(run(result.model, feeds)[0] - run(source, feeds)[0]).max() < 0.05


@pytest.mark.parametrize(("last", "labels"), [("Softmax", 9), ("LogSoftmax", 9), ("Sigmoid", 0), ("Identity", 0)])
def test_only_scores_of_classes_have_labels(last, labels):
    rng = np.random.default_rng(0)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["z"]), helper.make_node(last, ["z"], ["y"])]
    weights = {"w": rng.normal(size=(FEATURES, UNITS)) * 0.3}
    source = model_of(nodes, {"x": ["batch", FEATURES]}, {"y": ["batch", UNITS]}, weights)
    report = maskfuse.fuse(source, int8=True, inputs={"x": rng.normal(size=(9, FEATURES)).astype("f")}).report
    assert report.quantised[0].labels == labels
