"""What the generic, portable and unrolled targets promise of their graphs, and fixed sizes."""

import re

import numpy as np
import onnx
import pytest
from graphs import build, feeds_for
from samples import UNUSUAL, USUAL
from support import BOTH, CONTROL, EXAMPLE, NATIVE, ROOT, assert_close, assert_same, fuse_all, nodes, ops, run

import maskfuse
from maskfuse.cli import main


def natives(model):
    return [node for node in nodes(model.graph) if node.op_type in NATIVE]


@pytest.mark.parametrize("layer", USUAL + UNUSUAL[:-1], ids=str)
@pytest.mark.quick("*'vocabulary'*", "*'layers': 2*", "*'lengths'*")
def test_generic_gives_the_same_without_its_lengths(layer):
    source = build(**layer)
    fused = fuse_all(source)
    for node in natives(fused):
        assert any(node.input[4:5]) == (layer.get("masking", True) is not None)
        node.input[4:5] = [""] * len(node.input[4:5])
    assert_same(fused, source)


def test_generic_repeats_no_scatter_index_and_passes_no_length_of_0():
    source = build(directions=BOTH)
    fused = fuse_all(source)
    indices = {node.input[1] for node in fused.graph.node if node.op_type == "ScatterElements"}
    fused.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (*indices, natives(fused)[0].input[4]))
    _, ahead, back, lengths = run(fused, feeds_for(source))
    assert (np.sort([ahead, back]) == np.arange(6)).all()
    assert lengths.min() == 1


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
@pytest.mark.quick("gru")
def test_plain_steps_in_float16_are_confirmed(cell):
    assert maskfuse.fuse(build(cell=cell, dtype=np.float16, batch=8, steps=5), target="unrolled").report.confirmed


def listed_operators(*targets):
    """Those that the manual says the targets write."""
    rows = re.findall(
        rf"^\| `(?:{'|'.join(targets)})` writes \|(.*)", (ROOT / "docs" / "targets.md").read_text("utf-8"), re.M
    )
    return set(re.findall(r"`(\w+)`", " ".join(rows)))


@pytest.mark.parametrize("steps", [None, 6])
@pytest.mark.parametrize("layer", USUAL + UNUSUAL[:-1], ids=str)
@pytest.mark.quick("*'vocabulary'*", "*'gru_before'*", "*'layers': 2*")
def test_portable_keeps_to_its_operators(layer, steps):
    source = build(**layer, steps=steps)
    result = maskfuse.fuse(source, check=False, target="portable")
    old = {node.name for node in source.graph.node}
    new = {node.op_type for node in result.model.graph.node if node.name not in old}
    assert (
        new
        and new
        <= listed_operators("portable", "unrolled") | ({"Hardmax", "MaxUnpool", "Det"} if layer in UNUSUAL else set())
        and not ops(result.model, CONTROL)
    )
    assert not any(name for node in natives(result.model) for name in node.input[4:5])
    assert bool(natives(result.model)) == (layer in USUAL or not steps)
    assert any("--fix" in text for text in result.report.layers[0].warnings) == (layer in UNUSUAL and not steps)
    assert_same(result.model, source)


def test_unrolled_takes_the_input_product_out_of_the_steps():
    source = build(steps=5)
    result = maskfuse.fuse(source, target="unrolled")
    assert result.report.confirmed and not ops(result.model, NATIVE | CONTROL)
    assert len(ops(result.model, {"MatMul"})) == 1 + 5
    assert maskfuse.fuse(result.model, target="unrolled", check=False).model == result.model


def test_a_cudnn_pair_needs_no_reverse_sequence():
    assert not ops(fuse_all(ROOT / "models/keras3/cudnn_bidirectional.onnx", target="portable"), {"ReverseSequence"})


def test_portable_does_not_grow_an_unmasked_layer_at_opset_9():
    source = build(masking=None, opset=9, steps=5, vocabulary=5)
    fused = fuse_all(source, target="portable")
    assert "NonZero" not in ops(fused) and len(ops(fused)) < len(ops(source))
    assert_same(fused, source)


def test_fixed_sizes_leave_the_op_and_a_few_reshapes():
    source = build(masking=None, vocabulary=5)
    fused = fuse_all(source, target="portable", fix={"x": (2, 5)})
    assert not ops(fused, {"Shape", "Slice", "Pad", "Concat", "Expand"})
    assert [dim.dim_value for dim in fused.graph.output[0].type.tensor_type.shape.dim] == [2, 5, 4]
    assert_close(run(fused, feeds := feeds_for(source, 2, 5)), run(source, feeds))


def test_fix_on_the_command_line(tmp_path):
    assert (
        main(["convert", str(EXAMPLE), "--fix", "tokens:1,50", "--target", "portable", "-o", f"{tmp_path}/m.onnx"]) == 0
    )
    fused = onnx.load(tmp_path / "m.onnx")
    assert not ops(fused, {"Shape", "Range", "ConstantOfShape", "Pad"})
    feeds = {"tokens": np.int32([[0, 0, 3, 0, 1] * 10])}
    assert_close(run(fused, feeds), run(EXAMPLE, feeds))


@pytest.mark.parametrize(
    ("fix", "words"),
    [
        ({"y": (1, 2, 3)}, "the model's inputs are"),
        ({"x": (1, 2)}, r"the model takes \[\?, \?, 3\]"),
        ({"x": (1, 2, 4)}, r"cannot be fixed to \[1, 2, 4\]"),
        ({"x": (0, 2, 3)}, "positive whole numbers"),
    ],
)
def test_sizes_that_cannot_be_fixed(fix, words):
    with pytest.raises(maskfuse.MaskfuseError, match=words):
        maskfuse.fuse(build(), fix=fix)


def test_a_portable_gru_of_one_feature_saturates_on_an_infinity():
    source = build(cell="gru", features=1)
    feeds = {"x": np.float32([[[0.5], [np.inf], [0.2]]]), "mask": np.ones((1, 3), bool)}
    want = run(source, feeds)
    assert np.isfinite(want[0]).all()
    assert_close(run(fuse_all(source, target="portable"), feeds), want)
