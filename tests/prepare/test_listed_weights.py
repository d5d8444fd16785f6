"""Old exports that list their initializers as inputs, which a caller may then feed."""

import numpy as np
import onnx
import pytest
from natives import FEATURES, FLOAT, UNITS, Sketch
from onnx import helper, numpy_helper
from support import NATIVE, assert_close, fuse_all, ops, run, session

BATCH, STEPS = 2, 4
RNG = np.random.default_rng(0)
X = RNG.normal(size=(BATCH, STEPS, FEATURES)).astype(np.float32)
SHAPES = {
    "state": (BATCH, UNITS),
    "shift": (FEATURES,),
    "head": (UNITS, 2),
    "kernel": (FEATURES, UNITS),
    "recurrent": (UNITS, UNITS),
    "bias": (1, UNITS),
}


def unrolled_rnn():
    g = Sketch(opset=8)
    for name, shape in SHAPES.items():
        default = np.zeros(shape) if name == "state" else g.weights(*shape)
        g.stored.append(numpy_helper.from_array(default.astype(np.float32), name))
    x, state = g("Add", g.input("x", X.shape), "shift"), "state"
    for step in range(STEPS):
        products = g("MatMul", g("Gather", x, step, axis=1), "kernel"), g("MatMul", state, "recurrent")
        state = g("Tanh", g("Add", g("Add", *products), "bias"))
    y = helper.make_tensor_value_info(g("MatMul", state, "head"), FLOAT, [BATCH, 2])
    for tensor in g.stored:
        g.input(tensor.name, tensor.dims, tensor.data_type)
    graph = helper.make_graph(g.nodes, "listed", g.inputs, [y], g.stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 8)], ir_version=4)


def fed(name):
    return {"x": X, name: RNG.normal(size=SHAPES[name]).astype(np.float32)}


def test_it_is_fused_and_keeps_its_inputs():
    source = unrolled_rnn()
    fused = fuse_all(source, check=True)
    assert ops(fused, NATIVE) == ["RNN"]
    assert fused.graph.input == source.graph.input
    assert_close(run(fused, {"x": X}), run(source, {"x": X}))


@pytest.mark.parametrize("target", ["generic", "cpu", "portable"])
@pytest.mark.parametrize("name", ["state", "shift", "head"])
@pytest.mark.quick("state-generic", "shift-cpu", "head-portable")
def test_what_a_layer_does_not_build_in_is_still_read(name, target):
    source, feeds = unrolled_rnn(), fed(name)
    assert_close(run(fuse_all(source, target=target), feeds), run(source, feeds))


@pytest.mark.parametrize("name", ["kernel", "recurrent", "bias"])
def test_another_value_for_a_weight_that_is_built_in_is_an_error(name):
    fused = fuse_all(unrolled_rnn())
    with pytest.raises(Exception, match="a weight that is built in was fed another value"):
        run(fused, fed(name))


@pytest.mark.parametrize("options", [{"target": "portable"}, {"int8": True}], ids=str)
def test_a_small_or_portable_model_no_longer_takes_its_weights(options):
    fused = fuse_all(unrolled_rnn(), **options)
    onnx.checker.check_model(fused)
    accepted = {value.name for value in session(fused).get_overridable_initializers()}
    assert accepted == {"state", "shift", "head"}
