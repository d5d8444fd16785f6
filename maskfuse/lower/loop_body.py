"""Writes a Loop that runs a given number of times.

carry(initial) --> [ body: before ... update(before, after), stack(value) ] --> final(before), the stacked values
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from maskfuse.graph.builder import Builder, Operand


class LoopBody:
    """The loop's outputs have their names at once, so the outer builder may read them before the loop is closed."""

    def __init__(self, outer: Builder, dtype: int) -> None:
        self.outer, self.builder, self.dtype = outer, outer.nested(), dtype
        self.step = outer.names.tensor()
        self._initial: dict[str, str] = {}
        self._after: dict[str, str] = {}
        self._final: dict[str, str] = {}
        self._stacked: dict[str, str] = {}

    def carry(self, initial: str) -> str:
        """A matrix that passes from step to step. Returns its name at the start of a step."""
        before = self.outer.names.tensor()
        self._initial[before], self._final[before] = initial, self.outer.names.tensor()
        return before

    def update(self, before: str, after: str) -> None:
        self._after[before] = after

    def final(self, before: str) -> str:
        return self._final[before]

    def stack(self, value: str) -> str:
        """The matrix of every step, along a new first axis."""
        return self._stacked.setdefault(value, self.outer.names.tensor())

    def close(self, trips: str, layer: str) -> None:
        step = helper.make_tensor_value_info(self.step, TensorProto.INT64, [])
        goes_on = helper.make_tensor_value_info(self.outer.names.tensor(), TensorProto.BOOL, [])
        results = [*(self._after[before] for before in self._initial), *self._stacked]
        inputs, outputs = (
            [helper.make_tensor_value_info(name, self.dtype, [None, None]) for name in names]
            for names in (self._initial, results)
        )
        body = self.builder.graph([step, goes_on, *inputs], [goes_on, *outputs])
        # The condition is optional, but ONNX Runtime's symbolic shape inference fails without it.
        given: list[Operand] = [trips, np.array(True), *self._initial.values()]
        self.outer.node("Loop", given, len(results), layer, body=body)
        self.outer.nodes[-1].output[:] = [*self._final.values(), *self._stacked.values()]
