"""Moves work that each step does on its own input in front of the layer, where it is done once for all steps.

    Gather(table, ids[:, t])            becomes        Gather(table, ids)[:, t]
    (x[:, t] - mean) / std                             ((x - mean) / std)[:, t]
    ids[:, t] > 0                                      (ids > 0)[:, t]

The operators and their order stay the same, and so does the rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

from onnx import TensorProto

from maskfuse.graph import layout
from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.dims import Dim, Shape, split_on
from maskfuse.graph.layout import StepSlice
from maskfuse.graph.loops import is_inside
from maskfuse.graph.operators import ELEMENTWISE
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node, Scope, Tensor
from maskfuse.match import reads
from maskfuse.match.loop_cells import is_step_of, step_slice_in
from maskfuse.prepare.loops import LoopDraft

# Tracing repeats a small constant at every step. Larger ones are shared.
_COMPARED_BY_VALUE = 4096


@dataclass(frozen=True, eq=False)
class _Formula:
    """How to compute something for all steps: a node applied to operands, or, without a node, a sequence itself.

    Without a node and with a formula as its operand, it gives that a last axis of size 1.
    """

    node: Node | None
    operands: tuple[_Formula | Tensor, ...]
    axis: int
    # Whether it does any work, and whether it is made from a mask. Matching wants to see that part inside the step.
    computes: bool
    of_mask: bool


@dataclass(frozen=True)
class _StepOf:
    """One step of a formula. A tensor holds it with this shape, or with axes of size 1 added."""

    formula: _Formula
    position: Dim
    shape: Shape


class _Steps:
    """The tensors of a graph that are functions of one step of some sequences, and of constants."""

    def __init__(self, scope: Scope, slice_of: Callable[[Tensor], StepSlice | None], given: list[Tensor]) -> None:
        self.scope = scope
        self.steps: dict[Tensor, _StepOf] = {}
        self._formulas: dict[Hashable, _Formula] = {}
        for tensor in (*given, *(output for node in scope.live_nodes() for output in node.outputs)):
            if not tensor.is_constant and (step := self._step(tensor, slice_of(tensor))):
                self.steps[tensor] = step

    def hoistable(self) -> Iterator[tuple[Tensor, _StepOf]]:
        """The last tensors of that work, which the cell reads."""
        for tensor, step in self.steps.items():
            results = (user.outputs[0] for user in tensor.users)
            is_last = tensor in self.scope.outputs or not all(map(self._can_move, results))
            if self._can_move(tensor) and is_last:
                yield tensor, step

    def _can_move(self, tensor: Tensor) -> bool:
        step = self.steps.get(tensor)
        node = tensor.node
        if not step or not node or len(node.outputs) != 1:
            return False
        return step.formula.computes and not step.formula.of_mask and tensor.shape == step.shape

    def _step(self, tensor: Tensor, step_slice: StepSlice | None) -> _StepOf | None:
        node = tensor.node
        if tensor.alias:
            return self.steps.get(tensor.alias)
        if step_slice and (shape := step_slice.sequence.shape) and step_slice.sequence not in self.steps:
            read = reads.read_of(step_slice)
            of_mask = read is not None and read.kind == "mask"
            formula = _Formula(None, (step_slice.sequence,), step_slice.axis, computes=False, of_mask=of_mask)
            step = _StepOf(self._shared(formula), step_slice.position, (shape[1 - step_slice.axis], *shape[2:]))
            return self._as_column(tensor, step)
        if node is None or not node.reads or tensor.shape is None:
            return None
        if layout.only_moves_unit_axes(tensor):
            moved = self.steps.get(node.input(0))
            return moved and self._as_column(tensor, moved)
        if node.op == "Gather":
            return self._lookup(node)
        is_joining = layout.joined_parts(tensor) != [tensor] and not any(read.is_constant for read in node.reads)
        is_cutting = node.op == "Slice" and layout.column_cut_of(tensor)
        return self._pointwise(node) if node.op in ELEMENTWISE or is_joining or is_cutting else None

    def _as_column(self, tensor: Tensor, step: _StepOf) -> _StepOf:
        """One number for each row may be held as a vector or as a column."""
        formula = step.formula
        if len(step.shape) == 1 and tensor.shape == (*step.shape, 1):
            return _StepOf(self._shared(replace(formula, node=None, operands=(formula,))), step.position, tensor.shape)
        return step

    def _lookup(self, node: Node) -> _StepOf | None:
        table = node.input(0)
        step = self.steps.get(node.input(1))
        if not step or not table.is_constant or not table.shape or table.rank != 2 or node.attributes.get("axis", 0):
            return None
        ids = step.formula
        if len(step.shape) == 2:
            if ids.node or not isinstance(ids.operands[0], _Formula):
                return None
            ids = ids.operands[0]
        formula = _Formula(node, (table.origin, ids), ids.axis, computes=True, of_mask=False)
        return _StepOf(self._shared(formula), step.position, (step.shape[0], table.shape[1]))

    def _pointwise(self, node: Node) -> _StepOf | None:
        result, steps = node.outputs[0], []
        operands: list[_Formula | Tensor] = []
        of_mask = False
        for tensor in node.inputs[: 1 if node.op == "Slice" else None]:
            step = tensor and self.steps.get(tensor)
            if tensor and step and tensor.shape == step.shape and tensor.rank == result.rank:
                steps.append(step)
                operands.append(step.formula)
                of_mask |= step.formula.of_mask or tensor.dtype == TensorProto.BOOL
            elif tensor and tensor.value is not None and tensor.size == (tensor.value.shape[-1:] or (1,))[0]:
                # A constant must be the same for every row, and a step of rank 1 has nothing but rows.
                if result.rank == 1 and tensor.size != 1:
                    return None
                operands.append(tensor.origin)
            else:
                return None
        if result.shape is None or len({(step.position, step.formula.axis) for step in steps}) != 1:
            return None
        formula = _Formula(node, tuple(operands), steps[0].formula.axis, computes=True, of_mask=of_mask)
        return _StepOf(self._shared(formula), steps[0].position, result.shape)

    def _shared(self, formula: _Formula) -> _Formula:
        """Equal formulas are one object, whichever step they were found in."""
        node = formula.node
        operator = node and (node.op, *(attribute.SerializeToString() for attribute in node.proto.attribute))
        columns = node and node.op == "Slice" and _columns(node)
        return self._formulas.setdefault((operator, columns, formula.axis, *map(_identity, formula.operands)), formula)


def _columns(cut: Node) -> tuple[int, int]:
    start = (layout.column_cut_of(cut.outputs[0]) or (None, 0))[1]
    return start, start + cut.outputs[0].fixed_shape[-1]


def _identity(operand: _Formula | Tensor) -> Hashable:
    if isinstance(operand, Tensor) and (operand.size or 0) <= _COMPARED_BY_VALUE and operand.value is not None:
        return operand.dtype, operand.shape, operand.value.tobytes()
    return operand


class _Sequences:
    """Writes formulas for `count` steps from `first` on."""

    def __init__(self, builder: Builder, first: Dim, count: Dim) -> None:
        self.builder, self.first, self.count = builder, first, count
        self._written: dict[_Formula, str] = {}

    def name_of(self, formula: _Formula) -> str:
        pending = [formula]
        while pending:
            current = pending.pop()
            if current in self._written:
                continue
            operands = [operand for operand in current.operands if isinstance(operand, _Formula)]
            if missing := [operand for operand in operands if operand not in self._written]:
                pending += [current, *reversed(missing)]
            else:
                self._written[current] = self._write(current)
        return self._written[formula]

    def _write(self, formula: _Formula) -> str:
        node, source = formula.node, formula.operands[0]
        if node is None and isinstance(source, Tensor):
            return self.builder.window(source, formula.axis, self.first, self.count)
        operands: list[Operand] = [o if isinstance(o, Tensor) else self._written[o] for o in formula.operands]
        if node is None:
            return self.builder.unsqueeze(operands[0], 2)
        if node.op == "Slice":
            start, end = _columns(node)
            return self.builder.slice(operands[0], [start], [end], [2])
        return self.builder.concat(operands, 2) if node.op == "Concat" else self.builder.copy(node, operands)[0]


def hoist_from_loop(patch: Patch, node: Node, loop: Loop) -> None:
    def slice_of(tensor: Tensor) -> StepSlice | None:
        cut = step_slice_in(loop, tensor)
        is_outside = cut and cut.sequence.scope is not loop.body
        return cut if cut and is_outside and is_step_of(loop, cut.position) else None

    if loop.trips is None:
        return
    draft = LoopDraft(patch, node, loop)
    windows = dict[Dim, _Sequences]()
    for tensor, step in _Steps(loop.body, slice_of, [entry.slice for entry in loop.scanned]).hoistable():
        stride, start = split_on(step.position, loop.iteration)
        first = start if stride == 1 else start - (loop.trips - 1)
        if not is_inside(first, loop.body):
            sequences = windows.setdefault(first, _Sequences(patch.builder, first, loop.trips))
            whole = sequences.name_of(step.formula)
            draft.body.define(tensor, draft.step_of(whole, tensor.dtype, tensor.rank, step.formula.axis, stride == -1))
    draft.commit()


def hoist_from_unrolled_steps(patch: Patch) -> None:
    def slice_of(tensor: Tensor) -> StepSlice | None:
        cut = layout.step_slice_of(tensor)
        return cut if cut and isinstance(cut.position, int) else None

    places: dict[_Formula, list[tuple[Node, int]]] = {}
    for tensor, step in _Steps(patch.scope, slice_of, []).hoistable():
        if tensor.node and isinstance(step.position, int):
            places.setdefault(step.formula, []).append((tensor.node, step.position))
    builder = patch.builder
    windows = dict[tuple[int, int], _Sequences]()
    for formula, found in places.items():
        positions = {position for _, position in found}
        first = min(positions)
        count = len(positions)
        if count > 1 and max(positions) == first + count - 1:
            whole = windows.setdefault((first, count), _Sequences(builder, first, count)).name_of(formula)
            for node, position in found:
                patch.define(node.outputs[0], builder.op("Gather", whole, position - first, axis=formula.axis))
