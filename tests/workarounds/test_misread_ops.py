"""Guards keep other runtimes from loading a native op that maskfuse wrote, and that they would misread."""

import onnx.compose
import pytest
from graphs import build
from natives import packed, with_lengths
from samples import native_stack
from support import assert_same, fuse_all, ops, said

import maskfuse

GUARDS = {"Hardmax", "MaxUnpool", "Det", "Compress"}
GUARDED = [
    ({"cell": "gru_before"}, {"Hardmax"}),
    ({"cell": "gru_before", "bias": False, "masking": None, "batch": 7, "steps": 6}, {"Hardmax"}),
    ({"peepholes": True}, {"Det"}),
    ({"peepholes": True, "masking": None, "opset": 9}, {"Compress"}),
    ({"activation": "relu"}, {"Hardmax", "MaxUnpool"}),
]


def stable_id(value):
    """A set prints in another order in each process, and the workers of a parallel run must agree on the ids."""
    return str(sorted(value) if isinstance(value, set) else value)


@pytest.mark.parametrize(
    ("source", "part"),
    [
        (packed(), "sequence_lens"),
        (with_lengths("GRU"), "reset_after=False"),
        (with_lengths(direction="reverse"), "direction"),
        (native_stack("forward"), "shared input"),
    ],
    ids=["packed", "gru", "reverse", "shared"],
)
def test_a_model_with_nothing_to_rewrite_is_only_warned_of(source, part):
    result = maskfuse.fuse(source, check=False)
    assert result.model.SerializeToString() == source.SerializeToString()
    assert part in said(result.report)
    assert "guard" not in said(result.report)


def test_an_op_of_the_source_gets_no_guard_beside_one_that_is_written():
    source = build(cell="gru_before")
    other = onnx.compose.add_prefix(with_lengths(), "other_")
    for field in ("node", "input", "output", "initializer"):
        getattr(source.graph, field).extend(getattr(other.graph, field))
    result = maskfuse.fuse(source, check=False)
    assert ops(result.model, GUARDS) == ["Hardmax"]
    (written,), (left,) = result.report.layers, result.report.other_layers
    assert "MNN would misread its reset_after=False" in written.warnings[0] and "guard" in written.warnings[1]
    (warning,) = left.warnings
    assert "would misread its sequence_lens" in warning


@pytest.mark.parametrize("tool", ["onnxslim", "onnxsim"])
@pytest.mark.parametrize(("layer", "guards"), GUARDED, ids=stable_id)
@pytest.mark.quick("{'peepholes': True}-*", "{'cell': 'gru_before'}-*")
def test_a_guard_survives_simplifying(layer, guards, tool):
    module = pytest.importorskip(tool)
    source = build(**layer)
    fused = fuse_all(source)
    simpler = module.slim(fused) if tool == "onnxslim" else module.simplify(fused)[0]
    assert set(ops(simpler, GUARDS)) == guards
    assert_same(simpler, source)


@pytest.mark.parametrize(("layer", "guards"), GUARDED, ids=stable_id)
@pytest.mark.quick("{'cell': 'gru_before'}-*")
def test_a_guarded_op_is_not_changed_again(layer, guards):
    fused = fuse_all(build(**layer), check=True)
    assert set(ops(fused, GUARDS)) == guards
    again = maskfuse.fuse(fused, check=False)
    assert again.model == fused
    assert "a guard makes those runtimes refuse" in said(again.report)


@pytest.mark.parametrize("layer", [{"cell": "gru_before"}, {"peepholes": True}], ids=str)
def test_a_guard_goes_when_its_op_becomes_plain_steps(layer):
    source = build(**layer, masking=None, batch=7, steps=6)
    portable = fuse_all(fuse_all(source), target="portable")
    assert not ops(portable, GUARDS)
    assert_same(portable, source)
