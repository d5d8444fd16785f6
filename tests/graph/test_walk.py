"""The walk visits everything once, in a fixed order, at any depth."""

from onnx import helper

from maskfuse.graph.protos import reachable
from maskfuse.graph.walk import walk


def test_it_goes_depth_first_from_the_last_item_and_survives_a_cycle():
    edges = {"a": "bc", "b": "d", "c": "d", "d": "a"}
    assert "".join(walk("a", edges.get)) == "acdb"


def test_it_does_not_recurse():
    assert len(list(walk([5000], lambda number: [number - 1] if number else []))) == 5001


def test_an_unread_output_of_a_needed_node_is_not_reachable():
    nodes = [
        helper.make_node("Split", ["x"], ["a", "b", "c"]),
        helper.make_node("Add", ["a", "b"], ["y"]),
        helper.make_node("Neg", ["c"], ["dead"]),
    ]
    assert reachable(nodes, ["y"]) == {"x", "a", "b", "y"}
