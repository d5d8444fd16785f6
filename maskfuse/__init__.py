"""Rewrites masked LSTM, GRU and RNN loops in ONNX models as native operators, exact for every mask."""

from maskfuse._version import __version__
from maskfuse.api import bench, check, fuse, inspect
from maskfuse.errors import MaskfuseError, ParityError
from maskfuse.keras import from_keras
from maskfuse.report import Benchmark, Comparison, Inspection, Report, Result

__all__ = [
    "Benchmark",
    "Comparison",
    "Inspection",
    "MaskfuseError",
    "ParityError",
    "Report",
    "Result",
    "__version__",
    "bench",
    "check",
    "from_keras",
    "fuse",
    "inspect",
]
