"""Whether a repaired layer gives for each row what the old one gives on that row's valid steps alone."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper

from maskfuse.adapt.repair import RepairedLayer
from maskfuse.graph.protos import Array, copy_without
from maskfuse.normalise.edit import with_nodes
from maskfuse.parity.compare import failed, not_run
from maskfuse.parity.inputs import Case
from maskfuse.parity.rounding import noise_of
from maskfuse.parity.subject import Subject
from maskfuse.parity.tally import Tally
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime

# Each row takes a run of its own.
_ROWS_PER_CASE, _MAX_BATCH = 6, 64


@dataclass(frozen=True)
class WholeModel:
    """How to give the old model some steps alone. Where their number is fixed, the others go to the end."""

    time_axes: Mapping[str, int]
    has_fixed_steps: bool


def watched(layer: RepairedLayer) -> list[str]:
    """The tensors of the repaired model that the check looks at."""
    return list(dict.fromkeys([layer.valid.name, *_operands(layer).values(), *_results(layer)]))


def _operands(layer: RepairedLayer) -> dict[int, str]:
    return {index: tensor.name for index in (0, 5, 6) if (tensor := layer.node.optional(index)) and tensor.varies}


def _results(layer: RepairedLayer) -> list[str]:
    return [tensor.name for tensor in layer.node.outputs if tensor.name]


def compare_rows_alone(
    runtime: Runtime,
    old: Subject,
    new: Subject,
    layer: RepairedLayer,
    cases: Sequence[Case],
    tolerance: Tolerance,
    whole: WholeModel | None,
) -> Comparison:
    """Without `whole`, the old node runs by itself on what it reads in the repaired model."""
    results, has_sequence = _results(layer), bool(layer.node.outputs[0].name)
    old, new = old.showing(results) if whole else _node_alone(old, layer), new.showing(watched(layer))
    tally = Tally(results, tolerance, runtime.provider, old.label, new.label)
    try:
        with runtime.load(old.model, old.large_weights) as before, runtime.load(new.model, new.large_weights) as after:
            for case in (case for case in cases if not case.uneven and (case.batch or 1) <= _MAX_BATCH):
                try:
                    seen = dict(zip(new.outputs, after.run(case.feeds), strict=True))
                    for row, valid in _rows(seen[layer.valid.name], layer.valid.axis):
                        feeds = _steps_alone(case.feeds, seen, valid, layer, whole)
                        answers = before.run(feeds)
                        got = [seen[name][..., row, :] for name in results]
                        want = [answer[..., row, :] for answer in answers]
                        if has_sequence:
                            got[0], want[0] = got[0][valid], want[0][: valid.sum()]
                        tally.add(case, got, want, functools.partial(noise_of, runtime, old, feeds, answers))
                except Rejected as error:
                    tally.skip(case, str(error))
    except Rejected as error:
        return not_run(runtime.provider, f"{runtime.title} cannot load the model: {error}")
    except Crashed as error:
        return failed(runtime.provider, str(error))
    return tally.result()


def _rows(flags: Array, time_axis: int) -> Iterable[tuple[int, Array]]:
    """A row with no valid step has nothing to be compared with."""
    return [(row, valid) for row, valid in enumerate(flags if time_axis else flags.T) if valid.any()][:_ROWS_PER_CASE]


def _steps_alone(
    feeds: Mapping[str, Array], seen: Mapping[str, Array], valid: Array, layer: RepairedLayer, whole: WholeModel | None
) -> dict[str, Array]:
    if whole is None:
        return {_alias(name): seen[name] if index else seen[name][valid] for index, name in _operands(layer).items()}
    valid = valid[::-1] if layer.is_flipped else valid
    steps = np.argsort(~valid, kind="stable")[: None if whole.has_fixed_steps else valid.sum()]
    return {name: x.take(steps, whole.time_axes[name]) if name in whole.time_axes else x for name, x in feeds.items()}


def _alias(name: str) -> str:
    return f"{name}/given"


def _node_alone(old: Subject, layer: RepairedLayer) -> Subject:
    model, node = old.showing(_results(layer)).model, copy_without(layer.node.proto)
    node.input[4] = ""
    required = set(old.inputs)
    inputs = {value.name: copy_without(value) for value in model.graph.input if value.name not in required}
    for index, name in _operands(layer).items():
        node.input[index] = _alias(name)
        inputs[_alias(name)] = helper.make_tensor_value_info(_alias(name), layer.node.input(0).dtype, [None] * 3)
    del model.graph.input[:], model.graph.value_info[:]
    model.graph.input.extend(inputs.values())
    others = (other.proto for other in layer.node.scope.nodes if other is not layer.node)
    model.graph.CopyFrom(with_nodes(model.graph, [*others, node]))
    return replace(old, model=model)
