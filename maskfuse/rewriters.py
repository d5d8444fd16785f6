"""Finds `maskfuse.rewriters` in a checkout, where it is the top-level folder. An installed package hides this file."""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location(__name__, Path(__file__).parents[1] / "rewriters" / "__init__.py")
assert _spec and _spec.loader
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
