"""The results in other runtimes. The table of runtimes in docs/targets.md is what these tests ran."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import build, feeds_for, side_by_side
from natives import Sketch
from samples import UNUSUAL, USUAL, native_stack
from support import PACKAGES, ROOT, assert_close, fuse_all, installed, run, stored

import maskfuse
from maskfuse.graph.model import Model
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime

EXPORTS = [
    *(
        f"keras2/{name}"
        for name in ("bilstm_concat", "lstm_states", "lstm_hard_sigmoid", "unrolled_lstm", "lstm_opset9")
    ),
    *(f"keras3/{name}" for name in ("lstm_embedding", "bigru_sum", "gru_reset_before", "cudnn_bidirectional")),
]
FIXED = {"batch": 7, "steps": 6}


@pytest.fixture(scope="module", params=[installed(name) for name in PACKAGES])
def run_there(request):
    """Runs a model in one child process, which is started again if the model crashes it."""
    runtime = Runtime(name=request.param)

    def outputs_of(model, feeds, want):
        if not runtime.is_running:
            runtime.__exit__()
            runtime.__enter__()
        with runtime.load(Model.of(model)) as session:
            return [np.asarray(a, b.dtype).reshape(b.shape) for a, b in zip(session.run(feeds), want, strict=True)]

    outputs_of.title = runtime.title
    with runtime:
        yield outputs_of


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.quick("*-keras3/lstm_embedding")
def test_portable_gives_what_keras_gives(run_there, name):
    path = ROOT / "models" / f"{name}.onnx"
    feeds, outputs = stored(path)
    fused = fuse_all(path, target="portable", fix={name: array.shape for name, array in feeds.items()})
    want = [outputs[value.name] for value in fused.graph.output]
    assert_close(run_there(fused, feeds, want), want)


@pytest.mark.parametrize("target", ["portable", "unrolled"])
@pytest.mark.parametrize("layer", USUAL + UNUSUAL, ids=str)
@pytest.mark.quick("*-{'cell': 'gru_before'}-portable")
def test_with_fixed_sizes(run_there, layer, target):
    source = build(**layer, **FIXED)
    want = run(source, feeds := feeds_for(source))
    assert_close(run_there(fuse_all(source, target=target), feeds, want), want)


@pytest.mark.parametrize("target", ["portable", "unrolled"])
def test_a_softplus_of_large_values(run_there, target):
    source = build(cell="rnn", activation="softplus", **FIXED)
    feeds = feeds_for(source)
    feeds["x"] *= 100
    want = run(source, feeds)
    assert want[0].max() > 100
    assert_close(run_there(fuse_all(source, target=target), feeds, want), want, 1e-3)


@pytest.mark.quick("openvino")
def test_a_nan_in_a_valid_step(run_there):
    if run_there.title in ("tract", "MNN"):
        pytest.skip("its arithmetic does not keep a NaN")
    source = build(**FIXED)
    feeds = feeds_for(source)
    feeds["x"][4, 2, 0] = np.nan
    (want,) = run(source, feeds)
    (got,) = run_there(fuse_all(source, target="portable"), feeds, [want])
    assert np.isnan(want).any() and np.array_equal(np.isnan(got), np.isnan(want))


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.quick("mnn-18")
def test_a_nan_in_the_padding_goes_nowhere(run_there, opset):
    source = build(**FIXED, opset=opset)
    feeds = feeds_for(source)
    want = run(source, feeds)
    feeds["x"][~feeds["mask"]] = np.nan
    assert_close(run_there(fuse_all(source, target="portable"), feeds, want), want)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("masking", "output"), [(None, "hidden"), ("where", "hidden"), ("where", "sequence")])
@pytest.mark.quick("*-where-hidden-2")
def test_fewer_rows_than_units(run_there, batch, masking, output):
    source = build(batch=batch, steps=6, masking=masking, outputs=(output,))
    want = run(source, feeds := feeds_for(source))
    assert_close(run_there(fuse_all(source, target="portable"), feeds, want), want)


@pytest.mark.parametrize("target", ["portable", "generic"])
@pytest.mark.parametrize("layer", USUAL, ids=str)
@pytest.mark.quick("openvino-*'vocabulary'*")
def test_dynamic_sizes_are_right_or_refused(run_there, layer, target):
    source = build(**layer)
    want = run(source, feeds := feeds_for(source))
    try:
        got = run_there(fuse_all(source, target=target), feeds, want)
    except (Rejected, Crashed):
        assert run_there.title != "OpenVINO"
        # The refusal must be of this model's sizes, and not of every model.
        fixed = fuse_all(build(**layer, **FIXED), target="portable")
        assert_close(run_there(fixed, feeds, want), want)
    else:
        assert_close(got, want)


@pytest.mark.parametrize("layer", USUAL + UNUSUAL, ids=str)
@pytest.mark.quick("*-{'cell': 'gru_before'}")
def test_generic_is_right_or_refused(run_there, layer):
    source = build(**layer, **FIXED)
    result, want = maskfuse.fuse(source, check=False), run(source, feeds := feeds_for(source))
    try:
        assert_close(run_there(result.model, feeds, want), want)
    except (Rejected, Crashed):
        assert layer in UNUSUAL or run_there.title == "tract"
        assert_close(run_there(fuse_all(source, target="portable"), feeds, want), want)


@pytest.mark.parametrize(
    "layer", [{"cell": "gru_before"}, {"peepholes": True}, {"peepholes": True, "opset": 9}, {"gate": "tanh"}], ids=str
)
@pytest.mark.quick("tract-*")
def test_a_guarded_op_is_right_or_refused_after_onnxslim(run_there, layer):
    source = build(**layer, masking=None, **FIXED)
    slim = pytest.importorskip("onnxslim").slim(fuse_all(source))
    want = run(source, feeds := feeds_for(source))
    with contextlib.suppress(Rejected, Crashed):
        assert_close(run_there(slim, feeds, want), want)


@pytest.mark.parametrize("target", ["portable", "generic"])
@pytest.mark.parametrize("cells", [("lstm", "lstm"), ("gru", "rnn", "lstm")], ids=str)
@pytest.mark.quick("openvino-*-portable")
def test_layers_side_by_side_on_one_input(run_there, cells, target):
    if (run_there.title, target) == ("tract", "generic"):
        pytest.skip("tract refuses sequence_lens")
    source = side_by_side(*(build(cell=cell, vocabulary=5, seed=seed, **FIXED) for seed, cell in enumerate(cells)))
    want = run(source, feeds := feeds_for(source))
    assert_close(run_there(fuse_all(source, target=target), feeds, want), want)


@pytest.mark.parametrize("direction", ["forward", "backward", "bidirectional"])
@pytest.mark.quick("*-backward")
def test_native_layers_whose_inner_sequence_is_returned(run_there, direction):
    source = native_stack(direction)
    fused, feeds = maskfuse.fuse(source, check=False, target="portable").model, feeds_for(source)
    want = run(source, feeds)
    assert_close(run_there(fused, feeds, want), want)
    assert maskfuse.fuse(fused, check=False, target="portable").model == fused


@pytest.mark.parametrize("target", ["portable", "unrolled"])
@pytest.mark.quick("mnn-*")
def test_padding_of_negative_zeros(run_there, target):
    path = ROOT / "models" / "keras3" / "gru_reset_after.onnx"
    ((name, x),) = stored(path)[0].items()
    feeds = {name: np.where(x == 0, np.float32(-0.0), x)}
    want = run(path, feeds)
    assert_close(run_there(fuse_all(path, target=target, fix={name: x.shape}), feeds, want), want)


@pytest.mark.quick("mnn")
def test_padding_of_negative_zeros_before_a_loop_that_is_only_copied_out(run_there):
    source, g = build(twist="batch_norm", **FIXED), Sketch()
    g.names = (f"front{number}" for number in range(9))
    g("Not", g("Equal", g("Gather", "x", 0, axis=2), 0.0))
    g.nodes[-1].output[0] = "mask"
    source.graph.CopyFrom(
        onnx.helper.make_graph(
            [*g.nodes, *source.graph.node],
            "masked",
            source.graph.input[:1],
            source.graph.output,
            [*g.stored, *source.graph.initializer],
        )
    )
    feeds = feeds_for(source)
    feeds["x"][:3, :2] = -0.0
    want = run(source, feeds)
    assert_close(run_there(fuse_all(source, target="unrolled"), feeds, want), want)


def test_a_stream_that_repeats_its_previous_output(run_there):
    source = build(given_state=True, emit="previous")
    fix = {value.name: feeds_for(source)[value.name].shape for value in source.graph.input}
    streaming = fuse_all(source, target="portable", stream=True, fix=fix)
    want = run(streaming, feeds := feeds_for(streaming))
    assert_close(run_there(streaming, feeds, want), want)


@pytest.mark.quick("openvino")
def test_a_mask_that_each_step_takes_from_its_ids(run_there):
    path = ROOT / "models" / "exporters" / "pytorch" / "traced_embedding_in_step.onnx"
    feeds, outputs = stored(path)
    fused, want = fuse_all(path, target="portable", fix={"tokens": feeds["tokens"].shape}), [outputs["y"]]
    assert_close(run_there(fused, feeds, want), want)


@pytest.mark.parametrize("target", ["portable", "unrolled", "generic"])
@pytest.mark.quick("portable")
def test_in_onnxruntime_web(target, tmp_path):
    modules = Path(os.environ.get("NODE_PATH", ROOT / "node_modules"))
    if not shutil.which("node") or not (modules / "onnxruntime-web").is_dir():
        pytest.skip("needs Node.js and `npm install --no-save onnxruntime-web`")
    jobs, wanted = [], []
    for number, layer in enumerate(USUAL + UNUSUAL):
        source, path = (
            build(**layer, steps=None if layer in USUAL and target != "unrolled" else 6),
            tmp_path / f"{number}.onnx",
        )
        onnx.save(fuse_all(source, target=target), path)
        feeds = feeds_for(source)
        tensors = {name: [a.dtype.name, (a * 1).reshape(-1).tolist(), a.shape] for name, a in feeds.items()}
        jobs.append({"model": str(path), "feeds": tensors})
        wanted.append(run(source, feeds))
    script, environment = Path(__file__).parents[1].joinpath("run_web.cjs"), {**os.environ, "NODE_PATH": str(modules)}
    done = subprocess.run(
        ["node", script], input=json.dumps(jobs), env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-2000:]
    for got, want in zip(json.loads(done.stdout), wanted, strict=True):
        assert_close([np.float32(data).reshape(dims) for data, dims in got], want)
