"""A fault of the source is a value in the report, is printed once, and fails `--strict`."""

import json

import onnx
import pytest
from graphs import build
from natives import UNITS, Sketch
from samples import sum_of_mask
from support import fuse_all

import maskfuse


def traced():
    """The fault is that of a layer which gets fused."""
    source = build(form="unrolled", steps=5, masking=None)
    source.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "steps"
    return source


def summed():
    """The fault is that of a layer which is left as it is."""
    return sum_of_mask(fuse_all(build(vocabulary=5, emit="zero")))


def unread():
    """The fault is that of the whole model."""
    g = Sketch()
    g.input("lengths", ["batch"], onnx.TensorProto.INT64)
    return g.model(g.native(g.input("x", ["steps", "batch", UNITS]), width=UNITS)[0])


SOURCES = {"traced-steps": traced, "summed-lengths": summed, "unread-input": unread}


@pytest.mark.parametrize("code", SOURCES)
def test_a_fault_is_among_the_warnings_and_is_printed_once(code, cli):
    source = SOURCES[code]()
    onnx.save(source, "b.onnx")
    for report in (maskfuse.fuse(source, check=False).report, maskfuse.inspect(source)):
        (fault,) = report.faults
        assert fault.code == code
        assert sum(fault.message in warning for warning in report.warnings) == 1
    assert cli("convert", "b.onnx", "--no-check").out.count(fault.message) == 1
    assert cli("inspect", "b.onnx").out.count(fault.message) == 1
    document = json.loads(cli("inspect", "b.onnx", "--json").out)
    assert document["faults"] == [{"code": code, "message": fault.message, "layer": fault.layer}]


@pytest.mark.parametrize("code", SOURCES)
def test_strict_fails_on_a_fault(code, error):
    onnx.save(SOURCES[code](), "b.onnx")
    assert "the source has a fault" in error("convert", "b.onnx", "--strict", "--no-check", status=3)


def test_strict_passes_once_the_fault_is_mended(cli):
    onnx.save(traced(), "b.onnx")
    cli("convert", "b.onnx", "--strict", "--no-check", "--fix", "x:-1,5,3")


@pytest.mark.thorough
def test_a_check_in_another_runtime_that_did_not_run_is_told(cli, error):
    pytest.importorskip("cv2")
    g = Sketch()
    onnx.save(g.model(g("Sqrt", g("Sub", g("Neg", g("Exp", g.input("x", [2, 3]))), 1.0))), "b.onnx")
    assert "not confirmed" in error("convert", "b.onnx", "--runtime", "opencv", "--strict", status=3)
    printed = cli("convert", "b.onnx", "--runtime", "opencv").out
    assert "whole model in OpenCV on cpu: parity not run" in printed
    assert "(not confirmed)" in printed
