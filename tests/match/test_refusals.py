"""Each reason for keeping a layer, with the model left exactly as it was."""

import re
import typing

import numpy as np
import pytest
from graphs import Graph, Spec, build
from onnx import TensorProto, helper, numpy_helper
from samples import matrices, model_of, value
from support import ROOT, body, first, ops, refusal

import maskfuse
from maskfuse.ir.refusal import Code
from maskfuse.options import Options
from maskfuse.pipeline.fuse import fuse_model


def last(graph, op):
    return [node for node in graph.node if node.op_type == op][-1]


@pytest.mark.parametrize("form", ["loop", "scan", "unrolled"])
@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        ("swish", "activation: activation swish has no native form"),
        ("selu", "activation: activation selu has no native form"),
        ("relu6", "activation: a scaled or clipped activation, such as relu6, has no native form"),
    ],
)
def test_activation(activation, reason, form):
    assert refusal(build(activation=activation, form=form, steps=4)) == reason


def test_float64():
    assert refusal(build(dtype=np.float64)).startswith("dtype: ONNX Runtime has no double recurrent kernel")


def test_an_initializer_that_callers_can_override():
    source = build()
    weights = matrices(source)[0]
    source.graph.input.append(value(weights.name, weights.dims))
    assert re.match(r"weights: the initializer '\w+' is also a model input", refusal(source))


def test_weights_that_are_an_input():
    source = build()
    weights = matrices(source)[0]
    source.graph.input.append(value(weights.name, weights.dims))
    source.graph.initializer.remove(weights)
    assert "neither a constant nor one step of a sequence" in refusal(source)


def test_a_constant_too_large_to_fold():
    source = build()
    weights = matrices(source)[0]
    source.graph.initializer.append(numpy_helper.from_array(np.array([2**20, 2**20]), "huge"))
    source.graph.initializer.extend(
        numpy_helper.from_array(np.array(v), n) for n, v in [("lo", [0, 0]), ("hi", weights.dims)]
    )
    source.graph.node.insert(0, helper.make_node("Slice", ["all", "lo", "hi"], [weights.name]))
    source.graph.node.insert(0, helper.make_node("ConstantOfShape", ["huge"], ["all"]))
    source.graph.initializer.remove(weights)
    assert refusal(source).startswith("limit: the constant")


def test_a_state_that_is_not_held():
    source = build()
    held = last(body(source), "Where")
    held.input[2] = held.input[1]
    assert refusal(source) == "masking: a masked step changes a state, where Keras would hold it"


def test_a_float_mask():
    source = build(masking="blend")
    source.graph.input[1].type.tensor_type.elem_type = TensorProto.FLOAT
    assert refusal(source).startswith("masking: the mask comes from the input 'mask', which is not boolean")


def test_a_gate_for_each_row_that_is_computed():
    source = build(masking="blend")
    source.graph.input[1].type.tensor_type.elem_type = TensorProto.FLOAT
    first(source, "Unsqueeze").input[0] = "soft"
    source.graph.node.insert(0, helper.make_node("Sigmoid", ["mask"], ["soft"]))
    assert "pass it as a boolean" in refusal(source)


def test_an_extra_term():
    source = build(cell="rnn")
    squash = last(body(source), "Tanh")
    squash.op_type = "Mul"
    squash.input.append(squash.input[0])
    assert refusal(source).startswith("equation: the state update has a term")


def test_an_operator_of_no_cell():
    source = build()
    last(body(source), "Tanh").op_type = "Sin"
    assert refusal(source) == "operator: the cell uses Sin, which no native recurrent operator does"


def test_a_loop_that_stops_on_its_data():
    source = build()
    graph = body(source)
    graph.node.append(helper.make_node("ReduceMax", [graph.output[2].name], ["peak"], keepdims=0))
    graph.node.append(helper.make_node("Cast", ["peak"], ["go on"], to=TensorProto.BOOL))
    graph.output[0].name = "go on"
    assert refusal(source) == "trip-count: the loop does not provably run once per time step"


def test_a_loop_that_reads_every_other_step():
    source = build(masking=None)
    graph = body(source)
    index, graph.node[0].input[1] = graph.node[0].input[1], "twice"
    graph.node.insert(0, helper.make_node("Add", [index, index], ["twice"]))
    assert refusal(source).startswith("sequence: ")


def test_a_state_of_the_wrong_rank():
    source = build(cell="rnn", masking=None, given_state=True)
    source.graph.input[1].type.tensor_type.shape.dim.add(dim_value=4)
    assert refusal(source).startswith("shape: ")


