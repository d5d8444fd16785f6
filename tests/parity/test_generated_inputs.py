"""The inputs that the check makes up reach the rare sizes and values at which a model may be wrong."""

import numpy as np
import pytest
from graphs import Graph, Spec
from onnx import TensorProto
from samples import model_of, value
from support import cases_for, run

import maskfuse
from maskfuse.options import Options
from parity.support import IDS, TABLE, count, features, pooled, size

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


def test_cases_shrink_to_suit_the_widest_tensor():
    g = Graph(Spec())
    wide = g("Softmax", g("MatMul", g("Gather", TABLE, "ids"), np.zeros((4, 50000))))
    model = model_of(g, [IDS], [value(g("ArgMax", wide, axis=2), None, TensorProto.INT64)])
    assert 50 < max(case.feeds["ids"].size for case in cases_for(model, Options())) <= 2**22 // 50000
