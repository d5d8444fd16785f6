"""`--add-mask`: masks whole sequences of a model that reads its padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnx import TensorProto, ValueInfoProto, helper

from maskfuse.adapt.padding.compaction import with_compaction
from maskfuse.adapt.padding.marks import LengthsMark, PaddedSequence
from maskfuse.adapt.padding.masking import Aim, Masking
from maskfuse.adapt.padding.requests import Requests
from maskfuse.adapt.padding.sorting import without_sorting
from maskfuse.adapt.padding.tracker import DependsOnPositions
from maskfuse.adapt.padding.walk import Masked, Walk
from maskfuse.errors import MaskfuseError
from maskfuse.graph.model import Model
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import NotKnown
from maskfuse.prepare.findings import Findings


def add_mask(source: Findings, requests: Sequence[str], time_axis: Mapping[str, int], is_streamed: bool) -> Masked:
    """Masks the sequences that the values of `--add-mask` name. Returns the source's model if nothing must change."""
    findings = source.of(without_sorting(source.model))
    sequences = Requests(findings, time_axis).sequences_for(requests)
    sequences = [replace(sequence, is_streamed=is_streamed) for sequence in sequences]
    try:
        masked = _masked(findings, sequences)
    except (Obstacle, NotKnown) as obstacle:
        raise MaskfuseError(f"cannot add a mask: {obstacle}") from None
    if masked.model is findings.model:
        return Masked(source.model, masked.walk)
    return masked


def _masked(findings: Findings, sequences: list[PaddedSequence]) -> Masked:
    """Masks the model with the steps left in place or, if that fails, with the valid steps moved to the front."""
    try:
        return _attempt(findings, sequences, is_compacted=False)
    except Obstacle:
        # With lengths the valid steps come first already, so moving them cannot help.
        if all(isinstance(sequence.mark, LengthsMark) for sequence in sequences):
            raise
    compacted = _attempt(findings, sequences, is_compacted=True)
    return Masked(with_compaction(compacted.model, compacted.walk.masking), compacted.walk)


def _attempt(findings: Findings, sequences: list[PaddedSequence], is_compacted: bool) -> Masked:
    """Applies the rules to the whole graph, and raises an Obstacle if an output cannot be made to ignore padding.

    With `is_compacted`, the result expects inputs whose valid steps have been moved to the front.
    """
    model = findings.model
    masking = Masking(model, sequences, Aim.ADD_MASK, is_compacted)
    walk = Walk(masking, findings, findings.layers_in(model.scope), {})
    walk.run()
    walk.require_outputs()
    for tensor in model.scope.outputs:
        # Reversing a whole row puts its valid steps elsewhere than reversing them alone would.
        if any(label.mirrored for label in masking.tracker.layout(tensor).labels):
            raise DependsOnPositions()
    new_inputs = _new_inputs(model, sequences)
    if masking.patch.is_empty and not new_inputs:
        return Masked(model, walk)
    return Masked(model.with_graph(masking.patch.graph([*model.graph.input, *new_inputs], model.graph.output)), walk)


def _new_inputs(model: Model, sequences: Sequence[PaddedSequence]) -> list[ValueInfoProto]:
    """Declares the inputs of lengths that the source lacks, each with the batch dimension of its sequence."""
    inputs: dict[str, ValueInfoProto] = {}
    for sequence in sequences:
        mark = sequence.mark
        if not isinstance(mark, LengthsMark) or mark.tensor:
            continue
        inputs[mark.name] = helper.make_tensor_value_info(mark.name, TensorProto.INT64, [1])
        lead = next(iter(sequence.time_axes))
        if lead in sequence.batch_axes:
            batch = model.inputs[lead.name].type.tensor_type.shape.dim[sequence.batch_axes[lead]]
            inputs[mark.name].type.tensor_type.shape.dim[0].CopyFrom(batch)
    return list(inputs.values())
