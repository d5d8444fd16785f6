"""Export masked layers by Keras' own `model.export` on its torch or JAX backend, into models/exporters.

Set KERAS_BACKEND to torch, which needs onnxscript, or to jax, which needs jax2onnx.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import keras
import onnx
from reference_files import MODELS, drop_stack_traces, store

# isort: split
from definitions import FEATURES, UNITS, VALID, VOCABULARY, Definition, tokens

# The torch backend unrolls the steps. Four keep its export small, and still have every kind of padding.
FEEDS = tokens(VALID[:, 1:5])
LAYERS = {"lstm_last": keras.layers.LSTM(UNITS), "gru_sequence": keras.layers.GRU(UNITS, return_sequences=True)}
# ONNX Runtime 1.18 cannot load the opset that jax2onnx would choose.
OPSET = 18


def write(name: str, folder: Path) -> None:
    ids = keras.Input(FEEDS["tokens"].shape[1:], dtype="int32", name="tokens")
    y = LAYERS[name](keras.layers.Embedding(VOCABULARY, FEATURES, mask_zero=True)(ids))
    model = Definition(lambda keras: keras.Model(ids, y), FEEDS.copy).model(keras)
    outputs = [keras.ops.convert_to_numpy(model(FEEDS["tokens"]))]
    with tempfile.TemporaryDirectory() as scratch:
        model.export(f"{scratch}/model.onnx", format="onnx", opset_version=OPSET, verbose=False)
        exported = onnx.load(f"{scratch}/model.onnx")
    drop_stack_traces(exported.graph)
    store(folder / f"{name}.onnx", exported, FEEDS, outputs)


def main() -> None:
    folder = MODELS / "exporters" / f"keras3-{keras.backend.backend()}"
    for name in LAYERS:
        write(name, folder)
        print(f"{folder.name}/{name}", flush=True)


if __name__ == "__main__":
    main()
