"""Finds the range of features that a model centres on. Outside it the gates saturate, and hide any fault."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import numpy as np

from maskfuse.graph.dims import Dim
from maskfuse.graph.operators import KEEPS_VALUES, SUM_AND_PRODUCT, Trait, has_trait
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import Node, NotKnown, Tensor

# Generated features stay within this many standard deviations of their centre.
_MOST_DEVIATIONS = 8
# The positions of two inputs of BatchNormalization.
_MEAN = 3
_VARIANCE = 4


class Centring(NamedTuple):
    """The model works on `(x - centre) / spread`. Each is one number, or one for each feature."""

    centre: Array = np.zeros(1)
    spread: Array = np.ones(1)

    def shifted(self, by: Array) -> Centring:
        """The centring after the model has also added `by`."""
        return Centring(self.centre - by * self.spread, self.spread)

    def scaled(self, by: Array) -> Centring:
        """The centring after the model has also multiplied by `by`."""
        return Centring(self.centre, self.spread / by)

    def spread_out(self, standard: Array) -> Array:
        """The features that the model's centring turns into the `standard` values."""
        changes_nothing = self.centre.tolist() == [0] and self.spread.tolist() == [1]
        if changes_nothing:
            return standard
        features: Array = standard * self.spread.astype(standard.dtype) + self.centre.astype(standard.dtype)
        return features.reshape(standard.shape)


def centring_of(features: Tensor) -> Centring:
    """How a model shifts and scales a float tensor by constants, before it first meets weights or other features."""
    width = features.dim(-1) if features.shape else 1
    # For each tensor that holds the features, what has been done to them so far.
    centrings = {features: Centring()}
    for node in features.scope.all_nodes():
        for position, tensor in enumerate(node.inputs):
            if tensor is None:
                continue
            centring = centrings.get(tensor, centrings.get(tensor.origin))
            if centring is None:
                continue
            if has_trait(node.op, Trait.WEIGHS) or node.op == "Concat":
                return centring if _fits_type(centring, features.dtype) else Centring()
            for step_slice in _slices_in_loop(node, tensor):
                centrings[step_slice] = centring
            with contextlib.suppress(NotKnown), np.errstate(all="ignore"):
                after = _centring_after(node, position, centring, width)
                centrings.update(dict.fromkeys(node.outputs, after))
    return Centring()


def _fits_type(centring: Centring, dtype: int) -> bool:
    """Whether features generated with this centring are finite in their element type, and in float32."""
    reach = np.abs(centring.centre) + _MOST_DEVIATIONS * np.abs(centring.spread)
    largest = np.finfo(numpy_type(dtype) if dtype else np.float32).max
    return bool(np.all(reach < min(largest, np.finfo(np.float32).max)))


def _slices_in_loop(node: Node, sequence: Tensor) -> list[Tensor]:
    """If the node is a loop that goes through the sequence: the tensors in its body that hold one step of it."""
    if not node.loop:
        return []
    return [scanned.slice for scanned in node.loop.scanned if scanned.whole is sequence]


def _centring_after(node: Node, position: int, centring: Centring, width: Dim) -> Centring:
    """The centring of a node's result, given that of its input at `position`. `width` is the number of features.

    Raises NotKnown if the node does more than keep, shift or scale the features.
    """

    def constant(index: int) -> Array:
        tensor = node.input(index)
        if tensor.size not in (1, width) or tensor.value is None:
            raise NotKnown("no constant for each feature")
        return tensor.value.astype(float).reshape(-1)

    if _keeps_features(node, position):
        return centring
    if node.op == "Add":
        return centring.shifted(constant(1 - position))
    if node.op == "Mul":
        return centring.scaled(constant(1 - position))
    if node.op == "Sub" and position == 0:
        return centring.shifted(-constant(1))
    if node.op == "Sub":
        return centring.scaled(-np.ones(1)).shifted(constant(0))
    if node.op == "Div" and position == 0:
        return centring.scaled(1 / constant(1))
    if node.op == "BatchNormalization" and position == 0:
        variance = constant(_VARIANCE) + node.attributes.get("epsilon", 1e-5)
        return centring.shifted(-constant(_MEAN)).scaled(variance**-0.5)
    raise NotKnown("not a shift or a scale")


def _keeps_features(node: Node, position: int) -> bool:
    """Whether the node only moves, casts or masks its input at `position`."""
    if node.op == "Where":
        return position > 0
    # tf2onnx spells Where as a sum of two products.
    if node.op in SUM_AND_PRODUCT:
        return node.input(1 - position).varies
    return position == 0 and node.op in KEEPS_VALUES
