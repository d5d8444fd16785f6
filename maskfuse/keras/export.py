"""A traced function through tf2onnx."""

from __future__ import annotations

import copy
from typing import Any

import onnx

from maskfuse import advice
from maskfuse.errors import MaskfuseError, UsageError
from maskfuse.graph.operators import CUDNN_OPS
from maskfuse.graph.protos import all_nodes
from maskfuse.keras import blame
from maskfuse.keras.frameworks import tensorflow, tf2onnx
from maskfuse.keras.trace import Traced
from maskfuse.report import Result

_LOWEST_OPSET = 9


def require_usable_opset(opset: int | None) -> None:
    highest = min(max(tf2onnx("constants").OPSET_TO_IR_VERSION), onnx.defs.onnx_opset_version())
    if opset is None:
        return
    if not (isinstance(opset, int) and _LOWEST_OPSET <= opset <= highest):
        raise UsageError(f"opset must be a whole number from {_LOWEST_OPSET} to {highest}, not {opset!r}")


def export(traced: Traced, opset: int | None) -> onnx.ModelProto:
    """Converts a traced function to ONNX.

    Raises, with the likely cause, if tf2onnx fails or leaves an op unconverted.
    """
    blame.require_no_bfloat16(traced)
    try:
        model, chosen_opset = _through_tf2onnx(traced, opset)
    except MaskfuseError:
        raise
    except Exception as error:
        raise blame.failed(traced, error) from error
    # tf2onnx copies an op that it cannot convert into the model, where no runtime can load it.
    unconverted = [node for node in all_nodes(model.graph) if _is_unconverted(node)]
    if unconverted:
        raise blame.unconverted(traced, unconverted, chosen_opset)
    return model


def _is_unconverted(node: onnx.NodeProto) -> bool:
    """Whether it is still an op of TensorFlow's. cuDNN nodes do not count, since they are rewritten later."""
    is_onnx = bool(node.domain) or onnx.defs.has(node.op_type)
    return not is_onnx and node.op_type not in CUDNN_OPS


def _through_tf2onnx(traced: Traced, opset: int | None) -> tuple[onnx.ModelProto, int]:
    """The steps of tf2onnx.convert, whose `from_keras` fails on some Keras 3 models and `from_function` on tables."""
    tf = tensorflow()
    inputs = [tensor.name for tensor in traced.function.inputs[: len(traced.inputs)]]  # captured values follow
    outputs = [tensor.name for tensor in traced.function.outputs]
    with tf.device("/cpu:0"):
        frozen, tables = tf2onnx("tf_loader").from_trackable(traced.owner, traced.function, inputs, outputs, False)
        with tf.Graph().as_default() as tf_graph:
            tf.import_graph_def(frozen, name="")
            graph = tf2onnx("tfonnx").process_tf_graph(
                tf_graph,
                continue_on_error=True,  # leaves cuDNN nodes in place for the engine
                opset=opset,
                input_names=inputs,
                output_names=outputs,
                tensors_to_rename=dict(zip(inputs + outputs, traced.inputs + traced.outputs, strict=True)),
                initialized_tables=tables,
            )
            return finished(graph, f"converted from {traced.name}"), graph.opset


def finished(graph: Any, description: str) -> onnx.ModelProto:
    """The model that tf2onnx would make of one of its graphs, optimisers and all. The graph is not changed."""
    optimise = tf2onnx("optimizer").optimize_graph
    try:
        optimised = optimise(copy.deepcopy(graph), catch_errors=False)
    except Exception:
        # This way skips an optimiser that fails. It is far slower, as it copies the graph for every pass.
        optimised = optimise(copy.deepcopy(graph), catch_errors=True)
    model: onnx.ModelProto = optimised.make_model(description)
    return model


def has_cudnn(model: onnx.ModelProto) -> bool:
    return any(node.op_type in CUDNN_OPS for node in all_nodes(model.graph))


def require_no_cudnn(result: Result) -> None:
    """Only a SavedModel can still have cuDNN nodes: it was traced before it got here, perhaps beside a GPU."""
    if not has_cudnn(result.model):
        return
    problem = "the model holds a cuDNN node, which no ONNX runtime has, and it cannot be rewritten"
    reasons = [layer.reason for layer in result.report.layers if layer.form == "cudnn" and layer.reason]
    if reasons:
        problem += f" ({reasons[0]})"
    other_way = advice.unless_given(advice.KERAS_MODEL, ", or convert its .keras file")
    raise MaskfuseError(f"{problem}: save the model again with use_cudnn=False{other_way}")
