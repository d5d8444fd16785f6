"""Models that have their batch and their steps built in, as exporters write them. Each can be built at any sizes."""

import numpy as np
from natives import GATES, Sketch

WIDTH = 4


class Sized(Sketch):
    """A sketch with the input `x` of [batch, steps, WIDTH]. `steps` is kept up to date by whatever changes it."""

    def __init__(self, batch, steps, declared=None):
        super().__init__()
        self.batch = batch
        self.steps = steps
        self.x = self.input("x", [*(declared or (batch, steps)), WIDTH])

    def dense(self, rows, width=WIDTH):
        return self("Add", self("MatMul", rows, self.weights(width, WIDTH)), self.weights(WIDTH))

    def measured(self, tensor, axis):
        return self("Gather", self("Shape", tensor), [axis])

    def layer(self, x, op="GRU", direction="forward", state=0.0, has_lengths=False):
        """A native op with constant initial states, and a Reshape to constant sizes after it."""
        ways = 2 if direction == "bidirectional" else 1
        rows = GATES[op] * WIDTH
        weights = self.weights(ways, rows, WIDTH), self.weights(ways, rows, WIDTH), self.weights(ways, 2 * rows)
        states = [np.full((ways, self.batch, WIDTH), state)] * (2 if op == "LSTM" else 1)
        lengths = np.full(self.batch, self.steps, np.int32) if has_lengths else ""
        settings = {"hidden_size": WIDTH, "direction": direction, "outputs": 2}
        y, _ = self(op, self.swap(x), *weights, lengths, *states, **settings)
        y = self("Reshape", self("Transpose", y, perm=[0, 2, 1, 3]), [self.steps, self.batch, ways * WIDTH])
        return self.dense(self.swap(y), ways * WIDTH)

    def traced(self, x, is_plain=False, reverse=False):
        """A Python loop over the steps. A plain cell is an RNN, and the other is no native op's."""
        kernel, recurrent, decay = (self("Identity", self.weights(WIDTH, WIDTH)) for _ in range(3))
        state = np.full((self.batch, WIDTH), 0.25)
        outputs = {}
        for step in sorted(range(self.steps), reverse=reverse):
            features = self("Gather", x, step, axis=1)
            new = self("Tanh", self("Add", self("MatMul", features, kernel), self("MatMul", state, recurrent)))
            if not is_plain:
                new = self("Add", new, self("Mul", state, self("Sigmoid", self("MatMul", features, decay))))
            state = new
            outputs[step] = self("Unsqueeze", state, [1])
        return self("Concat", *(outputs[step] for step in range(self.steps)), axis=1)

    def feeds(self):
        return {"x": np.random.default_rng(1).normal(size=(self.batch, self.steps, WIDTH)).astype(np.float32)}


def window(batch=4, steps=12, head=lambda g, y: g("Gather", y, -1, axis=1), declared=None):
    """An LSTM and a head, by default the last step."""
    g = Sized(batch, steps, declared)
    return g.model(head(g, g.layer(g.x, "LSTM")))


def feeds(batch, steps):
    return Sized(batch, steps).feeds()
