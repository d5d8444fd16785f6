"""Tells the inputs of repeated steps from their states."""

from __future__ import annotations

import contextlib

from maskfuse.graph import layout
from maskfuse.graph.view import Node, NotKnown, Tensor
from maskfuse.match.leftovers.lineage import Lineage, Multiplied, Weights, affine_nodes, reader_of, union


def step_inputs(lineage: Lineage, weights: Weights) -> dict[Tensor, list[Node]]:
    """Each step's input, in the order of the steps, with the nodes that read it.

    Empty if there is no telling, or if they are the steps of one sequence already.
    """
    operands = list(lineage.operands(weights))
    places: dict[object, list[Multiplied]] = {}
    for operand in operands:
        places.setdefault(operand.place, []).append(operand)
    from_outside = [found for found in places.values() if not lineage.upstream(*(o.tensor for o in found)) & weights]
    steps = max(from_outside, key=_likeness_to_an_input, default=[])
    # The products of the inputs may all be computed first, in any order. The gates cannot.
    steps.sort(key=lambda operand: min(node.position for node in _activations(operand.product)))
    inputs: dict[Tensor, list[Node]] = {operand.tensor: [] for operand in steps}
    if not inputs or len({operand.product.scope for operand in operands}) > 1 or not _need_stacking(list(inputs)):
        return {}
    # In a single step, nothing feeds back to show that a GRU's candidate has the same input as its gates.
    for operand in operands if len(inputs) > 1 else lineage.operands(union(lineage.products.values())):
        inputs.get(operand.tensor, []).append(reader_of(operand.product))
    return inputs


def _activations(product: Node) -> list[Node]:
    affine = affine_nodes(product)
    users = [user for node in affine for output in node.outputs for user in output.users]
    return [user for user in users if user not in affine] or [product]


def _likeness_to_an_input(operands: list[Multiplied]) -> tuple[int, bool, bool, bool]:
    """In a single step the state comes from outside as well. It is as wide as a gate, and a GRU blends it in."""
    tensor, product, _ = operands[0]
    widths = [(gate.shape or ())[-1:] for node in _activations(product) for gate in node.outputs]
    is_blended = any(user.op in ("Mul", "Sub", "Where") for user in tensor.users)
    return len(operands), (tensor.shape or ())[-1:] not in widths, not is_blended, not layout.is_fed(tensor)


def _need_stacking(inputs: list[Tensor]) -> bool:
    shapes = {tuple(size if isinstance(size, int) else None for size in tensor.shape or ()) for tensor in inputs}
    if len(shapes) > 1 or inputs[0].rank != 2 or not inputs[0].varies or inputs[0].fill is not None:
        return False
    sequences = {_sequence_of(tensor) for tensor in inputs}
    return len(inputs) == 1 or len(sequences) > 1 or None in sequences


def _sequence_of(tensor: Tensor) -> Tensor | None:
    with contextlib.suppress(NotKnown):
        if (cut := layout.step_slice_of(layout.before_reshapes(tensor))) and cut.sequence.rank == 3:
            return cut.sequence
    return None
