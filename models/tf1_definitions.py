"""Recurrent layers as TensorFlow 1 builds them. `rnn_cell` needs Keras 2, and so TensorFlow 2.15 or older."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf
from definitions import UNITS, VALID, Feeds, floats

ROWS, STEPS = len(VALID), 4
cells = tf.nn.rnn_cell


class Inputs:
    """Makes placeholders with a dynamic batch, and remembers a value for each."""

    def __init__(self) -> None:
        self.feeds: Feeds = {}

    def _placeholder(self, name: str, value: Any, shape: list[int | None]) -> Any:
        placeholder = tf.placeholder(value.dtype, [None, *shape], name)
        self.feeds[placeholder.name] = value
        return placeholder

    def sequence(self, steps: int | None = None) -> Any:
        """It is as wide as a cell's output, so that a residual connection can add them."""
        return self._placeholder("x", floats(ROWS, STEPS, UNITS), [steps, UNITS])

    def matrix(self, name: str, width: int) -> Any:
        return self._placeholder(name, floats(ROWS, width, seed=len(self.feeds)), [width])

    def lengths(self) -> Any:
        return self._placeholder("lengths", VALID[:, :STEPS].sum(axis=1, dtype="int32"), [])

    def states(self, cell: Any) -> Any:
        return tf.nest.map_structure(lambda width: self.matrix("state", width), cell.state_size)


def stack(make: Callable[[], Any], *, residual: bool = False, joined: bool = False) -> Any:
    layers = [cells.ResidualWrapper(make()) if residual else make() for _ in range(2)]
    return cells.MultiRNNCell(layers, state_is_tuple=not joined)


def lstm(**options: Any) -> Callable[[], Any]:
    return lambda: cells.LSTMCell(UNITS, **options)


def gru() -> Any:
    return cells.GRUCell(UNITS)


def rnn() -> Any:
    return cells.BasicRNNCell(UNITS)


def dynamic(inputs: Inputs, cell: Any, *, fed: bool = False) -> Any:
    states = inputs.states(cell) if fed else None
    return tf.nn.dynamic_rnn(cell, inputs.sequence(), inputs.lengths(), states, tf.float32)


def bidirectional(inputs: Inputs, make: Callable[[], Any]) -> Any:
    return tf.concat(tf.nn.bidirectional_dynamic_rnn(make(), make(), inputs.sequence(), dtype=tf.float32)[0], 2)


def static(inputs: Inputs, cell: Any, *, fed: bool = False, lengths: bool = False) -> Any:
    steps, states = tf.unstack(inputs.sequence(STEPS), axis=1), inputs.states(cell) if fed else None
    outputs, final = tf.nn.static_rnn(cell, steps, states, tf.float32, inputs.lengths() if lengths else None)
    return tf.stack(outputs, 1), final


def one_step(inputs: Inputs, cell: Any) -> Any:
    return cell(inputs.matrix("x", UNITS + 2), inputs.states(cell))


def block_lstm(inputs: Inputs) -> Any:
    x = tf.transpose(inputs.sequence(STEPS), [1, 0, 2])
    state, peephole = tf.zeros_like(x[0]), tf.zeros([UNITS])
    weights = {"w": tf.get_variable("w", [2 * UNITS, 4 * UNITS]), "b": tf.get_variable("b", [4 * UNITS])}
    peepholes = dict.fromkeys(("wci", "wcf", "wco"), peephole)
    return tf.raw_ops.BlockLSTM(seq_len_max=STEPS, x=x, cs_prev=state, h_prev=state, **weights, **peepholes).h


@dataclass(frozen=True)
class Tf1Definition:
    build: Callable[[Inputs], Any]
    opset: int = 11


JOINED_LSTM = lstm(state_is_tuple=False)

TF1_DEFINITIONS = {
    "dynamic_peepholes": Tf1Definition(lambda i: dynamic(i, lstm(use_peepholes=True)())),
    "dynamic_fed_stack": Tf1Definition(lambda i: dynamic(i, stack(lstm()), fed=True), opset=15),
    "dynamic_joined_stack": Tf1Definition(lambda i: dynamic(i, stack(JOINED_LSTM, joined=True), fed=True)),
    "dynamic_residual_stack": Tf1Definition(lambda i: dynamic(i, stack(gru, residual=True)), opset=9),
    "dynamic_joined_residual_stack": Tf1Definition(lambda i: dynamic(i, stack(rnn, residual=True, joined=True))),
    "bidirectional_residual": Tf1Definition(lambda i: bidirectional(i, lambda: cells.ResidualWrapper(lstm()())), 15),
    "static_opset7": Tf1Definition(lambda i: static(i, rnn()), opset=7),
    "static_opset8": Tf1Definition(lambda i: static(i, lstm()()), opset=8),
    "static_fed_stack": Tf1Definition(lambda i: static(i, stack(gru), fed=True)),
    "static_joined_residual_stack": Tf1Definition(lambda i: static(i, stack(JOINED_LSTM, residual=True, joined=True))),
    "one_step_lstm_stack": Tf1Definition(lambda i: one_step(i, stack(lstm()))),
    "one_step_gru": Tf1Definition(lambda i: one_step(i, gru()), opset=8),
    "one_step_joined_rnn_stack": Tf1Definition(lambda i: one_step(i, stack(rnn, joined=True))),
    "keep_cell_clip": Tf1Definition(lambda i: dynamic(i, lstm(cell_clip=0.5)())),
    "projection": Tf1Definition(lambda i: dynamic(i, lstm(num_proj=2)())),
    "keep_steps_under_if": Tf1Definition(lambda i: static(i, gru(), lengths=True)),
    "keep_block_lstm": Tf1Definition(block_lstm),
}
