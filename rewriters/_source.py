"""The TensorFlow function that tf2onnx is converting, of which its rewriters see only a constant-folded copy."""

from __future__ import annotations

import inspect
import traceback
from typing import Any


def function_being_converted() -> Any:
    """tf2onnx's `from_keras` and `from_function` hold it while the rewriters run. For a GraphDef, it is None."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == "tf2onnx.convert" and frame.f_code.co_name.startswith("from_"):
            return frame.f_locals.get("concrete_func")
    return None
