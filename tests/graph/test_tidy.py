"""Tidying removes needless new nodes, and changes no result."""

import numpy as np
import onnx
import pytest
from graphs import Graph, Spec
from onnx import TensorProto, helper
from support import assert_close, ops, run

from maskfuse.graph.model import Model
from maskfuse.graph.tidy import tidied

END = 2**63 - 1


def model_of(g, results):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [3, "steps", 1])
    outputs = [onnx.ValueInfoProto(name=name) for name in results]
    graph = helper.make_graph(g.nodes, "tidy", [x], outputs, g.stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)


def operators_left(g, results, source=None):
    """Tidies the graph, of which all is new that `source` lacks. Checks the results, and returns the operators."""
    written = model_of(g, results)
    source = source or model_of(Graph(Spec()), ["x"])
    tidy = tidied(Model.of(written), Model.of(source)).whole()
    feeds = {"x": np.arange(9, dtype=np.float32).reshape(3, 3, 1)}
    assert_close(run(tidy, feeds), run(written, feeds))
    return ops(tidy)


def padded_and_cut(g, x, start, end):
    return g("Slice", g("Pad", x, [2, 0, 0, 1, 0, 0]), [start], [end], [0])


NEEDLESS = {
    "cast": lambda g, x: g("Cast", x, to=TensorProto.FLOAT),
    "identity": lambda g, x: g("Identity", x),
    "squeeze": lambda g, x: g("Squeeze", g("Unsqueeze", x, [1]), [1]),
    "unsqueeze": lambda g, x: g("Unsqueeze", g("Squeeze", x, [2]), [2]),
    "nested": lambda g, x: g("Squeeze", g("Squeeze", g("Unsqueeze", g("Unsqueeze", x, [0]), [2]), [2]), [0]),
    "transpose": lambda g, x: g("Transpose", g("Transpose", x, perm=[1, 2, 0]), perm=[2, 0, 1]),
    "pad": lambda g, x: padded_and_cut(g, x, 2, 5),
}
NEEDED = {
    "cast": lambda g, x: g("Cast", x, to=TensorProto.DOUBLE),
    "other axis": lambda g, x: g("Squeeze", g("Unsqueeze", x, [0]), [3]),
    "transpose": lambda g, x: g("Transpose", g("Transpose", x, perm=[1, 2, 0]), perm=[1, 2, 0]),
    "shift": lambda g, x: padded_and_cut(g, x, 1, 4),
    "longer": lambda g, x: padded_and_cut(g, x, 2, END),
    "copied size": lambda g, x: g("Reshape", g("Unsqueeze", x, [0]), [0, -1]),
}


@pytest.mark.parametrize("is_output", [False, True])
@pytest.mark.parametrize("kind", NEEDLESS)
def test_needless_nodes_go(kind, is_output):
    g = Graph(Spec())
    result = NEEDLESS[kind](g, g("Neg", "x"))
    if is_output:
        assert operators_left(g, [result]) == ["Neg"]
    else:
        assert operators_left(g, [g("Abs", result)]) == ["Neg", "Abs"]


@pytest.mark.parametrize("kind", NEEDED)
def test_nodes_that_only_look_needless_stay(kind):
    g = Graph(Spec())
    result = g("Abs", NEEDED[kind](g, "x"))
    assert operators_left(g, [result]) == [node.op_type for node in g.nodes]


def test_a_size_is_read_once():
    g = Graph(Spec())
    sizes = [g("Gather", g("Shape", "x"), [axis]) for axis in (1, 2, 1)]
    assert operators_left(g, [g("Concat", *sizes, axis=0)]) == ["Shape", "Gather", "Gather", "Concat"]


def test_reshapes_in_a_row_become_one():
    g = Graph(Spec())
    assert operators_left(g, [g("Reshape", g("Unsqueeze", g("Squeeze", "x", [2]), [0]), [-1, 3])]) == ["Reshape"]


def test_two_outputs_stay_apart():
    g = Graph(Spec())
    first = g("Neg", "x")
    assert operators_left(g, [first, g("Identity", first), g("Identity", "x")]) == ["Neg", "Identity", "Identity"]


def test_a_tensor_of_the_source_is_not_bypassed():
    g = Graph(Spec())
    old = g("Unsqueeze", g("Identity", "x"), [0])
    source = model_of(g, [old])
    result = g("Abs", g("Squeeze", old, [0]))
    assert operators_left(g, [result], source) == ["Identity", "Unsqueeze", "Squeeze", "Abs"]
