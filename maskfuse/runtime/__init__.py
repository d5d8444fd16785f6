"""Runs models in a child process. Importing this is cheap, and imports no runtime."""

from __future__ import annotations

from typing import NamedTuple


class RuntimeEntry(NamedTuple):
    # What people call it.
    title: str
    # The module here whose `Runner` drives it. Only the child process imports that.
    module: str


REFERENCE = "onnxruntime"
RUNTIMES = {
    REFERENCE: RuntimeEntry("ONNX Runtime", "ort"),
    # Each of these is also the name of the extra that installs it.
    "openvino": RuntimeEntry("OpenVINO", "openvino"),
    "opencv": RuntimeEntry("OpenCV", "opencv"),
    "tract": RuntimeEntry("tract", "tract"),
    "mnn": RuntimeEntry("MNN", "mnn"),
}
