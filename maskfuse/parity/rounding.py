"""Tells rounding from faults, where a model magnifies a last-digit difference beyond any fixed tolerance."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from maskfuse.graph.operators import Trait, has_trait
from maskfuse.graph.protos import Array, all_graphs, all_nodes, in_order, reachable
from maskfuse.parity.deviation import as_array, conformed, measure
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Limit, Spread, Tolerance
from maskfuse.runtime.session import Rejected

# How many times its own response to a nudge of the weights a model may differ from its rewrite.
NOISE_MARGIN = 16
_MAX_NUDGED_ELEMENTS = 2**24
# Keras cannot be looked into for near ties, so this share of its decisions may differ.
_UNSEEN_TIES = 1e-3


def noise_of(runner: Runner, case: Case, outputs: Sequence[Any]) -> list[float]:
    """How far each output may be off, going by how far it moves when the weights change in their last digit."""
    nudged, rng = runner.model.copy(), np.random.default_rng(0)
    for tensor in _weights(nudged.graph):
        array = numpy_helper.to_array(nudged.stored(tensor))
        if array.min() != array.max():
            factor = 1 + np.finfo(array.dtype).eps * rng.choice(np.array([-1, 1], array.dtype), array.shape)
            tensor.CopyFrom(numpy_helper.from_array((array * factor).astype(array.dtype), tensor.name))
    with contextlib.suppress(Rejected), runner.with_model(nudged).started(is_reference=True) as run:
        pairs = (
            (np.ma.filled(a, 0), np.ma.filled(b, 0)) if np.ma.isMaskedArray(a) else (a, b)
            for a, b in zip(run(case, outputs), outputs, strict=False)
        )
        deviations = [measure(got, want, Limit(0, 0, exact=True)) for got, want in pairs]
        return [
            NOISE_MARGIN * deviation.largest if deviation.largest and math.isfinite(deviation.largest) else 0.0
            for deviation in deviations
        ]
    return [0.0] * len(outputs)


def _weights(graph: GraphProto) -> list[TensorProto]:
    """The matrices, if there are any. A scalar may be the padding value.

    A vector may be a large mean. The source subtracts that exactly, so its last digit is no measure of rounding.
    """
    stored = [tensor for inner in all_graphs(graph) for tensor in inner.initializer]
    stored += [
        a.t for node in all_nodes(graph) if node.op_type == "Constant" for a in node.attribute if a.name == "value"
    ]
    floats = [tensor for tensor in stored if tensor.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16)]
    arrays = [tensor for tensor in floats if 1 < math.prod(tensor.dims) <= _MAX_NUDGED_ELEMENTS]
    return [tensor for tensor in arrays if max(tensor.dims) < math.prod(tensor.dims)] or arrays


def follows_a_tie(runners: tuple[Runner, Runner], case: Case, tolerance: Tolerance, output: str, share: float) -> bool:
    """Whether an ArgMax, threshold or the like before the output decided differently on values that agree.

    `share` is how much of the output differs, if it holds labels, and otherwise 1.
    """
    reference, candidate = runners
    if not reference.is_onnx:
        return share <= _UNSEEN_TIES
    nodes = in_order(list(reference.model.graph.node))
    upstream, others = reachable(nodes, [output]), {_identity(node) for node in candidate.model.graph.node}
    deciding = (node for node in nodes if has_trait(node.op_type, Trait.DECIDES))
    decisions = [node for node in deciding if _identity(node) in others and upstream.intersection(node.output)]
    names = list(dict.fromkeys(name for node in decisions for name in (*node.input, *node.output) if name))
    if not names:
        return False
    try:
        want = _probe(reference, names, case, [])
        got = _probe(candidate, names, case, list(want.values()))
    except Rejected:
        return False

    def agrees(name: str) -> bool:
        return measure(conformed(got[name], want[name]), want[name], tolerance.limit(name, Spread(want[name]))).passed

    def is_tie(node: NodeProto) -> bool:
        if node.op_type == "Cast" and want[node.output[0]].dtype.kind == "f":
            return False
        return all(map(agrees, filter(None, node.input))) and not all(map(agrees, filter(None, node.output)))

    return any(map(is_tie, decisions))


def _identity(node: NodeProto) -> tuple[object, ...]:
    return node.op_type, *node.input, *node.output, *(attribute.SerializeToString() for attribute in node.attribute)


def _probe(runner: Runner, names: list[str], case: Case, like: list[Array]) -> dict[str, Array]:
    with runner.showing(names).started(is_reference=True) as run:
        return dict(zip(names, map(as_array, run(case, like)), strict=False))
