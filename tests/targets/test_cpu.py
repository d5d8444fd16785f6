"""The cpu target: each of its ways, its choice between them, and tuning."""

import numpy as np
import onnx
import pytest
from graphs import GATES, Graph, Spec, build, feeds_for
from samples import WIDE
from support import (
    BOTH,
    CONTROL,
    EXAMPLE,
    NATIVE,
    assert_close,
    assert_same,
    attributes,
    body,
    fuse_all,
    nodes,
    ops,
    run,
    session,
    written_as,
)

import maskfuse
from maskfuse.pipeline import timing, tune
from maskfuse.pipeline.timing import Pace
from maskfuse.targets.cpu import LANES, LEAN_LOOP, Way
from maskfuse.targets.cpu import NATIVE as NATIVE_OPS

WAYS = pytest.mark.parametrize("way", [Way(LANES), Way(LEAN_LOOP)], ids=["lanes", "lean"])


def with_head(source, head):
    """With `head(g, sequence)` as the only output."""
    g = Graph(Spec(opset=source.opset_import[0].version), names=(f"head{number}" for number in range(99)))
    source.graph.output[0].name = head(g, source.graph.output[0].name)
    source.graph.node.extend(g.nodes)
    source.graph.initializer.extend(g.stored)
    return source


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize(
    "layer",
    [
        {"outputs": ("last",), "vocabulary": 5, "opset": 11},
        {"outputs": ("sequence", "hidden", "cell"), "given_state": True, "emit": "state", "directions": ("backward",)},
        {"directions": BOTH, "layers": 2, "emit": "zero", "masking": "lengths", "opset": 18},
    ],
    ids=["last", "states", "stack"],
)
@pytest.mark.parametrize("threads", [1, None])
@pytest.mark.quick("None-stack-lstm", "None-states-gru", "1-last-gru_before", "None-last-rnn")
def test_exact_on_every_side_of_its_choice(cell, layer, threads):
    source = build(cell=cell, **WIDE, **layer)
    fused = fuse_all(source, target="cpu", threads=threads)
    assert ops(fused, {"If"})
    assert_same(fused, source, sizes=[(1, 9), (7, 6), (33, 12), (97, 21), (1000, 1), (7, 300)])
    again = maskfuse.fuse(fused, check=False, target="cpu")
    assert (again.model, again.report.layers) == (fused, ())


def test_confirmed_and_barely_larger():
    source = build(**WIDE, outputs=("last",))
    result = maskfuse.fuse(source, target="cpu", threads=1)
    assert result.report.confirmed
    assert "Loop" in ops(result.model)
    assert result.model.ByteSize() <= 1.25 * fuse_all(source).ByteSize()


def test_a_tiny_layer_is_one_node():
    assert ops(fuse_all(EXAMPLE, target="cpu"), NATIVE | CONTROL) == ["LSTM"]


@WAYS
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, 3e38, -1e30])
@pytest.mark.parametrize("cell", ["lstm", "gru", "gru_before"])
@pytest.mark.quick("lstm-nan-*", "gru-3e+38-*")
def test_no_row_changes_another(cell, poison, way):
    source = build(cell=cell, directions=BOTH, layers=2, outputs=("hidden", "sequence"), scale=0.8)
    feeds, fused = feeds_for(source, 21, 6), session(written_as(source, way))
    want, is_clean = run(source, feeds), np.arange(21) % 3 > 0
    feeds["x"][~is_clean] = poison
    assert_close([y[is_clean] for y in fused.run(None, feeds)], [y[is_clean] for y in want], tolerance=5e-5)


def test_a_bad_row_of_an_embedding_stays_in_its_own_rows():
    source = build(vocabulary=6)
    table = onnx.numpy_helper.to_array(source.graph.initializer[0]).copy()
    table[[0, 5]] = np.nan
    source.graph.initializer[0].raw_data = table.tobytes()
    feeds = feeds_for(source, 21, 6)
    feeds["x"][0] = 5
    assert_close([run(written_as(source, Way(LANES)), feeds)[0][1:]], [run(source, feeds)[0][1:]])


