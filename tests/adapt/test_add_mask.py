"""`add_mask=`. What is right comes from running the source on each row's valid steps alone."""

import numpy as np
import pytest
from graphs import build, feeds_for
from natives import FEATURES, INT64, UNITS, Sketch, with_lengths
from onnx import TensorProto, defs, helper
from samples import unmasked
from support import ORT_RELEASE, TARGETS, assert_close, assert_same, run, said, session

import maskfuse
from maskfuse.adapt.padding.masking import Masking
from maskfuse.lower import plain_loop

ONES = [np.ones(2 * UNITS)] * 2


def assert_masked(source, name, **options):
    result = maskfuse.fuse(source, add_mask=name, **options)
    feeds, old = feeds_for(result.model), session(source)
    valid = feeds["x"] != 0 if name == "x" else feeds[name] if name == "mask" else np.arange(6) < feeds[name][:, None]
    sequence, *finals = run(result.model, feeds)
    assert not sequence[~valid].any()
    for row in np.flatnonzero(valid.any(axis=1)):
        alone = {v.name: feeds[v.name][[row]] for v in source.graph.input}
        alone = {key: array[:, valid[row]] if array.ndim > 1 else array for key, array in alone.items()}
        assert_close([sequence[[row]][:, valid[row]], *(final[:, [row]] for final in finals)], old.run(None, alone))
    return result.report


@pytest.mark.parametrize(
    ("source", "name"),
    [({"extra": "lengths"}, "lengths"), ({"extra": "mask"}, "mask"), ({"ids": True}, "x"), ({}, "lengths")],
    ids=["lengths", "booleans", "ids", "a new input"],
)
@pytest.mark.quick("ids", "a new input")
def test_each_kind_of_input(source, name):
    report = assert_masked(unmasked(**source), name)
    assert report.confirmed and len(report.masked) == 2 and "padding" not in said(report)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("op", "direction"), [("GRU", "forward"), ("RNN", "reverse")])
@pytest.mark.quick("GRU-forward-generic", "GRU-forward-cpu", "RNN-reverse-cuda", "RNN-reverse-portable")
def test_cells_and_targets(op, direction, target):
    assert_masked(unmasked("mask", op=op, direction=direction), "mask", target=target, check=False)


def test_fixed_sizes_are_confirmed():
    """The reverse direction must be fed a row's valid steps alone, though the model takes no other length."""
    assert maskfuse.fuse(unmasked(sizes=(3, 6)), add_mask="lengths").report.confirmed


def test_a_mean_that_is_masked_gets_no_warning():
    source = unmasked(head=lambda g, y: g("ReduceMean", y, axes=[1]))
    assert maskfuse.fuse(source, add_mask="lengths", check=False).report.warnings == ()


def test_pooling_that_leaves_nothing_of_one_step_is_confirmed():
    g = Sketch()
    x = g("Transpose", g.input("x", ["batch", "steps", FEATURES]), perm=[0, 2, 1])
    pooled = g("Transpose", g("MaxPool", x, kernel_shape=[2], strides=[2]), perm=[2, 0, 1])
    assert maskfuse.fuse(g.model(*g.native(pooled)[1]), add_mask="lengths").report.confirmed


def test_a_packed_export_that_sorts_its_zero_states_too():
    g = Sketch()
    x = g.input("x", ["batch", "steps", FEATURES])
    given = g.input("lengths", ["batch"], INT64)
    lengths, order = g("TopK", given, g("Shape", given), outputs=2)
    zeros = g("ConstantOfShape", g("Concat", [1], g("Shape", given), [UNITS], axis=0))
    states = [g("Gather", zeros, order, axis=1)]
    y, _ = g.native(g.swap(g("Gather", x, order)), g("Cast", lengths, to=TensorProto.INT32), "GRU", states=states)
    y = g("Gather", g.swap(y), g("ScatterElements", order, order, g("Range", 0, g("Size", order), 1)))
    source = g.model(g("ReduceMean", y, axes=[1]))
    x = feeds_for(source, 2)["x"]
    (got,) = run(maskfuse.fuse(source, add_mask="lengths").model, {"x": x, "lengths": np.array([2, 6])})
    assert_close([got[:1]], run(source, {"x": x[:1, :2], "lengths": np.array([2])}))


