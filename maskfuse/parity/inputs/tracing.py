"""Works out what each input of a model is for, by following it through the graph.

Random floats never hit a padding value, so inputs made without this would never exercise a mask.
"""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

from onnx import TensorProto, ValueInfoProto

from maskfuse.graph.axes import keeps_axis
from maskfuse.graph.contents import ORDERINGS
from maskfuse.graph.dims import symbols_in
from maskfuse.graph.model import Model
from maskfuse.graph.native import INITIAL_CELL, INITIAL_HIDDEN, LENGTHS
from maskfuse.graph.operators import (
    CUDNN_OPS,
    ELEMENTWISE,
    KEEPS_VALUES,
    NATIVE_OPS,
    WORD_LOOKUPS,
    Trait,
    has_trait,
    operator_of,
)
from maskfuse.graph.protos import FLOATS, declared_shape, required_inputs
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor
from maskfuse.parity.inputs.centring import centring_of
from maskfuse.parity.inputs.usage import InputUsage
from maskfuse.parity.inputs.words import words_for

# The position of the input that turns a Dropout on.
_TRAINING_MODE = 2


class _Trace(NamedTuple):
    """How one tensor in the graph derives from one input of the model."""

    usage: InputUsage
    # For each axis of the tensor, the input's axis that it is.
    axes: tuple[int | None, ...]
    # Whether the tensor still holds the input's own values.
    same_values: bool = True
    # Whether the values have been turned into booleans on the way.
    is_past_test: bool = False


def input_usages(model: Model) -> list[InputUsage]:
    """What each required input of the model is for."""
    scope = model.scope
    usages = [_declared_usage(value, model) for value in required_inputs(scope.graph)]
    _follow_inputs(scope, usages)
    for usage in usages:
        if usage.dtype == TensorProto.STRING:
            usage.words = words_for(scope.tensors[usage.name], usage.padding or 0)
            usage.is_lengths = False
    _share_named_axes(usages)
    return usages


def _declared_usage(value: ValueInfoProto, model: Model) -> InputUsage:
    """What an input's declaration says of it, and for floats the range that the model centres on."""
    tensor_type = value.type.tensor_type
    usage = InputUsage(value.name, tensor_type.elem_type, declared_shape(value))
    usage.is_state = value.name in model.states
    usage.axis_names = [dim.dim_param for dim in tensor_type.shape.dim]
    if usage.dtype in FLOATS and usage.dtype != TensorProto.BFLOAT16:
        usage.centring = centring_of(model.scope.tensors[value.name])
    return usage


def _follow_inputs(scope: Scope, usages: list[InputUsage]) -> None:
    """Follows each input through the graph, and notes in its usage what each node that it reaches shows."""
    traces = {scope.tensors[usage.name]: [_Trace(usage, tuple(range(usage.rank)))] for usage in usages}
    for node in scope.all_nodes():
        for position, tensor in enumerate(node.inputs):
            if tensor is None:
                continue
            for trace in traces.get(tensor, traces.get(tensor.origin, [])):
                with contextlib.suppress(NotKnown):
                    _learn(trace, node, position)
                    onward = _trace_after(trace, node, position)
                    if onward:
                        _pass_on(onward, node, traces)


def _pass_on(trace: _Trace, node: Node, traces: dict[Tensor, list[_Trace]]) -> None:
    """Adds the trace to each output of the node, unless that output already has a trace of the same input."""
    for output in node.outputs:
        known = traces.setdefault(output, [])
        if not any(other.usage is trace.usage for other in known):
            known.append(trace)


def _share_named_axes(usages: list[InputUsage]) -> None:
    """Where the graph shows one input's axes of time and of rows, applies that to all axes of the same names."""
    is_name_of_rows: dict[str, bool] = {}
    for usage in usages:
        if usage.is_sequence and usage.time_axis is not None:
            is_name_of_rows.setdefault(usage.name_of(usage.time_axis), False)
            is_name_of_rows.setdefault(usage.name_of(usage.batch_axis), True)
    is_name_of_rows.pop("", None)
    names_of_time = {name for name, counts_rows in is_name_of_rows.items() if not counts_rows}
    for usage in usages:
        usage.is_name_of_rows = is_name_of_rows
        time_axes = [axis for axis in range(len(usage.axis_names)) if usage.name_of(axis) in names_of_time]
        if usage.time_axis is None and usage.is_sequence and time_axes:
            usage.time_axis = time_axes[0]


def _learn(trace: _Trace, node: Node, position: int) -> None:
    """Notes in the trace's usage all that follows from the traced tensor being the node's input at `position`."""
    usage = trace.usage
    if not trace.is_past_test and _decides_by_size(node, position):
        usage.feeds_a_decision = True
    rows = _table_rows(node, position)
    if rows is not None:
        usage.vocabulary = min(rows, usage.vocabulary or rows)
    _learn_role(trace, node, position)
    if trace.same_values:
        _learn_from_test(usage, node, position)
    if usage.time_axis is None:
        usage.time_axis = _time_axis_shown_by(trace, node, position)


def _decides_by_size(node: Node, position: int) -> bool:
    """Whether the node makes a decision from the size of a float operand's values."""
    if not has_trait(node.op, Trait.DECIDES) or node.input(position).dtype not in FLOATS:
        return False
    return node.op != "Cast" or node.outputs[0].dtype not in FLOATS


def _table_rows(node: Node, position: int) -> int | None:
    """The number of different ids that the node takes, if its operand at `position` holds ids to look up."""
    rows = None
    if node.op == "Gather" and position == 1:
        table_shape = node.input(0).shape
        if table_shape:
            rows = table_shape[node.attributes.get("axis", 0)]
    elif node.op == "OneHot" and position == 0:
        rows = node.input(1).integer
    return rows if isinstance(rows, int) else None


