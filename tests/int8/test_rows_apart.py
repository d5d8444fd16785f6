"""In int8, a row's error stays within the limit whatever the other rows and the padding hold."""

import dataclasses
import itertools

import numpy as np
import onnx
import pytest
from graphs import Spec, build, feeds_for
from natives import Sketch
from onnx import TensorProto, helper, numpy_helper
from support import BOTH, CONTROL, TARGETS, nodes, ops, run, session

import maskfuse
from maskfuse.int8 import lstm, products, rounding

LARGE = Spec(features=40, units=96, scale=0.1)
OUTLIERS = (3, -10, 40, 1e4, -1e30, np.inf, -np.inf, np.nan)
KERNELS = {"DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
LAYERS = {
    "lstm": {},
    "pair": {"directions": BOTH, "outputs": ("last",)},
    "stack": {"layers": 2, "emit": "zero"},
    "fed states": {"given_state": True, "outputs": ("sequence", "cell")},
    "tokens and fed states": {"given_state": True, "vocabulary": 30},
    "unbounded": {"activation": "relu", "vocabulary": 30, "given_state": True, "scale": 0.05},
    "unmasked": {"masking": None},
    "wide gru": {"cell": "gru", "units": 256, "scale": 0.05, "given_state": True},
    "custom": {"activation": "swish", "units": 256, "scale": 0.04},
    "hard gates": {"gate": "hard_sigmoid2", "units": 256, "scale": 0.05, "opset": 11},
}


def layer(**changes):
    return build(dataclasses.replace(LARGE, **changes))


def in_int8(source, target="generic"):
    return maskfuse.fuse(source, target=target, int8=True, check=False).model


def change(model, shape, function):
    """Applies the function to each stored matrix of that shape."""
    tensors = [tensor for tensor in model.graph.initializer if tuple(tensor.dims) == shape]
    assert tensors
    for tensor in tensors:
        tensor.CopyFrom(numpy_helper.from_array(function(numpy_helper.to_array(tensor)).astype("f"), tensor.name))


def with_dense_in_front(source, width=256):
    features = source.graph.input[0].type.tensor_type.shape.dim[2]
    matrix = np.random.default_rng(1).normal(size=(width, features.dim_value)) / np.sqrt(width)
    features.dim_value = width
    for node in nodes(source.graph):
        node.input[:] = ["dense" if name == "x" else name for name in node.input]
    source.graph.initializer.append(numpy_helper.from_array(matrix.astype("f"), "front"))
    source.graph.node.insert(0, helper.make_node("MatMul", ["x", "front"], ["dense"]))
    return source


def with_head(source, units, classes=700):
    matrix = np.random.default_rng(2).normal(size=(units, classes))
    source.graph.initializer.append(numpy_helper.from_array(matrix.astype("f"), "head"))
    source.graph.node.append(helper.make_node("MatMul", [source.graph.output[0].name, "head"], ["scores"]))
    source.graph.output[0].CopyFrom(helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["b", "t", classes]))
    return source


def disturbed(feeds, name, outlier, rng):
    """With the outlier somewhere in the last row of one input, and in all its padding."""
    values = feeds[name].copy()
    values[-1][rng.random(values[-1].shape) < rng.choice([0.05, 1])] = outlier
    if name == "x" and "mask" in feeds:
        values[~feeds["mask"]] = outlier
    return {**feeds, name: values}


def assert_rows_apart(source, target, seed, size=1.0):
    """The oracle is the source, on the inputs without any outlier."""
    rng = np.random.default_rng(seed)
    oracle = session(source, reference=True)
    small = session(in_int8(source, target))
    # These batches take each of the ways that `cpu` has.
    for rows in (3, 9, 70):
        feeds = feeds_for(source, rows, 5, seed=6 * seed)
        floats = [name for name, values in feeds.items() if values.dtype.kind == "f"]
        for name in floats:
            feeds[name] = (feeds[name] * size if name == "x" else np.tanh(feeds[name] / 3)).astype("f")
        wanted = oracle.run(None, feeds)
        for name, outlier in itertools.product(floats, OUTLIERS):
            results = small.run(None, disturbed(feeds, name, outlier, rng))
            for got, want in zip(results, wanted, strict=True):
                error = np.abs(got[:-1] - want[:-1]).max()
                assert error < 0.1 * np.ptp(want[:-1], axis=0).max(), (rows, name, outlier)


@pytest.mark.parametrize("target", ["generic", "cpu"])
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.quick("lstm-generic", "stack-cpu", "fed states-generic", "custom-cpu")
def test_an_outlier_stays_in_its_row(kind, target):
    assert_rows_apart(layer(**LAYERS[kind]), target, seed=list(LAYERS).index(kind))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.quick("0", "1")
