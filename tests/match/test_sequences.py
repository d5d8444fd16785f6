"""Which axes of a model's inputs are proved to be equally long."""

import pytest
from graphs import build
from natives import Sketch

from maskfuse.graph.analyse import analyse
from maskfuse.ir.recurrence import Recurrence
from maskfuse.match import match
from maskfuse.match.sequences import Place, Sequences


def input_axes_along(model, axis):
    """The inputs' axes, as names and numbers, that are proved equal to one axis of the model's first output."""
    scope = analyse(model)
    layers = [found for found in match(scope) if isinstance(found, Recurrence)]
    places = Sequences(scope, layers).inputs_along(Place(scope.outputs[0], axis))
    return {(place.tensor.name, place.axis) for place in places}


def two_inputs(compute, a=("rows_a", "steps_a", 3), b=("rows_b", "steps_b", 3)):
    g = Sketch()
    g.input("a", a)
    g.input("b", b)
    return g.model(compute(g))


def only_a(g):
    return g("Relu", "a")


def padded(g, name, front, end):
    return g("Pad", name, [0, front, 0, 0, end, 0])


ALONE, TOGETHER = {("a", 1)}, {("a", 1), ("b", 1)}


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (["batch", "steps", 3], ["batch", "steps", 3], TOGETHER),
        (["batch", "source", 3], ["batch", "target", 3], ALONE),
        ([None, None, 3], [None, None, 3], ALONE),
        ([2, 5, 3], [2, 5, 3], ALONE),
        (["?", "?", 3], ["?", "?", 3], ALONE),
    ],
    ids=["one name", "two names", "no names", "one fixed size", "one name for every axis"],
)
def test_what_declarations_prove(a, b, expected):
    assert input_axes_along(two_inputs(only_a, a, b), 1) == expected


NODES = {
    "added": (lambda g: g("Add", "a", "b"), TOGETHER),
    "side by side": (lambda g: g("Concat", "a", "b", axis=2), TOGETHER),
    "padded alike": (lambda g: g("Add", padded(g, "a", 2, 0), padded(g, "b", 1, 1)), TOGETHER),
    "padded differently": (lambda g: g("Add", padded(g, "a", 2, 0), "b"), ALONE),
    "added to a mean": (lambda g: g("Add", "a", g("ReduceMean", "b", axes=[1])), ALONE),
    "scores of each pair": (lambda g: g("MatMul", "a", g("Transpose", "b", perm=[0, 2, 1])), ALONE),
}


@pytest.mark.parametrize(("compute", "expected"), NODES.values(), ids=NODES)
def test_what_nodes_prove(compute, expected):
    assert input_axes_along(two_inputs(compute), 1) == expected


def test_a_product_proves_its_summed_axes_equal():
    g = Sketch()
    a = g.input("a", ["rows_a", "steps_a", 3])
    b = g.input("b", ["rows_b", "steps_b", 3])
    model = g.model(only_a(g), g("MatMul", g("Transpose", a, perm=[0, 2, 1]), b))
    assert input_axes_along(model, 1) == TOGETHER


def test_a_node_that_nothing_reads_proves_nothing():
    def compute(g):
        g("Add", "a", "b")
        return only_a(g)

    assert input_axes_along(two_inputs(compute), 1) == ALONE


def test_a_constant_does_not_join_the_inputs_that_it_is_added_to():
    g = Sketch()
    positions = g.name(g.weights(1, 5, 3))
    a = g.input("a", [2, 5, 3])
    b = g.input("b", [2, 5, 3])
    model = g.model(g("Add", a, positions), g("Add", b, positions))
    assert input_axes_along(model, 1) == ALONE


def test_a_layer_joins_its_input_its_mask_and_its_state():
    model = build(cell="gru", given_state=True)
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param += value.name
    assert input_axes_along(model, 0) == {("x", 0), ("mask", 0), ("state0_forward_h", 0)}
    assert input_axes_along(model, 1) == {("x", 1), ("mask", 1)}
