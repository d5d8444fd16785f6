"""Reads an input that holds only 0 and 1 through a cast to bool, which shows matching that it is a mask."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from onnx import TensorProto

from maskfuse.errors import UsageError
from maskfuse.graph.layout import step_slice_of
from maskfuse.graph.model import Model
from maskfuse.graph.operators import MASK_CARRIERS
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node, Scope, Tensor
from maskfuse.ir.refusal import Refusal
from maskfuse.options import Options
from maskfuse.prepare.findings import Findings


def require_inputs(model: Model, names: Collection[str]) -> None:
    """Raises unless each name that the user has declared binary is an input of the model that holds numbers."""
    dtypes = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    for name in names:
        if name not in dtypes:
            known = ", ".join(map(repr, model.inputs))
            raise UsageError(f"cannot assume that {name!r} is binary: the model's inputs are {known}")
        if dtypes[name] in (TensorProto.UNDEFINED, TensorProto.STRING):
            raise UsageError(f"cannot assume that {name!r} is binary: it is not a tensor of numbers")


def read_as_bool(findings: Findings, options: Options) -> Findings:
    """The findings for the model in which each input of `assume_binary` is read through a cast to bool."""
    return findings.of(with_boolean_inputs(findings.model, options.assume_binary))


def with_boolean_inputs(model: Model, names: Collection[str]) -> Model:
    """The model with each named input cast to bool and back to its own type, before any node reads it."""
    patch = Patch(model.scope)
    for name in names:
        tensor = model.scope.tensors[name]
        if tensor.dtype == TensorProto.BOOL:
            continue
        flags = patch.builder.cast(tensor, TensorProto.BOOL)
        zeros_and_ones = patch.builder.cast(flags, tensor.dtype)
        for node in model.scope.all_nodes():
            if tensor in node.inputs:
                patch.inside(node.scope).redirect(node, tensor, zeros_and_ones)
    return patch.applied_to(model)


def unproved(masks: list[str]) -> Refusal:
    """The reason for a layer that would be fused if these inputs were known to hold only 0 and 1."""
    inputs = " and ".join(map(repr, masks))
    flags = " ".join(f"--assume-binary {name}" for name in masks)
    return Refusal(
        "masking",
        f"the mask comes from the input {inputs}, which is not boolean; "
        f"if it holds only 0 and 1, say so with {flags} (assume_binary={masks})",
    )


class _FromInput(NamedTuple):
    """What is known of a tensor that is made from an input that may be a mask."""

    input_name: str
    # Whether the tensor holds a single step of that input.
    is_one_step: bool


def possible_masks(scope: Scope) -> list[str]:
    """The names of the inputs that are not boolean, but are used like a mask.

    Such an input has one number for each row and step, and a step multiplies something by its own numbers.
    """
    followed: dict[Tensor, _FromInput] = {}
    for value in scope.graph.input:
        tensor = scope.tensors[value.name]
        if tensor.dtype != TensorProto.BOOL and _has_one_number_per_step(tensor):
            followed[tensor] = _FromInput(value.name, is_one_step=False)
    masks = []
    for node in scope.all_nodes():
        data = [tensor.origin for tensor in node.reads if not tensor.is_constant]
        if node.op == "Mul" and len(data) == 2:
            factors = [followed[tensor] for tensor in data if tensor in followed]
            masks += [factor.input_name for factor in factors if factor.is_one_step]
        elif node.loop:
            followed |= _scanned_steps(node.loop, followed)
        elif data and data[0] in followed:
            followed |= _passed_on(node, followed[data[0]])
    return list(dict.fromkeys(masks))


def _has_one_number_per_step(tensor: Tensor) -> bool:
    """Whether a tensor has two axes, or two and then one of size 1."""
    return tensor.rank == 2 or (tensor.rank == 3 and tensor.dim(2) == 1)


def _scanned_steps(loop: Loop, followed: Mapping[Tensor, _FromInput]) -> dict[Tensor, _FromInput]:
    """The steps that a Scan hands to its body, for those of its input sequences that are followed."""
    steps = {}
    for scanned in loop.scanned:
        if source := followed.get(scanned.whole.origin):
            steps[scanned.slice] = _FromInput(source.input_name, is_one_step=True)
    return steps


def _passed_on(node: Node, source: _FromInput) -> dict[Tensor, _FromInput]:
    """The outputs of a node that reads a possible mask, if they may still be that mask or a step of it."""
    is_embedding = node.op == "Gather" and node.input(0).is_constant
    if node.op not in MASK_CARRIERS or is_embedding:
        return {}
    outputs = {}
    for output in node.outputs:
        is_one_step = source.is_one_step or step_slice_of(output) is not None
        outputs[output] = _FromInput(source.input_name, is_one_step)
    return outputs
