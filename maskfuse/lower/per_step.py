"""Writes the layers that follow a sequence step by step, such as Dense and softmax, for the valid steps alone.

source   results --> spread to [batch, steps] --> MatMul --> Add --> Softmax
here     results --> [valid steps] --> MatMul --> Add --> Softmax --> spread to [batch, steps]
"""

from __future__ import annotations

from maskfuse.graph.builder import Builder
from maskfuse.ir.block import ACROSS_FEATURES, BlockOutput


def replay(builder: Builder, output: BlockOutput, rows: str) -> str:
    """From [count, width] to [count, new width]. If the output has a narrowing, the rows are past that already."""
    # The source's nodes expect three axes, and its Reshapes only join and part the first two.
    current = builder.unsqueeze(rows, 0)
    made, narrowing = {output.per_step_input: current}, output.narrowing
    for node in output.per_step:
        if node.op == "Reshape" or (narrowing and node is narrowing.node):
            current = made[node.input(0).origin]
        else:
            inputs = ["" if not t else t.name if t.compute else made[t.origin] for t in node.inputs]
            last_axis = {"axis": 2} if node.op in ACROSS_FEATURES else {}
            current = builder.op(node.op, *inputs, **(node.attributes | last_axis))
        made[node.outputs[0]] = current
    return builder.squeeze(current, 0)
