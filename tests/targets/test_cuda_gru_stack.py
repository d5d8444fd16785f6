"""With fixed steps, the cuda target runs stacked GRUs side by side, each a chunk of steps behind the one below."""

import numpy as np
import pytest
from graphs import build, feeds_for
from support import NATIVE, assert_close, assert_same, attributes, fuse_all, nodes, ops, run, session

import maskfuse

STACK = {"cell": "gru", "layers": 2, "batch": 7, "steps": 128, "outputs": ("sequence", "hidden")}


def stack(**changes):
    return build(**STACK | changes)


def units_of_ops(model):
    return [attributes(node)["hidden_size"] for node in nodes(model.graph) if node.op_type in NATIVE]


VARIANTS = {
    "plain": {},
    "a short last chunk": {"steps": 131},
    "any batch": {"batch": None, "steps": 129},
    "any batch without a mask": {"batch": None, "masking": None},
    "lengths": {"masking": "lengths", "emit": "zero"},
    "an embedding": {"vocabulary": 5, "outputs": ("last",)},
    "opset 18": {"opset": 18, "steps": 133},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.quick("a short last chunk", "any batch")
def test_two_grus_share_their_ops(variant):
    source = stack(**VARIANTS[variant])
    fused = fuse_all(source, target="cuda")
    assert units_of_ops(fused) == [4, *[8] * 7, 4]
    assert_same(fused, source)


@pytest.mark.thorough
@pytest.mark.parametrize("layers", [3, 10])
def test_a_deeper_stack_needs_one_more_op_for_each_layer(layers):
    source = stack(layers=layers, steps=130)
    fused = fuse_all(source, target="cuda")
    assert len(units_of_ops(fused)) == 7 + layers
    assert_same(fused, source)


@pytest.mark.thorough
def test_an_empty_batch_gives_empty_outputs():
    source = stack(batch=None)
    assert [len(output) for output in run(fuse_all(source, target="cuda"), feeds_for(source, batch=0))] == [0, 0, 0]


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e37])
@pytest.mark.parametrize("masking", ["where", None])
@pytest.mark.quick("where-nan")
def test_a_bad_feature_reaches_no_earlier_step_and_no_other_row(masking, value):
    source = stack(masking=masking)
    feeds = feeds_for(source)
    # Under the mask, this step is padding in some of these rows and valid in others.
    feeds["x"][:5, 70, 0] = value
    assert_close(run(fuse_all(source, target="cuda"), feeds), session(source, reference=True).run(None, feeds))


@pytest.mark.parametrize(
    "changes",
    [{"steps": None}, {"steps": 127}, {"batch": 257}, {"units": 129, "scale": 0.02}, {"given_state": True}],
    ids=str,
)
@pytest.mark.quick("*127*")
def test_other_stacks_have_an_op_for_each_layer(changes):
    assert ops(fuse_all(stack(**changes), target="cuda"), NATIVE) == ["GRU", "GRU"]


def test_the_chunks_can_be_captured_and_store_their_weights_once():
    fused = fuse_all(stack(steps=1001), target="cuda")
    constants = {tensor.name for tensor in fused.graph.initializer}
    assert not ops(fused, {"Shape", "Range", "NonZero", "ReduceMax", "If", "Loop"})
    for node in fused.graph.node:
        assert len(node.input) <= 32
        if node.op_type in ("Slice", "Pad", "Split"):
            assert set(node.input[1:]) <= constants
    grus = [node for node in fused.graph.node if node.op_type == "GRU"]
    assert not any(name for node in grus for name in node.input[4:5])
    assert len({node.input[2] for node in grus}) == 3


@pytest.mark.thorough
def test_native_grus_are_chunked_and_then_left_as_they_are():
    source = stack(masking=None)
    result = maskfuse.fuse(fuse_all(source), target="cuda")
    assert result.report.confirmed
    assert len(units_of_ops(result.model)) == 9
    assert_same(result.model, source)
    assert maskfuse.fuse(result.model, target="cuda", check=False).model.graph == result.model.graph
