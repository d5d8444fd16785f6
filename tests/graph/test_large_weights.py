"""Large weights stay out of the working copies, however the file holds them."""

import onnx
import pytest
from graphs import build
from onnx import helper, numpy_helper
from support import assert_same, fuse_all

import maskfuse
from maskfuse.graph.model import LARGE_ELEMENTS, Model


def with_table_in_a_node(**layer):
    """A model whose large embedding is a Constant node, with a value of another name."""
    source = build(vocabulary=LARGE_ELEMENTS // 2, features=2, **layer)
    table = max(source.graph.initializer, key=lambda tensor: tensor.ByteSize())
    value = numpy_helper.from_array(numpy_helper.to_array(table), "another name")
    source.graph.node.insert(0, helper.make_node("Constant", [], [table.name], value=value))
    source.graph.initializer.remove(table)
    return source


@pytest.mark.parametrize("target", ["generic", "cpu"])
@pytest.mark.quick("generic")
def test_a_large_constant_node_is_not_copied(target):
    source = with_table_in_a_node()
    before = source.SerializeToString()
    assert Model.of(source).skeleton.ByteSize() < len(before) / 10
    assert_same(fuse_all(source, target=target, check=True), source)
    assert source.SerializeToString() == before


def test_it_stays_a_node_if_nothing_is_rewritten():
    source = with_table_in_a_node(activation="swish")
    result = maskfuse.fuse(source, check=False)
    onnx.checker.check_model(result.model)
    assert result.model == source
