"""Stores matrices as int8, and restores them by nodes that a runtime folds when it loads the model.

W, float32        becomes        Mul(Cast(W, int8), a scale for each row)
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.model import Model
from maskfuse.graph.native import KERNEL, RECURRENT
from maskfuse.graph.operators import NATIVE_OPS, Trait, has_trait
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS, Array, all_names
from maskfuse.graph.view import Node, Tensor, upstream
from maskfuse.int8.kernels import DOMAIN, LSTM, PRODUCT
from maskfuse.int8.rounding import Levels, rounded
from maskfuse.lower.native import has_int8_weights

# Below this, the nodes and the scales would take more bytes than they save.
_MIN_ELEMENTS = 256

# Gives a matrix as int8, or None if that cannot be done.
_AsLevels = Callable[[Array], Levels | None]


class _Band(NamedTuple):
    """Some rows of a matrix, all of which are zero outside the columns from `start` to `end`."""

    rows: Array
    start: int
    end: int


def stored_as_int8(model: Model, spared: Collection[str]) -> Model:
    """The model with the weights of its recurrent layers, embeddings, Dense layers and convolutions rounded to int8.

    The weights named in `spared` stay as they are.
    """
    weights = (tensor for tensor in stored_weights(model.scope.all_nodes()) if tensor.name not in spared)
    return _stored(model, weights, rounded)


def stored_as_in_source(model: Model, source: Model) -> Model:
    """The model with its new weights stored as int8 where they come of the source's int8 ones. Nothing is rounded."""
    if model is source or not has_int8_weights(source.scope):
        return model
    old_names = all_names(source.graph)
    new_weights = (tensor for tensor in stored_weights(model.scope.all_nodes()) if tensor.name not in old_names)
    return _stored(model, new_weights, _recovered)


def stored_weights(nodes: Iterable[Node]) -> Iterator[Tensor]:
    """The stored float matrices from which these nodes' weights and embeddings are computed."""
    constant_operands: list[Tensor] = []
    for node in nodes:
        constant_operands.extend(tensor for tensor in _possible_weights(node) if not tensor.varies)
    return (tensor for tensor in upstream(constant_operands) if _is_worth_storing(tensor))


def _possible_weights(node: Node) -> Sequence[Tensor]:
    """The inputs of a node that are weights or an embedding, if they are constant."""
    if node.op in NATIVE_OPS or node.op == f"{DOMAIN}.{LSTM}":
        return [tensor for tensor in node.inputs[KERNEL : RECURRENT + 1] if tensor]
    is_product = has_trait(node.op, Trait.WEIGHS) or node.op == f"{DOMAIN}.{PRODUCT}"
    if is_product or node.op == "Gather":
        return node.reads[:2]
    return []


def _is_worth_storing(tensor: Tensor) -> bool:
    """Whether the tensor is a large float constant that stands in the file, and is more than a vector or two."""
    is_in_file = tensor.is_constant and (not tensor.op or tensor.op == "Constant")
    if not is_in_file or tensor.dtype not in FLOATS or (tensor.size or 0) < _MIN_ELEMENTS:
        return False
    long_axes = [size for size in tensor.fixed_shape if size > 2]
    return len(long_axes) >= 2


def _stored(model: Model, tensors: Iterator[Tensor], as_levels: _AsLevels) -> Model:
    """The model with each of these constants stored as int8, if it is finite and `as_levels` gives levels for it."""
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


def _matrix_in_int8(builder: Builder, matrix: Array, dtype: int, as_levels: _AsLevels) -> str | None:
    """Stores the matrix band by band, and writes the nodes that restore it. None if a band cannot be int8."""
    bands = _bands(matrix)
    all_levels = []
    for band in bands:
        levels = as_levels(matrix[band.rows, band.start : band.end])
        if levels is None:
            return None
        all_levels.append(levels)
    parts = []
    for band, levels in zip(bands, all_levels, strict=True):
        part = _restored(builder, levels, dtype)
        columns_after = matrix.shape[1] - band.end
        if band.start or columns_after:
            part = builder.with_zeros(part, 2, band.start, columns_after, axis=1)
        parts.append(part)
    if len(parts) == 1:
        return parts[0]
    stored_order = np.concatenate([band.rows for band in bands])
    return builder.op("Gather", builder.concat(parts, 0), np.argsort(stored_order).astype(np.int32))


