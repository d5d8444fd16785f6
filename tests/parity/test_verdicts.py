"""The check must fail what is wrong, pass what only rounds differently, and never pass what it did not run."""

import re

import numpy as np
import onnx
import pytest
from graphs import Graph, Spec, build, feeds_for
from onnx import TensorProto, helper, numpy_helper
from samples import in_front_of, sum_of_mask, value, with_custom_operator, with_strings
from support import EXAMPLE, EXPORTS, ROOT, assert_close, cases_for, export_id, first, fuse_all, ops, run

import maskfuse
from maskfuse.graph.model import Model
from maskfuse.options import Options
from maskfuse.parity.runners import fallback_warnings
from maskfuse.runtime import session as runtime


@pytest.mark.parametrize(
    "layer", [{}, {"cell": "gru"}, {"scale": 0.03, "vocabulary": 9}, {"activation": "relu", "scale": 1}], ids=str
)
@pytest.mark.quick("{}", "{'scale': 0.03*")
def test_a_wrong_gate_order_fails(swapped_gates, layer):
    with pytest.raises(maskfuse.ParityError, match="parity failed for layer") as caught:
        maskfuse.fuse(build(**layer))
    assert not caught.value.report.confirmed
    assert caught.value.report.layers[0].parity.status == "failed"


@pytest.mark.parametrize(
    "layer", [{"cell": "rnn", "activation": "relu", "scale": 0.8}, {"activation": "relu", "scale": 3}], ids=str
)
def test_growing_relu_states_pass(layer):
    source = build(units=16, **layer)
    assert np.nanmax(run(source, feeds_for(source, 7, 36))[0]) > 1e3
    assert maskfuse.fuse(source).report.confirmed


def test_a_chaotic_layer_passes_on_its_own_sensitivity():
    report = maskfuse.fuse(build(cell="rnn", units=32, scale=0.9)).report
    assert report.confirmed
    assert "magnifies rounding" in report.warnings[0]


def near_tie():
    """Units 0 and 1 compute the same number, but for rounding, and an ArgMax picks between them."""
    source = build(cell="rnn", units=2, features=16, bias=False, masking=None, scale=0.2)
    for tensor in source.graph.initializer:
        if len(tensor.dims) == 2:
            weights = numpy_helper.to_array(tensor).copy()
            weights[:, 1] = np.nextafter(
                weights[:, 0], np.float32(1) * np.sign(np.sin(np.arange(len(weights)) + 1)), dtype="f"
            )
            tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    source.graph.node.append(helper.make_node("ArgMax", [source.graph.output.pop().name], ["label"], axis=2))
    source.graph.output.append(value("label", [None] * 3, TensorProto.INT64))
    return source


def test_an_argmax_near_a_tie_passes():
    report = maskfuse.fuse(near_tie()).report
    assert report.confirmed
    assert any("near tie" in text or "magnifies rounding" in text for text in report.warnings)


def test_an_argmax_of_different_values_fails():
    a, b = near_tie(), near_tie()
    first(b, "Tanh").op_type = "Sin"
    next(node for node in b.graph.node if node.op_type == "ArgMax").op_type = "ArgMin"
    assert not maskfuse.check(a, b).passed


def test_a_tolerance_that_the_user_sets_is_exact():
    with pytest.raises(maskfuse.ParityError, match="would have passed"):
        maskfuse.fuse(build(), atol=0, rtol=0)


def test_check_catches_the_sum_of_the_mask():
    source = build(vocabulary=5, emit="zero")
    wrong = sum_of_mask(fuse_all(source))
    result = maskfuse.check(source, wrong)
    passed = {entry.pattern: entry.passed for entry in result.grid}
    assert [passed[pattern] for pattern in ("end", "full", "front", "holes")] == [True, True, False, False]

    failure = result.failure
    assert (result.passed, failure.pattern, failure.output) == (False, "front", source.graph.output[0].name)
    want, got = (run(model, failure.inputs)[0] for model in (source, wrong))
    assert np.abs(want - got)[failure.row, failure.step].max() > 0.01
    assert f"row {failure.row}, step {failure.step}" in failure.message
    assert maskfuse.check(source, wrong, atol=failure.passing_atol).passed
    assert not maskfuse.check(source, wrong, atol=failure.passing_atol / 2).passed


def test_check_rejects_models_that_cannot_be_compared():
    with pytest.raises(maskfuse.MaskfuseError, match="different inputs"):
        maskfuse.check(build(), build(masking=None))
    with pytest.raises(maskfuse.MaskfuseError, match="different outputs"):
        maskfuse.check(build(), build(outputs=("hidden", "cell")))
    with pytest.raises(maskfuse.MaskfuseError, match=r"is \[\?, \?, 3\] for model A, but \[\?, \?, 5\]"):
        maskfuse.check(build(), build(features=5))


@pytest.mark.parametrize("path", [path for path in EXPORTS if path.parent.name == "keras2"], ids=export_id)
@pytest.mark.quick("keras2/lstm_embedding", "keras2/lstm_float_tokens", "keras2/bilstm_concat", "keras2/report3*")
def test_generated_inputs_reach_the_mask(path):
    model = onnx.load(path)
    masks = [node.output[0] for node in model.graph.node if node.op_type == "Equal"]
    cases = {case.pattern: case for case in cases_for(model, Options())}
    assert {"end", "front", "holes", "empty row", "full"} <= set(cases)
    if masks:
        del model.graph.output[:]
        model.graph.output.add(name=masks[0])
        padded = {pattern: run(model, case.feeds)[0] for pattern, case in cases.items()}
        assert padded["end"][:, -1].all() and not padded["end"][:, 0].all()
        assert padded["front"][:, 0].all() and not padded["front"][:, -1].all()
        assert any(row.all() for row in padded["empty row"])
        assert not any(step.all() for row in padded["full"] for step in row)


