"""Loads an ONNX model into a graph of tf2onnx's, whose own loader fails on models with loops."""

from __future__ import annotations

import copy

import onnx
from tf2onnx import utils
from tf2onnx.graph import Graph

from maskfuse.int8 import kernels

Types = dict[str, onnx.TypeProto]

_BYTE_TYPES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


def with_contents(graph: Graph, model: onnx.ModelProto) -> Graph:
    """A copy of the graph that computes `model`."""
    duplicate = copy.deepcopy(graph)
    replace_contents(duplicate, model)
    return duplicate


def replace_contents(graph: Graph, model: onnx.ModelProto) -> None:
    """Make the graph compute `model`, which has the same inputs and outputs."""
    declared = {name: (graph.get_dtype(name), graph.get_shape(name)) for name in graph.outputs}
    defaults = [default for node in graph.inputs for default in node.inputs]
    outputs = graph.outputs
    graph.outputs = []  # tf2onnx refuses to drop the nodes of its outputs
    graph.reset_nodes([*defaults, *graph.inputs])
    _add_nodes(graph, onnx.shape_inference.infer_shapes(model).graph)
    graph.outputs = outputs
    _import_domains(graph, model)
    for name, (dtype, shape) in declared.items():
        graph.set_dtype(name, dtype)
        graph.set_shape(name, shape)


def _import_domains(graph: Graph, model: onnx.ModelProto) -> None:
    """Lists the domains of the model's operators, such as that of ONNX Runtime's int8 ones."""
    listed = list(graph.extra_opset or ())
    known = {"", "ai.onnx.ml", *(entry.domain for entry in listed)}
    graph._extra_opset = listed + [entry for entry in model.opset_import if entry.domain not in known]


def _add_nodes(graph: Graph, source: onnx.GraphProto) -> None:
    """Adds the initializers and nodes of an ONNX graph to a graph of tf2onnx's."""
    types = {value.name: value.type for value in (*source.value_info, *source.output)}
    # Given the rank, tf2onnx's optimiser would turn a computed shape into one with -1, which fails on empty tensors.
    for node in source.node:
        if node.op_type == "Reshape" and node.input[0] in types:
            types[node.input[0]].tensor_type.ClearField("shape")
    inputs_of_casts = {node.input[0] for node in source.node if node.op_type == "Cast"}
    for tensor in source.initializer:
        is_default_of_an_input = graph.get_node_by_output_in_current_graph(tensor.name) is not None
        if not is_default_of_an_input:
            _add_constant(graph, tensor.name, tensor, inputs_of_casts)
    for node in source.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            _add_constant(graph, node.output[0], node.attribute[0].t, inputs_of_casts)
        else:
            _add_node(graph, node, types)


def _add_constant(graph: Graph, name: str, tensor: onnx.TensorProto, inputs_of_casts: set[str]) -> None:
    """Adds a constant to tf2onnx's graph. An int8 weight is added in a form that its optimiser does not fold."""
    # tf2onnx's optimiser would fold int8 weights back into floats. It folds its own Const, but not ONNX's Constant.
    is_int8_weight = tensor.data_type in _BYTE_TYPES and name in inputs_of_casts
    graph.make_node(
        "Constant" if is_int8_weight else "Const",
        [],
        attr={"value": tensor},
        outputs=[name],
        name=_free_name(graph, name),
        dtypes=[tensor.data_type],
        shapes=[list(tensor.dims)],
    )


def _add_node(graph: Graph, node: onnx.NodeProto, types: Types) -> None:
    """Adds one ONNX node to tf2onnx's graph, with its subgraphs and the known types of its outputs."""
    # tf2onnx indexes nodes by their outputs, so an omitted output needs a name too.
    outputs = [name or utils.make_name("unused") for name in node.output]
    dtypes = [_dtype(types.get(name)) for name in outputs]
    if node.domain == kernels.DOMAIN and node.op_type in (kernels.LSTM, kernels.PRODUCT):
        # onnx infers no types for these int8 operators, and tf2onnx would declare their outputs as undefined.
        dtypes = [onnx.TensorProto.FLOAT] * len(outputs)
    bodies = {}
    attributes = {}
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            bodies[attribute.name] = _body(graph, attribute.g)
        else:
            attributes[attribute.name] = attribute
    graph.make_node(
        node.op_type,
        list(node.input),
        attr=attributes,
        outputs=outputs,
        name=_free_name(graph, node.name or node.op_type),
        domain=node.domain,
        dtypes=dtypes,
        shapes=[_shape(types.get(name)) for name in outputs],
        branches=bodies,
    )


def _body(parent: Graph, source: onnx.GraphProto) -> Graph:
    """Loads an ONNX subgraph as a graph of tf2onnx's, nested in `parent`."""
    body = parent.create_new_graph_with_same_config()
    body.parent_graph = parent
    body.graph_name = source.name
    for value in source.input:
        body.add_graph_input(value.name, _dtype(value.type), _shape(value.type))
    _add_nodes(body, source)
    body.outputs = [value.name for value in source.output]
    return body


def _free_name(graph: Graph, wanted: str) -> str:
    if graph.get_node_by_name(wanted) is None:
        return wanted
    return str(utils.make_name(wanted))


def _dtype(kind: onnx.TypeProto | None) -> object:
    """The element type as tf2onnx writes it, which is None where it is not known."""
    if kind is None:
        return None
    if kind.HasField("sequence_type"):
        return utils.SeqType(_dtype(kind.sequence_type.elem_type))
    return kind.tensor_type.elem_type or None


def _shape(kind: onnx.TypeProto | None) -> list[int] | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    return [dim.dim_value if dim.HasField("dim_value") else -1 for dim in kind.tensor_type.shape.dim]
