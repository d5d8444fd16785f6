"""How each operator carries the steps and the batch, and its spelling for any number of them.

A rule writes the node and returns the axes of its outputs, or raises an Obstacle.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from maskfuse.adapt.axes import ACROSS_TIME, BATCH, STEPS, Axis, Factor, Flow, Free, Obstacle, regrouped, require_fixed
from maskfuse.adapt.draft import Draft
from maskfuse.graph.builder import END, Operand
from maskfuse.graph.dims import Dim, Symbol, size_symbols
from maskfuse.graph.fold import python_slice, slice_ranges
from maskfuse.graph.layout import layout_change_of
from maskfuse.graph.protos import copy_without
from maskfuse.graph.shapes import ELEMENTWISE, ENDLESS, takes_all
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.block import ON_EACH_ELEMENT

Axes = Sequence[Axis]

_ON_EACH_ELEMENT = (
    ELEMENTWISE
    | ON_EACH_ELEMENT
    | {"Mean", "Mod", "Sign", "Floor", "Ceil", "Round", "IsNaN", "IsInf", "Dropout", "Shrink", "BitShift"}
    | {"Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"}
    | {"Celu", "HardSwish", "Mish", "Swish", "ThresholdedRelu", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"}
    | {"com.microsoft.Gelu", "com.microsoft.FastGelu", "com.microsoft.BiasGelu", "ai.onnx.ml.LabelEncoder"}
)
_REDUCTIONS = {"Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare"}


@dataclass
class Tracker:
    draft: Draft
    # The free sizes as the source has them, and the axis of an input to read each from.
    sizes: dict[Free, Dim] = field(default_factory=dict)
    measures: dict[Free, tuple[str, int]] = field(default_factory=dict)
    known: dict[Tensor, Flow | Obstacle] = field(default_factory=dict)
    symbols: dict[Symbol, Axis] = field(default_factory=dict)

    def record(self, tensor: Tensor, flow: Flow) -> None:
        self.known[tensor] = flow
        for axis, dim in zip(flow.axes, tensor.shape or (), strict=False):
            for symbol in size_symbols(dim) if axis else ():
                self.symbols.setdefault(symbol, axis)

    def flow(self, tensor: Tensor) -> Flow:
        """Raises what stands in the way of the tensor."""
        found = self.known.get(tensor, Flow())
        if isinstance(found, Obstacle):
            raise found
        return found

    def axes(self, tensor: Tensor) -> list[Axis]:
        axes = self.flow(tensor).axes
        if not axes and tensor.rank is None:
            raise Obstacle("reads a tensor whose rank is not known")
        return list(axes or [()] * (tensor.rank or 0))

    def axis_of(self, dim: Dim) -> Axis:
        return next((self.symbols[symbol] for symbol in size_symbols(dim) if symbol in self.symbols), ())

    def size(self, axis: Axis) -> Operand:
        builder = self.draft.builder
        parts = (builder.axis_size(*self.measures[f]) if isinstance(f, Free) else builder.sizes(f) for f in axis)
        return functools.reduce(functools.partial(builder.op, "Mul"), parts)

    def keep(self, node: Node, inputs: Sequence[str] = ()) -> None:
        """With its first inputs replaced, if any are given."""
        for tensor in node.reads:
            self.flow(tensor)
        proto = copy_without(node.proto)
        proto.input[: len(inputs)] = inputs
        self.draft.keep(proto)

    def fitted(self, tensor: Tensor, axes: Axes, expand: bool = False) -> str:
        """An operand of a result with these axes. Where it has one of the source's sizes, all slices must be alike."""
        builder, name, own = self.draft.builder, tensor.name, self.axes(tensor)
        wanted = axes[len(axes) - len(own) :]
        missing = [position for position, axis in enumerate(wanted) if axis and not own[position]]
        for position in missing:
            if (tensor.shape or ())[position] != 1:
                if not _is_even(tensor, position):
                    what = "step" if STEPS in wanted[position] else "row"
                    raise Obstacle(f"reads {tensor.name!r}, which has a value for each {what} of a fixed number")
                name = builder.slice(name, [0], [1], [position])
        if expand and missing:
            sizes = [self.size(axis) if position in missing else [1] for position, axis in enumerate(wanted)]
            return builder.op("Expand", name, builder.concat(sizes, 0))
        return name


