"""Finds the work that a step does on its own input alone, and describes it as a formula for all steps at once.

Only work that keeps the features of each row in their place is followed: elementwise nodes, embedding lookups, and
cutting or joining columns. Such a node can be copied as it is to a tensor that has an axis of steps as well.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from onnx import TensorProto

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim, Shape
from maskfuse.graph.layout import StepSlice
from maskfuse.graph.operators import ELEMENTWISE
from maskfuse.graph.same_work import operand_key, operation_key
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.match import reads


@dataclass(frozen=True, eq=False, kw_only=True)
class Formula:
    """How to compute a value for all steps. The three subclasses are the three ways."""

    steps_axis: int
    # Whether any node computes something, so that the value is more than a sequence that the graph has already.
    computes: bool
    # Whether the value is made from a mask. Matching wants to see that part of the work inside the step.
    is_from_mask: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Given(Formula):
    """A sequence that the graph has."""

    sequence: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class AsColumn(Formula):
    """A formula with one number for each row and step, with a last axis of size 1 added."""

    numbers: Formula


@dataclass(frozen=True, eq=False, kw_only=True)
class Applied(Formula):
    """A node of one step, applied to other formulas and to constants."""

    node: Node
    operands: tuple[Formula | Tensor, ...]


@dataclass(frozen=True)
class StepOf:
    """One step of a formula. A tensor holds the step with this shape, or with axes of size 1 added."""

    formula: Formula
    position: Dim
    shape: Shape


class StepWork:
    """The tensors of a graph that are computed from one step of some sequences and from constants, and nothing else."""

    def __init__(self, scope: Scope, slice_of: Callable[[Tensor], StepSlice | None], inputs: list[Tensor]) -> None:
        """`slice_of` says which step of which sequence a tensor is, if any. `inputs` are a Scan's steps."""
        self._scope = scope
        self._steps: dict[Tensor, StepOf] = {}
        self._formulas: dict[Hashable, Formula] = {}
        computed = [output for node in scope.live_nodes() for output in node.outputs]
        for tensor in (*inputs, *computed):
            if tensor.is_constant:
                continue
            step = self._step_of(tensor, slice_of(tensor))
            if step:
                self._steps[tensor] = step

    def last_results(self) -> Iterator[tuple[Tensor, StepOf]]:
        """The tensors at which the movable work ends: the graph returns them, or a node that must stay reads them."""
        for tensor, step in self._steps.items():
            if not self._can_move(tensor):
                continue
            all_readers_move = all(self._can_move(user.outputs[0]) for user in tensor.users)
            if tensor in self._scope.outputs or not all_readers_move:
                yield tensor, step

    def _can_move(self, tensor: Tensor) -> bool:
        """Whether the tensor can, and should, be computed for all steps at once."""
        step = self._steps.get(tensor)
        if not step or not tensor.node or len(tensor.node.outputs) != 1:
            return False
        return step.formula.computes and not step.formula.is_from_mask and tensor.shape == step.shape

    def _step_of(self, tensor: Tensor, cut: StepSlice | None) -> StepOf | None:
        """The tensor as one step of a formula, if it is one. `cut` is given if the tensor is a step of a sequence."""
        if tensor.alias:
            return self._steps.get(tensor.alias)
        if cut and cut.sequence.shape and cut.sequence not in self._steps:
            return self._as_held_by(tensor, self._step_of_sequence(cut))
        node = tensor.node
        if node is None or not node.reads or tensor.shape is None:
            return None
        if layout.only_moves_unit_axes(tensor):
            step = self._steps.get(node.input(0))
            return self._as_held_by(tensor, step) if step else None
        if node.op == "Gather":
            return self._lookup(node)
        if _works_on_each_row(node, tensor):
            return self._applied_to_rows(node)
        return None

    def _step_of_sequence(self, cut: StepSlice) -> StepOf:
        """A step that is cut straight from a sequence of the graph."""
        read = reads.read_of(cut)
        is_mask = read is not None and read.kind == "mask"
        formula = Given(sequence=cut.sequence, steps_axis=cut.axis, computes=False, is_from_mask=is_mask)
        shape = (cut.sequence.dim(1 - cut.axis), *cut.sequence.dims[2:])
        return StepOf(self._shared(formula, operand_key(cut.sequence)), cut.position, shape)

    def _as_held_by(self, tensor: Tensor, step: StepOf) -> StepOf:
        """The step as a column, if it has one number for each row and the tensor holds those as a column."""
        if len(step.shape) != 1 or tensor.shape != (*step.shape, 1):
            return step
        numbers = step.formula
        column = AsColumn(
            numbers=numbers, steps_axis=numbers.steps_axis, computes=numbers.computes, is_from_mask=numbers.is_from_mask
        )
        return StepOf(self._shared(column, numbers), step.position, tensor.dims)

    def _lookup(self, gather: Node) -> StepOf | None:
        """The result of a Gather that looks up one step's ids in the rows of a constant table."""
        table = gather.input(0)
        step = self._steps.get(gather.input(1))
        if not step or not table.is_constant or table.rank != 2 or gather.attributes.get("axis", 0) != 0:
            return None
        ids = step.formula
        if len(step.shape) == 2:
            if not isinstance(ids, AsColumn):
                return None
            ids = ids.numbers
        formula = self._applied(gather, [table.origin, ids], ids.steps_axis, is_from_mask=False)
        return StepOf(formula, step.position, (step.shape[0], table.dim(1)))

    def _applied_to_rows(self, node: Node) -> StepOf | None:
        """The result of a node that works on each row, if it reads only constants and values of one step."""
        result = node.outputs[0]
        # The other inputs of a Slice are its bounds.
        inputs = node.inputs[:1] if node.op == "Slice" else node.inputs
        steps: list[StepOf] = []
        operands: list[Formula | Tensor] = []
        is_from_mask = False
        for tensor in inputs:
            if tensor is None:
                return None
            step = self._steps.get(tensor)
            if step and tensor.shape == step.shape and tensor.rank == result.rank:
                steps.append(step)
                operands.append(step.formula)
                is_from_mask |= step.formula.is_from_mask or tensor.dtype == TensorProto.BOOL
            elif _is_same_for_each_row(tensor, result):
                operands.append(tensor.origin)
            else:
                return None
        places = {(step.position, step.formula.steps_axis) for step in steps}
        if result.shape is None or len(places) != 1:
            return None
        position, steps_axis = places.pop()
        return StepOf(self._applied(node, operands, steps_axis, is_from_mask), position, result.shape)

    def _applied(self, node: Node, operands: list[Formula | Tensor], steps_axis: int, is_from_mask: bool) -> Formula:
        """The formula that applies a node to the operands."""
        formula = Applied(
            node=node, operands=tuple(operands), steps_axis=steps_axis, computes=True, is_from_mask=is_from_mask
        )
        columns = column_range(node) if node.op == "Slice" else None
        keys = [operand_key(operand) if isinstance(operand, Tensor) else operand for operand in operands]
        return self._shared(formula, (operation_key(node), columns, *keys))

    def _shared(self, formula: Formula, contents: Hashable) -> Formula:
        """The first formula that was made with these contents. So all steps that do the same work have one formula."""
        key = (type(formula).__name__, formula.steps_axis, contents)
        return self._formulas.setdefault(key, formula)


def column_range(cut: Node) -> tuple[int, int]:
    """The start and the end of the columns that a Slice takes from a matrix."""
    result = cut.outputs[0]
    start = 0
    if matrix_and_start := layout.column_cut_of(result):
        _, start = matrix_and_start
    return start, start + result.fixed_shape[-1]


def _works_on_each_row(node: Node, result: Tensor) -> bool:
    """Whether a node is elementwise, cuts columns from a matrix, or lays computed matrices side by side."""
    if node.op in ELEMENTWISE:
        return True
    if node.op == "Slice":
        return layout.column_cut_of(result) is not None
    joins_columns = layout.joined_parts(result) != [result]
    return joins_columns and not any(part.is_constant for part in node.reads)


def _is_same_for_each_row(operand: Tensor, result: Tensor) -> bool:
    """Whether an operand is a constant that is one number, or one number for each feature of the result."""
    if operand.value is None:
        return False
    if operand.size == 1:
        return True
    # A result of rank 1 has no features: its one axis is the rows.
    return result.rank != 1 and operand.size == operand.value.shape[-1]
