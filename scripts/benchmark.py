"""Measure realistic Keras 3 models in every form, and write docs/benchmark.md's tables and docs/benchmark.png.

Needs the `benchmark` extra. The forms run in turns, and each figure is a median.
`--provider cuda` writes the CUDA table instead, and needs a GPU, onnxruntime-gpu and PyTorch's CUDA build.
"""

from __future__ import annotations

import argparse
import functools
import platform
import re
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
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
from benchmark_models import (
    CUDA_TASKS,
    LAYER_NORM,
    STREAM_FEATURES,
    WORKLOADS,
    Classifier,
    Packed,
    Task,
    TorchPeer,
    Workload,
    causal_model,
    layer_norm_model,
    sum_of_mask,
)
from matplotlib.figure import Figure

import maskfuse
from maskfuse.runtime import openvino, ort
from maskfuse.runtime.protocol import LoadedModel, ModelFile, Settings, Unavailable
from maskfuse.targets import TargetName

DOCS = Path(__file__).resolve().parent.parent / "docs"
BATCHES = (1, 8, 32, 256)
CUDA_BATCHES = (1, 32, 256)
# TF32 rounds the factors of each product to 10 bits.
TF32_TOLERANCE = 5e-3
STREAM_STEPS = 10_000
TARGETS: tuple[TargetName, ...] = ("generic", "cpu", "portable")
COLUMNS = ("Loop", "onnxslim", "Keras", "PyTorch", "OpenVINO", "sum(mask)", "unpadded", *TARGETS, "int8")
Times = dict[tuple[str, int], dict[str, float]]
Runs = dict[str, Callable[[], Any]]


def session(model: onnx.ModelProto, threads: int = 1) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # An idle pool that spins would slow the next form.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def runner(model: onnx.ModelProto, threads: int = 1) -> Callable[[Any], Any]:
    loaded = session(model, threads)
    return lambda x: loaded.run(None, {"x": x})[0]


def in_openvino(model: onnx.ModelProto) -> Callable[[Any], Any]:
    backend = openvino.Backend(Settings(threads=1))
    request = backend.core.compile_model(backend.core.read_model(model.SerializeToString()), "CPU", backend.config)
    return request.create_infer_request().infer  # type: ignore[no-any-return]


def exported(model: Any) -> tuple[Any, onnx.ModelProto]:
    signature = [tf.TensorSpec(model.inputs[0].shape, model.inputs[0].dtype, name="x")]
    function = tf.function(lambda x: model(x), input_signature=signature)
    return function, tf2onnx.convert.from_function(function, signature, opset=15)[0]


def race(runs: Runs, seconds: float, quantile: float = 0.5) -> dict[str, float]:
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
    return dict(zip(runs, (1e3 * np.quantile(rounds, quantile, axis=0)).tolist(), strict=True))


def measure(workload: Workload, seconds: float) -> Times:
    function, loop = exported(workload.model())
    slimmed = onnxslim.slim(onnx.load_from_string(loop.SerializeToString()))
    of_keras = {"Loop": runner(loop), "onnxslim": runner(slimmed), "Keras": function}
    of_keras |= {target: runner(maskfuse.fuse(loop, target=target, threads=1).model) for target in TARGETS}
    small = runner(maskfuse.fuse(loop, target="cpu", threads=1, int8=True).model)
    on_two = {"Loop": loop, "generic": maskfuse.fuse(loop).model, "cpu": maskfuse.fuse(loop, target="cpu").model}
    of_keras |= {f"{name}, two threads": runner(model, 2) for name, model in on_two.items()}
    packed = Packed(workload)
    export = packed.exported()
    retargeted = maskfuse.fuse(export, target="cpu", threads=1).model
    of_torch = {"PyTorch": packed.run, "export": runner(export), "retargeted": runner(retargeted)}
    bare = sum_of_mask(workload, loop)
    inexact, peer, times = runner(bare), in_openvino(bare), {}
    for rows in BATCHES:
        at_front, at_end, unpadded = workload.batch(rows)
        runs: Runs = {"int8": functools.partial(small, at_front), "OpenVINO": functools.partial(peer, at_end)}
        for forms, reference, x in ((of_keras, function, at_front), (of_torch, packed.run, at_end)):
            for name, run in forms.items():
                np.testing.assert_allclose(run(x), reference(x), atol=1e-4)
                runs[name] = functools.partial(run, x)
        runs |= {"sum(mask)": functools.partial(inexact, at_front), "unpadded": functools.partial(inexact, unpadded)}
        times[workload.name, rows] = race(runs, seconds)
        print(workload.name, rows, times[workload.name, rows], flush=True)
    return times


def measure_custom(seconds: float) -> str:
    _, loop = exported(layer_norm_model())
    forms, gains = {"Loop": runner(loop), "cpu": runner(maskfuse.fuse(loop, target="cpu").model)}, []
    for rows in BATCHES:
        x = LAYER_NORM.batch(rows)[0]
        ms = race({name: functools.partial(run, x) for name, run in forms.items()}, seconds)
        gains.append(ms["Loop"] / ms["cpu"])
    return by_batch({"LayerNorm LSTM": [f"{gain:.1f}x" for gain in gains]})


