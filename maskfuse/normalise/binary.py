"""Reads an input that holds only 0 and 1 through a cast to bool, which shows matching that it is a mask."""

from __future__ import annotations

from collections.abc import Collection

from onnx import TensorProto

from maskfuse.graph.fold import MOVES
from maskfuse.graph.layout import step_slice_of
from maskfuse.graph.view import Scope, Tensor
from maskfuse.normalise.edit import Edit

# What a mask goes through on its way to a blend.
_CARRIES = MOVES | {"Cast", "Sub", "Neg", "Add", "ReverseSequence", "SplitToSequence", "SequenceAt"}


def read_as_bool(edit: Edit, names: Collection[str]) -> None:
    write = edit.writer(edit.scope)
    inputs = [tensor for name in names if (tensor := edit.scope.tensors[name]).dtype != TensorProto.BOOL]
    casts = {tensor: write("Cast", write("Cast", tensor, to=TensorProto.BOOL), to=tensor.dtype) for tensor in inputs}
    for node in edit.scope.all_nodes():
        edit.redirected |= {(node, tensor): casts[tensor] for tensor in node.inputs if tensor in casts}


def possible_masks(scope: Scope) -> list[str]:
    """Inputs with one number for each step, by which a step multiplies something."""
    sources: dict[Tensor, str] = {}
    for value in scope.graph.input:
        tensor = scope.tensors[value.name]
        if tensor.dtype != TensorProto.BOOL and tensor.rank in (2, 3) and (tensor.shape or ())[2:] in ((), (1,)):
            sources[tensor] = value.name
    steps: set[Tensor] = set()
    found = []
    for node in scope.all_nodes():
        data = [tensor.origin for tensor in node.reads if not tensor.compute]
        for entry in node.loop.scanned if node.loop else ():
            if entry.whole.origin in sources:
                sources[entry.slice] = sources[entry.whole.origin]
                steps.add(entry.slice)
        if node.op == "Mul" and len(data) == 2:
            found += [sources[tensor] for tensor in data if tensor in steps]
        elif node.op in _CARRIES and data and data[0] in sources and (node.op != "Gather" or not node.input(0).compute):
            sources |= dict.fromkeys(node.outputs, sources[data[0]])
            steps.update(output for output in node.outputs if data[0] in steps or step_slice_of(output))
    return list(dict.fromkeys(found))
