"""One-node models, seen by the view and run by ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from support import run

from maskfuse.graph.analyse import analyse


def one_node(op, *operands, opset=15, **attributes):
    """An operand is a constant, or a tuple of sizes for a float input in which None is dynamic."""
    names = [f"in{index}" for index in range(len(operands))]
    fed = {name: sizes for name, sizes in zip(names, operands, strict=True) if isinstance(sizes, tuple)}
    graph = helper.make_graph(
        [helper.make_node(op, names, ["out"], **attributes)],
        "one",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes) for name, sizes in fed.items()],
        [onnx.ValueInfoProto(name="out")],
        [numpy_helper.from_array(np.asarray(v), n) for n, v in zip(names, operands, strict=True) if n not in fed],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def seen(model):
    return analyse(model).outputs[0]


def computed(model, unknown=5):
    """ONNX Runtime's output, with every dynamic size set to `unknown`."""
    shapes = {v.name: [d.dim_value or unknown for d in v.type.tensor_type.shape.dim] for v in model.graph.input}
    return run(model, {name: np.ones(shape, np.float32) for name, shape in shapes.items()})[0]
