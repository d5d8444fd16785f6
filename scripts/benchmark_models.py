"""The benchmark's models, and what is timed beside their exports."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

Module: Any = torch.nn.Module
Layer: Any = keras.layers.Layer
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


@dataclass(frozen=True)
class Workload:
    name: str
    steps: int
    cell: str
    features: int
    units: int
    # 0 for float inputs behind a Masking layer.
    vocabulary: int = 0
    layers: int = 1
    # A bidirectional layer that returns its sequence; otherwise the last output is returned.
    tags: bool = False

    def model(self, returns_sequence: bool = False) -> Any:
        keras.utils.set_random_seed(0)
        if self.vocabulary:
            x = keras.Input((None,), dtype="int32")
            first = keras.layers.Embedding(self.vocabulary, self.features, mask_zero=True)
        else:
            x, first = keras.Input((None, self.features)), keras.layers.Masking()
        y, mask = first(x), first.compute_mask(x)
        kind = keras.layers.SimpleRNN if self.cell == "RNN" else getattr(keras.layers, self.cell)
        for depth in range(self.layers, 0, -1):
            layer = kind(self.units, return_sequences=returns_sequence or self.tags or depth > 1)
            y = (keras.layers.Bidirectional(layer) if self.tags else layer)(y, mask=mask)
        return keras.Model(x, y)

    def batch(self, rows: int) -> tuple[Any, Any, Any]:
        """Rows padded at the front, the same padded at the end, and full rows with as many valid steps in all."""
        rng = np.random.default_rng(0)
        lengths = rng.integers(self.steps // 10, self.steps + 1, rows) if rows > 1 else np.array([self.steps // 2])
        valid = np.arange(self.steps, 0, -1) <= lengths[:, None]
        full: Any = rng.standard_normal((*valid.shape, self.features), np.float32)
        if self.vocabulary:
            full = rng.integers(1, self.vocabulary, valid.shape, np.int32)
        padded = full * (valid if self.vocabulary else valid[..., None])
        return padded, padded[:, ::-1].copy(), full[:, : round(lengths.mean())].copy()


WORKLOADS = (
    Workload("names", steps=40, cell="GRU", features=24, units=48, vocabulary=80),
    Workload("reviews", steps=240, cell="LSTM", features=96, units=128, vocabulary=10_000),
    Workload("entities", steps=80, cell="LSTM", features=64, units=96, vocabulary=5_000, tags=True),
    Workload("vitals", steps=200, cell="GRU", features=12, units=64, layers=2),
    Workload("audio", steps=120, cell="LSTM", features=40, units=320),
    Workload("clicks", steps=100, cell="RNN", features=32, units=128, vocabulary=2_000),
)
LAYER_NORM = Workload("normed", steps=100, cell="LSTM", features=40, units=128)
STREAM_FEATURES = 40


@dataclass(frozen=True)
class Task:
    """A workload with a Dense layer on top, as the CUDA table has them."""

    workload: Workload
    classes: int
    # Whether the Dense layer reads every step, or only the last output.
    per_step: bool = False

    @property
    def title(self) -> str:
        workload = self.workload
        layers = f"{workload.cell} {workload.units}"
        if workload.tags:
            layers = f"bidirectional {layers}"
        if workload.layers > 1:
            layers = f"{workload.layers} x {layers}"
        return f"{workload.name}: {layers}, {workload.steps} steps"

    def model(self) -> Any:
        layers = self.workload.model(returns_sequence=self.per_step)
        return keras.Model(layers.input, keras.layers.Dense(self.classes)(layers.output))


CUDA_TASKS = (
    Task(Workload("chars", steps=75, cell="LSTM", features=32, units=32, vocabulary=100), classes=1),
    Task(Workload("sentiment", steps=200, cell="LSTM", features=128, units=128, vocabulary=2_000), classes=1),
    Task(
        Workload("tagger", steps=64, cell="LSTM", features=100, units=128, vocabulary=2_000, tags=True),
        classes=17,
        per_step=True,
    ),
    Task(Workload("sensor", steps=256, cell="GRU", features=16, units=64, layers=2), classes=1),
    Task(Workload("speech", steps=150, cell="LSTM", features=80, units=384), classes=29, per_step=True),
)


class LayerNormCell(Layer):  # type: ignore[misc]
    """An LSTM that normalises both of its products and its cell state."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.state_size, self.output_size = [units, units], units
        self.products = [keras.layers.Dense(4 * units, use_bias=False) for _ in range(2)]
        self.norms = [keras.layers.LayerNormalization() for _ in range(3)]

    def build(self, shape: Any) -> None:
        units = self.output_size
        for layer, width in zip(
            [*self.products, *self.norms], [shape[-1], units, 4 * units, 4 * units, units], strict=True
        ):
            layer.build((None, width))

    def call(self, x: Any, states: Any) -> Any:
        ops, (hidden, memory) = keras.ops, states
        gates = self.norms[0](self.products[0](x)) + self.norms[1](self.products[1](hidden))
        i, f, candidate, o = ops.split(gates, 4, axis=1)
        memory = ops.sigmoid(f) * memory + ops.sigmoid(i) * ops.tanh(candidate)
        hidden = ops.sigmoid(o) * ops.tanh(self.norms[2](memory))
        return hidden, [hidden, memory]


