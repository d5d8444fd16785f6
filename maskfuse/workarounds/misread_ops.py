"""OpenVINO 2026.5, OpenCV 5.1, tract 0.23 and MNN 3.6 run some native ops with wrong numbers.

    x --> LSTM        becomes        x --> Mul --> LSTM
                                     '--> 1 --^

An op that maskfuse writes gets a guard, which makes those runtimes refuse it: the 1 is made by an operator that they
lack. An op of the source stays as it is, and is warned of. tests/targets/test_other_runtimes.py runs each of these.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from maskfuse.graph.guards import guarded, guards_against, guards_on
from maskfuse.graph.native import PEEPHOLES, Native, X, natives_in
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node
from maskfuse.ir.activations import native_activations
from maskfuse.ir.recurrence import DEFAULT_ACTIVATIONS, Cell
from maskfuse.ir.refusal import Refusal
from maskfuse.lower.steering import saturates

SHARED_INPUT = "shared input"
HAS_A_GUARD = "a guard makes those runtimes refuse the model"
_ALL_RUNTIMES = ("MNN", "tract", "OpenCV", "OpenVINO")
# For each part of a native op that not every runtime reads rightly, the runtimes that get it wrong.
_MISREAD_BY = {
    "activations": ("tract", "MNN"),
    "reset_after=False": ("MNN",),
    "peepholes": ("OpenVINO",),
    "sequence_lens": ("OpenVINO", "OpenCV", "MNN"),
    "direction": ("tract", "MNN"),
    "clip": _ALL_RUNTIMES,
    "input_forget": _ALL_RUNTIMES,
    SHARED_INPUT: ("OpenVINO",),
}


def parts_of_cell(cell: Cell, needs_lengths: bool) -> list[str]:
    """The parts of the cell's native op that some runtime misreads."""
    has = {
        "activations": cell.activations != DEFAULT_ACTIVATIONS[cell.kind],
        "reset_after=False": cell.kind == "GRU" and cell.reset_bias is None,
        "peepholes": cell.has_peepholes,
        "sequence_lens": needs_lengths,
    }
    return [part for part, is_there in has.items() if is_there]


def parts_of_node(native: Native) -> list[str]:
    """The parts of a native op in the graph that some runtime misreads."""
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


def _lengths_matter(native: Native) -> bool:
    """Whether the op's results would be wrong in a runtime that ignores `sequence_lens`."""
    if not native.lengths:
        return False
    every_row_is_full = native.x.shape and native.lengths.uniform == native.x.dim(0)
    if every_row_is_full:
        return False
    if not native.node.is_ours:
        return True
    # maskfuse passes lengths as a hint. They decide only a final cell state that steering cannot hold.
    reads_cell = any(tensor in tensor.scope.live for tensor in native.node.outputs[2:])
    return reads_cell and not saturates(native_activations(native.node)[0])


def _runtimes(parts: Sequence[str]) -> list[str]:
    """The runtimes that misread any of these parts."""
    return list(dict.fromkeys(runtime for part in parts for runtime in _MISREAD_BY[part]))


def guard_warnings(parts: Sequence[str], remedy: str) -> list[str]:
    """A warning that says which runtimes misread these parts, and ends with `remedy`. No parts give no warning."""
    if not parts:
        return []
    runtimes = ", ".join(_runtimes(parts))
    return [f"{runtimes} would misread its {', '.join(parts)}; {remedy}"]


def is_guarded(native: Native) -> bool:
    """Whether the op needs guards, and an earlier conversion gave it all of them."""
    needed = guards_against(_runtimes(parts_of_node(native)), native.node.scope.opset)
    return bool(needed) and guards_on(native.x).issuperset(needed)


def guard_misread_nodes(patch: Patch, is_written: Callable[[Node], bool]) -> None:
    """Gives a guard to each native op that maskfuse wrote, as `is_written` says, and that some runtime misreads."""
    builder = patch.builder
    for native in natives_in(patch.scope):
        if not is_written(native.node):
            continue
        operators = guards_against(_runtimes(parts_of_node(native)), builder.opset)
        if operators:
            # Another workaround may have changed the node's input already.
            inputs = patch.edit(native.node).input
            inputs[X] = guarded(builder, inputs[X], native.dtype, operators)
