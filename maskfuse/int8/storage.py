"""Stores matrices as int8, and restores them by nodes that a runtime folds when it loads the model.

W, float32        becomes        Mul(Cast(W, int8), a scale for each row)
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.model import Model
from maskfuse.graph.native import KERNEL, RECURRENT
from maskfuse.graph.operators import NATIVE_OPS, Trait, has_trait
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS, Array, all_names
from maskfuse.graph.view import Tensor, upstream
from maskfuse.int8.kernels import DOMAIN, LSTM, PRODUCT
from maskfuse.int8.rounding import Levels, rounded
from maskfuse.lower.native import has_int8_weights

# Below this, the nodes and the scales would take more room than they save.
_MIN_ELEMENTS = 256


def stored_as_int8(model: Model) -> Model:
    """For the weights of recurrent layers, embeddings, Dense layers and convolutions. They are rounded."""
    return _stored(model, _weights(model), rounded)


def stored_as_in_source(model: Model, source: Model) -> Model:
    """For the new weights that come of int8 ones. Nothing is rounded."""
    if model is source or not has_int8_weights(source.scope):
        return model
    known = all_names(source.graph)
    return _stored(model, (tensor for tensor in _weights(model) if tensor.name not in known), _recovered)


def _weights(model: Model) -> Iterator[Tensor]:
    operands: list[Tensor] = []
    for node in model.scope.all_nodes():
        if node.op in NATIVE_OPS or node.op == f"{DOMAIN}.{LSTM}":
            operands += filter(None, node.inputs[KERNEL : RECURRENT + 1])
        elif has_trait(node.op, Trait.WEIGHS) or node.op in ("Gather", f"{DOMAIN}.{PRODUCT}"):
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
        matrix = _as_matrix(values)
        patch = root.inside(tensor.scope)
        whole = _matrix_in_int8(patch.builder, matrix, tensor.dtype, as_levels)
        if whole is None:
            continue
        if matrix.shape != values.shape:
            whole = patch.builder.op("Reshape", whole, values.shape)
        patch.define(tensor, whole)
    return root.applied_to(model)


def _matrix_in_int8(
    builder: Builder, matrix: Array, dtype: int, as_levels: Callable[[Array], Levels | None]
) -> str | None:
    """Stores the matrix block by block, and restores it. None if some block has no levels."""
    blocks = _blocks(matrix)
    levels = [as_levels(matrix[rows, start:end]) for rows, start, end in blocks]
    if not all(levels):
        return None
    parts = []
    for (_, start, end), own in zip(blocks, filter(None, levels), strict=True):
        part = _restored(builder, own, dtype)
        missing = matrix.shape[1] - end
        if start or missing:
            part = builder.with_zeros(part, 2, start, missing, axis=1)
        parts.append(part)
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate([rows for rows, _, _ in blocks])).astype(np.int32)
    return builder.op("Gather", builder.concat(parts, 0), order)


def _as_matrix(values: Array) -> Array:
    """A convolution's kernel has its output channels first, and every other matrix is in the last two axes."""
    # A native op's first axis holds its one or two directions.
    is_convolution = values.ndim > 2 and values.shape[-1] < 8 and len(values) > 2
    if is_convolution:
        return values.reshape(len(values), -1)
    return values.reshape(-1, values.shape[-1])


def _blocks(matrix: Array) -> list[tuple[Array, int, int]]:
    """Groups of rows, each with the columns outside which it is zero. Merged layers have large blocks of zeros."""
    used = matrix != 0
    width = matrix.shape[1]
    starts = used.argmax(axis=1)
    ends = width - used[:, ::-1].argmax(axis=1)
    counts = collections.Counter(zip(starts.tolist(), ends.tolist(), strict=True))
    common = [
        span for span, count in counts.items() if 10 * count >= len(matrix) and 4 * (span[1] - span[0]) <= 3 * width
    ]
    blocks = []
    left = np.ones(len(matrix), bool)
    for start, end in (*sorted(common, key=lambda span: span[1] - span[0]), (0, width)):
        if (inside := left & (starts >= start) & (ends <= end)).any():
            blocks.append((np.flatnonzero(inside), start, end))
            left &= ~inside
    return blocks


def _restored(builder: Builder, levels: Levels, dtype: int) -> str:
    steps = builder.cast(builder.weight(levels.steps), dtype)
    if levels.zero is not None:
        steps = builder.op("Add", steps, levels.zero)
    matrix = builder.op("Mul", steps, levels.scale)
    if levels.cross_scale is None:
        return matrix
    return builder.op("Mul", matrix, levels.cross_scale)


def _recovered(matrix: Array) -> Levels | None:
    """The levels that the source had for each row or column. A slope that was folded in only changes their scale."""
    if levels := _whole_multiples(matrix):
        return levels
    levels = _whole_multiples(matrix.T)
    return levels and Levels(levels.steps.T, levels.scale.T, None if levels.zero is None else levels.zero.T)


def _whole_multiples(matrix: Array) -> Levels | None:
    rows = matrix.astype(np.float64)
    largest = np.abs(rows).max(axis=1, keepdims=True)
    ratios = rows / np.where(largest, largest, 1)
    counts = np.zeros_like(largest)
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
