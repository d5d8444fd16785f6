"""The other ways in which a layer, or its weights, can stand in a graph."""

import numpy as np
import onnx
import pytest
from graphs import Graph, Spec, build, feeds_for
from onnx import TensorProto, helper, numpy_helper
from samples import matrices, model_of, value
from support import CONTROL, NATIVE, assert_close, assert_same, body, first, fuse_all, ops, products, run

import maskfuse

FLOAT = TensorProto.FLOAT


def as_constant(name, array):
    return [helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))], {}


def behind_cast(name, array):
    return [helper.make_node("Cast", [f"{name}.half"], [name], to=FLOAT)], {"half": array.astype(np.float16)}


def behind_transpose(name, array):
    return [helper.make_node("Transpose", [f"{name}.T"], [name])], {"T": array.T}


def quantised(name, array):
    scale = np.abs(array).max(axis=0) / 100
    parts = {"q": np.rint(array / scale + 128).astype(np.uint8), "s": scale, "z": np.full(len(scale), 128, np.uint8)}
    return [helper.make_node("DequantizeLinear", [f"{name}.{part}" for part in parts], [name], axis=1)], parts


@pytest.mark.parametrize("spelling", [as_constant, behind_cast, behind_transpose, quantised])
@pytest.mark.parametrize("form", ["loop", "unrolled"])
def test_weights_that_are_not_plain_initializers(form, spelling):
    source = build(form=form, steps=4)
    weight_names = {tensor.name for tensor in matrices(source)}
    for tensor in matrices(source):
        made, parts = spelling(tensor.name, numpy_helper.to_array(tensor))
        source.graph.node.insert(0, made[0])
        source.graph.initializer.extend(numpy_helper.from_array(a, f"{tensor.name}.{k}") for k, a in parts.items())
        source.graph.initializer.remove(tensor)
    fused = fuse_all(source)
    assert not {node.output[0] for node in fused.graph.node} & weight_names
    assert not products(fused)
    assert_same(fused, source)


def test_a_hoisted_projection_is_folded_back_in():
    fused = fuse_all(build(cell="gru", product="hoisted"))
    assert not products(fused)


def test_a_dense_layer_before_the_cell_stays():
    source = build(features=3)
    source.graph.initializer.append(numpy_helper.from_array(np.eye(3, dtype=np.float32)[::-1].copy(), "dense"))
    source.graph.node[0].input[0] = "projected"
    source.graph.node.insert(0, helper.make_node("MatMul", ["x", "dense"], ["projected"]))
    fused = fuse_all(source)
    assert products(fused) == 1
    assert_same(fused, source)


def as_subgraph(model, inputs=(), outputs=()):
    graph = model.graph
    return helper.make_graph(graph.node, "inner", inputs, [*outputs, *graph.output])


def test_loops_in_both_branches_of_an_if():
    inner = build(vocabulary=5)
    choose = helper.make_node("If", ["flag"], ["y"], then_branch=as_subgraph(inner), else_branch=as_subgraph(inner))
    inputs = [*inner.graph.input, value("flag", [], TensorProto.BOOL)]
    graph = helper.make_graph([choose], "outer", inputs, [value("y", [None] * 3)], inner.graph.initializer)
    source = helper.make_model(graph, opset_imports=inner.opset_import, ir_version=8)
    result = maskfuse.fuse(source)
    assert result.report.confirmed
    assert ops(result.model, CONTROL | NATIVE) == ["If", "LSTM", "LSTM"]
    assert not any(tensor in result.model.graph.initializer for tensor in matrices(source)[1:])
    onnx.checker.check_model(result.model, full_check=True)
    for flag in (True, False):
        feeds = feeds_for(inner) | {"flag": np.array(flag)}
        assert_close(run(result.model, feeds), run(source, feeds))


def test_a_loop_in_a_loop_that_carries_its_weights():
    inner = build(cell="gru", given_state=True, outputs=("hidden",))
    weights, state = matrices(inner)[0], inner.graph.input.pop()
    carried = [value("i", [], TensorProto.INT64), value("go", [], TensorProto.BOOL), value(weights.name, None), state]
    inner.graph.node.append(helper.make_node("Identity", [weights.name], ["same"]))
    repeated = as_subgraph(inner, carried, [carried[1], value("same", None)])
    weights.name = "outer_weights"
    outer = helper.make_node("Loop", ["three", "", weights.name, "start"], ["unused", "y"], body=repeated)
    stored = [*inner.graph.initializer, numpy_helper.from_array(np.array(3), "three")]
    graph = helper.make_graph(
        [outer], "outer", [*inner.graph.input, value("start", ["batch", 4])], [value("y", None)], stored
    )
    source = helper.make_model(graph, opset_imports=inner.opset_import, ir_version=8)
    result = maskfuse.fuse(source)
    assert [(layer.status, layer.reason_code) for layer in result.report.layers] == [
        ("kept", "not-recurrent"),
        ("fused", None),
    ]
    assert result.report.confirmed
    assert_same(result.model, source)


