"""Inputs for a whole model: the user's own, or seeded ones that really contain padding and reach the edges."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maskfuse.errors import MaskfuseError
from maskfuse.graph.model import Model
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.protos import CUDNN_OPS, FLOATS, Array, declared_shape, numpy_type
from maskfuse.options import Options, Shapes
from maskfuse.parity.inputs import padding
from maskfuse.parity.inputs.budget import MAX_INPUT_ELEMENTS, MAX_TENSOR_ELEMENTS, Footprint, shrunk
from maskfuse.parity.inputs.given import describe_sizes, fits, given_inputs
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


@dataclass(frozen=True, eq=False)
class Case:
    pattern: str
    feeds: dict[str, Array]
    batch: int | None = None
    steps: int | None = None
    # Whether its sequences differ in length, which a model need not accept.
    uneven: bool = False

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


class Generator:
    """Checks the user's inputs and shapes at once, so that a mistake in them shows before any work is done."""

    def __init__(self, model: Model, options: Options) -> None:
        scope, self.provider = model.scope, options.provider
        # A native op swallows a NaN, so a model that has one says nothing of them.
        self._shows_nan = not any(node.op.endswith((*NATIVE_OPS, *CUDNN_OPS)) for node in scope.all_nodes())
        self.usages, self.footprint = input_usages(model), Footprint(scope)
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
        rng, budget = np.random.default_rng(0), 4 * MAX_INPUT_ELEMENTS
        cases: list[Case] = []
        for spec in self._specs():
            batch, steps = self.settled(*shrunk(spec.batch, spec.steps, self._largest_tensor))
            if spec.for_size and (cases[-1].batch, cases[-1].steps) == (batch, steps):
                continue
            elements = self.elements(batch, steps, spec.style.stagger)
            if not cases or elements <= min(budget, MAX_INPUT_ELEMENTS):
                budget -= elements
                choose_valid = functools.partial(padding.valid_steps, spec.pattern)
                cases.append(self.case(padding.label(spec.pattern), batch, steps, choose_valid, rng, spec.style))
        return cases

    def cases_of_other_sizes(self) -> list[Case]:
        rng, choose_valid = np.random.default_rng(0), functools.partial(padding.valid_steps, padding.BUSY)
        wanted = () if self.given else (self.settled(batch, steps) for steps in _OTHER_STEPS for batch in (1, 2))
        sizes = [size for size in dict.fromkeys(wanted) if self._largest_tensor(*size) <= 4 * MAX_TENSOR_ELEMENTS]
        has_dynamic_steps = len({steps for _, steps in sizes}) > 1
        return [self.case(padding.label(padding.BUSY), *size, choose_valid, rng) for size in sizes if has_dynamic_steps]

    def _specs(self) -> Iterator[_CaseSpec]:
        yield from (_CaseSpec(pattern, 1, 7, Style(flags=False)) for pattern in padding.PATTERNS)
        yield from (_CaseSpec(pattern, 3, 12, Style(flags=True)) for pattern in padding.PATTERNS)
        mixed, busy = (functools.partial(_CaseSpec, pattern) for pattern in (padding.MIXED, padding.BUSY))
        yield mixed(*LARGE_SIZE)
        yield busy(8, 16, Style(flags=None, edges=True))
        # A convolution may need long inputs, and refuse the longest for the size of a table.
        yield busy(2, 128, Style(flags=None, edges=True, centred=False))
        sequences = [usage for usage in self.usages if usage.is_sequence and not usage.is_mask]
        if len(set(self._places(sequences).values())) > 1:
            yield from (busy(7, 14, Style(flags=None, stagger=stagger)) for stagger in (3, -3))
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

    def settled(self, batch: int, steps: int) -> tuple[int, int]:
        """The sizes, unless a sequence input fixes its own."""
        fixed = [_batch_and_steps(usage, usage.sizes or []) for usage in self.usages if usage.is_sequence]
        return next((b for b, _ in fixed if b), batch), next((t for _, t in fixed if t), steps)

    @staticmethod
    def _places(usages: list[InputUsage]) -> dict[str, int]:
        """Numbers inputs in their order. Those that give their time axes one name share a number."""
        axes = {usage.name: usage.time_name or usage.name for usage in usages}
        distinct = list(dict.fromkeys(axes.values()))
        return {name: distinct.index(axis) for name, axis in axes.items()}

    def _steps_of(self, usage: InputUsage, steps: int, stagger: int) -> int:
        """The second mask, and the second input of lengths, go with the second sequence."""
        if not stagger:
            return steps
        peers = [peer for peer in self.usages if peer.is_sequence and not peer.is_mask]
        twin = next((peer for peer in peers if usage.time_name and peer.time_name == usage.time_name), usage)
        if twin not in peers:
            peers = [u for u in self.usages if (u.is_mask, u.is_lengths) == (usage.is_mask, usage.is_lengths)]
        return max(2, steps + stagger * self._places(peers)[twin.name])

    def _shape(self, usage: InputUsage, batch: int, steps: int, stagger: int = 0) -> list[int]:
        if usage.sizes is None:
            raise NoInputs(f"input {usage.name!r} declares no shape; pass --shape or --inputs")
        batch, steps = self.settled(batch, steps)
        batch_axis = int(usage.is_stacked_state or (usage.is_sequence and usage.time_axis == 0))
        steps = self._steps_of(usage, steps, stagger)
        return [size or (batch if axis == batch_axis else steps) for axis, size in enumerate(usage.sizes)]

    def elements(self, batch: int, steps: int, stagger: int = 0) -> int:
        return sum(math.prod(self._shape(usage, batch, steps, stagger)) for usage in self.usages)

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
    ) -> Case:
        if self.elements(batch, steps, style.stagger) > MAX_INPUT_ELEMENTS:
            raise NoInputs(f"generated inputs would have over {MAX_INPUT_ELEMENTS} elements; pass --inputs")
        # A sequence and its mask share their padding. Sequences that each mark their own do not, and nor do two masks.
        valid_for = functools.cache(lambda rows, columns, owner: choose_valid(rows, columns, rng))
        kinds = (
            [usage.name for usage in self.usages if usage.marks_own_padding],
            [usage.name for usage in self.usages if usage.is_mask],
            [usage.name for usage in self.usages if usage.is_lengths],
        )
        owners = {name: place for names in kinds for place, name in enumerate(names)}
        has_own_mask = any(usage.is_lengths or usage.is_exact_mask for usage in self.usages)
        batch, steps = self.settled(batch, steps)
        feeds = {}
        for usage in self.usages:
            shape, owner = self._shape(usage, batch, steps, style.stagger), owners.get(usage.name, 0)
            values = values_for(usage, shape, style, rng)
            if usage.is_lengths:
                columns = self._steps_of(usage, steps, style.stagger)
                values = valid_for(math.prod(shape), columns, owner).sum(axis=1).reshape(shape)
            elif usage.is_sequence and (usage.padding is not None or usage.dtype not in FLOATS or not has_own_mask):
                rows_first = np.moveaxis(values, usage.steps_axis, 1)
                rows_first[~valid_for(*rows_first.shape[:2], owner)] = usage.padding or 0
            if pattern == padding.NAN and usage.takes_nan:
                padding.put_nan(values, usage.steps_axis)
            feeds[usage.name] = values.astype(numpy_type(usage.dtype))
        return Case(pattern, feeds, batch, steps, uneven=bool(style.stagger))


def _batch_and_steps(usage: InputUsage, sizes: list[int | None]) -> tuple[int | None, int | None]:
    return sizes[usage.steps_axis == 0], sizes[usage.steps_axis]


def _apply_shapes(usages: list[InputUsage], shapes: Shapes) -> None:
    by_name = {usage.name: usage for usage in usages}
    for name, shape in shapes.items():
        if name not in by_name:
            raise MaskfuseError(f"a shape was given for {name!r}, but the model's inputs are {list(by_name)}")
        usage, sizes = by_name[name], list(shape)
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
