"""Inputs for one block by itself, with the mask fed directly."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from maskfuse.graph.dims import Dim, Symbol, evaluate, size_symbols, symbols_in
from maskfuse.graph.operators import CUDNN_OPS, NATIVE_OPS
from maskfuse.graph.protos import Array, all_nodes, numpy_type
from maskfuse.graph.view import Tensor
from maskfuse.ir.recurrence import InitialState, LengthMask, Mask, StepMask
from maskfuse.parity.excerpt import Excerpt
from maskfuse.parity.inputs import padding
from maskfuse.parity.inputs.budget import MAX_INPUT_ELEMENTS, shrunk
from maskfuse.parity.inputs.centring import Centring, centring_of
from maskfuse.parity.inputs.generator import LARGE_SIZE, Case

# For a table whose size is not known.
_TABLE_ROWS = 16
# Batch and steps.
_SMALL_SIZE = (7, 6)
_LONG_SIZE = (2, 260)
_TALL_SIZE = (260, 3)
# How much longer the mask is than the data in one case, and the data than the mask in another.
_EXTRA_STEPS = 3


class LayerInputs:
    def __init__(self, cut: Excerpt) -> None:
        self.cut, self.block = cut, cut.block
        self.input_size = self.block.recurrences[0].cell.input_size
        rows = (cut.table.shape or [None])[0] if cut.table else None
        self.table_rows = rows if isinstance(rows, int) else _TABLE_ROWS
        self.centring = Centring() if cut.table else centring_of(self.block.input.tensor)

    def cases(self) -> Iterator[Case]:
        rng = np.random.default_rng(0)
        for pattern, batch, steps in self._wanted():
            values = self._bind(*shrunk(batch, steps, self._largest_tensor))
            if case := self._case(pattern, values, rng):
                yield case
        for longer in self._independent_lengths():
            values = self._bind(*shrunk(*_SMALL_SIZE, self._largest_tensor))
            values[longer] += _EXTRA_STEPS
            if case := self._case(padding.MIXED, values, rng):
                yield replace(case, uneven=True)

    def _wanted(self) -> Iterator[tuple[str, int, int]]:
        """The pattern, batch and steps of each case."""
        block = self.block
        yield padding.MIXED, *_SMALL_SIZE
        yield padding.MIXED, *LARGE_SIZE
        if isinstance(block.batch, int) and block.batch < len(padding.PATTERNS):
            yield from ((pattern, 1, 9) for pattern in padding.PATTERNS)
        if not isinstance(block.steps, int):
            yield padding.BUSY, *_LONG_SIZE
        if not isinstance(block.batch, int):
            yield padding.MIXED, *_TALL_SIZE
        # A native op of the source swallows a NaN, and the rows of an embedding are the model's own.
        is_fed = block.input.tensor in self.cut.data and not (block.mask and block.mask.tensor is block.input.tensor)
        has_ops = any(node.op_type in (*NATIVE_OPS, *CUDNN_OPS) for node in all_nodes(self.cut.source.graph))
        if is_fed and not has_ops and block.finite_embedding is None:
            yield padding.NAN, *_SMALL_SIZE
        yield "full", 1, 1

    def _independent_lengths(self) -> list[Symbol]:
        """The numbers of steps of the data and of the mask, if nothing ties them together."""
        block = self.block
        # A block that needs the whole mask refuses a longer one on purpose.
        if not isinstance(block.mask, StepMask) or block.needs_whole_mask:
            return []
        of_data = size_symbols(block.input.length)
        of_mask = size_symbols(block.mask.sequence.length)
        if len(of_data) != 1 or len(of_mask) != 1 or of_data == of_mask:
            return []
        return [*of_data, *of_mask]

    def _case(self, pattern: str, values: dict[Symbol, int], rng: np.random.Generator) -> Case | None:
        """None if it would be empty or too large."""
        block = self.block
        batch = evaluate(block.batch, values)
        steps = evaluate(block.steps, values)
        if steps <= 0 or batch * steps * self.input_size > MAX_INPUT_ELEMENTS:
            return None
        feeds = {
            name: np.array([evaluate(dim, values) for dim in shape], np.int64)
            for name, shape in self.cut.shapes.items()
        }
        for tensor in (*self.cut.data, *self.cut.known):
            feed = self._feed(tensor, values, pattern, rng)
            feeds[tensor.name] = feed.astype(numpy_type(self.cut.dtype(tensor)))
        if pattern == padding.NAN:
            padding.put_nan(feeds[block.input.tensor.name], int(block.input.batch_major))
        label = padding.label(pattern) if block.mask or pattern == padding.NAN else "no mask"
        return Case(label, feeds, batch, steps)

    def _largest_tensor(self, batch: int, steps: int) -> int:
        block, values = self.block, self._bind(batch, steps)
        widths = [self.input_size, *(recurrence.cell.hidden_size for recurrence in block.recurrences)]
        widths += [dim for tensor in block.outputs for dim in (tensor.shape or ())[2:] if isinstance(dim, int)]
        finals = [dim for tensor in block.outputs for dim in (tensor.shape or ())[-1:] if isinstance(dim, int)]
        return evaluate(block.batch, values) * max([evaluate(block.steps, values) * max(widths), *finals])

    def _bind(self, batch: int, steps: int) -> dict[Symbol, int]:
        """Sizes for the unknowns. One that is not a length or a width can only be a batch."""
        block, mask = self.block, self.block.mask
        sequences = [block.input, *([mask.sequence] if isinstance(mask, StepMask) else [])]
        lengths: list[Dim] = [block.steps, *(sequence.length for sequence in sequences)]
        batches = [block.batch, *(sequence.batch for sequence in sequences)]
        steps = max((dim for dim in lengths if isinstance(dim, int)), default=steps)
        batch = (
            block.batch if isinstance(block.batch, int) else max([batch, *(d for d in batches if isinstance(d, int))])
        )
        values = collections.defaultdict(lambda: batch, dict.fromkeys(symbols_in(lengths), steps))
        values.update(
            dict.fromkeys(symbols_in((block.input.tensor.shape or ())[2:]), block.recurrences[0].cell.input_size)
        )
        for recurrence in block.recurrences:
            for state, width in zip(recurrence.initial, recurrence.cell.state_sizes, strict=True):
                values.update(dict.fromkeys(symbols_in(_matrix_shape(state)[1:] if state else []), width))
        return values

    def _feed(self, tensor: Tensor, values: dict[Symbol, int], pattern: str, rng: np.random.Generator) -> Array:
        shape, mask = [evaluate(dim, values) for dim in tensor.shape or ()], self.block.mask
        if tensor in self.cut.known:
            if (elements := tensor.elements) is None:
                return np.zeros(shape)
            return np.reshape([evaluate(_plain(element), values) for element in elements.flat], shape)
        if tensor is self.cut.table:
            return rng.standard_normal((self.table_rows, self.input_size))
        if mask and tensor is mask.tensor:
            return self._mask(mask, shape, evaluate(self.block.steps, values), pattern, rng)
        if tensor is self.cut.ids:
            return rng.integers(0, self.table_rows, shape)
        standard = np.asarray(rng.standard_normal(shape, np.float32))
        if numpy_type(self.cut.dtype(tensor)).kind != "f":
            return np.ones(shape)
        return self.centring.spread_out(standard) if tensor is self.block.input.tensor else standard

    def _mask(self, mask: Mask, shape: list[int], steps: int, pattern: str, rng: np.random.Generator) -> Array:
        if isinstance(mask, LengthMask):
            return np.reshape(padding.valid_steps(pattern, shape[0], steps, rng).sum(axis=1), shape)
        rows, columns = shape[:2] if mask.sequence.batch_major else shape[1::-1]
        valid: Array = padding.valid_steps(pattern, rows, columns, rng) != mask.inverted
        valid = (valid if mask.sequence.batch_major else valid.T).reshape(shape)
        if mask.padding is None:
            return valid
        # The tensor may be the token ids as well, so its other values must stay within the table.
        others = rng.integers(0, self.table_rows, shape)
        return np.where(valid, np.where(others == mask.padding, (others + 1) % self.table_rows, others), mask.padding)


def _matrix_shape(state: InitialState) -> list[Dim]:
    stacked_on = state.slice_at[0] if state.slice_at else None
    return [dim for axis, dim in enumerate(state.tensor.shape or ()) if axis != stacked_on]


def _plain(element: Dim) -> Dim:
    return int(element) if isinstance(element, np.generic) else element
