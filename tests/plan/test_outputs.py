"""Which tensors of the source a block is asked to produce."""

import pytest
from graphs import build
from onnx import helper
from samples import value
from support import BOTH

from .support import only_block


def only_output(model, target="generic"):
    (output,) = only_block(model, target).outputs.values()
    return output


def test_only_what_is_read_is_produced():
    assert only_output(build(outputs=("cell",))).part == "state"


def test_a_transpose_behind_the_layer_is_part_of_its_output():
    output = only_output(build())
    assert (output.part, output.batch_major) == ("sequence", True)


def test_the_last_step_needs_no_sequence():
    output = only_output(build(outputs=("last",)))
    assert (output.part, output.is_final) == ("step", True)


@pytest.mark.parametrize("merge", ["Concat", "Add", "Mul"])
def test_the_merge_of_a_pair_is_part_of_its_output(merge):
    output = only_output(build(directions=BOTH, merge=merge, emit="zero"))
    assert (output.merge, len(output.members)) == (merge, 2)


def followed_by(op, **attributes):
    model = build(emit="zero")
    sequence = model.graph.output.pop()
    model.graph.node.append(helper.make_node(op, [sequence.name], ["y"], **attributes))
    model.graph.output.append(value("y", [None] * 3))
    return model


@pytest.mark.parametrize(("axis", "is_per_step"), [(2, True), (1, False), (0, False)], ids=["units", "steps", "rows"])
def test_a_node_behind_the_layer_is_taken_in_only_if_it_treats_each_step_alone(axis, is_per_step):
    output = only_output(followed_by("Softmax", axis=axis), "cpu")
    assert (output.per_step is not None) == is_per_step
