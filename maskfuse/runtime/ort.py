"""ONNX Runtime, on its CPU or CUDA provider."""

from __future__ import annotations

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from maskfuse.runtime.protocol import LoadedModel, ModelFile, Settings, Unavailable

# The parent also sets ORT_DISABLE_TELEMETRY, which covers the import itself, but which not every build reads.
onnxruntime.disable_telemetry_events()

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
_LOG_ONLY_FATAL = 4
_NO_CUDA = (
    "ONNX Runtime's CUDA provider is not available; it needs an NVIDIA GPU and "
    "`pip uninstall -y onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'`"
)


class Backend:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.on_cuda = settings.provider == "cuda"
        onnxruntime.set_default_logger_severity(_LOG_ONLY_FATAL)
        if self.on_cuda and CUDA not in onnxruntime.get_available_providers():
            raise Unavailable(_NO_CUDA)
        if self.on_cuda and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()

    def load(self, model: ModelFile) -> LoadedModel:
        """Loads a model. On CUDA, a model that asks for capture is replayed as a CUDA graph if it can be."""
        plain = Session(self._session(model))
        if self.on_cuda and model.capture:
            # ONNX Runtime refuses to capture a model that has control flow, or a node on the CPU.
            with contextlib.suppress(Exception):
                return CapturedSession(self._session(model, enable_cuda_graph=1), plain, model.outputs)
        return plain

    def _session(self, model: ModelFile, **cuda_options: int) -> Any:
        """Creates an InferenceSession on the chosen provider. Raises Unavailable if CUDA does not start."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_ONLY_FATAL
        options.intra_op_num_threads = self.settings.threads
        # Two models take turns, and threads that spin while one is idle would slow the other.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not self.settings.timed:
            # Spinning gains a check nothing, and doubles its time where other programs want the cores too.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # With its memory planner, ONNX Runtime 1.18 gives garbage from the second run of some unfused graphs.
        options.enable_mem_pattern = not model.reference
        options.enable_profiling = model.profile
        options.profile_file_prefix = model.path
        providers: list[Any] = [CPU]
        if self.on_cuda:
            use_tf32 = 0 if self.settings.exact else 1
            providers.insert(0, (CUDA, {"use_tf32": use_tf32, **cuda_options}))
        session = onnxruntime.InferenceSession(model.path, options, providers=providers)
        session.disable_fallback()
        # Where CUDA does not start, ONNX Runtime takes the CPU without an error.
        if self.on_cuda and CUDA not in session.get_providers():
            raise Unavailable(_NO_CUDA)
        return session


class Session(LoadedModel):
    def __init__(self, session: Any) -> None:
        self.session = session

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        return list(self.session.run(None, feeds))

    def ran_on_cpu(self) -> list[tuple[str, str]]:
        profile = Path(self.session.end_profiling())
        events = json.loads(profile.read_text(encoding="utf-8", errors="replace"))
        on_cpu = (event for event in events if event.get("args", {}).get("provider") == CPU)
        return sorted({(event["args"]["op_name"], event["name"].removesuffix("_kernel_time")) for event in on_cpu})


class CapturedSession(LoadedModel):
    """A CUDA graph replays on the memory that it was recorded with, so new inputs are copied into that."""

    def __init__(self, session: Any, plain: Session, outputs: tuple[str, ...]) -> None:
        self.session = session
        self.plain = plain
        self.output_names = outputs
        self.binding = session.io_binding()
        self.inputs: dict[str, Any] = {}
        self.outputs: list[Any] = []

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        """Copies the feeds into their fixed buffers on the GPU, replays the graph, and copies the outputs back."""
        if not self.outputs:
            self._bind(feeds)
        for name, value in self.inputs.items():
            value.update_inplace(np.require(feeds[name], requirements="C"))
        self.session.run_with_iobinding(self.binding)
        return [value.numpy() for value in self.outputs]

    def is_captured(self) -> bool:
        return True

    def _bind(self, feeds: dict[str, Any]) -> None:
        """Binds a new buffer on the GPU to each input and output, since a captured graph needs fixed ones."""
        on_gpu = functools.partial(onnxruntime.OrtValue.ortvalue_from_numpy, device_type="cuda", device_id=0)
        self.inputs = {name: on_gpu(array) for name, array in feeds.items()}
        # A plain run gives the outputs' shapes and types.
        self.outputs = [on_gpu(array) for array in self.plain.run(feeds)]
        for name, value in self.inputs.items():
            self.binding.bind_ortvalue_input(name, value)
        for name, value in zip(self.output_names, self.outputs, strict=True):
            self.binding.bind_ortvalue_output(name, value)
