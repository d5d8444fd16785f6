"""Tells rounding from faults, where a model magnifies a last-digit difference beyond any fixed tolerance."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from maskfuse.graph.contents import ORDERINGS
from maskfuse.graph.protos import Array, all_graphs, copy_without, in_order, reachable
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.parity.tolerance import Tolerance, as_array, measure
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


@dataclass(frozen=True)
class Subject:
    """A model to run: its skeleton, its large initializers, and what to call it in messages."""

    model: ModelProto
    large_weights: LargeWeights
    label: str

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.model.graph.output]


def noise_of(runtime: Runtime, subject: Subject, feeds: Mapping[str, Array], outputs: list[Any]) -> list[float]:
    """How far each output may be off, going by how far it moves when the weights change in their last digit."""
    nudged, rng = copy_without(subject.model), np.random.default_rng(0)
    for graph in all_graphs(nudged.graph):
        constants = (
            a.t for node in graph.node if node.op_type == "Constant" for a in node.attribute if a.name == "value"
        )
        for tensor in (*graph.initializer, *constants):
            # Scalars are left alone: one may be the padding value.
            if (
                tensor.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
                and 1 < math.prod(tensor.dims) <= _MAX_NUDGED_ELEMENTS
            ):
                array = numpy_helper.to_array(
                    subject.large_weights.get(tensor.name, tensor) if tensor.external_data else tensor
                )
                if array.min() != array.max():
                    factor = 1 + np.finfo(array.dtype).eps * rng.choice([-1, 1], array.shape)
                    tensor.CopyFrom(numpy_helper.from_array((array * factor).astype(array.dtype), tensor.name))
    with contextlib.suppress(Rejected), runtime.load(nudged, subject.large_weights) as session:
        deviations = [
            measure(*pair, Tolerance(0, 0, exact=True)) for pair in zip(session.run(feeds), outputs, strict=True)
        ]
        return [
            NOISE_MARGIN * deviation.largest if deviation.largest and math.isfinite(deviation.largest) else 0.0
            for deviation in deviations
        ]
    return [0.0] * len(outputs)


def follows_a_tie(
    runtime: Runtime, subjects: tuple[Subject, Subject], feeds: Mapping[str, Array], output: str, tolerance: Tolerance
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
        want, got = (_probe(runtime, subject, names, feeds) for subject in subjects)
    except Rejected:
        return False

    def is_tie(node: NodeProto) -> bool:
        operands = [name for name in node.input if name]
        if node.op_type == "Cast" and want[node.output[0]].dtype.kind == "f":
            return False
        agree = all(measure(got[name], want[name], tolerance).passed for name in operands)
        return agree and any(not measure(got[name], want[name], tolerance).passed for name in node.output if name)

    return any(map(is_tie, decisions))


def _identity(node: NodeProto) -> tuple[object, ...]:
    return node.op_type, *node.input, *node.output, *(attribute.SerializeToString() for attribute in node.attribute)


def _probe(runtime: Runtime, subject: Subject, names: list[str], feeds: Mapping[str, Array]) -> dict[str, Array]:
    probed = copy_without(subject.model)
    for name in names:
        if name not in subject.outputs:
            probed.graph.output.add(name=name)
    with runtime.load(probed, subject.large_weights) as session:
        return {
            value.name: as_array(array) for value, array in zip(probed.graph.output, session.run(feeds), strict=True)
        }