def layer_norm_model() -> Any:
    keras.utils.set_random_seed(0)
    x, masking = keras.Input((None, LAYER_NORM.features)), keras.layers.Masking()
    return keras.Model(x, keras.layers.RNN(LayerNormCell(LAYER_NORM.units))(masking(x), mask=masking.compute_mask(x)))


def causal_model() -> Any:
    """A keyword spotter."""
    keras.utils.set_random_seed(0)
    y = x = keras.Input((None, STREAM_FEATURES))
    for dilation in (1, 2):
        y = keras.layers.Conv1D(64, 3, padding="causal", dilation_rate=dilation, activation="relu")(y)
    return keras.Model(x, keras.layers.Dense(12)(keras.layers.GRU(128, return_sequences=True)(y)))


class Packed(Module):  # type: ignore[misc]
    """The same layers in PyTorch, over packed sequences. Rows must be padded at the end."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.workload = workload
        self.embedding = torch.nn.Embedding(workload.vocabulary, workload.features) if workload.vocabulary else None
        sizes = (workload.features, workload.units, workload.layers)
        self.recurrent = getattr(torch.nn, workload.cell)(*sizes, bidirectional=workload.tags)
        self.eval().requires_grad_(False)

    def forward(self, x: Any) -> Any:
        lengths = (x != 0 if self.embedding else (x != 0).any(2)).sum(1)
        features = self.embedding(x) if self.embedding else x
        packed = torch.nn.utils.rnn.pack_padded_sequence(features, lengths, batch_first=True, enforce_sorted=False)
        outputs, states = self.recurrent(packed)
        results = [] if self.workload.tags else [(states[0] if self.workload.cell == "LSTM" else states)[-1]]
        # The exporter fails unless the packed outputs are returned, so `exported` takes them out afterwards.
        if self.workload.tags or torch.onnx.is_in_onnx_export():
            results.append(torch.nn.utils.rnn.pad_packed_sequence(outputs, True, total_length=x.shape[1])[0])
        return results

    def run(self, x: Any) -> Any:
        return self(torch.from_numpy(x))[0].numpy()

    def exported(self) -> onnx.ModelProto:
        example, file = torch.from_numpy(self.workload.batch(3)[1]), io.BytesIO()
        axes = {"x": {0: "batch", 1: "steps"}, "y": {0: "batch", **({1: "steps"} if self.workload.tags else {})}}
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(self, (example,), file, dynamo=False, dynamic_axes=axes, opset_version=15, **names)
        return onnx.utils.Extractor(onnx.load_from_string(file.getvalue())).extract_model(["x"], ["y"])


class TorchPeer:
    """A task's layers in PyTorch, with other weights. Each run includes the copies to the device and back."""

    def __init__(self, task: Task, device: str) -> None:
        torch.manual_seed(0)
        workload = task.workload
        self.task = task
        self.device = device
        self.embedding: Any = torch.nn.Identity()
        if workload.vocabulary:
            self.embedding = torch.nn.Embedding(workload.vocabulary, workload.features).to(device)
        kind = getattr(torch.nn, workload.cell)
        sizes = (workload.features, workload.units, workload.layers)
        self.recurrent = kind(*sizes, batch_first=True, bidirectional=workload.tags).to(device).eval()
        directions = 2 if workload.tags else 1
        self.head = torch.nn.Linear(directions * workload.units, task.classes).to(device)

    def packed(self, x: Any, lengths: Any) -> Any:
        """Runs the valid steps of rows that are padded at the end."""
        packing = torch.nn.utils.rnn
        with torch.inference_mode():
            features = self.embedding(torch.from_numpy(x).to(self.device))
            packed = packing.pack_padded_sequence(
                features, torch.from_numpy(lengths), batch_first=True, enforce_sorted=False
            )
            outputs, states = self.recurrent(packed)
            if self.task.per_step:
                sequence, _ = packing.pad_packed_sequence(outputs, batch_first=True)
                return self.head(sequence).cpu()
            hidden = states[0] if self.task.workload.cell == "LSTM" else states
            return self.head(hidden[-1]).cpu()

    def unmasked(self, x: Any) -> Any:
        """Runs all steps, padding included. The results are wrong for padded rows, but cuDNN is fastest so."""
        with torch.inference_mode():
            sequence, _ = self.recurrent(self.embedding(torch.from_numpy(x).to(self.device)))
            return self.head(sequence if self.task.per_step else sequence[:, -1]).cpu()


