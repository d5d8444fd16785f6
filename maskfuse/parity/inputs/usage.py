"""What an input of a model is for: features, token ids, a mask, lengths, a state or a flag."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from onnx import TensorProto

from maskfuse.errors import UsageError
from maskfuse.graph.protos import FLOATS
from maskfuse.parity.inputs.centring import Centring
from maskfuse.parity.inputs.given import describe_sizes
from maskfuse.parity.inputs.words import Words

# Names that an exporter gives to every unknown size.
_PLACEHOLDERS = ("?", "None", "-1", "*")


def batch_axis_beside(time_axis: int) -> int:
    """The axis of a sequence that counts rows: the first, unless that is the axis of time."""
    return 1 if time_axis == 0 else 0


@dataclass(eq=False)
class InputUsage:
    """What is known of one input. `tracing.input_usages` fills it in from the graph."""

    name: str
    dtype: int
    # The declared shape, with None for each dynamic size. None if no shape is declared.
    sizes: list[int | None] | None
    # The value that the model compares the input with to make a mask.
    padding: float | None = None
    # The number of rows in the smallest table that the input indexes.
    vocabulary: int | None = None
    # Whether the input counts the valid steps of each row.
    is_lengths: bool = False
    # Whether the input holds initial states as [layers, batch, units], as PyTorch's do.
    is_stacked_state: bool = False
    # Whether the input carries a streamed model from chunk to chunk, and so has no steps of its own.
    is_state: bool = False
    # The axis that a recurrent layer was seen to go along.
    time_axis: int | None = None
    # The names that the model gives the input's axes. A fixed axis has an empty name.
    axis_names: list[str] = field(default_factory=list)
    # Whether the user says that the input holds only 0 and 1.
    is_binary: bool = False
    # Whether the input turns dropout on, after which no two runs agree.
    is_training: bool = False
    # Whole numbers that the input's values are compared with.
    landmarks: set[int] = field(default_factory=set)
    centring: Centring = field(default_factory=Centring)
    # Whether something is decided by the size of the input's values, as a mask may be. A NaN would then be padding.
    feeds_a_decision: bool = False
    # For an input of strings.
    words: Words | None = None
    # For each name that several inputs may give an axis: whether that axis counts rows.
    is_name_of_rows: dict[str, bool] = field(default_factory=dict)

    def narrow(self, other_sizes: list[int | None] | None, our_label: str, other_label: str) -> None:
        """Takes on the sizes that another model fixes for this input. Raises if the two shapes contradict each other.

        The labels name the two models in the error.
        """
        if other_sizes is None:
            return
        our_sizes = other_sizes if self.sizes is None else self.sizes
        if not _are_compatible(our_sizes, other_sizes):
            raise UsageError(
                f"input {self.name!r} is {describe_sizes(our_sizes)} for {our_label}, "
                f"but {describe_sizes(other_sizes)} for {other_label}"
            )
        self.sizes = [ours or other for ours, other in zip(our_sizes, other_sizes, strict=True)]

    @property
    def rank(self) -> int:
        """The number of axes, or 0 if no shape is declared."""
        return 0 if self.sizes is None else len(self.sizes)

    @property
    def dynamic_axes(self) -> list[int]:
        if self.sizes is None:
            return []
        return [axis for axis, size in enumerate(self.sizes) if size is None]

    @property
    def steps_axis(self) -> int:
        """The axis of time as the graph shows it, or else a guess.

        The guess is the second axis. If that is fixed and a later one is not, as in an image, it is the later one,
        unless the input has a padding value.
        """
        if self.time_axis is not None:
            return self.time_axis
        later_dynamic_axes = [axis for axis in self.dynamic_axes if axis > 0]
        if self.padding is None and later_dynamic_axes:
            return later_dynamic_axes[0]
        return 1

    @property
    def batch_axis(self) -> int:
        is_time_major = self.is_sequence and self.time_axis == 0
        return 1 if self.is_stacked_state or is_time_major else 0

    def name_of(self, axis: int) -> str:
        """The name of an axis. Empty if it has none, or only a placeholder, or a name that the input uses twice."""
        name = self.axis_names[axis] if axis < len(self.axis_names) else ""
        is_placeholder = name in _PLACEHOLDERS or self.axis_names.count(name) > 1
        return "" if is_placeholder else name

    def counts_rows(self, axis: int) -> bool:
        """Whether a dynamic axis gets the size of the batch. Any other gets the number of steps."""
        return self.is_name_of_rows.get(self.name_of(axis), axis == self.batch_axis)

    @property
    def is_exact_mask(self) -> bool:
        """Whether the input is a sequence that can hold nothing but true and false."""
        return self.is_sequence and (self.dtype == TensorProto.BOOL or self.is_binary)

    @property
    def is_mask(self) -> bool:
        """Whether the input only says which steps of another input are valid."""
        is_plain_matrix = self.is_sequence and self.vocabulary is None and self.rank == 2
        return self.is_exact_mask or (is_plain_matrix and self.padding is not None)

    @property
    def is_flag(self) -> bool:
        """Whether the input is a switch for the whole batch, or for each row."""
        if self.is_sequence or self.is_lengths or self.is_training:
            return False
        if self.dtype == TensorProto.BOOL:
            return True
        is_compared_with_integer = self.padding is not None and float(self.padding).is_integer()
        return is_compared_with_integer and self.vocabulary is None

    @property
    def is_sequence(self) -> bool:
        """Whether the input has an axis of steps."""
        if self.rank < 2 or self.is_lengths or self.is_stacked_state or self.is_state:
            return False
        if self.padding is not None or self.vocabulary is not None or self.dtype not in FLOATS:
            return True
        # Any other float matrix of fixed width is a state or a feature vector.
        return self.rank > 2 or 1 in self.dynamic_axes

    @property
    def takes_nan(self) -> bool:
        """Whether the input is a sequence of features in which a step with a NaN would count as valid."""
        is_features = self.is_sequence and self.dtype in FLOATS and self.vocabulary is None and self.rank > 2
        is_padded_with_nan = self.padding is not None and math.isnan(self.padding)
        return is_features and not self.feeds_a_decision and not self.is_binary and not is_padded_with_nan

    @property
    def marks_own_padding(self) -> bool:
        """Whether the input holds token ids or features with a padding value, and is not a mask for another input."""
        if self.is_exact_mask:
            return False
        return self.padding is not None and (self.vocabulary is not None or self.rank > 2)


def _are_compatible(first: list[int | None], second: list[int | None]) -> bool:
    """Whether two declared shapes have the same rank, and agree wherever both fix a size."""
    if len(first) != len(second):
        return False
    return not any(one and other and one != other for one, other in zip(first, second, strict=True))
