"""A model as maskfuse works on it, with its large weights kept out of the working copies.

The skeleton is the model with each large initializer or Constant node replaced by a stub that points at external data.
It is cheap to copy and to serialise, whatever the size of the embedding, and ONNX Runtime can load it once the data is
on disk.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from maskfuse.graph.analyse import analyse
from maskfuse.graph.protos import STANDARD_DOMAINS, all_graphs, copy_without, declared_shape, opset_of, required_inputs
from maskfuse.graph.view import Scope

LARGE_ELEMENTS = 2**18
# A streamed model gives the next value of each state as the output of its name plus this.
STATE_SUFFIX = "_out"
_PLAIN_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)

# Before this IR version, every initializer was a constant, and had to be listed as an input too.
_IR_WITH_DEFAULTS = 4
# Each large initializer gets a file name of its own, because two models may be spilled into one folder.
_file_numbers = itertools.count()


def has_plain_bytes(tensor: TensorProto) -> bool:
    """Whether the tensor's data is in memory, in a form that `plain_bytes` can give."""
    return tensor.HasField("raw_data") or (tensor.data_type in _PLAIN_TYPES and not tensor.external_data)


def plain_bytes(tensor: TensorProto) -> bytes:
    """The tensor's data as a file of external data holds it."""
    return bytes(tensor.raw_data if tensor.HasField("raw_data") else numpy_helper.to_array(tensor).tobytes())


def stub(tensor: TensorProto, **where: object) -> TensorProto:
    """A copy of the tensor without data, which points at external data. `where` has the location and so on."""
    made = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    made.data_location = TensorProto.EXTERNAL
    for key, value in where.items():
        made.external_data.add(key=key, value=str(value))
    return made


def _is_large(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) >= LARGE_ELEMENTS and has_plain_bytes(tensor)


def _large_value_of(node: NodeProto) -> TensorProto | None:
    """The value of a Constant node, if it is large. Some exporters store all weights in such nodes."""
    if node.op_type != "Constant" or node.domain not in STANDARD_DOMAINS or len(node.output) != 1:
        return None
    if [attribute.name for attribute in node.attribute] != ["value"]:
        return None
    value: TensorProto = node.attribute[0].t
    return value if _is_large(value) else None


def without_initializers(model: ModelProto, *other_fields: str) -> ModelProto:
    """A copy of the model whose graph lacks its initializers, and these other fields."""
    copy = copy_without(model, ["graph"])
    copy.graph.CopyFrom(copy_without(model.graph, ["initializer", *other_fields]))
    return copy


