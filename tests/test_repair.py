"""`repair=True`. What is right comes from running the old model on each row's valid steps alone."""

import numpy as np
import onnx
import pytest
from graphs import feeds_for
from natives import COUNTS, FEATURES, INT64, UNITS, Sketch, summed
from support import CONTROL, TARGETS, assert_close, ops, run, session

import maskfuse
from maskfuse.cli import main
from maskfuse.lower import plain_loop

pytestmark = pytest.mark.usefixtures("warm_runtime")


def as_keras(model, ids, emit, reverse=False):
    """The sequence and the final states, with `emit` at masked steps."""
    old = session(model)
    sequence, *finals = (np.zeros_like(output) for output in old.run(None, {"x": np.ones_like(ids)}))
    for row, tokens in enumerate(ids):
        if (valid := np.flatnonzero(tokens)).size:
            alone, *states = old.run(None, {"x": tokens[None, valid]})
            sequence[row, valid] = alone[0]
            for final, state in zip(finals, states, strict=True):
                final[:, row] = state[:, 0]
        in_order = sequence[row, :: -1 if reverse else 1]
        for step in np.flatnonzero(tokens[:: -1 if reverse else 1] == 0):
            in_order[step] = in_order[step - 1] if emit == "previous" and step else 0
    return [sequence, *finals]


def assert_repaired(model, emit, reverse=False, dynamic=None, **options):
    result = maskfuse.fuse(model, repair=True, **{"check": False, **options})
    onnx.checker.check_model(result.model, full_check=True)
    assert {layer.status for layer in result.report.layers} == {"fused"}
    feeds = feeds_for(model)
    assert_close(run(result.model, feeds), as_keras(dynamic or model, feeds["x"], emit, reverse))
    return result


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("layers", [1, 2])
def test_gives_what_keras_computes(op, direction, layers):
    emit = "zero" if direction == "bidirectional" else "previous"
    result = assert_repaired(summed(op, direction, layers), emit, reverse=direction == "reverse")
    assert len(result.report.repaired) == layers
    assert not ops(result.model, CONTROL)
    assert not [text for text in maskfuse.fuse(result.model, check=False).report.warnings if "repair" in text]


@pytest.mark.parametrize("count", COUNTS)
def test_spellings_of_the_sum(count):
    assert_repaired(summed(count=count), "previous")


@pytest.mark.parametrize("target", [*TARGETS, "unrolled"])
def test_targets(target):
    fix = {"x": [7, 6]} if target == "unrolled" else None
    assert_repaired(summed("GRU", "bidirectional", 2), "zero", target=target, fix=fix)


def test_is_confirmed_and_reported():
    report = assert_repaired(summed(direction="bidirectional", layers=2), "zero", check=True).report
    assert report.confirmed
    assert report.to_dict()["repaired"] == [layer.name for layer in report.layers[::2]]
    assert {layer.form for layer in report.layers} == {"native"}


def test_fixed_steps_at_an_old_opset():
    model = summed(sizes=("batch", 6), opset=9, count="floats")
    report = assert_repaired(model, "previous", dynamic=summed(), check=True).report
    assert report.confirmed and (report.opset_before, report.opset_after) == (9, 11)


def pair_of_nodes(backward):
    g = Sketch()
    x, valid = g.embedded()
    lengths = COUNTS["plain"](g, valid)

    def turned(sequence):
        if backward == "within lengths":
            return g("ReverseSequence", sequence, g("Cast", lengths, to=INT64))
        return g("Slice", sequence, [-1], [-(2**62)], [0], [-1])

    ahead, finals = g.native(x, lengths)
    if backward == "attribute":
        behind, others = g.native(x, lengths, direction="reverse")
    else:
        behind, others = g.native(turned(x), lengths)
        behind = turned(behind)
    return g.model(g.swap(g("Concat", ahead, behind, axis=2)), *finals, *others)


@pytest.mark.parametrize("backward", ["attribute", "within lengths", "whole"])
def test_two_nodes_are_a_bidirectional_layer(backward):
    assert assert_repaired(pair_of_nodes(backward), "zero", check=backward != "attribute").report.warnings == ()


