"""Models that have native ops already: what is said of them, and their rewrite for a target."""

import json

import onnx
import pytest
from graphs import build
from natives import COUNTS, FEATURES, INT64, UNITS, Sketch, packed, summed, with_lengths
from onnxruntime.quantization import quantize_dynamic
from support import NATIVE, TARGETS, assert_same, first, nodes, ops, skip_if_no_reference

import maskfuse
from maskfuse.cli import main

EVERY_TARGET = [*TARGETS, "unrolled"]


def converted(model, tmp_path, capsys, *flags):
    onnx.save(model, tmp_path / "a.onnx")
    assert main(["convert", str(tmp_path / "a.onnx"), *flags]) == 0
    return capsys.readouterr().out


def test_a_sound_node_is_listed_and_left(tmp_path, capsys):
    g = Sketch()
    model = g.model(g.native(g.embedded()[0], "", "GRU", "bidirectional", linear_before_reset=1)[0])
    result = maskfuse.fuse(model)
    assert result.model == model and result.report.layers == result.report.warnings == ()
    (layer,) = json.loads(converted(model, tmp_path, capsys, "--json"))["other_layers"]
    assert (layer["status"], layer["cell"], layer["direction"]) == ("native", "GRU", "bidirectional")
    text = converted(model, tmp_path, capsys)
    assert "GRU 3 -> 4" in text and "no recurrent" not in text


def test_a_quantised_node_is_listed_and_warned_of(tmp_path):
    onnx.save(summed(), tmp_path / "a.onnx")
    quantize_dynamic(tmp_path / "a.onnx", tmp_path / "b.onnx", op_types_to_quantize=["LSTM"])
    report = maskfuse.fuse(tmp_path / "b.onnx").report
    assert [(layer.form, layer.input_size, layer.hidden_size) for layer in report.other_layers] == [("quantised", 3, 4)]
    assert "comes from a sum" in report.warnings[0]
    with pytest.raises(maskfuse.MaskfuseError, match="quantised; repair the model before"):
        maskfuse.fuse(tmp_path / "b.onnx", repair=True)


@pytest.mark.parametrize("count", COUNTS)
def test_the_sum_of_a_mask_is_warned_of(count):
    warning = maskfuse.fuse(summed(count=count), check=False).report.warnings[0]
    assert "sum of a mask" in warning and "--repair" in warning


@pytest.mark.parametrize("target", TARGETS)
def test_the_warning_survives_a_target(target):
    report = maskfuse.fuse(summed(), target=target, check=False).report
    assert "--repair" in str([report.warnings, *(layer.warnings for layer in report.layers)])


def test_a_running_count_of_the_mask_is_no_compaction():
    g = Sketch()
    x, valid = g.embedded()
    positions = g("Gather", g.weights(50, FEATURES), g("CumSum", g("Cast", valid, to=INT64), 1))
    model = g.model(g.native(g("Add", x, g.swap(positions)), COUNTS["plain"](g, valid))[0])
    assert "sum of a mask" in maskfuse.fuse(model).report.warnings[0]


def test_a_lost_mask_is_warned_of():
    model, g = build(vocabulary=9), Sketch()
    g.names = (f"above{number}" for number in range(99))
    y, _ = g.native(g.swap(model.graph.output[0].name), width=UNITS)
    model.graph.node.extend(g.nodes)
    model.graph.initializer.extend(g.stored)
    model.graph.output[0].name = y
    (warning,) = maskfuse.fuse(model, check=False).report.warnings
    assert "the mask is lost" in warning


@pytest.mark.parametrize("target", EVERY_TARGET)
@pytest.mark.parametrize("steps", [None, 6])
@pytest.mark.parametrize("changes", [{"layers": 2}, {"directions": ("forward", "backward"), "emit": "zero"}], ids=str)
@pytest.mark.quick("{'layers': 2}-6-*")
def test_own_output_gets_no_warning_and_stays(target, steps, changes):
    steps = 3 if target == "unrolled" and not steps else steps
    once = maskfuse.fuse(build(vocabulary=9, steps=steps, **changes), target=target, check=False)
    again = maskfuse.fuse(once.model, target=target, check=False)
    assert again.model == once.model
    for report in (again.report, maskfuse.fuse(once.model, check=False).report):
        said = str([report.warnings, *(layer.warnings for layer in report.layers)])
        assert "sum of a mask" not in said and "mask is lost" not in said


def assert_retargets(source, target):
    once = maskfuse.fuse(source, target=target, check=False).model
    assert_same(once, source, sizes=((7, 6), (1, 6), (40, 6)))
    assert maskfuse.fuse(once, target=target, check=False).model == once
    if target == "portable":
        assert not [node for node in nodes(once.graph) if node.op_type in NATIVE and any(node.input[4:5])]
    if target == "unrolled":
        assert not ops(once, NATIVE)


@pytest.mark.parametrize("target", EVERY_TARGET[1:])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "given_state"), [("LSTM", True), ("GRU", False), ("RNN", True)])
@pytest.mark.quick("LSTM-True-bidirectional-*", "GRU-False-reverse-portable")
def test_a_target_keeps_the_meaning_of_lengths(target, direction, op, given_state):
    skip_if_no_reference(op)
    assert_retargets(with_lengths(op, direction, given_state, 6 if target == "unrolled" else "steps"), target)


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.quick("portable")
def test_is_confirmed_where_each_input_has_its_own_name_for_the_batch(target):
    source = with_lengths("GRU", given_state=True)
    for value in source.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = f"rows_of_{value.name}"
    assert maskfuse.fuse(source, target=target).report.confirmed


@pytest.mark.parametrize("target", TARGETS[1:])
def test_packed_sequences(target):
    assert_retargets(packed(), target)
    assert not [text for text in maskfuse.fuse(packed(), check=False).report.warnings if "repair" in text]


@pytest.mark.parametrize(
    ("make", "target", "reason"),
    [
        (with_lengths, "cpu", "nothing to gain"),
        (lambda: summed(input_forget=1), "portable", "it has the option input_forget [operator]"),
        (lambda: maskfuse.fuse(build(), check=False).model, "portable", "convert the original model"),
    ],
)
def test_a_target_says_why_it_leaves_a_node(make, target, reason, tmp_path, capsys):
    assert reason in converted(make(), tmp_path, capsys, "--target", target)
    assert first(onnx.load(tmp_path / "a.fused.onnx"), "LSTM").attribute == first(make(), "LSTM").attribute


def test_lengths_are_described_by_their_source():
    assert {layer.mask for layer in maskfuse.inspect(packed(), target="portable").layers} == {"step < sum(x != 0)"}
