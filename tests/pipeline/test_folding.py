"""`--fix` and `--target unrolled` leave nothing that the sizes decide, also where there is no layer to rewrite."""

import numpy as np
import onnx
import pytest
from natives import FEATURES, FLOAT, INT64, Sketch
from onnx import TensorProto, helper
from support import assert_close, ops, run

import maskfuse
from maskfuse.prepare import decided_branches

DECIDED = {"If", "Loop", "Shape", "Size", "ConstantOfShape", "Range"}
BOOL = TensorProto.BOOL


def branch(g, write):
    inner = g.inner()
    result = helper.make_tensor_value_info(write(inner), FLOAT, None)
    return helper.make_graph(inner.nodes, "branch", [], [result])


def choose(g, condition, if_true, if_false):
    return g("If", condition, then_branch=branch(g, if_true), else_branch=branch(g, if_false))


def size(g, data, axis):
    return g("Gather", g("Shape", data), axis)


def loop(g, count, initial, write):
    """A Loop that carries one tensor. `write` gets the body, the iteration and the carried value."""
    inner = g.inner()
    step, going, state = (next(g.names) for _ in range(3))
    declare = helper.make_tensor_value_info
    inputs = [declare(step, INT64, []), declare(going, BOOL, []), declare(state, FLOAT, None)]
    outputs = [declare(inner("Identity", going), BOOL, []), declare(write(inner, step, state), FLOAT, None)]
    return g("Loop", count, np.array(True), initial, body=helper.make_graph(inner.nodes, "body", inputs, outputs))


def sequence():
    g = Sketch()
    return g, g.input("x", ["batch", "steps", FEATURES])


def features(*sizes, seed=0):
    return np.random.default_rng(seed).normal(size=(*sizes, FEATURES)).astype(np.float32)


def fixed(source, batch=2, steps=4, **options):
    """Converts for these sizes, and compares the result with the source."""
    result = maskfuse.fuse(source, fix={"x": [batch, steps, FEATURES]}, **{"check": False, **options})
    onnx.checker.check_model(result.model)
    for seed in range(3):
        feeds = {"x": features(batch, steps, seed=seed)}
        assert_close(run(result.model, feeds), run(source, feeds))
    return result


def with_nested_branches():
    g, x = sequence()

    def for_long_inputs(b):
        is_one_row = b("Equal", size(b, x, 0), 1)
        return choose(b, is_one_row, lambda c: c("Neg", x), lambda c: c("Tanh", x))

    chosen = choose(g, g("Greater", size(g, x, 1), 2), for_long_inputs, lambda b: b("Abs", x))
    positions = g("Cast", g("Range", 0, size(g, x, 2), 1), to=FLOAT)
    return g.model(g("Add", g("Add", chosen, g("ConstantOfShape", g("Shape", x))), positions))


@pytest.mark.parametrize(("batch", "steps"), [(1, 40), (2, 4), (2, 1)])
def test_decided_branches_and_shapes_go(batch, steps):
    assert not ops(fixed(with_nested_branches(), batch, steps).model, DECIDED)


def test_without_fix_nothing_changes():
    source = with_nested_branches()
    for dim, number in zip(source.graph.input[0].type.tensor_type.shape.dim, (2, 4), strict=False):
        dim.dim_value = number
    assert maskfuse.fuse(source, check=False).model.SerializeToString() == source.SerializeToString()


def test_the_check_compares_with_the_model_before_folding(monkeypatch):
    assert fixed(with_nested_branches(), check=True).report.parity.status == "passed"
    write = decided_branches.BranchInliner.write
    monkeypatch.setattr(
        decided_branches.BranchInliner, "write", lambda self, node, _: write(self, node, node.bodies["else_branch"])
    )
    with pytest.raises(maskfuse.ParityError):
        maskfuse.fuse(with_nested_branches(), fix={"x": [2, 4, FEATURES]})


def test_a_free_axis_keeps_only_its_own_branch():
    source = with_nested_branches()
    result = maskfuse.fuse(source, fix={"x": [-1, 4, FEATURES]}, check=False)
    assert ops(result.model, {"If"}) == ["If"]
    for batch in (1, 3):
        assert_close(run(result.model, {"x": features(batch, 4)}), run(source, {"x": features(batch, 4)}))


def test_branches_may_use_the_same_names():
    g, x = sequence()

    def named(op, data):
        nodes = [helper.make_node(op, [data], ["inner"], "same"), helper.make_node("Neg", ["inner"], ["result"])]
        return helper.make_graph(nodes, "branch", [], [helper.make_tensor_value_info("result", FLOAT, None)])

    for axis in (0, 1):
        x = g("If", g("Equal", size(g, x, axis), 2), then_branch=named("Sin", x), else_branch=named("Cos", x))
    assert not ops(fixed(g.model(x)).model, DECIDED)


def test_a_declared_rank_decides_nothing():
    g, x = sequence()
    is_positive = g("Greater", g("ReduceSum", x, keepdims=0), 0.0)
    either = choose(g, is_positive, lambda b: b("Unsqueeze", x, [0]), lambda b: b("Identity", x))
    has_three_axes = g("Equal", g("Size", g("Shape", either)), 3)
    source = g.model(choose(g, has_three_axes, lambda b: b("Sin", x), lambda b: b("Cos", x)))
    source.graph.value_info.append(helper.make_tensor_value_info(either, FLOAT, [None] * 3))
    result = maskfuse.fuse(source, fix={"x": [2, 4, FEATURES]}, check=False)
    assert ops(result.model, {"If", "Size"}) == ["If", "Size", "If"]


