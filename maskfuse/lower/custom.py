"""One step of a custom cell: the source's own nodes, without the blends, for any number of rows.

x --> [ what depends on the input alone ] --> prepared --> [ the rest ] --> new states
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import TensorProto

from maskfuse.graph.axes import operands_of
from maskfuse.graph.builder import Builder
from maskfuse.graph.labels import BATCH
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.view import SMALL, Node, Tensor
from maskfuse.ir.recurrence import CustomCell
from maskfuse.lower.native import States


def input_work(cell: CustomCell) -> list[Tensor]:
    """The last tensors that come of the input alone and have its rows along their first axis."""
    given = [cell.x, *cell.contexts, *filter(None, cell.states)]
    of_input, last = {cell.x}, dict[Tensor, None]()
    # Tensors of one value that come of nothing given. They are written anew, for any number of rows.
    fills = set[Tensor]()
    for node in cell.step.parts(cell.updates, given)[0]:
        reads = [cell.step.resolved(tensor) for tensor in operands_of(node).values()]
        rows = [tensor for tensor in reads if cell.step.tracker.labelled(tensor) and tensor not in fills]
        layouts = (cell.step.tracker.labelled(tensor) for tensor in node.outputs)
        # A Split is cheaper in the step than a lookup for each of its parts.
        is_alone = len(node.outputs) == 1 and bool(rows) and of_input.issuperset(rows)
        if is_alone and all(layout and layout.axes[0] == (BATCH,) for layout in layouts):
            of_input.update(node.outputs)
        elif node.outputs[0].fill is not None and not rows:
            fills.update(node.outputs)
        else:
            last |= dict.fromkeys(tensor for tensor in rows if tensor in of_input)
    return list(last | dict.fromkeys(t for t in map(cell.step.resolved, cell.updates) if t in of_input))


def prepared(builder: Builder, cell: CustomCell, rows: str, count: str = "", uses_gemm: bool = False) -> list[str]:
    """The input work for a matrix with any number of steps as its rows. `count` is that number, if it is at hand."""
    sizes = {BATCH.name: count or builder.axis_size(rows, 0)}
    speller = (_WithGemm if uses_gemm else Respeller)(cell.step.tracker, builder, sizes, {cell.x: rows})
    pairs = zip(work := input_work(cell), cell.step.write(speller, work), strict=True)
    # ONNX Runtime 1.18 aborts on a Conv whose only reader is inside a Loop.
    return [builder.op("Reshape", name, [0] * (t.rank or 0)) if (t.rank or 0) > 2 else name for t, name in pairs]


def advance(
    builder: Builder,
    cell: CustomCell,
    given: Mapping[Tensor, str],
    states: Sequence[str],
    rows: int | str,
    uses_gemm: bool = False,
) -> States:
    """`given` has the contexts, and the input or the work on it."""
    names = {**given, **{tensor: name for tensor, name in zip(cell.states, states, strict=True) if tensor}}
    speller = (_WithGemm if uses_gemm else Respeller)(cell.step.tracker, builder, {BATCH.name: rows}, names)
    return tuple(cell.step.write(speller, cell.updates))


class _WithGemm(Respeller):
    """Adds into a product, which spares a pass over the gates. ONNX Runtime does so only where it knows the sizes."""

    def respelled(self, node: Node) -> list[str] | None:
        if node.op == "Gemm" and node.attributes.get("transB") and not node.input(1).varies:
            # `quantize_dynamic` breaks a graph whose branches each transpose one matrix.
            rows, matrix, *bias = map(self.name_of, node.reads)
            settings = {**node.attributes, "transB": 0}
            return [self.builder.op("Gemm", rows, self.builder.swap(matrix, 2), *bias, **settings)]
        terms = [tensor.origin for tensor in node.reads] if node.op == "Add" else []
        for product, other in (terms[::-1], terms) if terms else ():
            if product.node and product.op == "MatMul" and self._can_join(product, other, *product.node.reads):
                return [self.builder.op("Gemm", *map(self.name_of, (*product.node.reads, other)))]
        return super().respelled(node)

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
    _, constants = cell.step.parts(cell.updates, [cell.x, *cell.contexts, *filter(None, cell.states)])
    copies = [tensor for tensor in constants if packs and tensor.rank == 2 and (tensor.size or 0) > SMALL]
    return {t: builder.op("Reshape", t, [0, -1]) if t in copies else builder.name(t) for t in constants}
