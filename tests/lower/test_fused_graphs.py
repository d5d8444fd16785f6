"""What the fused graph looks like, and how it behaves at the edges."""

import itertools

import numpy as np
import onnx
import pytest
from graphs import ACTIVATIONS, GATES, build, feeds_for
from onnx import TensorProto, helper, numpy_helper
from support import (
    EXAMPLE,
    NATIVE,
    ROOT,
    TARGETS,
    assert_close,
    assert_same,
    attributes,
    first,
    fuse_all,
    ops,
    run,
    session,
)

import maskfuse

BOTH = ("forward", "backward")
EVERYTHING = ("sequence", "hidden", "cell")


@pytest.mark.parametrize("emit", ["previous", "zero", "state"])
@pytest.mark.parametrize("cell", GATES)
@pytest.mark.quick("lstm-previous", "gru-zero", "gru_before-state", "rnn-previous")
def test_every_mask_of_five_steps(cell, emit):
    source = build(cell=cell, emit=emit, directions=BOTH, given_state=True, outputs=(*EVERYTHING, "last"))
    feeds = feeds_for(source, 32, 5) | {"mask": np.array(list(itertools.product([False, True], repeat=5)))}
    assert_close(run(fuse_all(source), feeds), run(source, feeds))


@pytest.mark.parametrize("activation", sorted(set(ACTIVATIONS) - {"swish", "relu6", "selu", "softplus"}))
@pytest.mark.parametrize("cell", GATES)
@pytest.mark.quick("lstm-hard_sigmoid*", "gru-leaky_relu", "gru_before-elu", "rnn-scaled_tanh", "rnn-linear")
def test_activations_and_their_parameters(cell, activation):
    source = build(cell=cell, activation=activation, gate="hard_sigmoid2", directions=BOTH, scale=0.3)
    assert_same(fuse_all(source), source)


@pytest.mark.parametrize("gate", ["tanh", "relu", "linear", "softsign", "elu"])
@pytest.mark.parametrize("cell", ["lstm", "gru", "gru_before"])
@pytest.mark.quick("lstm-relu", "gru-tanh")
def test_unusual_gates(cell, gate):
    source = build(cell=cell, gate=gate, scale=0.15)
    assert_same(fuse_all(source), source)


@pytest.mark.parametrize("size", [(0, 5), (3, 0), (0, 0)])
@pytest.mark.parametrize("masking", ["where", "lengths", None])
@pytest.mark.parametrize("target", ["generic", "cpu", "portable"])
@pytest.mark.quick("generic-where-*", "cpu-lengths-size0", "portable-None-size1")
def test_empty_inputs(target, masking, size):
    for cell, vocabulary, opset in [("lstm", 0, 15), ("gru", 5, 11), ("rnn", 0, 18)]:
        layer = {"directions": BOTH, "given_state": cell != "gru", "units": 80, "scale": 0.05, "emit": "zero"}
        source = build(cell=cell, masking=masking, vocabulary=vocabulary, opset=opset, outputs=EVERYTHING[:2], **layer)
        feeds = feeds_for(source, *size)
        *states, sequence = run(fuse_all(source, target=target), feeds)
        assert sequence.shape == (*size, 160)
        for way, state in zip(BOTH, states, strict=True):
            np.testing.assert_array_equal(state, feeds.get(f"state0_{way}_h", np.zeros((size[0], 80))))


@pytest.mark.parametrize("given_state", [False, True])
@pytest.mark.parametrize("cell", GATES)
@pytest.mark.quick("lstm-True", "rnn-False")
def test_a_batch_of_nothing_but_padding(cell, given_state):
    source = build(cell=cell, directions=BOTH, given_state=given_state, outputs=(*EVERYTHING, "last"))
    fused, feeds = session(fuse_all(source)), feeds_for(source)
    fused.run(None, feeds)  # leaves values in the memory that the next run reuses
    for mask in np.zeros((7, 6), bool), np.eye(7, 6, dtype=bool):
        assert_close(fused.run(None, feeds | {"mask": mask}), run(source, feeds | {"mask": mask}))