def from_the_future():
    source = build(opset=18)
    source.ir_version, source.opset_import[0].version = 99, 99
    return source


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (with_custom_operator, "cannot load the source model.*Mystery"),
        (lambda: with_custom_operator(vocabulary=5), "cannot load the source model.*Mystery"),
        (from_the_future, "cannot load the source model"),
    ],
)
@pytest.mark.quick("with_custom_operator-*")
def test_a_model_that_cannot_run_is_fused_and_its_rewrite_checked(source, reason):
    result = maskfuse.fuse(source())
    assert "Loop" not in ops(result.model)
    assert [layer.parity.status for layer in result.report.layers] == ["passed"]
    assert (result.report.parity.status, result.report.confirmed) == ("not_run", False)
    assert re.search(reason, result.report.parity.detail)


def test_given_strings_complete_the_check():
    assert maskfuse.fuse(
        with_strings(), inputs={"x": np.array([["", "a", "", "c"], ["d", "b", "", ""]])}
    ).report.confirmed


@pytest.mark.thorough
def test_a_shape_completes_the_check():
    source = build()
    source.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "features"
    report = maskfuse.fuse(source).report
    assert (report.layers[0].parity.status, report.parity.status) == ("passed", "not_run")
    assert "pass --inputs or --shape" in report.parity.detail
    assert maskfuse.fuse(source, shapes={"x": (3, 9, 3)}).report.confirmed


def test_inputs_over_the_limit_are_not_generated():
    report = maskfuse.fuse(build(batch=2**10, steps=2**10, features=128)).report
    assert [parity.status for parity in (report.layers[0].parity, report.parity)] == ["not_run"] * 2
    assert "over 67108864 elements" in report.parity.detail


def test_nothing_is_confirmed_without_the_check():
    report = maskfuse.fuse(EXAMPLE, check=False).report
    assert (report.confirmed, report.parity.status, report.layers[0].parity.status) == (False, "not_run", "not_run")


@pytest.mark.thorough
def test_a_model_that_hangs_is_an_error(monkeypatch):
    source, g = build(), Graph(Spec(), names=(f"hang{number}" for number in range(99)))
    go = value("go", [], TensorProto.BOOL)
    step = helper.make_graph(
        [], "forever", [value("i", [], TensorProto.INT64), go, value("v", None)], [go, value("v", None)]
    )
    source.graph.output.append(value(g("Loop", "", np.array(True), "x", body=step), [None] * 3))
    source.graph.node.extend(g.nodes)
    source.graph.initializer.extend(g.stored)
    monkeypatch.setattr(runtime, "TIME_LIMIT_SECONDS", 5)
    with pytest.raises(maskfuse.MaskfuseError, match="gave no answer in 5 s on the source model"):
        maskfuse.fuse(source)


def test_a_runtime_that_dies_is_an_error():
    with runtime.Runtime() as child, child.load(Model.of(build())) as session:
        child._child._process.kill()
        with pytest.raises(maskfuse.MaskfuseError, match="ONNX Runtime crashed"):
            session.run(feeds_for(build()))


def test_the_profiler_names_what_ran_on_the_cpu():
    fused = fuse_all(ROOT / "models" / "keras3" / "lstm_embedding.onnx")
    with runtime.Runtime() as child, child.load(Model.of(fused), profile=True) as session:
        session.run(feeds_for(fused))
        named, others = fallback_warnings(session)
    assert named == f"the LSTM node {first(fused, 'LSTM').name!r} fell back to the CPU"
    assert "1 Transpose" in others


@pytest.mark.parametrize("fill", [-1e9, -np.inf])
@pytest.mark.quick("-inf")
def test_a_large_fill_hides_no_difference(fill):
    def with_banned_unit(seed, banned):
        source, g = build(seed=seed), Graph(Spec(), names=(f"ban{number}" for number in range(9)))
        source.graph.output[0].name = g("Where", np.arange(4) == 0, banned, source.graph.output[0].name)
        source.graph.node.extend(g.nodes)
        source.graph.initializer.extend(g.stored)
        return source

    assert maskfuse.fuse(with_banned_unit(0, fill)).report.confirmed
    assert not maskfuse.check(with_banned_unit(0, fill), with_banned_unit(1, fill)).passed
    assert not maskfuse.check(with_banned_unit(0, fill), with_banned_unit(0, 5.0)).passed


def test_two_token_inputs_are_padded_independently():
    tower = build(vocabulary=5, form="unrolled", steps=6)
    towers = [onnx.compose.add_prefix(tower, prefix) for prefix in "ab"]
    cases = cases_for(onnx.compose.merge_models(*towers, io_map=[]), Options())
    assert any(((case.feeds["ax"] == 0) != (case.feeds["bx"] == 0)).any() for case in cases)


def test_a_case_that_rounding_swamps_is_no_evidence():
    source = build(cell="rnn", units=32, scale=2, masking=None, steps=200, outputs=("hidden",))
    report = maskfuse.fuse(source).report
    assert (report.parity.status, report.confirmed) == ("not_run", False)


def test_stale_sizes_on_a_custom_operator_are_not_believed():
    source = in_front_of(build(), helper.make_node("Gelu", ["x"], ["inner"], domain="com.microsoft"))
    source.opset_import.add(domain="com.microsoft", version=1)
    source.graph.value_info.append(value("inner", [1, 6, 3]))
    feeds = feeds_for(source)
    assert_close(run(fuse_all(source), feeds), run(source, feeds))
