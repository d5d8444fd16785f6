"""Fixtures for the tests of the check."""

import pytest
from support import cases_for

from maskfuse.graph.model import Model
from maskfuse.options import Options
from maskfuse.parity.compare import compare
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.runtime.session import Runtime


@pytest.fixture(scope="module")
def check():
    """As `maskfuse.check`, in one child process for all tests."""
    with Runtime() as runtime:

        def compared(a, b, **options):
            options = Options(**options)
            models = Model.of(a), Model.of(b)
            runners = (Runner(runtime, model, f"model {name}") for model, name in zip(models, "AB", strict=True))
            return compare(*runners, cases_for(a, options), Tolerance.choose(options, *models))

        yield compared
