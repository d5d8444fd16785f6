"""Inputs for a whole model: the user's own, or seeded ones that really contain padding."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto

from maskfuse.errors import MaskfuseError
from maskfuse.graph.analyse import analyse
from maskfuse.graph.protos import FLOATS, Array, declared_shape, numpy_type, type_name
from maskfuse.graph.skeleton import detach
from maskfuse.graph.view import Scope
from maskfuse.options import Options, Shapes
from maskfuse.parity import padding
from maskfuse.parity.input_usage import InputUsage, input_usages
from maskfuse.parity.user_inputs import describe_sizes, fits, given_inputs

MAX_INPUT_ELEMENTS = 2**26
# Batch and steps. Every pattern is run at these two.
_SMALL_SIZES = ((1, 7), (3, 12))
# Mixed patterns are run at these. The second is for convolutions that need long inputs.
LARGE_SIZE, _LONG_SIZE = (48, 36), (2, 128)


class NoInputs(Exception):
    """Inputs cannot be generated for this model. The message says what to pass."""


@dataclass(frozen=True)
class Case:
    pattern: str
    feeds: dict[str, Array]
    batch: int | None = None
    steps: int | None = None


def cases_for(model: ModelProto, options: Options) -> list[Case]:
    return Generator(analyse(*detach(model)), options).cases()


class Generator:
    """Checks the user's inputs and shapes at once, so that a mistake in them shows before any work is done."""

    def __init__(self, scope: Scope, options: Options) -> None:
        self.usages = input_usages(scope)
        self.given = None if options.inputs is None else given_inputs(options.inputs, scope.graph)
        _apply_shapes(self.usages, options.shapes or {})

    def narrow_to(self, model: ModelProto) -> None:
        """Takes on the sizes that a rewrite of the model has fixed."""
        fixed = {value.name: declared_shape(value) for value in model.graph.input}
        for usage in self.usages:
            sizes = fixed.get(usage.name)
            if sizes is None:
                continue
            chosen = list(self.given[usage.name].shape) if self.given else usage.sizes or sizes
            if len(chosen) != len(sizes) or any(x and y and x != y for x, y in zip(chosen, sizes, strict=True)):
                raise MaskfuseError(
                    f"input {usage.name!r} is fixed to {describe_sizes(sizes)}, "
                    f"so it cannot be checked with {describe_sizes(chosen)}"
                )
            usage.sizes = [x or y for x, y in zip(sizes, usage.sizes or sizes, strict=True)]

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
        wanted = [(pattern, *size) for size in _SMALL_SIZES for pattern in padding.PATTERNS]
        wanted += [(padding.MIXED, *size) for size in (LARGE_SIZE, _LONG_SIZE)]
        rng, budget = np.random.default_rng(0), 4 * MAX_INPUT_ELEMENTS
        cases: list[Case] = []
        for pattern, batch, steps in wanted:
            elements = self.elements(batch, steps)
            if not cases or elements <= min(budget, MAX_INPUT_ELEMENTS):
                budget -= elements
                cases.append(self.case(pattern, batch, steps, functools.partial(padding.valid_steps, pattern), rng))
        return cases

    def settled(self, batch: int, steps: int) -> tuple[int, int]:
        """The sizes, unless a sequence input fixes its own."""
        fixed = [_batch_and_steps(usage, usage.sizes or []) for usage in self.usages if usage.is_sequence]
        return next((b for b, _ in fixed if b), batch), next((t for _, t in fixed if t), steps)

    def _shape(self, usage: InputUsage, batch: int, steps: int) -> list[int]:
        if usage.sizes is None:
            raise NoInputs(f"input {usage.name!r} declares no shape; pass --shape or --inputs")
        batch, steps = self.settled(batch, steps)
        batch_axis = int(usage.is_sequence and usage.time_axis == 0)
        return [size or (batch if axis == batch_axis else steps) for axis, size in enumerate(usage.sizes)]

    def elements(self, batch: int, steps: int) -> int:
        return sum(math.prod(self._shape(usage, batch, steps)) for usage in self.usages)

    def case(
        self,
        pattern: str,
        batch: int,
        steps: int,
        choose_valid: Callable[[int, int, np.random.Generator], Array],
        rng: np.random.Generator,
    ) -> Case:
        if self.elements(batch, steps) > MAX_INPUT_ELEMENTS:
            raise NoInputs(f"generated inputs would have over {MAX_INPUT_ELEMENTS} elements; pass --inputs")
        # A sequence and its mask share their padding. Sequences that each mark their own do not.
        valid_for = functools.cache(lambda rows, columns, owner=None: choose_valid(rows, columns, rng))
        independent = [usage.name for usage in self.usages if usage.marks_own_padding][1:]
        has_own_mask = any(
            usage.is_lengths or (usage.is_sequence and usage.dtype == TensorProto.BOOL) for usage in self.usages
        )
        batch, steps = self.settled(batch, steps)
        feeds = {}
        for usage in self.usages:
            shape = self._shape(usage, batch, steps)
            values = _random(usage, shape, rng)
            if usage.is_lengths:
                values = valid_for(math.prod(shape), steps).sum(axis=1).reshape(shape)
            elif usage.is_sequence and (usage.padding is not None or usage.dtype not in FLOATS or not has_own_mask):
                owner = [usage.name] if usage.name in independent else []
                valid = valid_for(*shape[1::-1], *owner).T if usage.time_axis == 0 else valid_for(*shape[:2], *owner)
                values[~valid] = usage.padding or 0
            feeds[usage.name] = values.astype(numpy_type(usage.dtype))
        return Case(pattern, feeds, batch, steps)


def _batch_and_steps(usage: InputUsage, sizes: list[int | None]) -> tuple[int | None, int | None]:
    return (sizes[1], sizes[0]) if usage.time_axis == 0 else (sizes[0], sizes[1])


def _random(usage: InputUsage, shape: list[int], rng: np.random.Generator) -> Array:
    if not usage.dtype or numpy_type(usage.dtype).kind not in "biuf":
        kind = f"of type {type_name(usage.dtype)}" if usage.dtype else "not a tensor"
        raise NoInputs(f"input {usage.name!r} is {kind}, which cannot be generated; pass --inputs")
    if usage.dtype in FLOATS and usage.vocabulary is None:
        return np.asarray(rng.standard_normal(shape, np.float32))
    if usage.dtype == TensorProto.BOOL:
        return np.full(shape, usage.is_sequence)
    # Ids avoid the padding value. An integer that indexes nothing known is 1, which suits a mask as well.
    ids = np.asarray(rng.integers(0, usage.vocabulary or 2, shape))
    marker = usage.padding or 0
    return np.where(ids == marker, (marker + 1) % (usage.vocabulary or 2), ids)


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
