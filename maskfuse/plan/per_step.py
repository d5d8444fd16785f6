"""Follows a masked sequence through the layers that treat each step alone: Dense, activations and normalisation."""

from __future__ import annotations

from dataclasses import replace

from maskfuse.graph.dims import Shape
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.block import ACROSS_FEATURES, ON_EACH_ELEMENT, BlockOutput


def add_per_step_outputs(scope: Scope, outputs: dict[Tensor, BlockOutput]) -> None:
    # Also holds steps whose first two axes are joined, as TensorFlow has them around a product.
    followed: dict[Tensor, BlockOutput] = {}
    for node in scope.nodes:
        result = node.outputs[0] if len(node.outputs) == 1 else None
        if result is None or result in outputs or (output := _follow(node, outputs, followed)) is None:
            continue
        followed[result] = output
        if result.rank == 3:
            outputs[result] = output


def _follow(node: Node, outputs: dict[Tensor, BlockOutput], followed: dict[Tensor, BlockOutput]) -> BlockOutput | None:
    data = [tensor.origin for tensor in (node.reads[:1] if node.op == "Reshape" else node.reads) if not tensor.compute]
    sources = [followed.get(tensor) or _start(tensor, outputs.get(tensor)) for tensor in data]
    found = [source for source in sources if source]
    if not found or len(found) < len(sources) or len({source.per_step_input for source in found}) > 1:
        return None
    result, start = node.outputs[0], found[0].per_step_input
    if result.alias:
        return followed.get(result.alias)
    if not start or not result.shape or result.dtype != start.dtype or not isinstance(result.shape[-1], int):
        return None
    if not _keeps_steps_apart(node, data, (start.shape or ())[:2]):
        return None
    earlier = {step for source in found for step in source.per_step}
    return replace(found[0], per_step=(*sorted(earlier, key=lambda step: step.position), node))


def _start(tensor: Tensor, output: BlockOutput | None) -> BlockOutput | None:
    """A sequence in which every step shows a valid step's output, or zeros."""
    if not output or output.part != "sequence" or output.stack_axis is not None:
        return None
    member = output.members[0]
    shows_initial = output.emit == "state" and member.initial_hidden
    return replace(output, per_step_input=tensor) if member.mask and not shows_initial else None


def _keeps_steps_apart(node: Node, data: list[Tensor], grid: Shape) -> bool:
    result, first = node.outputs[0], data[0]
    if result.rank not in (2, 3) or (result.rank == 3 and (result.shape or ())[:2] != grid):
        return False
    if node.op == "Reshape":
        return (result.shape or ())[-1] == (first.shape or ())[-1]
    if any(tensor.rank != result.rank for tensor in data):
        return False
    constants = [tensor for tensor in node.reads if tensor.compute]
    if node.op == "MatMul":
        return [tensor.rank for tensor in constants] == [2] and node.input(0).origin is first
    if node.op == "ReduceMean":
        return result.rank == 3 and node.integers("axes", 1) in ([-1], [2])
    same_for_every_step = all(tensor.shape is not None and set(tensor.shape[:-1]) <= {1} for tensor in constants)
    if node.op in ACROSS_FEATURES:
        default = 1 if node.scope.opset < 13 else -1
        return same_for_every_step and node.attributes.get("axis", default) in (-1, result.rank - 1)
    return same_for_every_step and node.op in ON_EACH_ELEMENT
