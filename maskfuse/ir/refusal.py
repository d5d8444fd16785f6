"""Why a layer stays as it was. Codes are part of the JSON report, and each has an entry in docs/refusals.md."""

from __future__ import annotations

from typing import Literal

from maskfuse.errors import describe_fault
from maskfuse.graph.view import Tensor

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
    "slower",
    "limit",
    "malformed",
    "internal",
]


class Refusal(Exception):
    """Raised anywhere in a match, to end it with a reason that the user can act on."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(reason)
        self.code = code
        self.reason = reason


def mention(tensor: Tensor) -> str:
    """A tensor in words. Its name alone, which may be '33', tells a reader nothing."""
    node = tensor.node
    if tensor.is_constant:
        return f"the constant {tensor.name!r}"
    if node:
        article = "an" if node.op[:1] in "AEIOU" else "a"
        return f"the output {tensor.name!r} of {article} {node.op} node"
    graph = "loop" if tensor.scope.parent else "model"
    return f"the {graph} input {tensor.name!r}"


def internal_fault(error: Exception) -> Refusal:
    """The refusal for an exception that maskfuse did not expect: a lack of memory, or a fault of its own."""
    if isinstance(error, MemoryError):
        return Refusal("limit", "there is not enough memory to rewrite it")
    return Refusal("internal", f"it met {describe_fault(error)}")
