"""Measure realistic Keras 3 models in every form, and write docs/benchmark.md's table and docs/benchmark.png.

Needs the `benchmark` extra. Everything runs on one thread, in turns, and each figure is a median.
"""

from __future__ import annotations

import argparse
import functools
import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import onnxruntime
import onnxslim
import tensorflow as tf
import tf2onnx
from matplotlib.figure import Figure
from onnx import TensorProto, helper, numpy_helper

import maskfuse

DOCS = Path(__file__).resolve().parent.parent / "docs"
BATCHES = (1, 32, 256)
COLUMNS = ("Loop", "onnxslim", "Keras", "sum(mask)", "unpadded", "generic", "cpu", "portable")
Times = dict[tuple[str, int], dict[str, float]]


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

    def model(self) -> Any:
        keras.utils.set_random_seed(0)
        if self.vocabulary:
            x = keras.Input((None,), dtype="int32")
            first = keras.layers.Embedding(self.vocabulary, self.features, mask_zero=True)
        else:
            x, first = keras.Input((None, self.features)), keras.layers.Masking()
        y, mask = first(x), first.compute_mask(x)
        for depth in range(self.layers, 0, -1):
            layer = getattr(keras.layers, self.cell)(self.units, return_sequences=self.tags or depth > 1)
            y = (keras.layers.Bidirectional(layer) if self.tags else layer)(y, mask=mask)
        return keras.Model(x, y)

    def batch(self, rows: int) -> tuple[Any, Any]:
        """Rows padded at the front, and full rows with as many valid steps in all."""
        rng = np.random.default_rng(0)
        lengths = rng.integers(self.steps // 10, self.steps + 1, rows) if rows > 1 else np.array([self.steps // 2])
        valid = np.arange(self.steps, 0, -1) <= lengths[:, None]
        full: Any = rng.standard_normal((*valid.shape, self.features), np.float32)
        if self.vocabulary:
            full = rng.integers(1, self.vocabulary, valid.shape, np.int32)
        return full * (valid if self.vocabulary else valid[..., None]), full[:, : round(lengths.mean())].copy()


WORKLOADS = (
    Workload("names", steps=40, cell="GRU", features=24, units=48, vocabulary=80),
    Workload("reviews", steps=240, cell="LSTM", features=96, units=128, vocabulary=10_000),
    Workload("entities", steps=80, cell="LSTM", features=64, units=96, vocabulary=5_000, tags=True),
    Workload("vitals", steps=200, cell="GRU", features=12, units=64, layers=2),
    Workload("audio", steps=120, cell="LSTM", features=40, units=320),
)


def sum_of_mask(workload: Workload, model: Any, fused: onnx.ModelProto) -> onnx.ModelProto:
    """The inexact workaround: the same native nodes on the steps as they come, with `sequence_lens = sum(mask)`."""
    nodes: list[onnx.NodeProto] = []
    natives = [node for node in fused.graph.node if node.op_type == workload.cell]
    stored = [tensor for tensor in fused.graph.initializer if any(tensor.name in node.input[1:4] for node in natives)]

    def add(op: str, *inputs: Any, skip: int = 0, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else f"k{len(nodes)}.{at}" for at, value in enumerate(inputs)]
        constants = ((name, value) for name, value in zip(names, inputs, strict=True) if not isinstance(value, str))
        stored.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in constants)
        nodes.append(helper.make_node(op, names, [""] * skip + [f"v{len(nodes)}"], **attributes))
        return str(nodes[-1].output[-1])

    if workload.vocabulary:
        signal, y = "x", add("Gather", model.layers[1].get_weights()[0], add("Transpose", "x"))
    else:
        signal, y = add("ReduceL1", "x", axes=[2], keepdims=0), add("Transpose", "x", perm=[1, 0, 2])
    lengths = add(
        "ReduceSum", add("Cast", add("Cast", signal, to=TensorProto.BOOL), to=TensorProto.INT32), [1], keepdims=0
    )
    for node in natives:
        is_last = node is natives[-1] and not workload.tags
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        y = add(node.op_type, y, *node.input[1:4], lengths, skip=int(is_last), **attributes)
        y = add("Transpose", y, perm=[2, 0, 1, 3]) if workload.tags else add("Squeeze", y, [0 if is_last else 1])
    graph = helper.make_graph(nodes, "sum", fused.graph.input, [helper.make_empty_tensor_value_info(y)], stored)
    return helper.make_model(graph, opset_imports=fused.opset_import, ir_version=fused.ir_version)


