"""`stream=True`. What is right is one whole run of the source."""

import numpy as np
import onnx
import pytest
from graphs import build, feeds_for
from natives import FEATURES, FLOAT, INT64, UNITS, Sketch, packed, sorted_by_lengths, summed, with_lengths
from support import CONTROL, ROOT, TARGETS, assert_close, ops, run, session, skip_if_no_reference, stored

import maskfuse
from maskfuse.adapt.stream.states import StateStore
from maskfuse.cli import main
from maskfuse.graph.respelling import Respeller


def shapes(values):
    return {value.name: [d.dim_value or d.dim_param for d in value.type.tensor_type.shape.dim] for value in values}


def in_chunks(result, feeds, cuts=(1, 3, 4)):
    """The outputs of batch-major inputs. `cuts` are the steps at which a new chunk begins."""
    model, names = session(result.model), [value.name for value in result.model.graph.output]
    inputs, (rows, steps) = shapes(result.model.graph.input), next(iter(feeds.values())).shape[:2]
    feeds = {name: np.zeros((rows, *inputs[name][1:]), np.float32) for name in result.report.states} | feeds
    stepped = [name for name in feeds if name not in result.report.states and inputs[name][1:2] in (["steps"], [1])]
    stepped, chunks = [name for name in stepped if feeds[name].shape[1] == steps], []
    for start, end in zip([0, *cuts], [*cuts, steps], strict=True):
        chunk = feeds | {name: feeds[name][:, start:end] for name in stepped}
        chunk |= {"lengths": np.clip(feeds["lengths"] - start, 0, end - start)} if "lengths" in feeds else {}
        chunks.append(dict(zip(names, model.run(None, chunk), strict=True)))
        feeds |= {name: chunks[-1][f"{name}_out"] for name in result.report.states}
    return [[chunk[name] for chunk in chunks] for name in names]


def assert_streams(source, feeds=None, want=None, cuts=(1, 3, 4), **options):
    result = maskfuse.fuse(source, stream=True, **{"check": False, **options})
    onnx.checker.check_model(result.model, full_check=True)
    assert {layer.status for layer in result.report.layers} == {"fused"}
    feeds = feeds or feeds_for(source)
    want = want or run(source, feeds)
    pairs = zip(in_chunks(result, feeds, cuts), want, strict=False)
    assert_close([p[-1] if p[-1].shape == whole.shape else np.concatenate(p, 1) for p, whole in pairs], want)
    return result


@pytest.mark.parametrize("form", ["loop", "scan", "unrolled"])
@pytest.mark.parametrize(
    "changes",
    [
        {"layers": 2, "outputs": ("sequence", "last", "cell")},
        {"cell": "gru", "emit": "zero", "vocabulary": 9, "outputs": ("sequence", "last", "hidden")},
        {"cell": "gru_before", "masking": "lengths", "emit": "zero"},
        {"cell": "rnn", "masking": None, "activation": "relu", "batch": 2},
        {"given_state": True, "masking": "inverted", "peepholes": True},
        {"given_state": True, "emit": "state", "gate": "hard_sigmoid2", "opset": 11},
    ],
    ids=lambda changes: "-".join(changes),
)
@pytest.mark.quick("layers-outputs-*", "cell-emit-vocabulary-outputs-loop", "given_state-emit-gate-opset-scan")
def test_source_forms(form, changes):
    result = assert_streams(build(form=form, steps=6 if form == "unrolled" else None, **changes))
    assert shapes(result.model.graph.input)["x"][:2] == ["batch", "steps"]
    assert {layer.form for layer in result.report.layers} == {form} and not ops(result.model, CONTROL)


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("given_state", [False, True])
@pytest.mark.quick("False-GRU", "True-LSTM")
def test_native_nodes_with_lengths(op, given_state):
    skip_if_no_reference(op)
    result = assert_streams(with_lengths(op, given_state=given_state))
    assert "input 'lengths' now counts the steps within each chunk" in result.report.warnings


@pytest.mark.parametrize("back", ["scatter", "sort"])
@pytest.mark.parametrize("batch", ["batch", 7])
def test_rows_that_are_sorted_by_length_and_put_back(batch, back):
    assert not ops(assert_streams(sorted_by_lengths(batch, back)).model, {"TopK"})


