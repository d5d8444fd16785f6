import collections
import os
import random

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A fault in maskfuse must fail a test, and not pass for a kept layer.
os.environ["MASKFUSE_DEBUG"] = "1"

import pytest

pytest.register_assert_rewrite("support")
pytest_plugins = ["shared_fixtures"]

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
