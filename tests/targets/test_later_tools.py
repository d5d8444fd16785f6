"""The tools that people run on a fused model next."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from graphs import build, feeds_for
from support import BOTH, EXAMPLE, assert_close, assert_same, fuse_all, ops, run, session

LAYERS = [
    {"vocabulary": 5, "outputs": ("last", "cell")},
    {"directions": BOTH, "layers": 2},
    {"cell": "gru", "masking": None, "given_state": True},
    {"layers": 2, "masking": None, "steps": 5},
    {"vocabulary": 5, "directions": BOTH, "batch": 3},
]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=["tokens", "stack", "unmasked", "fixed steps", "fixed batch"])
each_target = pytest.mark.parametrize("target", ["generic", "cpu", "cuda", "portable"])


def wide(**layer):
    """Large enough for the cpu target to write its branches. Sizes are named as by tf2onnx, which misleads onnxslim."""
    model = build(features=24, units=32, scale=0.15, **layer)
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim if dim.dim_param):
        dim.dim_param = {"batch": "unk__401", "steps": "unk__402"}[dim.dim_param]
    return model


def input_sizes(model):
    return [[dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in model.graph.input]


def slim(model):
    return pytest.importorskip("onnxslim").slim(model)


def simplify(model):
    return pytest.importorskip("onnxsim").simplify(model)[0]


def infer_symbolically(model):
    pytest.importorskip("sympy")
    tool = pytest.importorskip("onnxruntime.tools.symbolic_shape_infer")
    return tool.SymbolicShapeInference.infer_shapes(model, auto_merge=True)


@each_layer
@each_target
@pytest.mark.parametrize("tool", [slim, simplify, infer_symbolically])
@pytest.mark.quick("slim-generic-tokens")
def test_sizes_stay_dynamic(tool, target, layer):
    source = wide(**layer)
    processed = tool(fuse_all(source, target=target))
    assert input_sizes(processed) == input_sizes(source)
    assert_same(processed, source, sizes=[(7, 6), (1, 1), (70, 3)])


@pytest.mark.parametrize(
    "layer",
    [{"vocabulary": 5, "outputs": ("last",)}, {"vocabulary": 5}, {"masking": None, "features": 5}],
    ids=["last", "sequence", "unmasked"],
)
@pytest.mark.quick("last")
def test_an_empty_input_still_runs_after_onnxslim(layer):
    source = build(**layer)
    slimmed = slim(fuse_all(source))
    for sizes in (0, 3), (2, 0):
        (result,) = run(slimmed, feeds_for(source, *sizes))
        assert len(result) == sizes[0]


def test_the_example_stays_dynamic_after_onnxslim():
    assert input_sizes(slim(fuse_all(EXAMPLE))) == [[0, 0]]


@pytest.mark.parametrize("layer", LAYERS[:2], ids=["tokens", "stack"])
@each_target
@pytest.mark.quick("generic-tokens")
def test_int8_with_rows_that_are_all_padding(target, layer, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization", exc_type=ImportError)
    source = wide(**layer)
    onnx.save(fuse_all(source, target=target), tmp_path / "fused.onnx")
    quantization.quantize_dynamic(tmp_path / "fused.onnx", tmp_path / "small.onnx")
    small = onnx.load(tmp_path / "small.onnx")
    assert "DynamicQuantizeLSTM" in ops(small) or target == "cpu"
    for seed in range(3):
        feeds = feeds_for(source, 9, 12, seed)
        assert_close(run(small, feeds), run(source, feeds), tolerance=0.04)


@each_layer
@each_target
@pytest.mark.quick("*-tokens")
def test_float16(target, layer):
    float16 = pytest.importorskip("onnxruntime.transformers.float16", exc_type=ImportError)
    source = wide(**layer)
    half = float16.convert_float_to_float16(fuse_all(source, target=target), keep_io_types=True)
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in half.graph.initializer}
    assert_same(half, source, sizes=[(7, 6), (1, 1), (70, 3)], tolerance=5e-3)


def test_float16_with_a_layer_inside_a_branch():
    float16 = pytest.importorskip("onnxruntime.transformers.float16", exc_type=ImportError)
    source = build()
    graph = source.graph
    branch = onnx.helper.make_graph(graph.node, "layer", [], graph.output)
    zeros = onnx.helper.make_node(
        "Constant", [], ["zeros"], value=onnx.numpy_helper.from_array(np.zeros((1, 1, 4), "f"))
    )
    other = onnx.helper.make_graph([zeros], "other", [], [onnx.helper.make_tensor_value_info("zeros", 1, None)])
    del graph.node[:]
    graph.node.add(op_type="Size", input=["x"], output=["size"])
    graph.node.append(onnx.helper.make_node("Cast", ["size"], ["has_data"], to=onnx.TensorProto.BOOL))
    graph.node.append(onnx.helper.make_node("If", ["has_data"], ["chosen"], then_branch=branch, else_branch=other))
    graph.output[0].name = "chosen"
    half = float16.convert_float_to_float16(fuse_all(source), keep_io_types=True)
    assert_same(half, source, tolerance=5e-3)


def test_float16_with_a_minimum_after_the_layer():
    float16 = pytest.importorskip("onnxruntime.transformers.float16", exc_type=ImportError)
    source = wide(**LAYERS[1])
    sequence = source.graph.output[0]
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0.1, np.float32), "cap"))
    source.graph.node.append(onnx.helper.make_node("Min", [sequence.name, "cap"], ["capped"], "cap_node"))
    sequence.name = "capped"
    half = float16.convert_float_to_float16(fuse_all(source, target="cpu"), keep_io_types=True)
    assert_same(half, source, tolerance=5e-3)


@pytest.mark.thorough
def test_the_ort_format(tmp_path):
    pytest.importorskip("flatbuffers")
    source, targets = wide(**LAYERS[1]), ("generic", "cpu", "portable")
    for target in targets:
        onnx.save(fuse_all(source, target=target), tmp_path / f"{target}.onnx")
    tool = [sys.executable, "-m", "onnxruntime.tools.convert_onnx_models_to_ort"]
    subprocess.run([*tool, tmp_path, "--optimization_style", "Fixed"], check=True, capture_output=True)
    for target in targets:
        for feeds in feeds_for(source), feeds_for(source, 70, 3):
            got = session(tmp_path / f"{target}.ort").run(None, feeds)
            np.testing.assert_allclose(got[0], run(source, feeds)[0], atol=2e-5)
