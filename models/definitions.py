"""The reference models, as Keras code. Each is built from whichever Keras it is given: 2, tf-keras or 3."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Feeds = dict[str, NDArray[Any]]

# Sizes differ from one another, so that a swapped axis cannot go unnoticed.
FEATURES, UNITS, VOCABULARY = 4, 3, 11
VALID = np.array(
    [
        [1, 1, 1, 1, 0, 0, 0],  # padded at the end
        [0, 0, 1, 1, 1, 1, 1],  # padded at the front
        [0, 1, 0, 0, 1, 1, 0],  # with holes
        [0, 0, 0, 0, 0, 0, 0],  # all padding
        [1, 1, 1, 1, 1, 1, 1],  # full
        [1, 0, 0, 0, 0, 0, 0],  # one step
    ],
    dtype=bool,
)
ROWS, STEPS = VALID.shape
# cuDNN accepts no other padding, and no empty row.
VALID_AT_THE_START = np.arange(STEPS) < np.array([[4], [5], [3], [2], [7], [1]])
SEED = 314159


@dataclass(frozen=True)
class Definition:
    build: Callable[[Any], Any]
    feeds: Callable[[], Feeds]
    keras_versions: tuple[int, ...] = (2, 3)
    opset: int = 15
    on_gpu_host: bool = False
    keeps_its_weights: bool = False

    def model(self, keras: Any) -> Any:
        """The model, with weights that are the same under every Keras, and no bias left at zero."""
        model = self.build(keras)
        if not self.keeps_its_weights:
            generator = np.random.default_rng(SEED)
            for weight in model.trainable_weights:
                weight.assign(generator.uniform(-0.7, 0.7, tuple(weight.shape)).astype(np.float32))
        return model


# Inputs


def floats(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng(seed).uniform(-1.5, 1.5, shape).astype(np.float32)


def features(valid: NDArray[np.bool_] = VALID, padding: float = 0.0) -> Feeds:
    return {"x": np.where(valid[..., None], floats(*valid.shape, FEATURES), np.float32(padding))}


def tokens(valid: NDArray[np.bool_] = VALID, vocabulary: int = VOCABULARY, dtype: str = "int32") -> Feeds:
    return {"tokens": (np.random.default_rng(0).integers(1, vocabulary, valid.shape) * valid).astype(dtype)}


def features_and_states(count: int) -> Feeds:
    return features() | {f"state_{index}": floats(ROWS, UNITS, seed=index + 1) for index in range(count)}


def report4_feeds() -> Feeds:
    x = np.random.RandomState(SEED).rand(1, 7, 8).astype(np.float32)
    x[:, [0, 2, 3, 5]] = -10
    return {"x": x}


# The five reports


def report1_first_row(keras: Any) -> Any:
    """The first row of a masked sequence, as reported to tf2onnx."""
    ids = keras.Input((4,), dtype="int32", name="tokens")
    embedded = keras.layers.Embedding(5, 5, mask_zero=True)(ids)
    return keras.Model(ids, keras.layers.LSTM(3, return_sequences=True)(embedded)[0])


def report2_front_padding(keras: Any) -> Any:
    ids = keras.Input((None,), dtype="int32", name="tokens")
    embedded = keras.layers.Embedding(VOCABULARY, FEATURES, mask_zero=True)(ids)
    return keras.Model(ids, keras.layers.LSTM(UNITS)(embedded))


def report3_explicit_mask(keras: Any) -> Any:
    x = keras.Input((None, FEATURES), name="x")
    mask = keras.Input((None,), dtype="bool", name="mask")
    return keras.Model([x, mask], keras.layers.GRU(UNITS, return_sequences=True)(x, mask=mask))


REPORT4_OPTIONS = [
    {"return_sequences": sequences, "go_backwards": backwards, "zero_output_for_mask": zeroed}
    for sequences, backwards, zeroed in itertools.product((False, True), repeat=3)
]


def report4_eight_ways(keras: Any) -> Any:
    """One output for each entry of REPORT4_OPTIONS."""
    x = keras.Input(batch_shape=(1, 7, 8), name="x")
    masked = keras.layers.Masking(-10.0)(x)
    outputs = []
    for index, options in enumerate(REPORT4_OPTIONS):
        keras.utils.set_random_seed(SEED)
        outputs.append(keras.layers.LSTM(8, name=f"lstm_{index}", **options)(masked))
    return keras.Model(x, outputs)


def report5_stateful(keras: Any) -> Any:
    x = keras.Input(batch_shape=(2, 10, 8), name="x")
    gru = keras.layers.GRU(
        UNITS, stateful=True, dropout=0.2, recurrent_dropout=0.2, reset_after=True, return_sequences=True, name="gru"
    )
    return keras.Model(x, gru(x))


# Families. `make` gets `keras.layers` and returns the layers to apply, in order.

Layers = Callable[[Any], list[Any]]


def is_keras_3(keras: Any) -> bool:
    return hasattr(keras, "ops")


def mask_argument(keras: Any, masked: Any) -> dict[str, Any]:
    """Keras 3 can lose a mask after a recurrent layer, or beside initial states, unless it is handed over."""
    mask = getattr(masked, "_keras_mask", None)
    return {"mask": mask} if is_keras_3(keras) and mask is not None else {}


def applied(keras: Any, layers: list[Any], value: Any) -> Any:
    """The layers in turn, with the first one's mask on every recurrent one."""
    value = first = layers[0](value)
    for layer in layers[1:]:
        value = layer(value, **(mask_argument(keras, first) if hasattr(layer, "return_sequences") else {}))
    return value


