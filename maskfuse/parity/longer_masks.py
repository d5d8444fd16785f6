"""The one kind of input that a result refuses on purpose, though its source takes it.

The two directions of a bidirectional layer read a mask input from opposite ends, so one op can serve both only if the
mask is as long as the data. The result therefore computes `Gather([0], mask steps - data steps)`, which raises if the
mask is longer.
"""

from __future__ import annotations

from collections.abc import Mapping

from maskfuse.graph.dims import Dim, Symbol, evaluate, symbols_in
from maskfuse.graph.model import Model
from maskfuse.graph.protos import Array
from maskfuse.graph.view import Node


def refuses_longer_mask(model: Model, feeds: Mapping[str, Array]) -> bool:
    """Whether the model tests that a mask is no longer than its data, and these inputs fail that test."""
    for node in model.scope.all_nodes():
        surplus = _surplus_tested_by(node)
        if surplus is None:
            continue
        sizes = _input_sizes(surplus, feeds)
        if sizes is not None and evaluate(surplus, sizes) > 0:
            return True
    return False


def _surplus_tested_by(node: Node) -> Dim | None:
    """If the node is `Gather([0], n)` with a dynamic `n`: that `n`, the steps by which the mask is longer."""
    if node.op != "Gather" or node.input(0).shape != (1,) or node.input(0).uniform != 0:
        return None
    index = node.input(1).integer
    return None if isinstance(index, int) else index


def _input_sizes(dim: Dim, feeds: Mapping[str, Array]) -> dict[Symbol, int] | None:
    """The value of each unknown in `dim`, if all of them are sizes of inputs. Otherwise None."""
    sizes = {}
    for symbol in symbols_in([dim]):
        if symbol.tensor is None or symbol.axis is None or symbol.tensor.name not in feeds:
            return None
        sizes[symbol] = feeds[symbol.tensor.name].shape[symbol.axis]
    return sizes
