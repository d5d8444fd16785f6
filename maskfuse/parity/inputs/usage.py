"""Works out what each input of a model is for, by following it through the graph.

Random floats never hit a padding value, so inputs made without this would never exercise a mask.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx import TensorProto

from maskfuse.errors import MaskfuseError
from maskfuse.graph.axes import keeps_axis
from maskfuse.graph.contents import ORDERINGS
from maskfuse.graph.dims import symbols_in
from maskfuse.graph.model import Model
from maskfuse.graph.native import INITIAL_CELL, INITIAL_HIDDEN, LENGTHS
from maskfuse.graph.operators import CUDNN_OPS, ELEMENTWISE, MOVES, NATIVE_OPS, Trait, has_trait, operator_of
from maskfuse.graph.protos import FLOATS, declared_shape, required_inputs
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor
from maskfuse.parity.inputs.centring import Centring, centring_of
from maskfuse.parity.inputs.given import describe_sizes
from maskfuse.parity.inputs.words import Words, words_for

_KEEPS_VALUES = MOVES | {"Cast", "ReverseSequence", "Concat"}
# After one of these, an input of strings is followed as the ids that it stands for.
_WORD_LOOKUPS = ("ai.onnx.ml.LabelEncoder", "ai.onnx.ml.CategoryMapper")
_PLACEHOLDERS = ("?", "None", "-1", "*")


@dataclass(eq=False)
class InputUsage:
    name: str
    dtype: int
    sizes: list[int | None] | None
    # The value that the model compares it with to make a mask.
    padding: float | None = None
    # The number of rows in the smallest table that it indexes.
    vocabulary: int | None = None
    is_lengths: bool = False
    # Whether it holds initial states as [layers, batch, units], as PyTorch's do.
    is_stacked_state: bool = False
    # Whether it carries a streamed model on, and so has no steps of its own.
    is_state: bool = False
    time_axis: int | None = None
    # The names that the model gives its dynamic axes.
    axis_names: list[str] = field(default_factory=list)
    # Whether the user says that it holds only 0 and 1.
    is_binary: bool = False
    # Whether it turns dropout on, after which no two runs agree.
    is_training: bool = False
    # Whole numbers that its values are compared with.
    landmarks: set[int] = field(default_factory=set)
    centring: Centring = field(default_factory=Centring)
    # Whether something is decided by the size of its values, as a mask may be. A NaN would then be padding.
    is_judged: bool = False
    # For an input of strings.
    words: Words | None = None
    # For each name that several inputs may give an axis: whether that axis counts rows.
    is_name_of_rows: dict[str, bool] = field(default_factory=dict)

    def narrow(self, sizes: list[int | None] | None, ours: str, theirs: str) -> None:
        """Keeps to the shapes that another model takes too. The last two name the sides in a message."""
        if sizes is None:
            return
        own = sizes if self.sizes is None else self.sizes
        if len(own) != len(sizes) or any(x and y and x != y for x, y in zip(own, sizes, strict=True)):
            shapes = describe_sizes(own), describe_sizes(sizes)
            raise MaskfuseError(f"input {self.name!r} is {shapes[0]} for {ours}, but {shapes[1]} for {theirs}")
        self.sizes = [x or y for x, y in zip(own, sizes, strict=True)]

    @property
    def steps_axis(self) -> int:
        """Where nothing shows it, the second axis, unless that is fixed and a later one is not, as in an image."""
        if self.time_axis is not None:
            return self.time_axis
        dynamic = (axis for axis, size in enumerate(self.sizes or ()) if axis and size is None)
        return 1 if self.padding is not None else next(dynamic, 1)

    @property
    def batch_axis(self) -> int:
        return int(self.is_stacked_state or (self.is_sequence and self.time_axis == 0))

    def name_of(self, axis: int) -> str:
        """The axis' name, if it has one. A placeholder that an exporter gives to every unknown size is none."""
        name = self.axis_names[axis] if axis < len(self.axis_names) else ""
        is_placeholder = name in _PLACEHOLDERS or self.axis_names.count(name) > 1
        return "" if is_placeholder else name

    def counts_rows(self, axis: int) -> bool:
        """Whether a dynamic axis gets the size of the batch. Any other gets the number of steps."""
        return self.is_name_of_rows.get(self.name_of(axis), axis == self.batch_axis)

    @property
    def is_exact_mask(self) -> bool:
        return self.is_sequence and (self.dtype == TensorProto.BOOL or self.is_binary)

    @property
    def is_mask(self) -> bool:
        """Whether it only says which steps of another input are valid."""
        is_plain_matrix = self.is_sequence and self.vocabulary is None and len(self.sizes or ()) == 2
        return self.is_exact_mask or (is_plain_matrix and self.padding is not None)

    @property
    def is_flag(self) -> bool:
        """A switch for the whole batch, or for each row."""
        is_tested = self.padding is not None and self.vocabulary is None and float(self.padding).is_integer()
        is_switch = self.dtype == TensorProto.BOOL or is_tested
        return is_switch and not (self.is_sequence or self.is_lengths or self.is_training)

    @property
    def is_sequence(self) -> bool:
        """A float matrix of fixed width is a state or a feature vector, unless it is masked or looked up."""
        if self.sizes is None or len(self.sizes) < 2 or self.is_lengths or self.is_stacked_state or self.is_state:
            return False
        is_marked = self.padding is not None or self.vocabulary is not None or self.dtype not in FLOATS
        return is_marked or len(self.sizes) > 2 or self.sizes[1] is None

    @property
    def takes_nan(self) -> bool:
        """Whether it holds features, in which a NaN is a valid step."""
        is_features = (
            self.dtype in FLOATS and self.vocabulary is None and len(self.sizes or ()) > 2 and self.is_sequence
        )
        return is_features and not self.is_judged and not self.is_binary and not math.isnan(self.padding or 0)

    @property
    def marks_own_padding(self) -> bool:
        """Token ids or masked features, as opposed to a mask for another input."""
        if self.is_exact_mask:
            return False
        return self.padding is not None and (self.vocabulary is not None or len(self.sizes or ()) > 2)


