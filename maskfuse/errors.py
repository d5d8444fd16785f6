"""The exceptions that callers see, and what becomes of those that they should not."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from maskfuse._text import one_line, summary
from maskfuse.report import Report

_running_pass: ContextVar[str] = ContextVar("running_pass", default="")
# The attribute by which an exception remembers the pass that it came from.
_FAILED_PASS = "maskfuse_pass"


class MaskfuseError(Exception):
    """Any error of maskfuse. The message is one printable line, and `code` is the stable name of its kind.

    This class itself is raised where the model is sound, but maskfuse cannot do with it what was asked.
    Each other kind is a subclass.
    """

    code = "unsupported"

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


class UsageError(MaskfuseError):
    """An argument is wrong or missing, or does not suit the model."""

    code = "usage"


class BadFileError(MaskfuseError):
    """A model, or another file to read, is missing, damaged, of another kind, or not safe to open."""

    code = "bad-file"


class UncheckedError(MaskfuseError):
    """A check or a timing that was needed could not run."""

    code = "not-run"


class WriteError(MaskfuseError):
    """A file or a folder cannot be written."""

    code = "cannot-write"


class SetupError(MaskfuseError):
    """The machine lacks a package, a provider or memory, or a runtime has crashed."""

    code = "setup"


class InternalError(MaskfuseError):
    """A fault in maskfuse itself."""

    code = "internal"


class ParityError(MaskfuseError):
    """The rewritten model disagreed with its source, so no model is returned."""

    code = "parity"

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type[ParityError], tuple[str, Report]]:
        return type(self), (str(self), self.report)


def running_pass() -> str:
    """The name of the pass that is running, after those of the passes around it. It is empty outside any pass."""
    return _running_pass.get()


@contextlib.contextmanager
def in_pass(name: str) -> Iterator[None]:
    """Makes `describe_fault` name this pass for an exception of the block, whether caught inside it or outside."""
    outer = running_pass()
    full_name = f"{outer} > {name}" if outer else name
    token = _running_pass.set(full_name)
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_FAILED_PASS, full_name)
        raise
    finally:
        _running_pass.reset(token)


def describe_fault(error: Exception) -> str:
    """Words for a fault in maskfuse itself. With MASKFUSE_DEBUG=1 the error is raised instead, traceback and all."""
    if os.environ.get("MASKFUSE_DEBUG") == "1":
        raise error
    failed_pass = getattr(error, _FAILED_PASS, running_pass())
    where = f" in the pass {failed_pass!r}" if failed_pass else ""
    return (
        f"a fault in maskfuse ({type(error).__name__}: {summary(error)}){where}; "
        "please report it, with the traceback that MASKFUSE_DEBUG=1 gives"
    )


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Turns any exception of the block into a MaskfuseError, so that the caller gets one clear line."""
    try:
        yield
    except MaskfuseError:
        raise
    except MemoryError as error:
        raise SetupError("there is not enough memory for this model") from error
    except Exception as error:
        raise InternalError(describe_fault(error)) from error
