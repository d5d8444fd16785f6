"""Faults that a model has before any rewrite. No parity check can see them, since the source has them too."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from onnx import TensorProto

from maskfuse.adapt import time_distributed
from maskfuse.adapt.padding.summed_lengths import summed_lengths
from maskfuse.graph.labels import STEPS
from maskfuse.graph.model import Model
from maskfuse.graph.operators import Trait, has_trait
from maskfuse.graph.protos import INDEX_TYPES
from maskfuse.graph.tracking import Mixed
from maskfuse.graph.view import Node, Tensor, upstream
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

# Keras gives a mask to the layers that these come from. It gives none to a maximum or a convolution.
_WOULD_TAKE_A_MASK = ("ReduceMean", "GlobalAveragePool", "Softmax")
# A warning, and the layer that it is about, if there is one.
_Hazard = tuple[Node | None, str]


def hazards_of(source: Model, findings: Findings, options: Options) -> dict[str, list[Fault]]:
    """The faults of the source, by the origin of the node that they are about. The whole model's origin is empty."""
    by_code = {
        "steps-over-batch": _steps_over_the_batch(source),
        "summed-lengths": _summed_lengths(findings, options),
        "unread-input": _unread_lengths(findings),
        "traced-steps": traced_steps(source, findings),
        "lost-mask": _lost_masks(findings),
    }
    found = collections.defaultdict[str, list[Fault]](list)
    for code, hazards in by_code.items():
        for node, message in dict.fromkeys(hazards):
            origin = origin_of(node) if node else ""
            found[origin].append(Fault(code, message))
    return dict(found)


def _steps_over_the_batch(source: Model) -> Iterator[_Hazard]:
    for loop in time_distributed.over_the_batch(source):
        yield loop.node, time_distributed.describe(loop, source)


def _summed_lengths(findings: Findings, options: Options) -> Iterator[_Hazard]:
    sums = summed_lengths(findings)
    for node, count in (
        summed_lengths(read_as_bool(findings, options)) if sums and options.assume_binary else sums
    ).items():
        if isinstance(count, Count):
            text = "is wrong unless all padding is at the end; --repair rewrites it to what Keras computes"
            yield node, f"sequence_lens is the sum of a mask, which {text}"
        elif count.is_of_mask:
            yield (
                node,
                f"sequence_lens comes from a sum, which is right only if the valid steps come first, and {count}",
            )


def _unread_lengths(findings: Findings) -> Iterator[_Hazard]:
    scope = findings.model.scope
    for tensor in (scope.tensors[name] for name in findings.model.inputs):
        is_read = tensor in scope.live and (tensor in scope.outputs or any(u.op != "Shape" for u in tensor.users))
        may_be_mask = tensor.dtype in INDEX_TYPES | {TensorProto.BOOL} and tensor.rank in (1, 2)
        if may_be_mask and not is_read and (unmasked := [layer for layer in findings.layers if not layer.mask]):
            yield (
                None,
                f"nothing reads the input {tensor.name!r}, and {unmasked[0].name} runs on any padding; "
                f"if the exporter dropped its lengths or its mask, --add-mask {tensor.name} puts that back",
            )


def _lost_masks(findings: Findings) -> Iterator[_Hazard]:
    scope, layers = findings.model.scope, findings.layers_in(findings.model.scope)
    masked = {o.tensor: layer for layer in layers if layer.mask for o in layer.outputs if o.part == "sequence"}
    if scope.live.isdisjoint(masked):
        return
    readings = time_readings(Sequences(scope, layers), layers)
    if not readings:
        return
    line = Timeline(scope, layers, readings[0])

    def below(tensor: Tensor) -> Recurrence | None:
        """The masked layer that the tensor comes from, unless a mask has a part in it again."""
        sources = list(upstream([tensor], lambda node: node.op != "Shape" and masked.keys().isdisjoint(node.outputs)))
        is_told = any(t.varies and t not in masked and (t.dtype == TensorProto.BOOL or not t.node) for t in sources)
        return None if is_told else next((masked[t] for t in sources if t in masked), None)

    for layer in (layer for layer in layers if not layer.mask):
        layout = line.labelled(layer.input.tensor)
        if layout and not layout.mixed_by and (lower := below(layer.input.tensor)):
            yield (
                layer.node,
                f"the mask is lost: it reads the sequence of the masked layer {lower.name}, and runs on its padding "
                "too. Keras 3.16 does this to stacked layers; convert the .keras file, or pass the mask to each layer",
            )
    for node in (node for node in scope.live_nodes() if node.op in _WOULD_TAKE_A_MASK and _mixes_steps(line, node)):
        # A mean over zeros at the masked steps is right once it is scaled by the share of valid ones.
        is_rescaled = any(user.op == "Mul" and not below(user.outputs[0]) for user in node.outputs[0].users)
        if not is_rescaled and (lower := below(node.input(0))):
            yield None, f"the mask is lost: {node.mention} reads the padded steps of the masked layer {lower.name} too"


def _mixes_steps(line: Timeline, node: Node) -> bool:
    before, after = line.layouts.get(node.input(0)), line.layouts.get(node.outputs[0])
    if isinstance(before, Mixed):
        # Attention: a product of the steps with themselves, and its Softmax.
        return node.op == "Softmax" and before.node is not None and has_trait(before.node.op, Trait.WEIGHS)
    layout = line.labelled(node.input(0))
    mixer = after.node if isinstance(after, Mixed) else getattr(after, "mixed_by", None)
    return layout is not None and not layout.mixed_by and layout.axis_of(STEPS) is not None and mixer is node
