"""Wrong models that a check can be fooled by: small outputs, rare sizes and values, and what was never compared."""

import numpy as np
import pytest
from graphs import Graph, Spec, build, feeds_for
from match.test_forms import model_of, value
from onnx import TensorProto
from support import cases_for, run

import maskfuse
from maskfuse.graph.analyse import analyse
from maskfuse.graph.model import Model
from maskfuse.options import Options
from maskfuse.parity.compare import compare
from maskfuse.parity.deviation import measure
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Limit, Tolerance
from maskfuse.runtime.session import Runtime

pytestmark = pytest.mark.usefixtures("warm_runtime")

IDS = value("ids", ["batch", "steps"], TensorProto.INT64)
RNG = np.random.default_rng(0)
TABLE, DENSE = RNG.normal(size=(10000, 4)), RNG.normal(size=(4, 500))


@pytest.fixture(scope="module")
def check():
    """As `maskfuse.check`, in one child process for all tests."""
    with Runtime() as runtime:

        def compared(a, b, **options):
            options = Options(**options)
            models = Model.of(a), Model.of(b)
            runners = (Runner(runtime, model, f"model {name}") for model, name in zip(models, "AB", strict=True))
            return compare(*runners, cases_for(a, options), Tolerance.choose(options, *models))

        yield compared


def size(g, tensor, axis):
    return g("Gather", g("Shape", tensor), axis)


def count(g, axis):
    return g("Range", 0, size(g, "ids", axis), 1)


def pooled(change=lambda g, mask: mask, head=lambda g, y: [y]):
    """The mean embedding under a mask, and whatever `head` makes of it."""
    g = Graph(Spec())
    mask = change(g, g("Not", g("Equal", "ids", 0)))
    kept = g("Where", g("Unsqueeze", mask, [2]), g("Gather", TABLE, "ids"), 0.0)
    outputs = head(g, g("ReduceMean", kept, axes=[1], keepdims=0))
    model = model_of(g, [IDS], [])
    tensors = analyse(model).tensors
    model.graph.output.extend(value(name, None, tensors[name].dtype) for name in outputs)
    return model


def sum_of_mask(g, mask):
    return g("Less", count(g, 1), g("ReduceSum", g("Cast", mask, to=TensorProto.INT64), [1]))


def fresh_softmax(g, y):
    return g("Softmax", g("MatMul", y, DENSE * 1e-3))


