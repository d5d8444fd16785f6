"""Draws models with strides, look-ahead and branches of unequal delay. Between layers, x is [batch, channels, time]."""

import numpy as np
from natives import Sketch

WIDTH = 3
END = 2**63 - 1


class Draw:
    """One model in the making. `period` is the number of input steps that a frame of the latest tensor takes."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.g = Sketch()
        self.rows = self.pick(1, 2, "n")
        self.steps = self.pick(48, 48, 53, "t", "t")
        self.period = 1
        self.layers = []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def stride(self):
        stride = self.pick(1, 2, 2, 3) if self.period < 3 else 1
        self.period *= stride
        return stride

    def weights(self, size):
        return self.g.weights(WIDTH, WIDTH, size)

    def convolution(self, x):
        size, dilation = self.number(1, 4), self.pick(1, 1, 2)
        reach = (size - 1) * dilation
        pads = [self.number(0, reach), self.number(0, reach)]
        bias = self.g.weights(WIDTH)
        return self.g("Conv", x, self.weights(size), bias, pads=pads, dilations=[dilation], strides=[self.stride()])

    def same_convolution(self, x):
        mode = self.pick("SAME_UPPER", "SAME_LOWER")
        return self.g("Conv", x, self.weights(self.number(2, 5)), auto_pad=mode, strides=[self.stride()])

    def pooling(self, x):
        size = self.number(2, 4)
        pads = [self.number(0, size - 1), self.number(0, size - 1)]
        op = self.pick("MaxPool", "AveragePool")
        settings = self.pick({}, {"ceil_mode": 1} if op == "MaxPool" else {"count_include_pad": 1})
        stride = self.stride()
        if stride > size:
            settings = {}
        return self.g(op, x, kernel_shape=[size], pads=pads, strides=[stride], **settings)

    def padded(self, x):
        front, end = self.number(0, 2), self.number(0, 2)
        mode = self.pick("constant", "reflect", "edge")
        padded = self.g("Pad", x, [0, 0, front, 0, 0, end], np.float32(self.pick(0, 0.5)), mode=mode)
        return self.g("Conv", padded, self.weights(front + self.number(1, 3)), strides=[self.stride()])

    def cut(self, x):
        return self.g("Slice", x, [self.number(0, 2)], [self.pick(END, -1, -2)], [2], [self.stride()])

    def transposed(self, x):
        stride = self.pick(*(each for each in (1, 2, 3) if self.period % each == 0), 2 if self.period == 1 else 1)
        self.period = max(self.period // stride, 1)
        size = self.number(1, 5)
        pads = [self.number(0, size - 1), self.number(0, size - 1)]
        added = [self.number(0, stride - 1)]
        bias = self.g.weights(WIDTH)
        return self.g("ConvTranspose", x, self.weights(size), bias, strides=[stride], pads=pads, output_padding=added)

    def recurrent(self, x):
        y, _ = self.g.native(self.g("Transpose", x, perm=[2, 0, 1]), op=self.pick("GRU", "LSTM"), width=WIDTH)
        return self.g("Transpose", self.g("MatMul", y, self.g.weights(4, WIDTH)), perm=[1, 2, 0])

    def running_sum(self, x):
        return self.g("Tanh", self.g("CumSum", self.g("Mul", x, np.float32(0.1)), 2, exclusive=self.pick(0, 1)))

    def regrouped(self, x):
        """Stacks two frames into one, or parts one into two."""
        width = self.pick(2 * WIDTH, WIDTH)
        frames = self.g("Transpose", x, perm=[0, 2, 1])
        if width == WIDTH:
            frames = self.g("MatMul", frames, self.g.weights(WIDTH, 2 * WIDTH))
        else:
            self.period *= 2
        frames = self.g("MatMul", self.g("Reshape", frames, [0, -1, width]), self.g.weights(width, WIDTH))
        return self.g("Transpose", frames, perm=[0, 2, 1])

    def same_length(self, x):
        """A branch that keeps the number of frames, and is late by up to 4 of them."""
        reach = self.number(0, 4)
        ahead = self.number(0, reach)
        if self.pick(True, False):
            return self.g("Conv", x, self.weights(reach + 1), self.g.weights(WIDTH), pads=[reach - ahead, ahead])
        shifted = self.g("Pad", x, [0, 0, reach - ahead, 0, 0, ahead])
        return self.g("Slice", shifted, [ahead], [ahead - reach or END], [2])

    def branches(self, x):
        late = self.same_length(self.pick(self.recurrent, self.same_length)(x))
        return self.g(self.pick("Add", "Mul"), self.g("Tanh", late), self.pick(self.same_length, lambda x: x)(x))

    def model(self):
        x = self.g("Transpose", self.g.input("x", [self.rows, self.steps, WIDTH]), perm=[0, 2, 1])
        kinds = [self.convolution, self.same_convolution, self.pooling, self.padded, self.cut, self.transposed]
        kinds += [self.running_sum, self.regrouped, self.branches, self.branches]
        layers = [self.pick(*kinds) for _ in range(self.number(1, 4))]
        layers.insert(self.number(0, len(layers)), self.recurrent)
        for layer in layers:
            x = layer(x)
        self.layers = [layer.__name__ for layer in layers]
        return self.g.model(self.g("Transpose", x, perm=[0, 2, 1]))