def on_features(
    make: Layers,
    *,
    padding: float | None = 0.0,
    steps: int | None = None,
    valid: NDArray[np.bool_] = VALID,
    **settings: Any,
) -> Definition:
    """Float features behind `Masking(padding)`, or with no mask if `padding` is None."""

    def build(keras: Any) -> Any:
        x = keras.Input((steps, FEATURES), name="x")
        masking = [] if padding is None else [keras.layers.Masking(padding)]
        return keras.Model(x, applied(keras, masking + make(keras.layers), x))

    return Definition(build, lambda: features(valid[:, :steps], padding or 0.0), **settings)


def on_tokens(make: Layers, *, dtype: str = "int32", valid: NDArray[np.bool_] = VALID, **settings: Any) -> Definition:
    def build(keras: Any) -> Any:
        ids = keras.Input((None,), dtype=dtype, name="tokens")
        embedding = keras.layers.Embedding(VOCABULARY, FEATURES, mask_zero=True)
        return keras.Model(ids, applied(keras, [embedding, *make(keras.layers)], ids))

    return Definition(build, lambda: tokens(valid, dtype=dtype), **settings)


def with_states(kind: str, count: int) -> Definition:
    def build(keras: Any) -> Any:
        x = keras.Input((None, FEATURES), name="x")
        states = [keras.Input((UNITS,), name=f"state_{index}") for index in range(count)]
        layer = getattr(keras.layers, kind)(UNITS, return_sequences=True, return_state=True)
        masked = keras.layers.Masking()(x)
        return keras.Model([x, *states], list(layer(masked, initial_state=states, **mask_argument(keras, masked))))

    return Definition(build, lambda: features_and_states(count))


def one(kind: str, **options: Any) -> Layers:
    return lambda layers: [getattr(layers, kind)(UNITS, **{"return_sequences": True, **options})]


def both_ways(kind: str, merge_mode: str | None = "concat", **options: Any) -> Layers:
    return lambda layers: [layers.Bidirectional(one(kind, **options)(layers)[0], merge_mode=merge_mode)]


def stack(*parts: Layers) -> Layers:
    return lambda layers: [layer for part in parts for layer in part(layers)]


def unrolled(make: Layers) -> Definition:
    return on_features(make, steps=4, valid=VALID[:, 1:])


def cudnn(make: Layers) -> Definition:
    return on_tokens(make, valid=VALID_AT_THE_START, keras_versions=(3,), on_gpu_host=True)


# Cells that no native op computes


def cell_with_extra_term(layers: Any) -> list[Any]:
    class LeakyCell(layers.LSTMCell):  # type: ignore[misc]
        def call(self, inputs: Any, states: Any, training: bool = False) -> Any:
            output, (hidden, cell) = super().call(inputs, states, training=training)
            return output, [hidden, cell + 0.1 * states[0]]

    return [layers.RNN(LeakyCell(UNITS), return_sequences=True)]


def normalised_cell(layers: Any) -> list[Any]:
    class NormalisedCell(layers.SimpleRNNCell):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(UNITS)
            self.normalise = layers.LayerNormalization()

        def build(self, input_shape: Any) -> None:
            self.normalise.build((None, UNITS))
            super().build(input_shape)

        def call(self, inputs: Any, states: Any, training: bool = False) -> Any:
            output = self.normalise(super().call(inputs, states, training=training)[0])
            return output, [output]

    return [layers.RNN(NormalisedCell(), return_sequences=True)]


