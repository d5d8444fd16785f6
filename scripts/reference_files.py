"""Stores an export with its inputs and with the outputs that its framework computes from them."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

MODELS = Path(__file__).resolve().parent.parent / "models"
# The definitions are imported from there.
sys.path.insert(0, str(MODELS))


def drop_stack_traces(graph: onnx.GraphProto) -> None:
    """They are most of a dynamo export's size, and hold the paths of the machine that made it."""
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        item.ClearField("metadata_props")


def store(path: Path, exported: onnx.ModelProto, feeds: Mapping[str, Any], outputs: Sequence[Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(exported, path)
    expected = {info.name: value for info, value in zip(exported.graph.output, outputs, strict=True)}
    save: Any = np.savez  # numpy's own annotation cannot take arrays under arbitrary names
    save(path.with_suffix(".inputs.npz"), **feeds)
    save(path.with_suffix(".outputs.npz"), **expected)
