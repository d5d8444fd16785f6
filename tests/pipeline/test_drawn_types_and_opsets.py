"""Seeded random layers in float16 and float32, at every opset and for every target, against their source."""

import functools
import random

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import GATES, Spec, build, feeds_for
from natives import FEATURES, UNITS, Sketch
from onnx import TensorProto, helper, numpy_helper
from support import BOTH, CONTROL, NATIVE, TARGETS, assert_same, fuse_all, ops, session, skip_if_no_reference

import maskfuse

OLDEST_OPSET = 7
# The batches reach each way of the cpu target.
SIZES = [(7, 6), (1, 1), (50, 3)]
TOLERANCES = {np.float32: 5e-5, np.float16: 2e-2}


@functools.cache
def newest_opset():
    """The newest that both onnx and ONNX Runtime know."""
    for opset in range(onnx.defs.onnx_opset_version(), OLDEST_OPSET, -1):
        try:
            session(build(opset=opset))
        except Exception:
            continue
        return opset
    raise AssertionError("ONNX Runtime loads no model")


def unoptimised(source):
    """ONNX Runtime's optimiser crashes on some sources in float16."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source.SerializeToString(), options, providers=["CPUExecutionProvider"])


def graphs_of(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_of(attribute.g)


def lowered_to(model, opset):
    """From opset 11. Slice and Clip took their settings as attributes before that."""
    stored = {tensor.name: numpy_helper.to_array(tensor).tolist() for tensor in model.graph.initializer}
    settings = {"Clip": ("min", "max")}
    if opset < 10:
        settings["Slice"] = ("starts", "ends", "axes")
    for graph in graphs_of(model.graph):
        for node in graph.node:
            if node.op_type in settings:
                for name, tensor in zip(settings[node.op_type], node.input[1:], strict=True):
                    node.attribute.append(helper.make_attribute(name, stored[tensor]))
                del node.input[1:]
    model.opset_import[0].version = opset
    return model


def stepped_layer(rng, opset, dtype, steps):
    """A Loop, a Scan or unrolled steps, in a spelling that the opset has."""
    form = rng.choice(["loop", "loop", "scan", "unrolled"] if opset >= 9 else ["loop", "unrolled"])
    ways = [("forward",), ("backward",), BOTH, BOTH] if opset >= 10 else [("forward",)]
    maskings = ["where", "where", "lengths", "blend", None] if opset >= 9 else ["blend", None]
    spec = Spec(
        cell=rng.choice(list(GATES)),
        form=form,
        masking=rng.choice(maskings),
        emit=rng.choice(["previous", "zero", "state"]),
        directions=rng.choice(ways),
        merge=rng.choice(["Concat", "Add"]),
        layers=rng.choice([1, 1, 2]),
        outputs=("sequence", *rng.sample(["last", "hidden", "cell"], rng.randint(0, 3))),
        given_state=rng.random() < 0.6,
        units=rng.choice([3, 4, 32]),
        batch=rng.choice([None, 4]),
        steps=steps or (3 if form == "unrolled" else None),
        vocabulary=rng.choice([0, 0, 5]),
        product=rng.choice(["split", "per_gate", "gemm"]),
        twist=None if form == "unrolled" else rng.choice([None, None, None, "softmax", "context"]),
        gate=rng.choice(["sigmoid", "sigmoid", "hard_sigmoid3"]),
        activation=rng.choice(["tanh", "tanh", "softsign"]),
        scale=0.2,
        dtype=dtype,
        opset=max(opset, 11),
        seed=rng.randrange(1000),
    )
    model = build(spec)
    return lowered_to(model, opset) if opset < 11 else model


def native_layers(rng, opset, dtype, steps):
    """One or two native ops, perhaps with lengths and with fed states."""
    g = Sketch(opset, rng.randrange(1000))
    g.spec = Spec(opset=opset, dtype=dtype)
    floats = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    op = rng.choice(["LSTM", "GRU", "RNN"])
    skip_if_no_reference(op)
    x = g.swap(g.input("x", ["batch", steps or "steps", FEATURES], floats))
    lengths = ""
    if rng.random() < 0.6:
        lengths = g("Cast", g.input("lengths", ["batch"], TensorProto.INT64), to=TensorProto.INT32)
    width = FEATURES
    for layer in range(rng.choice([1, 2])):
        direction = rng.choice(["forward", "reverse", "bidirectional"])
        ways = 2 if direction == "bidirectional" else 1
        kinds = "hc" if op == "LSTM" else "h"
        fed = [f"fed{layer}_{kind}" for kind in kinds] if rng.random() < 0.5 else []
        states = [g.swap(g.input(name, ["batch", ways, UNITS], floats)) for name in fed]
        x, finals = g.native(x, lengths, op, direction, width, states)
        width = ways * UNITS
    outputs = [helper.make_tensor_value_info(name, floats, [None] * 3) for name in (*finals, g.swap(x))]
    graph = helper.make_graph(g.nodes, "layers", g.inputs, outputs, g.stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def padded(g, y, mode):
    if g.spec.opset < 11:
        return g("Pad", y, pads=[0, 0, 1, 0, 0, 1], mode=mode, value=0.5)
    return g("Pad", y, [0, 0, 1, 0, 0, 1], 0.5, mode=mode)


def clipped(g, y):
    return g("Clip", y, min=-0.1) if g.spec.opset < 11 else g("Clip", y, -0.1)


def largest_two(g, y):
    if g.spec.opset < 10:
        return g("TopK", y, k=2, outputs=2)[0]
    return g("TopK", y, [2], outputs=2)[0]


def dense(g, y):
    return g("MatMul", y, g.weights(g.width, 2))


# What follows the layers. Most of these operators changed their form between opsets 7 and 13.
HEADS = {
    "none": lambda g, y: g("Identity", y),
    "constant pad": functools.partial(padded, mode="constant"),
    "edge pad": functools.partial(padded, mode="edge"),
    "reflecting pad": functools.partial(padded, mode="reflect"),
    "clip": clipped,
    "top two": largest_two,
    "dense": dense,
    "scaled dense": lambda g, y: dense(g, g("Mul", y, 0.5)),
    "softmax": lambda g, y: g("Softmax", y, axis=2),
    "dropout": lambda g, y: g("Dropout", y),
}


def with_head(model, head, dtype):
    """The head takes the place of the last output, which is a sequence."""
    g = Sketch()
    g.spec = Spec(opset=model.opset_import[0].version, dtype=dtype)
    g.names = (f"head{number}" for number in range(100))
    g.width = unoptimised(model).run(None, feeds_for(model))[-1].shape[-1]
    output = model.graph.output[-1]
    output.name = HEADS[head](g, output.name)
    model.graph.node.extend(g.nodes)
    model.graph.initializer.extend(g.stored)
    return model


def drawn(seed):
    """A source, its type and a target. Seeds that follow each other go through all opsets."""
    rng = random.Random(seed)
    opsets = range(OLDEST_OPSET, newest_opset() + 1)
    opset = opsets[seed % len(opsets)]
    dtype = rng.choice([np.float16, np.float16, np.float32])
    target = rng.choice([*TARGETS, "unrolled"])
    steps = 3 if target == "unrolled" else rng.choice([None, None, 3])
    # Opset 7 has no Expand, with which a Loop's states begin.
    is_native = opset == 7 or (target != "generic" and rng.random() < 0.25)
    layers = native_layers if is_native else stepped_layer
    source = with_head(layers(rng, opset, dtype, steps), rng.choice(list(HEADS)), dtype)
    return source, dtype, target


def feeds_with_nan(source, batch, steps, seed):
    """One row of one fed state is NaN, unless the source would swallow that or spread it over masked steps."""
    feeds = feeds_for(source, batch, steps, seed)
    states = [name for name in feeds if name.startswith("state")]
    is_plain = not ops(source, NATIVE | {"Clip", "TopK", "Cast"})
    if states and is_plain:
        rng = random.Random(seed)
        state = feeds[rng.choice(states)]
        state[rng.randrange(len(state))] = np.nan
    return feeds


def assert_runs_as_source(fused, source, dtype, seed):
    fused_session = session(fused)
    source_session = unoptimised(source)
    for batch, steps in SIZES:
        feeds = feeds_with_nan(source, batch, steps, seed + batch)
        for got, want in zip(fused_session.run(None, feeds), source_session.run(None, feeds), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            np.testing.assert_allclose(got, want, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.quick("0", "1", "2", "3", "4")
def test_random_layer_of_any_type_and_opset(seed):
    source, dtype, target = drawn(seed)
    result = maskfuse.fuse(source, check=False, target=target)
    onnx.checker.check_model(result.model, full_check=True)
    if result.model != source:
        assert_runs_as_source(result.model, source, dtype, seed)
    kept = [layer for layer in result.report.layers if layer.status == "kept"]
    # Only a custom cell may stay, under a target that has no way to write it.
    assert not kept or "--fix" in kept[0].reason or "--target cpu" in kept[0].reason
    if not kept and target != "cpu":
        assert not ops(result.model, CONTROL)


def test_the_opset_is_raised_for_a_preparation_that_needs_it():
    """The context is joined to the input before the loop, which takes a Where."""
    source = lowered_to(build(masking="blend", twist="context", given_state=True, layers=2, opset=11), 8)
    assert_same(fuse_all(source), source)
