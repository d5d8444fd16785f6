"""Native nodes that other runtimes run with wrong numbers. Each gets a guard, which makes those runtimes refuse it.

    B --> LSTM        becomes        B * Hardmax([[1]]) --> LSTM

A guard is a constant 1, made by an operator that the runtime does not have. ONNX Runtime folds it away on loading.
tests/test_elsewhere.py runs each of these.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.native import BIAS, PEEPHOLES, RECURRENT, Native, natives_in
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Tensor
from maskfuse.ir.activations import native_activations
from maskfuse.ir.recurrence import DEFAULT_ACTIVATIONS, Cell
from maskfuse.ir.refusal import Refusal
from maskfuse.lower.steering import saturates

# The operator that each runtime lacks.
_LACKS = {"MNN": "Hardmax", "tract": "MaxUnpool", "OpenCV": "MaxUnpool", "OpenVINO": "Det"}
# The opset that an operator came with, and what stands in for it before that.
_EARLIER = {"Det": (11, "Compress"), "Compress": (9, "MaxRoiPool"), "MaxUnpool": (9, "MaxRoiPool")}
_MISREAD_BY = {
    "activations": ("tract", "MNN"),
    "reset_after=False": ("MNN",),
    "peepholes": ("OpenVINO",),
    "sequence_lens": ("OpenVINO", "OpenCV", "MNN"),
    "direction": ("tract", "MNN"),
    "clip": tuple(_LACKS),
    "input_forget": tuple(_LACKS),
}


def parts_of_cell(cell: Cell, needs_lengths: bool) -> list[str]:
    """Those of its native op that some runtime misreads."""
    has = {
        "activations": cell.activations != DEFAULT_ACTIVATIONS[cell.kind],
        "reset_after=False": cell.kind == "GRU" and cell.reset_bias is None,
        "peepholes": cell.has_peepholes,
        "sequence_lens": needs_lengths,
    }
    return [part for part, is_there in has.items() if is_there]


def parts_of_node(native: Native) -> list[str]:
    node = native.node
    try:
        activations = native_activations(node)
    except Refusal:
        return []  # runtimes disagree on what it means, so there is no meaning to protect
    has = {
        "activations": activations != DEFAULT_ACTIVATIONS[node.op],
        "reset_after=False": node.op == "GRU" and not node.attributes.get("linear_before_reset"),
        "peepholes": bool(node.optional(PEEPHOLES)),
        "sequence_lens": _lengths_matter(native),
        "direction": native.direction == "reverse",
        "clip": "clip" in node.attributes,
        "input_forget": bool(node.attributes.get("input_forget")),
    }
    return [part for part, is_there in has.items() if is_there]


def _runtimes(parts: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(runtime for part in parts for runtime in _MISREAD_BY[part]))


def guard_warnings(parts: Sequence[str], remedy: str) -> list[str]:
    if not parts:
        return []
    return [f"{', '.join(_runtimes(parts))} would misread its {', '.join(parts)}, so a guard stops them; {remedy}"]


def _lengths_matter(native: Native) -> bool:
    """maskfuse passes lengths as a hint, and reads no final state that they decide unless it has to."""
    if not native.lengths or native.lengths.uniform == (native.x.shape or (None,))[0]:
        return False
    reads_cell = any(tensor in tensor.scope.live for tensor in native.node.outputs[2:])
    return not native.node.is_ours or (reads_cell and not saturates(native_activations(native.node)[0]))


def guard_misread_nodes(patch: Patch) -> None:
    builder = patch.builder
    for native in natives_in(patch.scope):
        node = native.node
        position = BIAS if node.optional(BIAS) else RECURRENT
        wanted = {_operator(builder.opset, _LACKS[runtime]) for runtime in _runtimes(parts_of_node(native))}
        if missing := sorted(wanted - set(_operators_behind(node.input(position)))):
            patch.edit(node).input[position] = _guarded(builder, node.input(position).name, native.dtype, missing)


def _operators_behind(weights: Tensor, depth: int = 8) -> Iterator[str]:
    """The view takes a product with 1 for its other factor, so this goes by the nodes themselves."""
    yield weights.op
    for read in weights.node.reads if weights.node and depth else ():
        yield from _operators_behind(read, depth - 1)


def _operator(opset: int, op: str) -> str:
    since, earlier = _EARLIER.get(op, (0, op))
    return op if opset >= since else _operator(opset, earlier)


def _guarded(builder: Builder, weights: str, dtype: int, operators: Collection[str]) -> str:
    one = np.ones((1, 1, 1, 1), np.float32)
    for op in operators:
        made = {
            "Hardmax": lambda: builder.op("Hardmax", one[0, 0]),
            "MaxUnpool": lambda: builder.op("MaxUnpool", one[0], np.zeros((1, 1, 1), np.int64), kernel_shape=[1]),
            "Det": lambda: builder.op("Det", one[0, 0]),
            "Compress": lambda: builder.op("Compress", one[0, 0, 0], np.array([True])),
            "MaxRoiPool": lambda: builder.op("MaxRoiPool", one, np.zeros((1, 5), np.float32), pooled_shape=[1, 1]),
        }[op]()
        weights = builder.op("Mul", weights, builder.cast(builder.flat(made), dtype))
    return weights
