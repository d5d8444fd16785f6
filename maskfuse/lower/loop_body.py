"""Writes a Loop that runs a given number of times.

carry(initial) --> [ body: before ... update(before, after), stack(value) ] --> final[before], stacked[value]
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from maskfuse.graph.builder import Builder, Operand


class LoopBody:
    def __init__(self, outer: Builder, dtype: int) -> None:
        self.outer, self.builder, self.dtype = outer, outer.nested(), dtype
        self.step = outer.names.tensor()
        self._initial: dict[str, str] = {}
        self._after: dict[str, str] = {}
        # These are filled when the loop is closed.
        self.final: dict[str, str] = {}
        self.stacked: dict[str, str] = {}

    def carry(self, initial: str) -> str:
        """A matrix that passes from step to step. Returns its name at the start of a step."""
        before = self.outer.names.tensor()
        self._initial[before] = initial
        return before

    def update(self, before: str, after: str) -> None:
        self._after[before] = after

    def stack(self, value: str) -> None:
        self.stacked[value] = ""

    def close(self, trips: str, layer: str) -> None:
        step = helper.make_tensor_value_info(self.step, TensorProto.INT64, [])
        goes_on = helper.make_tensor_value_info(self.outer.names.tensor(), TensorProto.BOOL, [])
        results = [*(self._after[before] for before in self._initial), *self.stacked]
        inputs, outputs = (
            [helper.make_tensor_value_info(name, self.dtype, [None, None]) for name in names]
            for names in (self._initial, results)
        )
        body = self.builder.graph([step, goes_on, *inputs], [goes_on, *outputs])
        # The condition is optional, but ONNX Runtime's symbolic shape inference fails without it.
        given: list[Operand] = [trips, np.array(True), *self._initial.values()]
        made = self.outer.node("Loop", given, len(results), layer, body=body)
        self.final = dict(zip(self._initial, made, strict=False))
        self.stacked = dict(zip(self.stacked, made[len(self._initial) :], strict=True))
