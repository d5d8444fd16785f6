"""What the child process asks of a runtime. Whatever one raises comes back as its refusal of the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Settings:
    provider: str = "cpu"
    # 0 leaves the choice to the runtime.
    threads: int = 0
    # Whether to turn off arithmetic that trades digits for speed, such as TF32.
    exact: bool = True
    # Whether the runs are timed, so that threads must wait for work as they do by default.
    timed: bool = False


@dataclass(frozen=True)
class ModelFile:
    path: str
    # Names, in the model's order. Inputs that have a default are left out.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # Whether `ran_on_cpu` will be asked.
    profile: bool = False
    # Whether its results are the ones that another model's are judged by.
    reference: bool = False
    # Whether its inputs keep their shapes, so that an accelerator may record one run and replay it.
    capture: bool = False


class Unavailable(Exception):
    """The runtime cannot run any model here. The message says what to install."""


class LoadedModel(Protocol):
    def run(self, feeds: dict[str, Any]) -> list[Any]:
        """The outputs, in the model's order. Their types and their axes of size 1 may be the runtime's own."""

    def ran_on_cpu(self) -> list[tuple[str, str]]:
        """The operator and name of each node that an accelerator left to the CPU."""
        return []

    def is_captured(self) -> bool:
        """Whether an accelerator records one run and replays it."""
        return False


class Backend(Protocol):
    def __init__(self, settings: Settings) -> None: ...

    def load(self, model: ModelFile) -> LoadedModel: ...