def measure_added_mask(seconds: float) -> str:
    """A classifier after `--add-mask`, beside its source on the padded batch, and on each row alone."""
    workload = next(each for each in WORKLOADS if each.tags)
    export = Classifier(workload).exported()
    source = runner(export)
    masked = runner(maskfuse.fuse(export, add_mask="x", target="cpu", threads=1).model)

    def one_by_one(rows: list[Any]) -> Any:
        return np.concatenate([source(row) for row in rows])

    times = []
    for batch in BATCHES:
        padded = workload.batch(batch)[0]
        rows = [row[row != 0][None] for row in padded]
        np.testing.assert_allclose(masked(padded), one_by_one(rows), atol=1e-4)
        runs: Runs = {
            "The source on the padded batch, which is wrong": functools.partial(source, padded),
            "The source on each row alone": functools.partial(one_by_one, rows),
            "`--add-mask --target cpu`": functools.partial(masked, padded),
        }
        times.append(race(runs, seconds))
    return by_batch({form: [f"{ms[form]:.2f}" for ms in times] for form in times[0]})


def measure_stream(seconds: float) -> str:
    """One step at batch 1, early in a signal and late in it, beside a step of the whole run."""
    _, whole = exported(causal_model())
    result = maskfuse.fuse(whole, stream=True)
    signal = np.random.default_rng(0).standard_normal((1, STREAM_STEPS, STREAM_FEATURES), np.float32)
    streamed, fused, states = session(result.model), runner(maskfuse.fuse(whole).model), result.report.states
    zeros = {v.name: np.zeros((1, *v.shape[1:]), np.float32) for v in streamed.get_inputs() if v.name in states}
    later = dict(zip(states, streamed.run([f"{name}_out" for name in states], {"x": signal, **zeros}), strict=True))
    runs: Runs = {"whole": functools.partial(fused, signal)}
    for name, state in (("first", zeros), ("later", later)):
        runs[name] = functools.partial(streamed.run, None, {"x": signal[:, :1], **state})
    us = {name: 1e3 * ms for name, ms in race(runs, seconds).items()}
    lines = [
        f"| A step of the whole run | The first streamed step | After {STREAM_STEPS:,} steps | Nodes |",
        "|--:|--:|--:|--:|",
        f"| {us['whole'] / STREAM_STEPS:.1f} | {us['first']:.0f} | {us['later']:.0f} | {result.report.nodes_after} |",
    ]
    return "\n".join(lines)


def loaded_in(backend: ort.Backend, model: onnx.ModelProto, capture: bool = False) -> LoadedModel:
    """The model in ONNX Runtime, loaded as `maskfuse bench` loads it."""
    outputs = tuple(value.name for value in model.graph.output)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "model.onnx")
        onnx.save(model, path)
        return backend.load(ModelFile(path, ("x",), outputs, capture=capture))


def measure_task(task: Task, provider: str, seconds: float) -> list[dict[str, float]]:
    """For each batch of the CUDA table, the lower quartile of each column's times."""
    backend = ort.Backend(Settings(provider, threads=1, exact=False))
    _, export = exported(task.model())
    loop = loaded_in(backend, export)
    dynamic = loaded_in(backend, maskfuse.fuse(export, target="cuda").model)
    peer = TorchPeer(task, provider)
    times = []
    for rows in CUDA_BATCHES:
        at_front, at_end, _ = task.workload.batch(rows)
        feeds = {"x": at_front}
        fixed_model = maskfuse.fuse(export, target="cuda", fix={"x": list(at_front.shape)}).model
        fixed = loaded_in(backend, fixed_model, capture=True)
        if backend.on_cuda and not fixed.is_captured():
            sys.exit(f"ONNX Runtime cannot capture {task.workload.name} as a CUDA graph")
        runs: Runs = {}
        for column, form in {"Loop": loop, "`cuda`": dynamic, "Fixed and captured": fixed}.items():
            np.testing.assert_allclose(form.run(feeds)[0], loop.run(feeds)[0], atol=TF32_TOLERANCE)
            runs[column] = functools.partial(form.run, feeds)
        is_valid = at_end.reshape(rows, task.workload.steps, -1).any(axis=2)
        runs["PyTorch, packed"] = functools.partial(peer.packed, at_end, is_valid.sum(axis=1))
        runs["PyTorch, no mask"] = functools.partial(peer.unmasked, at_front)
        times.append(race(runs, seconds, quantile=0.25))
        print(task.workload.name, rows, times[-1], flush=True)
    return times