HEADS = {
    "dense": lambda g, y: g("Softmax", g("Add", g("MatMul", y, np.arange(20.0).reshape(4, 5) / 9), np.arange(5.0))),
    "normalisation": lambda g, y: g("LayerNormalization", g("Relu", y), np.arange(4.0), np.ones(4)),
}


@WAYS
@pytest.mark.parametrize("emit", ["previous", "zero"])
@pytest.mark.parametrize("head", HEADS)
def test_per_step_layers_run_on_the_valid_steps_alone(head, emit, way):
    source = with_head(build(emit=emit, opset=18), HEADS[head])
    fused = written_as(source, way)
    assert next(node for node in fused.graph.node if fused.graph.output[0].name in node.output).op_type == "Gather"
    assert_same(fused, source)


@pytest.mark.parametrize(
    "head",
    [lambda g, y: g("Softmax", y, axis=1), lambda g, y: g("Add", y, np.arange(6.0).reshape(6, 1))],
    ids=["softmax over time", "positions"],
)
def test_a_layer_that_looks_across_time_is_left_after_the_block(head):
    source = with_head(build(steps=6), head)
    assert_same(written_as(source, Way(LANES)), source)


def test_a_fixed_small_batch_has_no_control_flow_and_can_be_quantised(tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization", exc_type=ImportError)
    source = build(**WIDE, outputs=("last",))
    fused = fuse_all(source, target="cpu", fix={"x": (16, 9, 40)})
    assert ops(fused, NATIVE | CONTROL | {"TopK"}) == ["TopK", "LSTM"]
    onnx.save(fused, tmp_path / "fused.onnx")
    quantization.quantize_dynamic(tmp_path / "fused.onnx", tmp_path / "small.onnx")
    small, feeds = onnx.load(tmp_path / "small.onnx"), feeds_for(source, 16, 9)
    assert "DynamicQuantizeLSTM" in ops(small) and small.ByteSize() < 0.45 * fused.ByteSize()
    assert_close(run(small, feeds), run(source, feeds), tolerance=0.03)


def narrow(g, y, width):
    return g("MatMul", y, np.sin(np.arange(2.0 * width)).reshape(width, 2))


NARROW_HEADS = {
    "dense": lambda g, y, width: g("Softmax", g("Add", narrow(g, y, width), np.arange(2.0))),
    "bypassed": lambda g, y, width: g("Mul", narrow(g, y, width), g("ReduceMean", y, axes=[2])),
    "second": lambda g, y, width: narrow(g, g("Tanh", y), width),
}


@pytest.mark.parametrize("way", [Way(NATIVE_OPS), Way(LANES), Way(LEAN_LOOP)], ids=lambda way: way.lowering)
@pytest.mark.parametrize("head", NARROW_HEADS)
@pytest.mark.parametrize(
    "layer", [{"layers": 2}, {"directions": ("backward",)}, {"directions": BOTH}, {"directions": BOTH, "merge": "Add"}]
)
@pytest.mark.quick("layer0-dense-*", "layer1-bypassed-lanes", "layer2-second-lean Loop")
def test_a_narrow_dense_layer(layer, head, way):
    width = 8 if layer == {"directions": BOTH} else 4
    source = with_head(
        build(**layer, emit="zero" if width == 8 else "previous"), lambda g, y: NARROW_HEADS[head](g, y, width)
    )
    fused = written_as(source, way)
    assert_same(fused, source, sizes=[(1, 1), (7, 6), (21, 3)])
    if way.lowering == LEAN_LOOP:
        in_loop = [node.op_type for node in body(fused).node]
        assert ("MatMul" in in_loop) == (head == "dense" and "merge" not in layer)


def test_a_native_op_two_graphs_down_has_its_matrices_made_there():
    """ONNX Runtime does not pack a matrix from further out, and lanes then take nearly twice the time."""
    fused = fuse_all(build(**WIDE, outputs=("last",)), target="cpu", threads=1)
    graph = fused.graph
    for _ in "one row", "native ops", "lanes":
        branches = attributes(first_in(graph, "If"))
        taken, graph = branches["then_branch"], branches["else_branch"]
        assert set(first_in(taken, "LSTM").input[1:3]) <= {name for node in taken.node for name in node.output}


def first_in(graph, op):
    return next(node for node in graph.node if node.op_type == op)


def test_a_simple_rnn_gets_a_loop_under_cpu_and_advice_under_generic():
    for layer in {"masking": None}, {"form": "unrolled", "steps": 4}, {}:
        source = build(cell="rnn", **WIDE, **layer)
        assert "--target cpu" in maskfuse.fuse(source, check=False).report.advice[0]
        fused = fuse_all(source, target="cpu")
        assert "Gemm" in ops(fused)
        assert_same(fused, source, sizes=[(1, 4), (300, 4)])


@pytest.fixture
def fastest(monkeypatch):
    """Makes the candidate at a position win the race."""

    def rig(position):
        def race(sessions, seconds):
            winner = list(sessions)[position % len(sessions)]
            return {name: Pace(1.0 if name == winner else 2.0, 0.0, 5) for name in sessions}

        monkeypatch.setattr(timing, "_paces", race)

    return rig


def test_tuning_writes_the_fastest(fastest):
    source = build(**WIDE)
    fastest(2)
    result = maskfuse.fuse(source, tune=True, batch=8)
    names = [trial.lowering for trial in result.report.tuning]
    assert (names[:3], "lean Loop" in names) == (["the source", "native ops", "2 lanes"], True)
    assert [trial.lowering for trial in result.report.tuning if trial.chosen] == ["2 lanes"]
    assert (result.report.target, result.report.confirmed) == ("cpu", True)
    assert "TopK" in ops(result.model) and not ops(result.model, CONTROL)
    assert "a batch of 8" in result.report.warnings[0]
    assert_same(result.model, source)


def test_tuning_keeps_a_source_that_is_the_fastest(fastest):
    source = build(cell="rnn")
    fastest(0)
    result = maskfuse.fuse(source, tune=True, inputs=feeds_for(source))
    assert result.model == source
    assert [(layer.status, layer.reason_code) for layer in result.report.layers] == [("kept", "slower")]


def test_tuning_really_runs_each_candidate(monkeypatch):
    monkeypatch.setattr(tune, "_SECONDS_EACH", 0.0)
    trials = maskfuse.fuse(build(steps=3), target="portable", tune=True, check=False).report.tuning
    assert [trial.lowering for trial in trials] == ["plain steps", "portable, untuned"]
    assert [trial.chosen for trial in trials] == [trial.ms == min(t.ms for t in trials) for trial in trials]


def test_tuning_for_a_batch_that_the_model_does_not_take():
    with pytest.raises(maskfuse.MaskfuseError, match="cannot tune for a batch of 8: the model takes a batch of 2"):
        maskfuse.fuse(build(batch=2), tune=True, batch=8)


def test_every_new_node_has_a_name():
    assert all(node.name for node in nodes(fuse_all(build(**WIDE), target="cpu").graph))


@pytest.mark.parametrize("batch", [1, 7, 500])
def test_token_ids_mean_what_they_mean_in_the_source(batch):
    source = build(**WIDE, vocabulary=5, outputs=("last",))
    fused, feeds = session(fuse_all(source, target="cpu")), feeds_for(source, batch, 4)
    feeds["x"][0] = [-1, -5, 0, 4]
    assert_close(fused.run(None, feeds), run(source, feeds))
    for outside in 5, -6:
        feeds["x"][0, 0] = outside
        with pytest.raises(Exception, match=r"(?i)out of (data bounds|range)"):
            fused.run(None, feeds)