def _is_even(tensor: Tensor, axis: int) -> bool:
    tensor = tensor.origin
    if tensor.value is not None:
        return bool((tensor.value == tensor.value.take([0], axis)).all())
    if tensor.node and tensor.op in ("Expand", "Tile") and (shape := tensor.node.input(0).shape) is not None:
        return ((1,) * ((tensor.rank or 0) - len(shape)) + shape)[axis] == 1
    return tensor.fill is not None


def _broadcast(operands: Sequence[Axes]) -> list[Axis]:
    axes = []
    for meeting in itertools.zip_longest(*(own[::-1] for own in operands), fillvalue=()):
        distinct = list(dict.fromkeys(filter(None, meeting)))
        require_fixed(distinct if len(distinct) > 1 else [])
        axes.append(distinct[0] if distinct else ())
    return axes[::-1]


def _on_each_element(tracker: Tracker, node: Node) -> Axes:
    axes = _broadcast([tracker.axes(tensor) for tensor in node.reads])
    tracker.keep(node, [tracker.fitted(tensor, axes) if tensor else "" for tensor in node.inputs])
    return axes


def _kept_along(tracker: Tracker, node: Node, mixed: slice | Sequence[int]) -> list[Axis]:
    """Keeps a node that mixes its first operand along some axes, and whose other operands are settings."""
    axes = tracker.axes(node.input(0))
    require_fixed(axes[mixed] if isinstance(mixed, slice) else [axes[position] for position in mixed])
    for tensor in node.reads[1:]:
        require_fixed(tracker.flow(tensor).axes)
    tracker.keep(node)
    return axes


def _along_one_axis(tracker: Tracker, node: Node) -> Axes:
    defaults = {"Split": 0, "BatchNormalization": 1, "LRN": 1}
    return _kept_along(tracker, node, [node.attributes.get("axis", defaults.get(node.op, -1))])


def _from_axis_on(tracker: Tracker, node: Node) -> Axes:
    default = -1 if node.op.endswith(("LayerNormalization", "RMSNormalization")) else 1
    return _kept_along(tracker, node, slice(node.attributes.get("axis", default), None))


def _softmax(tracker: Tracker, node: Node) -> Axes:
    return (_along_one_axis if node.scope.opset >= 13 else _from_axis_on)(tracker, node)


def _requantise(tracker: Tracker, node: Node) -> Axes:
    return _kept_along(tracker, node, [] if node.input(1).size == 1 else [node.attributes.get("axis", 1)])


def _cast_like(tracker: Tracker, node: Node) -> Axes:
    tracker.keep(node)
    return tracker.axes(node.input(0))


def _cumulative(tracker: Tracker, node: Node) -> Axes:
    return _kept_along(tracker, node, node.integers("axis", 1) or [])


def _reduce(tracker: Tracker, node: Node) -> Axes:
    rank = len(tracker.axes(node.input(0)))
    listed = [node.attributes.get("axis", 0)] if node.op.startswith("Arg") else node.integers("axes", 1)
    everything = [] if node.attributes.get("noop_with_empty_axes") else range(rank)
    reduced = [position % rank for position in listed or everything]
    axes = _kept_along(tracker, node, reduced)
    return [axis for position, axis in enumerate(axes) if node.attributes.get("keepdims", 1) or position not in reduced]


def _window(tracker: Tracker, node: Node) -> Axes:
    """A convolution or a pooling may run along time if it sees one step at a time."""
    kernel = node.attributes.get("kernel_shape") or (node.input(1).shape or ())[2:]
    count = len(tracker.axes(node.input(0))) - 2
    strides, pads = node.attributes.get("strides", [1] * count), node.attributes.get("pads", [0] * 2 * count)
    wide = [2 + i for i in range(count) if (kernel[i], strides[i], pads[i], pads[count + i]) != (1, 1, 0, 0)]
    return _kept_along(tracker, node, [1, *wide])


