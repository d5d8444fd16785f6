"""One step of an unrolled layer: all that can be computed from one slice of the input and from earlier tensors."""

from __future__ import annotations

import heapq

from onnx import TensorProto

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim
from maskfuse.graph.layout import joined_parts
from maskfuse.graph.native import Native, is_native_step
from maskfuse.graph.operators import NATIVE_OPS, PLAIN_PRODUCTS, RESHAPES
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.refusal import Refusal
from maskfuse.match.algebra import LEAF, Atom
from maskfuse.match.branches import Branches
from maskfuse.match.step import Step

# Eight layers on one input have about 400. The limit keeps matching linear when a step runs into the next ones.
MAX_NODES = 2000
# The next step's gates lie within this many operators of its input. Unmarked, they would be taken for states.
GATE_DEPTH = 10

_SUMS = ("Add", "Sum", "Sub", "Gemm")
_AFFINE = RESHAPES | {"Transpose", "Add", "Sub", "Mul", "Div", "Neg", "Split", "Slice", "Cast"}
_ON_FLAGS = _AFFINE | {"Gather", "Tile", "Expand", "ReduceMin", "ReduceMax"}


class Landmarks:
    """What tells a state from the work that the next step has begun on it, which has no input in it either."""

    def __init__(self, scope: Scope) -> None:
        self.flags: set[Tensor] = set()
        # `h @ R` and affine functions of it, each with its h.
        self.projections: dict[Tensor, Tensor] = {}
        # Initial states that are constants, and what the first step makes of them. They must not be folded away.
        self.starts = _constant_states(scope)
        for node in scope.nodes:
            if not self.starts.isdisjoint(tensor.origin for tensor in node.reads) and node.op != "Shape":
                self.starts.update(filter(_is_constant, node.outputs))
            operands = node.reads[:1] if node.op in _ON_FLAGS - {"Add", "Sub", "Mul", "Div"} else node.reads
            data = [tensor.origin for tensor in operands if not tensor.is_constant or tensor.origin in self.starts]
            self.flags.update(tensor for tensor in data if tensor.dtype == TensorProto.BOOL)
            for output in node.outputs:
                if output.dtype == TensorProto.BOOL or (node.op in _ON_FLAGS and data and self.flags.issuperset(data)):
                    self.flags.add(output)
                elif node.op in PLAIN_PRODUCTS and len(data) == 1:
                    self.projections[output] = data[0]
                elif node.op in _AFFINE and len(data) == 1 and data[0] in self.projections:
                    self.projections[output] = self.projections[data[0]]


def _constant_states(scope: Scope) -> set[Tensor]:
    """Constant matrices that stand where the later steps have a state: before the weights, or in `f * c + i * g`."""
    matrices = {node.input(1).origin for node in scope.nodes if node.op in PLAIN_PRODUCTS and node.input(0).varies}
    found: list[Tensor] = []
    for node in scope.nodes:
        if node.op in PLAIN_PRODUCTS and node.input(1).origin in matrices:
            found += joined_parts(node.input(0).origin)
        elif node.op == "Add" and all(map(_is_gated, node.reads)):
            found += [factor for term in node.reads if term.node for factor in term.node.reads if factor.size != 1]
        elif is_native_step(node):
            found += filter(None, (layout.matrix_behind(state, 0) for state in Native(node).initial if state))
    return {t.origin for t in found if _is_constant(t) and t.rank == 2 and t.uniform != 0}


def _is_constant(tensor: Tensor) -> bool:
    """A state that is filled with one number is a constant too, although its batch may be dynamic."""
    return tensor.is_constant or isinstance(tensor.fill, (int, float))


def _is_gated(tensor: Tensor) -> bool:
    factors = tensor.node.reads if tensor.node and tensor.op == "Mul" else ()
    return any(factor.op in ("Sigmoid", "HardSigmoid") for factor in factors)