@pytest.mark.parametrize("form", ["loop", "unrolled"])
def test_a_layer_in_a_local_function(form):
    inner = build(form=form, steps=4)
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in inner.graph.initializer]
    results = [inner.graph.output[0].name]
    function = helper.make_function(
        "local", "Layer", ["x", "mask"], results, [*constants, *inner.graph.node], inner.opset_import
    )
    call = helper.make_node("Layer", ["x", "mask"], ["y"], domain="local")
    graph = helper.make_graph([call], "outer", inner.graph.input, [value("y", [None] * 3)])
    opsets = [*inner.opset_import, helper.make_opsetid("local", 1)]
    source = helper.make_model(graph, opset_imports=opsets, functions=[function], ir_version=8)
    result = maskfuse.fuse(source)
    assert ops(result.model, CONTROL | NATIVE) == ["LSTM"]
    assert not result.model.functions
    assert result.report.confirmed
    assert_same(result.model, source)


def test_a_scan_over_the_batch_major_input_from_its_end():
    g, rng = Graph(Spec()), np.random.default_rng(0)
    step = g.inner()
    h = step(
        "Tanh", step("Add", step("MatMul", "xt", rng.normal(size=(3, 4))), step("MatMul", "h", rng.normal(size=(4, 4))))
    )
    ends = [value(name, [None, None]) for name in ("h", "xt", h, step("Identity", h))]
    directions = {f"scan_{side}_{what}": [1] for side in ("input", "output") for what in ("axes", "directions")}
    graph = helper.make_graph(step.nodes, "step", ends[:2], ends[2:])
    final, sequence = g("Scan", "h0", "x", body=graph, num_scan_inputs=1, outputs=2, **directions)
    inputs = [value("x", ["batch", "steps", 3]), value("h0", ["batch", 4])]
    source = model_of(g, inputs, [value(final, [None] * 2), value(sequence, [None] * 3)])
    assert_same(fuse_all(source), source)


@pytest.mark.parametrize("unbind", [False, True])
def test_torchscript_runs_a_native_step_and_appends_to_a_list(unbind):
    g, rng = Graph(Spec()), np.random.default_rng(0)
    parts = unbind and g("SplitToSequence", "x", axis=1, keepdims=0)
    step = g.inner()
    x = step("SequenceAt", parts, "i") if unbind else step("Gather", "x", "i", axis=1)
    x, h, c = (step("Unsqueeze", name, [0]) for name in (x, "h", "c"))
    weights = [rng.normal(size=shape) for shape in [(1, 16, 3), (1, 16, 4), (1, 32)]]
    h, c = (step("Squeeze", name, [0]) for name in step("LSTM", x, *weights, "", h, c, hidden_size=4, outputs=3)[1:])
    lists = [helper.make_tensor_sequence_value_info(n, FLOAT, None) for n in ("all", step("SequenceInsert", "all", h))]
    go = value("go", [], TensorProto.BOOL)
    ends = [[value(name, [None, None]) for name in names] for names in ("hc", (h, c))]
    graph = helper.make_graph(
        step.nodes, "step", [value("i", [], TensorProto.INT64), go, *ends[0], lists[0]], [go, *ends[1], lists[1]]
    )
    zeros = g("ConstantOfShape", g("Concat", g("Gather", g("Shape", "x"), [0]), [4], axis=0))
    steps = g("SequenceLength", parts) if unbind else g("Gather", g("Shape", "x"), 1)
    _, cell, outputs = g("Loop", steps, np.array(True), zeros, zeros, g("SequenceEmpty"), body=graph, outputs=3)
    results = [value(g("ConcatFromSequence", outputs, axis=1, new_axis=1), [None] * 3), value(cell, [None] * 2)]
    source = model_of(g, [value("x", ["batch", "steps", 3])], results)
    fused = fuse_all(source, check=True)
    assert ops(fused, CONTROL | NATIVE) == ["LSTM"]
    assert_same(fused, source)


def test_an_unrolled_step_with_other_weights_is_a_layer_of_its_own():
    source = build(form="unrolled", steps=7, outputs=("hidden",))
    product = [node for node in source.graph.node if node.op_type == "MatMul"][7]
    original = next(tensor for tensor in source.graph.initializer if tensor.name == product.input[1])
    changed = numpy_helper.to_array(original).copy()
    changed[1, 1] *= 1.001
    source.graph.initializer.append(numpy_helper.from_array(changed, "changed"))
    product.input[1] = "changed"
    fused = fuse_all(source, check=True)
    assert ops(fused, NATIVE) == ["LSTM"] * 3 and not products(fused)
    assert_same(fused, source)


