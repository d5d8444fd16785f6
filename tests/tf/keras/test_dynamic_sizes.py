"""Keras models with a fixed batch and window. The oracle is the same model, built with dynamic sizes."""

import numpy as np
import pytest

import maskfuse
from maskfuse.keras import convert

from ..support import assert_close, keras, run

layers = keras.layers
STACKS = {
    "bidirectional": lambda: [layers.Bidirectional(layers.LSTM(4, return_sequences=True)), layers.Dense(2)],
    "masked": lambda: [layers.Masking(), layers.GRU(4, return_sequences=True), layers.GRU(3, go_backwards=True)],
    "pooled": lambda: [
        layers.Conv1D(5, 3, padding="causal"),
        layers.MaxPooling1D(2),
        layers.LSTM(4, return_sequences=True),
        layers.GlobalAveragePooling1D(),
    ],
    "distributed": lambda: [layers.LSTM(4, return_sequences=True), layers.TimeDistributed(layers.Dense(2))],
}


def built(stack, batch, steps):
    x = y = keras.Input((steps, 3), batch_size=batch, name="x")
    for layer in stack:
        y = layer(y)
    return keras.Model(x, y)


@pytest.mark.quick("bidirectional")
@pytest.mark.parametrize("kind", STACKS)
def test_dynamic(kind):
    model = built(STACKS[kind](), 8, 6)
    result = maskfuse.from_keras(model, dynamic=True)
    assert result.report.keras.status == "passed"
    free = built(STACKS[kind](), None, None)
    free.set_weights(model.get_weights())
    x = np.random.default_rng(0).normal(size=(3, 11, 3)).astype(np.float32)
    x[0, 7:] = 0
    assert_close(run(result.model, {"x": x}), [np.asarray(free(x))])


@pytest.mark.thorough
def test_keras_is_asked_at_the_new_sizes(monkeypatch):
    verdicts = []
    compare = convert.compare_at_other_sizes

    def watched(*arguments):
        verdicts.append(compare(*arguments))
        return verdicts[-1]

    monkeypatch.setattr(convert, "compare_at_other_sizes", watched)
    model = built(STACKS["bidirectional"](), 8, 6)
    maskfuse.from_keras(model, fix={"x": (1, 9, 3)})
    assert [verdict.status for verdict in verdicts] == ["passed"]
    with pytest.raises(ValueError, match="incompatible"):
        model(np.zeros((1, 9, 3), np.float32))
