"""The one runner of passes. A pass is a change to a graph that has a name.

The runner logs what each pass did, writes its graph if a dump was asked for, and names the pass in an internal fault.
A result that must earn its place goes through `keep_or_drop`, which logs why it was dropped.
"""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from maskfuse._text import one_line
from maskfuse.errors import in_pass, running_pass
from maskfuse.files.dump import Dump
from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import all_graphs

logger = logging.getLogger("maskfuse")

_MOST_OPERATORS_LOGGED = 8
_dump: ContextVar[Dump | None] = ContextVar("dump", default=None)


class HasModel(Protocol):
    @property
    def model(self) -> Model: ...


# A pass gives a model, or a value that holds one, such as `Findings`.
Outcome = TypeVar("Outcome", bound=Model | HasModel)
# A pass that writes into the patch of one graph.
Edit = Callable[[Patch], None]


def run_pass(name: str, before: Model | HasModel, change: Callable[[], Outcome]) -> Outcome:
    """Calls `change`, which makes a new model from `before`, and returns its result. A pass may run other passes."""
    with in_pass(name):
        after = change()
        if _is_watched():
            _record(name, _model_of(before), _model_of(after))
    return after


def keep_or_drop(name: str, before: Outcome, after: Outcome, objection: str | None) -> Outcome:
    """Returns `after`, the result of the pass `name`. With an objection, it logs that and returns `before`."""
    is_changed = _model_of(after) is not _model_of(before)
    if is_changed:
        with in_pass(name):
            _log(f"dropped, since {objection}" if objection else "kept")
    return before if objection else after


class PendingPatch(NamedTuple):
    """A patch that is not applied yet, so that a later pass can add to it."""

    patch: Patch
    # What the patch would give. It is only for the log and the dump: without those, it is the unchanged model.
    preview: Model


def run_in_one_patch(model: Model, passes: Mapping[str, Edit]) -> PendingPatch:
    """Runs passes that all write into one patch, so that the graph is copied and analysed once for all of them."""
    named_edits = list(passes.items())
    preview = model
    if _is_watched():
        # Applying a patch uses up names. So that watching does not change the result, each preview has its own patch.
        for count, name in enumerate(passes, 1):
            previous = preview
            preview = _patch_of(model, named_edits[:count]).applied_to(model)
            with in_pass(name):
                _record(name, previous, preview)
    return PendingPatch(_patch_of(model, named_edits), preview)


def _patch_of(model: Model, named_edits: list[tuple[str, Edit]]) -> Patch:
    """A patch with the edits made in every graph of the model."""
    root = Patch(model.scope)
    for scope in model.scope.all_scopes():
        patch = root.inside(scope)
        for name, edit in named_edits:
            with in_pass(name):
                edit(patch)
    return root


@contextlib.contextmanager
def dumping(folder: Path | None, source: Model) -> Iterator[None]:
    """Writes the source into the folder, and then the graph after each pass that changes it. None writes nothing."""
    dump = None
    if folder is not None:
        dump = Dump(folder)
        dump.write("source", source)
    token = _dump.set(dump)
    try:
        yield
    finally:
        _dump.reset(token)


def _is_watched() -> bool:
    """Whether anyone reads the log or the dump. Comparing graphs takes time, so it is skipped otherwise."""
    return logger.isEnabledFor(logging.DEBUG) or _dump.get() is not None


def _model_of(outcome: Model | HasModel) -> Model:
    return outcome if isinstance(outcome, Model) else outcome.model


def _differ(before: Model, after: Model) -> bool:
    return after is not before and after.skeleton != before.skeleton


def _record(name: str, before: Model, after: Model) -> None:
    """Logs what a pass changed, and writes the changed graph to the dump folder, if there is one."""
    if not _differ(before, after):
        _log("no change")
        return
    message = _describe_change(before, after)
    dump = _dump.get()
    if dump is not None:
        message += f"; see {dump.write(name, after)}"
    _log(message)


def _log(message: str) -> None:
    logger.debug("%s", one_line(f"{running_pass()}: {message}"))


def _describe_change(before: Model, after: Model) -> str:
    """The counts of nodes, and the operators whose counts changed most, as in `40 -> 12 nodes (-1 Loop, +1 GRU)`."""
    old = _count_operators(before)
    new = _count_operators(after)
    gains = {op: new[op] - old[op] for op in sorted(old | new) if new[op] != old[op]}
    largest_first = sorted(gains, key=lambda op: -abs(gains[op]))
    shown = [f"{gains[op]:+} {op}" for op in largest_first[:_MOST_OPERATORS_LOGGED]]
    if len(gains) > _MOST_OPERATORS_LOGGED:
        shown.append("...")
    details = ", ".join(shown) or "the same operators"
    return f"{old.total()} -> {new.total()} nodes ({details})"


def _count_operators(model: Model) -> Counter[str]:
    return Counter(node.op_type for graph in all_graphs(model.graph) for node in graph.node)
