"""Faults that a model has before any rewrite. No parity check can see them, since the source has them too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnx import TensorProto

from maskfuse import advice
from maskfuse.adapt import time_distributed
from maskfuse.adapt.padding.summed_lengths import summed_lengths
from maskfuse.adapt.sizes.built_in import built_in_sizes
from maskfuse.graph.labels import STEPS
from maskfuse.graph.model import Model
from maskfuse.graph.operators import MASKED_BY_KERAS, Trait, has_trait
from maskfuse.graph.protos import INDEX_TYPES
from maskfuse.graph.tracking import AxisLabels, Mixed
from maskfuse.graph.view import Node, Scope, Tensor, upstream
from maskfuse.ir.recurrence import Recurrence
from maskfuse.match.lengths import Count
from maskfuse.match.sequences import Sequences
from maskfuse.match.timeline import Timeline, time_readings
from maskfuse.options import Options
from maskfuse.pipeline.traced import traced_steps
from maskfuse.prepare.binary import read_as_bool
from maskfuse.prepare.findings import Findings
from maskfuse.prepare.loops import origin_of
from maskfuse.report import Fault

# The node of the layer that a warning is about, if there is one, and the warning.
_Hazard = tuple[Node | None, str]
# For each sequence that a masked layer puts out, that layer.
_MaskedSequences = Mapping[Tensor, Recurrence]


def hazards_of(source: Model, findings: Findings, options: Options) -> dict[str, list[Fault]]:
    """The faults of the source, by the origin of the node that they are about. The whole model's origin is empty."""
    by_code = {
        "steps-over-batch": _steps_over_the_batch(source),
        "summed-lengths": _summed_lengths(findings, options),
        "unread-input": _unread_lengths(findings),
        "traced-steps": traced_steps(source, findings),
        "built-in-size": _built_in_sizes(findings),
        "lost-mask": _lost_masks(findings),
    }
    by_origin: dict[str, list[Fault]] = {}
    for code, hazards in by_code.items():
        for node, message in dict.fromkeys(hazards):
            origin = origin_of(node) if node else ""
            by_origin.setdefault(origin, []).append(Fault(code, message))
    return by_origin


def _steps_over_the_batch(source: Model) -> Iterator[_Hazard]:
    """Warns of each `TimeDistributed` whose loop runs over the batch in place of the steps."""
    for loop in time_distributed.over_the_batch(source):
        yield loop.node, time_distributed.describe(loop, source)
    for node in time_distributed.over_a_batch_of_one(source):
        message = (
            f"{node.mention} drops all steps but the first, as a TimeDistributed does over a fixed batch of 1 from "
            "Keras 3.14 on"
        )
        yield None, message + advice.unless_given(advice.KERAS_MODEL, "; unless that is meant, convert the .keras file")


def _built_in_sizes(findings: Findings) -> Iterator[_Hazard]:
    """Warns of each axis that is declared dynamic, though a node has one size for it built in."""
    layers = findings.layers_in(findings.model.scope)
    for (name, axis), (size, node) in built_in_sizes(findings.model, layers).items():
        message = (
            f"axis {axis} of the input {name!r} is dynamic, but {node.mention} has the size {size} built in, so the "
            "model fails or is wrong at other sizes"
        )
        yield None, message + advice.unless_given("dynamic", "; --dynamic frees it")


def _summed_lengths(findings: Findings, options: Options) -> Iterator[_Hazard]:
    """Warns of each native op whose `sequence_lens` is the sum of a mask, which loses where the padding is."""
    sums = summed_lengths(findings)
    if sums and options.assume_binary:
        sums = summed_lengths(read_as_bool(findings, options))
    for node, count in sums.items():
        if isinstance(count, Count):
            message = "sequence_lens is the sum of a mask, which is wrong unless all padding is at the end"
            message += advice.unless_given("repair", "; --repair rewrites it to what Keras computes")
            yield node, message
        elif count.is_of_mask:
            message = f"sequence_lens comes from a sum, which is right only if the valid steps come first, and {count}"
            yield node, message


def _unread_lengths(findings: Findings) -> Iterator[_Hazard]:
    """Warns of each unread input that may be lengths or a mask, if some layer has no mask."""
    unmasked = [layer for layer in findings.layers if not layer.mask]
    if not unmasked:
        return
    scope = findings.model.scope
    for name in findings.model.inputs:
        tensor = scope.tensors[name]
        has_type_of_mask = tensor.dtype in INDEX_TYPES or tensor.dtype == TensorProto.BOOL
        if has_type_of_mask and tensor.rank in (1, 2) and not _are_values_read(tensor, scope):
            remedy = f"--add-mask {name} puts that back"
            if not advice.can_be_given("add_mask"):
                remedy = "pass that to the layer"
            message = (
                f"nothing reads the input {name!r}, and {unmasked[0].name} runs on any padding; "
                f"if the exporter dropped its lengths or its mask, {remedy}"
            )
            yield None, message


