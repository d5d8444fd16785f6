"""How the declaration of an option describes its flag on the command line, and how a flag's text is read."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import re
from collections.abc import Callable, Mapping
from typing import Any

_FLAG = "flag"


class Section(enum.Enum):
    """The headings of `--help`, in their order."""

    SPEED = "to make it fast or small where it will run"
    FACTS = "to say what the file does not show"
    CHANGES = "to change what it computes"
    TIMING = "to say what is timed"
    RUNNING = "to control how models are run and checked"
    KERAS = "for a Keras model"
    DEBUGGING = "to see what maskfuse does"


@dataclasses.dataclass(frozen=True)
class Flag:
    section: Section
    # None stands for the option's own name, as `--time-axis` for `time_axis`.
    name: str | None
    # Makes the option's value from what argparse has gathered, such as a dict from the pairs of a repeated flag.
    collect: Callable[[Any], Any] | None
    # The keyword arguments of argparse's `add_argument`.
    settings: Mapping[str, Any]


def option(
    default: Any,
    section: Section,
    help: str,
    *,
    flag: str | None = None,
    collect: Callable[[Any], Any] | None = None,
    doc: str | None = None,
    **settings: Any,
) -> Any:
    """A field of a dataclass that is also a flag. `settings` go to argparse's `add_argument`.

    Docstrings explain the option by `doc`, or else by `help` with each flag spelled as a keyword.
    """
    doc = doc or re.sub(r"--([\w-]+)", lambda flag: f"`{flag[1].replace('-', '_')}`", help)
    described = Flag(section, flag, collect, {"help": help, **settings})
    return dataclasses.field(default=default, metadata={_FLAG: described, "doc": doc})


def flags_of(options: type[Any]) -> dict[str, Flag]:
    """The flags of a dataclass of options, by the names of their fields."""
    return {field.name: field.metadata[_FLAG] for field in dataclasses.fields(options) if _FLAG in field.metadata}


def read_sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected whole numbers between commas, not {text!r}") from None


def read_named_sizes(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition(":")  # a name may hold colons itself, as in input:0
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME:D,D,..., not {text!r}")
    return name, read_sizes(sizes)


def read_named_axis(text: str) -> tuple[str, int]:
    name, _, axis = text.rpartition(":")
    if not name or not axis.removeprefix("-").isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME:N, not {text!r}")
    return name, int(axis)


def flattened(groups: list[list[int]]) -> list[int]:
    return [number for group in groups for number in group]
