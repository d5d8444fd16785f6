"""LSTM, GRU and RNN nodes, so that a target can write them in its own way.

The node's own meaning is kept: a row runs its first `length` steps and emits zeros after them. As in ONNX Runtime, a
row of length 0 has final states of zero.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from maskfuse.graph.protos import NATIVE_OPS
from maskfuse.graph.view import Node, Scope
from maskfuse.ir.recurrence import (
    DEFAULT_ACTIVATIONS,
    NATIVE_FORM,
    Activation,
    Cell,
    Emit,
    LengthMask,
    Output,
    Recurrence,
    Sequence,
    State,
)
from maskfuse.ir.refusal import Refusal
from maskfuse.match.reasons import require_kernel
from maskfuse.match.search import Search
from maskfuse.match.weights import GATE_COUNT, cell_from_rows, weights_of

_DIRECTIONS = {b"forward": [False], b"reverse": [True], b"bidirectional": [False, True]}
# Each activation's defaults for the parameters that it takes. None must be given.
_PARAMETERS: dict[str, tuple[float | None, ...]] = {
    **dict.fromkeys(("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("Affine", "ScaledTanh"), (None, None)),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "Elu": (1.0,),
    "ThresholdedRelu": (1.0,),
}


def searches(scope: Scope) -> Iterator[Search]:
    for node in scope.live_nodes():
        if node.op in NATIVE_OPS:
            yield Search(NATIVE_FORM, node, functools.partial(_match, node))


def _match(node: Node) -> list[Recurrence]:
    x, lengths = node.input(0).origin, node.optional(4)
    directions = _DIRECTIONS.get(node.attributes.get("direction", b"forward"))
    options = [name for name in ("input_forget", "layout") if node.attributes.get(name)]
    if options or "clip" in node.attributes or not directions:
        raise Refusal("operator", f"it has the option {(options or ['clip' if directions else 'direction'])[0]}")
    if not x.shape or x.rank != 3 or (lengths and lengths.rank != 1):
        raise Refusal("shape", "the ranks of its input and its lengths are not known")
    require_kernel(x.dtype)
    steps, batch = x.shape[:2]
    mask = LengthMask(lengths.origin) if lengths and lengths.uniform != steps else None
    forward = Sequence(x, batch_major=False, first=0, reverse=False)
    at_end: Emit = "previous" if mask else "state"

    recurrences = []
    for index, (cell, reverse) in enumerate(zip(_cells(node, len(directions)), directions, strict=True)):
        given = (node.optional(5), node.optional(6))
        hidden, memory = (State(t.origin, (0, index)) if t and t.uniform != 0 else None for t in given)
        if any(state and state.tensor.rank != 3 for state in (hidden, memory)):
            raise Refusal("shape", "the rank of its initial state is not known")
        sequence, *finals = node.outputs
        outputs = [Output(sequence, "sequence", "zero", reverse=reverse, stack_axis=1)]
        outputs += [Output(t, "cell" if at else "step", at_end, stack_axis=0) for at, t in enumerate(finals)]
        recurrences.append(
            Recurrence(
                form=NATIVE_FORM,
                node=node,
                cell=cell,
                dtype=x.dtype,
                input=forward.mirrored(steps) if reverse else forward,
                steps=steps,
                batch=batch,
                mask=mask.mirrored(steps) if mask and reverse else mask,
                initial_hidden=hidden,
                initial_cell=memory,
                outputs=tuple(output for output in outputs if output.tensor.name),
                interior=frozenset(node.outputs),
            )
        )
    return recurrences


def _cells(node: Node, directions: int) -> list[Cell]:
    count, (kernels, recurrents) = GATE_COUNT[node.op], (weights_of(node.input(index)) for index in (1, 2))
    units = recurrents.shape[-1] if recurrents.ndim else 0
    biases = weights_of(given) if (given := node.optional(3)) else np.zeros((directions, 2 * count * units))
    peepholes = weights_of(given) if (given := node.optional(7)) else np.zeros((directions, 3 * units))
    rows = (directions, count * units)
    found = (kernels.shape[:-1], recurrents.shape[:-1], biases.shape, peepholes.shape)
    if not kernels.size or found != (rows, rows, (directions, 2 * count * units), (directions, 3 * units)):
        raise Refusal("malformed", "its weights do not fit one another")
    activations, cells = _activations(node, directions), []
    for kernel, recurrent, bias, peeped in zip(kernels, recurrents, biases, peepholes, strict=True):
        by_gate = (
            kernel.reshape(count, units, -1),
            recurrent.reshape(count, units, units),
            bias.reshape(2, count, units),
        )
        cell = cell_from_rows(node.op, *by_gate, bool(node.attributes.get("linear_before_reset")))
        gates = list(cell.gates)
        if peepholes.any():
            gates[:3] = [replace(gate, peephole=own) for gate, own in zip(gates, np.split(peeped, 3), strict=False)]
        cells.append(replace(cell, gates=tuple(gates), activations=activations))
    return cells


def _activations(node: Node, directions: int) -> tuple[Activation, ...]:
    """The parameters are packed: only an activation that takes one consumes one."""
    usual, spellings = DEFAULT_ACTIVATIONS[node.op], {name.lower().encode(): name for name in _PARAMETERS}
    given = [iter(node.attributes.get(f"activation_{which}", ())) for which in ("alpha", "beta")]
    found = []
    for spelled in node.attributes.get("activations", ()):
        name = spellings.get(spelled.lower(), "")
        parameters = [next(values, default) for values, default in zip(given, _PARAMETERS.get(name, ()), strict=False)]
        # Releases of ONNX Runtime disagree on which parameters belong to which direction of an RNN.
        if not name or None in parameters or (parameters and node.op == "RNN" and directions > 1):
            raise Refusal("activation", "runtimes disagree on what its activations and their parameters mean")
        found.append(Activation(name, *parameters))
    own = tuple(found[: len(usual)]) or usual
    if found and (len(own) != len(usual) or tuple(found) not in (own * directions, own * 2)):
        raise Refusal("activation", "its directions have different activations")
    return own
