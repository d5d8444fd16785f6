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
from maskfuse.graph.view import Node, Scope, Tensor, upstream
from maskfuse.ir.recurrence import Activation, Cell, Kept, Output, Recurrence, Sequence, final_states
from maskfuse.ir.refusal import Refusal
from maskfuse.match.inputs import mask_of_lengths, stacked_state
from maskfuse.match.lengths import Lengths, Unproved
from maskfuse.match.reasons import require_kernel
from maskfuse.match.search import Finding, Search
from maskfuse.match.weights import cell_from_rows, weights_of

# The positions of a cuDNN node's inputs. An LSTM's cell state follows the hidden state.
_X = 0
_HIDDEN_STATE = 1
_PARAMETERS = 3
_LENGTHS = 4

# The native operator, and cuDNN's gates in that operator's order. cuDNN has i, f, c, o and r, z, h.
_MODES = {
    b"lstm": ("LSTM", [0, 3, 1, 2]),
    b"gru": ("GRU", [1, 0, 2]),
    b"rnn_tanh": ("RNN", [0]),
    b"rnn_relu": ("RNN", [0]),
}
_ADVICE = "export the model with use_cudnn=False"
# Keras orders the weights for the build of TensorFlow that traces it. The gates are first read in NVIDIA's order.
# For each build that differs from that, these are the places among them of the operator's true gates.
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
    cell = finding.gated_cell
    order = _OTHER_ORDERS[cell.kind].get(build, range(len(cell.gates)))
    gates = tuple(cell.gates[index] for index in order)
    return replace(finding, cell=replace(cell, gates=gates))


def with_its_mask(finding: Finding, lengths: Lengths) -> Finding:
    """A cuDNN layer with the mask in place of the lengths that count it. Any other finding is returned as it is.

    Keras hands cuDNN the sum of a mask, which is wrong unless all padding is at the end. The mask is always right.
    """
    if isinstance(finding, Kept) or finding.form != "cudnn":
        return finding
    try:
        # A reversal within the lengths that was not taken into the layer stays, and goes with the lengths.
        sources = upstream([finding.input.tensor], lambda node: node.op in MOVES)
        if any(tensor.node in lengths.reversals for tensor in sources):
            return finding
        mask = lengths.mask_of(finding)
    except Unproved:
        return finding
    return replace(finding, mask=mask) if mask else finding


def searches(scope: Scope) -> Iterator[Search]:
    """A search for each cuDNN node."""
    for node in scope.live_nodes():
        if node.proto.op_type in CUDNN_OPS:
            yield Search("cudnn", node, functools.partial(_match, node))


def _match(node: Node) -> list[Recurrence]:
    """A recurrence for each direction of a cuDNN node."""
    x = node.input(_X).origin
    state = node.input(_HIDDEN_STATE)
    mode = _plain_mode(node)
    if x.rank != 3 or state.rank != 3 or not isinstance(state.dim(2), int):
        raise Refusal("shape", f"the sizes of the cuDNN node are not fixed in the graph; {_ADVICE}")
    forward = Sequence(x, batch_major=not node.attributes.get("time_major", 1), first=0, reverse=False)
    directions = 2 if node.attributes.get("direction") == b"bidirectional" else 1
    # A state has its layers and directions on the axis where the input has its steps.
    if state.dim(forward.steps_axis) != directions:
        raise Refusal("cudnn", f"the cuDNN node runs several layers at once; {_ADVICE}")
    require_kernel(x.dtype)
    lengths = node.optional(_LENGTHS) if node.proto.op_type == "CudnnRNNV3" else None
    if lengths and lengths.rank != 1:
        raise Refusal("shape", f"the cuDNN node's lengths are not known to be a vector; {_ADVICE}")
    units = state.dim(2)
    assert isinstance(units, int)
    cells = _cells(mode, weights_of(node.input(_PARAMETERS)), units, directions)
    return [_direction(node, forward, lengths, cell, index) for index, cell in enumerate(cells)]


def _plain_mode(node: Node) -> bytes:
    """The node's kind of cell. Raises unless that is a known one, with an input product and no output projection."""
    mode: bytes = node.attributes.get("rnn_mode", b"lstm")
    multiplies_input = node.attributes.get("input_mode", b"linear_input") == b"linear_input"
    if mode not in _MODES or not multiplies_input or node.attributes.get("num_proj"):
        raise Refusal("cudnn", f"the cuDNN node skips or adds a projection, which no native operator does; {_ADVICE}")
    return mode


def _direction(node: Node, forward: Sequence, lengths: Tensor | None, cell: Cell, index: int) -> Recurrence:
    """The recurrence of the node's forward direction, or with index 1 of its backward one."""
    reverse = index == 1
    steps = forward.length
    stack_axis = forward.steps_axis
    state_count = len(cell.state_sizes)
    states = [node.input(_HIDDEN_STATE + offset).origin for offset in range(state_count)]
    sequence, *finals = node.outputs
    outputs = [Output(sequence, "sequence", "zero", forward.batch_major, reverse=reverse)]
    outputs += final_states(finals[:state_count], "state", stack_axis)
    return Recurrence(
        form="cudnn",
        node=node,
        cell=cell,
        dtype=forward.tensor.dtype,
        input=forward.mirrored(steps) if reverse else forward,
        steps=steps,
        batch=broadcast(forward.batch, node.input(_HIDDEN_STATE).dim(forward.batch_axis)),
        mask=mask_of_lengths(lengths, steps, reverse),
        initial=tuple(stacked_state(state, stack_axis, direction=index) for state in states),
        outputs=tuple(outputs),
        interior=frozenset(node.outputs),
        source_runs=False,
    )


def _cells(mode: bytes, blob: Array, units: int, directions: int) -> list[Cell]:
    """Cuts the parameter blob into the cell of each direction."""
    kind, order = _MODES[mode]
    gates = len(order)
    # Each row holds a weight for each input and for each unit, and has two biases.
    rows = directions * gates * units
    inputs, remainder = divmod(blob.size - rows * (units + 2), rows)
    if remainder or inputs < 1:
        raise Refusal("cudnn", f"the cuDNN node's parameters do not have the size that its shapes imply; {_ADVICE}")
    all_matrices, all_biases = np.split(blob.reshape(-1), [rows * (inputs + units)])
    cells = []
    for matrices, biases in zip(np.split(all_matrices, directions), np.split(all_biases, directions), strict=True):
        kernels, recurrents = np.split(matrices, [gates * units * inputs])
        cell = cell_from_rows(
            kind,
            kernels.reshape(gates, units, inputs)[order],
            recurrents.reshape(gates, units, units)[order],
            biases.reshape(2, gates, units)[:, order],
            resets_after=True,
        )
        if mode == b"rnn_relu":
            cell = replace(cell, activations=(Activation("Relu"),))
        cells.append(cell)
    return cells