class Classifier(Module):  # type: ignore[misc]
    """A bidirectional LSTM with attention, which is right only for a row without padding."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.workload = workload
        self.embedding = torch.nn.Embedding(workload.vocabulary, workload.features)
        self.lstm = torch.nn.LSTM(workload.features, workload.units, batch_first=True, bidirectional=True)
        self.score = torch.nn.Linear(2 * workload.units, 1)
        self.head = torch.nn.Linear(2 * workload.units, 4)
        self.eval().requires_grad_(False)

    def forward(self, x: Any) -> Any:
        y, _ = self.lstm(self.embedding(x))
        return self.head((self.score(y).softmax(dim=1) * y).sum(dim=1))

    def exported(self) -> onnx.ModelProto:
        example = torch.from_numpy(self.workload.batch(1)[1])
        file = io.BytesIO()
        axes = {"x": {0: "batch", 1: "steps"}}
        torch.onnx.export(self, (example,), file, dynamo=False, input_names=["x"], dynamic_axes=axes, opset_version=15)
        return onnx.load_from_string(file.getvalue())


def sum_of_mask(workload: Workload, export: onnx.ModelProto) -> onnx.ModelProto:
    """The inexact workaround: native nodes on the steps as they come, with `sequence_lens = sum(mask)`."""
    nodes: list[onnx.NodeProto] = []
    stored: list[TensorProto] = []
    rng = np.random.default_rng(0)

    def add(op: str, *inputs: Any, skip: int = 0, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else f"k{len(nodes)}.{at}" for at, value in enumerate(inputs)]
        constants = ((name, value) for name, value in zip(names, inputs, strict=True) if not isinstance(value, str))
        stored.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in constants)
        nodes.append(helper.make_node(op, names, [""] * skip + [f"v{len(nodes)}"], **attributes))
        return str(nodes[-1].output[-1])

    def weights(*shape: int) -> Any:
        return 0.05 * rng.standard_normal(shape, np.float32)

    if workload.vocabulary:
        signal, y = "x", add("Gather", weights(workload.vocabulary, workload.features), add("Transpose", "x"))
    else:
        signal, y = add("ReduceL1", "x", axes=[2], keepdims=0), add("Transpose", "x", perm=[1, 0, 2])
    valid = add("Cast", add("Cast", signal, to=TensorProto.BOOL), to=TensorProto.INT32)
    lengths = add("ReduceSum", valid, [1], keepdims=0)
    ways, rows = 1 + workload.tags, _GATES[workload.cell] * workload.units
    attributes: dict[str, Any] = {"direction": "bidirectional"} if workload.tags else {}
    attributes |= {"linear_before_reset": 1} if workload.cell == "GRU" else {}
    for depth in range(workload.layers):
        is_last = depth == workload.layers - 1 and not workload.tags
        width = workload.units if depth else workload.features
        kernels = weights(ways, rows, width), weights(ways, rows, workload.units), weights(ways, 2 * rows)
        y = add(workload.cell, y, *kernels, lengths, skip=int(is_last), hidden_size=workload.units, **attributes)
        y = add("Transpose", y, perm=[2, 0, 1, 3]) if workload.tags else add("Squeeze", y, [0 if is_last else 1])
    graph = helper.make_graph(nodes, "sum", export.graph.input, [helper.make_empty_tensor_value_info(y)], stored)
    return helper.make_model(graph, opset_imports=export.opset_import, ir_version=export.ir_version)