HEADS = {
    "tiny": lambda g, y: [g("Mul", y, 1e-7)],
    "softmax": lambda g, y: [fresh_softmax(g, y)],
    "label": lambda g, y: [g("ArgMax", fresh_softmax(g, y), axis=1)],
    "constant label": lambda g, y: [g("ArgMax", g("Add", y, [99.0, 0, 0, 0]), axis=1)],
    "saturated": lambda g, y: [g("Sigmoid", g("Add", y, 40.0))],
    "offset": lambda g, y: [g("Add", g("Mul", y, 0.01), 1000.0)],
    "float16 beside": lambda g, y: [g("Mul", y, 1e-3), g("Cast", "ids", to=TensorProto.FLOAT16)],
    "float16": lambda g, y: [g("Cast", g("Mul", y, 1e-3), to=TensorProto.FLOAT16)],
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_no_output_hides_the_sum_of_the_mask(check, head):
    same = check(pooled(head=head), pooled(head=head))
    assert (same.passed, same.warnings) == (True, ())
    result = check(pooled(head=head), pooled(sum_of_mask, head))
    assert (result.parity.status, result.failure.pattern) == ("failed", "front")
    assert {entry.output for entry in result.grid if not entry.passed} == {result.failure.output}


def test_a_check_that_cannot_see_past_an_output_says_that_it_was_weak(check):
    saturated = pooled(head=HEADS["saturated"])
    result = check(saturated, pooled(sum_of_mask, lambda g, y: [g("Tanh", g("Add", y, 40.0))]))
    assert result.passed and "was weak" in result.warnings[0]


def test_float16_elsewhere_does_not_loosen_an_output(check):
    def model(factor):
        return pooled(head=lambda g, y: [g("Mul", y, factor), g("Cast", y, to=TensorProto.FLOAT16)])

    assert not check(model(1.0), model(1.002)).passed


FAULTS = {
    "one step": lambda g, m: g("Or", m, g("Equal", size(g, "ids", 1), 1)),
    "square": lambda g, m: g("Xor", m, g("Equal", size(g, "ids", 1), size(g, "ids", 0))),
    "long": lambda g, m: g("And", m, g("Less", count(g, 1), 512)),
    "many rows": lambda g, m: g("And", m, g("Unsqueeze", g("Less", count(g, 0), 512), [1])),
    "first id": lambda g, m: g("Greater", "ids", 1),
    "last id": lambda g, m: g("And", m, g("Less", "ids", len(TABLE) - 1)),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_inputs_reach_the_edges(check, fault):
    assert check(pooled(), pooled(fault)).parity.status == "failed"


def features(*inputs, compute):
    g = Graph(Spec())
    return model_of(g, [value("x", ["batch", "steps", 3]), *inputs], [value(compute(g), None)])


def test_valid_steps_have_zeros_in_them(check):
    def masked(reduction):
        def compute(g):
            marks = g("Cast", g("Not", g("Equal", "x", 0.0)), to=TensorProto.FLOAT)
            return g("Mul", "x", g(reduction, marks, axes=[2]))

        return features(compute=compute)

    assert not check(masked("ReduceMax"), masked("ReduceMin")).passed


@pytest.mark.parametrize("honoured", [False, True])
def test_a_flag_takes_both_values(check, honoured):
    flag = value("flag", [], TensorProto.BOOL)
    right = features(flag, compute=lambda g: g("Where", "flag", "x", g("Neg", "x")))
    wrong = features(flag, compute=lambda g: g("Identity" if honoured else "Neg", "x"))
    assert check(right, right).passed and not check(right, wrong).passed


def test_lengths_differ_between_inputs(check):
    other = value("y", ["batch", "other", 3])
    right = features(other, compute=lambda g: g("Identity", "y"))
    cut = features(other, compute=lambda g: g("Slice", "y", [0], size(g, "x", [1]), [1]))
    assert not check(right, cut).passed
    joined = features(other, compute=lambda g: g("Add", "y", g("Mul", "x", 0.0)))
    result = check(right, joined)
    assert result.parity.status == "failed" and "takes fewer shapes" in result.parity.detail
    assert check(joined, right).parity == maskfuse.report.Parity("passed", 0.0)


def test_features_lie_where_the_model_centres_them():
    mean, deviation = np.array([47.6, -122.3, 5e4]), np.array([1e-3, 1e-2, 300])
    model = features(compute=lambda g: g("MatMul", g("Div", g("Sub", "x", mean), deviation), np.eye(3)))
    full = next(case for case in cases_for(model, Options()) if case.pattern == "full")
    assert 0.5 < np.abs(run(model, full.feeds)[0]).max() < 5


def test_a_binary_input_is_a_mask_with_every_pattern():
    model = features(value("mask", ["batch", "steps"]), compute=lambda g: g("Mul", "x", g("Unsqueeze", "mask", [2])))
    cases = cases_for(model, Options(assume_binary=["mask"]))
    assert all(np.isin(case.feeds["mask"], (0, 1)).all() for case in cases)
    front = next(case.feeds for case in cases if case.pattern == "front")
    assert (front["mask"][0, 0], front["mask"][0, -1]) == (0, 1) and front["x"].all()


def test_values_that_were_not_compared_are_counted(check):
    source = build(masking="blend", outputs=("hidden",))
    feeds = feeds_for(source, 6, 6)
    feeds["x"][~feeds["mask"]] = np.nan
    result = check(source, maskfuse.fuse(source, check=False).model, inputs=feeds)
    assert result.passed
    assert result.warnings[0].startswith("20 of 24 values") and "gives numbers for 20" in result.warnings[0]


def test_fewer_shapes_are_warned_of():
    (warning,) = maskfuse.check(build(), build(batch=2)).warnings[:1]
    assert warning == "model B takes fewer shapes than model A: input 'x' is [2, ?, 3], not [?, ?, 3]"


def test_garbage_in_the_empty_rows_of_the_reference_is_no_alarm(check):
    def reversed_twice(g):
        once = g("ReverseSequence", "x", "lengths", batch_axis=0, time_axis=1)
        return g("ReverseSequence", once, "lengths", batch_axis=0, time_axis=1)

    lengths = value("lengths", ["batch"], TensorProto.INT64)
    unchanged = features(lengths, compute=lambda g: g("Identity", "x"))
    assert check(features(lengths, compute=reversed_twice), unchanged).passed


def test_cases_shrink_to_suit_the_widest_tensor():
    g = Graph(Spec())
    wide = g("Softmax", g("MatMul", g("Gather", TABLE, "ids"), np.zeros((4, 50000))))
    model = model_of(g, [IDS], [value(g("ArgMax", wide, axis=2), None, TensorProto.INT64)])
    assert 50 < max(case.feeds["ids"].size for case in cases_for(model, Options())) <= 2**22 // 50000


def test_a_difference_is_placed_in_any_piece():
    want = np.zeros((3, 2**18), np.float32)
    got = want.copy()
    got[0, 1], got[2, 5] = 1, 2
    deviation = measure(got, want, Limit(1e-5, 0))
    assert (deviation.passed, deviation.index, deviation.largest) == (False, (2, 5), 2)
