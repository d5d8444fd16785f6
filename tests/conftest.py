"""Decides which tests a plain `pytest` runs."""

import collections
import os
import re
import warnings
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A fault in maskfuse must fail a test, and not pass for a kept layer.
os.environ["MASKFUSE_DEBUG"] = "1"

import pytest

pytest.register_assert_rewrite("support")
pytest_plugins = ["shared_fixtures"]

MARKERS = [
    "thorough: a plain run leaves this test out",
    "quick(*ids): a plain run takes only these cases of the test; a * stands for any text",
    "named: given to each test of a file that is named on the command line, so that it runs though it is thorough",
    "fresh_runtime: each command or call starts its own process of ONNX Runtime, as it does for a user",
]


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


# It must run before pytest selects by the markers.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    named = named_files(config)
    cases_by_test = collections.defaultdict(list)
    for item in items:
        if item.path in named:
            item.add_marker("named")
        elif item.get_closest_marker("quick"):
            cases_by_test[item.path, item.originalname].append(item)
    for cases in cases_by_test.values():
        mark_all_but_the_quick(cases)


def named_files(config):
    """The paths on the command line, each without the name of a test that may follow it."""
    paths = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
    return {Path(os.path.normpath(path)) for path in paths}


def mark_all_but_the_quick(cases):
    """Marks as thorough each case of one test that the test's `quick` marker does not list."""
    quick = []
    for pattern in cases[0].get_closest_marker("quick").args:
        expression = re.escape(pattern).replace(r"\*", ".*")
        matches = [case for case in cases if re.fullmatch(expression, case.callspec.id)]
        if not matches:
            warnings.warn(f"{cases[0].originalname} has no case {pattern!r}, so all its cases run", stacklevel=1)
            return
        quick += matches
    for case in cases:
        if case not in quick:
            case.add_marker("thorough")
