"""What each target promises, and the runtimes that it is for."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import GATES, build, feeds_for
from support import CONTROL, EXAMPLE, NATIVE, ROOT, assert_close, assert_same, fuse_all, nodes, ops, run

import maskfuse

BOTH = ("forward", "backward")
HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
# Large enough for the cpu target to cut time into stretches.
WIDE = {"features": 40, "units": 64, "scale": 0.1}
PORTABLE = [
    {"cell": "lstm", "vocabulary": 5, "outputs": ("last",)},
    {"cell": "lstm", "directions": BOTH, "emit": "zero", "layers": 2},
    {"cell": "gru", "directions": ("backward",), "given_state": True, "outputs": ("sequence", "hidden")},
    {"cell": "gru_before", "masking": "lengths"},
    {"cell": "rnn", "emit": "zero", "outputs": ("sequence", "last")},
    {"cell": "gru", "masking": None, "directions": BOTH},
]


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize(
    "layer",
    [
        {"outputs": ("last",), "vocabulary": 5, "opset": 11},
        {"outputs": ("sequence", "hidden", "cell"), "given_state": True, "emit": "state", "directions": ("backward",)},
        {"directions": BOTH, "layers": 2, "emit": "zero", "masking": "lengths", "opset": 18},
    ],
    ids=["last", "states", "stack"],
)
def test_cpu_is_exact_on_both_sides_of_its_choice(cell, layer):
    source = build(cell=cell, **WIDE, **layer)
    fused = fuse_all(source, target="cpu")
    assert {"If", "Loop"} == set(ops(fused, CONTROL))
    assert_same(fused, source, sizes=[(1, 9), (7, 6), (97, 41), (3000, 1), (7, 900)])
    again = maskfuse.fuse(fused, check=False, target="cpu")
    assert (again.model, again.report.layers) == (fused, ())


def test_cpu_is_confirmed_and_barely_larger():
    source = build(features=32, units=32, scale=0.2, outputs=("last",))
    result = maskfuse.fuse(source, target="cpu")
    assert result.report.confirmed
    assert "Loop" in ops(result.model)
    assert result.model.ByteSize() <= 1.2 * fuse_all(source).ByteSize()


def test_cpu_leaves_tiny_layers_as_one_node():
    assert fuse_all(EXAMPLE, target="cpu") == fuse_all(EXAMPLE)


@pytest.mark.parametrize(
    ("layer", "warning"),
    [
        ({"cell": "lstm"}, None),
        ({"cell": "gru"}, None),
        ({"cell": "gru_before"}, "no GRU with reset_after=False"),
        ({"gate": "hard_sigmoid2"}, "no LSTM with activations HardSigmoid, Tanh, Tanh"),
        ({"cell": "rnn", "activation": "relu"}, "no RNN with activations Relu"),
        ({"peepholes": True}, "no LSTM with peepholes"),
    ],
)
def test_cuda_is_the_generic_graph_with_warnings(layer, warning):
    source = build(**layer)
    result = maskfuse.fuse(source, check=False, target="cuda")
    assert result.model == fuse_all(source)
    expected = [f"the CUDA provider will run this layer on the CPU: it has {warning}"] if warning else []
    assert list(result.report.layers[0].warnings) == expected
    assert list(maskfuse.inspect(result.model, target="cuda").layers[0].warnings) == expected


@pytest.mark.skipif(HAS_CUDA, reason="the CUDA provider is installed")
def test_a_missing_cuda_provider_is_an_error():
    for attempt in (maskfuse.check, maskfuse.bench, lambda a, _, **options: maskfuse.fuse(a, **options)):
        with pytest.raises(maskfuse.MaskfuseError, match="onnxruntime-gpu"):
            attempt(EXAMPLE, EXAMPLE, provider="cuda")


@pytest.mark.skipif(not HAS_CUDA, reason="needs onnxruntime-gpu and a GPU")
@pytest.mark.parametrize("cell", GATES)
def test_parity_on_cuda(cell):
    source = build(cell=cell, directions=BOTH, given_state=True, outputs=("sequence", "hidden", "cell"))
    report = maskfuse.fuse(source, target="cuda", provider="cuda").report
    assert report.confirmed
    assert any("fell back to the CPU" in warning for warning in report.warnings) == (cell == "gru_before")


@pytest.mark.parametrize("layer", PORTABLE, ids=str)
def test_portable_has_no_lengths_and_no_control_flow(layer):
    source = build(**layer)
    fused = fuse_all(source, target="portable")
    assert not ops(fused, CONTROL)
    assert not any(name for node in nodes(fused.graph) if node.op_type in NATIVE for name in node.input[4:5])
    assert_same(fused, source)


@pytest.fixture(scope="module")
def openvino():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "openvino_telemetry", None)  # it would report the import to its makers
        return pytest.importorskip("openvino", reason="OpenVINO is not installed")


@pytest.mark.parametrize("sizes", [{}, {"batch": 7, "steps": 6}], ids=["dynamic", "static"])
@pytest.mark.parametrize("layer", PORTABLE, ids=str)
def test_portable_in_openvino(openvino, layer, sizes, tmp_path):
    source = build(**layer, **sizes)
    onnx.save(fuse_all(source, target="portable"), tmp_path / "model.onnx")
    compiled = openvino.Core().compile_model(tmp_path / "model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for size in (7, 6), (2, 11):
        feeds = feeds_for(source, *size)
        got = compiled(feeds)
        assert_close([got[output.name] for output in source.graph.output], run(source, feeds))


@pytest.mark.parametrize("target", ["portable", "generic"])
def test_in_onnxruntime_web(target, tmp_path):
    modules = Path(os.environ.get("NODE_PATH", ROOT / "node_modules"))
    if not shutil.which("node") or not (modules / "onnxruntime-web").is_dir():
        pytest.skip("needs Node.js and `npm install --no-save onnxruntime-web`")
    jobs, wanted = [], []
    for number, layer in enumerate(PORTABLE):
        source, path = build(**layer), tmp_path / f"{number}.onnx"
        onnx.save(fuse_all(source, target=target), path)
        feeds = feeds_for(source)
        tensors = {name: [a.dtype.name, (a * 1).reshape(-1).tolist(), a.shape] for name, a in feeds.items()}
        jobs.append({"model": str(path), "feeds": tensors})
        wanted.append(run(source, feeds))
    script, environment = Path(__file__).with_name("run_web.cjs"), {**os.environ, "NODE_PATH": str(modules)}
    done = subprocess.run(
        ["node", script], input=json.dumps(jobs), env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-2000:]
    for got, want in zip(json.loads(done.stdout), wanted, strict=True):
        assert_close([np.float32(data).reshape(dims) for data, dims in got], want)
