"""Inputs for a whole model: the user's own, or seeded ones that really contain padding and reach the edges."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maskfuse.errors import UsageError
from maskfuse.graph.model import Model
from maskfuse.graph.operators import CUDNN_OPS, NATIVE_OPS
from maskfuse.graph.protos import FLOATS, Array, declared_shape, numpy_type
from maskfuse.options import Options, Shapes
from maskfuse.parity.inputs import padding
from maskfuse.parity.inputs.budget import MAX_INPUT_ELEMENTS, MAX_TENSOR_ELEMENTS, Footprint, shrunk
from maskfuse.parity.inputs.given import describe_sizes, fits, given_inputs
from maskfuse.parity.inputs.tracing import input_usages
from maskfuse.parity.inputs.uneven import EVEN, Unevenness, uneven_rows, uneven_steps
from maskfuse.parity.inputs.usage import InputUsage, batch_axis_beside
from maskfuse.parity.inputs.values import NoInputs, Style, padding_value, values_for

# From a number of rows and of steps, to booleans of that shape which are true at the valid steps.
ChooseValid = Callable[[int, int, np.random.Generator], Array]

# Batch and steps.
LARGE_SIZE = (48, 36)
# Past 512, the largest limit that a converter is likely to have built in.
_SEVERAL_HUNDRED = 520
# Sizes for models that take none of the usual ones: widths that pooling can halve, and lengths of audio.
_OTHER_STEPS = (32, 64, 100, 224, 256, 512, 1024, 4096, 16000)
# The batch and the steps of the case in which the two are equal.
_SQUARE_SIZE = 9
_PLAIN = Style()
_RANDOM_FLAGS = Style(flags=None)
# At long sizes only this many uneven cases are run, since those take time.
_LONG_UNEVEN_CASES = 4


@dataclass(frozen=True, eq=False)
class Case:
    """One set of inputs for a model. `pattern` is what reports call its way of padding."""

    pattern: str
    feeds: dict[str, Array]
    batch: int | None = None
    steps: int | None = None
    # Whether some dynamic axes differ from `batch` or `steps`. The source need not take such a case.
    uneven: bool = False
    # Whether the axes that differ are ones that count rows.
    has_uneven_rows: bool = False

    @property
    def has_nan(self) -> bool:
        return self.pattern == padding.NAN


class _CaseSpec(NamedTuple):
    """A case that is wanted, before its sizes are fitted to the model and its values are drawn."""

    pattern: str
    batch: int
    steps: int
    style: Style = _RANDOM_FLAGS
    # Whether the case is only there for its sizes, and so is of no use if they end up as the previous case's.
    for_size: bool = False
    unevenness: Unevenness = EVEN


class Generator:
    """Makes the cases on which a whole model is checked.

    The user's inputs and shapes are validated on construction, so that a mistake shows before any work is done.
    """

    def __init__(self, model: Model, options: Options) -> None:
        scope = model.scope
        self.provider = options.provider
        # A native op swallows a NaN, so a model that has one is no reference for where a NaN comes out.
        native_ops = (*NATIVE_OPS, *CUDNN_OPS)
        self._shows_nan = not any(node.op.endswith(native_ops) or node.was_native for node in scope.all_nodes())
        self.usages = input_usages(model)
        self.footprint = Footprint(scope)
        self.given = None if options.inputs is None else given_inputs(options.inputs, scope.graph)
        for usage in self.usages:
            if usage.name in options.assume_binary:
                usage.is_binary = True
                usage.is_lengths = False
                usage.padding = 0
        self._apply_shapes(options.shapes or {})

    def narrow_to(self, model: Model) -> None:
        """Takes on the input sizes that a rewrite of the model has fixed."""
        for usage in self.usages:
            if usage.name in model.inputs:
                usage.narrow(declared_shape(model.inputs[usage.name]), "the check", "the model")

    def given_case(self) -> Case | None:
        """The user's own inputs as a case, with the batch and steps of the first sequence. None if there are none."""
        if self.given is None:
            return None
        for usage in self.usages:
            if usage.is_sequence:
                shape = self.given[usage.name].shape
                return Case("given", self.given, shape[batch_axis_beside(usage.steps_axis)], shape[usage.steps_axis])
        return Case("given", self.given)

    def cases(self) -> list[Case]:
        """The user's own inputs if there are any. Otherwise generated cases, as many as the memory budget allows."""
        given = self.given_case()
        if given:
            return [given]
        rng = np.random.default_rng(0)
        elements_left = 4 * MAX_INPUT_ELEMENTS
        cases: list[Case] = []
        for spec in self._specs():
            batch, steps = shrunk(spec.batch, spec.steps, self._largest_tensor)
            batch, steps = self.settled(batch, steps)
            if spec.for_size and (cases[-1].batch, cases[-1].steps) == (batch, steps):
                continue
            elements = self.elements(batch, steps, spec.unevenness)
            # The first case is never skipped, so that it raises if even the smallest inputs are too large.
            if cases and elements > min(elements_left, MAX_INPUT_ELEMENTS):
                continue
            elements_left -= elements
            choose_valid = functools.partial(padding.valid_steps, spec.pattern)
            label = padding.label(spec.pattern)
            cases.append(self.case(label, batch, steps, choose_valid, rng, spec.style, spec.unevenness))
        return cases

    def cases_of_other_sizes(self) -> list[Case]:
        """Cases for a model that rejects all the usual ones. Empty if there is no choice in the number of steps."""
        if self.given:
            return []
        sizes = self._other_sizes()
        # One batch for each number of steps is enough for the uneven cases.
        batch_for_steps = {steps: batch for batch, steps in sizes}
        if len(batch_for_steps) < 2:
            return []
        rng = np.random.default_rng(0)
        choose_valid = functools.partial(padding.valid_steps, padding.BUSY)
        label = padding.label(padding.BUSY)
        cases = [self.case(label, batch, steps, choose_valid, rng) for batch, steps in sizes]
        for steps, batch in batch_for_steps.items():
            for unevenness in itertools.islice(self._uneven_steps(), _LONG_UNEVEN_CASES):
                cases.append(self.case(label, batch, steps, choose_valid, rng, unevenness=unevenness))
        return cases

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
        """Draws values for every input, and pads them where `choose_valid` says. `pattern` labels the case."""
        if self.elements(batch, steps, unevenness) > MAX_INPUT_ELEMENTS:
            raise NoInputs(f"generated inputs would have over {MAX_INPUT_ELEMENTS} elements; pass --inputs")

        # The cache gives the same padding to inputs that have the same sizes and group.
        @functools.cache
        def valid_steps(rows: int, columns: int, group: int) -> Array:
            return choose_valid(rows, columns, rng)

        groups = self._padding_groups()
        batch, steps = self.settled(batch, steps)
        feeds = {}
        for usage in self.usages:
            shape = self._shape(usage, batch, steps, unevenness)
            group = groups.get(usage.name, 0)
            values = values_for(usage, shape, style, rng)
            if usage.is_lengths:
                most_steps = self._steps_counted_by(usage, batch, steps, unevenness)
                values = valid_steps(math.prod(shape), most_steps, group).sum(axis=1).reshape(shape)
            elif self._shows_padding(usage):
                # This is a view, so writing to it changes `values`.
                batch_major = np.moveaxis(values, usage.steps_axis, 1)
                rows, columns = batch_major.shape[:2]
                batch_major[~valid_steps(rows, columns, group)] = padding_value(usage)
            if pattern == padding.NAN and usage.takes_nan:
                padding.put_nan(values, usage.steps_axis)
            feeds[usage.name] = values.astype(numpy_type(usage.dtype))
        return Case(pattern, feeds, batch, steps, uneven=unevenness is not EVEN, has_uneven_rows=unevenness.is_of_rows)

    def settled(self, batch: int, steps: int) -> tuple[int, int]:
        """The batch and steps that will really be used: the wanted ones, unless an input fixes its own."""
        return self._fixed_batch() or batch, self._fixed_steps() or steps

    def elements(self, batch: int, steps: int, unevenness: Unevenness = EVEN) -> int:
        """The number of elements in all inputs of a case together."""
        return sum(math.prod(self._shape(usage, batch, steps, unevenness)) for usage in self.usages)

    def _fixed_batch(self) -> int | None:
        """The first fixed batch of a sequence input, or else of a stacked state. None if all are dynamic."""
        for usage in self.usages:
            if usage.is_sequence and usage.sizes:
                batch = usage.sizes[batch_axis_beside(usage.steps_axis)]
                if batch:
                    return batch
        for usage in self.usages:
            if usage.is_stacked_state and usage.sizes and usage.sizes[1]:
                return usage.sizes[1]
        return None

    def _fixed_steps(self) -> int | None:
        """The first fixed number of steps of a sequence input. None if all are dynamic."""
        for usage in self.usages:
            if usage.is_sequence and usage.sizes and usage.sizes[usage.steps_axis]:
                return usage.sizes[usage.steps_axis]
        return None

    def _specs(self) -> Iterator[_CaseSpec]:
        """Every case that is wanted for this model, in the order in which they are run."""
        for pattern in padding.PATTERNS:
            yield _CaseSpec(pattern, 1, 7, Style(flags=False))
        for pattern in padding.PATTERNS:
            yield _CaseSpec(pattern, 3, 12, Style(flags=True))
        yield _CaseSpec(padding.MIXED, *LARGE_SIZE)
        yield _CaseSpec(padding.BUSY, 8, 16, Style(flags=None, edges=True))
        # A convolution may need long inputs, and refuse the longest for the size of a table.
        yield _CaseSpec(padding.BUSY, 2, 128, Style(flags=None, edges=True, centred=False))
        yield from self._uneven_specs()
        if self._shows_nan and any(usage.takes_nan for usage in self.usages):
            yield _CaseSpec(padding.NAN, 7, 12)
        yield _CaseSpec(padding.BUSY, 2, _SEVERAL_HUNDRED, for_size=True)
        yield _CaseSpec(padding.MIXED, _SEVERAL_HUNDRED, 5, for_size=True)
        for size in self._confusable_sizes():
            yield _CaseSpec(padding.BUSY, size, size, for_size=True)
        if self._fixed_steps() in (None, 1):
            yield _CaseSpec("empty row", 2, 1)
            yield _CaseSpec("full", 1, 1)

    def _confusable_sizes(self) -> list[int]:
        """Sizes for cases whose batch equals their steps, and in one also the number of features.

        Axes of one size can be taken for each other without any error.
        """
        steps = self._fixed_steps() or _SQUARE_SIZE
        largest_batch = LARGE_SIZE[0]
        widths = []
        for usage in self.usages:
            if usage.is_sequence and not usage.is_mask and usage.sizes:
                widths += [width for width in usage.sizes[2:] if width and width <= largest_batch]
        if widths and widths[0] != steps:
            return [steps, widths[0]]
        return [steps]

    def _uneven_specs(self) -> Iterator[_CaseSpec]:
        """The cases in which some dynamic axes are longer or shorter than the others."""
        has_fixed_rows = self._fixed_batch() is not None
        for unevenness in (*self._uneven_steps(), *uneven_rows(self.usages, has_fixed_rows)):
            yield _CaseSpec(padding.BUSY, 4, 16, unevenness=unevenness)
        # A convolution may need more steps, or its stride may even out a small difference.
        for unevenness in itertools.islice(self._uneven_steps(), _LONG_UNEVEN_CASES):
            yield _CaseSpec(padding.BUSY, 2, 128, unevenness=unevenness)

    def _uneven_steps(self) -> Iterator[Unevenness]:
        return uneven_steps(self.usages, has_fixed_steps=self._fixed_steps() is not None)

    def _other_sizes(self) -> list[tuple[int, int]]:
        """Each batch and number of steps to try when the usual ones fail, as far as memory allows."""
        sizes = []
        for steps in _OTHER_STEPS:
            sizes += [self.settled(1, steps), self.settled(2, steps)]
        return [size for size in dict.fromkeys(sizes) if self._largest_tensor(*size) <= 4 * MAX_TENSOR_ELEMENTS]

    def _shape(self, usage: InputUsage, batch: int, steps: int, unevenness: Unevenness = EVEN) -> list[int]:
        """The shape of one input in a case. Each dynamic axis gets either the batch or the steps."""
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
        sequences = [usage for usage in self.usages if usage.is_sequence]
        step_counts = [self._shape(usage, batch, steps, unevenness)[usage.steps_axis] for usage in sequences]
        if lengths.name == unevenness.longest_lengths:
            return max(step_counts, default=steps)
        return min(step_counts, default=steps)

    def _largest_tensor(self, batch: int, steps: int) -> int:
        """An estimate of the elements in the largest tensor that the model computes for such a case."""
        shapes = {usage.name: self._shape(usage, batch, steps) for usage in self.usages}
        return self.footprint.elements(shapes, math.prod(self.settled(batch, steps)))

    def _padding_groups(self) -> dict[str, int]:
        """Numbers the inputs, so that those with one number get the same padding.

        The first sequence goes with the first mask and the first lengths, the second with the second, and so on.
        """
        sequences = [usage.name for usage in self.usages if usage.marks_own_padding]
        masks = [usage.name for usage in self.usages if usage.is_mask]
        lengths = [usage.name for usage in self.usages if usage.is_lengths]
        groups = {}
        for names in (sequences, masks, lengths):
            for number, name in enumerate(names):
                groups[name] = number
        return groups

    def _shows_padding(self, usage: InputUsage) -> bool:
        """Whether the input gets its padding value at the padded steps.

        Features beside a mask or lengths do not. They keep their values there, which the model must ignore.
        """
        if not usage.is_sequence:
            return False
        if usage.padding is not None or usage.dtype not in FLOATS:
            return True
        return not any(other.is_lengths or other.is_exact_mask for other in self.usages)

    def _apply_shapes(self, shapes: Shapes) -> None:
        """Fixes the sizes of the inputs for which the user has given a shape."""
        by_name = {usage.name: usage for usage in self.usages}
        for name, shape in shapes.items():
            if name not in by_name:
                raise UsageError(f"a shape was given for {name!r}, but the model's inputs are {list(by_name)}")
            usage = by_name[name]
            _require_valid_shape(list(shape), usage)
            # Once its width is fixed, a float matrix only counts as a sequence if it has a padding value.
            if usage.is_sequence and usage.padding is None and len(shape) == 2:
                usage.padding = 0
            usage.sizes = [int(size) for size in shape]


def _require_valid_shape(sizes: list[int], usage: InputUsage) -> None:
    """Raises unless the user's shape for an input is one that the model takes, and small enough to generate."""
    subject = f"the shape for {usage.name!r}"
    if not all(isinstance(size, (int, np.integer)) and size > 0 for size in sizes):
        raise UsageError(f"{subject} must be positive whole numbers, not {sizes}")
    if usage.sizes is not None and not fits(sizes, usage.sizes):
        raise UsageError(f"{subject} is {sizes}, but the model takes {describe_sizes(usage.sizes)}")
    if math.prod(sizes) > MAX_INPUT_ELEMENTS:
        raise UsageError(f"{subject} has over {MAX_INPUT_ELEMENTS} elements, the limit for generated inputs")