class _Trace(NamedTuple):
    usage: InputUsage
    # Whether the tensor still holds the input's own values.
    same_values: bool = True
    # For each axis of the tensor, the input's axis that it is.
    axes: tuple[int | None, ...] = ()
    # Whether it has been made a boolean on the way.
    is_past_test: bool = False


def input_usages(model: Model) -> list[InputUsage]:
    scope = model.scope
    usages = [InputUsage(v.name, v.type.tensor_type.elem_type, declared_shape(v)) for v in required_inputs(scope.graph)]
    for usage, value in zip(usages, required_inputs(scope.graph), strict=True):
        usage.is_state = usage.name in model.states
        usage.axis_names = [dim.dim_param for dim in value.type.tensor_type.shape.dim]
        if usage.dtype in FLOATS - {TensorProto.BFLOAT16}:
            usage.centring = centring_of(scope.tensors[usage.name])
    _follow(scope, usages)
    for usage in usages:
        if usage.dtype == TensorProto.STRING:
            usage.words = words_for(scope.tensors[usage.name], usage.padding or 0)
            usage.is_lengths = False
    _share_named_axes(usages)
    return usages


def _follow(scope: Scope, usages: list[InputUsage]) -> None:
    """Follows each input through the graph, and learns from each node that it reaches."""
    traces = {
        scope.tensors[usage.name]: [_Trace(usage, True, tuple(range(len(usage.sizes or ()))))] for usage in usages
    }
    for node in scope.all_nodes():
        for position, tensor in enumerate(node.inputs):
            if tensor is None:
                continue
            for trace in traces.get(tensor, traces.get(tensor.origin, [])):
                with contextlib.suppress(NotKnown):
                    _learn(trace, node, position)
                    if onward := _onward(trace, node, position):
                        _pass_on(onward, node, traces)


def _pass_on(trace: _Trace, node: Node, traces: dict[Tensor, list[_Trace]]) -> None:
    """A tensor keeps the first trace of each input."""
    for output in node.outputs:
        known = traces.setdefault(output, [])
        if not any(other.usage is trace.usage for other in known):
            known.append(trace)


def _share_named_axes(usages: list[InputUsage]) -> None:
    """Where the graph shows one input's axis of time, what it shows holds for all axes of the same names."""
    is_name_of_rows: dict[str, bool] = {}
    for usage in usages:
        if not usage.is_sequence or usage.time_axis is None:
            continue
        is_name_of_rows.setdefault(usage.name_of(usage.time_axis), False)
        is_name_of_rows.setdefault(usage.name_of(usage.batch_axis), True)
    is_name_of_rows.pop("", None)
    for usage in usages:
        usage.is_name_of_rows = is_name_of_rows
        of_steps = [axis for axis in range(len(usage.axis_names)) if is_name_of_rows.get(usage.name_of(axis)) is False]
        if usage.time_axis is None and usage.is_sequence and of_steps:
            usage.time_axis = of_steps[0]


def _learn(trace: _Trace, node: Node, position: int) -> None:
    usage = trace.usage
    if not trace.is_past_test and _decides_by_size(node, position):
        usage.is_judged = True
    if (rows := _table_rows(node, position)) is not None:
        usage.vocabulary = min(rows, usage.vocabulary or rows)
    _learn_role(trace, node, position)
    if trace.same_values:
        _learn_from_test(usage, node, position)
    if usage.time_axis is None and (axis := _stepped_axis(node, position)) is not None:
        usage.time_axis = next((own for own in trace.axes[axis:][:1] if _may_be_time(usage, own)), None)