def _as_matrix(values: Array) -> Array:
    """Reshapes weights to two axes. A convolution's kernel keeps its first axis, and any other tensor its last."""
    # A native op's first axis holds its one or two directions.
    is_convolution = values.ndim > 2 and values.shape[-1] < 8 and len(values) > 2
    if is_convolution:
        return values.reshape(len(values), -1)
    return values.reshape(-1, values.shape[-1])


def _bands(matrix: Array) -> list[_Band]:
    """Groups the matrix's rows by the columns that they use, so that the zeros of merged layers are not stored."""
    is_used = matrix != 0
    height, width = matrix.shape
    starts = is_used.argmax(axis=1)
    ends = width - is_used[:, ::-1].argmax(axis=1)
    rows_by_span = collections.Counter(zip(starts.tolist(), ends.tolist(), strict=True))
    spans = []
    for (start, end), row_count in rows_by_span.items():
        # A band pays if it has a tenth of the rows, and leaves out a quarter of the columns.
        if 10 * row_count >= height and 4 * (end - start) <= 3 * width:
            spans.append((start, end))
    # Each row goes to the narrowest span that holds it, and the whole width takes the rest.
    spans.sort(key=lambda span: span[1] - span[0])
    spans.append((0, width))
    bands = []
    is_left = np.ones(height, bool)
    for start, end in spans:
        is_inside = is_left & (starts >= start) & (ends <= end)
        if is_inside.any():
            bands.append(_Band(np.flatnonzero(is_inside), start, end))
            is_left &= ~is_inside
    return bands


def _restored(builder: Builder, levels: Levels, dtype: int) -> str:
    """Stores the levels, and writes the nodes that make a float matrix of them again."""
    steps = builder.cast(builder.weight(levels.steps), dtype)
    if levels.zero is not None:
        steps = builder.op("Add", steps, levels.zero)
    matrix = builder.op("Mul", steps, levels.scale)
    if levels.cross_scale is None:
        return matrix
    return builder.op("Mul", matrix, levels.cross_scale)


def _recovered(matrix: Array) -> Levels | None:
    """The int8 levels that the matrix was made of, with a scale for each row or each column. None if it has none.

    A factor that was folded into the matrix only changes the scales.
    """
    by_row = _levels_by_row(matrix)
    if by_row:
        return by_row
    by_column = _levels_by_row(matrix.T)
    if by_column is None:
        return None
    zero = None if by_column.zero is None else by_column.zero.T
    return Levels(by_column.steps.T, by_column.scale.T, zero)


def _levels_by_row(matrix: Array) -> Levels | None:
    """The matrix as int8 without loss, if each row holds whole multiples of a scale that fit in 8 bits. Else None."""
    rows = matrix.astype(np.float64)
    largest = np.abs(rows).max(axis=1, keepdims=True)
    ratios = rows / np.where(largest, largest, 1)
    counts = _steps_to_largest(ratios, slack=4 * float(np.finfo(matrix.dtype).eps))
    if not counts.all():
        return None
    steps = np.rint(counts * ratios)
    # A zero point shifts a row's steps into [-128, 127], if they stick out at either end.
    above = np.maximum(steps.max(axis=1, keepdims=True) - 127, 0)
    below = np.minimum(steps.min(axis=1, keepdims=True) + 128, 0)
    zero = above + below
    scale = (largest / counts).astype(matrix.dtype)
    return Levels((steps - zero).astype(np.int8), scale, zero.astype(matrix.dtype) if zero.any() else None)


def _steps_to_largest(ratios: Array, slack: float) -> Array:
    """For each row, the smallest factor up to 255 that makes all its ratios whole numbers, or 0 if there is none.

    `ratios` are a row's elements divided by its largest magnitude, and may be off by `slack`. The result is a column.
    """
    counts = np.zeros((len(ratios), 1))
    for count in range(1, 256):
        # A few elements of a row rule out most factors.
        sample_fits = _rows_are_whole(count * ratios[:, :16], slack * count)
        likely_rows = np.flatnonzero(sample_fits & (counts[:, 0] == 0))
        steps = count * ratios[likely_rows]
        fits_8_bits = np.ptp(np.rint(steps), axis=1) <= 255
        counts[likely_rows[_rows_are_whole(steps, slack * count) & fits_8_bits]] = count
    return counts


def _rows_are_whole(values: Array, slack: float) -> Array:
    """For each row, whether all its values are within `slack` of a whole number."""
    return np.asarray((np.abs(values - np.rint(values)) <= slack).all(axis=1))
