"""`repair=True`. What is right comes from running the old model on each row's valid steps alone."""

import numpy as np
import onnx
import pytest
from graphs import feeds_for
from natives import COUNTS, FEATURES, FLOAT, INT64, UNITS, Sketch, packed, summed
from support import CONTROL, TARGETS, assert_close, ops, run, session

import maskfuse
from maskfuse.cli import main
from maskfuse.lower import plain_loop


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
@pytest.mark.quick("1-forward-LSTM", "1-reverse-RNN", "2-bidirectional-GRU")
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
@pytest.mark.quick("within lengths")
def test_two_nodes_are_a_bidirectional_layer(backward):
    assert assert_repaired(pair_of_nodes(backward), "zero", check=backward != "attribute").report.warnings == ()


def test_mask_input_beside_a_convolution_and_a_given_state():
    g = Sketch()
    x, mask = g.input("x", ["batch", "steps", FEATURES]), g.input("mask", ["batch", "steps"])
    x = g("Conv", g("Transpose", x, perm=[0, 2, 1]), g.weights(FEATURES, FEATURES, 3), pads=[1, 1])
    state = g("Unsqueeze", g.input("h", ["batch", UNITS]), [0])
    y, finals = g.native(g("Transpose", x, perm=[2, 0, 1]), COUNTS["floats"](g, mask), "GRU", states=[state])
    source = g.model(g.swap(y), *finals)
    with pytest.raises(maskfuse.MaskfuseError, match=r"Conv node .* --masked-steps zero"):
        maskfuse.fuse(source, repair=True, assume_binary=["mask"])
    result = maskfuse.fuse(source, repair=True, assume_binary=["mask"], masked_steps="previous")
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


def as_floats(g, values, *axes):
    return g("Unsqueeze", g("Cast", values, to=FLOAT), list(axes))


def at_the_last_step(g, y, lengths):
    index = g("Unsqueeze", g("Sub", g("Cast", lengths, to=INT64), 1), [1, 2])
    return g("GatherElements", y, g("Expand", index, [1, 1, UNITS]), axis=1)


def at_the_last_step_of_pairs(g, y, lengths):
    rows = g("Range", 0, g("Gather", g("Shape", y), 0), 1)
    index = g("Sub", g("Cast", lengths, to=INT64), 1)
    return g("GatherND", y, g("Concat", g("Unsqueeze", rows, [1]), g("Unsqueeze", index, [1]), axis=1))


def attention_below_the_lengths(g, y, lengths):
    positions = g("Unsqueeze", g("Range", 0, g("Gather", g("Shape", y), 1), 1), [0])
    is_valid = g("Less", positions, g("Unsqueeze", g("Cast", lengths, to=INT64), [1]))
    scores = g("Where", is_valid, g("MatMul", y, g.weights(UNITS)), -1e9)
    return g("MatMul", g("Unsqueeze", g("Softmax", scores, axis=1), [1]), y)


RIGHT_AT_THE_END = {
    "sum over the count": lambda g, y, lengths: g("Div", g.sum(y, 1), as_floats(g, lengths, 1)),
    "y[length - 1]": at_the_last_step,
    "y[rows, length - 1]": at_the_last_step_of_pairs,
    "attention": attention_below_the_lengths,
    "a product that goes by the zeros": lambda g, y, _: g("ReduceProd", g("Sub", 1.0, g("Relu", y)), axes=[1]),
}


def with_head(head):
    g = Sketch()
    x, valid = g.embedded()
    lengths = COUNTS["plain"](g, valid)
    y = g.swap(g.native(x, lengths)[0])
    return g.model(head(g, y, lengths), y)


@pytest.mark.parametrize("head", RIGHT_AT_THE_END)
@pytest.mark.quick("y[length - 1]", "attention")
def test_a_head_that_goes_by_the_count_is_right_for_any_padding(head):
    source = with_head(RIGHT_AT_THE_END[head])
    result = maskfuse.fuse(source, repair=True)
    assert result.report.confirmed and result.report.time_axes == {"x": 1}
    ids = feeds_for(source)["x"]
    got, sequence = run(result.model, {"x": ids})
    for row in np.flatnonzero(ids.any(axis=1)):
        assert_close([got[[row]]], run(source, {"x": ids[[row]][:, ids[row] != 0]})[:1])
    # Row 0 is padded at the end, where Keras repeats the previous output.
    np.testing.assert_array_equal(sequence[0, -1], sequence[0, 2])


def test_a_packed_export_that_divides_a_sum_by_the_count():
    source = packed(lambda g, y, counts: g("Div", g.sum(y, 1), as_floats(g, counts, 1)))
    ids = feeds_for(source)["x"]
    (got,) = run(maskfuse.fuse(source, repair=True).model, {"x": ids})
    for row in np.flatnonzero(ids.any(axis=1)):
        assert_close([got[[row]]], run(source, {"x": ids[[row]][:, ids[row] != 0]}))


READS_MASKED_STEPS = {
    "mean": (lambda g, y, _: g("ReduceMean", y, axes=[1], keepdims=0), lambda y: y.mean(axis=1)),
    "maximum": (lambda g, y, _: g("ReduceMax", y, axes=[1], keepdims=0), lambda y: y.max(axis=1)),
    "y[:, -1]": (lambda g, y, _: g("Gather", y, -1, axis=1), lambda y: y[:, -1]),
    "y[:, 4]": (lambda g, y, _: g("Gather", y, 4, axis=1), lambda y: y[:, 4]),
    "sum of a sigmoid": (lambda g, y, _: g.sum(g("Sigmoid", y), 1), lambda y: (1 / (1 + np.exp(-y))).sum(axis=1)),
}


@pytest.mark.parametrize("emit", ["zero", "previous"])
@pytest.mark.parametrize("name", READS_MASKED_STEPS)
@pytest.mark.quick("mean-zero", "y[:, -1]-previous")
def test_what_masked_steps_emit_is_not_guessed_if_it_reaches_an_output(name, emit):
    head, in_numpy = READS_MASKED_STEPS[name]
    source = with_head(head)
    with pytest.raises(maskfuse.MaskfuseError, match=r"reads the padding.*--masked-steps zero or"):
        maskfuse.fuse(source, repair=True, check=False)
    result = maskfuse.fuse(source, repair=True, masked_steps=emit)
    assert result.report.confirmed
    ids = feeds_for(source)["x"]
    g = Sketch()
    x, valid = g.embedded()
    (sequence,) = as_keras(g.model(g.swap(g.native(x, COUNTS["plain"](g, valid))[0])), ids, emit)
    assert_close(run(result.model, {"x": ids}), [in_numpy(sequence), sequence])


@pytest.mark.parametrize("masked_steps", [None, "zero"])
def test_another_use_of_the_count_that_has_no_rule_is_an_error(masked_steps):
    source = with_head(lambda g, y, lengths: g("Gather", y, g("Sub", lengths, np.int32(1)), axis=1))
    with pytest.raises(maskfuse.MaskfuseError, match=r"Gather node .* also goes by the sum of the mask"):
        maskfuse.fuse(source, repair=True, masked_steps=masked_steps, check=False)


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