def test_an_unmasked_loop_stays_at_opset_9_and_takes_empty_inputs():
    source = build(masking=None, opset=9, given_state=True, outputs=EVERYTHING)
    fused = fuse_all(source)
    assert fused.opset_import[0].version == 9
    assert_same(fused, source, sizes=[(7, 6), (0, 5), (3, 0)])


@pytest.mark.parametrize("target", TARGETS)
def test_nan_in_the_padding_goes_nowhere(target):
    source = build(masking="blend", directions=BOTH, outputs=EVERYTHING[:2])
    feeds = feeds_for(source)
    poisoned = feeds | {"x": np.where(feeds["mask"][..., None], feeds["x"], np.nan)}
    assert_close(run(fuse_all(source, target=target), poisoned), run(source, feeds))


def test_a_lone_row_or_a_longer_mask_behaves_as_in_the_loop():
    for directions in [("forward",), ("backward",)]:
        source = build(given_state=True, directions=directions, outputs=EVERYTHING)
        fused, feeds = fuse_all(source), feeds_for(source)
        changes = [{"mask": feeds["mask"][2:3]}, {"mask": np.tile(feeds["mask"], 2)[:, :9]}]
        changes += [{name: array[:1]} for name, array in feeds.items() if name.startswith("state")]
        for change in changes:
            assert_close(run(fused, feeds | change), run(source, feeds | change))


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("target", ["generic", "cpu", "cuda", "portable"])
def test_a_pair_rejects_a_longer_mask_rather_than_misread_it(target, steps):
    source = build(directions=BOTH)
    feeds = feeds_for(source, 7, steps)
    with pytest.raises(Exception, match="out of data bounds"):
        run(fuse_all(source, target=target), feeds | {"mask": np.tile(feeds["mask"], 2)})


def test_a_pair_over_fewer_steps_than_its_mask_has():
    source = build(directions=BOTH)
    for node in source.graph.node:
        node.input[:] = ["shorter" if name == "x" else name for name in node.input]
    source.graph.initializer.extend(numpy_helper.from_array(np.array([v]), f"at{v}") for v in (0, 1, 4))
    source.graph.node.insert(0, helper.make_node("Slice", ["x", "at0", "at4", "at1"], ["shorter"]))
    assert_same(fuse_all(source), source, sizes=[(7, 6), (7, 3), (1, 1)])


def test_an_unmasked_pair_is_one_bidirectional_node():
    fused = fuse_all(build(directions=BOTH, masking=None))
    assert ops(fused, NATIVE) == ["LSTM"]
    assert attributes(first(fused, "LSTM")) == {"direction": b"bidirectional", "hidden_size": 4}


@pytest.mark.parametrize("merge", ["Concat", "Add", "Mul", "mean"])
def test_a_stack_is_compacted_once(merge):
    fused = fuse_all(build(directions=BOTH, layers=3, emit="zero", merge=merge, vocabulary=5, batch=2, steps=6))
    # The steps are counted twice, before each step and up to it. The input is scattered once for each direction.
    assert sorted(ops(fused, NATIVE | {"ScatterElements", "CumSum"})) == [
        *["CumSum"] * 2,
        *["LSTM"] * 6,
        *["ScatterElements"] * 2,
    ]


@pytest.mark.parametrize("path", sorted((ROOT / "models").glob("*/*cells*.onnx")), ids=str)
def test_several_cells_in_one_loop_are_compacted_once(path):
    # One Scatter moves the input, and one gives an empty batch its dummy length.
    assert ops(fuse_all(path), NATIVE | {"ScatterElements"}) == ["ScatterElements", "ScatterElements", "LSTM", "GRU"]


