"""What maskfuse writes for. Importing this is cheap, so that the command line can list the names."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from maskfuse.targets.base import Target

TargetName = Literal["generic", "cpu", "cuda", "portable", "unrolled"]
# Each name, and the class in the module of that name.
TARGETS = {
    "generic": "Generic",
    "cpu": "Cpu",
    "cuda": "Cuda",
    "portable": "Portable",
    "unrolled": "Unrolled",
}


def target_named(name: str, threads: int | None = None, int8: bool = False, streams: bool = False) -> Target:
    """Imports the target's module, and makes an instance of its class."""
    module = importlib.import_module(f"{__name__}.{name}")
    target_class: type[Target] = getattr(module, TARGETS[name])
    return target_class(threads, int8, streams)
