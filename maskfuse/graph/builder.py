"""Writes nodes for any supported opset. A node that its opset does not have is an error here, and is never written.

Asking twice for the same node or small constant gives one, and index arithmetic on constants is done at once. So code
that writes a layer need only handle dynamic sizes: with fixed sizes, its shape arithmetic leaves no node.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from maskfuse.graph.defects import node_defect, schema_of
from maskfuse.graph.dims import Dim, Symbol, Unknown, members_of, terms_of
from maskfuse.graph.fold import on_integers
from maskfuse.graph.names import Names
from maskfuse.graph.protos import Array, copy_without, in_order, numpy_type, reachable, with_nodes
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor

# A tensor or its name, or the integers or array for a constant. The empty name leaves an optional input out.
Operand = str | Tensor | int | Sequence[int] | Array
# The end of a Slice that goes to the end of its axis.
END = 2**63 - 1
# A larger result stays a node, which runtimes fold when they load the model.
_MAX_FOLDED_ELEMENTS = 2**12


class MissingOperator(ValueError):
    """The builder's opset does not have an operator that was asked for."""


class Builder:
    """Collects new nodes and initializers. Its methods return the names of the tensors that they make."""

    def __init__(self, opset: int, names: Names, scope: Scope | None = None) -> None:
        """`scope` is the graph that the nodes go into, whose tensors they may read."""
        self.opset = opset
        self.names = names
        self.scope = scope
        self.is_in_subgraph = scope is not None and scope.parent is not None
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        # The names of the constants and of the nodes' outputs that exist already, by what they were made of.
        self._constants: MutableMapping[object, str] = {}
        self._nodes: MutableMapping[object, list[str]] = {}
        # The input of each Squeeze, by the name of its result.
        self._squeezed: dict[str, str] = {}
        # The input of each Not, by the name of its result.
        self._negated: dict[str, str] = {}
        # The values of the integer and bool constants, by name.
        self._integers: dict[str, Array] = {}

    def weight(self, array: Array) -> str:
        """Stores the array as an initializer that nothing shares. Quantisation tools rewrite weights in place."""
        self.initializers.append(numpy_helper.from_array(array, self.names.tensor()))
        return str(self.initializers[-1].name)

    def name(self, operand: Operand) -> str:
        """The name under which new nodes can read the operand. Numbers and arrays become shared constants."""
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Tensor):
            return self._visible_name(operand)
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, np.int64)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.weight(array)
            if array.dtype.kind in "bi":
                self._integers[self._constants[key]] = array
        return self._constants[key]

    def _visible_name(self, tensor: Tensor) -> str:
        """A name for the tensor in the builder's graph. A constant that belongs to another graph is copied."""
        for candidate in (tensor, tensor.origin):
            if self.scope is None or self.scope.find(candidate.name) is candidate:
                return candidate.name
        if tensor.value is None:
            raise NotKnown(f"{tensor.name!r} is out of sight")
        return self.name(np.asarray(tensor.value))

    def node(self, op: str, inputs: Sequence[Operand], count: int, layer: str = "", **settings: Any) -> list[str]:
        """Writes a node with `count` outputs, even if an equal one exists. The node is named after `layer`.

        Each setting becomes an attribute or an input, as the opset has it.
        """
        names = [self.name(operand) for operand in inputs]
        input_names = self._input_names(op)
        attributes = {}
        for setting, value in settings.items():
            if setting not in input_names:
                attributes[setting] = value.tolist() if isinstance(value, np.ndarray) else value
            elif value is not None:
                position = input_names.index(setting)
                while len(names) <= position:
                    names.append("")
                names[position] = self.name(value)
        while names and not names[-1]:
            names.pop()
        outputs = [self.names.tensor() for _ in range(count)]
        proto = helper.make_node(op, names, outputs, **attributes)
        proto.name = self.names.node(op, layer)
        if defect := node_defect(proto, self.opset):
            raise ValueError(f"a new {op} node {defect}")
        self.nodes.append(proto)
        return outputs

    def _input_names(self, op: str) -> list[str]:
        """What the opset calls the operator's inputs. Empty for a custom operator."""
        schema = schema_of(op, self.opset)
        if schema is not None:
            return [parameter.name for parameter in schema.inputs]
        if onnx.defs.has(op):
            raise MissingOperator(f"opset {self.opset} has no {op}")
        return []

    def copy(self, node: Node, inputs: Sequence[Operand | None]) -> list[str]:
        """Writes a copy of an existing node that reads other inputs. Returns the names of the copy's outputs."""
        proto = copy_without(node.proto, ["input", "output"])
        proto.input.extend("" if operand is None else self.name(operand) for operand in inputs)
        proto.output.extend(self.names.tensor() if tensor.name else "" for tensor in node.outputs)
        proto.name = self.names.node(proto.op_type)
        self.nodes.append(proto)
        return list(proto.output)

    def ops(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        """The `count` outputs of a node, which is only written if no equal one exists."""
        names = [self.name(operand) for operand in inputs]
        key = (op, count, *names, repr({name: _exact(value) for name, value in attributes.items()}))
        if key not in self._nodes:
            self._nodes[key] = self.node(op, names, count, **attributes)
        return self._nodes[key]

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """The one output of a node. Index arithmetic on constants gives a constant, and writes no node."""
        names = [self.name(operand) for operand in inputs]
        folded = self._folded(op, names, attributes)
        if folded is not None and folded.size <= _MAX_FOLDED_ELEMENTS:
            return self.name(folded)
        return self.ops(op, 1, *names, **attributes)[0]

    def _folded(self, op: str, names: list[str], settings: Mapping[str, Any]) -> Array | None:
        """The value of a node that is index arithmetic on constant integers. None for any other node."""
        if not all(name in self._integers for name in names):
            return None
        if any(isinstance(setting, str) for setting in settings.values()):
            return None  # the setting is the name of a tensor
        return on_integers(op, [self._integers[name] for name in names], settings)

    def nested(self) -> Builder:
        """A builder for a subgraph, which may read every name made here."""
        inner = Builder(self.opset, self.names, self.scope)
        inner.is_in_subgraph = True
        inner._integers = self._integers
        inner._negated = self._negated
        inner._constants = ChainMap({}, self._constants)
        inner._nodes = ChainMap({}, self._nodes)
        return inner

    def graph(self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]) -> onnx.GraphProto:
        """The nodes that the outputs need, as a subgraph with these inputs and outputs."""
        # A node of the subgraph must make each output, and no two outputs may be one tensor.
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

    def before_squeeze(self, data: str) -> str:
        """The tensor that `squeeze` made this one of, or else this one itself."""
        return self._squeezed.get(data, data)

    def rows_of(self, data: str, width: int) -> str:
        """The data as a matrix of this width. If a Squeeze made the data, that node is skipped, to save it."""
        return self.op("Reshape", self.before_squeeze(data), [-1, width])

    def negate(self, flags: str) -> str:
        result = self.op("Not", flags)
        self._negated[result] = flags
        return result

    def before_negation(self, flags: str) -> str:
        """The booleans that `negate` made these of, or else these themselves."""
        return self._negated.get(flags, flags)

    def where(self, flags: str, if_true: Operand, if_false: Operand) -> str:
        """Chooses between two values. If `negate` made the flags, that node is skipped, to save it."""
        if flags in self._negated:
            return self.op("Where", self._negated[flags], if_false, if_true)
        return self.op("Where", flags, if_true, if_false)

    def unsqueeze(self, data: Operand, *axes: int) -> str:
        return self.op("Unsqueeze", data, axes=list(axes))

    def row_sums(self, data: str) -> str:
        """The sum of each row, as a column. On CUDA, a sum over an empty axis raises unless the axis is kept."""
        return self.op("ReduceSum", data, axes=[1])

    def split(self, data: str, count: int, axis: int) -> list[str]:
        """The data cut into `count` equal parts."""
        if count == 1:
            return [data]
        if self.opset >= 18:
            return self.ops("Split", count, data, axis=axis, num_outputs=count)
        return self.ops("Split", count, data, axis=axis)

    def slice(
        self, data: Operand, starts: Operand, ends: Operand, axes: Sequence[int], steps: Sequence[int] = ()
    ) -> str:
        """`data[start:end:step]` along each of the axes. The starts and the ends may be computed vectors."""
        has_computed_bounds = isinstance(starts, str) or isinstance(ends, str)
        if has_computed_bounds and self.opset < 10:
            return self._slice_by_gathers(data, starts, ends, axes)
        if any(step != 1 for step in steps):
            return self.op("Slice", data, starts=starts, ends=ends, axes=list(axes), steps=list(steps))
        return self.op("Slice", data, starts=starts, ends=ends, axes=list(axes))

    def _slice_by_gathers(self, data: Operand, starts: Operand, ends: Operand, axes: Sequence[int]) -> str:
        """A slice with computed bounds, which the Slice operator only takes from opset 10."""
        for position, axis in enumerate(axes):
            start = self.op("Gather", starts, [position])
            end = self.op("Gather", ends, [position])
            length = self.op("Sub", end, start)
            indices = self.op("Add", self.count(length), start)
            data = self.op("Gather", data, indices, axis=axis)
        return self.name(data)

    def flip(self, data: str, axis: int, size: Dim | None = None) -> str:
        """The data reversed along an axis, whose size may be given."""
        if isinstance(size, int):  # more runtimes have Gather than a backward Slice
            return data if size < 2 else self.op("Gather", data, np.arange(size)[::-1], axis=axis)
        if self.opset >= 10:
            return self.slice(data, [-1], [-END], [axis], [-1])
        length = self.axis_size(data, axis)
        last = self.op("Sub", length, 1)
        backwards = self.op("Sub", last, self.count(length))
        return self.op("Gather", data, backwards, axis=axis)

    def floored(self, data: Operand, floor: int) -> str:
        """`max(data, floor)` for int64, without a Max: onnxslim takes `Max(size, 1)` for proof that size is 1."""
        if self.opset >= 12:
            return self.op("Clip", data, min=floor)
        return self.maximum(data, floor)

    def plus(self, data: str, addend: str) -> str:
        """`data + addend` for integers. An addend that is one constant 0 writes no node, and adds no axis."""
        return data if self._is_single(addend, 0) else self.op("Add", data, addend)

    def times(self, data: str, factor: str) -> str:
        """`data * factor` for integers. A factor that is one constant 1 writes no node, and adds no axis."""
        return data if self._is_single(factor, 1) else self.op("Mul", data, factor)

    def _is_single(self, name: str, number: int) -> bool:
        """Whether the name is that of a constant with one element, which is this number."""
        return name in self._integers and self._integers[name].reshape(-1).tolist() == [number]

    def minimum(self, a: Operand, b: Operand) -> str:
        """`min(a, b)` for integers, which the Min operator takes only from opset 12."""
        if self.opset >= 12:
            return self.op("Min", a, b)
        return self.op("Where", self.op("Greater", a, b), b, a)

    def maximum(self, a: Operand, b: Operand) -> str:
        """`max(a, b)` for integers that are no sizes. Those take `floored`."""
        if self.opset >= 12:
            return self.op("Max", a, b)
        return self.op("Where", self.op("Greater", a, b), a, b)

    def pad_if_empty(self, data: str, sizes: Sequence[Dim], dtype: int) -> str:
        """The data, of shape `sizes`, with each axis that is empty at run time given one position of zeros."""
        maybe_empty = [axis for axis, size in enumerate(sizes) if not (isinstance(size, int) and size > 0)]
        for axis in maybe_empty:
            shape = self.op("Shape", data)
            missing = self.op("Sub", self.floored(shape, 1), shape)
            # After a Pad by computed amounts, shape inference knows no size, so one axis gets a Concat instead.
            if self.opset >= 11 and len(maybe_empty) > 1:
                return self.op("Pad", data, pads=self.concat([[0] * len(sizes), missing], 0))
            extra = self.op("Where", np.arange(len(sizes)) == axis, missing, shape)
            data = self.concat([data, self.full(extra, 0, dtype)], axis)
        return data

    def with_zeros(self, data: str, rank: int, before: int = 0, after: int = 0, axis: int = 0) -> str:
        """The data with this many positions of zeros before it and after it, along an axis."""
        pads = [0] * 2 * rank
        pads[axis] = before
        pads[rank + axis] = after
        # onnxslim can take a Concat for proof that both parts are of one size, so this is a Pad.
        return self.op("Pad", data, pads=pads)

    def cast(self, data: Operand, dtype: int) -> str:
        return self.op("Cast", data, to=dtype)

    def concat(self, parts: Sequence[Operand], axis: int) -> str:
        return self.name(parts[0]) if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def swap(self, data: Operand, rank: int) -> str:
        """The data with its first two axes swapped: batch-major to time-major, or back."""
        return self.op("Transpose", data, perm=[1, 0, *range(2, rank)])

    def full(self, shape: Operand, value: float, dtype: int) -> str:
        """A tensor of this shape that holds one value throughout. A small one of fixed shape is a constant."""
        fill = np.full(1, value, numpy_type(dtype))
        sizes = self._integers.get(self.name(shape))
        if sizes is not None and sizes.prod() <= _MAX_FOLDED_ELEMENTS:
            return self.name(np.full(sizes, fill))
        return self.op("ConstantOfShape", shape, value=numpy_helper.from_array(fill))

    def axis_size(self, data: Operand, axis: int) -> str:
        """The size of an axis at run time. Like every size in this class, it is a one-element vector."""
        return self.op("Gather", self.op("Shape", data), [axis])

    def count(self, size: Operand, first: int = 0) -> str:
        """The vector `first, first + 1, ...` with `size` elements."""
        length = self.squeeze(size, 0)
        if self.opset >= 11:
            end = self.op("Add", length, first) if first else length
            return self.op("Range", first, end, 1)
        if length in self._integers:
            return self.name(first + np.arange(self._integers[length].item()))
        # These opsets have no Range. The positions of the ones in a vector of ones are 0, 1, 2 and so on.
        ones = self.full(size, 1, TensorProto.FLOAT)
        positions = self.squeeze(self.op("NonZero", ones), 0)
        return self.op("Add", positions, first) if first else positions

    def flat(self, data: str) -> str:
        return self.op("Reshape", data, [-1])

    # Symbolic integers.

    def sizes(self, *dims: Dim, renamed: Mapping[Tensor, str] | None = None) -> Operand:
        """A vector of these numbers. `renamed` names copies to measure in place of the source's tensors."""
        numbers = [dim for dim in dims if isinstance(dim, int)]
        if len(numbers) == len(dims):
            return numbers
        return self.concat([self._size(dim, renamed or {}) for dim in dims], 0)

    def scalar(self, dim: Dim) -> str:
        return self.squeeze(self.sizes(dim), 0)

    def positions(self, first: Dim, count: Dim, stride: int = 1) -> str:
        """The vector of `count` numbers from `first` on, going up if the stride is 1 and down if it is -1."""
        # ONNX Runtime turns a Gather by a plain Range into a Slice, which misreads an end of -1. So the start is added.
        op = "Add" if stride == 1 else "Sub"
        return self.op(op, self.scalar(first), self.count(self.sizes(count)))

    def window(self, sequence: Tensor, axis: int, first: Dim, count: Dim, stride: int = 1) -> str:
        """The `count` steps of a sequence from `first` on, with a stride of 1 or -1.

        The other steps are left out because they may hold anything, such as ids that no table has.
        """
        takes_all = count == sequence.dim(axis)
        if takes_all and first == 0 and stride == 1:
            return self.name(sequence)
        if takes_all and first == count - 1 and stride == -1:
            return self.flip(self.name(sequence), axis, count)
        return self.op("Gather", sequence, self.positions(first, count, stride), axis=axis)

    def _size(self, dim: Dim, renamed: Mapping[Tensor, str]) -> Operand:
        """A one-element vector that computes a symbolic number: the sum of its terms and its constant."""
        if isinstance(dim, int):
            return [dim]
        parts = []
        for unknown, factor in terms_of(dim):
            size = self._unknown(unknown, renamed)
            parts.append(size if factor == 1 else self.op("Mul", size, factor))
        total = functools.reduce(functools.partial(self.op, "Add"), parts)
        return self.op("Add", total, dim.constant) if dim.constant else total

    def _unknown(self, unknown: Unknown, renamed: Mapping[Tensor, str]) -> str:
        """The value of an unknown. For sizes that were broadcast, that is the first of them which is not 1."""
        size, *others = (self.symbol(member, renamed) for member in members_of(unknown))
        for other in others:
            size = self.op("Where", self.op("Equal", size, 1), other, size)
        return size

    def symbol(self, symbol: Symbol, renamed: Mapping[Tensor, str] | None = None) -> str:
        """A one-element vector with the symbol's value. `renamed` is as for `sizes`."""
        if symbol.tensor is None:
            raise NotKnown("a loop's iteration number has no value outside it")
        if symbol.axis is None:
            # Only a trip count gets here, and a negative one means no trips.
            return self.floored(self.op("Reshape", self.cast(symbol.tensor, TensorProto.INT64), [1]), 0)
        if renamed and symbol.tensor in renamed:
            return self.axis_size(renamed[symbol.tensor], symbol.axis)
        return self.axis_size(symbol.tensor, symbol.axis)


def _exact(setting: Any) -> Any:
    """A form of a setting whose repr is complete. An array's own repr leaves out digits and elements."""
    return (setting.dtype, setting.tolist()) if isinstance(setting, np.ndarray) else setting
