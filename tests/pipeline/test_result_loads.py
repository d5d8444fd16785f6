"""A model that maskfuse has changed loads wherever its source does, or nothing is written."""

import numpy as np
import onnx
from graphs import build
from natives import FEATURES, FLOAT, Sketch
from onnx import helper
from samples import sampling
from support import session

import maskfuse
from maskfuse.pipeline import fuse


def with_a_branch_for_one_step():
    """It loads with dynamic steps. With several fixed ones, shape inference rejects the branch that is not taken."""
    g = Sketch()
    x = g.input("x", ["batch", "steps", FEATURES])

    def branch(node):
        return helper.make_graph([node], node.output[0], [], [helper.make_tensor_value_info(*node.output, FLOAT, None)])

    squeezed = branch(helper.make_node("Squeeze", [x, g.name(np.array([1]))], ["squeezed"]))
    averaged = branch(helper.make_node("ReduceMean", [x], ["averaged"], axes=[1], keepdims=0))
    is_one_step = g("Equal", g("Gather", g("Shape", x), 1), 1)
    return g.model(g("If", is_one_step, then_branch=squeezed, else_branch=averaged))


def test_fixed_sizes_never_give_a_file_that_does_not_load():
    source = with_a_branch_for_one_step()
    session(source)
    session(maskfuse.fuse(source, fix={"x": [1, 4, FEATURES]}).model)


def test_a_result_must_load_even_if_it_cannot_be_compared(error, monkeypatch):
    rewrite = fuse.rewrite

    def damaged(findings, options):
        result = rewrite(findings, options)
        result.model.graph.node[-1].op_type = "NoSuchOperator"
        return result

    monkeypatch.setattr(fuse, "rewrite", damaged)
    onnx.save(sampling(build(), keeps_outputs=False), "b.onnx")
    assert "loads the source, but not the result" in error("convert", "b.onnx", status=1)
