"""Writes nodes for any supported opset. A node that its opset does not have is an error here, and is never written.

Asking twice for the same node or small constant gives one, and index arithmetic on constants is done here and now. So a
lowering is written once, for dynamic sizes, and with fixed ones its guards and shape arithmetic leave no node.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from maskfuse.graph.defects import node_defect, schema_of
from maskfuse.graph.dims import Dim, Symbol, Unknown, members_of, terms_of
from maskfuse.graph.names import Names
from maskfuse.graph.protos import Array, copy_without, in_order, numpy_type, reachable, with_nodes
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor

# A tensor or its name, or the integers or array for a constant. The empty name leaves an optional input out.
Operand = str | Tensor | int | Sequence[int] | Array
END = 2**63 - 1
# A larger result stays a node, which runtimes fold when they load the model.
_MAX_FOLDED_ELEMENTS = 2**12


def _reshaped(data: Array, shape: Array) -> Array:
    """In ONNX, a size of 0 means that of the same axis of the data."""
    return data.reshape([size or data.shape[axis] for axis, size in enumerate(shape.tolist())])


_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Max": np.maximum,
    "Min": np.minimum,
    "Clip": lambda data, min: np.maximum(data, min),
    "Equal": np.equal,
    "Greater": np.greater,
    "Where": np.where,
    "Range": np.arange,
    "Reshape": _reshaped,
    "Cast": lambda data, to: data.astype(numpy_type(to)),
    "Gather": lambda data, index, axis=0: data.take(index, axis),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Transpose": lambda data, perm: data.transpose(perm),
    "Squeeze": lambda data, axes: data.squeeze(tuple(axes)),
    "Unsqueeze": lambda data, axes: np.expand_dims(data, tuple(axes)),
}


class MissingOperator(ValueError):
    """The builder's opset does not have an operator that was asked for."""


