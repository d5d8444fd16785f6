"""A read-only view of a graph: tensors that know their producer, their users and what is proved about them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import onnx

from maskfuse.graph.dims import Dim, Linear, Shape, Symbol, dim_of
from maskfuse.graph.protos import STANDARD_DOMAINS, Array
from maskfuse.graph.walk import walk

# The largest constant that is ever read or computed while matching. A 4096-unit LSTM's matrix has 2**26 elements.
MAX_FOLDED_ELEMENTS = 2**27
# Shapes, axes and the like are evaluated at once; anything larger only when the matcher asks.
SMALL = 64
# The doc string of the control flow that maskfuse writes, and of its recurrent ops that run on compacted steps.
MARK = "written by maskfuse"
# The doc string of a Loop that a stream, a mask or a repair has written in place of a native op of the source, and of
# such an op that is written again with the source's own lengths.
WAS_NATIVE = "written by maskfuse for a native op"


class NotKnown(Exception):
    """A fact that a rule needs depends on the model's inputs, or is not in the graph."""


@dataclass(eq=False, repr=False)
class Tensor:
    """A value in a graph, with the node that makes it, the nodes that read it, and what is proved about it."""

    name: str
    scope: Scope
    # The node that makes the tensor. An input of a graph and an initializer have none.
    node: Node | None = None
    # An ONNX data type, or 0 if the type is not known.
    dtype: int = 0
    shape: Shape | None = None
    users: list[Node] = field(default_factory=list)
    # Set when the tensor is another one under a new name: Identity, a Cast that changes nothing, and so on.
    alias: Tensor | None = None
    # For a constant: a function that gives its value, or None if that cannot be read.
    evaluate: Callable[[], Array | None] | None = None
    # The elements of a small integer tensor, if some are symbolic. They are not kept as an array, because the garbage
    # collector cannot see into one, and would never free the view.
    symbolic: Shape | None = None
    # The value of every element, where the shape need not be known.
    fill: Dim | float | None = None
    # For a one-element bool: numbers that are all negative exactly when the bool is true.
    negatives: tuple[Dim, ...] | None = None
    # For a list made by splitting a tensor into single steps: that tensor and the axis.
    parts: tuple[Tensor, int] | None = None
    # Whether any required input of the model reaches the tensor.
    varies: bool = True

    @property
    def origin(self) -> Tensor:
        """The tensor under its first name, before nodes such as Identity that change nothing."""
        return self.alias or self

    @property
    def op(self) -> str:
        """The operator of the node that makes the tensor. Empty for an input or an initializer."""
        return self.node.op if self.node else ""

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def dims(self) -> Shape:
        """The size of each axis. Empty if the shape is not known, as for a scalar."""
        return self.shape or ()

    def dim(self, axis: int) -> Dim:
        """The size of one axis. Raises NotKnown if the shape is not known, or has no such axis."""
        if self.shape is None or not -len(self.shape) <= axis < len(self.shape):
            raise NotKnown(f"the size of axis {axis} of {self.name!r} is not known")
        return self.shape[axis]

    @property
    def size(self) -> int | None:
        """The number of elements, if the size of every axis is a known number."""
        if self.shape is None or not all(isinstance(dim, int) for dim in self.shape):
            return None
        return math.prod(dim for dim in self.shape if isinstance(dim, int))

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape without the axes whose sizes are only known at run time."""
        return tuple(size for size in self.dims if isinstance(size, int))

    @property
    def is_constant(self) -> bool:
        return self.evaluate is not None

    @cached_property
    def value(self) -> Array | None:
        """The value of a constant, computed on first use. None for any other tensor, and for a huge constant."""
        if self.evaluate is None or self.size is None or self.size > MAX_FOLDED_ELEMENTS:
            return None
        return self.evaluate()

    @property
    def is_evaluated(self) -> bool:
        """Whether `value` has been asked for, and is stored."""
        return "value" in vars(self)

    @property
    def contents(self) -> Array | None:
        """The tensor's elements, be they constant or symbolic. None if they are not known."""
        if self.symbolic:
            return np.array(self.symbolic, object).reshape(self.fixed_shape)
        return self.value

    @property
    def elements(self) -> Array | None:
        """Like `contents`, but None for a tensor of more than `SMALL` elements. So it is always cheap to ask."""
        return self.contents if self.size is not None and self.size <= SMALL else None

    @property
    def listed(self) -> list[Any] | None:
        """Like `elements`, but as a flat list."""
        return None if self.elements is None else list(self.elements.reshape(-1).tolist())

    @property
    def uniform(self) -> Dim | float | None:
        """The one value that all elements share. None if they differ, or are not known."""
        if self.fill is not None:
            return self.fill
        known = self.contents
        if known is None or known.size == 0:
            return None
        holds_numbers = known.dtype.kind in "biuf"
        if not holds_numbers and not self.symbolic:
            return None
        first = known.flat[0]
        if not (known == first).all():
            return None
        return first if isinstance(first, (Linear, int)) else first.item()

    @property
    def integer(self) -> Dim | None:
        """The value of a one-element tensor that holds a whole number."""
        value = self.uniform if self.size == 1 else None
        if isinstance(value, float):
            return int(value) if value.is_integer() else None
        return value

    def __repr__(self) -> str:
        return f"Tensor({self.name!r})"


