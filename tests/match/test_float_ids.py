"""Token ids that a model takes as floats."""

import sys

import numpy as np
import pytest
from graphs import build, feeds_for
from natives import FEATURES, FLOAT, INT32, UNITS, Sketch
from onnx import helper, numpy_helper
from support import TARGETS, assert_close, cases_for, first, fuse_all, nodes, run

import maskfuse
from maskfuse.options import Options

VOCABULARY = 5000


def with_float_ids(vocabulary=VOCABULARY, head=False, **layer):
    """As Keras 3 exports it: the mask is taken from the floats, and the rows from their whole parts."""
    source = build(vocabulary=vocabulary, **layer)
    graph = source.graph
    graph.input[0].type.tensor_type.elem_type = FLOAT
    first(source, "Gather").input[1] = "whole"
    graph.node.insert(0, helper.make_node("Cast", ["x"], ["whole"], to=INT32))
    if layer.get("masking", "where"):
        first(source, "Equal").input[1] = "zero"
        graph.initializer.append(numpy_helper.from_array(np.float32(0), "zero"))
    if head:
        graph.initializer.append(numpy_helper.from_array(np.eye(UNITS, dtype=np.float32)[::-1] + 0.25, "dense"))
        graph.node.append(helper.make_node("MatMul", [graph.output[0].name, "dense"], ["scores"]))
        graph.output[0].name = "scores"
    return source


@pytest.mark.parametrize("target", TARGETS)
def test_an_id_with_a_fraction_is_a_valid_step(target):
    source = with_float_ids()
    feeds = {"x": np.float32([[3, 0.5, 0, 4999.5], [-0.0, -0.5, 1e-30, 0]])}
    assert_close(run(fuse_all(source, target=target), feeds), run(source, feeds))


def test_a_real_valued_mask_beside_the_ids():
    source, g = build(), Sketch()
    g.names = (f"front{number}" for number in range(99))
    both = g.input("both", ["batch", "steps", 2])
    g("Gather", g.weights(VOCABULARY, FEATURES), g("Cast", g("Gather", both, 0, axis=2), to=INT32))
    g.nodes[-1].output[0] = "x"
    g("Not", g("Equal", g("Gather", both, 1, axis=2), 0.0))
    g.nodes[-1].output[0] = "mask"
    all_nodes, stored = [*g.nodes, *source.graph.node], [*g.stored, *source.graph.initializer]
    source.graph.CopyFrom(helper.make_graph(all_nodes, "both", g.inputs, source.graph.output, stored))
    feeds = {"both": np.float32([[[3, 0.5], [7, 0], [1, 0.25], [2, 1]]])}
    assert_close(run(fuse_all(source, check=True), feeds), run(source, feeds))
    masks = np.concatenate([case.feeds["both"][..., 1].ravel() for case in cases_for(source, Options())])
    assert ((masks > 0) & (masks < 1)).any()


def test_the_check_sees_a_mask_that_is_taken_from_whole_parts():
    source, wrong = with_float_ids(), with_float_ids()
    first(wrong, "Equal").input[:] = ["whole", "whole_zero"]
    wrong.graph.initializer.append(numpy_helper.from_array(np.int32(0), "whole_zero"))
    assert not maskfuse.check(source, wrong).passed


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_no_ids_at_all(shape):
    (y,) = run(fuse_all(with_float_ids()), {"x": np.zeros(shape, np.float32)})
    assert y.shape == (*shape, UNITS)


@pytest.mark.parametrize("target", ["generic", "portable"])
@pytest.mark.quick("generic")
def test_an_unmasked_stack_is_not_changed_again(target):
    fused = fuse_all(with_float_ids(masking=None, layers=2), target=target, check=True)
    assert maskfuse.fuse(fused, target=target, check=False).model == fused


def test_ids_that_bfloat16_holds_cost_no_node():
    small, large = (fuse_all(with_float_ids(vocabulary)) for vocabulary in (257, 258))
    assert len(list(nodes(small.graph))) < len(list(nodes(large.graph)))


@pytest.mark.parametrize("target", ["generic", "portable"])
@pytest.mark.parametrize("layer", [{}, {"head": True}, {"head": True, "masking": None}], ids=str)
@pytest.mark.quick("{}-generic")
def test_openvino_at_its_default_precision(layer, target, monkeypatch):
    """Only a processor with bfloat16 can fail this."""
    for module in ("openvino.tools.ovc", "openvino_telemetry"):  # they report usage over the network
        monkeypatch.setitem(sys.modules, module, None)
    core = pytest.importorskip("openvino").Core()
    source = with_float_ids(**layer)
    feeds = {"x": feeds_for(build(vocabulary=5))["x"].astype(np.float32) * 1237}
    loaded = core.read_model(fuse_all(source, target=target).SerializeToString())
    got = core.compile_model(loaded, "CPU")(feeds)[0]
    np.testing.assert_allclose(got, run(source, feeds)[0], atol=0.03)