def test_no_mask_machinery_without_a_mask():
    fused = fuse_all(build(masking=None, batch=2, steps=5, vocabulary=5))
    assert not ops(fused, {"CumSum", "ScatterElements", "Where", "Shape"})
    assert len(first(fused, "LSTM").input) == 4


def test_ids_are_compacted_before_the_lookup():
    fused = fuse_all(EXAMPLE)
    lstm, weights = first(fused, "LSTM"), {tensor.name for tensor in fused.graph.initializer}
    (lookup,) = (node for node in fused.graph.node if lstm.input[0] in node.output)
    assert (lookup.op_type, lookup.input[0] in weights) == ("Gather", True)
    assert set(lstm.input[1:4]) <= weights


def test_the_shape_probe_and_the_old_weights_are_gone():
    fused = fuse_all(EXAMPLE)
    assert len(ops(fused, {"MatMul", "Gemm"})) == 1  # the Dense layer
    used = {name for node in fused.graph.node for name in node.input}
    assert {tensor.name for tensor in fused.graph.initializer} <= used


def test_the_rest_of_the_model_is_left_alone():
    source = build()
    source.doc_string, source.graph.doc_string, source.model_version = "about", "more", 7
    source.metadata_props.add(key="owner", value="someone")
    source.graph.initializer.append(numpy_helper.from_array(np.ones(3), "spare"))
    source.graph.node.append(helper.make_node("Neg", ["x"], ["dead"], name="unused", doc_string="kept"))
    fused = fuse_all(source)
    assert source.graph.node[-1] in fused.graph.node
    assert source.graph.initializer[-1] in fused.graph.initializer
    for model in (source, fused):
        for field in ("node", "initializer"):
            model.graph.ClearField(field)
    assert fused == source


def test_a_masked_loop_raises_opset_9_and_says_so():
    path = ROOT / "models" / "keras2" / "lstm_opset9.onnx"
    report = maskfuse.fuse(path).report
    assert (report.opset_before, report.opset_after, report.confirmed) == (9, 11, True)
    assert report.warnings == ("the opset was raised from 9 to 11, which the rewrite needs",)


def test_a_decoder_that_waits_for_its_encoder_is_not_paired_with_it():
    source = build(cell="gru", directions=BOTH, given_state=True)
    encoder, decoder = (node for node in source.graph.node if node.op_type == "Loop")
    decoder.input[3] = encoder.output[1]
    fused = fuse_all(source)
    assert ops(fused, NATIVE) == ["GRU", "GRU"]
    assert_same(fused, source)


def test_float16():
    source = build(dtype=np.float16, gate="hard_sigmoid3", directions=BOTH, given_state=True, outputs=EVERYTHING)
    fused = fuse_all(source)
    assert fused.graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT16
    assert_same(fused, source, tolerance=5e-3)
    assert maskfuse.fuse(source).report.confirmed


def test_quantize_dynamic_finds_the_weights(tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization", exc_type=ImportError)
    source = build(vocabulary=5, units=16, scale=0.2)
    onnx.save(fuse_all(source), tmp_path / "fused.onnx")
    quantization.quantize_dynamic(tmp_path / "fused.onnx", tmp_path / "small.onnx", op_types_to_quantize=["LSTM"])
    assert "DynamicQuantizeLSTM" in ops(onnx.load(tmp_path / "small.onnx"))
    feeds = feeds_for(source)
    assert_close(session(tmp_path / "small.onnx").run(None, feeds), run(source, feeds), tolerance=0.02)


@pytest.mark.parametrize("target", TARGETS)
def test_new_nodes_are_named_after_their_layer(target):
    old = {node.name for node in onnx.load(EXAMPLE).graph.node}
    new = [node.name for node in fuse_all(EXAMPLE, target=target).graph.node if node.name not in old]
    assert "functional/lstm/LSTM" in new
    assert all(name.startswith("functional/lstm/") for name in new)
    assert len(set(new)) == len(new)
