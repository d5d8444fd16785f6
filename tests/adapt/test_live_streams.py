"""Streams with look-ahead and strides, and `maskfuse.Stream`. What is right is one whole run of the source."""

import json

import numpy as np
import onnx
import pytest
from graphs import build
from natives import FEATURES, FLOAT, UNITS, Sketch
from stream_runs import run, session

import maskfuse
from maskfuse.adapt.stream.clock import Clock
from maskfuse.cli import main

END = 2**63 - 1


def along_time(g, op, x, *operands, **attributes):
    return g("Transpose", g(op, g("Transpose", x, perm=[0, 2, 1]), *operands, **attributes), perm=[0, 2, 1])


def gru(g, x, width=FEATURES):
    return g.swap(g.native(g.swap(x), op="GRU", width=width)[0])


def conv(g, x, size=3, **attributes):
    return along_time(g, "Conv", x, g.weights(FEATURES, FEATURES, size), g.weights(FEATURES), **attributes)


def model_of(layers, shape=(2, 24, FEATURES), opset=17):
    g = Sketch(opset)
    return g.model(layers(g, g.input("x", shape)))


def same_and_strided(g, x):
    return gru(g, conv(g, conv(g, x, pads=[1, 1]), size=2, strides=[2]))


def waveform(g, x):
    frames = g("Conv", g("Unsqueeze", x, [1]), g.weights(FEATURES, 1, 8), pads=[4, 0], strides=[4])
    y = g("Transpose", gru(g, g("Transpose", frames, perm=[0, 2, 1])), perm=[0, 2, 1])
    return g("Squeeze", g("ConvTranspose", y, g.weights(UNITS, 1, 8), strides=[4]), [1])


def spectra(g, x):
    bins = g("STFT", g("Unsqueeze", x, [2]), 2, np.hanning(4), 4)
    return gru(g, g("ReduceL1", bins, axes=[3], keepdims=0))


def centred_spectra(g, x):
    return spectra(g, g("Pad", x, [0, 2, 0, 2], mode="reflect"))


def running_mean(g, x):
    return gru(g, g("Sub", x, g("Div", g("CumSum", x, 1), np.arange(1.0, 25.0).reshape(24, 1))))


def running_mean_of_any_length(g, x):
    counts = g("Range", 1, g("Add", g("Gather", g("Shape", x), 1), 1), 1)
    return gru(g, g("Div", g("CumSum", x, 1), g("Unsqueeze", g("Cast", counts, to=FLOAT), [1])))


def next_frame(g, x):
    shifted = g("Concat", g("Slice", x, [1], [END], [1]), np.zeros((2, 1, FEATURES)), axis=1)
    return gru(g, g("Add", x, shifted))


def repeated(g, x):
    return g("Resize", gru(g, x), "", np.array([1.0, 2.0, 1.0]))


def stacked_after_look_ahead(g, x):
    return gru(g, g("Reshape", conv(g, x, pads=[1, 1]), [0, -1, 2 * FEATURES]), width=2 * FEATURES)


def stack_of_windows(g, x):
    """`Tensor.unfold`, as PyTorch's older exporter writes it."""
    windows = [g("Unsqueeze", g("Slice", x, [start], [start + 3], [1]), [1]) for start in range(0, 22, 2)]
    return gru(g, g("Concat", *windows, axis=1))


def windows_by_a_range(g, x):
    """`functional.unfold`, as PyTorch's older exporter writes it."""
    starts = g("Range", 0, g("Sub", g("Gather", g("Shape", x), 1), 2), 1)
    indices = g("Add", g("Unsqueeze", starts, [0]), np.arange(3).reshape(3, 1))
    return gru(g, g("Transpose", g("Gather", x, indices, axis=1), perm=[0, 2, 1]))


def regrouped_features(g, x):
    return gru(g, g("ReduceMax", g("Reshape", x, [2, 24, FEATURES, 5]), axes=[3], keepdims=0))


ANY = ("n", "t", FEATURES)
FIXED = (2, 24, FEATURES)
# The layers, the input's shape, the hop and the delay.
STREAMS = {
    "same": (lambda g, x: gru(g, conv(g, x, pads=[1, 1])), ANY, 1, 1),
    "valid": (lambda g, x: gru(g, conv(g, x)), FIXED, 1, 2),
    "same and strided": (same_and_strided, ANY, 2, 1),
    "steps that are no whole hops": (same_and_strided, (2, 23, FEATURES), 2, 1),
    "a hop of seven": (lambda g, x: gru(g, conv(g, x, size=7, strides=[7])), ANY, 7, 0),
    "waveform": (waveform, ("n", "t"), 4, 0),
    "spectra": (spectra, (2, 24), 2, 1),
    "centred spectra": (centred_spectra, ("n", "t"), 2, 1),
    "unfolded": (lambda g, x: gru(g, g("Gather", x, np.arange(11)[:, None] * 2 + np.arange(3), axis=1)), (2, 24), 2, 1),
    "a stack of windows": (stack_of_windows, (2, 24), 2, 1),
    "windows by a range": (windows_by_a_range, ("n", "t"), 1, 2),
    "stacked after look-ahead": (stacked_after_look_ahead, ANY, 2, 1),
    "running mean": (running_mean, FIXED, 1, 0),
    "running mean of any length": (running_mean_of_any_length, ANY, 1, 0),
    "next frame": (next_frame, FIXED, 1, 1),
    "repeated": (repeated, FIXED, 1, 0),
    "regrouped features": (regrouped_features, (2, 24, 5, FEATURES), 1, 0),
}


