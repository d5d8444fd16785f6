"""Passes the states of native ops that take one step each through matrices, where the matcher looks for states.

    LSTM(x, h)        becomes        Unsqueeze(Squeeze(LSTM(x, Unsqueeze(Squeeze(h)))))

That is for `nn.LSTM` and `nn.GRU` when a hand-written loop calls them once for each step. Their states are exported
as [1, batch, units].
"""

from __future__ import annotations

from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.layout import matrix_behind
from maskfuse.graph.native import INITIAL_HIDDEN, Native, is_native_step
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node
from maskfuse.match.leftovers.native_steps import chained_steps


def flatten_native_steps(patch: Patch) -> None:
    """Passes the states of every native op of one step through matrices. It is meant for the body of a loop."""
    for node in patch.scope.live_nodes():
        if is_native_step(node):
            _pass_states_through_matrices(patch, node)


def flatten_chained_steps(patch: Patch) -> None:
    """Passes the states through matrices for the native ops of one step that hand their states on to each other."""
    for chain in chained_steps(patch.scope.live_nodes()):
        for node in filter(is_native_step, chain):
            _pass_states_through_matrices(patch, node)


def _pass_states_through_matrices(patch: Patch, node: Node) -> None:
    """Writes a native op of one step again, with each state that it reads or gives made from a matrix."""
    builder = patch.builder
    initial_states = Native(node).initial
    inputs: list[Operand] = [tensor or "" for tensor in node.inputs]
    for position, state in enumerate(initial_states, INITIAL_HIDDEN):
        if state and not matrix_behind(state, 0):
            inputs[position] = _through_matrix(builder, state)
    _, *final_states = builder.node(node.op, inputs, 1 + len(initial_states), **node.attributes)
    final_states = [_through_matrix(builder, state) for state in final_states]
    # After one step, the sequence holds just the final hidden state.
    sequence = builder.unsqueeze(final_states[0], 0)
    for output, result in zip(node.outputs, [sequence, *final_states], strict=False):
        patch.define(output, result)


def _through_matrix(builder: Builder, state: Operand) -> str:
    """The same [1, batch, units] state, made by way of a [batch, units] matrix."""
    return builder.unsqueeze(builder.squeeze(state, 0), 0)
