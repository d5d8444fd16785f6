"""Which axis of which input is time: proved by the graph, named by the user, or an error."""

import numpy as np
import onnx
import pytest
from natives import FEATURES, INT64, UNITS, Sketch
from onnx import TensorProto
from support import assert_close, run, session

import maskfuse
from maskfuse.cli import main

RNG = np.random.default_rng(0)
VALID = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 1], [1, 1, 1, 1]], bool)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def encoder_decoder(source_steps="source", target_steps="target", ids=True):
    g = Sketch()
    if ids:
        src = g("Gather", g.weights(5, FEATURES), g.input("src", ["batch", source_steps], INT64))
    else:
        src = g.input("src", ["batch", source_steps, FEATURES])
    _, finals = g.native(g.swap(src), op="GRU")
    y, _ = g.native(g.swap(g.input("tgt", ["batch", target_steps, FEATURES])), op="GRU", states=finals)
    return g.model(g.swap(y))


@pytest.mark.parametrize("steps", [("source", "target"), (None, None), (4, 4)], ids=str)
@pytest.mark.quick("(None, None)")
def test_a_mask_on_the_source_leaves_the_decoder_alone(steps):
    source = encoder_decoder(*steps)
    result = maskfuse.fuse(source, add_mask="src")
    assert result.report.confirmed and result.report.time_axes == {"src": 1} and len(result.report.masked) == 1
    feeds = {"src": RNG.integers(1, 5, (4, 4)) * VALID, "tgt": normal(4, 4, FEATURES)}
    (got,) = run(result.model, feeds)
    for row, valid in enumerate(VALID):
        alone = {"src": feeds["src"][[row]][:, valid], "tgt": feeds["tgt"][[row]]}
        assert_close([got[[row]]], run(encoder_decoder(), alone))


def test_lengths_that_could_belong_to_either_sequence_need_an_owner():
    source = encoder_decoder(ids=False)
    with pytest.raises(maskfuse.MaskfuseError, match="--add-mask n=src or --add-mask n=tgt"):
        maskfuse.fuse(source, add_mask="n")
    result = maskfuse.fuse(source, add_mask=["n=src", "m=tgt"])
    assert result.report.confirmed and result.report.time_axes == {"src": 1, "tgt": 1}
    feeds = {"src": normal(2, 5, FEATURES), "tgt": normal(2, 3, FEATURES)}
    (got,) = run(result.model, feeds | {"n": np.array([2, 4]), "m": np.array([3, 1])})
    assert_close([got[:1]], run(source, {"src": feeds["src"][:1, :2], "tgt": feeds["tgt"][:1]}))
    assert_close([got[1:, :1]], run(source, {"src": feeds["src"][1:, :4], "tgt": feeds["tgt"][1:, :1]}))


def test_the_command_line_keeps_every_mask_and_says_which_axes_it_took(tmp_path, capsys):
    onnx.save(encoder_decoder(), tmp_path / "a.onnx")
    assert main(["convert", str(tmp_path / "a.onnx"), "--add-mask", "src", "--add-mask", "m=tgt", "--no-check"]) == 0
    assert "time is axis 1 of src, axis 1 of tgt" in capsys.readouterr().out


def test_two_masks_for_one_sequence_are_an_error():
    with pytest.raises(maskfuse.MaskfuseError, match="both mark the steps of 'src'"):
        maskfuse.fuse(encoder_decoder(), add_mask=["src", "n=src"])


def time_major(mask_sizes):
    g = Sketch()
    x = g.input("x", ["steps", "batch", FEATURES])
    g.input("mask", mask_sizes, TensorProto.BOOL)
    return g.model(g.native(x, op="GRU")[1][0])


@pytest.mark.parametrize(
    ("sizes", "time_axis", "axis"),
    [(["batch", "steps"], None, 1), (["steps", "batch"], None, 0), (["batch", None], None, 1), ([None, None], 0, 0)],
)
@pytest.mark.quick("sizes0-*")
def test_a_mask_beside_a_time_major_input_is_read_by_its_own_axes(sizes, time_axis, axis):
    source = time_major(sizes)
    result = maskfuse.fuse(source, add_mask="mask", time_axis=None if time_axis is None else {"mask": time_axis})
    assert result.report.confirmed and result.report.time_axes == {"x": 0, "mask": axis}
    x = normal(4, 4, FEATURES)
    (got,) = run(result.model, {"x": x, "mask": VALID if axis else VALID.T})
    for row, valid in enumerate(VALID):
        assert_close([got[:, [row]]], run(source, {"x": x[valid][:, [row]], "mask": VALID}))


def test_a_mask_whose_axes_nothing_shows_needs_the_option():
    with pytest.raises(maskfuse.MaskfuseError, match="--time-axis mask:1 or --time-axis mask:0"):
        maskfuse.fuse(time_major([None, None]), add_mask="mask")


