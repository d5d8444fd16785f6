"""Each of these stored exports becomes native only with one particular preparation."""

import onnx
import pytest
from support import ROOT, assert_close, ops, run, stored

import maskfuse
from maskfuse.prepare import normal_form

EXPORTERS = ROOT / "models" / "exporters"


def statuses(result):
    return [layer.status for layer in result.report.layers]


def assert_matches_framework(model, path):
    feeds, outputs = stored(path)
    assert_close(run(model, feeds), [outputs[value.name] for value in model.graph.output])


@pytest.mark.parametrize(
    ("name", "needed_pass"),
    [
        ("scripted_squeezed_slices", "pin step slices"),
        ("scripted_squeezed_slices", "inline known branches"),
        ("scripted_einsum", "respell products"),
        ("traced_weights_on_the_left", "respell products"),
    ],
)
def test_a_pytorch_export_needs_the_pass(name, needed_pass, monkeypatch):
    path = EXPORTERS / "pytorch" / f"{name}.onnx"
    result = maskfuse.fuse(path, check=False)
    assert statuses(result) == ["fused"]
    assert_matches_framework(result.model, path)

    for table in ("LOOP_PASSES", "STEP_PASSES"):
        others = {key: value for key, value in getattr(normal_form, table).items() if key != needed_pass}
        monkeypatch.setattr(normal_form, table, others)
    assert statuses(maskfuse.fuse(path, check=False)) == ["kept"]


def test_the_loop_of_a_keras_time_distributed_is_removed():
    path = EXPORTERS / "keras3-tensorflow" / "time_distributed.onnx"
    source = onnx.load(path)
    assert len(ops(source, {"Loop"})) == 2
    result = maskfuse.fuse(source, check=False)
    assert not ops(result.model, {"Loop"})
    assert result.report.repaired
    assert_matches_framework(result.model, path)
