"""A forward layer between two ReverseSequence nodes is a backward layer, and only then."""

import pytest
from graphs import build
from onnx import TensorProto, helper
from samples import value
from support import body

from .support import only_block


def between_reversals(before="lengths", after="lengths", also_returns_reversed=False):
    """`before` and `after` name the lengths by which the two nodes reverse."""
    model = build(masking="lengths", emit="zero")
    # As in TensorFlow 1, the Loop does not carry its last output, which would be zero in a short row.
    step = body(model)
    step.output[1].name = step.input[2].name
    graph = model.graph
    graph.input.append(value("other", ["batch"], TensorProto.INT64))
    axes = {"batch_axis": 0, "time_axis": 1}
    graph.node[0].input[0] = "reversed"
    graph.node.insert(0, helper.make_node("ReverseSequence", ["x", before], ["reversed"], **axes))
    graph.node.append(helper.make_node("ReverseSequence", [graph.output[0].name, after], ["restored"], **axes))
    if not also_returns_reversed:
        graph.output.pop()
    graph.output.append(value("restored", [None] * 3))
    return model


def only_layer(model):
    (layer,) = only_block(model).recurrences
    return layer


def test_the_layer_reads_the_first_tensor_backwards():
    source = only_layer(between_reversals()).input
    assert (source.tensor.name, source.reverse) == ("x", True)


@pytest.mark.parametrize("change", [{"before": "other"}, {"after": "other"}, {"also_returns_reversed": True}], ids=str)
def test_the_layer_stays_a_forward_one(change):
    source = only_layer(between_reversals(**change)).input
    assert (source.tensor.node.op, source.reverse) == ("ReverseSequence", False)
