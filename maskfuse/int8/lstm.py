"""Writes an LSTM in int8, for inputs that one scale can serve.

The kernel rounds the inputs of all steps and rows by one scale, and at each step the hidden states of all rows.

    the graph bounds x, and rows start alike        DynamicQuantizeLSTM
    it does not, and the target may branch          If(this batch fits one scale, DynamicQuantizeLSTM, LSTM)
    otherwise                                       the LSTM stays in float32
"""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, TensorProto, helper

from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.native import BIAS, KERNEL, PEEPHOLES, RECURRENT, Native
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import Array
from maskfuse.graph.view import MARK, Tensor
from maskfuse.int8.kernels import LSTM, MAX_GAIN_RATIO, TINY, feature_gains, int8_weights, kernel_node, without_nan
from maskfuse.int8.ranges import Ranges

# The limits keep the rounding of a quiet row to about 3% of the spread of its outputs.
# For a known range: its largest value over a typical one.
_MAX_OVER_TYPICAL = 48
# For a known range and for a batch: its largest value over the largest value of its quietest step.
_MAX_OVER_QUIETEST = 16
# For a batch: the most that one feature may add to a gate.
_MAX_PUSH = 6
# For a batch whose rows start from different states: the least that each step must add to some gate. A fainter row is
# lost in the rounding of the hidden states, once another row's state has brought those near 1.
_MIN_PUSH = 1 / 32
# What a bounded cell gives, with a margin for the rounding of its activations.
_MAX_HIDDEN = 1.001
# A cell state that no gate can turn into an infinity or a NaN.
_MAX_CELL = 1e30


def write_lstm(patch: Patch, native: Native, ranges: Ranges, may_branch: bool) -> None:
    """Replaces an LSTM by the int8 kernel, or by an If between the two, or leaves it as it is. See the table above."""
    builder = patch.builder
    kernel = native.node.input(KERNEL)
    if kernel.value is None or not np.isfinite(kernel.value).all():
        return
    gains = feature_gains(kernel.value)
    if _always_fits(native, gains, ranges):
        results = _in_int8(builder, native, without_nan(builder, native.x), kernel)
    elif may_branch:
        results = _chosen_by_batch(builder, native, gains, ranges.starts_rows_alike(native))
    else:
        return
    for tensor, result in zip(_named_outputs(native), results, strict=True):
        patch.define(tensor, result)


def _always_fits(native: Native, gains: Array, ranges: Ranges) -> bool:
    """Whether the graph proves that one int8 scale serves the LSTM's input and its initial state, for every batch."""
    if not ranges.starts_rows_alike(native):
        return False
    hidden = native.initial[0]
    if hidden:
        of_hidden = ranges.of(hidden)
        if of_hidden is None or of_hidden.largest > _MAX_HIDDEN:
            return False
    if gains.max() > MAX_GAIN_RATIO * np.median(gains):
        return False
    of_x = ranges.of(native.x)
    if of_x is None:
        return False
    return of_x.largest <= min(_MAX_OVER_TYPICAL * of_x.typical, _MAX_OVER_QUIETEST * of_x.quietest)


def _chosen_by_batch(builder: Builder, native: Native, gains: Array, starts_rows_alike: bool) -> list[str]:
    """Writes an If that runs the LSTM in int8 if this batch fits one scale, and otherwise in float32."""
    # The features are multiplied by their gains, and the weights are divided by the same.
    scaled_x = builder.op("Mul", native.x, gains)
    fits = _steps_fit(builder, scaled_x, starts_rows_alike)
    hidden = native.initial[0]
    if hidden:
        largest_hidden = _largest(builder, builder.op("Abs", hidden))
        fits = builder.op("And", fits, builder.op("Less", largest_hidden, _float(_MAX_HIDDEN)))

    fast = builder.nested()
    kernel = fast.op("Div", native.node.input(KERNEL), gains)
    in_int8 = _as_branch(fast, _in_int8(fast, native, scaled_x, kernel))
    exact = builder.nested()
    in_float = _as_branch(exact, _in_float(exact, native))

    results = builder.node("If", [fits], len(in_int8.output), then_branch=in_int8, else_branch=in_float)
    builder.nodes[-1].doc_string = MARK
    return results


