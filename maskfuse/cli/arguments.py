"""The command line's grammar."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import NoReturn

from maskfuse._version import __version__
from maskfuse.errors import MaskfuseError
from maskfuse.options import BUILDS, MASKED_STEPS, PADDINGS, PROVIDERS
from maskfuse.runtime import REFERENCE, RUNTIMES
from maskfuse.targets import TARGETS

_ANY_MODEL = "an .onnx, .keras or .h5 file, or a Keras or SavedModel folder"
# A parser, or a group of its options.
_Options = argparse._ActionsContainer


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MaskfuseError(f"{message} (see `{self.prog} --help`)")


def _sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected whole numbers between commas, not {text!r}") from None


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition(":")  # a name may hold colons itself, as in input:0
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME:D,D,..., not {text!r}")
    return name, _sizes(sizes)


def _axis(text: str) -> tuple[str, int]:
    name, _, axis = text.rpartition(":")
    if not name or not axis.removeprefix("-").isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME:N, not {text!r}")
    return name, int(axis)


def _name(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError(f"expected the name of a file, not {text!r}")
    return text


def _file(text: str) -> Path:
    if not text or text.endswith(("/", os.sep)):
        raise argparse.ArgumentTypeError(f"expected the name of a file, not {text!r}")
    return Path(text)


def _add_shapes(parser: _Options, flag: str, meaning: str) -> None:
    parser.add_argument(flag, type=_shape, action="append", default=[], metavar="NAME:D,D,...", help=meaning)


def _add_target(parser: _Options) -> None:
    parser.add_argument("--target", choices=TARGETS, help="what to write for (default: generic)")


def _add_facts(parser: _Options) -> None:
    _add_shapes(parser, "--fix", "pin an input's sizes in the model; -1 leaves an axis as it is")
    parser.add_argument(
        "--assume-binary", action="append", default=[], metavar="NAME", help="promise that an input holds only 0 and 1"
    )
    parser.add_argument("--traced-on", choices=BUILDS, help="the build of TensorFlow that traced a model's cuDNN nodes")


def _add_running(parser: _Options) -> None:
    parser.add_argument("--inputs", type=Path, metavar="FILE.npz", help="use these inputs in place of generated ones")
    _add_shapes(parser, "--shape", "set a generated input's shape")
    parser.add_argument("--provider", choices=PROVIDERS, default="cpu", help="where ONNX Runtime runs (default: cpu)")
    parser.add_argument("--runtime", choices=RUNTIMES, default=REFERENCE, help="where to run (default: onnxruntime)")


def _add_tolerances(parser: _Options) -> None:
    parser.add_argument("--atol", type=float, metavar="X", help="absolute tolerance (default: 1e-5 for float32)")
    parser.add_argument("--rtol", type=float, metavar="X", help="relative tolerance (default: 1e-4 for float32)")


def _add_imports(parser: _Options) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        type=_name,
        action="append",
        default=[],
        metavar="MODULE_OR_FILE",
        help="run your own Python code that defines a Keras model's custom layers",
    )


def _add_converting(convert: argparse.ArgumentParser) -> None:
    convert.add_argument("models", type=Path, nargs="+", metavar="MODEL", help=_ANY_MODEL)
    convert.add_argument(
        "-o", "--output", type=_name, metavar="OUT", help="a file or a folder (default: a.fused.onnx beside a.onnx)"
    )
    group = convert.add_argument_group("to make it fast or small where it will run")
    _add_target(group)
    group.add_argument("--threads", type=int, metavar="N", help="the threads that it will run on (default: all cores)")
    group.add_argument(
        "--int8", action="store_true", help="store the weights as int8, and compute so if that is faster"
    )
    group.add_argument("--tune", action="store_true", help="time each lowering on this machine, and write the fastest")
    group.add_argument("--batch", type=int, metavar="N", help="the batch size to tune for (default: 32)")

    _add_facts(convert.add_argument_group("to say what the file does not show"))

    group = convert.add_argument_group("to change what it computes")
    group.add_argument("--repair", action="store_true", help="mend an exporter's fault, as sequence_lens = sum(mask)")
    group.add_argument("--masked-steps", choices=MASKED_STEPS, help="for --repair: what a layer emits at a masked step")
    group.add_argument(
        "--add-mask",
        action="append",
        metavar="NAME[=INPUT]",
        help="ignore the padding that this input marks: lengths, booleans or ids; repeat it for each sequence",
    )
    group.add_argument("--stream", action="store_true", help="make the states inputs and outputs, to run in chunks")
    group.add_argument(
        "--time-axis",
        type=_axis,
        action="append",
        default=[],
        metavar="NAME:N",
        help="for --stream and --add-mask: the axis of time of an input, where the graph does not show it",
    )

    group = convert.add_argument_group("to control the check")
    group.add_argument(
        "--strict", action="store_true", help="exit 3 if a layer is kept, a check cannot run or the source has a fault"
    )
    group.add_argument("--no-check", dest="check", action="store_false", help="do not confirm the result")
    _add_running(group)
    _add_tolerances(group)

    group = convert.add_argument_group("to export a Keras model")
    group.add_argument("--opset", type=int, metavar="N", help="the opset to export at")
    group.add_argument(
        "--expose-states",
        action=argparse.BooleanOptionalAction,
        help="make a stateful model's states inputs and outputs, as is done unless this is turned off",
    )
    _add_imports(group)


def parser() -> argparse.ArgumentParser:
    # Abbreviations would turn every prefix of a flag into a promise.
    root = _Parser(
        prog="maskfuse",
        description="Rewrite masked LSTM, GRU and RNN loops in ONNX models as native ops, exact for every mask.",
        epilog="exit codes: 0 done, 1 parity failed, 2 bad input or usage, 3 not accepted under --strict",
        allow_abbrev=False,
    )
    root.add_argument("--version", action="version", version=f"maskfuse {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *models: tuple[str, str]) -> argparse.ArgumentParser:
        made = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        for model, meaning in models:
            made.add_argument(model, type=Path, metavar=model.upper(), help=meaning)
        made.add_argument("--json", action="store_true", help="print one JSON document and nothing else")
        return made

    _add_converting(command("convert", "fuse models, confirm them and write them"))

    inspect = command("inspect", "list a model's recurrent layers and whether they would fuse", ("model", _ANY_MODEL))
    _add_target(inspect)
    _add_facts(inspect)
    _add_imports(inspect)

    check = command(
        "check",
        "compare two models on padded inputs",
        ("a", "the reference: an .onnx, .keras or .h5 file, or a SavedModel"),
        ("b", "the model to test"),
    )
    _add_running(check)
    _add_tolerances(check)
    _add_imports(check)
    check.add_argument("--save-inputs", type=_file, metavar="FILE.npz", help="on failure, save the inputs for --inputs")

    bench = command("bench", "time two models, or one under each target", ("a", "the baseline, or the one model"))
    bench.add_argument("b", type=Path, nargs="?", metavar="B", help="the model to time")
    bench.add_argument("--batch", type=_sizes, nargs="+", default=[[1, 32, 256]], metavar="N", help="default: 1 32 256")
    bench.add_argument("--steps", type=int, metavar="N", help="if dynamic (default: 64, or 1 for a streamed model)")
    bench.add_argument("--padding", choices=PADDINGS, default="end", help="where the padding is (default: end)")
    bench.add_argument("--threads", type=int, default=1, metavar="N", help="default: 1")
    bench.add_argument("--seconds", type=float, default=1.0, metavar="X", help="least time for each batch (default: 1)")
    _add_running(bench)
    _add_facts(bench.add_argument_group("to convert the one model"))
    return root
