"""Takes out the sorting of rows by length around a packed sequence, so that every tensor has the rows in one order.

That changes no result as long as nothing in between mixes the rows, which the walk goes on to prove.
"""

from __future__ import annotations

from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.sorting import before_casts, is_inverse, sorts_a_vector
from maskfuse.graph.view import Node, Tensor


def without_sorting(model: Model) -> Model:
    """The model without each sorting of rows that is undone again before every output."""
    orders = [node.outputs[1].name for node in model.scope.live_nodes() if node.op == "TopK" and sorts_a_vector(node)]
    for name in orders:
        order = model.scope.tensors.get(name)
        patch = _unsorted(model, order.node) if order and order.node else None
        if patch:
            model = patch.applied_to(model)
    return model


def _unsorted(model: Model, top_k: Node) -> Patch | None:
    """A patch that removes the sorting by a TopK, and the Gathers that apply and undo its order.

    None if sorted rows meet unsorted ones, or if the order or a sorted tensor reaches an output.
    """
    lengths, order = top_k.outputs
    patch = Patch(model.scope)
    patch.define(lengths, top_k.input(0))
    sorted_tensors = {lengths}
    # The order itself, and what is computed from it alone.
    orders = {order}
    for node in model.scope.live_nodes():
        values = [tensor.origin for tensor in node.reads if _has_own_rows(tensor)]
        if node is top_k or not any(map(_has_own_rows, node.outputs)):
            continue
        if node.op == "Gather" and node.input(1).origin in orders:
            data = node.input(0).origin
            index = before_casts(node.input(1))
            if index is order and data not in sorted_tensors:
                sorted_tensors.add(node.outputs[0])
            elif data not in sorted_tensors or not is_inverse(index, order):
                return None
            patch.define(node.outputs[0], data)
        elif not orders.isdisjoint(values):
            orders.update(node.outputs)
        elif not sorted_tensors.isdisjoint(values):
            if not all(tensor in sorted_tensors or _is_alike_for_all_rows(tensor) for tensor in values):
                return None
            sorted_tensors.update(node.outputs)
    outputs = {tensor.origin for tensor in model.scope.outputs}
    return patch if outputs.isdisjoint(sorted_tensors | orders) else None


def _has_own_rows(tensor: Tensor) -> bool:
    """False for a constant, a shape, or a tensor that holds one value throughout."""
    return tensor.varies and tensor.fill is None and tensor.op != "Shape" and not tensor.is_constant


def _is_alike_for_all_rows(tensor: Tensor) -> bool:
    """Whether a tensor holds only symbolic integers, such as sizes, which no sorting of the rows affects."""
    return tensor.symbolic is not None