def frequency_then_time(steps, direction):
    """A layer along the 5 bands of each frame, and one along the frames."""
    g = Sketch()
    frames = g("Reshape", g.input("x", [1, steps, 5, FEATURES]), [-1, 5, FEATURES])
    _, (summary,) = g.native(g.swap(frames), op="GRU")
    return g.model(g.swap(g.native(g.swap(summary), op="GRU", width=UNITS, direction=direction)[0]))


def in_chunks(model, feeds, names, axis=1):
    """The first output of each chunk."""
    loaded = session(model)
    states = {
        value.name: np.zeros([size if isinstance(size, int) else 1 for size in value.shape], np.float32)
        for value in loaded.get_inputs()
        if value.name not in feeds
    }
    results = []
    for chunks in zip(*(np.split(feeds[name], [1, 4], axis) for name in names), strict=True):
        outputs = loaded.run(None, feeds | dict(zip(names, chunks, strict=True)) | states)
        by_name = dict(zip((value.name for value in loaded.get_outputs()), outputs, strict=True))
        states = {name: by_name[f"{name}_out"] for name in states}
        results.append(outputs[0])
    return results


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_of_two_fixed_axes_with_a_layer_neither_is_streamed_unasked(direction):
    with pytest.raises(maskfuse.MaskfuseError, match=r"does not show which axis .* --time-axis x:[12]"):
        maskfuse.fuse(frequency_then_time(6, direction), stream=True, check=False)


@pytest.mark.parametrize(("steps", "time_axis"), [(6, {"x": 1}), (6, {"x": -3}), ("steps", None)])
@pytest.mark.quick("steps-None")
def test_the_named_or_the_dynamic_axis_is_streamed(steps, time_axis):
    source = frequency_then_time(steps, "forward")
    result = maskfuse.fuse(source, stream=True, time_axis=time_axis)
    assert result.report.confirmed and result.report.time_axes == {"x": 1}
    feeds = {"x": normal(1, 6, 5, FEATURES)}
    assert_close([np.concatenate(in_chunks(result.model, feeds, ["x"]), 1)], run(source, feeds))


def test_frequency_is_not_streamed_because_time_cannot_be():
    with pytest.raises(maskfuse.MaskfuseError, match=r"runs backwards|does not show which axis"):
        maskfuse.fuse(frequency_then_time("steps", "bidirectional"), stream=True, check=False)


def two_sequences():
    g = Sketch()
    finals = [g.native(g.swap(g.input(name, ["batch", None, FEATURES])), op="GRU")[1][0] for name in "ab"]
    return g.model(g("Add", *finals))


def test_two_sequences_are_not_streamed_as_one_unasked():
    with pytest.raises(maskfuse.MaskfuseError, match="--time-axis a:1 or --time-axis b:1"):
        maskfuse.fuse(two_sequences(), stream=True, check=False)


@pytest.mark.parametrize(("names", "steps_of_b"), [("a", 9), ("ab", 6)])
@pytest.mark.quick("a-9")
def test_only_the_named_sequences_are_fed_in_chunks(names, steps_of_b):
    source = two_sequences()
    result = maskfuse.fuse(source, stream=True, time_axis=dict.fromkeys(names, 1))
    assert result.report.confirmed and len(result.report.states) == len(names)
    feeds = {"a": normal(1, 6, FEATURES), "b": normal(1, steps_of_b, FEATURES)}
    assert_close(in_chunks(result.model, feeds, names)[-1:], run(source, feeds))


def test_a_decoder_is_streamed_while_its_encoder_stays_whole():
    source = encoder_decoder(ids=False)
    result = maskfuse.fuse(source, stream=True)
    assert result.report.confirmed and result.report.time_axes == {"tgt": 1}
    feeds = {"src": normal(1, 9, FEATURES), "tgt": normal(1, 6, FEATURES)}
    assert_close([np.concatenate(in_chunks(result.model, feeds, ["tgt"]), 1)], run(source, feeds))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"stream": True, "time_axis": {"c": 1}}, "the model's inputs are"),
        ({"stream": True, "time_axis": {"a": 3}}, "declared with 3 axes"),
        ({"stream": True, "time_axis": "a:1"}, "such as"),
        ({"time_axis": {"a": 1}}, "is for --stream and --add-mask"),
        ({"masked_steps": "zero"}, "is for --repair"),
    ],
)
def test_bad_options(options, reason):
    with pytest.raises(maskfuse.MaskfuseError, match=reason):
        maskfuse.fuse(two_sequences(), **options)


def test_of_two_sequences_with_outputs_one_is_not_streamed_because_the_other_cannot_be():
    g = Sketch()
    ahead, _ = g.native(g.swap(g.input("a", ["batch", None, FEATURES])), op="GRU")
    both_ways, _ = g.native(g.swap(g.input("b", ["batch", None, FEATURES])), op="GRU", direction="bidirectional")
    with pytest.raises(maskfuse.MaskfuseError, match="--time-axis a:1 or --time-axis b:1"):
        maskfuse.fuse(g.model(ahead, both_ways), stream=True, check=False)
