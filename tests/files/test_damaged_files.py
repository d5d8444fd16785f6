"""A damaged file is bad input. It gives a clear error or a result, and is never called a fault in maskfuse."""

import numpy as np
import pytest
from graphs import build
from onnx import ModelProto, helper

import maskfuse

PLACEHOLDER = "replaced"
TEXT_FIELDS = {
    "NodeProto.op_type": lambda model: model.graph.node[0],
    "NodeProto.name": lambda model: model.graph.node[-1],
    "NodeProto.domain": lambda model: model.graph.node[0],
    "AttributeProto.name": lambda model: model.graph.node[0].attribute[0],
    "TensorProto.name": lambda model: model.graph.initializer[0],
    "Dimension.dim_param": lambda model: model.graph.input[0].type.tensor_type.shape.dim[0],
    "ModelProto.doc_string": lambda model: model,
    "StringStringEntryProto.value": lambda model: model.graph.initializer[0].external_data.add(key="location"),
    "FunctionProto.name": lambda model: model.functions.add(),
}
DOORS = {
    "int8": lambda source: maskfuse.fuse(source, int8=True),
    "inspect": maskfuse.inspect,
    "check": lambda source: maskfuse.check(build(), source),
    "bench": maskfuse.bench,
}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("field", TEXT_FIELDS)
def test_text_that_is_not_utf8_is_named(field, door, tmp_path):
    model = build()
    setattr(TEXT_FIELDS[field](model), field.partition(".")[2], PLACEHOLDER)
    data = model.SerializeToString().replace(PLACEHOLDER.encode(), b"\xff" * len(PLACEHOLDER))
    (tmp_path / "damaged.onnx").write_bytes(data)
    for source in (tmp_path / "damaged.onnx", ModelProto.FromString(data)):
        with pytest.raises(maskfuse.MaskfuseError, match=f"not valid ONNX: {field} is not UTF-8 text"):
            DOORS[door](source)


def test_an_input_of_a_loop_without_a_name_is_refused():
    model = build()
    (loop,) = (node for node in model.graph.node if node.op_type == "Loop")
    loop.attribute[0].g.input[-1].name = ""
    with pytest.raises(maskfuse.MaskfuseError, match="an input or an output of a graph has no name"):
        maskfuse.inspect(model)


def test_int8_refuses_an_opset_that_cannot_restore_its_weights():
    x, y = (helper.make_tensor_value_info(name, 1, [1, 16]) for name in "xy")
    matrix = helper.make_tensor("w", 1, [16, 16], np.ones(256))
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "old", [x], [y], [matrix])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 5)])
    with pytest.raises(maskfuse.MaskfuseError, match="--int8 needs opset 7, and the model has opset 5"):
        maskfuse.fuse(model, int8=True, check=False)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.quick("0")
def test_a_changed_byte_is_never_our_fault(seed, tmp_path):
    rng = np.random.default_rng(seed)
    whole = build(form=("loop", "scan")[seed % 2], features=2, units=2).SerializeToString()
    for _ in range(100):
        data = bytearray(whole)
        data[rng.integers(len(data))] = rng.integers(256)
        (tmp_path / "damaged.onnx").write_bytes(data)
        try:
            maskfuse.fuse(tmp_path / "damaged.onnx", check=False, int8=True, target=("generic", "cpu")[seed // 2])
        except maskfuse.MaskfuseError as error:
            assert "fault in maskfuse" not in str(error) and "\n" not in str(error)