def cuda_table(times: dict[Task, list[dict[str, float]]]) -> str:
    """A row for each task and a column for each form. A cell has the times of all batches."""
    columns = list(next(iter(times.values()))[0])
    lines = [f"| Model | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    for task, by_batch_size in times.items():
        cells = [task.title]
        for column in columns:
            cells.append(" / ".join(f"{ms[column]:.2f}" for ms in by_batch_size))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def publish_cuda(seconds: float) -> None:
    """Measures and writes the CUDA table. Without a GPU it exits, and leaves the manual as it is."""
    if not torch.cuda.is_available():
        sys.exit("--provider cuda needs an NVIDIA GPU and PyTorch's CUDA build, and PyTorch finds no GPU")
    # Where TensorFlow sees a GPU, Keras traces cuDNN nodes in place of the Loop.
    tf.config.set_visible_devices([], "GPU")
    try:
        times = {task: measure_task(task, "cuda", seconds) for task in CUDA_TASKS}
    except Unavailable as error:
        sys.exit(str(error))
    setting = (
        f"{torch.cuda.get_device_name()}, ONNX Runtime {onnxruntime.__version__}, PyTorch {torch.__version__}, "
        f"maskfuse {maskfuse.__version__}. Milliseconds at batch {' / '.join(map(str, CUDA_BATCHES))}."
    )
    publish("cuda", f"{setting}\n\n{cuda_table(times)}")


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{named[1] if named else platform.processor()}, {platform.system()}, ONNX Runtime {onnxruntime.__version__}, "
        f"TensorFlow {tf.__version__}, Keras {keras.__version__}, PyTorch {torch.__version__.partition('+')[0]},\n"
        f"OpenVINO {version('openvino')}, onnxslim {onnxslim.__version__}. Milliseconds."
    )


def table(times: Times) -> str:
    lines = ["| Model | Batch | " + " | ".join(COLUMNS) + " | Loop / generic | Loop / cpu |"]
    lines.append("|---" + "|--:" * (len(COLUMNS) + 3) + "|")
    for (name, rows), ms in times.items():
        cells = [f"{ms[column]:.{3 if ms[column] < 1 else 1 if ms[column] < 100 else 0}f}" for column in COLUMNS]
        gains = [f"{ms['Loop'] / ms[target]:.1f}x" for target in ("generic", "cpu")]
        lines.append("| " + " | ".join([name, str(rows), *cells, *gains]) + " |")
    return "\n".join(lines)


def by_batch(rows: dict[str, list[str]]) -> str:
    header = " | ".join(f"Batch {size}" for size in BATCHES)
    lines = [f"| Model | {header} |", "|---" + "|--:" * len(BATCHES) + "|"]
    return "\n".join([*lines, *("| " + " | ".join([name, *cells]) + " |" for name, cells in rows.items())])


def gains_table(times: Times, baseline: str, *forms: str) -> str:
    def cell(ms: dict[str, float]) -> str:
        return ", ".join(f"{ms[baseline] / ms[form]:.1f}x" for form in forms)

    return by_batch({workload.name: [cell(times[workload.name, rows]) for rows in BATCHES] for workload in WORKLOADS})


def publish(marker: str, text: str) -> None:
    page, opening = DOCS / "benchmark.md", f"<!-- {marker} -->\n"
    before, rest = page.read_text().split(opening)
    page.write_text(f"{before}{opening}{text}\n{rest[rest.index('<!-- end -->') :]}")


def plot(times: Times) -> Figure:
    shown = {"Keras": "#c8c8c8", "PyTorch": "#909090", "OpenVINO": "#585858", "generic": "#56a0d3", "cpu": "#0b4f8a"}
    shown |= {"int8": "#2e8b57", "cpu, two threads": "#e0a030"}
    figure = Figure(figsize=(11, 6), layout="constrained")
    places = np.arange(len(WORKLOADS))
    for axes, rows in zip(figure.subplots(2, len(BATCHES) // 2).flat, BATCHES, strict=True):
        for offset, (column, colour) in enumerate(shown.items(), -3):
            gains = [times[w.name, rows]["Loop"] / times[w.name, rows][column] for w in WORKLOADS]
            axes.bar(places + 0.12 * offset, gains, 0.12, color=colour, label=column)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(places, [workload.name for workload in WORKLOADS])
        axes.set_title(f"batch {rows}")
    figure.supylabel("times as fast as the Loop on one thread")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def publish_cpu(seconds: float) -> None:
    """Measures and writes the plot, and every table but that for CUDA."""
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    times = {key: row for workload in WORKLOADS for key, row in measure(workload, seconds).items()}
    publish("table", f"{machine()}\n\n{table(times)}")
    publish("threads", gains_table(times, *(f"{name}, two threads" for name in ("Loop", "generic", "cpu"))))
    publish("retargeting", gains_table(times, "export", "retargeted"))
    publish("custom", measure_custom(seconds))
    publish("masking", measure_added_mask(seconds))
    publish("stream", measure_stream(seconds))
    plot(times).savefig(DOCS / "benchmark.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="least time for each row of the table")
    parser.add_argument("--provider", choices=("cpu", "cuda"), default="cpu", help="which tables to write")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.provider == "cuda":
        publish_cuda(arguments.seconds)
    else:
        publish_cpu(arguments.seconds)


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    main()