def test_drawn_models_keep_rows_apart(seed):
    rng = np.random.default_rng(seed)
    features = int(rng.choice([3, 256]))
    source = layer(
        cell=str(rng.choice(["lstm", "lstm", "gru"])),
        features=features,
        scale=0.06,
        given_state=bool(rng.integers(2)),
        activation=str(rng.choice(["tanh", "relu"])),
        opset=int(rng.choice([11, 15, 18])),
        seed=seed,
    )
    source = with_head(with_dense_in_front(source), LARGE.units)
    assert_rows_apart(source, ("cpu", *TARGETS)[seed % 5], seed)


def test_quiet_rows_keep_their_digits_beside_a_loud_one():
    assert_rows_apart(layer(bias=False), "cpu", seed=0, size=0.02)


@pytest.mark.parametrize("target", ["generic", "cpu"])
@pytest.mark.parametrize("layers", [1, 2])
def test_quiet_rows_keep_their_digits_beside_a_loud_state(layers, target):
    g = Sketch(17)
    y = g("Gather", g.weights(30, 16) * np.float32(0.003), g.input("x", ["steps", "batch"], TensorProto.INT64))
    states = ["", "", "", g.input("c", [1, "batch", 96])]
    for width in (16, 96)[:layers]:
        weights = g.weights(1, 384, width) / width**0.5, g.weights(1, 384, 96) / 8
        y = g("Squeeze", g("LSTM", y, *weights, *states, hidden_size=96), [1])
        states = []
    source = g.model(y)
    rng = np.random.default_rng(0)
    feeds = {"x": rng.integers(30, size=(6, 2)), "c": (rng.normal(size=(1, 2, 96)) * [[0], [20]]).astype("f")}
    (got,), (want,) = run(in_int8(source, target), feeds), run(source, feeds)
    assert np.abs(got - want)[:, 0].max() < 0.05 * np.ptp(want[:, 0])


@pytest.mark.parametrize("target", ["generic", "cpu"])
def test_a_token_with_a_huge_embedding_stays_in_its_row(target):
    source = layer(vocabulary=30)
    change(source, (30, 40), lambda table: table * np.where(np.arange(30) == 29, 300, 1)[:, None])
    for rows in (3, 9):
        feeds = feeds_for(source, rows)
        feeds["x"][-1] = 29
        (got,), (want,) = run(in_int8(source, target), feeds), run(source, feeds)
        assert np.abs(got - want)[:-1].max() < 0.05 * np.ptp(want[:-1])


def with_raw_feature(source, shape, factor):
    """Scales the weights of the first feature. Returns the sizes that the features have."""
    sizes = np.where(np.arange(shape[0]) == 0, factor, 1).astype("f")
    change(source, shape, lambda kernel: kernel / sizes[:, None])
    return sizes


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("factor", [1e4, 1e-4])
@pytest.mark.parametrize("features", [40, 4, "dense"])
@pytest.mark.quick("40-10000.0-cpu", "dense-0.0001-generic")
def test_features_of_any_scale_keep_their_weights(features, factor, target):
    if features == "dense":
        source = with_dense_in_front(layer(features=256, units=8))
        sizes = with_raw_feature(source, (256, 256), factor)
    else:
        source = layer(features=features)
        sizes = with_raw_feature(source, (features, 4 * LARGE.units), factor)
    feeds = feeds_for(source, 9)
    feeds["x"] *= sizes
    small = in_int8(source, target)
    (got,), (want,) = run(small, feeds), run(source, feeds)
    assert np.abs(got - want).max() < 0.04 * np.ptp(want)


@pytest.mark.parametrize("target", ["generic", "cpu"])
@pytest.mark.parametrize("changes", [{}, {"layers": 2, "directions": BOTH}], ids=["one", "stack"])
def test_a_known_range_needs_no_float_kernel(changes, target):
    small = in_int8(layer(vocabulary=30, batch=2, **changes), target)
    assert "DynamicQuantizeLSTM" in ops(small) and not ops(small, {"LSTM", *CONTROL})


@pytest.mark.parametrize("rows", [2, 16])
def test_ordinary_features_run_in_int8_under_cpu(rows):
    source = layer(batch=rows)
    small = in_int8(source, "cpu")
    (choice,) = (node for node in small.graph.node if node.op_type == "If")
    small.graph.output.add(name=choice.input[0])
    feeds = feeds_for(source)
    assert run(small, feeds)[-1]
    assert not run(small, {**feeds, "x": feeds["x"] * 100})[-1]


