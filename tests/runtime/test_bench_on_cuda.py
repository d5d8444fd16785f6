"""`bench` on CUDA marks what it captured, and times the CPU too. A mock with made-up times stands in for the GPU."""

import onnx
import pytest
from graphs import build
from support import ops

import maskfuse
from maskfuse.runtime import session
from maskfuse.runtime.worker import Worker

GPU_MS = 4.0
CAPTURED_MS = 2.0
CPU_MS_FOR_A_ROW = 1.0
RECIPE = 'follow the recipe under "cuda" in docs/targets.md'


class Loaded:
    def __init__(self, provider, file):
        self.on_gpu = provider == "cuda"
        has_loop = ops(onnx.load(file.path), {"Loop"})
        self.captured = self.on_gpu and file.capture and not has_loop

    def run(self, feeds):
        return []

    def is_captured(self):
        return self.captured


class MockWorker(Worker):
    """Its GPU takes the same time for any batch, and its CPU takes longer for each row."""

    cpu_refuses = False

    def start(self, settings, folder):
        self.provider = settings.provider

    def load(self, file):
        if self.provider == "cpu" and self.cpu_refuses:
            raise session.Rejected("no kernel")
        self.models[file.path] = Loaded(self.provider, file)

    def time(self, path, repeats):
        model = self.models[path]
        if not model.on_gpu:
            return CPU_MS_FOR_A_ROW * len(self.feeds[path]["x"]) / 1e3
        return (CAPTURED_MS if model.captured else GPU_MS) / 1e3


@pytest.fixture(autouse=True)
def mock_provider(monkeypatch):
    worker = MockWorker("onnxruntime")

    def call(_, method, *arguments, size=0):
        return getattr(worker, method)(*arguments)

    monkeypatch.setattr(session.Runtime, "call", call)


def test_it_says_at_which_batch_the_cpu_wins():
    result = maskfuse.bench(build(), build(), provider="cuda", batches=[1, 8], seconds=0)
    entries = result.to_dict()["on_cpu"]
    assert [(each["batch"], each["cpu_ms"], each["gpu_ms"], each["cpu_wins"]) for each in entries] == [
        (1, 1, GPU_MS, True),
        (8, 8, GPU_MS, False),
    ]
    assert "batch 1: the CPU is faster; at best 1.000 ms on the CPU (model A), 4.000 on the GPU" in str(result)
    assert "batch 8: the GPU is faster" in str(result)
    assert "*" not in str(result)


def test_captured_times_are_marked_and_the_command_follows_a_pointer_to_the_recipe():
    result = maskfuse.bench(build(batch=3, steps=4), provider="cuda", seconds=0)
    assert {(timing.a_captured, timing.b_captured) for timing in result.timings} == {(False, True)}
    (beside,) = result.on_cpu
    assert (beside.gpu_ms, beside.cpu_wins) == (CAPTURED_MS, False)
    *rows, pointer, command = str(result).splitlines()
    assert sum(row.count("*") for row in rows) == len(result.timings)
    assert pointer.startswith("* ") and RECIPE in pointer
    assert command.startswith("maskfuse convert")


def test_the_gpu_is_timed_even_if_the_cpu_cannot_run_the_models(monkeypatch):
    monkeypatch.setattr(MockWorker, "cpu_refuses", True)
    result = maskfuse.bench(build(), build(), provider="cuda", batches=[1], seconds=0)
    assert (len(result.timings), result.on_cpu) == (1, ())


def test_the_cpu_provider_is_timed_only_once():
    result = maskfuse.bench(build(), build(), batches=[1], seconds=0)
    assert result.on_cpu == ()
    assert "GPU" not in str(result)
