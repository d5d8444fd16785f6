"""Export the reference models with plain tf2onnx, and store inputs and Keras' outputs beside them.

The installed Keras decides the folder, models/keras2 or models/keras3, so run this once on each stack.
"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import tensorflow as tf
import tf2onnx
from reference_files import MODELS, store

# isort: split
from definitions import DEFINITIONS, Definition, is_keras_3


def pretend_gpu() -> contextlib.AbstractContextManager[Any]:
    """Keras 3 traces cuDNN nodes whenever TensorFlow lists a GPU. Tracing them needs none."""
    real = tf.config.list_logical_devices

    def listed(device_type: str | None = None) -> Any:
        return [tf.config.LogicalDevice("/device:GPU:0", "GPU")] if device_type == "GPU" else real(device_type)

    return mock.patch.object(tf.config, "list_logical_devices", listed)


def export(name: str, definition: Definition, model: Any, fixed: Sequence[int] = ()) -> onnx.ModelProto:
    """The axes in `fixed` get the sizes of the definition's inputs."""
    signature = []
    for (key, feed), x in zip(definition.feeds().items(), model.inputs, strict=True):
        shape = [feed.shape[axis] if axis in fixed else size for axis, size in enumerate(x.shape)]
        signature.append(tf.TensorSpec(shape, x.dtype, name=key))

    def forward(*inputs: Any) -> dict[str, Any]:
        outputs = tf.nest.flatten(model(list(inputs) if len(inputs) > 1 else inputs[0], training=False))
        return {"y" if len(outputs) == 1 else f"y{index}": value for index, value in enumerate(outputs)}

    exported: onnx.ModelProto
    with pretend_gpu() if definition.on_gpu_host else contextlib.nullcontext():
        exported, _ = tf2onnx.convert.from_function(tf.function(forward), signature, opset=definition.opset)
    exported.graph.doc_string = f"{name}, from models/definitions.py"
    return exported


def write(name: str, definition: Definition, folder: Path, fixed: Sequence[int] = ()) -> None:
    tf.keras.backend.clear_session()
    model = definition.model(tf.keras)
    exported = export(name, definition, model, fixed)
    feeds = definition.feeds()
    arrays = list(feeds.values())
    # A fresh model, because an export or a call may have moved a stateful layer on.
    outputs = tf.nest.flatten(definition.model(tf.keras)(arrays if len(arrays) > 1 else arrays[0], training=False))
    store(folder / f"{name}.onnx", exported, feeds, [value.numpy() for value in outputs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the models to export (default: all)")
    parser.add_argument("--into", type=Path, default=MODELS, help="the folder that holds keras2/ and keras3/")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(DEFINITIONS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    version = 3 if is_keras_3(tf.keras) else 2
    folder = arguments.into / f"keras{version}"
    for name in arguments.names or DEFINITIONS:
        if version in DEFINITIONS[name].keras_versions:
            write(name, DEFINITIONS[name], folder)
            print(f"{folder.name}/{name}", flush=True)


if __name__ == "__main__":
    main()
