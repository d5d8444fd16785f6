"""Raw cuDNN nodes, which Keras leaves in an export made on a machine with a GPU.

The parameter blob holds every direction's input and recurrent matrices, one row per unit, and then every
direction's two sets of biases. cuDNN emits zeros at padded steps.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from maskfuse.graph.dims import broadcast
from maskfuse.graph.operators import CUDNN_OPS, MOVES
from maskfuse.graph.protos import Array
from maskfuse.graph.view import Node, Scope, upstream
from maskfuse.ir.recurrence import (
    Activation,
    Cell,
    InitialState,
    Kept,
    LengthMask,
    Output,
    Recurrence,
    Sequence,
    final_states,
)
from maskfuse.ir.refusal import Refusal
from maskfuse.match.lengths import Lengths, Unproved
from maskfuse.match.reasons import require_kernel
from maskfuse.match.search import Finding, Search
from maskfuse.match.weights import cell_from_rows, weights_of

# The native operator, and cuDNN's gates in that operator's order. cuDNN has i, f, c, o and r, z, h.
_MODES = {
    b"lstm": ("LSTM", [0, 3, 1, 2]),
    b"gru": ("GRU", [1, 0, 2]),
    b"rnn_tanh": ("RNN", [0]),
    b"rnn_relu": ("RNN", [0]),
}
_ADVICE = "export the model with use_cudnn=False"
# Keras orders the weights for the build of TensorFlow that traces it. These are the true gates among those that are
# read in NVIDIA's order, for the builds that differ from it.
_OTHER_ORDERS: dict[str, dict[str, tuple[int, ...]]] = {
    "LSTM": {"rocm": (0, 3, 2, 1)},
    "GRU": {"rocm": (1, 0, 2), "apple": (1, 0, 2)},
}
UNKNOWN_ORDER = Refusal(
    "cudnn",
    "the order of a cuDNN node's gates depends on the build of TensorFlow that traced it, which the graph does not "
    "show; name that with --traced-on nvidia|rocm|apple (traced_on=)",
)


def as_traced_on(finding: Finding, build: str | None) -> Finding:
    """A cuDNN layer with its gates in their true order. Any other finding is returned as it is."""
    if isinstance(finding, Kept) or finding.form != "cudnn" or finding.cell.kind not in _OTHER_ORDERS:
        return finding
    if build is None:
        return Kept.despite(finding, UNKNOWN_ORDER)
    gates = finding.gated_cell.gates
    order = _OTHER_ORDERS[finding.cell.kind].get(build, range(len(gates)))
    return replace(finding, cell=replace(finding.gated_cell, gates=tuple(gates[index] for index in order)))


def with_its_mask(finding: Finding, lengths: Lengths) -> Finding:
    """Keras hands cuDNN the sum of a mask, which is wrong unless all padding is at the end. The mask itself is not."""
    if isinstance(finding, Kept) or finding.form != "cudnn":
        return finding
    try:
        # A reversal within the lengths that was not taken into the layer stays, and goes with the lengths.
        is_reversed = not lengths.reversals.keys().isdisjoint(t.node for t in upstream([finding.input.tensor], _moves))
        mask = None if is_reversed else lengths.mask_of(finding)
    except Unproved:
        return finding
    return replace(finding, mask=mask) if mask else finding


def _moves(node: Node) -> bool:
    return node.op in MOVES


def searches(scope: Scope) -> Iterator[Search]:
    for node in scope.live_nodes():
        if node.proto.op_type in CUDNN_OPS:
            yield Search("cudnn", node, functools.partial(_match, node))


def _match(node: Node) -> list[Recurrence]:
    attributes, x, state = node.attributes, node.input(0).origin, node.input(1)
    mode, batch_major = attributes.get("rnn_mode", b"lstm"), not attributes.get("time_major", 1)
    directions = 2 if attributes.get("direction") == b"bidirectional" else 1
    if (
        mode not in _MODES
        or attributes.get("input_mode", b"linear_input") != b"linear_input"
        or attributes.get("num_proj")
    ):
        raise Refusal("cudnn", f"the cuDNN node skips or adds a projection, which no native operator does; {_ADVICE}")
    if x.rank != 3 or not x.shape or state.rank != 3 or not state.shape or not isinstance(state.shape[2], int):
        raise Refusal("shape", f"the sizes of the cuDNN node are not fixed in the graph; {_ADVICE}")
    if state.shape[batch_major] != directions:
        raise Refusal("cudnn", f"the cuDNN node runs several layers at once; {_ADVICE}")
    require_kernel(x.dtype)
    steps, batch = x.shape[batch_major], broadcast(x.shape[not batch_major], state.shape[not batch_major])
    lengths = node.optional(4) if node.proto.op_type == "CudnnRNNV3" else None
    if lengths and lengths.rank != 1:
        raise Refusal("shape", f"the cuDNN node's lengths are not known to be a vector; {_ADVICE}")
    mask = LengthMask(lengths.origin) if lengths and lengths.uniform != steps else None
    forward = Sequence(x, batch_major, first=0, reverse=False)

    recurrences = []
    for direction, cell in enumerate(_cells(mode, weights_of(node.input(3)), state.shape[2], directions)):
        count = len(cell.state_sizes)
        outputs = [Output(node.outputs[0], "sequence", "zero", batch_major, reverse=bool(direction))]
        outputs += final_states(node.outputs[1:][:count], "state", stack_axis=int(batch_major))
        initial = (node.input(1 + index).origin for index in range(count))
        recurrences.append(
            Recurrence(
                form="cudnn",
                node=node,
                cell=cell,
                dtype=x.dtype,
                input=forward.mirrored(steps) if direction else forward,
                steps=steps,
                batch=batch,
                mask=mask and (mask.mirrored(steps) if direction else mask),
                initial=tuple(
                    None if t.uniform == 0 else InitialState(t, (int(batch_major), direction)) for t in initial
                ),
                outputs=tuple(outputs),
                interior=frozenset(node.outputs),
                source_runs=False,
            )
        )
    return recurrences


def _cells(mode: bytes, blob: Array, units: int, directions: int) -> list[Cell]:
    kind, order = _MODES[mode]
    rows = len(order) * units
    inputs, remainder = divmod(blob.size - directions * rows * (units + 2), directions * rows)
    if remainder or inputs < 1:
        raise Refusal("cudnn", f"the cuDNN node's parameters do not have the size that its shapes imply; {_ADVICE}")
    matrices, biases = np.split(blob.reshape(-1), [directions * rows * (inputs + units)])
    cells = []
    for own, bias in zip(np.split(matrices, directions), np.split(biases, directions), strict=True):
        kernels, recurrents = (part.reshape(len(order), units, -1)[order] for part in np.split(own, [rows * inputs]))
        cell = cell_from_rows(
            kind, kernels, recurrents, bias.reshape(2, len(order), units)[:, order], resets_after=True
        )
        cells.append(Cell(kind, cell.gates, (Activation("Relu"),)) if mode == b"rnn_relu" else cell)
    return cells
