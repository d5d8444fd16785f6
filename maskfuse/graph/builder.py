"""Writes nodes for any supported opset. Asking twice for the same node or small constant gives one."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from maskfuse.graph.dims import Dim, Symbol, Unknown, members_of, terms_of
from maskfuse.graph.protos import Array, numpy_type, reachable, subgraphs

# A tensor's name, or the integers or array for a constant. The empty name leaves an optional input out.
Operand = str | int | Sequence[int] | Array
END = 2**63 - 1


class Names:
    """Names that the model does not have yet. Nodes are named after their layer, which errors then show."""

    def __init__(self, taken: set[str]) -> None:
        self.layer = "maskfuse"
        self._taken = taken
        self._numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)

    def tensor(self) -> str:
        return next(name for number in self._numbers[""] if (name := f"mf.{number}") not in self._taken)

    def node(self, op: str) -> str:
        plain = f"{self.layer}/{op}"
        candidates = (f"{plain}_{number}" if number else plain for number in self._numbers[plain])
        return next(name for name in candidates if name not in self._taken)


class Builder:
    def __init__(self, opset: int, names: Names, operators: Collection[str]) -> None:
        self.opset, self.names, self.operators = opset, names, operators
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self._constants: dict[object, str] = {}
        self._nodes: dict[object, list[str]] = {}

    def weight(self, array: Array) -> str:
        """An initializer of its own: quantisation tools rewrite a node's weights in place."""
        self.initializers.append(numpy_helper.from_array(array, self.names.tensor()))
        return str(self.initializers[-1].name)

    def name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, np.int64)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.weight(array)
        return self._constants[key]

    def node(self, op: str, inputs: Sequence[Operand], wanted: Sequence[bool], **attributes: Any) -> list[str]:
        """A node with several outputs. Those not wanted get the empty name."""
        names = [self.name(operand) for operand in inputs]
        outputs = [self.names.tensor() if want else "" for want in wanted]
        self.nodes.append(helper.make_node(op, _trimmed(names), _trimmed(outputs), self.names.node(op), **attributes))
        return outputs

    def ops(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        names = [self.name(operand) for operand in inputs]
        key = (op, *names, repr(attributes))
        if key not in self._nodes:
            self._nodes[key] = self.node(op, names, [True] * count, **attributes)
        return self._nodes[key]

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        return self.ops(op, 1, *inputs, **attributes)[0]

    def nested(self) -> Builder:
        """A builder for a subgraph, which may read every name made here."""
        return Builder(self.opset, self.names, self.operators)

    def graph(self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]) -> onnx.GraphProto:
        """What was built, as a subgraph."""
        # Each output must be made here, and be a tensor of its own.
        unused, outputs = {name for node in self.nodes for name in node.output}, list(outputs)
        for position, value in enumerate(outputs):
            if value.name not in unused:
                outputs[position] = ValueInfoProto(name=self.node("Identity", [value.name], [True])[0], type=value.type)
            unused.discard(value.name)
        nodes, initializers = self.needed_for(value.name for value in outputs)
        return helper.make_graph(nodes, self.names.tensor(), inputs, outputs, initializers)

    def needed_for(self, outputs: Iterable[str]) -> tuple[list[onnx.NodeProto], list[TensorProto]]:
        """Callers build every form that a value might be wanted in, and only what was used is kept."""
        live = reachable(self.nodes, outputs)
        nodes = [node for node in self.nodes if not live.isdisjoint(node.output)]
        assert {node.op_type for node in nodes} <= set(self.operators), "the target may not use all these operators"
        return nodes, [tensor for tensor in self.initializers if tensor.name in live]

    def adopt(self, produced: dict[str, str]) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
        """What was built, with the results under the names of the tensors that they replace."""
        nodes, initializers = self.needed_for(produced.values())
        made = {name for node in nodes for name in node.output}
        renamed: dict[str, str] = {}
        for name, new in produced.items():
            if new in made and new not in renamed:
                renamed[new] = name
            else:
                nodes.append(helper.make_node("Identity", [new], [name], self.names.node("Identity")))
        pending = list(nodes)
        while pending:
            node = pending.pop()
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
            pending += [inner for graph in subgraphs(node) for inner in graph.node]
        return nodes, initializers

    # Operators whose spelling depends on the opset.

    def _with_axes(self, op: str, data: str, axes: Sequence[int], input_since: int, **attributes: Any) -> str:
        if self.opset >= input_since:
            return self.op(op, data, axes, **attributes)
        return self.op(op, data, axes=list(axes), **attributes)

    def squeeze(self, data: str, *axes: int) -> str:
        return self._with_axes("Squeeze", data, axes, 13)

    def unsqueeze(self, data: str, *axes: int) -> str:
        return self._with_axes("Unsqueeze", data, axes, 13)

    def reduce_sum(self, data: str, axis: int, keepdims: bool = False) -> str:
        return self._with_axes("ReduceSum", data, [axis], 13, keepdims=int(keepdims))

    def slice(self, data: str, starts: Operand, ends: Operand, axes: Sequence[int]) -> str:
        if self.opset >= 10:
            return self.op("Slice", data, starts, ends, axes)
        if not isinstance(starts, str) and not isinstance(ends, str):
            return self.op("Slice", data, starts=starts, ends=ends, axes=list(axes))
        for position, axis in enumerate(axes):
            start, end = (self.op("Gather", bound, [position]) for bound in (starts, ends))
            data = self.op("Gather", data, self.op("Add", self._count_to(self.op("Sub", end, start)), start), axis=axis)
        return data

    def _count_to(self, length: str) -> str:
        """0, 1, ... below a length, for opsets that have no Range."""
        return self.squeeze(self.op("NonZero", self.full(length, 1, TensorProto.FLOAT)), 0)

    def flip(self, data: str, axis: int) -> str:
        if self.opset >= 10:
            return self.op("Slice", data, [-1], [-END], [axis], [-1])
        length = self.axis_size(data, axis)
        return self.op("Gather", data, self.op("Sub", self.op("Sub", length, 1), self._count_to(length)), axis=axis)

    def maximum(self, a: Operand, b: Operand) -> str:
        """Of integers, which Max takes only from opset 12."""
        return self.op("Max", a, b) if self.opset >= 12 else self.op("Where", self.op("Greater", a, b), a, b)

    def minimum(self, a: Operand, b: Operand) -> str:
        return self.op("Min", a, b) if self.opset >= 12 else self.op("Where", self.op("Less", a, b), a, b)

    def pad_if_empty(self, data: str, rank: int, dtype: int) -> str:
        """Gives each empty axis one element, which is zero."""
        if self.opset >= 11:
            missing = self.cast(self.op("Equal", self.op("Shape", data), 0), TensorProto.INT64)
            return self.op("Pad", data, self.concat([[0] * rank, missing], 0))
        for axis in range(rank - 1):
            shape = self.op("Shape", data)
            missing = self.cast(self.op("Equal", shape, 0), TensorProto.INT64)
            extra = self.op("Where", np.arange(rank) == axis, missing, shape)
            data = self.concat([data, self.full(extra, 0, dtype)], axis)
        return data

    # Shorthands.

    def cast(self, data: str, dtype: int) -> str:
        return self.op("Cast", data, to=dtype)

    def concat(self, parts: Sequence[Operand], axis: int) -> str:
        return self.name(parts[0]) if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def swap(self, data: str, rank: int) -> str:
        """Batch-major to time-major, or back."""
        return self.op("Transpose", data, perm=[1, 0, 2][:rank])

    def full(self, shape: Operand, value: int, dtype: int) -> str:
        fill = numpy_helper.from_array(np.full(1, value, numpy_type(dtype)))
        return self.op("ConstantOfShape", shape, value=fill)

    def axis_size(self, data: str, axis: int) -> str:
        """As a one-element vector, like every size here."""
        return self.op("Gather", self.op("Shape", data), [axis])

    def count(self, size: str) -> str:
        """0, 1, ... below a size."""
        return self.op("Range", 0, self.squeeze(size, 0), 1)

    def grid(self, rows: str, columns: str) -> str:
        """The flat position of each cell of a matrix."""
        return self.op("Add", self.op("Mul", self.unsqueeze(self.count(rows), 1), columns), self.count(columns))

    def positions(self, shape: str) -> str:
        """As `grid`, in fewer nodes where a Reshape can be told that a size of 0 is meant."""
        if self.opset < 14:
            return self.grid(self.op("Gather", shape, [0]), self.op("Gather", shape, [1]))
        return self.op("Reshape", self.op("Range", 0, self.op("ReduceProd", shape, keepdims=0), 1), shape, allowzero=1)

    # Symbolic integers.

    def sizes(self, *dims: Dim) -> Operand:
        numbers = [dim for dim in dims if isinstance(dim, int)]
        return numbers if len(numbers) == len(dims) else self.concat([self._size(dim) for dim in dims], 0)

    def _size(self, dim: Dim) -> Operand:
        if isinstance(dim, int):
            return [dim]
        parts = [self._unknown(u) if f == 1 else self.op("Mul", self._unknown(u), f) for u, f in terms_of(dim)]
        total = functools.reduce(functools.partial(self.op, "Add"), parts)
        return self.op("Add", total, dim.constant) if dim.constant else total

    def _unknown(self, unknown: Unknown) -> str:
        size, *others = (self.symbol(member) for member in members_of(unknown))
        for other in others:
            size = self.op("Where", self.op("Equal", size, 1), other, size)
        return size

    def symbol(self, symbol: Symbol) -> str:
        if symbol.tensor is None:
            raise ValueError("a loop's iteration number has no value outside it")
        if symbol.axis is None:
            # Only a trip count gets here, and a negative one means no trips.
            return self.maximum(self.op("Reshape", self.cast(symbol.tensor.name, TensorProto.INT64), [1]), 0)
        return self.axis_size(symbol.tensor.name, symbol.axis)


def _trimmed(names: list[str]) -> list[str]:
    return names[: max((index + 1 for index, name in enumerate(names) if name), default=0)]
