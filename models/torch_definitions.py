"""Recurrent loops as PyTorch users write them by hand."""

# TorchScript reads the annotations of `forward`, so they cannot be postponed.

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from definitions import FEATURES, UNITS, VALID, VOCABULARY, Feeds, floats, tokens
from torch import Tensor, nn

# Four steps keep a traced export small, and still have every kind of padding.
VALID_STEPS = VALID[:, 1:5]
Module: Any = nn.Module


class Blend(Module):  # type: ignore[misc]
    """`LSTMCell` with `k * new + (1 - k) * old`."""

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(FEATURES, UNITS)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        h = c = x.new_zeros((x.size(0), self.cell.hidden_size))
        outputs = []
        for t in range(x.size(1)):
            k = mask[:, t].unsqueeze(1).float()
            new_h, new_c = self.cell(x[:, t], (h, c))
            h, c = k * new_h + (1 - k) * h, k * new_c + (1 - k) * c
            outputs.append(h)
        return torch.stack(outputs, 1)


class EmbeddingInStep(Module):  # type: ignore[misc]
    """`GRUCell` in both directions, with the embedding and the mask taken from each step's ids."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, FEATURES)
        self.cells = nn.ModuleList([nn.GRUCell(FEATURES, UNITS), nn.GRUCell(FEATURES, UNITS)])

    def forward(self, tokens: Tensor) -> Tensor:
        finals, steps = [], tokens.unbind(1)
        for cell, order in zip(self.cells, (steps, steps[::-1]), strict=True):
            h = torch.zeros(tokens.size(0), UNITS)
            for ids in order:
                h = torch.where((ids != 0)[:, None], cell(self.embedding(ids), h), h)
            finals.append(h)
        return torch.cat(finals, 1)


class WritesByIndex(Module):  # type: ignore[misc]
    """A GRU of two `Linear` layers that runs backwards under lengths, and fills a buffer."""

    def __init__(self, norm: Any = nn.Identity) -> None:
        super().__init__()
        self.kernel, self.recurrent = nn.Linear(FEATURES, 3 * UNITS), nn.Linear(UNITS, 3 * UNITS)
        self.norm = norm(UNITS)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        h = torch.zeros(x.size(0), self.recurrent.in_features)
        y = torch.zeros(x.size(0), x.size(1), self.recurrent.in_features)
        for t in range(x.size(1) - 1, -1, -1):
            (x_r, x_z, x_n), (h_r, h_z, h_n) = self.kernel(x[:, t]).chunk(3, 1), self.recurrent(h).chunk(3, 1)
            n = torch.tanh(self.norm(x_n + torch.sigmoid(x_r + h_r) * h_n))
            k = (lengths > t).unsqueeze(1).float()
            h = h + k * (n + torch.sigmoid(x_z + h_z) * (h - n) - h)
            y[:, t] = h * k
        return y


class Unbound(Module):  # type: ignore[misc]
    """A simple RNN over `x.unbind(1)`, from a learned state."""

    def __init__(self, activation: Any = nn.Tanh) -> None:
        super().__init__()
        self.kernel, self.recurrent = nn.Linear(FEATURES, UNITS), nn.Linear(UNITS, UNITS)
        self.start, self.activation = nn.Parameter(torch.randn(1, UNITS)), activation()

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        h, steps, outputs = self.start.expand(x.size(0), -1), x.unbind(1), []
        for t in range(x.size(1)):
            h = torch.where(mask[:, t : t + 1], self.activation(self.kernel(steps[t]) + self.recurrent(h)), h)
            outputs.append(h.unsqueeze(1))
        return torch.cat(outputs, 1)


class NativeSteps(Module):  # type: ignore[misc]
    """`nn.LSTM` called once for each step, from a learned state."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.start = nn.LSTM(FEATURES, UNITS), nn.Parameter(torch.randn(2, 1, UNITS))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        h, c = self.start[0].expand(x.size(0), -1), self.start[1].expand(x.size(0), -1)
        for t in range(x.size(1)):
            _, (new_h, new_c) = self.lstm(x[:, t][None], (h[None], c[None]))
            h, c = torch.where(mask[:, t, None], new_h[0], h), torch.where(mask[:, t, None], new_c[0], c)
        return h


class SqueezedSlices(Module):  # type: ignore[misc]
    """A simple RNN on `x[:, t:t + 1].squeeze(1)`. The exporter puts the Squeeze in an If that tests the size for 1."""

    def __init__(self) -> None:
        super().__init__()
        self.kernel = nn.Linear(FEATURES, UNITS)
        self.recurrent = nn.Linear(UNITS, UNITS)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        h = x.new_zeros((x.size(0), self.recurrent.in_features))
        for t in range(x.size(1)):
            step = x[:, t : t + 1].squeeze(1)
            h = torch.where(mask[:, t : t + 1], torch.tanh(self.kernel(step) + self.recurrent(h)), h)
        return h


class EinsumProducts(Module):  # type: ignore[misc]
    """A simple RNN whose products are written with `torch.einsum`."""

    def __init__(self) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(UNITS, FEATURES) / 2)
        self.recurrent = nn.Parameter(torch.randn(UNITS, UNITS) / 2)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        h = x.new_zeros((x.size(0), self.recurrent.size(0)))
        for t in range(x.size(1)):
            from_input = torch.einsum("uf,bf->bu", self.kernel, x[:, t])
            from_state = torch.einsum("uv,bv->bu", self.recurrent, h)
            h = torch.where(mask[:, t, None], torch.tanh(from_input + from_state), h)
        return h


