"""Respells the nodes of a reference that some releases of ONNX Runtime get wrong. By the spec, nothing changes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from maskfuse.graph.builder import Names
from maskfuse.graph.protos import all_graphs, all_names, all_nodes, copy_without
from maskfuse.parity.subject import Subject


def steadied(subject: Subject, reference: Subject) -> Subject:
    """ReverseSequence leaves garbage in a row of length 0 on release 1.18, and a length of 1 means the same.

    Only nodes that the reference has are changed, so that a fault in the candidate's own still shows.
    """
    shaky = {_identity(node) for node in all_nodes(reference.model.graph) if node.op_type == "ReverseSequence"}
    if not shaky:
        return subject
    model = copy_without(subject.model)
    names = Names(all_names(model.graph))
    for graph in reversed(list(all_graphs(model.graph))):
        for position, node in reversed(list(enumerate(graph.node))):
            if _identity(node) in shaky and len(node.input) == 2:
                floor = _at_least_one(node.input[1], names.tensor)
                node.input[1] = floor[-1].output[0]
                for added in reversed(floor):
                    graph.node.insert(position, added)
    return dataclasses.replace(subject, model=model)


def _identity(node: NodeProto) -> tuple[str, ...]:
    return node.op_type, *node.input, *node.output


def _at_least_one(lengths: str, new_name: Callable[[], str]) -> list[NodeProto]:
    zero, is_empty, missing, floored = (new_name() for _ in range(4))
    return [
        helper.make_node("Constant", [], [zero], value=numpy_helper.from_array(np.zeros((), np.int64))),
        helper.make_node("Equal", [lengths, zero], [is_empty]),
        helper.make_node("Cast", [is_empty], [missing], to=TensorProto.INT64),
        helper.make_node("Add", [lengths, missing], [floored]),
    ]
