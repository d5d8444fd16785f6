"""One step of a custom cell: the source's own nodes, without the blends, for any number of rows.

x --> [ what depends on the input alone ] --> prepared --> [ the rest ] --> new states
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from maskfuse.graph.axes import operands_of
from maskfuse.graph.builder import Builder
from maskfuse.graph.checked_operands import checked_operand
from maskfuse.graph.labels import BATCH
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.view import SMALL, Node, Tensor
from maskfuse.ir.recurrence import CustomCell
from maskfuse.lower.native import States


def may_raise(cell: CustomCell) -> bool:
    """Whether the values in a row can make the step fail, as an index can.

    Such a cell must be told which rows are at a valid step, so none of its work can be done before the steps.
    """
    nodes, _ = cell.step.parts(cell.updates, _given_tensors(cell))
    return any(map(checked_operand, nodes))


def _given_tensors(cell: CustomCell) -> list[Tensor]:
    return [cell.x, *cell.contexts, *filter(None, cell.states)]


def input_work(cell: CustomCell) -> list[Tensor]:
    """The last tensors that come of the input alone and have its rows along their first axis."""
    of_input = {cell.x}
    last: dict[Tensor, None] = {}
    # Tensors of one value that come of nothing given. They are written anew, for any number of rows.
    fills = set[Tensor]()
    for node in cell.step.parts(cell.updates, _given_tensors(cell))[0]:
        reads = [cell.step.resolved(tensor) for tensor in operands_of(node).values()]
        rows = [tensor for tensor in reads if cell.step.tracker.labelled(tensor) and tensor not in fills]
        if rows and of_input.issuperset(rows) and _can_precede_steps(cell, node):
            of_input.update(node.outputs)
        elif node.outputs[0].fill is not None and not rows:
            fills.update(node.outputs)
        else:
            last |= dict.fromkeys(tensor for tensor in rows if tensor in of_input)
    updates = map(cell.step.resolved, cell.updates)
    return list(last | dict.fromkeys(tensor for tensor in updates if tensor in of_input))


def _can_precede_steps(cell: CustomCell, node: Node) -> bool:
    """For a node that reads only the input: whether its result for all steps can be cut into those for each."""
    # A Split is cheaper in the step than a lookup for each of its parts.
    if len(node.outputs) != 1:
        return False
    result = node.outputs[0]
    layout = cell.step.tracker.labelled(result)
    if not layout or layout.axes[0] != (BATCH,):
        return False
    # A size that only shows at run time is measured on its tensor, so that tensor stays in the step.
    return not cell.step.tracker.unknowns_in((result.shape or ())[1:])


def prepared(builder: Builder, cell: CustomCell, rows: str, count: str = "", uses_gemm: bool = False) -> list[str]:
    """The input work for a matrix with any number of steps as its rows. `count` is that number, if it is at hand."""
    sizes = {BATCH.name: count or builder.axis_size(rows, 0)}
    speller = _StepSpeller(cell.step.tracker, builder, sizes, {cell.x: rows}, uses_gemm=uses_gemm)
    work = input_work(cell)
    pairs = zip(work, cell.step.write(speller, work), strict=True)
    # ONNX Runtime 1.18 aborts on a Conv whose only reader is inside a Loop.
    return [builder.op("Reshape", name, [0] * (t.rank or 0)) if (t.rank or 0) > 2 else name for t, name in pairs]


def advance(
    builder: Builder,
    cell: CustomCell,
    given: Mapping[Tensor, str],
    states: Sequence[str],
    rows: int | str,
    uses_gemm: bool = False,
    is_valid: str = "",
) -> States:
    """`given` has the input or the work on it, and the contexts if their rows are not as the source has them.

    `is_valid` has a flag for each row, or one for all. The step cannot fail on a row whose flag is false.
    """
    names = dict(given)
    for context in cell.contexts:
        if context not in names:
            names[context] = builder.name(context)
    for tensor, name in zip(cell.states, states, strict=True):
        if tensor:
            names[tensor] = name
    speller = _StepSpeller(
        cell.step.tracker, builder, {BATCH.name: rows}, names, uses_gemm=uses_gemm, is_valid=is_valid
    )
    return tuple(cell.step.write(speller, cell.updates))


@dataclass(kw_only=True)
class _StepSpeller(Respeller):
    uses_gemm: bool
    is_valid: str = ""

    def respelled(self, node: Node) -> list[str] | None:
        return self._with_harmless_filler(node) or self._as_gemm(node) or super().respelled(node)

    def _with_harmless_filler(self, node: Node) -> list[str] | None:
        """A copy whose indices or divisors are harmless in the rows that are not valid. The others can still fail."""
        checked = checked_operand(node)
        if not self.is_valid or not checked:
            return None
        operand = node.input(checked.position)
        if not self.tracker.labelled(operand):
            return None
        builder = self.builder
        # ONNX Runtime has no Where for most other types of integers.
        wide = builder.cast(self.name_of(operand), TensorProto.INT64)
        harmless = builder.op("Where", self._flags_for(operand), wide, checked.harmless)
        if operand.dtype:
            harmless = builder.cast(harmless, operand.dtype)
        # The copy is written as any other, with the harmless operand in place of its own.
        speller = Respeller(self.tracker, builder, self.sizes, self.names | {operand: harmless})
        speller.write(node)
        return [speller.names[output] for output in node.outputs]

    def _flags_for(self, tensor: Tensor) -> str:
        """`is_valid`, shaped so that it broadcasts to a tensor that has the rows along any axis."""
        builder = self.builder
        axes = self.axes(tensor)
        factors = [factor for axis in axes for factor in axis]
        flags = builder.op("Reshape", self.is_valid, [-1 if factor == BATCH else 1 for factor in factors])
        if all(len(axis) == 1 for axis in axes):
            return flags
        sizes = builder.concat([self.size((factor,)) for factor in factors], 0)
        return self.reshaped(builder.op("Expand", flags, sizes), tensor)

    def _as_gemm(self, node: Node) -> list[str] | None:
        """Adds into a product, which spares a pass over the gates. ONNX Runtime does so only if it knows the sizes."""
        if not self.uses_gemm:
            return None
        if node.op == "Gemm" and node.attributes.get("transB") and not node.input(1).varies:
            # `quantize_dynamic` breaks a graph whose branches each transpose one matrix.
            rows, matrix, *bias = map(self.name_of, node.reads)
            settings = {**node.attributes, "transB": 0}
            return [self.builder.op("Gemm", rows, self.builder.swap(matrix, 2), *bias, **settings)]
        if node.op != "Add":
            return None
        left, right = (tensor.origin for tensor in node.reads)
        for product, other in ((right, left), (left, right)):
            if product.node and product.op == "MatMul" and self._can_join(product, other, *product.node.reads):
                return [self.builder.op("Gemm", *map(self.name_of, (*product.node.reads, other)))]
        return None

    def _can_join(self, product: Tensor, other: Tensor, rows: Tensor, matrix: Tensor) -> bool:
        is_plain = matrix.is_constant and rows.rank == matrix.rank == 2 and product.dtype == TensorProto.FLOAT
        if not is_plain or len(product.users) != 1 or rows not in self.names:
            return False
        is_bias = other.is_constant and other.rank == 1
        has_its_rows = is_bias or self.tracker.layout(other).axes == self.tracker.layout(product).axes
        return has_its_rows and self.tracker.width(other) == self.tracker.width(product)


def store_constants(builder: Builder, cell: CustomCell, packs: bool = False) -> dict[Tensor, str]:
    """The constants that the source computes inside its loop, stored where this builder writes.

    ONNX Runtime packs a matrix beforehand only if it is at most one graph further out. A Reshape folds into a copy.
    """
    _, constants = cell.step.parts(cell.updates, _given_tensors(cell))
    stored = {}
    for tensor in constants:
        is_matrix = tensor.dtype in FLOATS and tensor.rank == 2 and (tensor.size or 0) > SMALL
        stored[tensor] = builder.op("Reshape", tensor, [0, -1]) if packs and is_matrix else builder.name(tensor)
    return stored
