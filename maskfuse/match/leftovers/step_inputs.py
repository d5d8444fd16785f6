"""Tells the inputs of repeated steps from their states."""

from __future__ import annotations

from maskfuse.graph import layout
from maskfuse.graph.operators import OLD_STATE_READERS
from maskfuse.graph.view import Node, NotKnown, Tensor
from maskfuse.match.leftovers.lineage import Lineage, Multiplied, Weights, affine_nodes, reader_of, union, users_of


def step_inputs(lineage: Lineage, weights: Weights) -> dict[Tensor, list[Node]]:
    """Each step's input, in the order of the steps, with the nodes that read it.

    Empty if there is no telling, or if the inputs are the steps of one sequence already.
    """
    operands = list(lineage.operands(weights))
    inputs: dict[Tensor, list[Node]] = {operand.tensor: [] for operand in _likeliest_inputs(lineage, weights, operands)}
    scopes = {operand.product.scope for operand in operands}
    if not inputs or len(scopes) > 1 or not _need_stacking(list(inputs)):
        return {}
    if len(inputs) == 1:
        # In a single step, nothing feeds back to show that a GRU's candidate has the same input as its gates.
        every_matrix = union(lineage.products.values())
        operands = list(lineage.operands(every_matrix))
    for operand in operands:
        if operand.tensor in inputs:
            inputs[operand.tensor].append(reader_of(operand.product))
    return inputs


def _likeliest_inputs(lineage: Lineage, weights: Weights, operands: list[Multiplied]) -> list[Multiplied]:
    """The operand of each step that is most like its input, in the order of the steps."""
    by_role: dict[object, list[Multiplied]] = {}
    for operand in operands:
        by_role.setdefault(operand.role, []).append(operand)
    # An input is never computed by the layer's own weights.
    candidates = []
    for group in by_role.values():
        if not lineage.upstream(*(operand.tensor for operand in group)) & weights:
            candidates.append(group)
    likeliest = max(candidates, key=_likeness_to_an_input, default=[])
    # The products of the inputs may all be computed first, in any order. The gates cannot.
    return sorted(likeliest, key=_position_of_first_gate)


def _position_of_first_gate(operand: Multiplied) -> int:
    return min(node.position for node in _activations(operand.product))


def _activations(product: Node) -> list[Node]:
    """The first nodes after a product that do more than add or move values. If there are none, the product itself."""
    affine = affine_nodes(product)
    users = [user for node in affine for user in users_of(node)]
    return [user for user in users if user not in affine] or [product]


def _likeness_to_an_input(operands: list[Multiplied]) -> tuple[int, bool, bool, bool]:
    """A sort key for the operands in one role, which is largest for the steps' inputs.

    Every step has an input. In a single step the state comes from outside as well, but a state is as wide as a gate,
    a GRU blends it in, and it is often an input of the model.
    """
    tensor = operands[0].tensor
    gates = [gate for node in _activations(operands[0].product) for gate in node.outputs]
    is_as_wide_as_a_gate = any(gate.dims[-1:] == tensor.dims[-1:] for gate in gates)
    is_blended = any(user.op in OLD_STATE_READERS for user in tensor.users)
    return len(operands), not is_as_wide_as_a_gate, not is_blended, not layout.is_fed(tensor)


def _need_stacking(inputs: list[Tensor]) -> bool:
    """Whether the inputs are matrices of data with one shape, and not yet several steps of one sequence."""
    first = inputs[0]
    shapes = {_fixed_sizes(tensor) for tensor in inputs}
    if len(shapes) > 1 or first.rank != 2 or not first.varies or first.fill is not None:
        return False
    sequences = {_sequence_of(tensor) for tensor in inputs}
    return len(inputs) == 1 or len(sequences) > 1 or None in sequences


def _fixed_sizes(tensor: Tensor) -> tuple[int | None, ...]:
    """A tensor's shape, with None for each dynamic axis."""
    return tuple(size if isinstance(size, int) else None for size in tensor.dims)


def _sequence_of(tensor: Tensor) -> Tensor | None:
    """The sequence that a tensor is one step of, if any."""
    try:
        cut = layout.step_slice_of(layout.before_reshapes(tensor))
    except NotKnown:
        return None
    return cut.sequence if cut and cut.sequence.rank == 3 else None