def _pad(tracker: Tracker, node: Node) -> Axes:
    pads = node.integers("pads", 1) or []
    padded = node.integers("axes", 3) or range(len(pads) // 2)
    return _kept_along(tracker, node, [axis for i, axis in enumerate(padded) if pads[i] or pads[len(padded) + i]])


def _one_hot(tracker: Tracker, node: Node) -> Axes:
    axes = _kept_along(tracker, node, [])
    position = node.attributes.get("axis", -1) % (len(axes) + 1)
    return [*axes[:position], (), *axes[position:]]


def _transpose(tracker: Tracker, node: Node) -> Axes:
    axes = _kept_along(tracker, node, [])
    return [axes[position] for position in node.attributes.get("perm", range(len(axes))[::-1])]


def _matmul(tracker: Tracker, node: Node) -> Axes:
    a, b = (tracker.axes(node.input(index)) for index in (0, 1))
    require_fixed([a[-1], b[-2:][0]])
    stacks = _broadcast([a[:-2], b[:-2]])
    tracker.keep(node, [tracker.fitted(node.input(index), [*stacks, (), ()]) for index in (0, 1)])
    return [*stacks, *a[-2:-1], *(b[-1:] if len(b) > 1 else [])]


def _gemm(tracker: Tracker, node: Node) -> Axes:
    a, b = (tracker.axes(node.input(i))[:: -1 if node.attributes.get(f"trans{'AB'[i]}") else 1] for i in (0, 1))
    require_fixed([a[1], b[0]])
    axes, offsets = [a[0], b[1]], node.reads[2:]
    if _broadcast([axes, *map(tracker.axes, offsets)]) != axes:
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


def _concat(tracker: Tracker, node: Node) -> Axes:
    axes = _broadcast([tracker.axes(tensor) for tensor in node.reads])
    require_fixed([axes[node.attributes["axis"]]])
    tracker.keep(node, [tracker.fitted(tensor, axes, expand=True) for tensor in node.reads])
    return axes


def _is_last_step(tracker: Tracker, position: Dim | None) -> bool:
    return position is not None and (position == -1 or _is_all_steps(tracker, position + 1))


def _is_all_steps(tracker: Tracker, count: Dim) -> bool:
    return count == tracker.sizes[STEPS] or tracker.axis_of(count) == (STEPS,)


def _gather(tracker: Tracker, node: Node) -> Axes:
    data, index = node.reads
    axes = tracker.axes(data)
    position = node.attributes.get("axis", 0) % len(axes)
    if axes[position] == (STEPS,) and _is_last_step(tracker, index.integer):
        last = np.full(index.shape or (), -1, np.int64)
        tracker.draft.define(node.outputs[0], tracker.draft.builder.op("Gather", data.name, last, axis=position))
        return [*axes[:position], *[()] * last.ndim, *axes[position + 1 :]]
    require_fixed([axes[position]])
    tracker.keep(node)
    return [*axes[:position], *tracker.axes(index), *axes[position + 1 :]]


def _slice(tracker: Tracker, node: Node) -> Axes:
    data, ranges = node.input(0), slice_ranges(node)
    axes, result, builder = tracker.axes(data), data.name, tracker.draft.builder
    if not any(axes[position] for position in ranges):
        return _kept_along(tracker, node, [])
    for position, (start, end, step) in ranges.items():
        size = (data.shape or ())[position]
        to_end = end == size or (isinstance(end, int) and end >= (size if isinstance(size, int) else ENDLESS))
        if step == 1 and takes_all(size, start, end, step):
            continue
        if axes[position] == (STEPS,) and step == 1 and _is_last_step(tracker, start) and to_end:
            result, axes[position] = builder.slice(result, [-1], [END], [position]), ()
            continue
        require_fixed([axes[position]])
        if not all(isinstance(bound, int) for bound in (size, start, end, step)):
            raise Obstacle("has sizes that cannot be followed")
        result = builder.op("Gather", result, np.arange(size)[python_slice(size, start, end, step)], axis=position)
    tracker.draft.define(node.outputs[0], result)
    return axes


def _unsqueeze(tracker: Tracker, node: Node) -> Axes:
    axes, added = _kept_along(tracker, node, []), node.integers("axes", 1) or []
    for position in sorted(position % (len(axes) + len(added)) for position in added):
        axes.insert(position, ())
    return axes


def _squeeze(tracker: Tracker, node: Node) -> Axes:
    axes = tracker.axes(node.input(0))
    dropped = [position % len(axes) for position in node.integers("axes", 1) or []]
    if [axes[position] for position in dropped] == [(STEPS,)]:  # the only step of a window is its last
        last = tracker.draft.builder.op("Gather", node.input(0).name, -1, axis=dropped[0])
        tracker.draft.define(node.outputs[0], last)
    elif not dropped or any(axes[position] for position in dropped):
        return _reshape(tracker, node)
    else:
        tracker.keep(node)
    return [axis for position, axis in enumerate(axes) if position not in dropped]


def _reshape(tracker: Tracker, node: Node) -> Axes:
    """The new shape is written from what each axis holds, so sizes that the exporter baked in are gone."""
    data, result, builder = node.input(0), node.outputs[0], tracker.draft.builder
    before = tracker.axes(data)
    if data.shape is None or result.shape is None:
        raise Obstacle("has sizes that cannot be followed")
    if (change := layout_change_of(result)) and change.swaps and data.rank == result.rank and all(before[:2]):
        tracker.draft.define(result, builder.swap(data.name, len(before)))
        return [before[1], before[0], *before[2:]]
    factors = [factor for axis, size in zip(before, data.shape, strict=True) for factor in axis or (size,)]
    target = [size if isinstance(size, int) else tracker.axis_of(size) or None for size in result.shape]
    groups = regrouped(factors, target, tracker.sizes)
    if len(groups) > 1 and STEPS in groups[-1] and {*groups[-1]} - {STEPS, BATCH} and factors[-1] is not STEPS:
        raise Obstacle("flattens the steps into features")
    products = [position for position, group in enumerate(groups) if len(group) > 1 and not _is_number(group)]
    sizes = [
        [-1] if products == [position] else [_number(group)] if _is_number(group) else tracker.size(group)
        for position, group in enumerate(groups)
    ]
    tracker.draft.define(result, builder.op("Reshape", data.name, builder.concat(sizes, 0) if sizes else []))
    return [group if any(isinstance(factor, Free) for factor in group) else () for group in groups]


def _is_number(group: Sequence[Factor]) -> bool:
    return all(isinstance(factor, int) for factor in group)


def _number(group: Sequence[Factor]) -> int:
    return math.prod(factor for factor in group if isinstance(factor, int))


def _repeat(tracker: Tracker, node: Node) -> Axes:
    """Expand, Tile and ConstantOfShape, which may repeat something for every step or row."""
    result, builder = node.outputs[0], tracker.draft.builder
    data = None if node.op == "ConstantOfShape" else node.input(0)
    if result.shape is None or (data and data.shape is None):
        raise Obstacle("has sizes that cannot be followed")
    added = len(result.shape) - ((data.rank or 0) if data else 0)
    axes = [*[()] * added, *(tracker.axes(data) if data else [])]
    before = (1,) * added + ((data.shape or ()) if data else ())
    counts: list[Operand] = []
    for position, (old, new) in enumerate(zip(before, result.shape, strict=True)):
        if old == new or (node.op == "Expand" and old != 1):
            counts.append([1])
        elif axes[position]:
            require_fixed([axes[position]])
        elif isinstance(old, int) and isinstance(new, int):
            counts.append([new // old])
        elif old == 1 and tracker.axis_of(new):
            axes[position] = tracker.axis_of(new)
            counts.append(tracker.size(axes[position]))
        else:
            raise Obstacle("has sizes that cannot be followed")
    proto = copy_without(node.proto)
    proto.input[-1] = builder.concat(counts, 0) if counts else builder.name([])
    tracker.draft.keep(proto)
    return axes


def unknown(tracker: Tracker, node: Node) -> Axes:
    if not any(tracker.flow(tensor).has_steps for tensor in node.reads):
        raise Obstacle("is not known to treat each row alone")
    mixes = "Pool" in node.op or "Conv" in node.op or "Attention" in node.op or node.op == "ReverseSequence"
    raise Obstacle(ACROSS_TIME if mixes else "is not known to treat each step alone")


REPEATS = ("Expand", "Tile", "ConstantOfShape")
RULES: dict[str, Callable[[Tracker, Node], Axes]] = {
    **dict.fromkeys(_ON_EACH_ELEMENT, _on_each_element),
    **dict.fromkeys(("Split", "TopK", "LpNormalization", "BatchNormalization", "LRN"), _along_one_axis),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "InstanceNormalization"), _from_axis_on),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _from_axis_on),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _requantise),
    **dict.fromkeys(("ArgMax", "ArgMin", *(f"Reduce{kind}" for kind in _REDUCTIONS)), _reduce),
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _window),
    **dict.fromkeys(("Reshape", "Flatten"), _reshape),
    **dict.fromkeys(REPEATS, _repeat),
    "CastLike": _cast_like,
    "Concat": _concat,
    "CumSum": _cumulative,
    "Einsum": _einsum,
    "Gather": _gather,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
