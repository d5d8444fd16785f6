"""Inputs for a whole model: the user's own, or seeded ones that really contain padding and reach the edges."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maskfuse.errors import MaskfuseError
from maskfuse.graph.model import Model
from maskfuse.graph.operators import CUDNN_OPS, NATIVE_OPS
from maskfuse.graph.protos import FLOATS, Array, declared_shape, numpy_type
from maskfuse.options import Options, Shapes
from maskfuse.parity.inputs import padding
from maskfuse.parity.inputs.budget import MAX_INPUT_ELEMENTS, MAX_TENSOR_ELEMENTS, Footprint, shrunk
from maskfuse.parity.inputs.given import describe_sizes, fits, given_inputs
from maskfuse.parity.inputs.uneven import EVEN, Unevenness, uneven_rows, uneven_steps
from maskfuse.parity.inputs.usage import InputUsage, input_usages
from maskfuse.parity.inputs.values import NoInputs, Style, values_for

ChooseValid = Callable[[int, int, np.random.Generator], Array]

# Batch and steps.
LARGE_SIZE = (48, 36)
# Past 512, the largest limit that a converter is likely to have built in.
_SEVERAL_HUNDRED = 520
# Sizes for models that take none of the usual ones: widths that pooling can halve, and lengths of audio.
_OTHER_STEPS = (32, 64, 100, 224, 256, 512, 1024, 4096, 16000)
_PLAIN = Style()
_UNEVEN = Style(flags=None)
# At long sizes only this many uneven cases are run, since those take time.
_LONG_UNEVEN_CASES = 4


@dataclass(frozen=True, eq=False)
class Case:
    pattern: str
    feeds: dict[str, Array]
    batch: int | None = None
    steps: int | None = None
    # Whether some dynamic axes differ from `batch` or `steps`. The source need not take such a case.
    uneven: bool = False
    # Whether those axes are ones that count rows.
    has_uneven_rows: bool = False

    @property
    def has_nan(self) -> bool:
        return self.pattern == padding.NAN


class _CaseSpec(NamedTuple):
    pattern: str
    batch: int
    steps: int
    style: Style = Style(flags=None)
    # Whether the case is only there for its sizes.
    for_size: bool = False
    unevenness: Unevenness = EVEN


class Generator:
    """Checks the user's inputs and shapes at once, so that a mistake in them shows before any work is done."""

    def __init__(self, model: Model, options: Options) -> None:
        scope, self.provider = model.scope, options.provider
        # A native op swallows a NaN, so a model that has one says nothing of them.
        self._shows_nan = not any(node.op.endswith((*NATIVE_OPS, *CUDNN_OPS)) for node in scope.all_nodes())
        self.usages = input_usages(model)
        self.footprint = Footprint(scope)
        self.given = None if options.inputs is None else given_inputs(options.inputs, scope.graph)
        for usage in self.usages:
            if usage.name in options.assume_binary:
                usage.is_binary, usage.is_lengths, usage.padding = True, False, 0
        _apply_shapes(self.usages, options.shapes or {})

    def narrow_to(self, model: Model) -> None:
        """Takes on the sizes that a rewrite of the model has fixed."""
        for usage in (usage for usage in self.usages if usage.name in model.inputs):
            usage.narrow(declared_shape(model.inputs[usage.name]), "the check", "the model")

    def given_case(self) -> Case | None:
        if self.given is None:
            return None
        sizes = (
            _batch_and_steps(usage, list(self.given[usage.name].shape)) for usage in self.usages if usage.is_sequence
        )
        return Case("given", self.given, *next(sizes, (None, None)))

    def cases(self) -> list[Case]:
        if given := self.given_case():
            return [given]
        rng = np.random.default_rng(0)
        budget = 4 * MAX_INPUT_ELEMENTS
        cases: list[Case] = []
        for spec in self._specs():
            batch, steps = self.settled(*shrunk(spec.batch, spec.steps, self._largest_tensor))
            if spec.for_size and (cases[-1].batch, cases[-1].steps) == (batch, steps):
                continue
            elements = self.elements(batch, steps, spec.unevenness)
            if not cases or elements <= min(budget, MAX_INPUT_ELEMENTS):
                budget -= elements
                choose_valid = functools.partial(padding.valid_steps, spec.pattern)
                label = padding.label(spec.pattern)
                cases.append(self.case(label, batch, steps, choose_valid, rng, spec.style, spec.unevenness))
        return cases

    def cases_of_other_sizes(self) -> list[Case]:
        rng = np.random.default_rng(0)
        choose_valid = functools.partial(padding.valid_steps, padding.BUSY)
        wanted = () if self.given else (self.settled(batch, steps) for steps in _OTHER_STEPS for batch in (1, 2))
        sizes = [size for size in dict.fromkeys(wanted) if self._largest_tensor(*size) <= 4 * MAX_TENSOR_ELEMENTS]
        if len({steps for _, steps in sizes}) < 2:
            return []
        label = padding.label(padding.BUSY)
        cases = [self.case(label, *size, choose_valid, rng) for size in sizes]
        # One batch is enough for the uneven cases.
        for steps, batch in {steps: batch for batch, steps in sizes}.items():
            for unevenness in itertools.islice(self._uneven_steps(), _LONG_UNEVEN_CASES):
                cases.append(self.case(label, batch, steps, choose_valid, rng, unevenness=unevenness))
        return cases

    def _specs(self) -> Iterator[_CaseSpec]:
        yield from (_CaseSpec(pattern, 1, 7, Style(flags=False)) for pattern in padding.PATTERNS)
        yield from (_CaseSpec(pattern, 3, 12, Style(flags=True)) for pattern in padding.PATTERNS)
        mixed, busy = (functools.partial(_CaseSpec, pattern) for pattern in (padding.MIXED, padding.BUSY))
        yield mixed(*LARGE_SIZE)
        yield busy(8, 16, Style(flags=None, edges=True))
        # A convolution may need long inputs, and refuse the longest for the size of a table.
        yield busy(2, 128, Style(flags=None, edges=True, centred=False))
        sequences = [usage for usage in self.usages if usage.is_sequence and not usage.is_mask]
        yield from self._uneven_specs()
        if self._shows_nan and any(usage.takes_nan for usage in self.usages):
            yield _CaseSpec(padding.NAN, 7, 12)
        yield busy(2, _SEVERAL_HUNDRED, for_size=True)
        yield mixed(_SEVERAL_HUNDRED, 5, for_size=True)
        # Axes of one size can be taken for each other.
        steps = self.settled(9, 9)[1]
        widths = [width for usage in sequences for width in (usage.sizes or [])[2:] if width and width <= LARGE_SIZE[0]]
        yield from (busy(size, size, for_size=True) for size in dict.fromkeys([steps, *widths[:1]]))
        if self.settled(1, 1)[1] == 1:
            yield from (_CaseSpec("empty row", 2, 1), _CaseSpec("full", 1, 1))

    def _uneven_specs(self) -> Iterator[_CaseSpec]:
        has_fixed_rows = bool(self.settled(0, 0)[0])
        for unevenness in (*self._uneven_steps(), *uneven_rows(self.usages, has_fixed_rows)):
            yield _CaseSpec(padding.BUSY, 4, 16, _UNEVEN, unevenness=unevenness)
        # A convolution may need more steps, or its stride may even out a small difference.
        for unevenness in itertools.islice(self._uneven_steps(), _LONG_UNEVEN_CASES):
            yield _CaseSpec(padding.BUSY, 2, 128, _UNEVEN, unevenness=unevenness)

    def _uneven_steps(self) -> Iterator[Unevenness]:
        return uneven_steps(self.usages, has_fixed_steps=bool(self.settled(0, 0)[1]))

    def settled(self, batch: int, steps: int) -> tuple[int, int]:
        """The sizes, unless a sequence input fixes its own, or a state fixes the batch."""
        fixed = [_batch_and_steps(usage, usage.sizes or []) for usage in self.usages if usage.is_sequence]
        fixed += [(usage.sizes[1], None) for usage in self.usages if usage.is_stacked_state and usage.sizes]
        return next((b for b, _ in fixed if b), batch), next((t for _, t in fixed if t), steps)

    def _shape(self, usage: InputUsage, batch: int, steps: int, unevenness: Unevenness = EVEN) -> list[int]:
        if usage.sizes is None:
            raise NoInputs(f"input {usage.name!r} declares no shape; pass --shape or --inputs")
        batch, steps = self.settled(batch, steps)
        shape = []
        for axis, fixed in enumerate(usage.sizes):
            usual = batch if usage.counts_rows(axis) else steps
            shape.append(fixed or unevenness.size((usage.name, axis), usual))
        return shape

    def _steps_counted_by(self, lengths: InputUsage, batch: int, steps: int, unevenness: Unevenness) -> int:
        """The largest number that an input of lengths may hold."""
        if unevenness is EVEN:
            return steps
        sequences = (usage for usage in self.usages if usage.is_sequence)
        counts = [self._shape(usage, batch, steps, unevenness)[usage.steps_axis] for usage in sequences]
        pick = max if lengths.name == unevenness.longest_lengths else min
        return pick(counts, default=steps)

    def elements(self, batch: int, steps: int, unevenness: Unevenness = EVEN) -> int:
        return sum(math.prod(self._shape(usage, batch, steps, unevenness)) for usage in self.usages)

    def _largest_tensor(self, batch: int, steps: int) -> int:
        shapes = {usage.name: self._shape(usage, batch, steps) for usage in self.usages}
        return self.footprint.elements(shapes, math.prod(self.settled(batch, steps)))

    def case(
        self,
        pattern: str,
        batch: int,
        steps: int,
        choose_valid: ChooseValid,
        rng: np.random.Generator,
        style: Style = _PLAIN,
        unevenness: Unevenness = EVEN,
    ) -> Case:
        if self.elements(batch, steps, unevenness) > MAX_INPUT_ELEMENTS:
            raise NoInputs(f"generated inputs would have over {MAX_INPUT_ELEMENTS} elements; pass --inputs")
        valid_for = functools.cache(lambda rows, columns, owner: choose_valid(rows, columns, rng))
        owners = self._padding_owners()
        batch, steps = self.settled(batch, steps)
        feeds = {}
        for usage in self.usages:
            shape = self._shape(usage, batch, steps, unevenness)
            owner = owners.get(usage.name, 0)
            values = usage.words.drawn(shape, rng, style.edges) if usage.words else values_for(usage, shape, style, rng)
            if usage.is_lengths:
                columns = self._steps_counted_by(usage, batch, steps, unevenness)
                values = valid_for(math.prod(shape), columns, owner).sum(axis=1).reshape(shape)
            elif self._shows_padding(usage):
                rows_first = np.moveaxis(values, usage.steps_axis, 1)
                blank = usage.words.blank if usage.words else usage.padding or 0
                rows_first[~valid_for(*rows_first.shape[:2], owner)] = blank
            if pattern == padding.NAN and usage.takes_nan:
                padding.put_nan(values, usage.steps_axis)
            feeds[usage.name] = values.astype(numpy_type(usage.dtype))
        return Case(pattern, feeds, batch, steps, uneven=unevenness is not EVEN, has_uneven_rows=unevenness.is_of_rows)

    def _padding_owners(self) -> dict[str, int]:
        """Inputs with one number share their padding, as the second sequence and the second mask do."""
        kinds = (
            [usage.name for usage in self.usages if usage.marks_own_padding],
            [usage.name for usage in self.usages if usage.is_mask],
            [usage.name for usage in self.usages if usage.is_lengths],
        )
        return {name: place for names in kinds for place, name in enumerate(names)}

    def _shows_padding(self, usage: InputUsage) -> bool:
        """Features beside a mask or lengths keep their values in the padded steps, which the model must ignore."""
        has_own_mask = any(other.is_lengths or other.is_exact_mask for other in self.usages)
        return usage.is_sequence and (usage.padding is not None or usage.dtype not in FLOATS or not has_own_mask)