@dataclass(eq=False, repr=False)
class Node:
    """A node of a graph, with its tensors and the views of its subgraphs."""

    proto: onnx.NodeProto
    scope: Scope
    # The node's index in `scope.nodes`, where every producer stands before its users.
    position: int
    # None stands for an optional input that is left out.
    inputs: list[Tensor | None]
    # The inputs, and whatever the subgraphs capture.
    reads: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)
    bodies: dict[str, Scope] = field(default_factory=dict)
    loop: Loop | None = None
    # How the node is invalid ONNX, if it is.
    defect: str | None = None

    @cached_property
    def op(self) -> str:
        """The operator's name. An invalid node, or one of another domain, gets a prefix and so matches no rule."""
        proto = self.proto
        if self.defect:
            return f"invalid {proto.op_type}"
        if proto.domain not in STANDARD_DOMAINS:
            return f"{proto.domain}.{proto.op_type}"
        return str(proto.op_type)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in self.proto.attribute}

    @property
    def mention(self) -> str:
        """The node in words, for a message. A node without a name is called after its first output."""
        name = self.proto.name or next(iter(self.proto.output), "")
        return f"the {self.proto.op_type} node {name!r}"

    @property
    def is_ours(self) -> bool:
        """Whether maskfuse wrote the node. If the mark was stripped, the node is rewritten, at a cost in speed only."""
        return bool(self.proto.doc_string == MARK)

    @property
    def was_native(self) -> bool:
        """Whether the node stands for a native op of the source."""
        return bool(self.proto.doc_string == WAS_NATIVE)

    @property
    def branch_taken(self) -> Scope | None:
        """The branch that always runs, if the node is an If whose condition is a constant."""
        if self.op != "If" or len(self.bodies) != 2:
            return None
        condition = self.optional(0)
        if condition is None or not condition.is_constant or condition.size != 1 or condition.value is None:
            return None
        return self.bodies["then_branch" if condition.uniform else "else_branch"]

    def optional(self, index: int) -> Tensor | None:
        """The input at this position, or None if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int) -> Tensor:
        """The input at this position. Raises NotKnown if it is left out."""
        tensor = self.optional(index)
        if tensor is None:
            raise NotKnown(f"{self.op} lacks input {index}")
        return tensor

    def integers(self, name: str, index: int) -> list[Any] | None:
        """A list that is the attribute `name` in some opsets, and the input at `index` in others.

        Returns None if the node has neither. Raises NotKnown if the elements of the input are not known.
        """
        if name in self.attributes:
            return list(self.attributes[name])
        tensor = self.optional(index)
        if tensor is None:
            return None
        if tensor.contents is None:
            raise NotKnown(f"the {name} of {self.op} are not known")
        return list(tensor.contents.reshape(-1).tolist())


@dataclass(eq=False, repr=False)
class Scope:
    """One graph or subgraph. Names that it does not define belong to its parent."""

    graph: onnx.GraphProto
    opset: int
    parent: Scope | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)

    @property
    def depth(self) -> int:
        """How many graphs lie around this one. The main graph has depth 0."""
        if self.parent is None:
            return 0
        return self.parent.depth + 1

    def find(self, name: str) -> Tensor | None:
        """The tensor of this name, in this graph or in the nearest graph around it that has one."""
        tensor = self.tensors.get(name)
        if tensor is None and self.parent:
            return self.parent.find(name)
        return tensor

    def all_nodes(self) -> Iterator[Node]:
        """The nodes of this graph, and of its subgraphs at any depth."""
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()

    def live_nodes(self) -> Iterator[Node]:
        """The nodes of this graph that its outputs depend on, in order."""
        return iter(self._live_nodes)

    @cached_property
    def _live_nodes(self) -> list[Node]:
        return [node for node in self.nodes if not self.live.isdisjoint(node.outputs)]

    def all_scopes(self) -> Iterator[Scope]:
        """The subgraphs of live nodes at any depth, each before the graph around it. This graph comes last."""
        for node in self.live_nodes():
            for body in node.bodies.values():
                yield from body.all_scopes()
        yield self

    @cached_property
    def live(self) -> set[Tensor]:
        """The tensors that the graph's outputs depend on."""
        return self.needed_for(self.outputs)

    def needed_for(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        """The tensors, and all that this graph's nodes read to compute them. An alias is a tensor of its own here."""

        def operands(tensor: Tensor) -> list[Tensor]:
            return tensor.node.reads if tensor.node and tensor.scope is self else []

        return set(walk(tensors, operands))


@dataclass(frozen=True)
class Slot:
    """A loop-carried value: outside before the loop, inside before and after a step, and outside after the loop."""

    # An invariant never changes, and a counter rises by 1 in each iteration. Anything else is a state.
    kind: Literal["invariant", "counter", "state"]
    initial: Tensor
    before: Tensor
    after: Tensor
    final: Tensor | None


@dataclass(frozen=True)
class Scanned:
    """A tensor that is whole outside the loop and one slice inside it: a Scan's input, or a stacked output."""

    whole: Tensor
    slice: Tensor
    axis: int = 0
    reverse: bool = False


@dataclass(frozen=True)
class Loop:
    """A Loop or Scan, with the role of each input and output. `trips` is the number of iterations, if proved."""

    body: Scope
    iteration: Symbol
    trips: Dim | None
    slots: list[Slot]
    scanned: list[Scanned]
    stacked: list[Scanned]

    @property
    def index(self) -> Dim:
        """The number of the current iteration, counted from 0."""
        return dim_of(self.iteration)


def upstream(tensors: Iterable[Tensor], passes: Callable[[Node], bool] = lambda _: True) -> Iterator[Tensor]:
    """Yields the tensors and all that they are computed from, going back through nodes for which `passes` holds.

    Each tensor comes once, as its `origin`.
    """

    def operands(tensor: Tensor) -> list[Tensor]:
        if tensor.node and passes(tensor.node):
            return [read.origin for read in tensor.node.reads]
        return []

    return walk((tensor.origin for tensor in tensors), operands)


def before(tensor: Tensor, passes: Callable[[Node], bool]) -> Tensor:
    """Follows first inputs upstream while `passes(node)` holds, and returns the tensor at which that ends."""
    tensor = tensor.origin
    while tensor.node and tensor.node.optional(0) and passes(tensor.node):
        tensor = tensor.node.input(0).origin
    return tensor