@pytest.mark.parametrize("name", ["keras2/lstm_stack", "keras3/lstm_gru_cells", "keras3/cudnn_lstm"])
def test_exports_against_keras(name):
    path = ROOT / "models" / f"{name}.onnx"
    feeds, want = stored(path)
    assert_streams(onnx.load(path), feeds, list(want.values()))


def test_interface_and_check():
    result = assert_streams(build(batch=3, steps=6, vocabulary=9), check=True)
    inputs, outputs = shapes(result.model.graph.input), shapes(result.model.graph.output)
    assert result.report.confirmed and list(inputs) == ["x", *result.report.states]
    assert [inputs[name] for name in result.report.states] == [["batch", 4]] * 2
    assert [outputs[f"{name}_out"] for name in result.report.states] == [["batch", 4]] * 2


def test_an_input_that_is_a_state_already_stays_the_state():
    result = assert_streams(build(given_state=True, emit="zero"))
    assert result.report.states == ("state0_forward_h", "state0_forward_c")


@pytest.mark.parametrize("target", [*TARGETS, "unrolled"])
@pytest.mark.quick("cpu", "portable")
def test_one_step_at_a_time_in_another_batch(target):
    source = build(form="unrolled", steps=6, batch=2, vocabulary=9, layers=2)
    feeds = feeds_for(source)
    one_row = {"x": feeds["x"][1:]}, [run(source, feeds)[0][1:]]
    result = assert_streams(source, *one_row, range(1, 6), target=target, fix={"x": [1, 1]}, check=target == "generic")
    assert list(shapes(result.model.graph.input).values()) == [[1, 1], *[[1, 4]] * 4]


def test_given_inputs_are_a_whole_run():
    source = build(vocabulary=9)
    result = maskfuse.fuse(source, stream=True, fix={"x": [7, 1]}, inputs=feeds_for(source))
    assert result.report.confirmed


def test_repair_and_stream():
    feeds = feeds_for(summed())
    want = run(maskfuse.fuse(summed(layers=2), repair=True, check=False).model, feeds)
    assert len(assert_streams(summed(layers=2), feeds, want, repair=True).report.repaired) == 2


def around(before=lambda g, x: x, after=lambda g, y: y, batch=2, steps=6):
    g = Sketch()
    y, _ = g.native(g.swap(before(g, g.input("x", [batch, steps, FEATURES]))), op="GRU")
    return g.model(after(g, g.swap(y)))


def channels_first(g, op, x, *operands, **attributes):
    return g("Transpose", g(op, g("Transpose", x, perm=[0, 2, 1]), *operands, **attributes), perm=[0, 2, 1])


def dense_on_rows(g, y, rows=-1, shape=(-1, 6, 2)):
    return g("Reshape", g("Gemm", g("Reshape", y, [rows, UNITS]), g.weights(UNITS, 2), g.weights(2)), shape)


def step_numbers(g, y):
    return g("Unsqueeze", g("Range", 0, g("Gather", g("Shape", y), 1), 1), [1])


def time_distributed(g, y, order=range(6), other_at=None):
    """As Keras 3 writes it over fixed steps."""
    y, weights, other = g.swap(y), g("Identity", g.weights(UNITS, 2)), g.weights(UNITS, 2)
    rows = (g("Squeeze", g("Slice", y, [step], [step + 1], [0]), [0]) for step in order)
    steps = [g("Softmax", g("MatMul", x, other if at == other_at else weights)) for at, x in enumerate(rows)]
    return g.swap(g("Concat", *(g("Unsqueeze", step, [0]) for step in steps), axis=0))


def cropped_as_tf2onnx_does(g, y):
    """Keras' Conv1DTranspose, cut to be causal."""
    wide = g("ConvTranspose", g("Transpose", y, perm=[0, 2, 1]), g.weights(UNITS, 2, 3))
    wanted = g("Add", g("Gather", g("Shape", y), [1]), [2])
    start = g("Div", g("Sub", g("Gather", g("Shape", wide), [2]), wanted), [2])
    cropped = g("Slice", wide, start, g("Add", start, wanted), [2])
    return g("Transpose", g("Slice", cropped, [0], [-2], [2]), perm=[0, 2, 1])


