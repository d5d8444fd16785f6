"""The child process that runs ONNX Runtime. It is run by path, so that it starts without importing onnx."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import queue
import sys
import threading
import time
from pathlib import Path
from typing import Any

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


class Worker:
    def __init__(self) -> None:
        import onnxruntime

        self.ort = onnxruntime
        self.ort.set_default_logger_severity(4)
        self.sessions: dict[str, Any] = {}
        self.feeds: dict[str, Any] = {}

    def has_cuda(self) -> bool:
        if CUDA in self.ort.get_available_providers() and hasattr(self.ort, "preload_dlls"):
            self.ort.preload_dlls()
        return CUDA in self.ort.get_available_providers()

    def load(self, path: str, cuda: bool, threads: int, profile: bool, exact: bool, reference: bool) -> list[str]:
        """Returns the providers that the session really has: ONNX Runtime falls back to the CPU in silence."""
        options = self.ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        # A pool that spins while idle would slow the other model of a pair.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # With its memory planner, ONNX Runtime 1.18 gives garbage from the second run of some unfused graphs.
        options.enable_mem_pattern = not reference
        options.enable_profiling, options.profile_file_prefix = profile, path
        providers = [(CUDA, {"use_tf32": int(not exact)}), CPU] if cuda else [CPU]
        session = self.sessions[path] = self.ort.InferenceSession(path, options, providers=providers)
        session.disable_fallback()
        return list(session.get_providers())

    def unload(self, path: str) -> None:
        self.sessions.pop(path, None)
        self.feeds.pop(path, None)

    def run(self, path: str, feeds: dict[str, Any]) -> Any:
        self.feeds[path] = feeds
        return self.sessions[path].run(None, feeds)

    def time(self, path: str, repeats: int) -> float:
        """Seconds for one run on the last inputs."""
        session, feeds, start = self.sessions[path], self.feeds[path], time.perf_counter()
        for _ in range(repeats):
            session.run(None, feeds)
        return (time.perf_counter() - start) / repeats

    def ran_on_cpu(self, path: str) -> list[tuple[str, str]]:
        """The operator and name of each node that the profiler saw on the CPU provider."""
        events = json.loads(Path(self.sessions[path].end_profiling()).read_text(encoding="utf-8", errors="replace"))
        on_cpu = (event for event in events if event.get("args", {}).get("provider") == CPU)
        return sorted({(event["args"]["op_name"], event["name"].removesuffix("_kernel_time")) for event in on_cpu})


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    requests: queue.Queue[Any] = queue.Queue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)  # the parent is gone, and an endless model must not outlive it

    with contextlib.suppress(Exception):  # a failure is reported below, once there is a request to answer
        import onnxruntime  # noqa: F401
    threading.Thread(target=listen, daemon=True).start()
    worker = None
    while True:
        method, arguments = requests.get()
        try:
            worker = worker or Worker()
            reply = True, getattr(worker, method)(*arguments)
        except Exception as error:
            reply = False, str(error) or type(error).__name__
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    serve()
