"""Groups stages into blocks: stacks of layers that each read the steps of one below, under one mask."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from maskfuse.graph.layout import StepSlice
from maskfuse.graph.view import Node, NotKnown, Tensor
from maskfuse.ir.block import Block, BlockOutput, Stage
from maskfuse.ir.recurrence import Recurrence, Sequence, StepMask
from maskfuse.match import reads
from maskfuse.plan.masks import can_share_mask, forward_input, forward_mask, from_its_origin
from maskfuse.plan.run_order import RunOrder


def stack_into_blocks(stages: list[Stage], outputs: Mapping[Tensor, BlockOutput], order: RunOrder) -> list[Block]:
    """Adds each stage to the block whose sequence it reads, or else starts a new block with it.

    `outputs` has every tensor of the graph that one of the stages could produce.
    """
    blocks: list[Block] = []
    block_of: dict[Stage, Block] = {}
    for stage in stages:
        layer = stage.recurrences[0]
        source = outputs.get(layer.input.tensor)
        block = block_of.get(source.stage) if source else None
        if source and block and _can_join(block, source, stage, order):
            stage.source = source
            block.stages.append(stage)
        else:
            block = Block([stage], _input_before_masking(layer), forward_mask(layer))
            blocks.append(block)
        # Two directions read other parts of a mask that is longer than the data, so such a mask must fail at run time.
        if any(forward_mask(member) != block.mask for member in stage.recurrences):
            block.needs_whole_mask = True
        block_of[stage] = block
    return [replace(block, mask=from_its_origin(block.mask)) for block in blocks]


def _can_join(block: Block, source: BlockOutput, stage: Stage, order: RunOrder) -> bool:
    """Whether a stage that reads `source`, an output of the block, can become the next stage of the block."""
    layer = stage.recurrences[0]
    has_native_op = layer.cell.why_not_native is None
    if has_native_op != block.has_native_ops:
        return False
    if not _reads_step_for_step(layer, block, source) or not _has_mask_of(block, stage):
        return False
    first = order.earliest(block.stages[0].recurrences)
    return all(order.can_start_with(member, first) for member in stage.recurrences)


def _reads_step_for_step(layer: Recurrence, block: Block, source: BlockOutput) -> bool:
    """Whether a layer reads all the steps of a block's output, with the block's own order of steps and rows."""
    sequence = forward_input(layer)
    if source.part != "sequence" or source.flipped or source.batch_major != sequence.batch_major:
        return False
    return sequence.is_whole(layer.steps) and block.steps == layer.steps and block.batch == layer.batch


def _has_mask_of(block: Block, stage: Stage) -> bool:
    """Whether every direction of the stage can run under the block's mask."""
    masks = [forward_mask(member) for member in stage.recurrences]
    # To share masks that are not equal, the model must reject a mask that is longer than the data. A stack alone is not
    # worth that, so masks are shared only if a pair of directions needs it anyway.
    if block.needs_whole_mask or len(set(masks)) > 1:
        steps = stage.recurrences[0].steps
        return all(can_share_mask(block.mask, mask, steps) for mask in masks)
    return all(block.mask == mask for mask in masks)


def _input_before_masking(layer: Recurrence) -> Sequence:
    """A layer's input, taken from before Keras' Masking layer if there is one.

    Masking zeroes the masked steps of its output. The layer never reads those steps, so that work can go.
    """
    sequence = forward_input(layer)
    mask = forward_mask(layer)
    if not isinstance(mask, StepMask) or not _masks_step_for_step(mask, sequence, layer):
        return sequence
    node = _maker_before_adding_zero(sequence.tensor)
    if node is None:
        return sequence
    first_step_of_mask = reads.Read("mask", mask.tensor, 0, mask.sequence.batch_major)
    with contextlib.suppress(NotKnown):
        for flags, data in _possible_flags_and_data(node):
            if flags.rank != 3 or reads.read_of(StepSlice(flags, sequence.steps_axis, 0)) != first_step_of_mask:
                continue
            if data.shape == sequence.tensor.shape:
                return replace(sequence, tensor=data.origin)
    return sequence


def _masks_step_for_step(mask: StepMask, sequence: Sequence, layer: Recurrence) -> bool:
    """Whether the layer reads the whole of both tensors forwards, and the mask is true at the valid steps."""
    is_plain = mask == StepMask(mask.sequence) and not mask.sequence.reverse
    are_whole = sequence.is_whole(layer.steps) and mask.sequence.is_whole(layer.steps)
    return is_plain and are_whole and sequence.first == mask.sequence.first


def _maker_before_adding_zero(tensor: Tensor) -> Node | None:
    """The node that makes a tensor. For `x + 0`, the node that makes `x`."""
    node = tensor.node
    if node is None or node.op != "Add":
        return node
    nonzero = [operand.origin for operand in node.reads if operand.fill != 0]
    return nonzero[0].node if len(nonzero) == 1 else node


def _possible_flags_and_data(node: Node) -> list[tuple[Tensor, Tensor]]:
    """The ways to read a node as "the data, where the flags are set", each as the flags and the data."""
    if node.op == "Mul":
        left, right = node.reads
        return [(left, right), (right, left)]
    if node.op == "Where":
        return [(node.reads[0], node.reads[1])]
    return []
