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
from maskfuse.graph.bulk import detach
from maskfuse.graph.protos import FLOATS, Array, numpy_type, type_name
from maskfuse.graph.view import Scope
from maskfuse.options import Options, Shapes
from maskfuse.parity import padding
from maskfuse.parity.given import describe_sizes, fits, given_inputs
from maskfuse.parity.roles import Role, roles_of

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
        self.roles = roles_of(scope)
        self.given = None if options.inputs is None else given_inputs(options.inputs, scope.graph)
        _apply_shapes(self.roles, options.shapes or {})

    def given_case(self) -> Case | None:
        if self.given is None:
            return None
        sizes = (_batch_and_steps(role, list(self.given[role.name].shape)) for role in self.roles if role.is_sequence)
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
        fixed = [_batch_and_steps(role, role.sizes or []) for role in self.roles if role.is_sequence]
        return next((b for b, _ in fixed if b), batch), next((t for _, t in fixed if t), steps)

    def _shape(self, role: Role, batch: int, steps: int) -> list[int]:
        if role.sizes is None:
            raise NoInputs(f"input {role.name!r} declares no shape; pass --shape or --inputs")
        batch, steps = self.settled(batch, steps)
        batch_axis = int(role.is_sequence and role.time_axis == 0)
        return [size or (batch if axis == batch_axis else steps) for axis, size in enumerate(role.sizes)]

    def elements(self, batch: int, steps: int) -> int:
        return sum(math.prod(self._shape(role, batch, steps)) for role in self.roles)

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
        independent = [role.name for role in self.roles if role.marks_own_padding][1:]
        has_own_mask = any(
            role.is_lengths or (role.is_sequence and role.dtype == TensorProto.BOOL) for role in self.roles
        )
        batch, steps = self.settled(batch, steps)
        feeds = {}
        for role in self.roles:
            shape = self._shape(role, batch, steps)
            values = _random(role, shape, rng)
            if role.is_lengths:
                values = valid_for(math.prod(shape), steps).sum(axis=1).reshape(shape)
            elif role.is_sequence and (role.padding is not None or role.dtype not in FLOATS or not has_own_mask):
                owner = [role.name] if role.name in independent else []
                valid = valid_for(*shape[1::-1], *owner).T if role.time_axis == 0 else valid_for(*shape[:2], *owner)
                values[~valid] = role.padding or 0
            feeds[role.name] = values.astype(numpy_type(role.dtype))
        return Case(pattern, feeds, batch, steps)


def _batch_and_steps(role: Role, sizes: list[int | None]) -> tuple[int | None, int | None]:
    return (sizes[1], sizes[0]) if role.time_axis == 0 else (sizes[0], sizes[1])


def _random(role: Role, shape: list[int], rng: np.random.Generator) -> Array:
    if not role.dtype or numpy_type(role.dtype).kind not in "biuf":
        kind = f"of type {type_name(role.dtype)}" if role.dtype else "not a tensor"
        raise NoInputs(f"input {role.name!r} is {kind}, which cannot be generated; pass --inputs")
    if role.dtype in FLOATS and role.vocabulary is None:
        return np.asarray(rng.standard_normal(shape, np.float32))
    if role.dtype == TensorProto.BOOL:
        return np.full(shape, role.is_sequence)
    # Ids avoid the padding value. An integer that indexes nothing known is 1, which suits a mask as well.
    ids = np.asarray(rng.integers(0, role.vocabulary or 2, shape))
    marker = role.padding or 0
    return np.where(ids == marker, (marker + 1) % (role.vocabulary or 2), ids)


def _apply_shapes(roles: list[Role], shapes: Shapes) -> None:
    by_name = {role.name: role for role in roles}
    for name, shape in shapes.items():
        if name not in by_name:
            raise MaskfuseError(f"a shape was given for {name!r}, but the model's inputs are {list(by_name)}")
        role, sizes = by_name[name], list(shape)
        if not all(isinstance(size, (int, np.integer)) and size > 0 for size in sizes):
            raise MaskfuseError(f"the shape for {name!r} must be positive whole numbers, not {sizes}")
        declared = role.sizes
        if declared is not None and not fits(sizes, declared):
            raise MaskfuseError(f"the shape for {name!r} is {sizes}, but the model takes {describe_sizes(declared)}")
        if math.prod(sizes) > MAX_INPUT_ELEMENTS:
            raise MaskfuseError(
                f"the shape for {name!r} has over {MAX_INPUT_ELEMENTS} elements, the limit for generated inputs"
            )
        role.padding = 0 if role.is_sequence and role.padding is None and len(sizes) == 2 else role.padding
        role.sizes = [int(size) for size in sizes]