class FlatStep(Step):
    """Any earlier tensor that is not a mask or a projection is taken for a state, and becomes a leaf."""

    def __init__(self, dtype: int, landmarks: Landmarks) -> None:
        super().__init__(dtype)
        self.landmarks = landmarks
        # What depends on the input slice, in order.
        self.computed: dict[Tensor, Branches] = {}
        self.states: dict[Tensor, Atom] = {}
        self.refusals: list[Refusal] = []
        self._downstream: set[Tensor] = set()

    def explore(self, seeds: dict[Tensor, Branches]) -> None:
        self.values.update(seeds)
        self._downstream.update(seeds)
        queue: list[tuple[int, Node]] = []
        # For each queued node, how many operators it lies beyond a tensor that is no part of this step.
        beyond: dict[Node, int] = {}

        def visit(tensor: Tensor, distance: int) -> None:
            for user in tensor.users:
                if user not in beyond:
                    heapq.heappush(queue, (user.position, user))
                beyond[user] = max(distance, beyond.get(user, 0))

        for seed in seeds:
            visit(seed, 0)
        while queue and len(beyond) < MAX_NODES:
            node = heapq.heappop(queue)[1]
            for output in node.outputs:
                if output.dtype in FLOATS and output.fill is None and output in output.scope.live:
                    self._downstream.add(output)
                    if not beyond[node] and self._follow(output):
                        visit(output, 0)
                    elif beyond[node] < GATE_DEPTH:
                        visit(output, beyond[node] + 1)

    def _follow(self, tensor: Tensor) -> bool:
        if tensor.alias or joined_parts(tensor) != [tensor]:
            return True
        if (
            tensor.node
            and tensor.op in PLAIN_PRODUCTS
            and any(map(self._is_output, joined_parts(tensor.node.input(0).origin)))
        ):
            return False  # the next step, or the next layer, begins here
        if tensor.node and tensor.op in NATIVE_OPS and any(map(self._is_output, tensor.node.reads)):
            return False
        try:
            found = self.value(tensor)
        except Refusal as refusal:
            self.refusals.append(refusal)
            return False
        self.computed[tensor] = found
        return True

    def _is_output(self, tensor: Tensor) -> bool:
        """Within a cell, only the input and a gated state go into a product."""
        found = self.computed.get(tensor.origin)
        products = (*found.true.terms, *found.false.terms) if found else ()
        return any(product and all(atom.kind != LEAF for atom in product) for product in products)

    def constant(self, tensor: Tensor) -> Branches | None:
        return None if tensor in self.landmarks.starts else super().constant(tensor)

    def is_step(self, position: Dim) -> bool:
        return isinstance(position, int)

    def given(self, tensor: Tensor, consumer: Node | None) -> Branches | None:
        if tensor in self._downstream:
            if consumer:
                raise Refusal("equation", "a step uses a value that is not part of a cell")
            return None
        if tensor in self.landmarks.flags:
            return self.flag(tensor)
        if consumer and self._is_begun_work(tensor, consumer):
            return None
        if tensor.rank != 2 or not tensor.shape or tensor.dtype != self.dtype:
            raise Refusal("shape", "a state is not a matrix of batch by units")
        found = self.leaf(tensor, tensor.shape[1])
        self.states[tensor] = found.true.atoms()[0]
        return found

    def _is_begun_work(self, tensor: Tensor, consumer: Node) -> bool:
        node, projections = tensor.node, self.landmarks.projections
        if node is None:
            return False
        if tensor.rank != 2:
            return layout.only_moves_unit_axes(tensor) or tensor in projections
        is_summed = consumer.op in _SUMS and (consumer.op != "Gemm" or consumer.input(0).origin is not tensor)
        if tensor in projections:
            # Under a product it is a GRU's reset if the gates have used its state already, and else a state itself.
            state, result = projections[tensor], consumer.outputs[0]
            continues = result in projections and consumer.op not in PLAIN_PRODUCTS and result not in self._downstream
            return is_summed or continues or state in self.states or state.fill == 0
        # A state times the mask is the held half of a blend, and a state times a constant is a peephole.
        scaled = node.op == "Mul" and any(
            read.is_constant or read.origin in self.landmarks.flags for read in node.reads
        )
        return is_summed and scaled