def test_mask_input_beside_a_convolution_and_a_given_state():
    g = Sketch()
    x, mask = g.input("x", ["batch", "steps", FEATURES]), g.input("mask", ["batch", "steps"])
    x = g("Conv", g("Transpose", x, perm=[0, 2, 1]), g.weights(FEATURES, FEATURES, 3), pads=[1, 1])
    state = g("Unsqueeze", g.input("h", ["batch", UNITS]), [0])
    y, finals = g.native(g("Transpose", x, perm=[2, 0, 1]), COUNTS["floats"](g, mask), "GRU", states=[state])
    result = maskfuse.fuse(g.model(g.swap(y), *finals), repair=True, assume_binary=["mask"])
    assert result.report.confirmed
    feeds = feeds_for(result.model)
    sequence, final = run(result.model, {**feeds, "mask": feeds["mask"].astype(np.float32)})
    # Row 1 is padded at the front, and row 3 throughout.
    assert not sequence[1, :3].any() and sequence[1, 3:].all()
    np.testing.assert_array_equal(final[0, 3], feeds["h"][3])


def test_the_check_sees_a_wrong_repair(monkeypatch):
    write_loop = plain_loop.write_loop

    def with_the_mask_turned_round(builder, layer, x, valid, *rest):
        return write_loop(builder, layer, x, valid._replace(name=builder.flip(*valid)), *rest)

    monkeypatch.setattr(plain_loop, "write_loop", with_the_mask_turned_round)
    with pytest.raises(maskfuse.ParityError, match="valid steps alone"):
        maskfuse.fuse(summed(), repair=True)


def test_a_step_picked_by_the_count_is_warned_of():
    g = Sketch()
    x, valid = g.embedded()
    lengths = COUNTS["plain"](g, valid)
    model = g.model(g("Gather", g.native(x, lengths)[0], g("Sub", lengths, np.int32(1))))
    (warning,) = maskfuse.fuse(model, repair=True, check=False).report.warnings
    assert "Gather" in warning and "was not repaired" in warning


def test_nothing_to_repair():
    g = Sketch()
    model = g.model(g.native(g.embedded()[0])[0])
    result = maskfuse.fuse(model, repair=True)
    assert result.model == model and result.report.repaired == ()
    assert "nothing to repair" in result.report.warnings[0]


def test_what_cannot_be_repaired_is_an_error():
    with pytest.raises(maskfuse.MaskfuseError, match=r"cannot repair layer .* the option input_forget"):
        maskfuse.fuse(summed(input_forget=1), repair=True)


def test_command_line_says_that_results_changed(tmp_path, capsys):
    onnx.save(summed(), tmp_path / "old.onnx")
    assert main(["convert", str(tmp_path / "old.onnx"), "--repair", "--no-check"]) == 0
    assert "its results now differ from the source's" in capsys.readouterr().out


def sorted_to_the_front(g, x, valid):
    order = g("TopK", g("Cast", valid, to=INT64), g("Gather", g("Shape", valid), [1]), axis=1, outputs=2)[1]
    return g.swap(g("GatherElements", g.swap(x), g("Tile", g("Unsqueeze", order, [2]), [1, 1, FEATURES]), axis=1))


@pytest.mark.parametrize(
    ("steps", "lengths", "reason"),
    [
        (sorted_to_the_front, COUNTS["plain"], "not known to be the mask's steps"),
        (lambda g, x, valid: x, lambda g, v: g("Min", COUNTS["plain"](g, v), np.int32(600)), "Min node .* changes the"),
    ],
    ids=["sorted", "capped"],
)
def test_what_is_not_proved_is_neither_advised_nor_repaired(steps, lengths, reason):
    g = Sketch()
    x, valid = g.embedded()
    model = g.model(g.native(steps(g, x, valid), lengths(g, valid))[1][0])
    assert "--repair" not in " ".join(maskfuse.fuse(model, check=False).report.warnings)
    with pytest.raises(maskfuse.MaskfuseError, match=reason):
        maskfuse.fuse(model, repair=True)
