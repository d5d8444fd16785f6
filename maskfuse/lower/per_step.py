"""Writes the layers that follow a sequence step by step, such as Dense and softmax, for the valid steps alone.

source   results --> spread to [batch, steps] --> MatMul --> Add --> Softmax
here     results --> [valid steps] --> MatMul --> Add --> Softmax --> spread to [batch, steps]
"""

from __future__ import annotations

from maskfuse.graph.builder import Builder
from maskfuse.graph.labels import BATCH, STEPS
from maskfuse.graph.respelling import Respeller
from maskfuse.ir.block import BlockOutput


def write_per_step_layers(builder: Builder, output: BlockOutput, rows: str) -> str:
    """Applies the output's per-step layers to a matrix with one step in each row, and returns such a matrix.

    If the output has a narrowing matrix, the rows have been multiplied by it already.
    """
    assert output.per_step
    nodes = output.per_step.nodes
    start = output.narrowing.node.outputs[0] if output.narrowing else output.per_step.source
    # The source's nodes get the rows as the steps of a single sequence.
    speller = Respeller(nodes.tracker, builder, {BATCH.name: 1, STEPS.name: builder.axis_size(rows, 0)})
    speller.names[start] = speller.reshaped(rows, start)
    (result,) = nodes.write(speller, [output.per_step.result])
    batch_axis = 0 if output.batch_major else 1
    return builder.squeeze(result, batch_axis)
