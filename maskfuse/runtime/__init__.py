"""Runs models in a child process. Importing this is cheap, and imports no runtime."""

from __future__ import annotations

from typing import Literal, NamedTuple


class RuntimeEntry(NamedTuple):
    # What people call it.
    title: str
    # The module here whose `Backend` drives it. Only the child process imports that.
    module: str
    # Whether it computes with fewer digits where the processor can, unless it is told not to.
    rounds_by_default: bool = False


RuntimeName = Literal["onnxruntime", "openvino", "opencv", "tract", "mnn"]
REFERENCE: RuntimeName = "onnxruntime"
RUNTIMES: dict[str, RuntimeEntry] = {
    REFERENCE: RuntimeEntry("ONNX Runtime", "ort"),
    # Each of these is also the name of the extra that installs it.
    "openvino": RuntimeEntry("OpenVINO", "openvino", rounds_by_default=True),
    "opencv": RuntimeEntry("OpenCV", "opencv"),
    "tract": RuntimeEntry("tract", "tract"),
    "mnn": RuntimeEntry("MNN", "mnn", rounds_by_default=True),
}