def signal(shape, steps=56):
    sizes = [{"n": 3, "t": steps}.get(size, size) for size in shape]
    return np.random.default_rng(0).normal(size=sizes).astype(np.float32)


def pushed(live, x, cuts=(1, 1, 2, 7, 8, 19)):
    parts = [part for chunk in np.split(x, cuts, axis=1) for part in live.push({"x": chunk}).values()]
    return np.concatenate(parts, axis=1)


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.quick("same and strided", "waveform", "spectra", "running mean")
def test_the_joined_outputs_are_the_first_steps_of_a_whole_run(name):
    layers, shape, hop, delay = STREAMS[name]
    source = model_of(layers, shape)
    result = maskfuse.fuse(source, stream=True)
    assert result.report.confirmed
    assert (result.report.hop, list(result.report.delays.values())) == (hop, [delay])
    x = signal(shape)
    got = pushed(maskfuse.Stream(result.model), x)
    (want,) = run(source, {"x": x})
    assert want.shape[1] - 4 <= got.shape[1] <= want.shape[1]
    np.testing.assert_allclose(got, want[:, : got.shape[1]], atol=1e-4)


@pytest.fixture(scope="module")
def strided():
    return maskfuse.fuse(model_of(same_and_strided, ANY), stream=True, check=False)


def zero_states(result, rows):
    states = [value for value in result.model.graph.input if value.name in result.report.states]
    shapes = {value.name: [dim.dim_value or rows for dim in value.type.tensor_type.shape.dim] for value in states}
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def test_a_chunk_that_is_no_multiple_of_the_hop_fails(strided):
    loaded = session(strided.model, is_optimised=True)
    loaded.run(None, {"x": signal(ANY, 4), **zero_states(strided, 3)})
    with pytest.raises(Exception, match="a_chunk_must_be_a_multiple_of_2_steps"):
        loaded.run(None, {"x": signal(ANY, 5), **zero_states(strided, 3)})
    with pytest.raises(maskfuse.MaskfuseError, match="chunks of 3 steps, but the model needs a multiple of 2"):
        maskfuse.fuse(model_of(same_and_strided, ANY), stream=True, fix={"x": [1, 3, FEATURES]})


def test_the_metadata_says_how_to_run_it(strided):
    (entry,) = strided.model.metadata_props
    output = strided.model.graph.output[0].name
    assert entry.key == "maskfuse.stream"
    assert json.loads(entry.value) == {
        "hop": 2,
        "delays": {output: 1},
        "states": {name: f"{name}_out" for name in strided.report.states},
        "time_axes": {"x": 1},
        "output_time_axes": {output: 1},
        "lengths": [],
    }


def test_the_counter_stops_growing_and_a_row_of_zeros_starts_anew(strided):
    loaded = session(strided.model, is_optimised=True)
    x = signal(ANY, 8)
    first, *states = loaded.run(None, {"x": x, **zero_states(strided, 3)})
    carried = dict(zip(strided.report.states, states, strict=True))
    assert carried["warm_up_state_0"].tolist() == [[2]] * 3
    for state in states:
        state[1] = 0
    second, *states = loaded.run(None, {"x": x, **carried})
    assert dict(zip(carried, states, strict=True))["warm_up_state_0"].tolist() == [[2]] * 3
    np.testing.assert_allclose(second[1, 1:], first[1, 1:], atol=1e-6)


def test_reset_and_an_array_that_is_filled_again(strided):
    live = maskfuse.Stream(strided.model)
    x = signal(ANY)
    want = pushed(live, x)
    live.push({"x": x[:, :3]})
    live.reset()
    buffer = np.empty((3, 1, FEATURES), np.float32)
    parts = []
    for step in range(x.shape[1]):
        buffer[:] = x[:, step : step + 1]
        parts += live.push({"x": buffer}).values()
    np.testing.assert_allclose(np.concatenate(parts, axis=1), want, atol=1e-5)


