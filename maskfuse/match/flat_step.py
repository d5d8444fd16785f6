"""One step of an unrolled layer: all that can be computed from one slice of the input and from earlier tensors."""

from __future__ import annotations

import heapq

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim
from maskfuse.graph.layout import joined_parts
from maskfuse.graph.operators import GATE_SUMS, NATIVE_OPS, PLAIN_PRODUCTS
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.refusal import Refusal
from maskfuse.match.algebra import LEAF, Atom
from maskfuse.match.branches import Branches
from maskfuse.match.landmarks import Landmarks
from maskfuse.match.step import Step

# Eight layers on one input have about 400. The limit keeps matching linear when a step runs into the next ones.
MAX_NODES = 2000
# The next step's gates lie within this many operators of its input. Unmarked, they would be taken for states.
GATE_DEPTH = 10


class FlatStep(Step):
    """A step that no loop encloses. An earlier tensor that is no mask or projection is taken for one of its states."""

    def __init__(self, dtype: int, landmarks: Landmarks) -> None:
        super().__init__(dtype)
        self.landmarks = landmarks
        # The step's tensors that depend on its input, in the order of the graph.
        self.computed: dict[Tensor, Branches] = {}
        # The earlier tensors that are taken for states, each with its leaf.
        self.states: dict[Tensor, Atom] = {}
        self.refusals: list[Refusal] = []
        # Tensors that depend on the step's input, whether or not they belong to the step. None of them is a state.
        self._downstream: set[Tensor] = set()

    def explore(self, seeds: dict[Tensor, Branches]) -> None:
        """Evaluates what depends on the `seeds`, the tensors of the step's input, up to where the step ends."""
        self.values.update(seeds)
        self._downstream.update(seeds)
        # The nodes that are still to be looked at, by their position in the graph.
        queue: list[tuple[int, Node]] = []
        # For each queued node, how many operators it lies beyond the end of the step. That is 0 inside the step.
        beyond: dict[Node, int] = {}

        def queue_users(tensor: Tensor, distance: int) -> None:
            for user in tensor.users:
                if user not in beyond:
                    heapq.heappush(queue, (user.position, user))
                beyond[user] = max(distance, beyond.get(user, 0))

        for seed in seeds:
            queue_users(seed, 0)
        while queue and len(beyond) < MAX_NODES:
            _, node = heapq.heappop(queue)
            for output in filter(_is_live_data, node.outputs):
                self._downstream.add(output)
                if beyond[node] == 0 and self._take_in(output):
                    queue_users(output, 0)
                elif beyond[node] < GATE_DEPTH:
                    queue_users(output, beyond[node] + 1)

    def _take_in(self, tensor: Tensor) -> bool:
        """Evaluates a tensor as a part of this step. Returns False if the step ends before it."""
        # A copy and a concatenation are evaluated by the node that reads them.
        if tensor.alias or joined_parts(tensor) != [tensor]:
            return True
        if tensor.node and self._begins_another_step(tensor.node):
            return False
        try:
            self.computed[tensor] = self.value(tensor)
        except Refusal as refusal:
            self.refusals.append(refusal)
            return False
        return True

    def _begins_another_step(self, node: Node) -> bool:
        """Whether a node multiplies this step's output by weights, as the next step or the next layer does."""
        if node.op in PLAIN_PRODUCTS:
            return any(self._is_output(part) for part in joined_parts(node.input(0).origin))
        if node.op in NATIVE_OPS:
            return any(self._is_output(operand) for operand in node.reads)
        return False

    def _is_output(self, tensor: Tensor) -> bool:
        """Whether a tensor has a term that is made of activations alone, as a cell's output has.

        What a cell multiplies by weights within one step is its input, its state or a gated state, which have none.
        """
        found = self.computed.get(tensor.origin)
        if found is None:
            return False
        for product in (*found.true.terms, *found.false.terms):
            if product and all(atom.kind != LEAF for atom in product):
                return True
        return False

    def constant(self, tensor: Tensor) -> Branches | None:
        if tensor in self.landmarks.starts:
            return None
        return super().constant(tensor)

    def is_step(self, position: Dim) -> bool:
        return isinstance(position, int)

    def given(self, tensor: Tensor, consumer: Node | None) -> Branches | None:
        """The value of a step of the mask, or a leaf for a state. None for a tensor that this step computes."""
        if tensor in self._downstream:
            # The step's own tensors are evaluated in order, so an operand without a value lies outside the step.
            if consumer:
                raise Refusal("equation", "a step uses a value that is not part of a cell")
            return None
        if tensor in self.landmarks.flags:
            return self.flag(tensor)
        if consumer and self._is_work_on_state(tensor, consumer):
            return None
        if tensor.rank != 2 or tensor.dtype != self.dtype:
            raise Refusal("shape", "a state is not a matrix of batch by units")
        found = self.leaf(tensor, tensor.dim(1))
        self.states[tensor] = found.true.atoms()[0]
        return found

    def _is_work_on_state(self, tensor: Tensor, consumer: Node) -> bool:
        """Whether a tensor without the input in it is something that this step makes of a state, and no state."""
        if tensor.node is None:
            return False
        is_projection = tensor in self.landmarks.projections
        if tensor.rank != 2:
            return layout.only_moves_unit_axes(tensor) or is_projection
        if is_projection:
            return _is_summand(tensor, consumer) or self._projects_own_state(tensor, consumer)
        if tensor.op != "Mul" or not _is_summand(tensor, consumer):
            return False
        # A state times the mask is the held half of a blend, and a state times a constant is a peephole.
        return any(factor.is_constant or factor.origin in self.landmarks.flags for factor in tensor.node.reads)

    def _projects_own_state(self, projection: Tensor, consumer: Node) -> bool:
        """Whether an `h @ R` that is not summed into a gate still belongs to this step. Else it is a state itself."""
        projections = self.landmarks.projections
        result = consumer.outputs[0]
        if result in projections and consumer.op not in PLAIN_PRODUCTS and result not in self._downstream:
            # The consumer only cuts or shifts the projection, on its way to the gates.
            return True
        # A GRU multiplies a projection by its reset gate, after the gates have used the same state.
        state = projections[projection]
        return state in self.states or state.fill == 0


def _is_live_data(tensor: Tensor) -> bool:
    """Whether a tensor holds floating-point values that are used, and is not just filled with one number."""
    return tensor.dtype in FLOATS and tensor.fill is None and tensor in tensor.scope.live


def _is_summand(tensor: Tensor, consumer: Node) -> bool:
    """Whether a node adds or subtracts the tensor. A Gemm multiplies its first input, and adds only its bias."""
    if consumer.op == "Gemm":
        return consumer.input(0).origin is not tensor
    return consumer.op in GATE_SUMS
