"""`bench` on CUDA replays a captured graph where it can. A mock stands in for the GPU."""

import types

import numpy as np
import pytest
from graphs import build

import maskfuse
from maskfuse.runtime import ort, session
from maskfuse.runtime.protocol import ModelFile, Settings


class Memory:
    def __init__(self, array, device_type, device_id):
        assert device_type == "cuda"
        self.array = array.copy()

    def update_inplace(self, array):
        self.array[...] = array

    def numpy(self):
        return self.array.copy()


class Doubler:
    """Like a CUDA graph, it keeps to the memory of its first run."""

    def __init__(self, path, options, providers):
        self.captures, self.bound, self.recorded, self.replays = providers[0][1].get("enable_cuda_graph"), {}, None, 0
        if self.captures and path == "loop":
            raise RuntimeError("This session cannot use the graph capture feature")

    def disable_fallback(self):
        pass

    def get_providers(self):
        return [ort.CUDA]

    def run(self, _, feeds):
        assert not self.captures
        return [2 * feeds["x"]]

    def io_binding(self):
        bind = self.bound.__setitem__
        return types.SimpleNamespace(bind_ortvalue_input=bind, bind_ortvalue_output=bind)

    def run_with_iobinding(self, _):
        self.recorded, self.replays = self.recorded or dict(self.bound), self.replays + 1
        self.recorded["y"].array[...] = 2 * self.recorded["x"].array


@pytest.mark.parametrize(("path", "capture", "replays"), [("plain", True, 3), ("loop", True, 0), ("plain", False, 0)])
def test_a_graph_is_replayed_on_new_inputs_or_run_plainly(monkeypatch, path, capture, replays):
    mock = types.SimpleNamespace(
        set_default_logger_severity=lambda _: None,
        get_available_providers=lambda: [ort.CUDA],
        SessionOptions=ort.onnxruntime.SessionOptions,
        InferenceSession=Doubler,
        OrtValue=types.SimpleNamespace(ortvalue_from_numpy=Memory),
    )
    monkeypatch.setattr(ort, "onnxruntime", mock)
    loaded = ort.Backend(Settings("cuda")).load(ModelFile(path, ("x",), ("y",), capture=capture))
    assert [loaded.run({"x": np.full(2, x)})[0].tolist() for x in (1, 2, 3)] == [[2, 2], [4, 4], [6, 6]]
    assert loaded.session.replays == replays


def test_bench_asks_for_capture_only_with_fixed_shapes(monkeypatch):
    files = []
    monkeypatch.setattr(session, "ModelFile", lambda *fields: files.append(ModelFile(*fields)) or files[-1])
    maskfuse.bench(build(), build(batch=2, steps=3), seconds=0)
    assert [file.capture for file in files] == [False, True]
