"""OpenVINO 2026.5 rounds float token ids on a processor that has bfloat16, and then looks up the wrong rows.

    ids --> Cast to int --> ... --> output        becomes        ids --> Cast to int --> ... --> Mul --> output
                                                                                     '--> 1 -------^

By default it computes in bfloat16, but for the nodes that reach an output without passing a matrix product, a
convolution or a recurrent op. A hidden 1 gives the Cast such a path, and changes no value.
"""

from __future__ import annotations

from collections.abc import Iterator

from maskfuse.graph.guards import hidden_one, narrowest_output
from maskfuse.graph.model import Model
from maskfuse.graph.operators import SHAPE_READERS, Trait, has_trait
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS, INDEX_TYPES
from maskfuse.graph.view import Node, Scope, Tensor, upstream

# bfloat16 holds every whole number up to this.
_LARGEST_EXACT_ID = 256
# Before this opset, Less takes no integers.
_FIRST_OPSET = 9


def with_exact_ids(model: Model) -> Model:
    """The model with one output multiplied by a 1 that is computed from the ids, for all ids that come as floats."""
    scope = model.scope
    all_ids = list(_ids_cast_from_floats(scope))
    if not all_ids or model.opset < _FIRST_OPSET:
        return model
    # An output from which the ids are computed cannot depend on them.
    before_ids = set(upstream(all_ids))
    output = narrowest_output(tensor for tensor in scope.outputs if tensor.origin not in before_ids)
    if output is None:
        return model
    patch = Patch(scope)
    builder = patch.builder
    value = patch.former(output)
    for ids in all_ids:
        # A sum has one element even for an empty batch.
        total = builder.op("ReduceSum", builder.flat(ids.name))
        if output.rank == 0:
            total = builder.squeeze(total, 0)
        value = builder.op("Mul", value, hidden_one(builder, total, output.dtype))
    patch.define(output, value)
    return patch.applied_to(model)


def _ids_cast_from_floats(scope: Scope) -> Iterator[Tensor]:
    """The results of the Casts from floats that lead to a lookup in a large table."""
    candidates = [_index_of_large_table(node) for node in scope.live_nodes()]
    indices = [index for index in candidates if index]
    for tensor in upstream(indices, _makes_integers_of_integers):
        is_cast_from_float = tensor.node is not None and tensor.op == "Cast" and tensor.node.input(0).dtype in FLOATS
        if is_cast_from_float and tensor.dtype in INDEX_TYPES and tensor.varies and not tensor.symbolic:
            yield tensor


def _index_of_large_table(node: Node) -> Tensor | None:
    """The index of a Gather or OneHot whose table has more rows than bfloat16 can count. Otherwise None."""
    if node.op == "Gather" and not node.input(0).varies:
        sizes = node.input(0).shape
        rows = sizes[node.attributes.get("axis", 0)] if sizes else None
        index = node.input(1)
    elif node.op == "OneHot":
        rows = node.input(1).integer
        index = node.input(0)
    else:
        return None
    is_small = isinstance(rows, int) and rows - 1 <= _LARGEST_EXACT_ID
    return None if is_small else index


def _makes_integers_of_integers(node: Node) -> bool:
    """Whether integer ids may pass through the node. A size, or what a comparison gives, is no id."""
    if node.op in SHAPE_READERS or has_trait(node.op, Trait.BOOLEAN):
        return False
    return not any(tensor.dtype in FLOATS for tensor in node.reads)
