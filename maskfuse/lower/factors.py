"""Keeps ONNX Runtime from fusing a Transpose into a MatMul of a layer's input, where that goes wrong.

    Transpose --> Cast --> MatMul     can crash the optimiser. In float16, the runtime adds such a Cast itself
    Transpose --> MatMul              fails in release 1.18 if the first axis is empty

The optimiser also moves a Transpose past other nodes to get there. It leaves alone a Reshape, which costs no copy.
"""

from __future__ import annotations

from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import is_at_least
from maskfuse.graph.operators import Trait, has_trait
from maskfuse.graph.view import Node, upstream
from maskfuse.ir.block import Block


def unfused(builder: Builder, sequence: str, width: int) -> str:
    """The same sequence, as a factor for a MatMul."""
    return builder.op("Reshape", sequence, [0, 0, width])


def crashes_as_factor(block: Block) -> bool:
    """Whether a Cast may come between a Transpose and a product of the block's steps."""
    return block.dtype == TensorProto.FLOAT16 or block.input.tensor.origin.op == "Cast"


def fails_as_empty_factor(block: Block) -> bool:
    """Whether the block's input may be empty along its first axis, and may come straight from a Transpose."""
    tensor = block.input.tensor
    if is_at_least((tensor.shape or ())[0], 1):
        return False
    nodes = (each.node for each in upstream([tensor], _lets_transpose_pass) if each.node)
    # The rewrite of another layer may end in a Transpose.
    return any(node.op in ("Transpose", "Loop", "Scan", "LSTM", "GRU", "RNN") for node in nodes)


def _lets_transpose_pass(node: Node) -> bool:
    return not has_trait(node.op, Trait.WEIGHS) and node.op not in ("Gather", "Shape")
