"""Rewrites masked LSTM, GRU and RNN loops in ONNX models as native operators, exact for every mask."""

import importlib
from typing import TYPE_CHECKING

from maskfuse._version import __version__
from maskfuse.errors import MaskfuseError, ParityError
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

if TYPE_CHECKING:
    from maskfuse.api import bench, check, fuse, inspect
    from maskfuse.keras import from_keras
else:
    # onnx takes over a second to import, which `maskfuse --help` and the start of ONNX Runtime need not wait for.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'maskfuse' has no attribute {name!r}")
        return getattr(importlib.import_module("maskfuse.keras" if name == "from_keras" else "maskfuse.api"), name)

    def __dir__() -> list[str]:
        return sorted(__all__)
