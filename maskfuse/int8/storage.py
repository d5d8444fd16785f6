"""Stores matrices as int8, and restores them by nodes that a runtime folds when it loads the model.

W, float32        becomes        Mul(Cast(W, int8), a scale for each row)
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.model import Model
from maskfuse.graph.native import KERNEL, RECURRENT
from maskfuse.graph.operators import NATIVE_OPS, Trait, has_trait
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS, Array, all_names
from maskfuse.graph.view import Tensor, upstream
from maskfuse.lower.native import has_int8_weights

# Below these, the nodes and the scales would take more room than they save.
_MIN_ELEMENTS, _MIN_FOR_A_SCALE = 256, 32


class Levels(NamedTuple):
    """A matrix is `(steps + zero) * scale`. The last two have one number for each row, or for each column."""

    steps: Array
    scale: Array
    zero: Array | None = None


def stored_as_int8(model: Model) -> Model:
    """For the weights of recurrent layers, embeddings, Dense layers and convolutions. They are rounded."""
    return _stored(model, _weights(model), _rounded)


def stored_as_in_source(model: Model, source: Model) -> Model:
    """For the new weights that come of int8 ones. Nothing is rounded."""
    if model is source or not has_int8_weights(source.scope):
        return model
    known = all_names(source.graph)
    return _stored(model, (tensor for tensor in _weights(model) if tensor.name not in known), _recovered)


def _weights(model: Model) -> Iterator[Tensor]:
    operands: list[Tensor] = []
    for node in model.scope.all_nodes():
        if node.op in NATIVE_OPS:
            operands += [node.input(KERNEL), node.input(RECURRENT)]
        elif has_trait(node.op, Trait.WEIGHS) or node.op == "Gather":
            operands += node.reads[:2]
    for tensor in upstream(tensor for tensor in operands if not tensor.varies):
        is_stored = tensor.is_constant and tensor.op in ("", "Constant") and tensor.dtype in FLOATS
        if is_stored and (tensor.size or 0) >= _MIN_ELEMENTS and sum(size > 2 for size in tensor.fixed_shape) > 1:
            yield tensor


def _stored(model: Model, tensors: Iterator[Tensor], as_levels: Callable[[Array], Levels | None]) -> Model:
    root = Patch(model.scope)
    for tensor in tensors:
        values = tensor.evaluate() if tensor.evaluate else None
        if values is None or values.dtype.kind != "f" or not np.isfinite(values).all():
            continue
        # A convolution's kernel has its output channels first, and every other matrix is in the last two axes.
        matrix = (
            values.reshape(len(values), -1)
            if values.ndim > 2 and values.shape[-1] < 8
            else values.reshape(-1, values.shape[-1])
        )
        patch, blocks = root.inside(tensor.scope), _blocks(matrix)
        levels = [as_levels(matrix[rows, start:end]) for rows, start, end in blocks]
        if all(levels):
            builder, parts = patch.builder, []
            for (_, start, end), own in zip(blocks, filter(None, levels), strict=True):
                part, missing = _restored(builder, own, tensor.dtype), matrix.shape[1] - end
                parts.append(builder.with_zeros(part, 2, start, missing, axis=1) if start or missing else part)
            whole = builder.concat(parts, 0)
            if len(parts) > 1:
                order = np.argsort(np.concatenate([rows for rows, _, _ in blocks])).astype(np.int32)
                whole = builder.op("Gather", whole, order)
            patch.define(tensor, whole if matrix.shape == values.shape else builder.op("Reshape", whole, values.shape))
    return root.applied_to(model)


def _blocks(matrix: Array) -> list[tuple[Array, int, int]]:
    """Groups of rows, each with the columns outside which it is zero. Merged layers have large blocks of zeros."""
    used, width = matrix != 0, matrix.shape[1]
    starts, ends = used.argmax(axis=1), width - used[:, ::-1].argmax(axis=1)
    counts = collections.Counter(zip(starts.tolist(), ends.tolist(), strict=True))
    common = [
        span for span, count in counts.items() if 10 * count >= len(matrix) and 4 * (span[1] - span[0]) <= 3 * width
    ]
    blocks, left = [], np.ones(len(matrix), bool)
    for start, end in (*sorted(common, key=lambda span: span[1] - span[0]), (0, width)):
        if (inside := left & (starts >= start) & (ends <= end)).any():
            blocks.append((np.flatnonzero(inside), start, end))
            left &= ~inside
    return blocks


def _restored(builder: Builder, levels: Levels, dtype: int) -> str:
    steps = builder.cast(builder.weight(levels.steps), dtype)
    return builder.op("Mul", steps if levels.zero is None else builder.op("Add", steps, levels.zero), levels.scale)


def _rounded(matrix: Array) -> Levels:
    axis = int(matrix.shape[1] >= min(_MIN_FOR_A_SCALE, len(matrix)))
    scale = (np.abs(matrix).max(axis=axis, keepdims=True) / 127).astype(matrix.dtype)
    scale[scale == 0] = 1
    return Levels(np.clip(np.rint(matrix / scale), -127, 127).astype(np.int8), scale)


def _recovered(matrix: Array) -> Levels | None:
    """The levels that the source had for each row or column. A slope that was folded in only changes their scale."""
    if levels := _whole_multiples(matrix):
        return levels
    levels = _whole_multiples(matrix.T)
    return levels and Levels(levels.steps.T, levels.scale.T, None if levels.zero is None else levels.zero.T)


def _whole_multiples(matrix: Array) -> Levels | None:
    rows = matrix.astype(np.float64)
    largest = np.abs(rows).max(axis=1, keepdims=True)
    ratios, counts = rows / np.where(largest, largest, 1), np.zeros_like(largest)
    slack = 4 * np.finfo(matrix.dtype).eps
    # The largest of a row is at most 255 steps from zero. A few of its elements rule out most counts.
    for count in range(1, 256):
        sample = count * ratios[:, :16]
        likely = np.flatnonzero((np.abs(sample - np.rint(sample)) <= slack * count).all(axis=1) & (counts[:, 0] == 0))
        steps = count * ratios[likely]
        fits = (np.abs(steps - np.rint(steps)) <= slack * count).all(axis=1) & (np.ptp(np.rint(steps), axis=1) <= 255)
        counts[likely[fits]] = count
    if not counts.all():
        return None
    steps = np.rint(counts * ratios)
    zero = np.maximum(steps.max(axis=1, keepdims=True) - 127, 0) + np.minimum(steps.min(axis=1, keepdims=True) + 128, 0)
    scale = (largest / counts).astype(matrix.dtype)
    return Levels((steps - zero).astype(np.int8), scale, zero.astype(matrix.dtype) if zero.any() else None)
