"""The settings of one run, validated once for every door to the engine."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from maskfuse.errors import MaskfuseError
from maskfuse.targets import TARGETS

PROVIDERS = ("cpu", "cuda")
PADDINGS = ("end", "front", "holes", "full")

Inputs = Mapping[str, Any] | str | os.PathLike[str]
Shapes = Mapping[str, Sequence[int]]
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Options:
    check: bool = True
    target: str = "generic"
    provider: str = "cpu"
    inputs: Inputs | None = None
    shapes: Shapes | None = None
    atol: float | None = None
    rtol: float | None = None
    progress: Progress | None = None
    may_raise_opset: bool = True

    def __post_init__(self) -> None:
        require_one_of("target", self.target, TARGETS)
        require_one_of("provider", self.provider, PROVIDERS)
        for name, value in (("atol", self.atol), ("rtol", self.rtol)):
            if value is not None and not (math.isfinite(value) and value >= 0):
                raise MaskfuseError(f"{name} must be zero or a positive number, not {value}")
        if self.inputs is not None and self.shapes:
            raise MaskfuseError("give inputs or shapes, not both: shapes only apply to generated inputs")

    def announce(self, message: str) -> None:
        if self.progress:
            self.progress(message)


def require_one_of(name: str, value: str, allowed: Collection[str]) -> None:
    if value not in allowed:
        raise MaskfuseError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
