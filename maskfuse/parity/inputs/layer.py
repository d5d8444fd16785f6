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
from maskfuse.ir.recurrence import InitialState, LengthMask, StepMask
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
_STEPS_OF_ONE_ROW = 9
# How much longer the mask is than the data in one case, and the data than the mask in another.
_EXTRA_STEPS = 3

# A number for each unknown size in a block's shapes.
_Sizes = dict[Symbol, int]


class LayerInputs:
    """Makes the cases on which the two models of an excerpt are compared."""

    def __init__(self, excerpt: Excerpt) -> None:
        self.excerpt = excerpt
        self.block = excerpt.block
        self.input_size = self.block.recurrences[0].cell.input_size
        self.table_rows = _TABLE_ROWS if excerpt.table_rows is None else excerpt.table_rows
        self.centring = Centring() if excerpt.table else centring_of(self.block.input.tensor)

    def cases(self) -> Iterator[Case]:
        """Cases of several sizes and paddings, and then those in which the mask and the data differ in length."""
        rng = np.random.default_rng(0)
        for pattern, batch, steps in self._wanted_cases():
            case = self._case(pattern, self._sizes_within_budget(batch, steps), rng)
            if case:
                yield case
        for longer in self._independent_lengths():
            sizes = self._sizes_within_budget(*_SMALL_SIZE)
            sizes[longer] += _EXTRA_STEPS
            case = self._case(padding.MIXED, sizes, rng)
            if case:
                yield replace(case, uneven=True)

    def cases_of_one_row(self) -> Iterator[Case]:
        """A case of one row for each pattern of padding."""
        rng = np.random.default_rng(0)
        patterns = [*padding.PATTERNS, padding.BUSY]
        if self._can_test_nan():
            patterns.append(padding.NAN)
        for pattern in patterns:
            case = self._case(pattern, self._sizes_within_budget(1, _STEPS_OF_ONE_ROW), rng)
            if case:
                yield case

    def _wanted_cases(self) -> Iterator[tuple[str, int, int]]:
        """The pattern, batch and steps of each case."""
        block = self.block
        yield padding.MIXED, *_SMALL_SIZE
        yield padding.MIXED, *LARGE_SIZE
        # A small fixed batch has too few rows to hold every pattern in one case.
        if isinstance(block.batch, int) and block.batch < len(padding.PATTERNS):
            for pattern in padding.PATTERNS:
                yield pattern, 1, _STEPS_OF_ONE_ROW
        if not isinstance(block.steps, int):
            yield padding.BUSY, *_LONG_SIZE
        if not isinstance(block.batch, int):
            yield padding.MIXED, *_TALL_SIZE
        if self._can_test_nan():
            yield padding.NAN, *_SMALL_SIZE
        yield "full", 1, 1

    def _can_test_nan(self) -> bool:
        """Whether a NaN can be put into the block's features, and the source would let it through."""
        block = self.block
        features = block.input.tensor
        # The rows of an embedding are the model's own.
        if features not in self.excerpt.data or block.finite_embedding is not None:
            return False
        if block.mask and block.mask.tensor is features:
            return False
        # A native op swallows a NaN.
        if block.was_native:
            return False
        source_ops = {node.op_type for node in all_nodes(self.excerpt.source.graph)}
        return source_ops.isdisjoint(NATIVE_OPS) and source_ops.isdisjoint(CUDNN_OPS)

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

    def _case(self, pattern: str, sizes: _Sizes, rng: np.random.Generator) -> Case | None:
        """Draws values for every input of the excerpt. None if the case would be empty or too large."""
        block = self.block
        batch = evaluate(block.batch, sizes)
        steps = evaluate(block.steps, sizes)
        if steps <= 0 or batch * steps * self.input_size > MAX_INPUT_ELEMENTS:
            return None
        feeds = {}
        for name, shape in self.excerpt.shapes.items():
            feeds[name] = np.array([evaluate(dim, sizes) for dim in shape], np.int64)
        for tensor in (*self.excerpt.data, *self.excerpt.known):
            values = self._values_for(tensor, sizes, pattern, rng)
            feeds[tensor.name] = values.astype(numpy_type(self.excerpt.dtype(tensor)))
        if pattern == padding.NAN:
            padding.put_nan(feeds[block.input.tensor.name], block.input.steps_axis)
        label = padding.label(pattern) if block.mask or pattern == padding.NAN else "no mask"
        return Case(label, feeds, batch, steps)

    def _sizes_within_budget(self, batch: int, steps: int) -> _Sizes:
        batch, steps = shrunk(batch, steps, self._largest_tensor)
        return self._sizes(batch, steps)

    def _largest_tensor(self, batch: int, steps: int) -> int:
        """An estimate of the elements in the block's largest tensor: its widest sequence, or its widest final value."""
        block = self.block
        sizes = self._sizes(batch, steps)
        step_widths = [self.input_size]
        step_widths += [recurrence.cell.hidden_size for recurrence in block.recurrences]
        final_widths = []
        for tensor in block.outputs:
            step_widths += [dim for dim in tensor.dims[2:] if isinstance(dim, int)]
            final_widths += [dim for dim in tensor.dims[-1:] if isinstance(dim, int)]
        sequence_elements = evaluate(block.steps, sizes) * max(step_widths)
        elements_in_a_row = max([sequence_elements, *final_widths])
        return evaluate(block.batch, sizes) * elements_in_a_row

    def _sizes(self, batch: int, steps: int) -> _Sizes:
        """Numbers for the block's unknown sizes. A size that the block fixes overrules the wanted batch or steps."""
        block = self.block
        sequences = [block.input]
        if isinstance(block.mask, StepMask):
            sequences.append(block.mask.sequence)
        lengths: list[Dim] = [block.steps, *(sequence.length for sequence in sequences)]
        steps = max((dim for dim in lengths if isinstance(dim, int)), default=steps)
        if isinstance(block.batch, int):
            batch = block.batch
        else:
            fixed_batches = [sequence.batch for sequence in sequences if isinstance(sequence.batch, int)]
            batch = max([batch, *fixed_batches])
        # An unknown that is neither a length nor a width can only be a batch.
        sizes: _Sizes = collections.defaultdict(lambda: batch)
        sizes.update(dict.fromkeys(symbols_in(lengths), steps))
        sizes.update(self._widths())
        return sizes

    def _widths(self) -> _Sizes:
        """Numbers for the unknown widths of the input and of the initial states, which the cells' weights decide."""
        widths = dict.fromkeys(symbols_in(self.block.input.tensor.dims[2:]), self.input_size)
        for recurrence in self.block.recurrences:
            for state, width in zip(recurrence.initial, recurrence.cell.state_sizes, strict=True):
                if state:
                    widths.update(dict.fromkeys(symbols_in(_matrix_shape(state)[1:]), width))
        return widths

    def _values_for(self, tensor: Tensor, sizes: _Sizes, pattern: str, rng: np.random.Generator) -> Array:
        """Values for one input of the excerpt, according to what the block uses it for."""
        shape = [evaluate(dim, sizes) for dim in tensor.dims]
        mask = self.block.mask
        if tensor in self.excerpt.known:
            return _known_values(tensor, shape, sizes)
        if tensor is self.excerpt.table:
            return rng.standard_normal((self.table_rows, self.input_size))
        if isinstance(mask, LengthMask) and tensor is mask.tensor:
            valid = padding.valid_steps(pattern, shape[0], evaluate(self.block.steps, sizes), rng)
            return np.reshape(valid.sum(axis=1), shape)
        if isinstance(mask, StepMask) and tensor is mask.tensor:
            return self._step_mask_values(mask, shape, pattern, rng)
        if tensor is self.excerpt.ids:
            return rng.integers(0, self.table_rows, shape)
        standard = np.asarray(rng.standard_normal(shape, np.float32))
        if numpy_type(self.excerpt.dtype(tensor)).kind != "f":
            return np.ones(shape)
        if tensor is self.block.input.tensor:
            return self.centring.spread_out(standard)
        return standard

    def _step_mask_values(self, mask: StepMask, shape: list[int], pattern: str, rng: np.random.Generator) -> Array:
        """Values for a mask with an entry for each step: booleans, or ids among which one value marks padding."""
        rows = shape[mask.sequence.batch_axis]
        steps = shape[mask.sequence.steps_axis]
        flags = padding.valid_steps(pattern, rows, steps, rng)
        if mask.inverted:
            flags = ~flags
        if not mask.sequence.batch_major:
            flags = flags.T
        flags = flags.reshape(shape)
        if mask.padding is None:
            return flags
        # The tensor may be the token ids as well, so its other values must stay within the table.
        ids = rng.integers(0, self.table_rows, shape)
        other_than_padding = np.where(ids == mask.padding, (ids + 1) % self.table_rows, ids)
        return np.where(flags, other_than_padding, mask.padding)


def _known_values(tensor: Tensor, shape: list[int], sizes: _Sizes) -> Array:
    """Values for a tensor that the rest of the model would supply: the sizes that it holds, or else zeros."""
    if tensor.elements is None:
        return np.zeros(shape)
    numbers = []
    for element in tensor.elements.flat:
        dim = int(element) if isinstance(element, np.generic) else element
        numbers.append(evaluate(dim, sizes))
    return np.reshape(numbers, shape)


def _matrix_shape(state: InitialState) -> list[Dim]:
    """The [batch, width] of an initial state, without the axis on which it may be stacked with other states."""
    stacking_axis = state.slice_at[0] if state.slice_at else None
    return [dim for axis, dim in enumerate(state.tensor.dims) if axis != stacking_axis]
