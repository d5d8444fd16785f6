"""One step of a custom cell: the source's own nodes, without the blends, for any number of rows.

x --> [ what depends on the input alone ] --> input work --> [ the rest ] --> new states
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
from maskfuse.lower.states import States


def may_raise(cell: CustomCell) -> bool:
    """Whether the values in a row can make the step fail, as an index can.

    Such a cell must be told which rows are at a valid step, so none of its work can be done before the steps.
    """
    nodes, _ = _nodes_and_constants(cell)
    return any(checked_operand(node) for node in nodes)


def _nodes_and_constants(cell: CustomCell) -> tuple[list[Node], list[Tensor]]:
    """The nodes that make the new states of the input, the contexts and the old states, and the constants they read."""
    states = [state for state in cell.states if state]
    return cell.step.parts(cell.updates, [cell.x, *cell.contexts, *states])


def input_work(cell: CustomCell) -> list[Tensor]:
    """The tensors that can be computed from the input alone for all steps at once, and that the rest of a step reads.

    Each has the rows of the batch along its first axis. The list may hold the input itself.
    """
    step = cell.step
    of_input = {cell.x}
    # Tensors that hold one value throughout, whatever the step is given. They are written anew for any number of rows.
    fills: set[Tensor] = set()
    read_by_the_rest = []
    nodes, _ = _nodes_and_constants(cell)
    for node in nodes:
        operands = [step.resolved(tensor) for tensor in operands_of(node).values()]
        with_rows = [tensor for tensor in operands if step.tracker.labelled(tensor) and tensor not in fills]
        if with_rows and of_input.issuperset(with_rows) and _can_precede_steps(cell, node):
            of_input.update(node.outputs)
        elif not with_rows and node.outputs[0].fill is not None:
            fills.update(node.outputs)
        else:
            read_by_the_rest.extend(with_rows)
    read_by_the_rest.extend(step.resolved(update) for update in cell.updates)
    return [tensor for tensor in dict.fromkeys(read_by_the_rest) if tensor in of_input]


def _can_precede_steps(cell: CustomCell, node: Node) -> bool:
    """Whether a node that reads only the input can run once for all steps, with each step taking its rows of that."""
    # A Split is cheaper in the step than a lookup for each of its parts.
    if len(node.outputs) != 1:
        return False
    result = node.outputs[0]
    layout = cell.step.tracker.labelled(result)
    if not layout or layout.axes[0] != (BATCH,):
        return False
    # A size that only shows at run time is measured on its tensor, so that tensor stays in the step.
    return not cell.step.tracker.unknowns_in(result.dims[1:])


def write_input_work(
    builder: Builder, cell: CustomCell, rows: str, count: str = "", uses_gemm: bool = False
) -> list[str]:
    """Writes the tensors of `input_work` for the matrix `rows`, which has the features of one step in each row.

    `count` is the number of those rows, if the caller has it at hand.
    """
    sizes = {BATCH.name: count or builder.axis_size(rows, 0)}
    speller = _StepSpeller(cell.step.tracker, builder, sizes, {cell.x: rows}, uses_gemm=uses_gemm)
    work = input_work(cell)
    results = []
    for tensor, name in zip(work, cell.step.write(speller, work), strict=True):
        rank = tensor.rank or 0
        # ONNX Runtime 1.18 aborts on a Conv whose only reader is inside a Loop. This Reshape changes nothing.
        results.append(builder.op("Reshape", name, [0] * rank) if rank > 2 else name)
    return results


def write_step(
    builder: Builder,
    cell: CustomCell,
    given: Mapping[Tensor, str],
    states: Sequence[str],
    rows: int | str,
    uses_gemm: bool = False,
    is_valid: str = "",
) -> States:
    """Copies the cell's nodes for one step of `rows` rows, and returns the states after the step.

    `given` names the step's input or the input work, and the contexts if their rows are not as the source has them.
    `is_valid` has a flag for each row, or one for all. The step cannot fail on a row whose flag is false.
    """
    names = dict(given)
    for context in cell.contexts:
        if context not in names:
            names[context] = builder.name(context)
    for tensor, name in zip(cell.states, states, strict=True):
        if tensor:
            names[tensor] = name
    sizes = {BATCH.name: rows}
    speller = _StepSpeller(cell.step.tracker, builder, sizes, names, uses_gemm=uses_gemm, is_valid=is_valid)
    return tuple(cell.step.write(speller, cell.updates))


@dataclass(kw_only=True)
class _StepSpeller(Respeller):
    """Copies the nodes of a step, and writes a few of them in a safer or a faster form."""

    uses_gemm: bool
    is_valid: str = ""

    def respelled(self, node: Node) -> list[str] | None:
        return self._with_harmless_filler(node) or self._as_gemm(node) or super().respelled(node)

    def _with_harmless_filler(self, node: Node) -> list[str] | None:
        """Copies a node that can fail on an index or a divisor, with a harmless one in each row that is not valid.

        The valid rows can still fail, as in the source. Returns None for a node that needs no such care.
        """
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
        # An axis of the tensor joins several factors, so the flags are expanded in full and joined in the same way.
        sizes = builder.concat([self.size((factor,)) for factor in factors], 0)
        return self.reshaped(builder.op("Expand", flags, sizes), tensor)

    def _as_gemm(self, node: Node) -> list[str] | None:
        """Writes the node as a Gemm that transposes nothing, if it can be one. Returns None otherwise."""
        if not self.uses_gemm:
            return None
        if node.op == "Gemm" and node.attributes.get("transB") and not node.input(1).varies:
            return [self._gemm_of_transposed_matrix(node)]
        if node.op == "Add":
            return self._sum_as_gemm(node)
        return None

    def _gemm_of_transposed_matrix(self, gemm: Node) -> str:
        """Copies a Gemm that has `transB`, with a Transpose of the matrix in place of that attribute.

        `quantize_dynamic` breaks a graph whose branches each transpose one matrix by the attribute.
        """
        rows, matrix, *bias = [self.name_of(tensor) for tensor in gemm.reads]
        settings = {**gemm.attributes, "transB": 0}
        return self.builder.op("Gemm", rows, self.builder.swap(matrix, 2), *bias, **settings)

    def _sum_as_gemm(self, add: Node) -> list[str] | None:
        """Writes `MatMul(rows, matrix) + addend` as one Gemm, which spares a pass over the gates. None for other sums.

        ONNX Runtime does so itself only if it knows the sizes.
        """
        left, right = [tensor.origin for tensor in add.reads]
        for product, addend in ((right, left), (left, right)):
            matmul = product.node
            if matmul and matmul.op == "MatMul" and self._fits_gemm(matmul, addend):
                operands = [self.name_of(tensor) for tensor in (*matmul.reads, addend)]
                return [self.builder.op("Gemm", *operands)]
        return None

    def _fits_gemm(self, matmul: Node, addend: Tensor) -> bool:
        """Whether one Gemm can stand for a MatMul and for the Add of `addend` to the MatMul's result."""
        rows, matrix = matmul.reads
        product = matmul.outputs[0]
        is_dense_layer = matrix.is_constant and rows.rank == 2 and matrix.rank == 2
        if not is_dense_layer or product.dtype != TensorProto.FLOAT:
            return False
        if len(product.users) != 1 or rows not in self.names:
            return False
        is_bias = addend.is_constant and addend.rank == 1
        if not is_bias and self.tracker.layout(addend).axes != self.tracker.layout(product).axes:
            return False
        return self.tracker.width(addend) == self.tracker.width(product)


def store_constants(builder: Builder, cell: CustomCell, packs: bool = False) -> dict[Tensor, str]:
    """Makes the constants that the cell's step reads available to `builder`, and names each of them.

    With `packs`, each large matrix passes a Reshape, which folds into a copy in the builder's graph. ONNX Runtime
    packs a matrix beforehand only if it is stored at most one graph further out.
    """
    _, constants = _nodes_and_constants(cell)
    names = {}
    for tensor in constants:
        is_large_matrix = tensor.dtype in FLOATS and tensor.rank == 2 and (tensor.size or 0) > SMALL
        if packs and is_large_matrix:
            names[tensor] = builder.op("Reshape", tensor, [0, -1])
        else:
            names[tensor] = builder.name(tensor)
    return names
