"""Export reference models with several releases of Keras 3, at fixed and dynamic shapes, and fuse each export.

Each release is installed beside the current one, and runs in a process of its own. Needs TensorFlow and tf2onnx.
The exit code is 1 if any export keeps a layer, or differs from Keras.
"""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

import maskfuse

RELEASES = ["3.3.3", "3.8.0", "3.12.0", "3.14.0"]
MODELS = ["lstm_embedding", "gru_reset_after", "gru_reset_before", "rnn_unmasked", "bilstm_concat", "unrolled_lstm"]


class Shape(NamedTuple):
    """None is dynamic."""

    batch: int | None
    steps: int | None


SHAPES = {
    "dynamic": Shape(None, None),
    "batch1": Shape(1, None),
    "batch1_steps4": Shape(1, 4),
    # As many rows as the models have units, and as many steps as features.
    "batch3_steps4": Shape(3, 4),
    "batch1_steps1": Shape(1, 1),
}


def cut(feeds: dict[str, Any], shape: Shape) -> dict[str, Any]:
    """The first row is padded at the end only, so the rows are taken from the second on."""
    rows = slice(1, 1 + shape.batch) if shape.batch else slice(None)
    steps = slice(-shape.steps, None) if shape.steps else slice(None)
    return {name: array[rows] if name.startswith("state") else array[rows, steps] for name, array in feeds.items()}


def export_all(names: list[str], shapes: list[str], folder: Path) -> None:
    """With whichever Keras comes first on the path."""
    import make_models
    from definitions import DEFINITIONS

    for name, label in itertools.product(names, shapes):
        definition, shape = DEFINITIONS[name], SHAPES[label]
        if name.startswith("unrolled") and shape.steps == 1:
            continue  # these models fix their own steps
        sized = replace(definition, feeds=cut(definition.feeds(), shape).copy)
        make_models.write(f"{name}_{label}", sized, folder, [axis for axis, size in enumerate(shape) if size])


def fault_of(path: Path) -> str | None:
    result = maskfuse.fuse(path, check=False)
    layers = result.report.layers
    if kept := [layer.reason for layer in layers if layer.status == "kept"]:
        return f"kept: {kept[0]}"
    if not layers and not result.report.other_layers:
        return "no layer was found"
    feeds, keras = (dict(np.load(path.with_suffix(f".{side}.npz"))) for side in ("inputs", "outputs"))
    outputs = onnxruntime.InferenceSession(result.model.SerializeToString()).run(list(keras), feeds)
    same = all(np.allclose(got, want, rtol=1e-4, atol=1e-5) for got, want in zip(outputs, keras.values(), strict=True))
    return None if same else "differs from Keras"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("into", type=Path, help="the folder for the releases and their exports")
    parser.add_argument("--keras", nargs="+", default=RELEASES, metavar="RELEASE")
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="NAME", help="from models/definitions.py")
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--export-only", action="store_true", help="export with the installed Keras, and fuse nothing")
    arguments = parser.parse_args()
    if arguments.export_only:
        export_all(arguments.models, arguments.shapes, arguments.into)
        return 0

    faults = {}
    for release in arguments.keras:
        package, folder = arguments.into / "packages" / release, arguments.into / f"keras{release}"
        if not package.exists():
            install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", str(package), f"keras=={release}"]
            subprocess.run([sys.executable, *install], check=True)
        export = [__file__, str(folder), "--export-only", "--models", *arguments.models, "--shapes", *arguments.shapes]
        subprocess.run([sys.executable, *export], check=True, env={**os.environ, "PYTHONPATH": str(package)})
        for path in sorted(folder.glob("*.onnx")):
            faults[path] = fault_of(path)
            print(f"{folder.name}/{path.stem}: {faults[path] or 'fused'}", flush=True)
    return int(any(faults.values()))


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    sys.exit(main())