class Builder:
    def __init__(self, opset: int, names: Names, scope: Scope | None = None) -> None:
        """`scope` is the graph that the nodes go into, whose tensors they may read."""
        self.opset, self.names, self.scope = opset, names, scope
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
        if isinstance(operand, Tensor):
            return self._in_sight(operand)
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, np.int64)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.weight(array)
            if array.dtype.kind in "bi":
                self._integers[self._constants[key]] = array
        return self._constants[key]

    def _in_sight(self, tensor: Tensor) -> str:
        """A constant that belongs to another graph is copied."""
        for candidate in (tensor, tensor.origin):
            if self.scope is None or self.scope.find(candidate.name) is candidate:
                return candidate.name
        if tensor.value is None:
            raise NotKnown(f"{tensor.name!r} is out of sight")
        return self.name(np.asarray(tensor.value))

    def node(self, op: str, inputs: Sequence[Operand], count: int, layer: str = "", **settings: Any) -> list[str]:
        """A node of its own. Each setting becomes an attribute or an input, as the opset has it."""
        names = [self.name(operand) for operand in inputs]
        attributes = {}
        schema = schema_of(op, self.opset)
        if schema is None and onnx.defs.has(op):
            raise MissingOperator(f"opset {self.opset} has no {op}")
        formal = [parameter.name for parameter in schema.inputs] if schema else []
        for name, value in settings.items():
            if name not in formal:
                attributes[name] = value.tolist() if isinstance(value, np.ndarray) else value
            elif value is not None:
                names += [""] * (formal.index(name) + 1 - len(names))
                names[formal.index(name)] = self.name(value)
        proto = helper.make_node(op, _trimmed(names), [self.names.tensor() for _ in range(count)], **attributes)
        proto.name = self.names.node(op, layer)
        if defect := node_defect(proto, self.opset):
            raise ValueError(f"a new {op} node {defect}")
        self.nodes.append(proto)
        return list(proto.output)

    def copy(self, node: Node, inputs: Sequence[Operand | None]) -> list[str]:
        """A node of the source, with other inputs."""
        proto = copy_without(node.proto, ["input", "output"])
        proto.input.extend("" if operand is None else self.name(operand) for operand in inputs)
        proto.output.extend(tensor.name and self.names.tensor() for tensor in node.outputs)
        proto.name = self.names.node(proto.op_type)
        self.nodes.append(proto)
        return list(proto.output)

    def ops(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        names = [self.name(operand) for operand in inputs]
        key = (op, count, *names, repr({name: _exact(value) for name, value in attributes.items()}))
        if key not in self._nodes:
            self._nodes[key] = self.node(op, names, count, **attributes)
        return self._nodes[key]

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        names = [self.name(operand) for operand in inputs]
        if op in _FOLDS and all(name in self._integers for name in names) and str not in map(type, attributes.values()):
            folded = np.asarray(_FOLDS[op](*(self._integers[name] for name in names), **attributes))
            if folded.size <= _MAX_FOLDED_ELEMENTS:
                return self.name(folded)
        return self.ops(op, 1, *names, **attributes)[0]

    def nested(self) -> Builder:
        """A builder for a subgraph, which may read every name made here."""
        inner = Builder(self.opset, self.names, self.scope)
        inner._integers = self._integers
        inner._constants = ChainMap({}, self._constants)
        inner._nodes = ChainMap({}, self._nodes)
        return inner

    def graph(self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]) -> onnx.GraphProto:
        """What was built, as a subgraph."""
        # Each output must be made here, and be a tensor of its own.
        unused = {name for node in self.nodes for name in node.output}
        outputs = list(outputs)
        for position, value in enumerate(outputs):
            if value.name not in unused:
                outputs[position] = ValueInfoProto(name=self.node("Identity", [value.name], 1)[0], type=value.type)
            unused.discard(value.name)
        # Callers build every form that a value might be wanted in, and only what was used is kept.
        graph = helper.make_graph([], self.names.tensor(), inputs, outputs, self.initializers)
        nodes = in_order(self.nodes)
        return with_nodes(graph, nodes, reachable(nodes, (value.name for value in outputs)))

    # Shorthands for operators.

    def squeeze(self, data: Operand, *axes: int) -> str:
        result = self.op("Squeeze", data, axes=list(axes))
        self._squeezed[result] = self.name(data)
        return result

    def rows_of(self, data: str, width: int) -> str:
        """With all axes but the last joined. Asked of a Squeeze, it reads what that read, which saves a node."""
        return self.op("Reshape", self._squeezed.get(data, data), [-1, width])

    def unsqueeze(self, data: Operand, *axes: int) -> str:
        return self.op("Unsqueeze", data, axes=list(axes))

    def row_sums(self, data: str) -> str:
        """As a column. On CUDA, a sum over an empty axis raises unless the axis is kept."""
        return self.op("ReduceSum", data, axes=[1])

    def split(self, data: str, count: int, axis: int) -> list[str]:
        if count == 1:
            return [data]
        return self.ops("Split", count, data, axis=axis, **({"num_outputs": count} if self.opset >= 18 else {}))

    def slice(
        self, data: Operand, starts: Operand, ends: Operand, axes: Sequence[int], steps: Sequence[int] = ()
    ) -> str:
        if self.opset >= 10 or not (isinstance(starts, str) or isinstance(ends, str)):
            strides = {"steps": list(steps)} if set(steps) - {1} else {}
            return self.op("Slice", data, starts=starts, ends=ends, axes=list(axes), **strides)
        for position, axis in enumerate(axes):
            start, end = (self.op("Gather", bound, [position]) for bound in (starts, ends))
            data = self.op("Gather", data, self.op("Add", self.count(self.op("Sub", end, start)), start), axis=axis)
        return self.name(data)

    def flip(self, data: str, axis: int, size: Dim | None = None) -> str:
        if isinstance(size, int):  # more runtimes have Gather than a backward Slice
            return data if size < 2 else self.op("Gather", data, np.arange(size)[::-1], axis=axis)
        if self.opset >= 10:
            return self.slice(data, [-1], [-END], [axis], [-1])
        length = self.axis_size(data, axis)
        return self.op("Gather", data, self.op("Sub", self.op("Sub", length, 1), self.count(length)), axis=axis)

    def floored(self, data: Operand, floor: int) -> str:
        """For integers. It is not a Max, because onnxslim takes `Max(size, 1)` for proof that the size is 1."""
        if self.opset >= 12:
            return self.op("Clip", data, min=floor)
        return self.op("Where", self.op("Greater", data, floor), data, floor)

    def minimum(self, a: Operand, b: Operand) -> str:
        """For integers, which Min takes only from opset 12."""
        return self.op("Min", a, b) if self.opset >= 12 else self.op("Where", self.op("Greater", a, b), b, a)

    def pad_if_empty(self, data: str, sizes: Sequence[Dim], dtype: int) -> str:
        """Gives each empty axis one element, which is zero."""
        doubtful = [axis for axis, size in enumerate(sizes) if not (isinstance(size, int) and size > 0)]
        for axis in doubtful:
            shape = self.op("Shape", data)
            missing = self.op("Sub", self.floored(shape, 1), shape)
            # After a Pad by computed amounts, shape inference knows no size, so one axis gets a Concat instead.
            if self.opset >= 11 and len(doubtful) > 1:
                return self.op("Pad", data, pads=self.concat([[0] * len(sizes), missing], 0))
            extra = self.op("Where", np.arange(len(sizes)) == axis, missing, shape)
            data = self.concat([data, self.full(extra, 0, dtype)], axis)
        return data

    def with_zeros(self, data: str, rank: int, before: int = 0, after: int = 0, axis: int = 0) -> str:
        """It is not a Concat, because onnxslim can take that for proof that both parts are of one size."""
        pads = [0] * 2 * rank
        pads[axis], pads[rank + axis] = before, after
        return self.op("Pad", data, pads=pads)

    def cast(self, data: Operand, dtype: int) -> str:
        return self.op("Cast", data, to=dtype)

    def concat(self, parts: Sequence[Operand], axis: int) -> str:
        return self.name(parts[0]) if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def swap(self, data: Operand, rank: int) -> str:
        """Batch-major to time-major, or back."""
        return self.op("Transpose", data, perm=[1, 0, *range(2, rank)])

    def full(self, shape: Operand, value: float, dtype: int) -> str:
        fill = np.full(1, value, numpy_type(dtype))
        sizes = self._integers.get(self.name(shape))
        if sizes is not None and sizes.prod() <= _MAX_FOLDED_ELEMENTS:
            return self.name(np.full(sizes, fill))
        return self.op("ConstantOfShape", shape, value=numpy_helper.from_array(fill))

    def axis_size(self, data: Operand, axis: int) -> str:
        """As a one-element vector, like every size here."""
        return self.op("Gather", self.op("Shape", data), [axis])

    def count(self, size: Operand, first: int = 0) -> str:
        """`size` numbers in a row."""
        end = self.squeeze(size, 0)
        if self.opset >= 11:
            return self.op("Range", first, self.op("Add", end, first) if first else end, 1)
        if end in self._integers:
            return self.name(first + np.arange(self._integers[end].item()))
        places = self.squeeze(self.op("NonZero", self.full(size, 1, TensorProto.FLOAT)), 0)
        return self.op("Add", places, first) if first else places

    def flat(self, data: str) -> str:
        return self.op("Reshape", data, [-1])

    # Symbolic integers.

    def sizes(self, *dims: Dim, renamed: Mapping[Tensor, str] | None = None) -> Operand:
        """`renamed` has the copies to measure in place of the source's tensors."""
        numbers = [dim for dim in dims if isinstance(dim, int)]
        if len(numbers) == len(dims):
            return numbers
        return self.concat([self._size(dim, renamed or {}) for dim in dims], 0)

    def scalar(self, dim: Dim) -> str:
        return self.squeeze(self.sizes(dim), 0)

    def positions(self, first: Dim, count: Dim, stride: int = 1) -> str:
        """It is not one Range, since ONNX Runtime turns a Gather by that into a Slice, which misreads an end of -1."""
        return self.op("Add" if stride == 1 else "Sub", self.scalar(first), self.count(self.sizes(count)))

    def window(self, sequence: Tensor, axis: int, first: Dim, count: Dim, stride: int = 1) -> str:
        """The steps that are read, and no others: those may hold anything, such as ids that no table has."""
        if (first, count, stride) == (0, (sequence.shape or ())[axis], 1):
            return self.name(sequence)
        if (first, count, stride) == (count - 1, (sequence.shape or ())[axis], -1):
            return self.flip(self.name(sequence), axis, count)
        return self.op("Gather", sequence, self.positions(first, count, stride), axis=axis)

    def _size(self, dim: Dim, renamed: Mapping[Tensor, str]) -> Operand:
        if isinstance(dim, int):
            return [dim]
        parts = []
        for unknown, factor in terms_of(dim):
            size = self._unknown(unknown, renamed)
            parts.append(size if factor == 1 else self.op("Mul", size, factor))
        total = functools.reduce(functools.partial(self.op, "Add"), parts)
        return self.op("Add", total, dim.constant) if dim.constant else total

    def _unknown(self, unknown: Unknown, renamed: Mapping[Tensor, str]) -> str:
        size, *others = (self.symbol(member, renamed) for member in members_of(unknown))
        for other in others:
            size = self.op("Where", self.op("Equal", size, 1), other, size)
        return size

    def symbol(self, symbol: Symbol, renamed: Mapping[Tensor, str] | None = None) -> str:
        if symbol.tensor is None:
            raise NotKnown("a loop's iteration number has no value outside it")
        if symbol.axis is None:
            # Only a trip count gets here, and a negative one means no trips.
            return self.floored(self.op("Reshape", self.cast(symbol.tensor, TensorProto.INT64), [1]), 0)
        if renamed and symbol.tensor in renamed:
            return self.axis_size(renamed[symbol.tensor], symbol.axis)
        return self.axis_size(symbol.tensor, symbol.axis)


def _exact(setting: Any) -> Any:
    """An array's own repr leaves out digits and elements."""
    return (setting.dtype, setting.tolist()) if isinstance(setting, np.ndarray) else setting


def _trimmed(names: list[str]) -> list[str]:
    return names[: max((index + 1 for index, name in enumerate(names) if name), default=0)]