def test_one_huge_bias_does_not_hide_that_the_others_differ():
    source = build(cell="rnn", form="unrolled", steps=4, masking=None)
    adds = [node for node in source.graph.node if node.op_type == "Add"][::3]
    for step, node in enumerate(adds):
        source.graph.initializer.append(numpy_helper.from_array(np.float32([1e9, step, 0, 0]), f"bias{step}"))
        node.input[1] = f"bias{step}"
    assert_same(maskfuse.fuse(source, check=False).model, source)


def test_any_unrolled_output_can_be_used_elsewhere():
    source = build(form="unrolled", steps=5, directions=("backward",))
    for node in [node for node in source.graph.node if node.op_type == "Unsqueeze"][2:4]:
        source.graph.output.append(value(node.input[0], [None, None]))
    fused = fuse_all(source)
    assert not ops(fused, {"Tanh"})
    assert_same(fused, source)


@pytest.mark.thorough
def test_a_long_chain_does_not_recurse():
    source = build(cell="gru", form="unrolled", steps=200, masking="inverted", scale=0.3)
    fused = fuse_all(source)
    assert len(ops(fused)) < 70
    assert_same(fused, source, sizes=[(7, 200)])


def test_a_loop_over_part_of_its_input():
    for masking in ("where", None):
        source = build(masking=masking, steps=6, outputs=("sequence", "hidden"))
        source.graph.initializer.append(numpy_helper.from_array(np.array(4), "four"))
        first(source, "Loop").input[0] = "four"
        assert_same(fuse_all(source, check=True), source)


def test_an_input_that_is_cast_at_each_step():
    source = build(masking=None, given_state=True)
    source.graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    graph = body(source)
    graph.node.insert(1, helper.make_node("Cast", ["half"], list(graph.node[0].output), to=TensorProto.FLOAT))
    graph.node[0].output[0] = "half"
    assert_same(fuse_all(source, check=True), source)


def test_a_mask_that_is_computed_from_the_ids_inside_the_loop():
    source = build(vocabulary=5)
    graph = body(source)
    at, read = next((i, node) for i, node in enumerate(graph.node) if node.op_type == "Gather" and i)
    zero, axis = np.array(0, np.int32), np.array([1])
    source.graph.initializer.extend([numpy_helper.from_array(zero, "pad"), numpy_helper.from_array(axis, "axis")])
    inside = [
        helper.make_node("Gather", ["x", read.input[1]], ["ids"], axis=1),
        helper.make_node("Equal", ["ids", "pad"], ["padded"]),
        helper.make_node("Not", ["padded"], ["valid"]),
        helper.make_node("Unsqueeze", ["valid", "axis"], list(read.output)),
    ]
    graph.node.remove(read)
    for node in reversed(inside):
        graph.node.insert(at, node)
    assert_same(fuse_all(source, check=True), source)


@pytest.mark.parametrize("time_major", [0, 1])
def test_a_bidirectional_cudnn_node(time_major):
    """The reference is ONNX Runtime's own GRU, with the gates that cuDNN documents: r, z, h."""
    rng = np.random.default_rng(0)
    w, r, b = (rng.normal(size=shape).astype(np.float32) for shape in [(2, 3, 4, 5), (2, 3, 4, 4), (2, 2, 3, 4)])
    blob = np.concatenate([part.reshape(-1) for part in (w[0], r[0], w[1], r[1], b)])
    g, options = Graph(Spec()), {"rnn_mode": "gru", "direction": "bidirectional", "time_major": time_major}
    y, h, *_ = g("CudnnRNNV3", "x", "h", 0.0, blob, "lengths", outputs=5, **options)
    layout = slice(None, None, 1 if time_major else -1)
    inputs = [
        value("x", [*["steps", "batch"][layout], 5]),
        value("h", [*[2, "batch"][layout], 4]),
        value("lengths", ["batch"], TensorProto.INT32),
    ]
    fused = fuse_all(model_of(g, inputs, [value(y, [None] * 3), value(h, [None] * 3)]))
    assert not ops(fused, {"CudnnRNNV3"})

    g, order = Graph(Spec()), [1, 0, 2]
    weights = w[:, order].reshape(2, 12, 5), r[:, order].reshape(2, 12, 4), b[:, :, order].reshape(2, 24)
    y, h = g(
        "GRU", "x", *weights, "lengths", "h", outputs=2, hidden_size=4, direction="bidirectional", linear_before_reset=1
    )
    reference = model_of(g, [value("x", None), value("h", None), inputs[2]], [value(y, None), value(h, None)])
    feeds = {
        "x": rng.normal(size=(6, 3, 5)).astype("f"),
        "h": rng.normal(size=(2, 3, 4)).astype("f"),
        "lengths": np.int32([6, 1, 4]),
    }
    y, h = run(reference, feeds)
    want = [y.transpose(0, 2, 1, 3).reshape(6, 3, 8), h]
    if not time_major:
        feeds |= {name: feeds[name].swapaxes(0, 1) for name in "xh"}
        want = [array.swapaxes(0, 1) for array in want]
    assert_close(run(fused, feeds), want)