@pytest.mark.parametrize("form", ["loop", "unrolled"])
def test_a_gate_that_is_exported(form):
    source = build(form=form, steps=4)
    if form == "loop":
        body(source).output.append(value(last(body(source), "Sigmoid").output[0], None))
        first(source, "Loop").output.append("gates")
    source.graph.output.append(value("gates" if form == "loop" else last(source.graph, "Sigmoid").output[0], None))
    assert re.match(r"inner-value: the output '\w+' of a \w+ node is used elsewhere", refusal(source))


def test_a_loop_that_is_no_layer():
    g = Graph(Spec())
    step, go = g.inner(), value("go", [], TensorProto.BOOL)
    results = [go, value(step("Add", "sum", 1.0), None)]
    graph = helper.make_graph(step.nodes, "step", [value("i", [], TensorProto.INT64), go, value("sum", None)], results)
    source = model_of(g, [value("x", [2])], [value(g("Loop", 3, "", "x", body=graph), [2])])
    assert refusal(source).startswith("not-recurrent: ")


def test_a_loop_without_a_body_does_not_stop_the_next():
    source = build(directions=("forward", "backward"))
    first(source, "Loop").ClearField("attribute")
    result = maskfuse.fuse(source, check=False)
    assert [(layer.status, layer.reason_code) for layer in result.report.layers] == [
        ("kept", "malformed"),
        ("fused", None),
    ]


def test_cudnn_with_two_layers():
    g = Graph(Spec())
    y, *_ = g("CudnnRNN", "x", "h", "h", np.zeros(336), outputs=4)
    source = model_of(g, [value("x", [None, None, 5]), value("h", [2, None, 4])], [value(y, None)])
    assert refusal(source).startswith("cudnn: the cuDNN node runs several layers at once")


def test_an_opset_that_may_not_be_raised():
    result = fuse_model(build(opset=10), Options(check=False, may_raise_opset=False))
    assert [layer.reason for layer in result.report.layers] == [
        "the rewrite needs opset 11, and the model has opset 10"
    ]
    assert "Loop" in ops(result.model)


def test_the_manual_has_every_code():
    documented = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs" / "refusals.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(documented) == sorted(typing.get_args(Code))


def test_the_opset_is_not_raised_past_a_resize():
    source = build(opset=10)
    source.graph.initializer.append(numpy_helper.from_array(np.float32([1, 1, 0.5]), "scales"))
    source.graph.node.append(helper.make_node("Resize", ["x", "scales"], ["small"]))
    source.graph.output.append(value("small", None))
    assert refusal(source).startswith("opset: ")
    assert "Resize" in maskfuse.fuse(source).report.warnings[0]


def test_the_unrolled_target_needs_fixed_steps():
    with pytest.raises(maskfuse.MaskfuseError, match=r"needs a fixed number of steps.*--fix x:1,50,3"):
        maskfuse.fuse(build(), target="unrolled")
    assert refusal(build(steps=5000), target="unrolled").startswith("target: plain steps need a fixed number of steps")


def test_the_portable_target_needs_fixed_steps_to_hold_a_cell_state_without_saturating_gates():
    layer = {"gate": "softsign", "outputs": ("cell",)}
    assert refusal(build(**layer), target="portable").startswith("target: gates that do not saturate")
    pinned = maskfuse.fuse(build(**layer, steps=4), target="portable")
    assert [layer.status for layer in pinned.report.layers] == ["fused"]


def test_an_initial_cell_state_of_one_column():
    source = build(given_state=True)
    source.graph.input[-1].type.tensor_type.shape.dim[1].dim_value = 1
    assert refusal(source).startswith("shape: an initial state has one column")


def test_a_negative_trip_count():
    source = build()
    loop = first(source, "Loop")
    source.graph.node.insert(list(source.graph.node).index(loop), helper.make_node("Neg", loop.input[:1], ["minus"]))
    first(source, "Loop").input[0] = "minus"
    assert refusal(source).startswith("trip-count: ")


def test_a_loop_that_runs_as_often_as_the_outer_one_has():
    inner = build(cell="gru", masking=None, outputs=("hidden",))
    first(inner, "Loop").input[0] = "i"
    go = value("go", [], TensorProto.BOOL)
    step = helper.make_graph(
        inner.graph.node, "outer", [value("i", [], TensorProto.INT64), go], [go, *inner.graph.output]
    )
    g = Graph(Spec(), names=iter(["three", "y"]), stored=list(inner.graph.initializer))
    source = model_of(g, inner.graph.input, [value(g("Loop", 3, "", body=step), None)])
    assert [layer.reason_code for layer in maskfuse.fuse(source).report.layers] == ["not-recurrent", "trip-count"]
