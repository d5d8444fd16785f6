"""Which layers become one pair, and which become one stack."""

import pytest
from graphs import build, side_by_side
from natives import UNITS, Sketch
from onnx import TensorProto
from support import BOTH

from .support import only_block, planned


def grouping(model, target="generic"):
    """For each block, the number of directions in each of its stages."""
    return [[len(stage.recurrences) for stage in block.stages] for block in planned(model, target).blocks]


def test_two_directions_are_a_pair_with_the_forward_one_first():
    (stage,) = only_block(build(directions=("backward", "forward"))).stages
    assert [layer.input.reverse for layer in stage.recurrences] == [False, True]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, [[2]]),
        ({"directions": ("forward",)}, [[1], [1]]),
        ({"cell": "gru"}, [[1], [1]]),
        ({"units": 5}, [[1], [1]]),
        ({"activation": "relu"}, [[1], [1]]),
        ({"peepholes": True}, [[1], [1]]),
        ({"masking": None}, [[1], [1]]),
    ],
    ids=["alike", "same direction", "cell", "units", "activation", "peepholes", "mask"],
)
def test_only_opposite_layers_that_are_alike_are_a_pair(change, expected):
    other = build(**{"directions": ("backward",), "seed": 1, **change})
    assert grouping(side_by_side(build(), other)) == expected


def test_layers_under_one_mask_are_a_stack():
    assert grouping(build(layers=3)) == [[1, 1, 1]]
    assert grouping(build(layers=2, directions=BOTH, emit="zero")) == [[2, 2]]


def two_layers(between=lambda g, y: y, upper_lengths="lengths"):
    g = Sketch()
    x = g.input("x", ["steps", "batch", 3])
    g.input("lengths", ["batch"], TensorProto.INT32)
    g.input("other", ["batch"], TensorProto.INT32)
    lower, _ = g.native(x, "lengths")
    upper, _ = g.native(between(g, lower), upper_lengths, width=UNITS)
    return g.model(upper)


def test_another_mask_ends_a_stack():
    assert grouping(two_layers(), "portable") == [[1, 1]]
    assert grouping(two_layers(upper_lengths="other"), "portable") == [[1], [1]]


def test_a_node_that_reads_across_the_steps_ends_a_stack():
    assert grouping(two_layers(lambda g, y: g("CumSum", y, 0)), "portable") == [[1], [1]]


def test_a_layer_that_waits_for_the_other_direction_is_not_paired_with_it():
    g = Sketch()
    x = g.input("x", ["steps", "batch", 3])
    lengths = g.input("lengths", ["batch"], TensorProto.INT32)
    _, finals = g.native(x, lengths)
    y, _ = g.native(x, lengths, direction="reverse", states=finals)
    assert grouping(g.model(y), "portable") == [[1], [1]]