@dataclass(frozen=True, eq=False)
class Model:
    skeleton: ModelProto
    large_weights: Mapping[str, TensorProto] = field(default_factory=dict)
    # The source's IR version, if the skeleton has a later one.
    old_ir_version: int | None = None

    @staticmethod
    def of(proto: ModelProto) -> Model:
        """Splits a model into a skeleton and its large weights. Those are not copied, and `proto` is unchanged."""
        skeleton = without_initializers(proto, "node")
        weights = [(tensor.name, tensor) for tensor in proto.graph.initializer]
        for node in proto.graph.node:
            value = _large_value_of(node)
            # In an old model, one more initializer would be one more input.
            if value is not None and proto.ir_version >= _IR_WITH_DEFAULTS:
                weights.append((node.output[0], value))
            else:
                skeleton.graph.node.append(node)
        large_weights = {}
        for name, tensor in weights:
            if _is_large(tensor):
                skeleton.graph.initializer.append(stub(tensor, location=f"weights{next(_file_numbers)}.bin"))
                skeleton.graph.initializer[-1].name = name
                large_weights[name] = tensor
            else:
                skeleton.graph.initializer.append(tensor)
        if proto.ir_version >= _IR_WITH_DEFAULTS:
            return Model(skeleton, large_weights)
        # An old model lists its constants as inputs. The skeleton does not, so that they are known to be constants.
        skeleton.ir_version = _IR_WITH_DEFAULTS
        for graph in all_graphs(skeleton.graph):
            set_inputs(graph, required_inputs(graph))
        return Model(skeleton, large_weights, proto.ir_version)

    def whole(self) -> ModelProto:
        """The complete model, with all its data, in the IR version of the source."""
        proto = without_initializers(self.skeleton)
        for tensor in self.skeleton.graph.initializer:
            copy = proto.graph.initializer.add()
            copy.CopyFrom(self.stored(tensor))
            # The value of a Constant node may have any name.
            copy.name = tensor.name
        if self.old_ir_version is not None:
            proto.ir_version = self.old_ir_version
            _list_initializers(proto.graph)
        return proto

    def stored(self, tensor: TensorProto) -> TensorProto:
        """The initializer of the skeleton with its data: the large weight for a stub, and otherwise itself."""
        return self.large_weights.get(tensor.name, tensor) if tensor.external_data else tensor

    @cached_property
    def scope(self) -> Scope:
        """The view of the main graph, built on first use. The skeleton must not change afterwards."""
        return analyse(self.skeleton, self.large_weights)

    @property
    def graph(self) -> GraphProto:
        return self.skeleton.graph

    @property
    def opset(self) -> int:
        return opset_of(self.skeleton)

    @property
    def inputs(self) -> dict[str, ValueInfoProto]:
        """The inputs that a caller must feed, by name. An input with a default is left out."""
        return {value.name: value for value in required_inputs(self.graph)}

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.graph.output]

    @property
    def states(self) -> list[str]:
        """The inputs that carry a streamed model from one chunk to the next."""
        return [name for name in self.inputs if name + STATE_SUFFIX in self.outputs]

    @property
    def has_fixed_sizes(self) -> bool:
        """Whether every required input declares a number for each of its axes."""
        return all(shape is not None and None not in shape for shape in map(declared_shape, self.inputs.values()))

    def copy(self) -> Model:
        """A copy whose skeleton may be changed, until its `scope` is asked for. The large weights are shared."""
        return replace(self, skeleton=copy_without(self.skeleton))

    def with_graph(self, graph: GraphProto) -> Model:
        skeleton = copy_without(self.skeleton, ["graph"])
        skeleton.graph.CopyFrom(graph)
        return replace(self, skeleton=skeleton)

    def showing(self, names: Iterable[str]) -> Model:
        """A copy of the model that has the tensors of these names as its only outputs."""
        model = self.copy()
        del model.graph.output[:]
        model.graph.output.extend(ValueInfoProto(name=name) for name in names)
        return model

    def with_outputs_first(self, names: Iterable[str]) -> Model:
        """A copy of the model whose outputs begin with these, in this order. The other outputs follow."""
        by_name = {value.name: value for value in self.graph.output}
        order = dict.fromkeys([*names, *by_name])
        model = self.copy()
        del model.graph.output[:]
        model.graph.output.extend(by_name[name] for name in order)
        return model

    def spill(self, folder: Path) -> int:
        """Writes the files that the stubs point at, unless the folder has them already. Returns their size in bytes."""
        size = 0
        for tensor in self.graph.initializer:
            if tensor.name not in self.large_weights or not tensor.external_data:
                continue
            path = folder / tensor.external_data[0].value
            if not path.exists():
                path.write_bytes(plain_bytes(self.large_weights[tensor.name]))
            size += path.stat().st_size
        return size


def set_inputs(graph: GraphProto, inputs: Iterable[ValueInfoProto]) -> None:
    """Replaces the graph's inputs. The new ones are copied first, since they may be among the old ones."""
    copies = [copy_without(value) for value in inputs]
    del graph.input[:]
    graph.input.extend(copies)


def _list_initializers(graph: GraphProto) -> None:
    """Lists every initializer as an input, as old IR versions require.

    A subgraph cannot be given more inputs, so its initializers become Constant nodes.
    """
    _, *inner_graphs = all_graphs(graph)
    for inner in reversed(inner_graphs):
        for tensor in inner.initializer:
            inner.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
        del inner.initializer[:]
    for tensor in graph.initializer:
        graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