def _has_one_value_per_row(usage: InputUsage) -> bool:
    """Whether the input's shape is [], [batch] or [batch, 1]."""
    return usage.sizes is not None and usage.sizes[1:] in ([], [1])


def _learn_role(trace: _Trace, node: Node, position: int) -> None:
    """Recognises lengths, initial states and the switch of a Dropout by the operand that they become."""
    usage = trace.usage
    is_native = node.op in NATIVE_OPS
    takes_lengths = is_native or node.proto.op_type in CUDNN_OPS
    if takes_lengths and position == LENGTHS and _has_one_value_per_row(usage):
        usage.is_lengths = True
    elif is_native and position in (INITIAL_HIDDEN, INITIAL_CELL) and trace.same_values:
        usage.is_stacked_state |= _is_stacked_state(trace)
    elif node.op == "Dropout" and position == _TRAINING_MODE:
        usage.is_training = True


def _learn_from_test(usage: InputUsage, node: Node, position: int) -> None:
    """For a node that gets the input's own values: learns lengths or a padding value from how it tests them."""
    compared_with = None
    if node.op == "Equal" or node.op in ORDERINGS:
        compared_with = node.inputs[1 - position]
    if compared_with and isinstance(compared_with.integer, int):
        usage.landmarks.add(compared_with.integer)
    if _is_used_as_lengths(usage, node, compared_with):
        usage.is_lengths = True
    if node.op == "IsNaN":
        usage.padding = math.nan
    elif usage.padding is None:
        usage.padding = _padding_tested_by(node, compared_with)


def _is_used_as_lengths(usage: InputUsage, node: Node, compared_with: Tensor | None) -> bool:
    """Whether an input with one number for each row goes into a ReverseSequence, or is compared by size."""
    if node.op not in ORDERINGS and node.op != "ReverseSequence":
        return False
    if not _has_one_value_per_row(usage) or usage.dtype == TensorProto.BOOL:
        return False
    # A float that is compared with a constant is a measurement with a threshold.
    has_threshold = usage.dtype in FLOATS and compared_with is not None and compared_with.is_constant
    return not has_threshold


def _padding_tested_by(node: Node, compared_with: Tensor | None) -> float | None:
    """The one value that the node tells from all others: the constant of an Equal, or 0 for a Cast to bool."""
    if node.op == "Equal" and compared_with and isinstance(compared_with.uniform, (int, float)):
        return compared_with.uniform
    if node.op == "Cast" and node.outputs[0].dtype == TensorProto.BOOL:
        return 0
    return None


def _is_stacked_state(trace: _Trace) -> bool:
    """For an input that a native op takes as its state: whether it has the op's own [layers, batch, units]."""
    usage = trace.usage
    if usage.rank != 3:
        return False
    if usage.dynamic_axes:
        return usage.dynamic_axes == [1]
    return trace.axes[1:] == (1, 2)


def _time_axis_shown_by(trace: _Trace, node: Node, position: int) -> int | None:
    """The input's axis of time, if the node is recurrent and goes along an axis that comes from the input."""
    stepped_axis = _stepped_axis(node, position)
    if stepped_axis is None or not trace.axes[stepped_axis:]:
        return None
    input_axis = trace.axes[stepped_axis:][0]
    if input_axis is None:
        return None
    # A layer may also run along a fixed later axis, such as frequency, whose size is no number of steps to go by.
    if input_axis < 2 or input_axis in trace.usage.dynamic_axes:
        return input_axis
    return None


def _stepped_axis(node: Node, position: int) -> int | None:
    """The axis of an operand that a native op, a loop, or a Gather by a loop's counter goes along."""
    if node.op in NATIVE_OPS and position == 0:
        return int(node.attributes.get("layout", 0))
    if node.op == "Gather" and position == 0 and _is_loop_counter(node.input(1)):
        return int(node.attributes.get("axis", 0))
    if node.loop:
        for scanned in node.loop.scanned:
            if scanned.whole is node.inputs[position]:
                return scanned.axis
    return None


def _is_loop_counter(index: Tensor) -> bool:
    """Whether an integer depends on a loop's iteration, which is the one unknown that belongs to no tensor."""
    if index.integer is None:
        return False
    return any(symbol.tensor is None for symbol in symbols_in([index.integer]))


def _trace_after(trace: _Trace, node: Node, position: int) -> _Trace | None:
    """The trace of the node's result, given that of its input at `position`. None if it is not worth following."""
    operand = node.input(position)
    result = node.outputs[0]
    keeps_values = _keeps_values(node, position)
    is_lookup = node.op == "Gather" and position == 1
    # A mask may be made from a sum or a maximum of the features.
    is_summary = operator_of(node.op).rule == "reduction" and operand.dtype in FLOATS and not trace.is_past_test
    if not (keeps_values or is_lookup or is_summary or node.op in ELEMENTWISE):
        return None
    # From an axis of the result to the input's axis that it is.
    input_axes = {}
    for operand_axis, input_axis in enumerate(trace.axes):
        result_axis = keeps_axis(node, position, operand_axis, in_any_order=True)
        input_axes[result_axis] = input_axis
    return _Trace(
        trace.usage,
        axes=tuple(input_axes.get(axis) for axis in range(result.rank or 0)),
        same_values=trace.same_values and keeps_values,
        is_past_test=trace.is_past_test or result.dtype == TensorProto.BOOL,
    )


def _keeps_values(node: Node, position: int) -> bool:
    """Whether the node's result holds the values of its input at `position`. Words count as the ids they stand for."""
    if node.op == "Concat":
        return True
    if node.op in WORD_LOOKUPS:
        return node.input(position).dtype == TensorProto.STRING
    return node.op in KEEPS_VALUES and position == 0
