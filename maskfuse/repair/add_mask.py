"""Masks the layers that run along the input's steps, as `pack_padded_sequence` would have."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from maskfuse.errors import MaskfuseError
from maskfuse.graph.builder import Builder
from maskfuse.graph.labels import BATCH, STEPS, holds
from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS, INDEX_TYPES, all_names, numpy_type
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Tensor
from maskfuse.ir.recurrence import Recurrence
from maskfuse.lower.plain_loop import Stepped, flags_below
from maskfuse.match.timeline import Timeline, runs_whole, time_readings
from maskfuse.prepare.findings import Findings
from maskfuse.repair.masking import Group, Masking, write_masked


def add_mask(findings: Findings, name: str) -> Masking:
    model, layers = findings.model, findings.layers_in(findings.model.scope)
    given = _mask_input(model, name)
    if unmatched := [
        kept
        for kept in (*findings.kept, *findings.refused_natives)
        if kept.refusal.code != "not-recurrent" and not kept.recurrence
    ]:
        raise MaskfuseError(f"cannot add a mask to layer {unmatched[0].name!r}: {unmatched[0].refusal.reason}")
    if nested := [layer for layer in findings.layers if layer not in layers]:
        raise MaskfuseError(f"cannot add a mask to layer {nested[0].name!r}: it is inside a Loop, Scan or If")
    obstacles = []
    for time_axes in time_readings(model.scope, layers, given if given and given.rank == 2 else None):
        line = Timeline(model.scope, layers, time_axes, follows_batch=True)
        try:
            if along := [layer for layer in layers if _runs_along_steps(line, layer)]:
                return _masking(model, name, layers, Group(time_axes, "", along), line)
        except Obstacle as obstacle:
            obstacles.append(str(obstacle))
    raise MaskfuseError(f"cannot add a mask: {[*obstacles, 'no recurrent layer runs along the steps of an input'][0]}")


def _mask_input(model: Model, name: str) -> Tensor | None:
    if name not in model.inputs:
        if not name or name in all_names(model.graph) - {node.name for node in model.graph.node}:
            raise MaskfuseError(
                f"cannot add a mask from {name!r}: name an input of the model, or a name that it does not use"
            )
        return None
    tensor = model.scope.tensors[name]
    is_lengths = tensor.dtype in INDEX_TYPES and (tensor.rank == 1 or (tensor.shape or ())[1:] == (1,))
    if not is_lengths and (tensor.rank != 2 or tensor.dtype not in INDEX_TYPES | FLOATS | {TensorProto.BOOL}):
        raise MaskfuseError(
            f"cannot add a mask from {name!r}: it must hold lengths (batch), or booleans or token ids (batch, steps)"
        )
    return replace(tensor, shape=(tensor.shape or ())[:1]) if is_lengths and tensor.rank == 2 else tensor


def _runs_along_steps(line: Timeline, layer: Recurrence) -> bool:
    """Raises for a layer that the steps reach in a way that a mask could not follow."""
    axes = line.layout(layer.input.tensor).axes
    steps, rows = axes[layer.input.batch_major], axes[not layer.input.batch_major]
    if not holds([steps], STEPS):
        return False
    if line.steps_of(layer.input.tensor, int(layer.input.batch_major)) is None or not runs_whole(line, layer):
        raise Obstacle(f"layer {layer.name!r} does not run one step for each of the input's")
    if rows != (BATCH,):
        raise Obstacle(f"the rows of layer {layer.name!r} are not those of the input")
    if layer.mask:
        raise Obstacle(f"layer {layer.name!r} has a mask or lengths already")
    return True


def _masking(model: Model, name: str, layers: list[Recurrence], group: Group, line: Timeline) -> Masking:
    patch, new_inputs = Patch(model.scope), list[ValueInfoProto]()
    lead, time = next(iter(group.time_axes.items()))
    if name not in model.inputs:
        new_inputs.append(helper.make_tensor_value_info(name, TensorProto.INT64, [None]))
        new_inputs[0].type.tensor_type.shape.dim[0].CopyFrom(
            model.inputs[lead.name].type.tensor_type.shape.dim[time == 0]
        )
    builder, given = patch.builder, model.scope.tensors.get(name)
    valid = (
        _flags(builder, given, group.time_axes[given])
        if given in group.time_axes and given
        else flags_below(builder, name, Stepped(lead.name, time))
    )
    group.flags = patch.names.tensor()
    patch.define(group.flags, valid.name if valid.axis else builder.swap(valid.name, 2))

    def flags(layer: Recurrence) -> Stepped:
        is_mirrored = any(label.mirrored for label in line.layout(layer.input.tensor).labels)
        return Stepped(builder.flip(*valid), valid.axis) if is_mirrored else valid

    write_masked(patch, {layer: (flags(layer), "zero") for layer in group.layers})
    return Masking(model, patch, layers, [group], new_inputs=new_inputs)


def _flags(builder: Builder, tensor: Tensor, time_axis: int) -> Stepped:
    if tensor.dtype == TensorProto.BOOL:
        return Stepped(tensor.name, time_axis)
    return Stepped(builder.op("Not", builder.op("Equal", tensor, np.zeros((), numpy_type(tensor.dtype)))), time_axis)