def _steps_fit(builder: Builder, scaled_x: str, starts_rows_alike: bool) -> str:
    """Writes a boolean: whether one scale leaves every step enough digits. An infinity or a NaN gives false."""
    op = builder.op
    magnitudes = op("Abs", scaled_x)
    largest = _largest(builder, magnitudes)
    peaks = op("ReduceMax", magnitudes, axes=[2], keepdims=0)
    # A step of zeros is exact at any scale.
    nonzero_peaks = op("Where", op("Greater", peaks, _float(0)), peaks, largest)
    quietest = op("ReduceMin", nonzero_peaks, keepdims=0)
    limit = op("Min", op("Mul", quietest, _float(_MAX_OVER_QUIETEST)), _float(_MAX_PUSH))
    fits = op("Less", largest, op("Add", limit, TINY))
    if starts_rows_alike:
        return fits
    return op("And", fits, op("Greater", quietest, _float(_MIN_PUSH)))


def _largest(builder: Builder, magnitudes: str) -> str:
    """The largest of the magnitudes, as a scalar. It is NaN if any of them is NaN or infinite."""
    total = builder.op("ReduceSum", magnitudes, keepdims=0)
    largest = builder.op("ReduceMax", magnitudes, keepdims=0)
    # ReduceMax alone may skip a NaN, and a sum never does.
    zero_or_nan = builder.op("Sub", total, total)
    return builder.op("Add", largest, zero_or_nan)


def _in_int8(builder: Builder, native: Native, x: str, kernel: Operand) -> list[str]:
    """Writes the int8 kernel's node for an LSTM, with `x` and `kernel` as its X and W. Returns its named outputs."""
    node = native.node
    of_input = int8_weights(builder, builder.op("Transpose", kernel, perm=[0, 2, 1]), rows_axis=1)
    of_hidden = int8_weights(builder, builder.op("Transpose", node.input(RECURRENT), perm=[0, 2, 1]), rows_axis=1)
    inputs: list[Operand] = [x, of_input.steps, of_hidden.steps, node.optional(BIAS) or "", native.lengths or ""]
    inputs += [_finite_state(builder, state) for state in native.initial]
    inputs.append(node.optional(PEEPHOLES) or "")
    inputs += [of_input.scales, of_input.zero_points, of_hidden.scales, of_hidden.zero_points]
    settings = {name: value for name, value in node.attributes.items() if name != "layout"}
    kernel_node(builder, LSTM, inputs, len(node.outputs), **settings)
    written = builder.nodes[-1]
    written.doc_string = node.proto.doc_string
    for position, tensor in enumerate(node.outputs):
        if not tensor.name:
            written.output[position] = ""
    return [name for name in written.output if name]


def _finite_state(builder: Builder, state: Tensor | None) -> Operand:
    """An initial state clipped to finite numbers, with zero for each NaN. The empty name if there is no state.

    A NaN in one row's state would reach the hidden states, which all rows round by one scale.
    """
    if state is None:
        return ""
    if state.uniform == 0:
        return state
    return without_nan(builder, builder.op("Clip", state, min=_float(-_MAX_CELL), max=_float(_MAX_CELL)))


def _in_float(builder: Builder, native: Native) -> list[str]:
    """Copies the float32 LSTM into a branch, and returns the copy's named outputs."""
    inputs: list[Operand | None] = list(native.node.inputs)
    # ONNX Runtime packs a matrix beforehand only if it is stored at most one graph further out. The Reshape is folded
    # into such a copy.
    for position in (KERNEL, RECURRENT):
        inputs[position] = builder.op("Reshape", native.node.input(position), [0, 0, -1])
    return [name for name in builder.copy(native.node, inputs) if name]


def _as_branch(builder: Builder, results: list[str]) -> GraphProto:
    """What the builder has written, as a branch of an If that has these results."""
    return builder.graph([], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results])


def _named_outputs(native: Native) -> list[Tensor]:
    return [tensor for tensor in native.node.outputs if tensor.name]


def _float(value: float) -> Array:
    return np.array(value, np.float32)
