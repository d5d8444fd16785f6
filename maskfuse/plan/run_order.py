"""Tells which recurrences can run together without waiting for each other."""

from __future__ import annotations

from maskfuse.graph.view import Scope, Tensor
from maskfuse.ir.recurrence import Recurrence


class RunOrder:
    """The order of a graph's recurrences, and the last of them that each tensor depends on."""

    def __init__(self, scope: Scope, recurrences: list[Recurrence]) -> None:
        self._index = {recurrence: index for index, recurrence in enumerate(recurrences)}
        # For each tensor, the index of the last recurrence that the tensor depends on, or -1.
        self._last_dependency: dict[Tensor, int] = {}
        for recurrence, index in self._index.items():
            for output in recurrence.outputs:
                self._last_dependency[output.tensor] = index
        for node in scope.nodes:
            inherited = max(map(self._last_dependency_of, node.reads), default=-1)
            for tensor in node.outputs:
                self._last_dependency[tensor] = max(inherited, self._last_dependency_of(tensor))

    def earliest(self, recurrences: list[Recurrence]) -> Recurrence:
        return min(recurrences, key=lambda recurrence: self._index[recurrence])

    def can_start_with(self, recurrence: Recurrence, first: Recurrence) -> bool:
        """Whether the initial states, contexts and weights of `recurrence` are all ready before `first` runs.

        A block runs as a whole, so nothing in a block may wait for something that waits for the block.
        """
        initial_states = [state.tensor for state in recurrence.given_states]
        needed = [*initial_states, *recurrence.cell.reads]
        return all(self._last_dependency_of(tensor) < self._index[first] for tensor in needed)

    def _last_dependency_of(self, tensor: Tensor) -> int:
        return self._last_dependency.get(tensor, -1)
