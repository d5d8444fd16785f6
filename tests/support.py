"""Running and comparing models, without maskfuse's own check."""

import copy
import importlib.util
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import feeds_for

import maskfuse
from maskfuse.graph.model import Model
from maskfuse.options import Options
from maskfuse.parity.inputs.generator import Generator
from maskfuse.pipeline.rewrite import rewrite
from maskfuse.prepare.driver import prepare
from maskfuse.targets.cpu import Cpu

ROOT = Path(__file__).resolve().parent.parent
EXPORTS = sorted(path for path in (ROOT / "models").glob("*/*.onnx") if not path.name.endswith(".fused.onnx"))
EXAMPLE = ROOT / "models" / "keras3" / "lstm_embedding.onnx"
NATIVE, CONTROL = {"LSTM", "GRU", "RNN"}, {"Loop", "Scan", "If"}
# Those that take any sizes. `unrolled` needs fixed steps.
TARGETS = ("generic", "cpu", "cuda", "portable")
BOTH = ("forward", "backward")

ORT_RELEASE = tuple(map(int, onnxruntime.__version__.split(".")[:2]))

posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs a shell script or a named pipe")
needs_links = pytest.mark.skipif(os.name == "nt", reason="on Windows, only a privileged user may make symbolic links")


def skip_if_no_reference(op):
    if op == "RNN" and ORT_RELEASE < (1, 21):
        pytest.skip("this ONNX Runtime's RNN gives garbage for a length of 0, so the source is no reference")


def export_id(path):
    return f"{path.parent.name}/{path.stem}"


def stored(path):
    """An export's inputs, and Keras' outputs for them, both by name."""
    return [dict(np.load(path.with_suffix(f".{side}.npz"))) for side in ("inputs", "outputs")]


def session(model, reference=False):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.enable_mem_pattern = not reference  # ONNX Runtime 1.18 corrupts later runs of some unfused graphs
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model, feeds):
    return session(model).run(None, feeds)


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)


def ops(model, kinds=None):
    return [node.op_type for node in nodes(model.graph) if kinds is None or node.op_type in kinds]


def first(model, op):
    return next(node for node in nodes(model.graph) if node.op_type == op)


def attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def body(model):
    return attributes(first(model, "Loop"))["body"]


def assert_close(got, want, tolerance=2e-5):
    for a, b in zip(got, want, strict=True):
        if a.size or b.size:
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            np.testing.assert_allclose(a, b, rtol=10 * tolerance, atol=tolerance * max(1, np.abs(b).max()))


def assert_matches_stored(model, path):
    """The model gives the outputs that the framework gave for the export at this path."""
    feeds, outputs = stored(path)
    assert_close(run(model, feeds), [outputs[value.name] for value in model.graph.output])


def assert_same(fused, source, sizes=((7, 6), (1, 1), (2, 11)), tolerance=2e-5):
    sessions = session(fused), session(source, reference=True)
    for seed, size in enumerate(sizes):
        feeds = feeds_for(source, *size, seed=seed)
        assert_close(*(each.run(None, feeds) for each in sessions), tolerance)


def fuse_all(model, **options):
    """The fused model, which must have kept nothing and be valid."""
    result = maskfuse.fuse(model, **{"check": False, "traced_on": "nvidia", **options})
    assert [layer.reason for layer in result.report.layers if layer.status != "fused"] == []
    assert result.report.layers
    for layer in result.report.layers:
        assert "native ops" not in layer.lowerings or ops(result.model, NATIVE)
        assert options.get("target", "generic") != "generic" or layer.lowerings == ("native ops",)
    onnx.checker.check_model(result.model, full_check=True)
    return result.model


def refusal(model, **options):
    """The code and reason for a model's only layer, which must be left exactly as it was."""
    before = copy.deepcopy(model)
    result = maskfuse.fuse(model, check=False, **options)
    if options.get("target") == "unrolled":  # this target folds the shape arithmetic around the layer
        assert ops(result.model, ["Loop", "Scan"]) == ops(before, ["Loop", "Scan"])
    else:
        assert result.model.graph == before.graph
    (layer,) = result.report.layers
    assert layer.status == "kept"
    return f"{layer.reason_code}: {layer.reason}".partition("; --target cpu runs it")[0]


def rewritten(source, target=None):
    """The engine's own result, for a target that no option names."""
    return rewrite(prepare(Model.of(source), Options(), target), Options())


def cases_for(model, options):
    return Generator(Model.of(model), options).cases()


def lowerings(result):
    return {lowering for layer in result.report.layers for lowering in layer.lowerings}


def said(report):
    """Every reason, warning and piece of advice."""
    texts = (text for layer in report.layers for text in (layer.reason or "", *layer.warnings))
    return " ".join([*texts, *report.warnings, *report.advice])


def products(model):
    """The number of MatMuls, without those that look for a NaN and are then squared."""
    probes = {
        node.input[0]
        for node in nodes(model.graph)
        if node.op_type == "ReduceSumSquare" or (node.op_type == "Mul" and len(set(node.input)) == 1)
    }
    return sum(node.op_type == "MatMul" and node.output[0] not in probes for node in nodes(model.graph))


def written_as(source, way):
    rewrite = rewritten(source, Cpu(only=way))
    assert rewrite.findings.blocks and not rewrite.findings.kept
    onnx.checker.check_model(model := rewrite.model.whole(), full_check=True)
    return model


PACKAGES = {"openvino": "openvino", "opencv": "cv2", "tract": "tract", "mnn": "MNN"}


def installed(runtime):
    # Not importorskip: importing OpenVINO plainly reports usage.
    missing = importlib.util.find_spec(PACKAGES[runtime]) is None
    return pytest.param(runtime, marks=pytest.mark.skipif(missing, reason=f"{runtime} is not installed"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_works(path):
    feeds, keras = stored(EXAMPLE)
    assert "Loop" not in ops(onnx.load(path))
    assert_close(run(Path(path), feeds), list(keras.values()))


def with_external_data(path="a.onnx", location="weights.bin"):
    model = onnx.load(EXAMPLE)
    table = first(model, "Gather").input[0]
    for tensor in model.graph.initializer:
        if tensor.name == table:  # padded, so that it is large enough to stay external
            rows = np.resize(onnx.numpy_helper.to_array(tensor), (999, tensor.dims[1]))
            tensor.CopyFrom(onnx.numpy_helper.from_array(rows, table))
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=100)
