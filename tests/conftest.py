import collections
import os
import random

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A fault in maskfuse must fail a test, and not pass for a kept layer.
os.environ["MASKFUSE_DEBUG"] = "1"

import pytest

from maskfuse.runtime import REFERENCE
from maskfuse.runtime.child import Child

pytest.register_assert_rewrite("support")

QUICK_CASES = 2


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A plain run takes a few cases of each test, always the same. The others count as thorough."""
    cases = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("thorough") and not item.get_closest_marker("every_case"):
            cases[item.path.name, item.originalname].append(item)
    for (_, name), own in cases.items():
        random.Random(name).shuffle(own)
        for item in own[QUICK_CASES:]:
            item.add_marker("thorough")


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
