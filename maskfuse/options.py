"""The settings of one run, validated once for every door to the engine."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from maskfuse.errors import MaskfuseError
from maskfuse.runtime import REFERENCE, RUNTIMES
from maskfuse.targets import TARGETS, target_named

if TYPE_CHECKING:
    from maskfuse.targets.base import Target

PROVIDERS = ("cpu", "cuda")
# The builds of TensorFlow that trace cuDNN nodes. They differ in the order of the gates.
BUILDS = ("nvidia", "rocm", "apple")
MASKED_STEPS = ("zero", "previous")
PADDINGS = ("end", "front", "holes", "full")

_T = TypeVar("_T")
Inputs = Mapping[str, Any] | str | os.PathLike[str]
Shapes = Mapping[str, Sequence[int]]
MaskedSteps = Literal["zero", "previous"]
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Options:
    check: bool = True
    # None leaves the choice to `target_name`.
    target: str | None = None
    provider: str = "cpu"
    inputs: Inputs | None = None
    shapes: Shapes | None = None
    atol: float | None = None
    rtol: float | None = None
    progress: Progress | None = None
    # These two are for tf2onnx's graphs, which keep their opset and have no way to leave an output unnamed.
    may_raise_opset: bool = True
    names_all_outputs: bool = False
    runtime: str = REFERENCE
    fix: Shapes | None = None
    assume_binary: Sequence[str] = ()
    repair: bool = False
    stream: bool = False
    tune: bool = False
    # What `tune` times, if there are no inputs.
    batch: int | None = None
    # None is for the runtime's default, which is every core.
    threads: int | None = None
    traced_on: str | None = None
    add_mask: str | Sequence[str] | None = None
    time_axis: Mapping[str, int] | None = None
    masked_steps: MaskedSteps | None = None
    int8: bool = False
    # Whether the options are for several models, so that a name applies to those that have it.
    is_shared: bool = False

    def __post_init__(self) -> None:
        require_one_of("runtime", self.runtime, RUNTIMES)
        require_one_of("target", self.target_name, TARGETS)
        require_one_of("provider", self.provider, PROVIDERS)
        if self.traced_on is not None:
            require_one_of("traced_on", self.traced_on, BUILDS)
        for name, value in (("atol", self.atol), ("rtol", self.rtol)):
            if value is not None and not (math.isfinite(value) and value >= 0):
                raise MaskfuseError(f"{name} must be zero or a positive number, not {value}")
        if self.inputs is not None and self.shapes:
            raise MaskfuseError("give inputs or shapes, not both: shapes only apply to generated inputs")
        if self.runtime != REFERENCE and self.provider != "cpu":
            raise MaskfuseError(f"provider {self.provider} is for ONNX Runtime; {self.runtime} is run on the CPU")
        if isinstance(self.assume_binary, str):
            raise MaskfuseError(f"assume_binary takes a list of input names, such as [{self.assume_binary!r}]")
        if self.batch is not None and not (self.tune and self.batch >= 1):
            raise MaskfuseError("batch is for tune, and must be at least 1")
        if self.threads is not None and self.threads < 1:
            raise MaskfuseError("threads must be at least 1")
        self._validate_changes()

    def _validate_changes(self) -> None:
        """For the options that change what a model computes."""
        if self.masked_steps is not None:
            require_one_of("masked_steps", self.masked_steps, MASKED_STEPS)
            if not self.repair:
                raise MaskfuseError("--masked-steps is for --repair")
        if self.time_axis is None:
            return
        if not isinstance(self.time_axis, Mapping) or not all(isinstance(a, int) for a in self.time_axis.values()):
            raise MaskfuseError('time_axis takes the axis for the name of each input, such as {"x": 1}')
        if self.time_axis and not self.stream and not self.masks:
            raise MaskfuseError("--time-axis is for --stream and --add-mask")

    @property
    def masks(self) -> Sequence[str]:
        """What `add_mask` asks for, as a list."""
        return [self.add_mask] if isinstance(self.add_mask, str) else self.add_mask or []

    @staticmethod
    def among(arguments: Mapping[str, Any]) -> Options:
        """From the arguments of a function or a command, which have the names of the fields."""
        return Options(**{field.name: arguments[field.name] for field in fields(Options) if field.name in arguments})

    @property
    def target_name(self) -> str:
        if self.target is not None:
            return self.target
        if self.runtime != REFERENCE:
            return "portable"
        return self.provider if self.tune else "generic"

    def for_inputs(self, names: Collection[str]) -> Options:
        if not self.is_shared:
            return self
        return replace(
            self,
            fix=_only(self.fix, names),
            shapes=_only(self.shapes, names),
            time_axis=_only(self.time_axis, names),
            assume_binary=[name for name in self.assume_binary if name in names],
        )

    def made_target(self) -> Target:
        return target_named(self.target_name, self.threads, self.int8)

    def announce(self, message: str) -> None:
        if self.progress:
            self.progress(message)


def _only(by_name: Mapping[str, _T] | None, names: Collection[str]) -> dict[str, _T]:
    return {name: value for name, value in (by_name or {}).items() if name in names}


def require_one_of(name: str, value: str, allowed: Collection[str]) -> None:
    if value not in allowed:
        raise MaskfuseError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
