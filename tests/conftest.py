import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A fault in maskfuse must fail a test, and not pass for a kept layer.
os.environ["MASKFUSE_DEBUG"] = "1"

import pytest

from maskfuse.runtime import REFERENCE
from maskfuse.runtime.child import Child

pytest.register_assert_rewrite("support")


@pytest.fixture(scope="session")
def spares():
    waiting = []
    yield waiting
    for child in waiting:
        child.stop()


@pytest.fixture
def warm_runtime(spares, monkeypatch):
    """Starts ONNX Runtime's next child process while the last one works. That start is half of a small check's time."""

    def take(runtime):
        if runtime != REFERENCE:
            return Child(runtime)
        while len(spares) < 2:
            spares.append(Child(runtime))
        return spares.pop(0)

    monkeypatch.setattr(Child, "take", take)
