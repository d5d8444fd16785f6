"""Tells rounding from faults, where a model magnifies a last-digit difference beyond any fixed tolerance."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from maskfuse.graph.contents import ORDERINGS
from maskfuse.graph.protos import Array, all_graphs, all_nodes, copy_without, in_order, reachable
from maskfuse.parity.deviation import as_array, measure
from maskfuse.parity.elsewhere import conformed
from maskfuse.parity.subject import Subject, feeds_for
from maskfuse.parity.tolerance import Limit, Spread, Tolerance
from maskfuse.runtime.session import Rejected, Runtime

# How many times its own response to a nudge of the weights a model may differ from its rewrite.
NOISE_MARGIN = 16
_MAX_NUDGED_ELEMENTS = 2**24
_DECISIONS = {
    "ArgMax",
    "ArgMin",
    "TopK",
    "Hardmax",
    "Round",
    "Floor",
    "Ceil",
    "Sign",
    "Cast",
    "QuantizeLinear",
    *ORDERINGS,
}
_DECISIONS |= {"DynamicQuantizeLinear"}


def noise_of(runtime: Runtime, subject: Subject, feeds: Mapping[str, Array], outputs: list[Any]) -> list[float]:
    """How far each output may be off, going by how far it moves when the weights change in their last digit."""
    nudged, rng = copy_without(subject.model), np.random.default_rng(0)
    for tensor in _weights(nudged.graph):
        array = numpy_helper.to_array(
            subject.large_weights.get(tensor.name, tensor) if tensor.external_data else tensor
        )
        if array.min() != array.max():
            factor = 1 + np.finfo(array.dtype).eps * rng.choice(np.array([-1, 1], array.dtype), array.shape)
            tensor.CopyFrom(numpy_helper.from_array((array * factor).astype(array.dtype), tensor.name))
    with contextlib.suppress(Rejected), runtime.load(nudged, subject.large_weights) as session:
        deviations = [measure(*pair, Limit(0, 0, exact=True)) for pair in zip(session.run(feeds), outputs, strict=True)]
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


def follows_a_tie(
    runtimes: tuple[Runtime, Runtime],
    subjects: tuple[Subject, Subject],
    feeds: Mapping[str, Array],
    output: str,
    tolerance: Tolerance,
) -> bool:
    """Whether an ArgMax, threshold or the like before the output decided differently on values that agree."""
    nodes = in_order(list(subjects[0].model.graph.node))
    upstream = reachable(nodes, [output])
    others = {_identity(node) for node in subjects[1].model.graph.node}
    decisions = [
        n for n in nodes if n.op_type in _DECISIONS and _identity(n) in others and upstream.intersection(n.output)
    ]
    names = list(dict.fromkeys(name for node in decisions for name in (*node.input, *node.output) if name))
    if not names:
        return False
    try:
        want = _probe(runtimes[0], subjects[0], names, feeds)
        got = _probe(runtimes[1], subjects[1], names, feeds_for(subjects[1], subjects[0], feeds))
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


def _probe(runtime: Runtime, subject: Subject, names: list[str], feeds: Mapping[str, Array]) -> dict[str, Array]:
    with runtime.load(subject.showing(names).model, subject.large_weights) as session:
        return dict(zip(names, map(as_array, session.run(feeds)), strict=True))