def test_shapes_in_a_local_function_go():
    g, x = sequence()
    source = g.model(g("Identity", x))
    source.graph.node[0].op_type = "Same"
    source.graph.node[0].domain = "local"
    nodes = [helper.make_node("Shape", ["a"], ["shape"]), helper.make_node("Reshape", ["a", "shape"], ["b"])]
    source.functions.append(helper.make_function("local", "Same", ["a"], ["b"], nodes, source.opset_import))
    source.opset_import.append(helper.make_opsetid("local", 1))
    result = fixed(source)
    assert not result.model.functions
    assert not ops(result.model, DECIDED)


@pytest.mark.parametrize("dead_is_first", [True, False])
def test_a_branch_that_cannot_run_goes_and_still_fails(dead_is_first):
    g, x = sequence()
    is_chosen = g("Equal", g.input("rate", [], INT64), 8000)
    branches = [lambda b: b("Squeeze", x, [1]), lambda b: b("ReduceMean", x, axes=[1], keepdims=0)]
    source = g.model(choose(g, is_chosen, *(branches if dead_is_first else branches[::-1])))
    dead, live = (8000, 16000) if dead_is_first else (16000, 8000)
    result = maskfuse.fuse(source, fix={"x": [2, 4, FEATURES]})
    assert result.report.parity.status == "passed"
    assert "the Squeeze node" in result.report.warnings[0]
    assert not ops(result.model, DECIDED)
    feeds = {"x": features(2, 4), "rate": np.array(live)}
    assert_close(run(result.model, feeds), run(source, feeds))
    with pytest.raises(Exception, match="cannot run at the fixed sizes"):
        run(result.model, feeds | {"rate": np.array(dead)})


@pytest.mark.parametrize("steps", [1, 4])
def test_unrolled_writes_out_loops_with_control_flow_inside(steps):
    """The inner loop's count and the If's condition both follow from the outer loop's iteration."""
    g, x = sequence()

    def write_step(body, step, state):
        grown = loop(body, step, state, lambda inner, _, value: inner("Sin", value))
        return choose(body, body("Equal", step, 1), lambda b: b("Neg", grown), lambda b: b("Add", grown, x))

    result = fixed(g.model(loop(g, g("Sub", size(g, x, 1), 1), x, write_step)), steps=steps, target="unrolled")
    assert not ops(result.model, DECIDED)
    assert not result.report.warnings


def test_unrolled_names_what_the_values_decide():
    g, x = sequence()

    def write_step(body, _, state):
        is_positive = body("Greater", body("ReduceSum", state, keepdims=0), 0.0)
        return choose(body, is_positive, lambda b: b("Neg", state), lambda b: b("Cos", state))

    result = fixed(g.model(loop(g, size(g, x, 0), x, write_step)), target="unrolled")
    assert ops(result.model, DECIDED) == ["If", "If"]
    (warning,) = result.report.warnings
    assert all(repr(node.name) in warning for node in result.model.graph.node if node.op_type == "If")


def test_unrolled_writes_out_a_list_that_starts_with_an_item():
    """A CRF's decoder collects its labels in this way."""
    g, x = sequence()
    inner = g.inner()
    latest = inner("SequenceAt", "items", -1)
    grown = inner("SequenceInsert", "items", inner("Add", inner("Sin", latest), inner("Gather", x, "step", axis=1)))
    declare = helper.make_tensor_value_info
    declare_list = helper.make_tensor_sequence_value_info
    inputs = [declare("step", INT64, []), declare("going", BOOL, []), declare_list("items", FLOAT, None)]
    outputs = [declare(inner("Identity", "going"), BOOL, []), declare_list(grown, FLOAT, None)]
    start = g("SequenceConstruct", g("Gather", x, 0, axis=1))
    body = helper.make_graph(inner.nodes, "body", inputs, outputs)
    items = g("Loop", size(g, x, 1), np.array(True), start, body=body)
    stacked = g("ConcatFromSequence", items, axis=1, new_axis=1)
    source = g.model(loop(g, g("SequenceLength", items), stacked, lambda b, _, value: b("Cos", value)))
    result = fixed(source, target="unrolled")
    assert not [op for op in ops(result.model) if op in DECIDED or "Sequence" in op]


@pytest.mark.parametrize(("stride", "limit"), [(1, 2**63 - 1), (2, 2**63 - 1), (1, 3)])
def test_unrolled_writes_out_a_loop_that_counts_down(stride, limit):
    g, x = sequence()
    inner = g.inner()
    declare = helper.make_tensor_value_info
    inputs = [declare("step", INT64, []), declare("going", BOOL, []), declare("t", INT64, [])]
    earlier = inner("Sub", "t", stride)
    outputs = [declare(inner("GreaterOrEqual", earlier, 0), BOOL, []), declare(earlier, INT64, [])]
    outputs.append(declare(inner("Gather", x, "t", axis=1), FLOAT, None))
    last = g("Clip", g("Sub", size(g, x, 1), 1), "", 4)
    body = helper.make_graph(inner.nodes, "body", inputs, outputs)
    _, backwards = g("Loop", limit, g("GreaterOrEqual", last, 0), last, body=body, outputs=2)
    assert not ops(fixed(g.model(backwards), steps=7, target="unrolled").model, DECIDED | {"Clip"})
