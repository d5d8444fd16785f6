"""Finds what a graph still needs once its blocks are rewritten."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from maskfuse.graph.dims import symbols_in
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.graph.walk import walk
from maskfuse.ir.block import Block, BlockOutput


@dataclass(frozen=True)
class Liveness:
    # The tensors that the outputs of the rewritten graph depend on.
    live: set[Tensor]
    # Shape nodes that are answered from known sizes, so that they keep no result of a layer alive.
    measured: list[Node]
    # For each block, the live tensors that the block has to produce.
    needed_outputs: dict[Block, dict[Tensor, BlockOutput]]


def find_liveness(
    scope: Scope,
    blocks: list[Block],
    possible_outputs: Mapping[Tensor, BlockOutput],
    reads: Mapping[Node, list[Tensor]],
) -> Liveness:
    """Walks upstream from the graph's outputs. At a tensor that a block can produce, it jumps to the block's inputs.

    `reads` replaces what a node reads, for a node whose subgraphs are rewritten too.
    """
    block_of = {stage: block for block in blocks for stage in block.stages}
    replaced = _inner_tensors(blocks) | possible_outputs.keys()
    measured: list[Node] = []
    needed_outputs: dict[Block, dict[Tensor, BlockOutput]] = {block: {} for block in blocks}

    def visit(tensor: Tensor) -> list[Tensor]:
        """Notes what will produce a live tensor, and returns the tensors that are needed for that."""
        output = possible_outputs.get(tensor)
        if output:
            block = block_of[output.stage]
            inputs = [] if needed_outputs[block] else block.inputs  # only the block's first output adds them
            needed_outputs[block][tensor] = output
            return [*inputs, *output.constants]
        node = tensor.node
        if node is None or tensor.scope is not scope:
            return []
        if _is_known_shape(tensor) and node.reads[0] in replaced:
            measured.append(node)
            return _tensors_that_give_sizes(tensor)
        return reads.get(node, node.reads)

    live = set(walk(scope.outputs, visit))
    return Liveness(live, measured, needed_outputs)


def _inner_tensors(blocks: list[Block]) -> set[Tensor]:
    """The tensors that the source computes inside the layers, and that the rewrite removes."""
    inner: set[Tensor] = set()
    for block in blocks:
        for recurrence in block.recurrences:
            inner.update(recurrence.interior)
    return inner


def _is_known_shape(tensor: Tensor) -> bool:
    """Whether the tensor is the result of a Shape node, with every size known as a number or a formula."""
    return tensor.op == "Shape" and tensor.elements is not None


def _tensors_that_give_sizes(shape: Tensor) -> list[Tensor]:
    """The tensors that must be measured to work out the sizes that a known shape holds."""
    symbols = symbols_in(shape.listed or [])
    return [symbol.tensor for symbol in symbols if symbol.tensor]