def _decides_by_size(node: Node, position: int) -> bool:
    """Whether the node makes a decision from the size of a float operand's values."""
    if not has_trait(node.op, Trait.DECIDES) or node.input(position).dtype not in FLOATS:
        return False
    return node.op != "Cast" or node.outputs[0].dtype not in FLOATS


def _table_rows(node: Node, position: int) -> int | None:
    """The number of ids that the node takes, if it looks this operand up."""
    rows = None
    if node.op == "Gather" and position == 1 and (shape := node.input(0).shape):
        rows = shape[node.attributes.get("axis", 0)]
    elif node.op == "OneHot" and position == 0:
        rows = node.input(1).integer
    return rows if isinstance(rows, int) else None


def _is_column(usage: InputUsage) -> bool:
    return usage.sizes is not None and usage.sizes[1:] in ([], [1])


def _learn_role(trace: _Trace, node: Node, position: int) -> None:
    """Finds lengths, initial states and the switch of a Dropout by the operand that they become."""
    usage = trace.usage
    is_native = node.op in NATIVE_OPS
    if (is_native or node.proto.op_type in CUDNN_OPS) and position == LENGTHS and _is_column(usage):
        usage.is_lengths = True
    elif is_native and position in (INITIAL_HIDDEN, INITIAL_CELL) and trace.same_values:
        usage.is_stacked_state |= _is_stacked_state(trace)
    elif node.op == "Dropout" and position == 2:
        usage.is_training = True


def _learn_from_test(usage: InputUsage, node: Node, position: int) -> None:
    """For a node that gets the input's own values: what it compares them with shows lengths, or the padding."""
    op = node.op
    other = node.inputs[1 - position] if op in ("Equal", *ORDERINGS) else None
    if other and isinstance(landmark := other.integer, int):
        usage.landmarks.add(landmark)
    if op in (*ORDERINGS, "ReverseSequence") and _is_column(usage) and usage.dtype != TensorProto.BOOL:
        usage.is_lengths |= usage.dtype not in FLOATS or not (other and other.is_constant)
    elif op == "Equal" and other and isinstance(other.uniform, (int, float)) and usage.padding is None:
        usage.padding = other.uniform
    elif op == "IsNaN":
        usage.padding = math.nan
    elif op == "Cast" and node.outputs[0].dtype == TensorProto.BOOL and usage.padding is None:
        usage.padding = 0


def _is_stacked_state(trace: _Trace) -> bool:
    """For an input that a native op takes as its state: whether it has the op's own [layers, batch, units]."""
    is_dynamic = [size is None for size in trace.usage.sizes or ()]
    if is_dynamic == [False, False, False]:
        return trace.axes[1:] == (1, 2)
    return is_dynamic == [False, True, False]


def _may_be_time(usage: InputUsage, axis: int | None) -> bool:
    """A layer may also run along a fixed later axis, such as frequency, whose size is no number of steps to go by."""
    if axis is None or usage.sizes is None:
        return False
    return axis < 2 or usage.sizes[axis] is None


def _stepped_axis(node: Node, position: int) -> int | None:
    """The axis of an operand that a recurrent node goes along."""
    if node.op in NATIVE_OPS and position == 0:
        return int(node.attributes.get("layout", 0))
    if node.op == "Gather" and position == 0 and (index := node.input(1).integer) is not None:
        return node.attributes.get("axis", 0) if any(s.tensor is None for s in symbols_in([index])) else None
    scanned = node.loop.scanned if node.loop else []
    return next((entry.axis for entry in scanned if entry.whole is node.inputs[position]), None)


def _onward(trace: _Trace, node: Node, position: int) -> _Trace | None:
    source = node.input(position)
    result = node.outputs[0]
    is_lookup = node.op == "Gather" and position == 1
    keeps_values = node.op in _KEEPS_VALUES and (position == 0 or node.op == "Concat")
    keeps_values |= node.op in _WORD_LOOKUPS and source.dtype == TensorProto.STRING
    is_summary = operator_of(node.op).rule == "reduction" and source.dtype in FLOATS and not trace.is_past_test
    if not (keeps_values or is_lookup or is_summary or node.op in ELEMENTWISE):
        return None
    kept = {keeps_axis(node, position, axis, in_any_order=True): own for axis, own in enumerate(trace.axes)}
    axes = tuple(kept.get(axis) for axis in range(result.rank or 0))
    return _Trace(
        trace.usage, trace.same_values and keeps_values, axes, trace.is_past_test or result.dtype == TensorProto.BOOL
    )