def test_a_product_keeps_a_nan_and_takes_an_empty_batch():
    source = with_dense_in_front(layer(features=256, units=8))
    small = in_int8(source)
    assert ops(small, KERNELS) == ["DynamicQuantizeMatMul"]
    feeds = feeds_for(source)
    feeds["x"][4, 2, 7] = np.nan
    np.testing.assert_allclose(run(small, feeds)[0], run(source, feeds)[0], atol=0.1)
    assert run(small, {name: values[:0] for name, values in feeds.items()})[0].shape == (0, 6, 8)


def test_the_check_sees_an_outlier_in_another_row(monkeypatch):
    monkeypatch.setattr(lstm, "_always_fits", lambda *_: True)
    result = maskfuse.fuse(layer(), int8=True)
    assert not ops(result.model, KERNELS)
    assert any("times the largest value in the first step" in warning for warning in result.report.warnings)


@pytest.mark.thorough
def test_the_check_sees_large_padding(monkeypatch):
    monkeypatch.setattr(products, "_normalised", lambda builder, x, rank: (x, builder.name(np.ones((), "f"))))
    source = with_dense_in_front(layer(features=256, units=8, batch=1, outputs=("last",)))
    result = maskfuse.fuse(source, int8=True)
    assert not ops(result.model, KERNELS)
    assert any("in the second step of the first row" in warning for warning in result.report.warnings)


@pytest.mark.thorough
def test_the_check_sees_weights_that_were_rounded_away(monkeypatch):
    source = layer(features=32, units=16, scale=0.2)
    change(source, (32, 64), lambda kernel: kernel * np.where(np.arange(32) < 4, 3, 0.5)[:, None])
    with_raw_feature(source, (32, 64), 1e4)
    assert maskfuse.fuse(source, int8=True).report.confirmed
    monkeypatch.setattr(rounding, "_MAX_RELATIVE_ERROR", np.inf)
    with pytest.raises(maskfuse.ParityError, match="as large as their weights are small"):
        maskfuse.fuse(source, int8=True)


@pytest.mark.parametrize("kind", ["lstm", "fed states", "tokens and fed states"])
@pytest.mark.quick("lstm")
def test_the_check_passes_sound_arithmetic(kind):
    result = maskfuse.fuse(layer(**LAYERS[kind]), target="cpu", int8=True)
    assert result.report.confirmed and ops(result.model, KERNELS)


def test_nothing_is_returned_unchecked_unless_that_is_asked_for():
    source = layer()
    source.opset_import.append(helper.make_opsetid("example", 1))
    source.graph.node.append(helper.make_node("Unknown", [source.graph.output[0].name], ["z"], domain="example"))
    source.graph.output.append(helper.make_tensor_value_info("z", TensorProto.FLOAT, [None]))
    with pytest.raises(maskfuse.MaskfuseError, match=r"could not be checked: .*cannot load.*--inputs.*--no-check"):
        maskfuse.fuse(source, int8=True)
    onnx.checker.check_model(in_int8(source))


def test_a_sampled_output_is_left_out_of_the_check():
    source = layer(features=8, units=16)
    source.graph.node.append(helper.make_node("RandomNormalLike", [source.graph.output[0].name], ["noise"]))
    source.graph.output.insert(0, helper.make_tensor_value_info("noise", TensorProto.FLOAT, None))
    assert maskfuse.fuse(source, int8=True).report.int8.status == "passed"


def assert_first_row_keeps_its_digits(source, target, feeds):
    (got,), (want,) = run(in_int8(source, target), feeds), run(source, feeds)
    assert np.abs(got[0] - want[0]).max() < 0.05 * np.ptp(want[0])


@pytest.mark.parametrize("target", ["generic", "cpu"])
def test_a_quiet_row_keeps_its_digits_through_a_stack(target):
    source = layer(layers=2, bias=False, masking=None)
    feeds = feeds_for(source, 3)
    feeds["x"] *= np.array([0.01, 20, 20], "f")[:, None, None]
    assert_first_row_keeps_its_digits(source, target, feeds)


@pytest.mark.parametrize("target", ["generic", "cpu"])
def test_faint_rows_of_an_embedding_keep_their_digits(target):
    source = layer(vocabulary=30, bias=False)
    change(source, (30, 40), lambda table: table * np.where(np.arange(30) < 5, 0.01, 1)[:, None])
    feeds = feeds_for(source, 3)
    feeds["x"][0] = 3
    feeds["x"][1:] = 20
    assert_first_row_keeps_its_digits(source, target, feeds)
