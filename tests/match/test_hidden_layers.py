"""Layers in spellings that hide them: other products, local functions, decoders and stacked lists."""

import itertools

import numpy as np
import pytest
from natives import Sketch, summed
from onnx import TensorProto, helper
from support import assert_close, first, fuse_all, ops, run

import maskfuse

FLOAT = TensorProto.FLOAT
PRODUCTS = {
    "einsum": lambda g, rows, matrix: g("Einsum", rows, matrix, equation="ab,bc->ac"),
    "einsum, weights first": lambda g, rows, matrix: g("Einsum", matrix, rows, equation="cb,ab->ac"),
    "gemm, weights first": lambda g, rows, matrix: g("Transpose", g("Gemm", matrix, rows, transB=1)),
    "matmul, weights first": lambda g, rows, matrix: g("Transpose", g("MatMul", matrix, g("Transpose", rows))),
}


def feeds(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def unrolled(g, product, kernel, recurrent):
    x, state = g.input("x", ["batch", 5, 4]), g.input("h", ["batch", 4])
    for step in range(5):
        total = g("Add", product(g, g("Gather", x, step, axis=1), kernel), product(g, state, recurrent))
        state = g("Tanh", total)
    return g.model(state)


@pytest.mark.parametrize("product", PRODUCTS)
def test_unrolled_steps_fuse_in_any_spelling_of_a_product(product):
    g = Sketch()
    source = unrolled(g, PRODUCTS[product], g.name(g.weights(4, 4)), g.name(g.weights(4, 4)))
    fused, given = fuse_all(source), feeds(x=(3, 5, 4), h=(3, 4))
    assert "Tanh" not in ops(fused)
    assert_close(run(fused, given), run(source, given))


def test_quantised_unrolled_steps_are_listed():
    def product(g, rows, matrix):
        numbers, scale, zero = g("DynamicQuantizeLinear", rows, outputs=3)
        return g("Mul", g("Cast", g("MatMulInteger", numbers, matrix, zero), to=FLOAT), g("Mul", scale, 0.01))

    g = Sketch()
    matrices = [g.name(g.rng.integers(-50, 50, (4, 4)).astype(np.int8)) for _ in range(2)]
    (layer,) = maskfuse.inspect(unrolled(g, product, *matrices)).layers
    assert "quantised" in layer.reason


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_decoder_that_feeds_itself_is_listed(is_joined):
    g = Sketch()
    table, kernel, recurrent, head = (g.name(g.weights(4, 4)) for _ in range(4))
    both = g.name(g.weights(8, 4))
    state = g.input("h", ["batch", 4])
    for _ in range(4):
        word = g("Gather", table, g("ArgMax", g("MatMul", state, head), axis=1, keepdims=0))
        if is_joined:
            state = g("Tanh", g("MatMul", g("Concat", word, state, axis=1), both))
        else:
            state = g("Tanh", g("Add", g("MatMul", word, kernel), g("MatMul", state, recurrent)))
    (layer,) = maskfuse.inspect(g.model(state)).layers
    assert "decoder" in layer.reason


def test_gated_residual_blocks_that_share_their_weights_are_no_decoder():
    g = Sketch()
    up, gate, down = (g.name(g.weights(4, 4)) for _ in range(3))
    x = g("MatMul", g.input("x", ["batch", 3]), g.weights(3, 4))
    for _ in range(4):
        hidden = g("Mul", g("Sigmoid", g("MatMul", x, gate)), g("MatMul", x, up))
        x = g("Tanh", g("Add", x, g("MatMul", hidden, down)))
    assert maskfuse.inspect(g.model(x)).layers == ()


def stacked_list(axis, at_front):
    """`torch.stack` of what `nn.GRU` gives for one step at a time, as TorchScript exports it."""
    g = Sketch(opset=17)
    x, state = g.input("x", ["steps", 2, 3]), g.input("h", [1, 2, 4])
    step = g.inner()
    row = step("Gather", x, step("Reshape", "i", [1]))
    y, after = step("GRU", row, g.weights(1, 12, 3), g.weights(1, 12, 4), "", "", "before", outputs=2, hidden_size=4)
    longer = step("SequenceInsert", "items", step("Squeeze", y, [1]), *([0] if at_front else []))
    tensor, sequence = helper.make_tensor_value_info, helper.make_tensor_sequence_value_info
    inputs = [tensor("i", TensorProto.INT64, []), tensor("go", TensorProto.BOOL, []), tensor("before", FLOAT, None)]
    outputs = [tensor(step("Identity", "go"), TensorProto.BOOL, []), tensor(after, FLOAT, None)]
    body = helper.make_graph(
        step.nodes, "step", [*inputs, sequence("items", FLOAT, None)], [*outputs, sequence(longer, FLOAT, None)]
    )
    count = g("Gather", g("Shape", x), 0)
    _, items = g("Loop", count, np.array(True), state, g("SequenceEmpty"), body=body, outputs=2)
    model = g.model(g("ConcatFromSequence", items, axis=axis, new_axis=1))
    model.graph.output[0].CopyFrom(tensor(model.graph.output[0].name, FLOAT, [None] * 4))
    return model


@pytest.mark.parametrize(("axis", "at_front"), list(itertools.product([0, 1, 2, -1], [False, True])))
def test_a_list_of_native_steps_that_is_stacked(axis, at_front):
    source = stacked_list(axis, at_front)
    fused, given = fuse_all(source), feeds(x=(5, 2, 3), h=(1, 2, 4))
    assert "Loop" not in ops(fused)
    assert_close(run(fused, given), run(source, given))


def in_a_function(model):
    """With its LSTM moved into a local function."""
    node = first(model, "LSTM")
    function = helper.make_function("local", "Layer", node.input, node.output, [node], model.opset_import)
    model.functions.append(function)
    model.opset_import.append(helper.make_opsetid("local", 1))
    node.CopyFrom(helper.make_node("Layer", list(node.input), list(node.output), domain="local"))
    return model


def test_a_native_op_in_a_function_is_listed_and_left_alone():
    source = in_a_function(summed())
    result = maskfuse.fuse(source)
    assert result.model == source
    assert [layer.cell for layer in result.report.other_layers] == ["LSTM"]
    assert [fault.code for fault in result.report.faults] == ["summed-lengths"]
    assert not any("inlined" in warning for warning in result.report.warnings)


@pytest.mark.parametrize("options", [{"target": "unrolled"}, {"repair": True}])
def test_a_native_op_in_a_function_is_rewritten(options):
    result = maskfuse.fuse(in_a_function(summed(sizes=(2, 5))), **options)
    given = {"x": np.array([[1, 2, 3, 0, 0], [4, 3, 2, 1, 1]], np.int32)}
    assert [layer.status for layer in result.report.layers] == ["fused"]
    # The final states, since a repair changes the masked steps of the sequence.
    assert_close(run(result.model, given)[1:], run(summed(sizes=(2, 5)), given)[1:])


def test_a_stack_of_native_ops_whose_final_states_are_read_is_said_to_emit_zeros():
    g = Sketch()
    x, lengths = g.input("x", ["steps", "batch", 3]), g.input("n", ["batch"], TensorProto.INT32)
    x, lower = g.native(x, lengths)
    x, upper = g.native(x, lengths, width=4)
    layers = maskfuse.inspect(g.model(x, lower[0], upper[0]), target="portable").layers
    assert [(layer.status, layer.masked_output) for layer in layers] == [("fusable", "zero")] * 2