def with_output_shape(g, y):
    return g("Slice", channels_first(g, "ConvTranspose", y, g.weights(UNITS, 2, 3), output_shape=[8]), [0], [6], [1])


def upsampled(g, y):
    return g("Resize", y, "", "", g("Concat", g("Gather", g("Shape", y), [0, 1]), [2 * UNITS], axis=0))


def after_a_block(g, x):
    return channels_first(g, "Conv", g("Concat", np.ones((2, 2, FEATURES), np.float32), x, axis=1), g.weights(3, 3, 3))


STEP_BY_STEP = {
    "TimeDistributed": {"after": time_distributed, "batch": "n"},
    "TimeDistributed of a fixed batch": {"after": time_distributed},
    "a cropped transposed convolution": {"after": cropped_as_tf2onnx_does, "batch": "n", "steps": "t"},
    "a transposed convolution to a shape": {"after": with_output_shape},
    "upsampled features": {"after": upsampled, "batch": "n", "steps": "t"},
    "upsampled to fixed sizes": {"after": upsampled},
    "padding that is joined on": {"before": after_a_block},
    "differences": {"before": lambda g, x: g("Sub", x, g("Slice", g("Pad", x, [0, 1, 0, 0, 0, 0]), [0], [-1], [1]))},
    "baked sizes": {"after": lambda g, y: dense_on_rows(g, y, 12, [2, 6, 2])},
    "baked batch of one": {"after": lambda g, y: dense_on_rows(g, y, 6, [1, 6, 2]), "batch": 1},
    "baked steps": {"after": dense_on_rows, "batch": "n"},
    "a width that is left open": {
        "after": lambda g, y: dense_on_rows(g, y, shape=g("Concat", g("Gather", g("Shape", y), [0, 1]), [-1], axis=0)),
        "batch": "n",
        "steps": "t",
    },
    "heads": {"after": lambda g, y: g("Reshape", g("Softmax", g("Reshape", y, [2, 6, 2, 2])), [2, 6, 4])},
    "last step": {"after": lambda g, y: g("MatMul", g("Gather", y, 5, axis=1), g.weights(UNITS, 2))},
    "last slice": {"after": lambda g, y: g("Flatten", g("Slice", y, [0, 5], [2, 6], [0, 1]))},
    "pointwise convolution": {"before": lambda g, x: channels_first(g, "Conv", x, g.weights(3, 3, 1))},
    "normalisation": {"after": lambda g, y: g("Sub", y, g("ReduceMean", y, axes=[-1]))},
    "repeated constant": {"after": lambda g, y: g("Concat", y, np.tile(g.weights(2), (2, 6, 1)), axis=2)},
    "einsum": {"after": lambda g, y: g("Einsum", y, g.weights(UNITS, 2), equation="...c,cd->...d")},
    "skip": {"after": lambda g, y: g("Concat", y, "x", axis=-1), "batch": "n", "steps": "t"},
}


@pytest.mark.parametrize("name", STEP_BY_STEP)
def test_layers_that_look_at_no_later_step(name):
    result = assert_streams(around(**STEP_BY_STEP[name]))
    assert shapes(result.model.graph.input)["x"] == ["batch", "steps", FEATURES]
    feeds = {"x": np.ones((5, 9, FEATURES), np.float32)}
    assert len(in_chunks(result, feeds)[0][0]) == 5


def test_check_takes_steps_that_were_rolled_up():
    source = around(after=time_distributed, batch="n")
    assert maskfuse.check(source, maskfuse.fuse(source, stream=True, check=False).model).passed


def test_a_context_that_is_repeated_for_each_step():
    def with_context(g, y):
        return g("Concat", y, g("Tile", g("Unsqueeze", g.input("context", ["n", 2]), [1]), [1, 6, 1]), axis=2)

    assert_streams(around(after=with_context, batch="n"))


