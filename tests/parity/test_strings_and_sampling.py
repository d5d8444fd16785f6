"""Models that the check can run though they take strings or draw random numbers."""

import pytest
from graphs import build
from natives import FLOAT
from onnx import TensorProto, helper
from samples import sampling, sum_of_mask, with_strings
from support import cases_for, fuse_all

import maskfuse
from maskfuse.options import Options


def test_strings_come_from_the_vocabulary_and_are_padded():
    cases = cases_for(with_strings(), Options())
    full = next(case for case in cases if case.pattern == "full" and case.batch > 1)
    front = next(case for case in cases if case.pattern == "front")
    assert set(full.feeds["x"].flat) == set("abcd")
    assert front.feeds["x"][0, 0] == ""
    assert maskfuse.fuse(with_strings()).report.confirmed


def test_the_padding_is_the_word_whose_id_is_masked():
    source = with_strings()
    lookup = next(node for node in source.graph.node if node.op_type == "LabelEncoder")
    del lookup.attribute[:]
    attributes = {"keys_strings": ["a", "<pad>", "b"], "values_int64s": [2, 0, 3], "default_int64": 1}
    lookup.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    front = next(case for case in cases_for(source, Options()) if case.pattern == "front")
    assert front.feeds["x"][0, 0] == "<pad>"


def test_strings_show_a_wrong_mask():
    wrong = with_strings()
    lookup = next(node for node in wrong.graph.node if node.op_type == "LabelEncoder")
    next(each for each in lookup.attribute if each.name == "default_int64").i = 1
    assert maskfuse.check(with_strings(), wrong).parity.status == "failed"


def test_a_string_that_is_only_passed_on():
    source = build()
    source.graph.input.append(helper.make_tensor_value_info("id", TensorProto.STRING, [1]))
    source.graph.node.append(helper.make_node("Identity", ["id"], ["same_id"]))
    source.graph.output.append(helper.make_tensor_value_info("same_id", TensorProto.STRING, [1]))
    assert maskfuse.fuse(source).report.confirmed


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"int8": True}], ids=str)
@pytest.mark.quick("{}")
def test_outputs_beside_a_sampled_one_are_compared(options):
    report = maskfuse.fuse(sampling(build(vocabulary=5, outputs=("hidden",))), **options).report
    assert report.confirmed
    assert "output 'action' comes of random numbers, and was not compared" in report.warnings


def test_a_sampled_output_excuses_no_other():
    source = build(vocabulary=5, emit="zero")
    wrong = sum_of_mask(fuse_all(source))
    assert maskfuse.check(sampling(source), sampling(wrong)).parity.status == "failed"


@pytest.mark.parametrize("has_another_output", [False, True])
def test_a_layer_that_only_a_sampled_output_shows_is_not_confirmed(has_another_output):
    source = sampling(build(), keeps_outputs=False)
    if has_another_output:
        source.graph.node.append(helper.make_node("Neg", ["x"], ["unrelated"]))
        source.graph.output.append(helper.make_tensor_value_info("unrelated", FLOAT, [None] * 3))
    parity = maskfuse.fuse(source).report.parity
    assert parity.status == "not_run"
    assert "draws random numbers (RandomNormal)" in parity.detail
