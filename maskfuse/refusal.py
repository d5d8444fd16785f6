"""Why a layer stays as it was. Codes are part of the JSON report, and each has an entry in docs/refusals.md."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from maskfuse.graph.view import Node
from maskfuse.recurrence import Form, Recurrence

Code = Literal[
    "not-recurrent",
    "trip-count",
    "sequence",
    "operator",
    "activation",
    "equation",
    "weights",
    "masking",
    "inner-value",
    "dtype",
    "shape",
    "cudnn",
    "opset",
    "target",
    "limit",
    "malformed",
]


class Refusal(Exception):
    """Raised anywhere in a match, to end it with a reason that the user can act on."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(reason)
        self.code, self.reason = code, reason


@dataclass(frozen=True)
class Kept:
    """`recurrence` is there if the layer was understood, and still could not be rewritten."""

    form: Form
    node: Node
    refusal: Refusal
    recurrence: Recurrence | None = None

    @staticmethod
    def despite(recurrence: Recurrence, refusal: Refusal) -> Kept:
        return Kept(recurrence.form, recurrence.node, refusal, recurrence)
