"""Measure realistic Keras 3 models in every form, and write docs/benchmark.md's tables and docs/benchmark.png.

Needs the `benchmark` extra. Everything runs on one thread, in turns, and each figure is a median.
"""

from __future__ import annotations

import argparse
import functools
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import onnxruntime
import onnxslim
import tensorflow as tf
import tf2onnx
import torch
from benchmark_models import WORKLOADS, Packed, Workload, sum_of_mask
from matplotlib.figure import Figure

import maskfuse

DOCS = Path(__file__).resolve().parent.parent / "docs"
BATCHES = (1, 8, 32, 256)
TARGETS = ("generic", "cpu", "portable")
COLUMNS = ("Loop", "onnxslim", "Keras", "PyTorch", "sum(mask)", "unpadded", *TARGETS)
Times = dict[tuple[str, int], dict[str, float]]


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
    slimmed = onnxslim.slim(onnx.load_from_string(loop.SerializeToString()))
    of_keras = {"Loop": runner(loop), "onnxslim": runner(slimmed), "Keras": function}
    of_keras |= {target: runner(maskfuse.fuse(loop, target=target).model) for target in TARGETS}
    packed = Packed(workload)
    export = packed.exported()
    retargeted = maskfuse.fuse(export, target="cpu").model
    of_torch = {"PyTorch": packed.run, "export": runner(export), "retargeted": runner(retargeted)}
    inexact, times = runner(sum_of_mask(workload, loop)), {}
    for rows in BATCHES:
        at_front, at_end, unpadded = workload.batch(rows)
        runs: dict[str, Callable[[], Any]] = {}
        for forms, reference, x in ((of_keras, function, at_front), (of_torch, packed.run, at_end)):
            for name, run in forms.items():
                np.testing.assert_allclose(run(x), reference(x), atol=1e-4)
                runs[name] = functools.partial(run, x)
        runs |= {"sum(mask)": functools.partial(inexact, at_front), "unpadded": functools.partial(inexact, unpadded)}
        times[workload.name, rows] = race(runs, seconds)
        print(workload.name, rows, times[workload.name, rows], flush=True)
    return times


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{named[1] if named else platform.processor()}, {platform.system()}, ONNX Runtime {onnxruntime.__version__}, "
        f"TensorFlow {tf.__version__}, Keras {keras.__version__}, PyTorch {torch.__version__.partition('+')[0]}, "
        f"onnxslim {onnxslim.__version__}. Milliseconds."
    )


def table(times: Times) -> str:
    lines = ["| Model | Batch | " + " | ".join(COLUMNS) + " | Loop / generic | Loop / cpu |"]
    lines.append("|---" + "|--:" * (len(COLUMNS) + 3) + "|")
    for (name, rows), ms in times.items():
        cells = [f"{ms[column]:.{3 if ms[column] < 1 else 1 if ms[column] < 100 else 0}f}" for column in COLUMNS]
        gains = [f"{ms['Loop'] / ms[target]:.1f}x" for target in ("generic", "cpu")]
        lines.append("| " + " | ".join([name, str(rows), *cells, *gains]) + " |")
    return "\n".join(lines)


def retargeting_table(times: Times) -> str:
    lines = [
        "| Model | " + " | ".join(f"Batch {rows}" for rows in BATCHES) + " |",
        "|---" + "|--:" * len(BATCHES) + "|",
    ]
    for name in (workload.name for workload in WORKLOADS):
        gains = [f"{times[name, rows]['export'] / times[name, rows]['retargeted']:.1f}x" for rows in BATCHES]
        lines.append("| " + " | ".join([name, *gains]) + " |")
    return "\n".join(lines)


def publish(marker: str, text: str) -> None:
    page, opening = DOCS / "benchmark.md", f"<!-- {marker} -->\n"
    before, rest = page.read_text().split(opening)
    page.write_text(f"{before}{opening}{text}\n{rest[rest.index('<!-- end -->') :]}")


def plot(times: Times) -> Figure:
    shown = {"Keras": "#b0b0b0", "PyTorch": "#707070", "generic": "#56a0d3", "cpu": "#0b4f8a", "unpadded": "#e0a030"}
    figure = Figure(figsize=(11, 6), layout="constrained")
    places = np.arange(len(WORKLOADS))
    for axes, rows in zip(figure.subplots(2, len(BATCHES) // 2).flat, BATCHES, strict=True):
        for offset, (column, colour) in enumerate(shown.items(), -2):
            gains = [times[w.name, rows]["Loop"] / times[w.name, rows][column] for w in WORKLOADS]
            axes.bar(places + 0.16 * offset, gains, 0.16, color=colour, label=column)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(places, [workload.name for workload in WORKLOADS])
        axes.set_title(f"batch {rows}")
    figure.supylabel("times as fast as the Loop")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="least time for each row of the table")
    seconds = parser.parse_args().seconds
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    torch.set_num_threads(1)
    times = {key: row for workload in WORKLOADS for key, row in measure(workload, seconds).items()}
    publish("table", f"{machine()}\n\n{table(times)}")
    publish("retargeting", retargeting_table(times))
    plot(times).savefig(DOCS / "benchmark.png", dpi=110)


if __name__ == "__main__":
    main()
