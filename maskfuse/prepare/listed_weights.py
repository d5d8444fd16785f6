"""Builds in the weights that an old export lists as inputs with defaults, so that no fed value is ever ignored.

Up to opset 8 a model had to list its initializers as inputs. tf2onnx still does so there, but marks the file with a
later IR version, in which a caller may feed them. Those that a layer can take as they come, such as states, masks and
lengths, stay inputs. The others become constants, and feeding another value for one of those is an error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
from onnx import TensorProto, numpy_helper

from maskfuse.graph.builder import Builder
from maskfuse.graph.guards import narrowest_output
from maskfuse.graph.model import Model, set_inputs
from maskfuse.graph.operators import NATIVE_OPS, Trait, has_trait
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS, Array
from maskfuse.graph.view import Scope, Tensor, upstream
from maskfuse.passes import keep_or_drop, run_pass
from maskfuse.prepare.findings import Findings

_LAST_OPSET_THAT_LISTS = 8


def with_constant_weights(
    unprepared: Findings, prepare: Callable[[Findings], Findings], score: Callable[[Findings], tuple[int, ...]]
) -> Findings:
    """The findings for the model with those listed inputs built in that the layers need to be constants.

    It first builds in all of them, and then lets each group be inputs again if that loses no layer. Each trial is run
    through `prepare`, and judged by `score`, where higher is better. The result itself is not prepared.
    """
    model = unprepared.model
    frozen = [value.name for value in model.graph.input if value.name not in model.inputs]
    has_unmatched_layers = unprepared.kept or unprepared.loose_steps
    if not frozen or model.opset > _LAST_OPSET_THAT_LISTS or not has_unmatched_layers:
        return unprepared

    def trial(constants: list[str]) -> Findings:
        return run_pass("trial", unprepared, lambda: prepare(_with_constants(unprepared, constants)))

    best = trial(frozen)
    if score(best) <= score(prepare(unprepared)):
        return keep_or_drop("trial", unprepared, best, "no more layers match with the weights built in")
    groups = [_outside_layers(best)]
    groups += [{name} for name in _may_be_data(model.scope, frozen)]
    for group in groups:
        fewer = [name for name in frozen if name not in group]
        if fewer == frozen:
            continue
        result = trial(fewer)
        is_worse = score(result) < score(best) or _fixed_steps_fused(result) < _fixed_steps_fused(best)
        objection = "a layer needs those inputs built in" if is_worse else None
        if keep_or_drop("trial", best, result, objection) is result:
            frozen = fewer
    return _with_constants(unprepared, frozen)


def _fixed_steps_fused(findings: Findings) -> int:
    """How many steps the fused layers of a fixed length have in all. An unrolled layer can lose its first step."""
    return sum(layer.steps for layer in findings.fused if isinstance(layer.steps, int))


def _with_constants(findings: Findings, names: list[str]) -> Findings:
    """The findings for a copy of the model that no longer lists these initializers as inputs."""
    model = findings.model.copy()
    set_inputs(model.graph, [value for value in model.graph.input if value.name not in names])
    note = (
        f"the model lists its weights as inputs; {len(names)} of them are now built in, "
        "and feeding another value for one of those is an error"
    )
    return replace(findings.of(model, note), frozen=tuple(names))


def _outside_layers(findings: Findings) -> set[str]:
    """The names of the tensors that only come before or after the fused layers."""
    inside: set[Tensor] = set()
    for layer in findings.fused:
        up_to_outputs = set(upstream(output.tensor for output in layer.outputs))
        up_to_input = set(upstream([layer.input.tensor]))
        inside |= up_to_outputs - up_to_input
    return {tensor.name for tensor in findings.model.scope.live - inside}


def _may_be_data(scope: Scope, names: list[str]) -> list[str]:
    """The names among `names` that may be states, masks, lengths or tables.

    That leaves out the matrices of products, float vectors such as biases, and scalars. To try each would take long.
    """
    products = [node for node in scope.all_nodes() if has_trait(node.op, Trait.WEIGHS) and node.op not in NATIVE_OPS]
    matrices = set(upstream(node.input(1) for node in products if not node.input(1).varies))
    found = []
    for name in names:
        tensor = scope.tensors[name]
        least_rank = 2 if tensor.dtype in FLOATS else 1
        if tensor not in matrices and len(tensor.dims) >= least_rank:
            found.append(name)
    return found


def relisted(fused: Model, source: Model, frozen: Collection[str]) -> Model:
    """The fused model with the built-in weights as inputs again, and with nodes that fail if one is fed another value.

    Where those nodes cannot be written, the built-in weights are not listed, and so cannot be fed.
    """
    initializers = [tensor for tensor in source.graph.initializer if tensor.name in frozen]
    defaults = {tensor.name: numpy_helper.to_array(source.stored(tensor)) for tensor in initializers}
    if not all(map(_holds_finite_numbers, defaults.values())):
        return fused
    model = fused.copy()
    present = {tensor.name for tensor in model.graph.initializer}
    model.graph.initializer.extend(tensor for tensor in initializers if tensor.name not in present)
    inputs = {value.name: value for value in (*source.graph.input, *fused.graph.input)}
    set_inputs(model.graph, inputs.values())
    output = narrowest_output(model.scope.outputs)
    if not output:
        return fused
    patch = Patch(model.scope)
    builder = patch.builder
    # A runtime's error shows the name of the node that failed, so the name is the message.
    patch.names.layer = "a weight that is built in was fed another value"
    # An output is multiplied by the result of the test, so that no runtime can drop the test as unused.
    one = _one_unless_changed(builder, defaults)
    patch.define(output, builder.op("Mul", patch.former(output), builder.cast(one, output.dtype)))
    return patch.applied_to(model)


def _holds_finite_numbers(array: Array) -> bool:
    return array.dtype.kind in "biuf" and bool(np.isfinite(array).all())


def _one_unless_changed(builder: Builder, defaults: dict[str, Array]) -> str:
    """A 1, from a Gather whose index is out of range if any input differs from its default."""
    distances = []
    for name, default in defaults.items():
        given = name if default.dtype == np.float32 else builder.cast(name, TensorProto.FLOAT)
        difference = builder.op("Sub", given, default.astype(np.float32))
        distances.append(builder.op("ReduceL1", difference, keepdims=0))
    distance = functools.reduce(functools.partial(builder.op, "Add"), distances)
    is_changed = builder.cast(distance, TensorProto.BOOL)
    return builder.op("Gather", np.ones(1, np.float32), builder.cast(is_changed, TensorProto.INT64))