class WeightsOnTheLeft(Module):  # type: ignore[misc]
    """An LSTM as textbooks write it: `W @ x + U @ h + b`, with a column for each sequence."""

    def __init__(self) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(4 * UNITS, FEATURES) / 2)
        self.recurrent = nn.Parameter(torch.randn(4 * UNITS, UNITS) / 2)
        self.bias = nn.Parameter(torch.randn(4 * UNITS, 1) / 2)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        h = c = x.new_zeros((x.size(0), self.recurrent.size(1)))
        for t in range(x.size(1)):
            gates = self.kernel @ x[:, t].t() + self.recurrent @ h.t() + self.bias
            i, f, g, o = gates.t().chunk(4, 1)
            new_c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
            new_h = torch.sigmoid(o) * torch.tanh(new_c)
            h = torch.where(mask[:, t, None], new_h, h)
            c = torch.where(mask[:, t, None], new_c, c)
        return h


class NotRecurrent(Module):  # type: ignore[misc]
    """Gates, and weights that are used again and again, without any steps."""

    def __init__(self) -> None:
        super().__init__()
        self.gated, self.highway = nn.Conv1d(FEATURES, 2 * FEATURES, 3, padding=1), nn.Linear(FEATURES, 2 * FEATURES)
        self.attention = nn.Linear(FEATURES, FEATURES)

    def forward(self, x: Tensor) -> Tensor:
        x = x.transpose(1, 2)
        for _ in range(3):
            signal, gate = self.gated(x).chunk(2, 1)
            x = x + torch.tanh(signal) * torch.sigmoid(gate)
        x = x.transpose(1, 2)
        for _ in range(3):
            x = x + torch.softmax(self.attention(x) @ x.transpose(1, 2), -1) @ x
        x = x.mean(1)
        for _ in range(3):
            signal, gate = self.highway(x).chunk(2, 1)
            x = torch.sigmoid(gate) * torch.tanh(signal) + (1 - torch.sigmoid(gate)) * x
        return x


@dataclass(frozen=True)
class TorchDefinition:
    module: Callable[[], Any]
    feeds: Feeds
    exporter: Literal["traced", "scripted", "dynamo"]
    opset: int = 17
    fixed_batch: bool = False


def masked(dtype: str = "bool", rows: slice = slice(None)) -> Feeds:
    return {"x": floats(*VALID_STEPS.shape, FEATURES)[rows], "mask": VALID_STEPS.astype(dtype)[rows]}


def with_lengths(rows: slice = slice(None)) -> Feeds:
    return {"x": masked(rows=rows)["x"], "lengths": VALID_STEPS.sum(axis=1, dtype=np.int64)[rows]}


ONE_ROW = slice(2, 3)

TORCH_DEFINITIONS = {
    "traced_blend": TorchDefinition(Blend, masked(), "traced", opset=11),
    "scripted_blend": TorchDefinition(Blend, masked(), "scripted"),
    "dynamo_blend": TorchDefinition(Blend, masked(), "dynamo", opset=18),
    "traced_embedding_in_step": TorchDefinition(EmbeddingInStep, tokens(VALID_STEPS, dtype="int64"), "traced"),
    "dynamo_embedding_in_step": TorchDefinition(EmbeddingInStep, tokens(VALID_STEPS, dtype="int64"), "dynamo", 20),
    "scripted_writes_by_index": TorchDefinition(WritesByIndex, with_lengths(), "scripted"),
    "scripted_writes_batch1": TorchDefinition(WritesByIndex, with_lengths(ONE_ROW), "scripted", fixed_batch=True),
    "dynamo_writes_by_index": TorchDefinition(WritesByIndex, with_lengths(), "dynamo", opset=18),
    "scripted_unbound": TorchDefinition(Unbound, masked(), "scripted", opset=14),
    "traced_unbound": TorchDefinition(Unbound, masked(), "traced", opset=13),
    "traced_native_steps": TorchDefinition(NativeSteps, masked(), "traced"),
    "traced_native_steps_batch1": TorchDefinition(NativeSteps, masked(rows=ONE_ROW), "traced", fixed_batch=True),
    "scripted_squeezed_slices": TorchDefinition(SqueezedSlices, masked(), "scripted"),
    "scripted_einsum": TorchDefinition(EinsumProducts, masked(), "scripted"),
    "traced_weights_on_the_left": TorchDefinition(WeightsOnTheLeft, masked(), "traced"),
    "binary_traced_float": TorchDefinition(Blend, masked("float32"), "traced"),
    "binary_scripted_int64": TorchDefinition(Blend, masked("int64"), "scripted"),
    "binary_dynamo_int64": TorchDefinition(Blend, masked("int64"), "dynamo", opset=18),
    "keep_scripted_norm": TorchDefinition(lambda: WritesByIndex(nn.LayerNorm), with_lengths(), "scripted"),
    "keep_scripted_swish": TorchDefinition(lambda: Unbound(nn.SiLU), masked(), "scripted"),
    "not_recurrent": TorchDefinition(NotRecurrent, {"x": masked()["x"]}, "traced"),
}
