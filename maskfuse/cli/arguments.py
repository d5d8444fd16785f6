"""The command line's grammar. The flags that Python callers have too are declared in options.py."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any, NoReturn

from maskfuse._version import __version__
from maskfuse.errors import UsageError
from maskfuse.flags import Section, flags_of
from maskfuse.options import BenchOptions, CheckOptions, ConvertOptions, InspectOptions

_ANY_MODEL = "an .onnx, .keras or .h5 file, or a Keras or SavedModel folder"
_OPTIONS_OF_COMMAND: dict[str, type[Any]] = {
    "convert": ConvertOptions,
    "inspect": InspectOptions,
    "check": CheckOptions,
    "bench": BenchOptions,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


class _Command:
    """The parser of one command. It starts with `--json` and the flags of the command's options."""

    def __init__(self, commands: argparse._SubParsersAction[_Parser], name: str, summary: str) -> None:
        sentence = f"{summary[0].upper()}{summary[1:]}."
        self.parser = commands.add_parser(name, help=summary, description=sentence, allow_abbrev=False)
        self.parser.add_argument("--json", action="store_true", help="print one JSON document and nothing else")
        self.parser.set_defaults(imports=[], verbose=False, quiet=False)
        self.sections = {section: self.parser.add_argument_group(section.value) for section in Section}
        for option, flag in flags_of(_OPTIONS_OF_COMMAND[name]).items():
            spelling = flag.name or "--" + option.replace("_", "-")
            # A flag that is not given stays out of the namespace, so that the option keeps its own default.
            self.sections[flag.section].add_argument(spelling, dest=option, default=argparse.SUPPRESS, **flag.settings)

    def add_import_flag(self) -> None:
        """Adds `--import`, for the code that defines a Keras model's custom layers."""
        self.sections[Section.KERAS].add_argument(
            "--import",
            dest="imports",
            type=_read_name,
            action="append",
            metavar="MODULE_OR_FILE",
            help="run your own Python code that defines a Keras model's custom layers",
        )

    def add_quiet_flag(self) -> None:
        self.parser.add_argument(
            "-q", "--quiet", action="store_true", help="print no report and no progress, only errors"
        )

    def add_verbose_flag(self) -> None:
        self.sections[Section.DEBUGGING].add_argument(
            "--verbose", action="store_true", help="log what each pass did, and why a result was dropped"
        )


def parser() -> argparse.ArgumentParser:
    """Builds the parser for `maskfuse` and its four commands."""
    root = _Parser(
        prog="maskfuse",
        description="Rewrite masked LSTM, GRU and RNN loops in ONNX models as native ops, exact for every mask.",
        epilog="exit codes: 0 done, 1 parity failed, 2 bad input or usage, 3 not accepted under --strict",
        # Abbreviations would turn every prefix of a flag into a promise.
        allow_abbrev=False,
    )
    root.add_argument("--version", action="version", version=f"maskfuse {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _set_up_convert(_Command(commands, "convert", "fuse models, confirm them and write them"))
    _set_up_inspect(_Command(commands, "inspect", "list the recurrent layers of models, and whether they would fuse"))
    _set_up_check(_Command(commands, "check", "compare two models on padded inputs"))
    _set_up_bench(_Command(commands, "bench", "time two models, or one under each target"))
    return root


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options that were given to a command, as keyword arguments for its Python function."""
    given = {}
    for option, flag in flags_of(_OPTIONS_OF_COMMAND[args.command]).items():
        if option in args:
            value = getattr(args, option)
            given[option] = flag.collect(value) if flag.collect else value
    return given


def _set_up_convert(command: _Command) -> None:
    """Adds the arguments of `convert` that are not declared in options.py."""
    command.parser.add_argument("models", type=Path, nargs="+", metavar="MODEL", help=_ANY_MODEL)
    command.parser.add_argument(
        "-o",
        "--output",
        type=_read_name,
        metavar="OUT",
        help="a file or a folder (default: a.fused.onnx beside a.onnx)",
    )
    command.sections[Section.RUNNING].add_argument(
        "--strict", action="store_true", help="exit 3 if a layer is kept, a check cannot run or the source has a fault"
    )
    command.sections[Section.KERAS].add_argument("--opset", type=int, metavar="N", help="the opset to export at")
    command.sections[Section.KERAS].add_argument(
        "--expose-states",
        action=argparse.BooleanOptionalAction,
        help="make a stateful model's states inputs and outputs, as is done unless this is turned off",
    )
    command.add_import_flag()
    command.add_quiet_flag()
    command.add_verbose_flag()


def _set_up_inspect(command: _Command) -> None:
    command.parser.add_argument("models", type=Path, nargs="+", metavar="MODEL", help=_ANY_MODEL)
    command.add_quiet_flag()
    command.add_import_flag()
    command.add_verbose_flag()


def _set_up_check(command: _Command) -> None:
    """Adds the arguments of `check` that are not declared in options.py."""
    command.parser.add_argument(
        "a", type=Path, metavar="A", help="the reference: an .onnx, .keras or .h5 file, or a SavedModel"
    )
    command.parser.add_argument("b", type=Path, metavar="B", help="the model to test")
    command.parser.add_argument(
        "--save-inputs", type=_read_file_path, metavar="FILE.npz", help="on failure, save the inputs for --inputs"
    )
    command.add_import_flag()
    command.add_quiet_flag()


def _set_up_bench(command: _Command) -> None:
    command.parser.add_argument("a", type=Path, metavar="A", help="the baseline, or the one model")
    command.parser.add_argument("b", type=Path, nargs="?", metavar="B", help="the model to time")


def _read_name(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError(f"expected the name of a file, not {text!r}")
    return text


def _read_file_path(text: str) -> Path:
    if not text or text.endswith(("/", os.sep)):
        raise argparse.ArgumentTypeError(f"expected the name of a file, not {text!r}")
    return Path(text)
