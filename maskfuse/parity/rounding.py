"""Tells rounding from faults, where a model magnifies a last-digit difference beyond any fixed tolerance."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from maskfuse.graph.model import Model
from maskfuse.graph.operators import Trait, has_trait
from maskfuse.graph.protos import Array, all_graphs, all_nodes, in_order, reachable
from maskfuse.parity.deviation import as_array, conformed, measure
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Limit, Spread, Tolerance
from maskfuse.runtime.session import Rejected

# How many times its own response to a nudge of the weights a model may differ from its rewrite.
_ALLOWANCE_FACTOR = 16
_MAX_NUDGED_ELEMENTS = 2**24
# Keras cannot be looked into for near ties, so this share of its decisions may differ.
_UNSEEN_TIES = 1e-3


def rounding_allowances(runner: Runner, case: Case, outputs: Sequence[Any]) -> list[float]:
    """How far each output may be off, going by how far it moves when the weights change in their last digit.

    `outputs` are what the runner gave for the case with its weights unchanged.
    """
    nudged = runner.with_model(_with_nudged_weights(runner.model))
    with contextlib.suppress(Rejected), nudged.started(is_reference=True) as run:
        moved_outputs = run(case, outputs)
        return [_allowance(moved, output) for moved, output in zip(moved_outputs, outputs, strict=False)]
    return [0.0] * len(outputs)


def _allowance(moved: Any, output: Any) -> float:
    """A multiple of the largest difference between two versions of an output, or 0 if that is not finite."""
    if np.ma.isMaskedArray(moved):
        moved = np.ma.filled(moved, 0)
        output = np.ma.filled(output, 0)
    largest = measure(moved, output, Limit(0, 0, exact=True)).largest
    if largest is None or not math.isfinite(largest):
        return 0.0
    return _ALLOWANCE_FACTOR * largest


def _with_nudged_weights(model: Model) -> Model:
    """A copy of the model in which each weight is moved up or down in its last digit, at random."""
    nudged = model.copy()
    rng = np.random.default_rng(0)
    for tensor in _weights_to_nudge(nudged.graph):
        array = numpy_helper.to_array(nudged.stored(tensor))
        if array.min() == array.max():
            continue
        signs = rng.choice(np.array([-1, 1], array.dtype), array.shape)
        factors = 1 + np.finfo(array.dtype).eps * signs
        tensor.CopyFrom(numpy_helper.from_array((array * factors).astype(array.dtype), tensor.name))
    return nudged


def _weights_to_nudge(graph: GraphProto) -> list[TensorProto]:
    """The stored float matrices, or the vectors if there is no matrix.

    A scalar may be the padding value. A vector may be a large mean, which the source subtracts exactly, so that its
    last digit is no measure of rounding.
    """
    float_types = (TensorProto.FLOAT, TensorProto.FLOAT16)
    floats = [tensor for tensor in _stored_tensors(graph) if tensor.data_type in float_types]
    arrays = [tensor for tensor in floats if 1 < math.prod(tensor.dims) <= _MAX_NUDGED_ELEMENTS]
    matrices = [tensor for tensor in arrays if max(tensor.dims) < math.prod(tensor.dims)]
    return matrices or arrays


def _stored_tensors(graph: GraphProto) -> list[TensorProto]:
    """The initializers and the values of Constant nodes, in the graph and its subgraphs."""
    stored: list[TensorProto] = []
    for inner in all_graphs(graph):
        stored += inner.initializer
    for node in all_nodes(graph):
        if node.op_type == "Constant":
            stored += [attribute.t for attribute in node.attribute if attribute.name == "value"]
    return stored


def follows_a_tie(
    reference: Runner, candidate: Runner, case: Case, tolerance: Tolerance, output: str, wrong_share: float
) -> bool:
    """Whether an ArgMax, threshold or the like before the output decided differently on values that agree.

    `wrong_share` is how much of the output differs, if it holds labels, and otherwise 1.
    """
    if not reference.is_onnx:
        return wrong_share <= _UNSEEN_TIES
    decisions = _shared_decisions(reference.model, candidate.model, output)
    if not decisions:
        return False
    names: list[str] = []
    for node in decisions:
        names += [name for name in (*node.input, *node.output) if name]
    names = list(dict.fromkeys(names))
    try:
        want = _values_of(names, reference, case, like=[])
        got = _values_of(names, candidate, case, like=list(want.values()))
    except Rejected:
        return False
    return any(_is_tie(node, got, want, tolerance) for node in decisions)


def _shared_decisions(reference: Model, candidate: Model, output: str) -> list[NodeProto]:
    """The deciding nodes, such as ArgMax, that the output depends on and that both models have unchanged."""
    nodes = in_order(list(reference.graph.node))
    upstream = reachable(nodes, [output])
    in_candidate = {_signature(node) for node in candidate.graph.node}
    deciding = [node for node in nodes if has_trait(node.op_type, Trait.DECIDES)]
    return [node for node in deciding if _signature(node) in in_candidate and upstream.intersection(node.output)]


def _is_tie(node: NodeProto, got: Mapping[str, Array], want: Mapping[str, Array], tolerance: Tolerance) -> bool:
    """Whether the two models agree on the inputs of a deciding node, and yet differ in its results."""

    def agrees(name: str) -> bool:
        limit = tolerance.limit(name, Spread(want[name]))
        return measure(conformed(got[name], want[name]), want[name], limit).passed

    # A Cast to floats decides nothing.
    if node.op_type == "Cast" and want[node.output[0]].dtype.kind == "f":
        return False
    inputs_agree = all(agrees(name) for name in node.input if name)
    return inputs_agree and not all(agrees(name) for name in node.output if name)


def _signature(node: NodeProto) -> tuple[object, ...]:
    """A key that is equal for nodes with the same operator, inputs, outputs and attributes."""
    attributes = [attribute.SerializeToString() for attribute in node.attribute]
    return node.op_type, *node.input, *node.output, *attributes


def _values_of(names: list[str], runner: Runner, case: Case, like: list[Array]) -> dict[str, Array]:
    """Runs the model on a case, and gives the values of the named inner tensors. See `Run` for `like`."""
    with runner.showing(names).started(is_reference=True) as run:
        return {name: as_array(value) for name, value in zip(names, run(case, like), strict=False)}