def _are_values_read(tensor: Tensor, scope: Scope) -> bool:
    if tensor not in scope.live:
        return False
    return tensor in scope.outputs or any(user.op != "Shape" for user in tensor.users)


def _lost_masks(findings: Findings) -> Iterator[_Hazard]:
    """Warns of each layer, mean or Softmax that reads the padded steps of a masked layer without a mask."""
    scope = findings.model.scope
    layers = findings.layers_in(scope)
    masked = _masked_sequences(layers)
    has_suspects = not all(layer.mask for layer in layers) or any(node.op in MASKED_BY_KERAS for node in scope.nodes)
    if scope.live.isdisjoint(masked) or not has_suspects:
        return
    readings = time_readings(Sequences(scope, layers), layers)
    if not readings:
        return
    timeline = Timeline(scope, layers, readings[0])
    yield from _layers_without_their_mask(layers, timeline, masked)
    yield from _nodes_without_their_mask(scope, timeline, masked)


def _masked_sequences(layers: list[Recurrence]) -> _MaskedSequences:
    sequences: dict[Tensor, Recurrence] = {}
    for layer in layers:
        if layer.mask:
            sequences |= {output.tensor: layer for output in layer.outputs if output.part == "sequence"}
    return sequences


def _layers_without_their_mask(
    layers: list[Recurrence], timeline: Timeline, masked: _MaskedSequences
) -> Iterator[_Hazard]:
    """Yields a hazard for each layer that has no mask, though it reads the sequence of a masked layer."""
    for layer in layers:
        if layer.mask:
            continue
        layout = timeline.labelled(layer.input.tensor)
        if not layout or layout.mixed_by:
            continue
        masked_layer = _layer_whose_mask_is_lost(layer.input.tensor, masked)
        if masked_layer:
            remedy = (
                advice.unless_given(advice.KERAS_MODEL, "convert the .keras file, or ") + "pass the mask to each layer"
            )
            message = (
                f"the mask is lost: it reads the sequence of the masked layer {masked_layer.name}, and runs on its "
                f"padding too. Keras 3.16 does this to stacked layers; {remedy}"
            )
            yield layer.node, message


def _nodes_without_their_mask(scope: Scope, timeline: Timeline, masked: _MaskedSequences) -> Iterator[_Hazard]:
    """Yields a hazard for each node that mixes a masked layer's steps without the mask that Keras would apply."""
    for node in scope.live_nodes():
        if node.op not in MASKED_BY_KERAS or not _mixes_steps(timeline, node):
            continue
        # A mean over zeros at the masked steps is right once it is scaled by the share of valid steps.
        products = [user.outputs[0] for user in node.outputs[0].users if user.op == "Mul"]
        if any(_layer_whose_mask_is_lost(product, masked) is None for product in products):
            continue
        layer = _layer_whose_mask_is_lost(node.input(0), masked)
        if layer:
            yield None, f"the mask is lost: {node.mention} reads the padded steps of the masked layer {layer.name} too"


def _layer_whose_mask_is_lost(tensor: Tensor, masked: _MaskedSequences) -> Recurrence | None:
    """The masked layer that the tensor is computed from, unless a mask may have a part in the tensor again.

    Any boolean, and any input of the model, that joins in after the layer is taken for such a mask.
    """

    def is_after_the_layers(node: Node) -> bool:
        return node.op != "Shape" and masked.keys().isdisjoint(node.outputs)

    sources = list(upstream([tensor], is_after_the_layers))
    for source in sources:
        may_be_mask = source.dtype == TensorProto.BOOL or not source.node
        if may_be_mask and source.varies and source not in masked:
            return None
    return next((masked[source] for source in sources if source in masked), None)


def _mixes_steps(timeline: Timeline, node: Node) -> bool:
    """Whether the node combines values of different steps of its first input."""
    before = timeline.layouts.get(node.input(0))
    if isinstance(before, Mixed):
        # Attention: a product of the steps with themselves, and its Softmax.
        return node.op == "Softmax" and before.node is not None and has_trait(before.node.op, Trait.WEIGHS)
    layout = timeline.labelled(node.input(0))
    if layout is None or layout.mixed_by or layout.axis_of(STEPS) is None:
        return False
    after = timeline.layouts.get(node.outputs[0])
    if isinstance(after, Mixed):
        return after.node is node
    return isinstance(after, AxisLabels) and after.mixed_by is node
