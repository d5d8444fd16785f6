"""Finds the range of features that a model centres on. Outside it the gates saturate, and hide any fault."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import numpy as np

from maskfuse.graph.operators import MOVES, Trait, has_trait
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import Node, NotKnown, Tensor


class Centring(NamedTuple):
    """The model works on `(x - centre) / spread`. Each is one number, or one for each feature."""

    centre: Array = np.zeros(1)
    spread: Array = np.ones(1)

    def shifted(self, by: Array) -> Centring:
        return Centring(self.centre - by * self.spread, self.spread)

    def scaled(self, by: Array) -> Centring:
        return Centring(self.centre, self.spread / by)

    def spread_out(self, standard: Array) -> Array:
        """Features that the model turns into these."""
        if self.centre.size == self.spread.size == 1 and (self.centre[0], self.spread[0]) == (0, 1):
            return standard
        features: Array = standard * self.spread.astype(standard.dtype) + self.centre.astype(standard.dtype)
        return features.reshape(standard.shape)


def centring_of(features: Tensor) -> Centring:
    """What is done to a float tensor by constants, before any weights meet it."""
    known, width = {features: Centring()}, (features.shape or (1,))[-1]
    for node in features.scope.all_nodes():
        for position, tensor in enumerate(node.inputs):
            if not tensor or (centring := known.get(tensor) or known.get(tensor.origin)) is None:
                continue
            if has_trait(node.op, Trait.WEIGHS) or node.op == "Concat":
                reach = np.abs(centring.centre) + 8 * np.abs(centring.spread)
                largest = np.finfo(numpy_type(features.dtype) if features.dtype else np.float32).max
                return centring if np.all(reach < min(largest, np.finfo(np.float32).max)) else Centring()
            for scanned in node.loop.scanned if node.loop else ():
                known |= {scanned.slice: centring} if scanned.whole is tensor else {}
            with contextlib.suppress(NotKnown), np.errstate(all="ignore"):
                known |= dict.fromkeys(node.outputs, _after(node, position, centring, width))
    return Centring()


def _after(node: Node, position: int, centring: Centring, width: object) -> Centring:
    def constant(index: int) -> Array:
        tensor = node.input(index)
        if tensor.size not in (1, width) or tensor.value is None:
            raise NotKnown("no constant for each feature")
        return tensor.value.astype(float).reshape(-1)

    op = node.op
    # tf2onnx spells Where as a sum of two products.
    is_masking = (op == "Where" and position > 0) or (op in ("Mul", "Add") and node.input(1 - position).varies)
    if is_masking or (position == 0 and (op in MOVES or op in ("Cast", "ReverseSequence"))):
        return centring
    if op in ("Add", "Mul"):
        return (centring.shifted if op == "Add" else centring.scaled)(constant(1 - position))
    if op in ("Sub", "Div") and position == 0:
        return centring.shifted(-constant(1)) if op == "Sub" else centring.scaled(1 / constant(1))
    if op == "Sub":
        return centring.scaled(-np.ones(1)).shifted(constant(0))
    if op == "BatchNormalization" and position == 0:
        return centring.shifted(-constant(3)).scaled((constant(4) + node.attributes.get("epsilon", 1e-5)) ** -0.5)
    raise NotKnown("not a shift or a scale")
