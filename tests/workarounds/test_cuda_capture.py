"""With fixed sizes, the cuda target leaves no node that stops ONNX Runtime from capturing a CUDA graph."""

import numpy as np
import onnx
import pytest
from graphs import build, feeds_for
from natives import FLOAT, Sketch
from onnx import TensorProto
from support import assert_close, run

import maskfuse


def widest_concat(model):
    return max(len(node.input) for node in model.graph.node if node.op_type == "Concat")


def converted(source, feeds, **options):
    model = maskfuse.fuse(source, target="cuda", check=False, **options).model
    assert_close(run(model, feeds), run(source, feeds))
    return model


def with_a_wide_concat(count, batch=2):
    g = Sketch()
    x = g.input("x", [batch, 3])
    return g.model(g("Concat", *(g("Add", x, float(index)) for index in range(count)), axis=-1))


@pytest.mark.parametrize("count", [33, 32 * 32 + 1])
def test_a_wide_concat_of_the_source_is_split(count):
    assert widest_concat(converted(with_a_wide_concat(count), {"x": np.ones((2, 3), np.float32)})) == 32


@pytest.mark.parametrize(("count", "batch"), [(32, 2), (33, "batch")])
def test_nothing_changes_where_that_would_not_help(count, batch):
    source = with_a_wide_concat(count, batch)
    assert maskfuse.fuse(source, target="cuda", check=False).model == source


def test_plain_steps_are_joined_in_narrow_concats():
    source = build(gate="hard_sigmoid2")
    feeds = feeds_for(source, 2, 40)
    model = converted(source, feeds, fix={name: list(value.shape) for name, value in feeds.items()})
    assert widest_concat(model) == 32


@pytest.mark.parametrize("dtype", [TensorProto.BOOL, TensorProto.UINT8])
@pytest.mark.parametrize("repeats", [[1, 4], [2, 3]])
def test_no_tile_is_of_a_type_that_the_gpu_lacks(dtype, repeats):
    g = Sketch()
    tiled = g("Tile", g("Cast", g.input("x", [3, 1]), to=dtype), repeats)
    model = converted(g.model(g("Cast", tiled, to=FLOAT)), {"x": np.array([[0], [1], [200]], np.float32)})
    declared = onnx.shape_inference.infer_shapes(model).graph.value_info
    types = {value.name: value.type.tensor_type.elem_type for value in declared}
    assert dtype not in [types[node.input[0]] for node in model.graph.node if node.op_type == "Tile"]
