"""`repair`: makes the repaired model, and confirms it row by row against the old one."""

from __future__ import annotations

from dataclasses import replace

from onnx import ModelProto

from maskfuse.adapt.repair import Repair, RepairedLayer, faulty_nodes, repair
from maskfuse.graph.analyse import analyse
from maskfuse.graph.layout import is_fed
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import NATIVE_FORM, layer_name
from maskfuse.options import Options
from maskfuse.parity.compare import not_run
from maskfuse.parity.inputs import Generator, NoInputs
from maskfuse.parity.rows_alone import WholeModel, compare_rows_alone, watched
from maskfuse.parity.subject import Subject
from maskfuse.parity.tolerance import Tolerance
from maskfuse.pipeline.adapted import Adapted
from maskfuse.pipeline.hazards import KEEPS_STEPS
from maskfuse.report import Parity
from maskfuse.runtime.session import Runtime
from maskfuse.targets.base import MASKED_OPSET


def apply_repair(result: Adapted, large_weights: LargeWeights) -> None:
    if not faulty_nodes(analyse(result.model, large_weights)):
        result.warnings.append("there was nothing to repair: no native op has the sum of a mask as its sequence_lens")
        return
    result.raise_opset(MASKED_OPSET)
    old = Subject(result.model, large_weights, "the old model")
    repaired = repair(old.model, analyse(old.model, large_weights))
    result.model = repaired.draft.model()
    result.note(repaired.draft.loops)
    result.repaired += [layer_name(layer.node, NATIVE_FORM) for layer in repaired.layers]
    result.warnings += repaired.warnings
    if result.options.check:
        result.options.announce("checking the repair")
        result.checks += _check_repair(old, result.model, repaired, result.options)


def _check_repair(old: Subject, model: ModelProto, repaired: Repair, options: Options) -> list[Parity]:
    # A mask that is an input counts the steps only while it holds 0 and 1.
    flags = [_root(layer.mask.tensor).name for layer in repaired.layers if is_fed(layer.mask.tensor)]
    options = replace(options, assume_binary=[*options.assume_binary, *flags])
    generator = Generator(analyse(model, old.large_weights), options)
    try:
        cases = generator.cases()
    except NoInputs as error:
        return [not_run(options.provider, str(error)).parity]
    shown = (name for layer in repaired.layers for name in watched(layer))
    new = Subject(repaired.draft.model(also=shown), old.large_weights, "the repaired model")
    whole, checks = _as_whole_model(repaired.layers, generator), []
    with Runtime(options.provider) as runtime:
        for layer in repaired.layers:
            tolerance = Tolerance.choose(options, old.model)
            parity = compare_rows_alone(runtime, old, new, layer, cases, tolerance, whole).parity
            if parity.status == "failed":
                name = layer_name(layer.node, NATIVE_FORM)
                return [replace(parity, detail=f"layer {name!r}, beside a row's valid steps alone: {parity.detail}")]
            checks.append(parity)
    return checks


def _root(tensor: Tensor) -> Tensor:
    while (node := tensor.origin.node) and (varying := [operand for operand in node.reads if operand.varies]):
        tensor = varying[0]
    return tensor.origin


def _as_whole_model(layers: list[RepairedLayer], generator: Generator) -> WholeModel | None:
    """None unless taking steps out of the inputs takes just these out of what the layers read."""
    sequences = [usage for usage in generator.usages if usage.is_sequence and usage.sizes]
    scope, first = layers[0].node.scope, layers[0]
    if len({_root(layer.mask.tensor) for layer in layers}) > 1 or sum(not usage.is_mask for usage in sequences) != 1:
        return None
    time_axes = {usage.name: 1 if usage.time_axis is None else usage.time_axis for usage in sequences}
    sizes = {(scope.tensors[name].shape or ())[axis] for name, axis in time_axes.items()}
    is_fixed, repaired = any(isinstance(size, int) for size in sizes), {layer.node for layer in layers}
    if is_fixed and (len(sizes) > 1 or any(layer.is_flipped for layer in layers)):
        return None
    if (first.node.input(0).shape or ())[0] not in sizes:
        return None
    pending, seen = [layer.node.input(0) for layer in layers], set()
    pending += [state for layer in layers for state in layer.node.inputs[5:7] if state and state.uniform is None]
    while pending:
        tensor = pending.pop().origin
        if not tensor.varies and (tensor.rank or 0) > 1 and sizes.intersection((tensor.shape or ())[:-1]):
            return None  # it may hold a value for each position
        if (node := tensor.node) is None or node in seen or node in repaired or not tensor.varies or tensor.dims:
            continue
        if node.op not in KEEPS_STEPS | {"Equal", "Not", "Greater", "ReduceSum"} and not _is_lookup(node):
            return None
        if (
            node.op.startswith(("Reduce", "Softmax", "LogSoftmax"))
            and (tensor.shape or ())[:2] != (node.input(0).shape or ())[:2]
        ):
            return None
        seen.add(node)
        pending += node.reads[:1] if node.op == "ReverseSequence" else node.reads
    return WholeModel(time_axes, is_fixed)


def _is_lookup(node: Node) -> bool:
    return node.op == "Gather" and not node.input(0).varies