def channels_first(g, y):
    return g("Transpose", y, perm=[0, 2, 1])


def size_of_the_steps(g, y):
    return g("Cast", g("Gather", g("Shape", y), 1), to=TensorProto.FLOAT)


WITH_SIX_STEPS_BUILT_IN = {
    "covariance": lambda g, y: g("Div", g("MatMul", channels_first(g, y), y), 6.0),
    "running sum": lambda g, y: g("Mul", g("Gather", g("CumSum", y, 1), -1, axis=1), 1 / 6),
    "before the sum": lambda g, y: g.sum(channels_first(g, g("Div", y, 6.0)), 2),
    "all elements": lambda g, y: g("Div", g("ReduceSum", y, [1, 2]), 48.0),
    "from the shape": lambda g, y: g("Add", g("Gather", y, -1, axis=1), g("Log", size_of_the_steps(g, y))),
    "repeated": lambda g, y: g("Tile", g("ReduceMax", y, axes=[1]), [1, 6, 1]),
}


@pytest.mark.parametrize("head", WITH_SIX_STEPS_BUILT_IN)
def test_a_fixed_number_of_steps_is_not_guessed_to_be_a_count_or_a_scale(head):
    source = unmasked(head=WITH_SIX_STEPS_BUILT_IN[head], sizes=(3, 6))
    with pytest.raises(maskfuse.MaskfuseError, match="may or may not follow from the number of steps"):
        maskfuse.fuse(source, add_mask="lengths", check=False)


def causal_attention_to_constants(g, y):
    memory = g.weights(1, 1, 9, 2 * UNITS)
    rows = g("Concat", g("Shape", y, end=1), [1, 1, 1], axis=0)
    keys = g("Expand", memory, rows)
    return g("Squeeze", g("Attention", g("Unsqueeze", y, [1]), keys, keys, is_causal=1), [1])


def hidden_by_the_lowest_float(g, y):
    scores = g("Min", g("MatMul", y, g.weights(2 * UNITS, 1)), np.finfo(np.float32).min)
    return g("Mul", g("Softmax", scores, axis=1), y)


def resized_features(g, y):
    wider = g("Resize", g("Unsqueeze", y, [1]), "", np.array([1, 1, 1, 2], np.float32), mode="linear")
    return g("Squeeze", wider, [1])


def reversed_as_by_keras(g, y):
    lengths = g("Expand", g("Gather", g("Shape", y), 1), g("Shape", y, end=1))
    return g("ReverseSequence", y, lengths, batch_axis=0, time_axis=1)


@pytest.mark.parametrize(
    ("work", "opset"),
    [
        (causal_attention_to_constants, 23),
        (hidden_by_the_lowest_float, 15),
        (resized_features, 15),
        (reversed_as_by_keras, 15),
    ],
)
def test_work_on_a_sequence_whose_padding_is_nan(work, opset):
    if opset > defs.onnx_opset_version() or (opset > 21 and ORT_RELEASE < (1, 23)):
        pytest.skip(f"needs opset {opset}")
    g = Sketch(opset)
    x = g.input("x", ["batch", "steps", 2 * UNITS])
    g.input("mask", ["batch", "steps"], TensorProto.BOOL)
    source = g.model(work(g, x), *g.native(g.swap(x), width=2 * UNITS)[1])
    feeds = feeds_for(source, 3)
    feeds["x"][~feeds["mask"]] = np.nan
    got = run(maskfuse.fuse(source, add_mask="mask").model, feeds)[0]
    for row, valid in enumerate(feeds["mask"]):
        alone = {name: array[[row]][:, valid] for name, array in feeds.items()}
        assert_close([got[[row]][:, valid]], run(source, alone)[:1])


def test_an_unrolled_layer():
    source = build(form="unrolled", masking=None, steps=6)
    result = maskfuse.fuse(source, add_mask="lengths")
    assert result.report.confirmed and len(result.report.masked) == 1