def test_a_mask_made_of_lengths():
    def zeroed(g, y):
        lengths = g("Unsqueeze", g.input("lengths", ["n"], INT64), [1, 2])
        return g("Where", g("Less", step_numbers(g, y), lengths), y, 0.0)

    assert_streams(around(after=zeroed, batch="n", steps="t"))


def test_the_batch_stays_fixed_where_the_graph_needs_it():
    result = assert_streams(around(after=lambda g, y: g("Add", y, g.weights(2, 1, UNITS))))
    assert list(shapes(result.model.graph.input).values()) == [[2, "steps", FEATURES], [2, UNITS]]
    assert "the batch stays fixed" in result.report.warnings[0]


ACROSS_TIME = {
    "the ReduceMean node .* across time": {"after": lambda g, y: g("ReduceMean", y, axes=[1])},
    "the Softmax node .* across time": {"after": lambda g, y: g("Softmax", y, axis=1)},
    "the MatMul node .* across time": {"after": lambda g, y: g("MatMul", y, g("Transpose", y, perm=[0, 2, 1]))},
    "the Gather node .* across time": {"after": lambda g, y: g("Gather", y, 0, axis=1)},
    "the Slice node .* across time": {"after": lambda g, y: g("Slice", y, [0], [1], [1])},
    "the Slice node .* picks steps": {"after": lambda g, y: time_distributed(g, y, order=[1, 0, 2, 3, 4, 5])},
    "the Slice node .* in the whole run": {"after": lambda g, y: time_distributed(g, y, other_at=3)},
    "the Reshape node .* steps built in": {"after": lambda g, y: g("Reshape", y, [-1, 6, UNITS]), "steps": "t"},
    "output .* has its steps flattened": {"after": lambda g, y: g("Flatten", y, axis=2)},
    "the Add node .* whose values differ along the steps": {"before": lambda g, x: g("Add", x, g.weights(6, FEATURES))},
    "the Sub node .* spreads a layer's last output": {"after": lambda g, y: g("Sub", y, g("Gather", y, [-1], axis=1))},
    "the Mul node .* position of a step": {
        "after": lambda g, y: g("Mul", y, g("Cast", step_numbers(g, y), to=FLOAT)),
        "steps": "t",
    },
    "the Div node .* counts the steps": {
        "after": lambda g, y: g("Div", y, g("Cast", g("Gather", g("Shape", y), 1), to=FLOAT)),
        "steps": "t",
    },
}


