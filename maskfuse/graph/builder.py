"""Writes nodes for any supported opset.

Asking twice for the same node or small constant gives one, and index arithmetic on constants is done here and now. So a
lowering is written once, for dynamic sizes, and with fixed ones its guards and shape arithmetic leave no node.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from maskfuse.graph.dims import Dim, Symbol, Unknown, members_of, terms_of
from maskfuse.graph.names import Names as Names
from maskfuse.graph.protos import Array, numpy_type, reachable, subgraphs

# A tensor's name, or the integers or array for a constant. The empty name leaves an optional input out.
Operand = str | int | Sequence[int] | Array
END = 2**63 - 1
# A larger result stays a node, which runtimes fold when they load the model.
_MAX_FOLDED_ELEMENTS = 2**12
_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Max": np.maximum,
    "Min": np.minimum,
    "Clip": np.maximum,
    "Equal": np.equal,
    "Greater": np.greater,
    "Where": np.where,
    "Range": np.arange,
    "Reshape": lambda data, shape: data.reshape(shape),
    "Cast": lambda data, to: data.astype(numpy_type(to)),
    "Gather": lambda data, index, axis=0: data.take(index, axis),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Transpose": lambda data, perm: data.transpose(perm),
    "Squeeze": lambda data, axes: data.squeeze(tuple(axes)),
    "Unsqueeze": lambda data, axes: np.expand_dims(data, tuple(axes)),
}


class Builder:
    def __init__(self, opset: int, names: Names, operators: Collection[str]) -> None:
        self.opset, self.names, self.operators = opset, names, operators
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self._constants: MutableMapping[object, str] = {}
        self._nodes: MutableMapping[object, list[str]] = {}
        self._squeezed: dict[str, str] = {}
        self._integers: dict[str, Array] = {}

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
            if array.dtype.kind in "bi":
                self._integers[self._constants[key]] = array
        return self._constants[key]

    def node(self, op: str, inputs: Sequence[Operand], count: int, layer: str = "", **attributes: Any) -> list[str]:
        """A node of its own, with `count` outputs."""
        names = [self.name(operand) for operand in inputs]
        outputs = [self.names.tensor() for _ in range(count)]
        self.nodes.append(helper.make_node(op, _trimmed(names), outputs, self.names.node(op, layer), **attributes))
        return outputs

    def ops(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        names = [self.name(operand) for operand in inputs]
        key = (op, *names, repr(attributes))
        if key not in self._nodes:
            self._nodes[key] = self.node(op, names, count, **attributes)
        return self._nodes[key]

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        names = [self.name(operand) for operand in inputs]
        if op in _FOLDS and all(name in self._integers for name in names):
            folded = np.asarray(_FOLDS[op](*(self._integers[name] for name in names), **attributes))
            if folded.size <= _MAX_FOLDED_ELEMENTS:
                return self.name(folded)
        return self.ops(op, 1, *names, **attributes)[0]

    def nested(self) -> Builder:
        """A builder for a subgraph, which may read every name made here."""
        inner = Builder(self.opset, self.names, self.operators)
        inner._integers = self._integers
        inner._constants, inner._nodes = ChainMap({}, self._constants), ChainMap({}, self._nodes)
        return inner

    def graph(self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]) -> onnx.GraphProto:
        """What was built, as a subgraph."""
        # Each output must be made here, and be a tensor of its own.
        unused, outputs = {name for node in self.nodes for name in node.output}, list(outputs)
        for position, value in enumerate(outputs):
            if value.name not in unused:
                outputs[position] = ValueInfoProto(name=self.node("Identity", [value.name], 1)[0], type=value.type)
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
        result = self._with_axes("Squeeze", data, axes, 13)
        self._squeezed[result] = data
        return result

    def rows_of(self, data: str, width: int) -> str:
        """With all axes but the last joined. Asked of a Squeeze, it reads what that read, which saves a node."""
        return self.op("Reshape", self._squeezed.get(data, data), [-1, width])

    def unsqueeze(self, data: str, *axes: int) -> str:
        return self._with_axes("Unsqueeze", data, axes, 13)

    def row_sums(self, data: str) -> str:
        """As a column. On CUDA, a sum over an empty axis raises unless the axis is kept."""
        return self._with_axes("ReduceSum", data, [1], 13)

    def split(self, data: str, count: int, axis: int) -> list[str]:
        if count == 1:
            return [data]
        return self.ops("Split", count, data, axis=axis, **({"num_outputs": count} if self.opset >= 18 else {}))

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
        if length in self._integers:
            return self.name(np.arange(self._integers[length].item()))
        return self.squeeze(self.op("NonZero", self.full(length, 1, TensorProto.FLOAT)), 0)

    def flip(self, data: str, axis: int, size: Dim | None = None) -> str:
        if isinstance(size, int):  # more runtimes have Gather than a backward Slice
            return data if size < 2 else self.op("Gather", data, np.arange(size)[::-1], axis=axis)
        if self.opset >= 10:
            return self.op("Slice", data, [-1], [-END], [axis], [-1])
        length = self.axis_size(data, axis)
        return self.op("Gather", data, self.op("Sub", self.op("Sub", length, 1), self._count_to(length)), axis=axis)

    def at_least(self, data: Operand, floor: int) -> str:
        """Of integers. Not Max: onnxslim takes `Max(size, 1)` for proof that the size is 1."""
        if self.opset >= 12:
            return self.op("Clip", data, floor)
        return self.op("Where", self.op("Greater", data, floor), data, floor)

    def minimum(self, a: Operand, b: Operand) -> str:
        """Of integers, which Min takes only from opset 12."""
        return self.op("Min", a, b) if self.opset >= 12 else self.op("Where", self.op("Greater", a, b), b, a)

    def pad_if_empty(self, data: str, sizes: Sequence[Dim], dtype: int) -> str:
        """Gives each empty axis one element, which is zero."""
        doubtful = [axis for axis, size in enumerate(sizes) if not (isinstance(size, int) and size > 0)]
        for axis in doubtful:
            shape = self.op("Shape", data)
            missing = self.op("Sub", self.at_least(shape, 1), shape)
            # After a Pad by computed amounts, shape inference knows no size, so one axis gets a Concat instead.
            if self.opset >= 11 and len(doubtful) > 1:
                return self.op("Pad", data, self.concat([[0] * len(sizes), missing], 0))
            extra = self.op("Where", np.arange(len(sizes)) == axis, missing, shape)
            data = self.concat([data, self.full(extra, 0, dtype)], axis)
        return data

    def with_zeros(self, data: str, rank: int, before: int = 0, after: int = 0) -> str:
        """Along the first axis. Not Concat, which onnxslim can take for proof that both parts are of one size."""
        others = [0] * (rank - 1)
        return self.op("Pad", data, [before, *others, after, *others])

    # Shorthands.

    def cast(self, data: str, dtype: int) -> str:
        return self.op("Cast", data, to=dtype)

    def concat(self, parts: Sequence[Operand], axis: int) -> str:
        return self.name(parts[0]) if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def swap(self, data: str, rank: int) -> str:
        """Batch-major to time-major, or back."""
        return self.op("Transpose", data, perm=[1, 0, 2, 3][:rank])

    def full(self, shape: Operand, value: float, dtype: int) -> str:
        fill, sizes = np.full(1, value, numpy_type(dtype)), self._integers.get(self.name(shape))
        if sizes is not None and sizes.prod() <= _MAX_FOLDED_ELEMENTS:
            return self.name(np.full(sizes, fill))
        return self.op("ConstantOfShape", shape, value=numpy_helper.from_array(fill))

    def axis_size(self, data: str, axis: int) -> str:
        """As a one-element vector, like every size here."""
        return self.op("Gather", self.op("Shape", data), [axis])

    def count(self, size: Operand, first: int = 0) -> str:
        """`size` numbers in a row."""
        end = self.squeeze(self.name(size), 0)
        return self.op("Range", first, self.op("Add", end, first) if first else end, 1)

    def flat(self, data: str) -> str:
        return self.op("Reshape", data, [-1])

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
            return self.at_least(self.op("Reshape", self.cast(symbol.tensor.name, TensorProto.INT64), [1]), 0)
        return self.axis_size(symbol.tensor.name, symbol.axis)


def _trimmed(names: list[str]) -> list[str]:
    return names[: max((index + 1 for index, name in enumerate(names) if name), default=0)]