def test_a_layer_that_has_the_lengths_already_is_left_alone():
    source = with_lengths()
    result = maskfuse.fuse(source, add_mask="lengths")
    assert result.model == source and result.report.masked == () and result.report.confirmed


def test_the_check_sees_a_mask_that_is_turned_round(monkeypatch):
    write_loop = plain_loop.write_loop

    def turned(builder, layer, x, valid, *rest):
        return write_loop(builder, layer, x, valid._replace(name=builder.flip(*valid)), *rest)

    monkeypatch.setattr(plain_loop, "write_loop", turned)
    with pytest.raises(maskfuse.ParityError, match="valid steps alone"):
        maskfuse.fuse(unmasked("lengths"), add_mask="lengths")


@pytest.mark.parametrize("sizes", [None, (3, 6)], ids=["dynamic", "fixed"])
@pytest.mark.quick("dynamic")
def test_the_check_sees_a_head_that_reads_the_padding(sizes, monkeypatch):
    monkeypatch.setattr(Masking, "neutralise", lambda *_: None)
    source = unmasked(head=lambda g, y: g("ReduceMax", y, axes=[1]), sizes=sizes)
    with pytest.raises(maskfuse.ParityError, match="valid steps alone"):
        maskfuse.fuse(source, add_mask="lengths")


def test_nothing_is_written_if_the_check_cannot_run():
    source = unmasked("lengths", head=lambda g, y: y)
    source.graph.node.append(helper.make_node("Mystery", [source.graph.output[1].name], ["z"], domain="com.example"))
    source.opset_import.append(helper.make_opsetid("com.example", 1))
    source.graph.output.append(helper.make_tensor_value_info("z", TensorProto.FLOAT, None))
    with pytest.raises(maskfuse.MaskfuseError, match=r"--add-mask cannot be checked.*--no-check"):
        maskfuse.fuse(source, add_mask="lengths")
    assert len(maskfuse.fuse(source, add_mask="lengths", check=False).report.masked) == 2


def test_a_bidirectional_node_over_reversed_steps_keeps_its_directions():
    g = Sketch()
    x = g("Slice", g.input("x", [7, 6, FEATURES]), [-1], [-99], [1], [-1])
    y, finals = g.native(g.swap(x), direction="bidirectional")
    source = g.model(y, *finals)
    assert_same(maskfuse.fuse(source, target="unrolled", check=False).model, source)


@pytest.mark.parametrize(
    ("make", "name", "reason"),
    [
        (unmasked, "x", "must hold lengths"),
        (unmasked, "t3", "a name that it does not use"),
        (unmasked, "lengths=y", "the model's inputs are"),
        (lambda: unmasked(head=lambda g, y: g("Det", y)), "lengths", "Det node .* nothing is known of Det"),
        (
            lambda: unmasked(head=lambda g, y: g("InstanceNormalization", g("Transpose", y, perm=[0, 2, 1]), *ONES)),
            "lengths",
            "InstanceNormalization node .* reads the padding",
        ),
        (lambda: unmasked(head=lambda g, y: g("Softmax", y, axis=0)), "lengths", "Softmax node .* across the batch"),
        (
            lambda: unmasked(head=lambda g, y: g("MatMul", g("Flatten", y), g.weights(48, 2)), sizes=(3, 6)),
            "lengths",
            "MatMul node .* has a weight for each step",
        ),
        (
            lambda: unmasked(head=lambda g, y: g("Div", g.sum(y, 1), 6.0), sizes=(3, 6)),
            "lengths",
            "Div node .* may or may not follow from the number of steps",
        ),
        (
            lambda: unmasked(head=lambda g, y: g("Gather", y, 3, axis=1), sizes=(3, 6)),
            "lengths",
            "may count from either end",
        ),
        (lambda: (g := Sketch()).model(g("Relu", g.input("x", [1, 2, 3]))), "lengths", "no recurrent layer"),
    ],
)
def test_refusals(make, name, reason):
    with pytest.raises(maskfuse.MaskfuseError, match=reason):
        maskfuse.fuse(make(), add_mask=name)
