"""Writes VERSION.zip: one model as that Keras saves it, and what that Keras computes for it.

    pip install --no-deps --target old keras==3.8.0
    PYTHONPATH=old python tests/tf/releases/make.py

Each output of the model takes a route on which some releases differ.
"""

import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

TOKENS = np.array([[3, 4, 5, 0], [0, 0, 2, 1], [1, 0, 6, 2], [0, 0, 0, 0], [1, 2, 3, 4]], np.int32)


def routes_of_keras_3(tokens, unmasked):
    def in_float64():
        """The next layer casts this as it does float16, but with no rounding to allow for."""
        return layers.Embedding(7, 2, mask_zero=True, dtype="float64")

    x, query = keras.Input((4, 2), dtype="float64"), layers.Embedding(7, 2, mask_zero=True)(tokens)
    stack = [keras.Input((4,), dtype="int32"), in_float64(), layers.Dense(2), layers.SimpleRNN(2)]
    return {
        "cast_for_layer": layers.SimpleRNN(2)(in_float64()(tokens)),
        "cast_in_sequential": keras.Sequential(stack)(tokens),
        "cast_in_nested": keras.Model(x, layers.SimpleRNN(2)(x))(in_float64()(tokens)),
        "residual": layers.Add()([query, layers.MultiHeadAttention(1, 2, dropout=0.1)(query, query)]),
        "rms": layers.LayerNormalization(rms_scaling=True)(unmasked),
        "rms_alone": layers.LayerNormalization(rms_scaling=True, center=False, scale=False)(unmasked),
        "no_beta": layers.LayerNormalization(center=False)(unmasked),
    }


def build():
    tokens = keras.Input((4,), dtype="int32", name="tokens")
    masked, unmasked = layers.Embedding(7, 2, mask_zero=True)(tokens), layers.Embedding(7, 2)(tokens)
    x = keras.Input((4, 2))
    nested = keras.Model(x, layers.GRU(2, return_sequences=True)(x))
    stack = [layers.Bidirectional(layers.LSTM(1, return_sequences=True)), layers.TimeDistributed(layers.Dense(2))]
    sequence = keras.Sequential([keras.Input((4, 2)), *stack, nested])(masked)
    given = layers.SimpleRNN(2, return_sequences=True)(unmasked, mask=tokens > 0)
    outputs = {
        "stack": layers.SimpleRNN(2)(sequence),
        "given_mask": layers.GlobalAveragePooling1D()(given),
        "merged": layers.SimpleRNN(2)(layers.Add()([masked, sequence])),
        "sum": layers.Add()([masked, unmasked]),
        "heads": layers.MultiHeadAttention(1, 2, dropout=0.1)(masked, masked),
        "causal": layers.Attention()([masked, masked], mask=[tokens >= 0, tokens > 0], use_causal_mask=True),
        "axes": layers.Softmax(axis=[1, 2])(layers.Dense(2)(layers.Dense(2)(layers.Dense(2)(unmasked)))),
    }
    if hasattr(keras, "ops"):
        outputs |= routes_of_keras_3(tokens, unmasked)
    return keras.Model(tokens, [layers.Activation("linear", name=name)(y) for name, y in outputs.items()])


if __name__ == "__main__":
    model, random = build(), np.random.default_rng(0)
    model.set_weights([random.normal(size=weight.shape) for weight in model.get_weights()])
    outputs = [output.numpy() for output in model(tf.constant(TOKENS))]
    target = Path(__file__).with_name(f"{keras.__version__}.zip")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(target, "w", zipfile.ZIP_LZMA) as archive:
        model.save(f"{folder}/model.keras")
        model.save(f"{folder}/model.h5")
        np.savez(f"{folder}/outputs.npz", tokens=TOKENS, **dict(zip(model.output_names, outputs, strict=True)))
        for file in sorted(Path(folder).iterdir()):
            archive.write(file, file.name)
