"""The `maskfuse` command."""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from maskfuse._text import one_line
from maskfuse.cli.arguments import parser
from maskfuse.cli.exits import BAD_INPUT, INTERRUPTION, Problem, fail, problem_of
from maskfuse.report import envelope
from maskfuse.runtime.child import kept_ready

# How many more objects there must be before the garbage collector runs. Python's own number is 700 or 2,000.
_OBJECTS_PER_COLLECTION = 50_000


def _clean_up_on_signals() -> None:
    """Makes SIGTERM and SIGHUP act as Ctrl-C, so that scratch files are removed. An ignored signal stays ignored."""
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """For a process that ends with the command. Modules and views of graphs are many objects, and few are garbage."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.freeze()  # or else Python goes through all of them again as it exits


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code. Without `argv`, the arguments are those of the process."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    owns_process = argv is None and threading.current_thread() is threading.main_thread()
    if owns_process:
        _clean_up_on_signals()
    arguments = sys.argv[1:] if argv is None else argv
    try:
        with _rare_collections() if owns_process else contextlib.nullcontext():
            return _run(arguments)
    except KeyboardInterrupt:
        return _stop(INTERRUPTION, arguments)


def _stop(problem: Problem, argv: Sequence[str]) -> int:
    """Ends a command that has no report. `--json` is looked for by hand, since the parser may be what has failed."""
    if "--json" in itertools.takewhile(lambda argument: argument != "--", argv):
        details = {"code": problem.code, "message": one_line(problem.message), "exit_code": problem.exit_code}
        with contextlib.suppress(OSError):  # standard output may be what has failed
            print(json.dumps(envelope("error") | details, indent=2), flush=True)
    return fail(problem)


def _run(argv: Sequence[str]) -> int:
    """Parses and runs a command, and turns any error into one line and an exit code."""
    try:
        args = parser().parse_args(argv)
        runs_models = args.command != "inspect" and getattr(args, "check", True)
        # The process that runs models starts up while this one imports onnx.
        with kept_ready(runs_models):
            from maskfuse.cli import commands  # most of a conversion's time is this import of onnx

            status = commands.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        with contextlib.suppress(OSError):  # Python would complain again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BAD_INPUT
    except Exception as error:
        return _stop(problem_of(error), argv)
    return status
