"""Operators that compute values: along which axes each of them mixes elements."""

from __future__ import annotations

from maskfuse.adapt.axes import Axis, Obstacle, require_fixed
from maskfuse.adapt.tracker import Axes, Rule, Tracker, broadcast
from maskfuse.graph.shapes import ELEMENTWISE
from maskfuse.graph.view import Node
from maskfuse.ir.block import ON_EACH_ELEMENT

_ON_EACH_ELEMENT = (
    ELEMENTWISE
    | ON_EACH_ELEMENT
    | {"Mean", "Mod", "Sign", "Floor", "Ceil", "Round", "IsNaN", "IsInf", "Dropout", "Shrink", "BitShift"}
    | {"Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"}
    | {"Celu", "HardSwish", "Mish", "Swish", "ThresholdedRelu", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"}
    | {"com.microsoft.Gelu", "com.microsoft.FastGelu", "com.microsoft.BiasGelu", "ai.onnx.ml.LabelEncoder"}
)
_REDUCTIONS = {"Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare"}


def _on_each_element(tracker: Tracker, node: Node) -> Axes:
    axes = broadcast([tracker.axes(tensor) for tensor in node.reads])
    tracker.keep(node, [tracker.fitted(tensor, axes) if tensor else "" for tensor in node.inputs])
    return axes


def _along_one_axis(tracker: Tracker, node: Node) -> Axes:
    defaults = {"Split": 0, "BatchNormalization": 1, "LRN": 1}
    return tracker.keep_along(node, [node.attributes.get("axis", defaults.get(node.op, -1))])


def _from_axis_on(tracker: Tracker, node: Node) -> Axes:
    default = -1 if node.op.endswith(("LayerNormalization", "RMSNormalization")) else 1
    return tracker.keep_along(node, slice(node.attributes.get("axis", default), None))


def _softmax(tracker: Tracker, node: Node) -> Axes:
    return (_along_one_axis if node.scope.opset >= 13 else _from_axis_on)(tracker, node)


def _requantise(tracker: Tracker, node: Node) -> Axes:
    return tracker.keep_along(node, [] if node.input(1).size == 1 else [node.attributes.get("axis", 1)])


def _cast_like(tracker: Tracker, node: Node) -> Axes:
    tracker.keep(node)
    return tracker.axes(node.input(0))


def _cumulative(tracker: Tracker, node: Node) -> Axes:
    return tracker.keep_along(node, node.integers("axis", 1) or [])


def _reduce(tracker: Tracker, node: Node) -> Axes:
    rank = len(tracker.axes(node.input(0)))
    listed = [node.attributes.get("axis", 0)] if node.op.startswith("Arg") else node.integers("axes", 1)
    everything = [] if node.attributes.get("noop_with_empty_axes") else range(rank)
    reduced = [position % rank for position in listed or everything]
    axes = tracker.keep_along(node, reduced)
    return [axis for position, axis in enumerate(axes) if node.attributes.get("keepdims", 1) or position not in reduced]


def _window(tracker: Tracker, node: Node) -> Axes:
    """A convolution or a pooling may run along time if it sees one step at a time."""
    kernel = node.attributes.get("kernel_shape") or (node.input(1).shape or ())[2:]
    count = len(tracker.axes(node.input(0))) - 2
    strides, pads = node.attributes.get("strides", [1] * count), node.attributes.get("pads", [0] * 2 * count)
    wide = [2 + i for i in range(count) if (kernel[i], strides[i], pads[i], pads[count + i]) != (1, 1, 0, 0)]
    return tracker.keep_along(node, [1, *wide])


def _one_hot(tracker: Tracker, node: Node) -> Axes:
    axes = tracker.keep_along(node, [])
    position = node.attributes.get("axis", -1) % (len(axes) + 1)
    return [*axes[:position], (), *axes[position:]]


def _matmul(tracker: Tracker, node: Node) -> Axes:
    a, b = (tracker.axes(node.input(index)) for index in (0, 1))
    require_fixed([a[-1], b[-2:][0]])
    stacks = broadcast([a[:-2], b[:-2]])
    tracker.keep(node, [tracker.fitted(node.input(index), [*stacks, (), ()]) for index in (0, 1)])
    return [*stacks, *a[-2:-1], *(b[-1:] if len(b) > 1 else [])]


def _gemm(tracker: Tracker, node: Node) -> Axes:
    a, b = (tracker.axes(node.input(i))[:: -1 if node.attributes.get(f"trans{'AB'[i]}") else 1] for i in (0, 1))
    require_fixed([a[1], b[0]])
    axes, offsets = [a[0], b[1]], node.reads[2:]
    if broadcast([axes, *map(tracker.axes, offsets)]) != axes:
        raise Obstacle("has sizes that cannot be followed")
    tracker.keep(node, [*node.proto.input[:2], *(tracker.fitted(tensor, axes) for tensor in offsets)])
    return axes


def _einsum(tracker: Tracker, node: Node) -> Axes:
    operands, arrow, result = node.attributes["equation"].decode().replace(" ", "").partition("->")
    if not arrow:
        raise Obstacle("does not name the axes of its result")

    def letters(term: str, rank: int | None) -> str:
        return term.replace("...", "0123456789"[10 - ((rank or 0) - len(term) + 3) :])

    found: dict[str, set[Axis]] = {}
    for term, tensor in zip(operands.split(","), node.reads, strict=True):
        for letter, axis in zip(letters(term, tensor.rank), tracker.axes(tensor), strict=True):
            found.setdefault(letter, set()).add(axis)
    result = letters(result, node.outputs[0].rank)
    require_fixed([axis for letter, own in found.items() if letter not in result or len(own) > 1 for axis in own])
    tracker.keep(node)
    return [found[letter].pop() for letter in result]


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ON_EACH_ELEMENT, _on_each_element),
    **dict.fromkeys(("Split", "TopK", "LpNormalization", "BatchNormalization", "LRN"), _along_one_axis),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "InstanceNormalization"), _from_axis_on),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _from_axis_on),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _requantise),
    **dict.fromkeys(("ArgMax", "ArgMin", *(f"Reduce{kind}" for kind in _REDUCTIONS)), _reduce),
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _window),
    "CastLike": _cast_like,
    "CumSum": _cumulative,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "OneHot": _one_hot,
}