def conv_lstm(layers: Any) -> list[Any]:
    return [layers.Reshape((-1, 2, 2, 1)), layers.ConvLSTM2D(2, 2, padding="same")]


DEFINITIONS = {
    "report1_first_row": Definition(report1_first_row, lambda: tokens(VALID[:, 1:5], vocabulary=5)),
    "report2_front_padding": Definition(report2_front_padding, tokens),
    "report3_explicit_mask": Definition(report3_explicit_mask, lambda: features(padding=1.0) | {"mask": VALID}),
    "report4_eight_ways": Definition(report4_eight_ways, report4_feeds, keeps_its_weights=True),
    "report5_stateful": Definition(report5_stateful, lambda: {"x": floats(2, 10, 8)}),
    "lstm_embedding": on_tokens(lambda layers: [layers.LSTM(UNITS), layers.Dense(2)]),
    "lstm_float_tokens": on_tokens(one("LSTM"), dtype="float32"),
    "lstm_sequence": on_features(one("LSTM"), padding=-1.0),
    "lstm_no_bias": on_features(one("LSTM", use_bias=False)),
    "lstm_backwards": on_features(one("LSTM", go_backwards=True)),
    "lstm_states": with_states("LSTM", 2),
    "lstm_hard_sigmoid": on_features(one("LSTM", recurrent_activation="hard_sigmoid")),
    "lstm_relu": on_features(one("LSTM", activation="relu")),
    "lstm_softsign": on_features(one("LSTM", activation="softsign")),
    "lstm_stack": on_tokens(stack(one("LSTM"), one("LSTM", return_sequences=False))),
    "lstm_opset9": on_tokens(one("LSTM"), opset=9, keras_versions=(2,)),
    "gru_reset_after": on_features(one("GRU", reset_after=True)),
    "gru_reset_before": on_features(one("GRU", reset_after=False)),
    "gru_states": with_states("GRU", 1),
    "gru_elu": on_features(one("GRU", activation="elu")),
    "rnn_masked": on_features(one("SimpleRNN")),
    "rnn_unmasked": on_features(one("SimpleRNN"), padding=None),
    "rnn_linear": on_features(one("SimpleRNN", activation="linear")),
    "keep_softplus": on_features(one("SimpleRNN", activation="softplus")),
    "bilstm_concat": on_tokens(both_ways("LSTM")),
    "bilstm_last": on_tokens(both_ways("LSTM", return_sequences=False)),
    "bigru_sum": on_features(both_ways("GRU", "sum")),
    "birnn_mul": on_features(both_ways("SimpleRNN", "mul")),
    "birnn_ave": on_features(both_ways("SimpleRNN", "ave")),
    "birnn_unmerged": on_features(both_ways("SimpleRNN", None)),
    "bidirectional_stack": on_tokens(stack(both_ways("LSTM"), both_ways("GRU"))),
    "lstm_gru_cells": on_features(
        lambda layers: [layers.RNN([layers.LSTMCell(5), layers.GRUCell(UNITS)], return_sequences=True)]
    ),
    "unrolled_lstm": unrolled(one("LSTM", unroll=True)),
    "unrolled_gru": unrolled(one("GRU", unroll=True)),
    "unrolled_backwards": unrolled(one("GRU", unroll=True, go_backwards=True, return_sequences=False)),
    "unrolled_bidirectional": unrolled(both_ways("SimpleRNN", unroll=True)),
    "unrolled_stack": unrolled(stack(one("LSTM", unroll=True), one("SimpleRNN", unroll=True))),
    # cuDNN writes zeros at padded steps whatever this option says, so only with it do the CPU's outputs apply.
    "cudnn_lstm": cudnn(one("LSTM", zero_output_for_mask=True)),
    "cudnn_gru": cudnn(one("GRU", return_sequences=False)),
    "cudnn_bidirectional": cudnn(both_ways("LSTM")),
    "keep_swish": on_features(one("LSTM", activation="swish")),
    "keep_extra_term": on_features(cell_with_extra_term),
    "keep_layer_norm": on_features(normalised_cell),
    "keep_conv_lstm": on_features(conv_lstm, padding=None),
}
