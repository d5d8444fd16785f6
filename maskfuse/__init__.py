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
    "Stream",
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
    from maskfuse.live import Stream
else:
    # onnx takes over a second to import, which `maskfuse --help` and the start of ONNX Runtime need not wait for.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'maskfuse' has no attribute {name!r}")
        module = {"from_keras": "maskfuse.keras", "Stream": "maskfuse.live"}.get(name, "maskfuse.api")
        return getattr(importlib.import_module(module), name)

    def __dir__() -> list[str]:
        return sorted(__all__)
