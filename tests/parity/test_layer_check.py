"""The check of one rewrite runs the nodes that ship, in every branch, and with and without their lengths."""

import numpy as np
import pytest
from graphs import Graph, Spec, build
from onnx import TensorProto, helper, numpy_helper
from samples import value
from support import EXAMPLE, NATIVE, nodes, rewritten

from maskfuse.files.load import load
from maskfuse.options import Options
from maskfuse.parity.layer import LayerChecker
from maskfuse.runtime.session import Runtime


@pytest.fixture(scope="module")
def check_after():
    """The layer's verdict, once `tamper` has changed the rewritten model."""
    with Runtime() as runtime:

        def checked(tamper, source=None, hints=False):
            rewrite = rewritten(source or build())
            (block,), model = rewrite.findings.blocks, rewrite.model.copy()
            tamper(model.skeleton, next(iter(block.outputs)).name)
            return LayerChecker(runtime, rewrite.findings.model, model, Options()).check(block, hints).parity

        yield checked


def wrapping(wrap):
    """Puts `wrap(g, result)` in the place of the block's result."""

    def tamper(model, output):
        g = Graph(Spec(), names=(f"added{number}" for number in range(999)))
        producer = next(node for node in model.graph.node if output in node.output)
        producer.output[list(producer.output).index(output)] = "right"
        wrap(g, "right")
        g.nodes[-1].output[0] = output
        model.graph.node.extend(g.nodes)
        model.graph.initializer.extend(g.stored)

    return tamper


def choice(g, condition, then, otherwise):
    branches = {}
    for name, compute in (("then_branch", then), ("else_branch", otherwise)):
        inner = g.inner()
        result = compute(inner)
        branches[name] = helper.make_graph(inner.nodes, name, [], [value(result, None)])
    return g("If", condition, **branches)


def never(g, y):
    return g("Less", g("Size", y), 0)


def same(y):
    return lambda g: g("Identity", y)


def negated(y):
    return lambda g: g("Neg", y)


def in_loop(g, trips, y, compute):
    body = g.inner()
    go, carried = value("go", [], TensorProto.BOOL), value("carried", None)
    results = [value(body("Identity", "go"), [], TensorProto.BOOL), value(compute(body), None)]
    graph = helper.make_graph(body.nodes, "body", [value("i", [], TensorProto.INT64), go, carried], results)
    return g("Loop", trips, np.array(True), y, body=graph)


def test_branches_that_agree_pass(check_after):
    def wrap(g, y):
        in_loop(g, 2, y, lambda b: choice(b, never(b, y), lambda c: choice(c, never(c, y), same(y), same(y)), same(y)))

    assert check_after(wrapping(wrap)).status == "passed"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda g, y: choice(g, never(g, y), negated(y), same(y)),
        lambda g, y: choice(g, g("Not", never(g, y)), same(y), negated(y)),
        lambda g, y: choice(g, never(g, y), lambda b: choice(b, never(b, y), negated(y), same(y)), same(y)),
        lambda g, y: in_loop(g, 1, y, lambda b: choice(b, never(b, y), negated(y), same(y))),
    ],
    ids=["then", "else", "nested", "in a loop"],
)
def test_a_wrong_branch_fails_though_no_input_takes_it(check_after, wrap):
    parity = check_after(wrapping(wrap), build(batch=8))
    assert parity.status == "failed" and " branch of 'added" in parity.detail


def test_a_branch_that_was_not_reached_is_not_confirmed(check_after):
    parity = check_after(wrapping(lambda g, y: in_loop(g, 0, y, lambda b: choice(b, never(b, y), same(y), same(y)))))
    assert parity.status == "not_run" and "no input reached it" in parity.detail


def test_lengths_that_are_more_than_a_hint_fail(check_after):
    def wrap(g, y):
        # With a length of 1, the second step's output is zero.
        ones = np.ones((1, 1, 1))
        steps = g("RNN", np.ones((2, 1, 1)), ones, ones, "", np.ones(1, np.int32), hidden_size=1)
        g("Add", y, g("Gather", g("Reshape", steps, [2]), 1))

    assert check_after(wrapping(wrap)).status == "passed"
    parity = check_after(wrapping(wrap), hints=True)
    assert parity.status == "failed" and parity.detail.startswith("without sequence_lens, ")


def test_new_nodes_may_measure_a_tensor_outside_the_block(check_after):
    def wrap(g, y):
        g("Reshape", y, g("Concat", g("Shape", "x", end=2), [-1], axis=0))

    assert check_after(wrapping(wrap)).status == "passed"


def test_swapped_gates_fail_behind_a_fresh_embedding(check_after):
    def swap(model, _):
        native = next(node for node in nodes(model.graph) if node.op_type in NATIVE)
        tensor = next(tensor for tensor in model.graph.initializer if tensor.name == native.input[1])
        i, o, *rest = np.split(numpy_helper.to_array(tensor), 4, axis=1)
        tensor.CopyFrom(numpy_helper.from_array(np.concatenate([o, i, *rest], axis=1), tensor.name))

    assert check_after(swap, load(EXAMPLE).model).status == "failed"
