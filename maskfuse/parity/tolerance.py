"""How far an output may be from its reference. That follows its own precision, and how much the inputs move it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse.graph.model import Model
from maskfuse.graph.operators import MOVES, Trait, has_trait
from maskfuse.graph.protos import FLOATS, Array, all_graphs
from maskfuse.graph.view import Node, Tensor
from maskfuse.options import Options
from maskfuse.parity.runners import counterparts


class _Precision(NamedTuple):
    atol: float
    rtol: float
    # The finer bound: this share of the output's spread, and this much of each value for its last digits.
    share: float
    last_digits: float


_FLOAT32 = _Precision(1e-5, 1e-4, 2e-4, 2e-6)
_FLOAT16 = _Precision(1e-2, 1e-2, 3e-2, 2e-3)
# Another runtime, or Keras, approximates exp and tanh in its own way.
_FLOAT32_ELSEWHERE = _Precision(1e-5, 1e-4, 1e-2, 2e-5)
# How close runtimes get in operators that squash their input, such as Sigmoid.
_SQUASHING_ERROR = 5e-7
# The share of its spread by which an output may be off in int8, or in a runtime's own default precision.
COARSE_SHARE = 0.1
# Fewer rows than this may lie close together by chance.
_MIN_ROWS = 4
# An output shows a fault only if the inputs move it by this many times its limit.
_TELLING = 10


@dataclass(frozen=True)
class Limit:
    """`|got - want|` must be within `atol + rtol * |want|`, and within the finer bound of the same form."""

    atol: float
    rtol: float
    # Whether the user set it. It then holds for integers too, and nothing more is allowed for rounding.
    exact: bool = False
    fine_atol: float = math.inf
    fine_rtol: float = 0.0

    def at(self, size: Array) -> Array:
        allowed: Array = np.minimum(self.atol + self.rtol * size, self.fine_atol + self.fine_rtol * size)
        return allowed


class Spread:
    """How far the inputs seen so far have moved an output. Each column goes alone, since a bias is no movement."""

    def __init__(self, *outputs: Array) -> None:
        self.rows, self.is_float = 0, False
        self._low, self._high = np.zeros(0), np.zeros(0)
        self._widest = self._largest = 0.0
        for output in outputs:
            self.add(output)

    def add(self, output: Array) -> None:
        if not output.size or output.dtype.kind not in "biuf":
            return
        self.is_float = output.dtype.kind == "f"
        # The last axis of a matrix of labels is time.
        table = output.reshape(-1, output.shape[-1] if output.ndim > 1 and self.is_float else 1)
        table, finite = table if self.is_float else table.astype(float), np.isfinite(table)
        low = table.min(axis=0, where=finite, initial=np.inf).astype(float)
        high = table.max(axis=0, where=finite, initial=-np.inf).astype(float)
        if low.shape == self._low.shape:
            low, high = np.minimum(low, self._low), np.maximum(high, self._high)
        self._low, self._high, self.rows = low, high, self.rows + int(finite.any(axis=1).sum())
        self._widest = max(self._widest, (high - low).max())
        self._largest = max(self._largest, high.max(), -low.min())

    @property
    def scale(self) -> float:
        """Infinite while nothing is known."""
        return (self._widest if self.rows >= _MIN_ROWS else 0.0) or self._largest or math.inf

    def is_weak(self, limit: Limit) -> bool:
        """Whether a wrong model could stay within the limit, since the inputs barely move the output."""
        seen = self._high >= self._low
        if self.rows < _MIN_ROWS or not seen.any():
            return False
        low, high = self._low[seen], self._high[seen]
        least = _TELLING * limit.at(np.maximum(high, -low)) if self.is_float else 0.0
        return not np.any(high - low > least)


@dataclass(frozen=True)
class Tolerance:
    """Gives each output its `Limit`. `atol` and `rtol` are the user's, and outputs go by the reference's names."""

    atol: float | None = None
    rtol: float | None = None
    in_float16: frozenset[str] = frozenset()
    squashed: frozenset[str] = frozenset()
    # Whether the two sides are computed by different libraries.
    elsewhere: bool = False
    # Whether the candidate computes with few digits. The tally then judges it as a whole, by `COARSE_SHARE`.
    is_coarse: bool = False
    # A custom cell may forget a NaN, as it does in Keras, which the source's blend of old and new states keeps alive.
    may_lose_nans: bool = False

    @staticmethod
    def choose(options: Options, reference: Model, *others: Model) -> Tolerance:
        in_float16 = _float16_tensors(reference)
        for model in others:
            own, rounded = counterparts(reference.outputs, model.outputs), _float16_tensors(model)
            in_float16.update(name for name, other in zip(reference.outputs, own, strict=True) if other in rounded)
        return Tolerance(options.atol, options.rtol, frozenset(in_float16), _squashed_tensors(reference))

    @property
    def exact(self) -> bool:
        return self.atol is not None or self.rtol is not None

    def limit(self, name: str, spread: Spread) -> Limit:
        usual = _FLOAT16 if name in self.in_float16 else _FLOAT32_ELSEWHERE if self.elsewhere else _FLOAT32
        if self.is_coarse:
            return Limit(math.inf, 0, exact=True)
        if self.exact:
            atol, rtol = usual.atol if self.atol is None else self.atol, usual.rtol if self.rtol is None else self.rtol
            return Limit(atol, rtol, exact=True)
        fine_atol = usual.share * spread.scale + _SQUASHING_ERROR * (name in self.squashed)
        return Limit(usual.atol, usual.rtol, False, fine_atol, usual.last_digits)


def _squashed_tensors(model: Model) -> frozenset[str]:
    names: set[str] = set()
    for node in model.graph.node:
        passes_on = node.op_type in MOVES or node.op_type in ("Cast", "Concat")
        if has_trait(node.op_type, Trait.SQUASHES) or (passes_on and not names.isdisjoint(node.input)):
            names.update(node.output)
    return frozenset(names)


def _float16_tensors(model: Model) -> set[str]:
    """The tensors that come of a result rounded to float16. Inputs, weights and masks of that type are exact."""
    if not _mentions_float16(model):
        return set()
    scope, rounded = model.scope, set[Tensor]()
    for node in scope.nodes:
        inner = (each for body in node.bodies.values() for each in body.all_nodes())
        follows = node.op not in ("Shape", "Size") and not rounded.isdisjoint(node.reads)
        if follows or any(map(_rounds_to_float16, (node, *inner))):
            rounded.update(node.outputs)
    return {tensor.name for tensor in rounded}


def _rounds_to_float16(node: Node) -> bool:
    if not any(tensor.dtype == TensorProto.FLOAT16 and tensor.varies for tensor in node.outputs):
        return False
    if node.op == "Cast":
        return node.input(0).dtype in FLOATS or not node.input(0).dtype
    return node.op not in MOVES


def _mentions_float16(model: Model) -> bool:
    for graph in all_graphs(model.graph):
        casts = (a.i for node in graph.node if node.op_type == "Cast" for a in node.attribute if a.name == "to")
        values = (value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
        if TensorProto.FLOAT16 in (*casts, *values, *(tensor.data_type for tensor in graph.initializer)):
            return True
    return False