@pytest.mark.parametrize("reason", ACROSS_TIME)
def test_what_looks_across_time_is_named(reason):
    with pytest.raises(maskfuse.MaskfuseError, match=f"cannot stream the model: {reason}"):
        maskfuse.fuse(around(**ACROSS_TIME[reason]), stream=True)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: build(directions=("forward", "backward")), "runs backwards"),
        (packed, "ReduceSum node .* looks across time"),
        (summed, "add --repair"),
        (lambda: sorted_by_lengths(back=None), "has its rows sorted by length"),
        (lambda: sorted_by_lengths(back="wrongly"), "sorted by length"),
        (lambda: sorted_by_lengths(beside=True), "sorted beside rows that are not"),
        (lambda: (g := Sketch()).model(g("Relu", g.input("x", [1, 2, 3]))), "no recurrent layer"),
    ],
)
def test_layers_that_cannot_stream(make, reason):
    with pytest.raises(maskfuse.MaskfuseError, match=reason):
        maskfuse.fuse(make(), stream=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("steps", [None, 6])
def test_a_fused_model_is_sent_back_to_its_original(target, steps):
    fused = maskfuse.fuse(build(steps=steps, units=32), target=target, check=False).model
    with pytest.raises(maskfuse.MaskfuseError, match="convert the original"):
        maskfuse.fuse(fused, stream=True)


def test_a_streaming_model_is_sent_back_to_its_original():
    streaming = maskfuse.fuse(around(before=causal), stream=True, check=False).model
    with pytest.raises(maskfuse.MaskfuseError, match="convert the original"):
        maskfuse.fuse(streaming, stream=True)


def test_a_streamed_native_op_keeps_its_state_if_it_is_streamed_again():
    once = maskfuse.fuse(around(), stream=True, check=False)
    twice = maskfuse.fuse(once.model, stream=True)
    assert twice.report.confirmed and twice.report.states == once.report.states


def test_the_stacked_states_of_pytorch_are_checked():
    g = Sketch()
    y, stacked = g.swap(g.input("x", ["batch", "steps", UNITS])), g.input("h", [2, "batch", UNITS])
    for layer in range(2):
        y, _ = g.native(y, op="GRU", width=UNITS, states=[g("Slice", stacked, [layer], [layer + 1], [0])])
    report = maskfuse.fuse(g.model(g.swap(y)), stream=True).report
    assert report.confirmed and report.states == ("h",)


def test_the_check_sees_a_state_that_is_not_handed_on(monkeypatch):
    monkeypatch.setattr(StateStore, "hand_on", lambda self, name, _: self.patch.define(f"{name}_out", name))
    with pytest.raises(maskfuse.ParityError, match="in chunks"):
        maskfuse.fuse(build(), stream=True)


def test_command_line(tmp_path, capsys):
    onnx.save(build(cell="gru"), tmp_path / "a.onnx")
    assert main(["convert", str(tmp_path / "a.onnx"), "--stream", "--no-check"]) == 0
    state = onnx.load(tmp_path / "a.fused.onnx").graph.input[-1].name
    assert f"their _out outputs: {state}" in capsys.readouterr().out


def causal(g, x, size=3, dilation=2, width=FEATURES):
    reach = (size - 1) * dilation
    return channels_first(g, "Conv", x, g.weights(width, width, size), pads=[reach, 0], dilations=[dilation])


def test_a_causal_convolution_keeps_its_past_frames_as_a_state():
    source = around(before=causal, batch="n", steps="t")
    result = maskfuse.fuse(source, stream=True)
    assert result.report.confirmed
    assert list(shapes(result.model.graph.input).values())[1:] == [["batch", FEATURES, 4], ["batch", UNITS]]
    assert maskfuse.check(source, result.model).passed
    assert maskfuse.check(source, maskfuse.fuse(source, stream=True, check=False, fix={"x": [2, 3, 3]}).model).passed
    other = around(before=lambda g, x: causal(g, g("Tanh", x)), batch="n", steps="t")
    assert not maskfuse.check(other, result.model).passed
    for models in (source, result.model), (result.model,):
        timed = maskfuse.bench(*models, batches=[1], seconds=0)
        assert timed.per_step and timed.timings


def test_a_dual_path_model():
    """A bidirectional layer runs across the bands of a frame, and another along time for each band."""
    g, bands = Sketch(), 5
    x = g.input("x", ["batch", "steps", bands, FEATURES])
    batch, steps = (g("Gather", g("Shape", x), [axis]) for axis in (0, 1))
    across, _ = g.native(g.swap(g("Reshape", x, [-1, bands, FEATURES])), op="GRU", direction="bidirectional")
    frames = g("Reshape", g.swap(across), g("Concat", batch, steps, [bands, 2 * UNITS], axis=0))
    rows = g("Reshape", g("Transpose", frames, perm=[1, 0, 2, 3]), g("Concat", steps, [-1, 2 * UNITS], axis=0))
    along, _ = g.native(rows, op="GRU", width=2 * UNITS)
    source = g.model(g.swap(g("Reshape", along, g("Concat", steps, batch, [bands * UNITS], axis=0))))
    result = maskfuse.fuse(source, stream=True)
    (state,) = result.report.states
    assert result.report.confirmed and shapes(result.model.graph.input)[state] == ["batch", bands, UNITS]
    feeds, zeros = feeds_for(source), np.zeros((7, bands, UNITS), np.float32)
    assert_close([np.concatenate(in_chunks(result, feeds | {state: zeros})[0], 1)], run(source, feeds))


def pooled_second_input(g, y):
    return g("Add", y, g("ReduceMean", g.input("other", ["n", "t", UNITS]), axes=[1]))


def in_training(g, y):
    y = g("Transpose", y, perm=[0, 2, 1])
    return g("BatchNormalization", y, *[np.ones(UNITS)] * 4, training_mode=1, outputs=3)[0]


def indices(g, y):
    return g("Cast", g("MaxPool", g("Transpose", y, perm=[0, 2, 1]), kernel_shape=[1], outputs=2)[1], to=FLOAT)


@pytest.mark.parametrize(
    ("after", "name"), [(pooled_second_input, "ReduceMean"), (in_training, "BatchNormalization"), (indices, "MaxPool")]
)
def test_what_only_seems_to_take_each_step_alone(after, name):
    with pytest.raises(maskfuse.MaskfuseError, match=f"cannot stream the model: the {name} node"):
        maskfuse.fuse(around(after=after, batch="n", steps="t"), stream=True, check=False)


def test_lengths_that_have_another_use():
    g = Sketch()
    x, lengths = g.input("x", ["batch", "steps", FEATURES]), g.input("lengths", ["batch"], INT64)
    y, _ = g.native(g.swap(x), g("Cast", lengths, to=onnx.TensorProto.INT32), "GRU")
    source = g.model(g("Div", g.swap(y), g("Cast", g("Unsqueeze", lengths, [1, 2]), to=FLOAT)))
    with pytest.raises(maskfuse.MaskfuseError, match="also reads the lengths"):
        maskfuse.fuse(source, stream=True, check=False)


def test_a_custom_cell():
    assert_streams(build(twist="layer_norm"), target="cpu")


def of_one_row(steps, before=lambda g, x: x):
    """For a batch of 1, tf2onnx writes the Transposes around a layer as Reshapes."""
    g = Sketch()
    y, _ = g.native(g("Reshape", before(g, g.input("x", [1, steps, FEATURES])), [-1, 1, FEATURES]), op="GRU")
    return g.model(g("Reshape", y, [1, -1, UNITS]))


@pytest.mark.parametrize("steps", [6, "t"])
def test_a_batch_of_one_is_freed_with_its_rows_apart(steps):
    source, x = of_one_row(steps), np.random.default_rng(0).random((3, 6, FEATURES), np.float32)
    want = np.concatenate([run(source, {"x": row[None]})[0] for row in x])
    assert_streams(source, {"x": x}, [want])


def test_the_check_sees_rows_that_mix_in_a_batch_that_the_source_does_not_take(monkeypatch):
    respelled = Respeller.respelled

    def without_transposing(self, node):
        is_swap = node.op == "Reshape" and self.tracker.labelled(node.input(0)) and self.tracker.swaps(node)
        return [self.reshaped(self.name_of(node.input(0)), node.outputs[0])] if is_swap else respelled(self, node)

    monkeypatch.setattr(Respeller, "respelled", without_transposing)
    with pytest.raises(maskfuse.ParityError, match="in chunks"):
        maskfuse.fuse(of_one_row(6), stream=True)


def test_one_step_of_one_row_keeps_its_sizes():
    result, x = maskfuse.fuse(of_one_row(1), stream=True), np.random.default_rng(0).random((1, 6, FEATURES), np.float32)
    assert shapes(result.model.graph.input)["x"] == [1, 1, FEATURES] and "one step long" in result.report.warnings[0]
    assert_close([np.concatenate(in_chunks(result, {"x": x}, range(1, 6))[0], 1)], run(of_one_row(6), {"x": x}))


def test_one_step_is_not_taken_for_the_batch_beside_a_convolution():
    """Along the first axis the layer would run, and the convolution would keep no past frames."""
    with pytest.raises(maskfuse.MaskfuseError, match="one of more steps"):
        maskfuse.fuse(of_one_row(1, causal), stream=True)


def test_no_layer_of_one_step_is_left_without_a_state():
    g = Sketch()
    y, _ = g.native(g.input("x", [1, 1, FEATURES]), op="GRU")
    source = g.model(g.native(g.swap(y), op="GRU", width=UNITS)[0])
    with pytest.raises(maskfuse.MaskfuseError, match="does not run along the steps"):
        maskfuse.fuse(source, stream=True)


@pytest.mark.parametrize("given_state", [False, True])
def test_an_lstm_with_a_projection(given_state):
    assert ops(assert_streams(build(twist="projection", given_state=given_state)).model, CONTROL) == []