def _batch_and_steps(usage: InputUsage, sizes: list[int | None]) -> tuple[int | None, int | None]:
    return sizes[usage.steps_axis == 0], sizes[usage.steps_axis]


def _apply_shapes(usages: list[InputUsage], shapes: Shapes) -> None:
    by_name = {usage.name: usage for usage in usages}
    for name, shape in shapes.items():
        if name not in by_name:
            raise MaskfuseError(f"a shape was given for {name!r}, but the model's inputs are {list(by_name)}")
        usage = by_name[name]
        sizes = list(shape)
        if not all(isinstance(size, (int, np.integer)) and size > 0 for size in sizes):
            raise MaskfuseError(f"the shape for {name!r} must be positive whole numbers, not {sizes}")
        declared = usage.sizes
        if declared is not None and not fits(sizes, declared):
            raise MaskfuseError(f"the shape for {name!r} is {sizes}, but the model takes {describe_sizes(declared)}")
        if math.prod(sizes) > MAX_INPUT_ELEMENTS:
            raise MaskfuseError(
                f"the shape for {name!r} has over {MAX_INPUT_ELEMENTS} elements, the limit for generated inputs"
            )
        usage.padding = 0 if usage.is_sequence and usage.padding is None and len(sizes) == 2 else usage.padding
        usage.sizes = [int(size) for size in sizes]
