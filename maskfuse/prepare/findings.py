"""The value that goes from one preparation to the next: a model's layers, and how that model came about."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from maskfuse.graph.model import Model
from maskfuse.graph.view import Node
from maskfuse.prepare.find import FoundLayers, find_layers
from maskfuse.targets.base import Target


class Replaced(NamedTuple):
    """A node that was written in another way, without being taken for a layer."""

    node: Node
    lowering: str


@dataclass
class Findings(FoundLayers):
    """The layers of a model, with what the preparations that led to the model have done."""

    replaced: tuple[Replaced, ...] = ()
    # Sentences for the report: what the preparations have done, and what they could not do.
    notes: tuple[str, ...] = ()
    setbacks: tuple[str, ...] = ()
    # The inputs of the source that had defaults, and were taken for constants.
    frozen: tuple[str, ...] = ()
    # The model with its local functions, if inlining them is all that has been done to it.
    before_inlining: Model | None = None

    @staticmethod
    def unprepared(model: Model, target: Target, traced_on: str | None) -> Findings:
        """The findings for a model that no preparation has touched."""
        found = find_layers(model, target, traced_on, faults={})
        return Findings(**vars(found))

    def of(self, model: Model, *notes: str, replaced: Iterable[Replaced] = ()) -> Findings:
        """Finds the layers of a changed model, and adds `notes` and `replaced` to what has been done so far."""
        if model is self.model:
            return self
        return replace(
            Findings.unprepared(model, self.target, self.traced_on),
            replaced=(*self.replaced, *replaced),
            notes=(*self.notes, *notes),
            setbacks=self.setbacks,
            frozen=self.frozen,
        )

    def despite(self, setback: str) -> Findings:
        """The same findings, with one more sentence on what a preparation could not do."""
        return replace(self, setbacks=(*self.setbacks, setback))
