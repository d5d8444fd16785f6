"""Measure how maskfuse and its results grow with the size of a model or a batch. Linux only, for its memory figures."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import maskfuse

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from graphs import build

_RUN = """
import sys, time, numpy, onnxruntime
onnxruntime.disable_telemetry_events()
path, rows, steps = sys.argv[1], *map(int, sys.argv[2:])
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session, rng = onnxruntime.InferenceSession(path, options), numpy.random.default_rng(0)
x = (numpy.arange(steps) < rng.integers(steps // 10, steps + 1, (rows, 1))).astype("int32")
times = []
for _ in range(4):
    start = time.perf_counter()
    session.run(None, {"x": x})
    times.append(time.perf_counter() - start)
peak = [line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")][0]
print(f"{1e3 * min(times):.0f} ms, {int(peak) / 1e3:.0f} MB")
"""


def resident_bytes(process: int) -> int:
    """Of a process and its children together."""
    with contextlib.suppress(OSError):
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
        pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
        return 4096 * pages + sum(resident_bytes(int(child)) for child in children)
    return 0


def large_embedding(folder: Path) -> None:
    source, path = build(vocabulary=5, features=256, scale=0.05), folder / "large.onnx"
    table = source.graph.initializer[0]
    table.CopyFrom(onnx.numpy_helper.from_array(np.random.default_rng(0).random((2**20, 256), np.float32), table.name))
    onnx.save(source, path)
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "maskfuse", "convert", path, "--strict"]) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.005)
    size = path.stat().st_size
    print(
        f"{size / 1e9:.2f} GB model: {time.perf_counter() - start:.0f} s, peak memory {peak / size:.1f} times its size"
    )


def seconds_to_fuse(check: bool, **layer: Any) -> float:
    model, start = build(**layer), time.perf_counter()
    report = maskfuse.fuse(model, check).report
    assert all(entry.status == "fused" for entry in report.layers) and report.confirmed == check
    return time.perf_counter() - start


def main() -> None:
    seconds_to_fuse(True)  # imports
    for check in (True, False):
        few, many = (seconds_to_fuse(check, layers=count) for count in (10, 100))
        print(f"10 and 100 loops, check={check}: {few:.2f} s and {many:.2f} s, {many / few:.1f} times")
    few, many = (seconds_to_fuse(False, form="unrolled", masking="blend", steps=count) for count in (50, 500))
    print(f"50 and 500 unrolled steps: {few:.2f} s and {many:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        source = build(vocabulary=5, features=128, units=128, scale=0.05)
        for target in ("generic", "cpu"):
            onnx.save(maskfuse.fuse(source, False, target=target).model, path := Path(folder, "fused.onnx"))
            for size in (("256", "100"), ("2560", "100"), ("256", "1000")):
                print(f"{target}, batch and steps {size}: ", end="", flush=True)
                subprocess.run([sys.executable, "-c", _RUN, path, *size], check=True)
        large_embedding(Path(folder))


if __name__ == "__main__":
    main()