def test_a_fixed_chunk_takes_pushes_of_any_length():
    source = model_of(same_and_strided, ANY)
    result = maskfuse.fuse(source, stream=True, fix={"x": [3, 4, FEATURES]})
    assert result.report.confirmed and maskfuse.check(source, result.model).passed
    got = pushed(maskfuse.Stream(result.model), signal(ANY))
    np.testing.assert_allclose(got, run(source, {"x": signal(ANY)})[0][:, :27], atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"y": signal(ANY)}, r"a dictionary with the inputs \['x'\]"),
        (signal(ANY), "a dictionary"),
        ({"x": "text"}, "must be an array of float32"),
        ({"x": np.zeros((3, 4))}, r"has the shape \[3, 4\]"),
        ({"x": np.zeros((5, 4, FEATURES))}, "other sizes than in the last push"),
    ],
)
def test_a_bad_push_is_a_clear_error(strided, inputs, reason):
    live = maskfuse.Stream(strided.model)
    live.push({"x": signal(ANY, 3)})
    with pytest.raises(maskfuse.MaskfuseError, match=reason):
        live.push(inputs)


def test_a_model_that_was_not_streamed_is_a_clear_error():
    source = model_of(gru)
    with pytest.raises(maskfuse.MaskfuseError, match="convert its source with --stream"):
        maskfuse.Stream(source)
    onnx.helper.set_model_props(source, {"maskfuse.stream": '{"hop": 0}'})
    with pytest.raises(maskfuse.MaskfuseError, match="is damaged"):
        maskfuse.Stream(source)


def test_the_check_sees_a_layer_that_runs_before_the_signal_starts(monkeypatch):
    monkeypatch.setattr(Clock, "finish", lambda self: self.store.hand_on(*self._counter))
    with pytest.raises(maskfuse.ParityError, match="in chunks"):
        maskfuse.fuse(model_of(same_and_strided, ANY), stream=True)


def test_bench_times_whole_hops(strided):
    assert maskfuse.bench(model_of(same_and_strided, ANY), strided.model, batches=[1], seconds=0).per_step


def test_a_running_sum_along_frequency_is_not_taken_for_time():
    g = Sketch()
    y = g("Conv", g.input("x", [2, 1, 12, 10]), g.weights(2, 1, 3, 1), pads=[2, 0, 0, 0])
    assert maskfuse.fuse(g.model(g("CumSum", y, 3)), stream=True, check=False).report.time_axes == {"x": 2}


@pytest.mark.parametrize("changes", [{"given_state": True}, {"emit": "zero", "cell": "gru"}])
@pytest.mark.quick("changes0")
def test_a_mask_waits_for_a_layer_that_is_late(changes):
    source = build(masking="inverted", **changes)
    for node in source.graph.node:
        node.input[:] = ["late" if name == "x" else name for name in node.input]
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.array([0, -1, 0, 0, 1, 0], np.int64), "ahead"))
    source.graph.node.insert(0, onnx.helper.make_node("Pad", ["x", "ahead"], ["late"]))
    report = maskfuse.fuse(source, stream=True).report
    assert report.confirmed and "mask_state_0" in report.states


def test_the_command_says_the_hop_and_the_delay(tmp_path, capsys):
    onnx.save(model_of(same_and_strided), tmp_path / "a.onnx")
    assert main(["convert", str(tmp_path / "a.onnx"), "--stream", "--no-check"]) == 0
    assert "hop: 2; delay in steps: 1 for" in capsys.readouterr().out


@pytest.mark.parametrize("rows", [1, "n"])
def test_a_model_of_one_step_without_an_axis_of_time(rows):
    def policy(g, x):
        return g("Squeeze", g.native(g("Unsqueeze", x, [0]))[0], [0])

    result = maskfuse.fuse(model_of(policy, (rows, FEATURES)), stream=True)
    assert result.report.confirmed and len(result.report.states) == 2
    x = signal((6, 1 if rows == 1 else 3, FEATURES))
    live = maskfuse.Stream(result.model)
    got = [output for step in x for output in live.push({"x": step}).values()]
    whole = model_of(lambda g, x: g.native(x)[0], x.shape)
    np.testing.assert_allclose(got, run(whole, {"x": x})[0], atol=1e-5)


def test_every_node_that_stops_it_is_listed():
    def layers(g, x):
        centred = g("Sub", x, g("ReduceMean", x, axes=[1]))
        y = g.swap(g.native(g.swap(centred), op="GRU", direction="reverse")[0])
        return g("Softmax", y, axis=1)

    source = model_of(layers)
    source.graph.node[-1].doc_string = "/lib/site-packages/torch/nn.py(9): softmax\n/home/a/net.py(31): forward"
    with pytest.raises(maskfuse.MaskfuseError) as caught:
        maskfuse.fuse(source, stream=True)
    first, second, third = str(caught.value).split("; ")
    assert "ReduceMean" in first and first.endswith("it reduces all the steps to one")
    assert "runs backwards" in second
    assert "Softmax" in third and third.endswith("(net.py:31)")