def runner(model: onnx.ModelProto) -> Callable[[Any], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]


def race(runs: dict[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    def once(run: Callable[[], Any], repeats: int) -> float:
        if repeats > 1:
            run()  # a short run would otherwise pay for the caches that the form before it emptied
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        return (time.perf_counter() - start) / repeats

    repeats = {name: max(1, int(0.02 / min(once(run, 1), once(run, 1)))) for name, run in runs.items()}
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < end:
        rounds.append([once(run, repeats[name]) for name, run in runs.items()])
    return dict(zip(runs, (1e3 * np.median(rounds, axis=0)).tolist(), strict=True))


def measure(workload: Workload, seconds: float) -> Times:
    model = workload.model()
    signature = [tf.TensorSpec(model.inputs[0].shape, model.inputs[0].dtype, name="x")]
    function = tf.function(lambda x: model(x), input_signature=signature)
    loop, _ = tf2onnx.convert.from_function(function, signature, opset=15)
    fused = {target: maskfuse.fuse(loop, target=target).model for target in COLUMNS[5:]}
    slimmed = onnxslim.slim(onnx.load_from_string(loop.SerializeToString()))
    exact = {"Loop": runner(loop), "onnxslim": runner(slimmed), "Keras": function}
    exact |= {target: runner(result) for target, result in fused.items()}
    inexact, times = runner(sum_of_mask(workload, model, fused["generic"])), {}
    for rows in BATCHES:
        padded, unpadded = workload.batch(rows)
        for run in exact.values():
            np.testing.assert_allclose(run(padded), function(padded), atol=1e-4)
        runs: dict[str, Callable[[], Any]] = {name: functools.partial(run, padded) for name, run in exact.items()}
        runs |= {"sum(mask)": functools.partial(inexact, padded), "unpadded": functools.partial(inexact, unpadded)}
        times[workload.name, rows] = race(runs, seconds)
        print(workload.name, rows, times[workload.name, rows], flush=True)
    return times


def table(times: Times) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    lines = [
        f"{named[1] if named else platform.processor()}, {platform.system()}, ONNX Runtime {onnxruntime.__version__}, "
        f"TensorFlow {tf.__version__}, Keras {keras.__version__}, onnxslim {onnxslim.__version__}. Milliseconds.",
        "",
        "| Model | Batch | " + " | ".join(COLUMNS) + " | Loop / generic | Loop / cpu |",
        "|---" + "|--:" * (len(COLUMNS) + 3) + "|",
    ]
    for (name, rows), ms in times.items():
        cells = [f"{ms[column]:.{3 if ms[column] < 1 else 1 if ms[column] < 100 else 0}f}" for column in COLUMNS]
        gains = [f"{ms['Loop'] / ms[target]:.1f}x" for target in ("generic", "cpu")]
        lines.append("| " + " | ".join([name, str(rows), *cells, *gains]) + " |")
    return "\n".join(lines)


def plot(times: Times) -> Figure:
    shown = {"onnxslim": "#b0b0b0", "Keras": "#707070", "generic": "#56a0d3", "cpu": "#0b4f8a", "unpadded": "#e0a030"}
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    places = np.arange(len(WORKLOADS))
    for axes, rows in zip(figure.subplots(1, len(BATCHES)), BATCHES, strict=True):
        for offset, (column, colour) in enumerate(shown.items(), -2):
            gains = [times[w.name, rows]["Loop"] / times[w.name, rows][column] for w in WORKLOADS]
            axes.bar(places + 0.16 * offset, gains, 0.16, color=colour, label=column)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(places, [workload.name for workload in WORKLOADS])
        axes.set_title(f"batch {rows}")
    figure.axes[0].set_ylabel("times as fast as the Loop")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="least time for each row of the table")
    seconds = parser.parse_args().seconds
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    times = {key: row for workload in WORKLOADS for key, row in measure(workload, seconds).items()}
    page = DOCS / "benchmark.md"
    before, rest = page.read_text().split("<!-- table -->\n")
    page.write_text(f"{before}<!-- table -->\n{table(times)}\n<!-- end -->{rest.split('<!-- end -->')[1]}")
    plot(times).savefig(DOCS / "benchmark.png", dpi=110)


if __name__ == "__main__":
    main()
