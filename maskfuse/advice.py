"""What the user has given, so that no message advises that again, or an option that they cannot pass.

A message is worded where its cause is found, often far from the options. So each door says here what it was given.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

# Stands among the names of options if the source is a Keras model or file, and not an ONNX file or a SavedModel.
KERAS_MODEL = "Keras model"

_given: ContextVar[frozenset[str]] = ContextVar("given", default=frozenset())
_lacking: ContextVar[frozenset[str]] = ContextVar("lacking", default=frozenset())


def given(*names: str) -> contextlib.AbstractContextManager[None]:
    """Inside the block, the options with these names count as given."""
    return _adding(_given, names)


def given_in(options: object) -> contextlib.AbstractContextManager[None]:
    """Inside the block, each field of the options that is set counts as given."""
    return given(*(name for name, value in vars(options).items() if value))


def lacking(*names: str) -> contextlib.AbstractContextManager[None]:
    """Inside the block, the user has no way to pass these options, as the tf2onnx plugin has no `fix`."""
    return _adding(_lacking, names)


def was_given(name: str) -> bool:
    return name in _given.get()


def can_be_given(name: str) -> bool:
    return name not in _lacking.get()


def unless_given(name: str, words: str, instead: str = "") -> str:
    """The `words` that advise an option, or what to say `instead` if it was given already or cannot be."""
    if was_given(name) or not can_be_given(name):
        return instead
    return words


def other_inputs() -> str:
    """The advice for a model that does not run on the inputs of a check."""
    if was_given("inputs"):
        return "pass other inputs"
    return unless_given("shapes", "pass --inputs or --shape", instead="pass other shapes, or --inputs")


def to_pin(subject: str) -> str:
    """The advice to make a size fixed. `subject` names it, as in "the number of steps"."""
    if not can_be_given("fix"):
        return f"pin {subject} in the input signature"
    if was_given("fix"):
        return f"give other sizes, which pin {subject}"
    return f"pin {subject} with --fix"


@contextlib.contextmanager
def _adding(variable: ContextVar[frozenset[str]], names: Iterable[str]) -> Iterator[None]:
    token = variable.set(variable.get().union(names))
    try:
        yield
    finally:
        variable.reset(token)