def last_step(g, y):
    return g("Gather", y, -1, axis=1)


REFUSED = {
    "computed from padding after the signal's end": lambda g, x: last_step(g, gru(g, conv(g, x, pads=[1, 1]))),
    "the last of 24 steps, where no chunk": lambda g, x: last_step(g, gru(g, conv(g, x, size=5, strides=[5]))),
    "its window takes in all the steps": lambda g, x: along_time(g, "AveragePool", gru(g, x), kernel_shape=[24]),
    "the CumSum node .* looks across time": lambda g, x: gru(g, g("CumSum", x, 1, reverse=1)),
    "whose values differ along the steps": lambda g, x: gru(g, g("Div", g("CumSum", x, 1), g.weights(24, 1))),
    "not just for one window": lambda g, x: conv(g, g("Relu", g("Pad", x, [0, 2, 0, 0, 0, 0], mode="edge"))),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_stream_cannot_give(reason):
    with pytest.raises(maskfuse.MaskfuseError, match=reason):
        maskfuse.fuse(model_of(REFUSED[reason]), stream=True, check=False)


def test_look_ahead_alone_does_not_show_which_axis_is_time():
    g = Sketch()
    y = g("Conv", g.input("x", [2, 1, 12, 10]), g.weights(2, 1, 3, 3), pads=[1, 1, 1, 1])
    with pytest.raises(maskfuse.MaskfuseError, match="does not show which axis"):
        maskfuse.fuse(g.model(g("ReduceMean", y, axes=[2])), stream=True, check=False)


def test_padding_in_front_alone_still_shows_which_axis_is_time():
    g = Sketch()
    y = g("Conv", g.input("x", [2, 1, 12, 10]), g.weights(2, 1, 3, 3), pads=[2, 1, 0, 1])
    assert maskfuse.fuse(g.model(y), stream=True, check=False).report.time_axes == {"x": 2}


# Pushes of one size go straight to the model. A stream must notice each way in which a push differs from those.
SIGNAL = signal(ANY)


@pytest.fixture(scope="module", params=[gru, same_and_strided])
def steady_models(request):
    source = model_of(request.param, ANY)
    return source, maskfuse.fuse(source, stream=True, check=False).model


def joined(live, chunks):
    return np.concatenate([output for chunk in chunks for output in live.push({"x": chunk}).values()], axis=1)


def assert_starts_whole_run(got, source):
    want = run(source, {"x": SIGNAL})[0]
    assert want.shape[1] - 2 <= got.shape[1]
    np.testing.assert_allclose(got, want[:, : got.shape[1]], atol=1e-5)


@pytest.mark.parametrize("sizes", [[2] * 27, [2] * 5 + [1] + [2] * 5 + [1] + [4] * 5, [4] * 4 + [0] * 2 + [3] * 8])
def test_runs_of_equal_pushes(steady_models, sizes):
    source, streamed = steady_models
    assert_starts_whole_run(joined(maskfuse.Stream(streamed), np.split(SIGNAL, np.cumsum(sizes), axis=1)), source)


def test_other_types_among_equal_pushes(steady_models):
    source, streamed = steady_models
    chunks = np.split(SIGNAL, 28, axis=1)
    chunks[5:10] = [chunk.astype(np.float64) for chunk in chunks[5:10]]
    chunks[15] = chunks[15].tolist()
    assert_starts_whole_run(joined(maskfuse.Stream(streamed), chunks), source)


def test_a_reset_after_equal_pushes(steady_models):
    source, streamed = steady_models
    live = maskfuse.Stream(streamed)
    joined(live, np.split(SIGNAL, 28, axis=1))
    live.reset()
    assert_starts_whole_run(joined(live, np.split(SIGNAL, 28, axis=1)), source)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"y": SIGNAL[:, :2]}, "a dictionary with the inputs"),
        ({"x": SIGNAL[:, :2], "y": SIGNAL[:, :2]}, "a dictionary with the inputs"),
        ({"x": SIGNAL[:, :2].astype(complex)}, "must be an array of float32"),
        ({"x": np.zeros((len(SIGNAL), 2, FEATURES + 1), np.float32)}, "has the shape"),
    ],
)
def test_a_bad_push_among_equal_ones_is_refused_and_changes_nothing(steady_models, bad, reason):
    source, streamed = steady_models
    live = maskfuse.Stream(streamed)
    chunks = np.split(SIGNAL, 28, axis=1)
    first = joined(live, chunks[:9])
    with pytest.raises(maskfuse.MaskfuseError, match=reason):
        live.push(bad)
    assert_starts_whole_run(np.concatenate([first, joined(live, chunks[9:])], axis=1), source)
