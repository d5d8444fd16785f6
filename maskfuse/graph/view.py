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

# The largest constant that is ever read or computed while matching. A 4096-unit LSTM's matrix has 2**26 elements.
MAX_FOLDED_ELEMENTS = 2**27
# Shapes, axes and the like are evaluated at once; anything larger only when the matcher asks.
SMALL = 64
# The doc string of the control flow that maskfuse writes, and of its recurrent ops that run on compacted steps.
MARK = "written by maskfuse"


class NotKnown(Exception):
    """A fact that a rule needs depends on the model's inputs, or is not in the graph."""


@dataclass(eq=False, repr=False)
class Tensor:
    name: str
    scope: Scope
    node: Node | None = None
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
    # For a one-element bool: it is true exactly when all of these are negative.
    negatives: tuple[Dim, ...] | None = None
    # For a list made by splitting a tensor into single steps: that tensor and the axis.
    parts: tuple[Tensor, int] | None = None
    # Whether any required input of the model reaches it.
    varies: bool = True

    @property
    def origin(self) -> Tensor:
        return self.alias or self

    @property
    def op(self) -> str:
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
        if self.shape is None or not all(isinstance(dim, int) for dim in self.shape):
            return None
        return math.prod(dim for dim in self.shape if isinstance(dim, int))

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The sizes that are numbers."""
        return tuple(size for size in self.shape or () if isinstance(size, int))

    @property
    def is_constant(self) -> bool:
        return self.evaluate is not None

    @cached_property
    def value(self) -> Array | None:
        if self.evaluate is None or self.size is None or self.size > MAX_FOLDED_ELEMENTS:
            return None
        return self.evaluate()

    @property
    def is_evaluated(self) -> bool:
        """Whether `value` has been asked for, and is stored."""
        return "value" in vars(self)

    @property
    def contents(self) -> Array | None:
        """Its elements, constant or symbolic."""
        return np.array(self.symbolic, object).reshape(self.fixed_shape) if self.symbolic else self.value

    @property
    def elements(self) -> Array | None:
        """Its contents, if it is small enough to be read at once."""
        return self.contents if self.size is not None and self.size <= SMALL else None

    @property
    def listed(self) -> list[Any] | None:
        """Those elements as a flat list."""
        return None if self.elements is None else list(self.elements.reshape(-1).tolist())

    @property
    def uniform(self) -> Dim | float | None:
        """The one value that all elements share."""
        if self.fill is not None:
            return self.fill
        known = self.contents
        if known is None or not known.size or (known.dtype.kind not in "biuf" and not self.symbolic):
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
    proto: onnx.NodeProto
    scope: Scope
    position: int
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
        """The operator's name. One that is invalid, or from another domain, says so and matches no standard rule."""
        proto = self.proto
        if self.defect:
            return f"invalid {proto.op_type}"
        return str(proto.op_type if proto.domain in STANDARD_DOMAINS else f"{proto.domain}.{proto.op_type}")

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {a.name: onnx.helper.get_attribute_value(a) for a in self.proto.attribute}

    @property
    def mention(self) -> str:
        """The node in words, for a message."""
        return f"the {self.proto.op_type} node {self.proto.name or next(iter(self.proto.output), '')!r}"

    @property
    def is_ours(self) -> bool:
        """Whether maskfuse wrote it. A node whose mark was stripped is rewritten again, which only costs speed."""
        return bool(self.proto.doc_string == MARK)

    @property
    def branch_taken(self) -> Scope | None:
        """For an If whose condition is a constant."""
        condition = self.optional(0) if self.op == "If" and len(self.bodies) == 2 else None
        if not condition or not condition.is_constant or condition.size != 1 or condition.value is None:
            return None
        return self.bodies["then_branch" if condition.uniform else "else_branch"]

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int) -> Tensor:
        tensor = self.optional(index)
        if tensor is None:
            raise NotKnown(f"{self.op} lacks input {index}")
        return tensor

    def integers(self, name: str, index: int) -> list[Any] | None:
        """A list that is an attribute in some opsets and an input in others. None if absent; raises if unknown."""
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
        return self.parent.depth + 1 if self.parent else 0

    def find(self, name: str) -> Tensor | None:
        return self.tensors.get(name) or (self.parent.find(name) if self.parent else None)

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()

    def live_nodes(self) -> Iterator[Node]:
        return (node for node in self.nodes if not self.live.isdisjoint(node.outputs))

    def all_scopes(self) -> Iterator[Scope]:
        """Its live subgraphs at any depth, each before the graph around it, and then itself."""
        for node in self.live_nodes():
            for body in node.bodies.values():
                yield from body.all_scopes()
        yield self

    @cached_property
    def live(self) -> set[Tensor]:
        """The tensors that the outputs depend on."""
        live = set(self.outputs)
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                live.update(node.reads)
        return live


@dataclass(frozen=True)
class Slot:
    """A loop-carried value: outside before the loop, inside before and after a step, and outside after the loop."""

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
    """A Loop or Scan with its plumbing named. `trips` is None unless the number of iterations is proved."""

    body: Scope
    iteration: Symbol
    trips: Dim | None
    slots: list[Slot]
    scanned: list[Scanned]
    stacked: list[Scanned]

    @property
    def index(self) -> Dim:
        return dim_of(self.iteration)


def upstream(tensors: Iterable[Tensor], passes: Callable[[Node], bool] = lambda _: True) -> Iterator[Tensor]:
    """The tensors, and all that they are computed from by nodes that pass. Each comes once, under its first name."""
    seen, pending = set(), list(tensors)
    while pending:
        if (tensor := pending.pop().origin) not in seen:
            seen.add(tensor)
            yield tensor
            pending += tensor.node.reads if tensor.node and passes(tensor.node) else ()


def before(tensor: Tensor, passes: Callable[[Node], bool]) -> Tensor:
    """The tensor that it is made from by nodes that pass, going by their first inputs."""
    while (node := tensor.origin.node) and node.optional(0) and passes(node):
        tensor = node.input(0)
    return tensor.origin
