"""Reads an input that holds only 0 and 1 through a cast to bool, which shows matching that it is a mask."""

from __future__ import annotations

from collections.abc import Collection

from onnx import TensorProto

from maskfuse.errors import MaskfuseError
from maskfuse.graph.layout import step_slice_of
from maskfuse.graph.model import Model
from maskfuse.graph.operators import MOVES
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Scope, Tensor
from maskfuse.ir.refusal import Refusal
from maskfuse.options import Options
from maskfuse.prepare.findings import Findings

# What a mask goes through on its way to a blend.
_CARRIES = MOVES | {"Cast", "Sub", "Neg", "Add", "ReverseSequence", "SplitToSequence", "SequenceAt"}


def require_inputs(model: Model, names: Collection[str]) -> None:
    inputs = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    for name in names:
        if name not in inputs:
            known = ", ".join(map(repr, model.inputs))
            raise MaskfuseError(f"cannot assume that {name!r} is binary: the model's inputs are {known}")
        if inputs[name] in (TensorProto.UNDEFINED, TensorProto.STRING):
            raise MaskfuseError(f"cannot assume that {name!r} is binary: it is not a tensor of numbers")


def read_as_bool(findings: Findings, options: Options) -> Findings:
    return findings.of(with_boolean_inputs(findings.model, options.assume_binary))


def with_boolean_inputs(model: Model, names: Collection[str]) -> Model:
    patch = Patch(model.scope)
    for tensor in (model.scope.tensors[name] for name in names):
        if tensor.dtype != TensorProto.BOOL:
            value = patch.builder.cast(patch.builder.cast(tensor, TensorProto.BOOL), tensor.dtype)
            for node in (node for node in model.scope.all_nodes() if tensor in node.inputs):
                patch.inside(node.scope).redirect(node, tensor, value)
    return patch.applied_to(model)


def unproved(masks: list[str]) -> Refusal:
    flags = " ".join(f"--assume-binary {name}" for name in masks)
    return Refusal(
        "masking",
        f"the mask comes from the input {' and '.join(map(repr, masks))}, which is not boolean; "
        f"if it holds only 0 and 1, say so with {flags} (assume_binary={masks})",
    )


def possible_masks(scope: Scope) -> list[str]:
    """Inputs with one number for each step, by which a step multiplies something."""
    sources: dict[Tensor, str] = {}
    for value in scope.graph.input:
        tensor = scope.tensors[value.name]
        if tensor.dtype != TensorProto.BOOL and tensor.rank in (2, 3) and (tensor.shape or ())[2:] in ((), (1,)):
            sources[tensor] = value.name
    steps: set[Tensor] = set()
    found = []
    for node in scope.all_nodes():
        data = [tensor.origin for tensor in node.reads if not tensor.is_constant]
        for entry in node.loop.scanned if node.loop else ():
            if entry.whole.origin in sources:
                sources[entry.slice] = sources[entry.whole.origin]
                steps.add(entry.slice)
        if node.op == "Mul" and len(data) == 2:
            found += [sources[tensor] for tensor in data if tensor in steps]
        elif (
            node.op in _CARRIES
            and data
            and data[0] in sources
            and (node.op != "Gather" or not node.input(0).is_constant)
        ):
            sources |= dict.fromkeys(node.outputs, sources[data[0]])
            steps.update(output for output in node.outputs if data[0] in steps or step_slice_of(output))
    return list(dict.fromkeys(found))
