"""Checks one rewrite by itself: the nodes that it replaces beside its own, with the mask fed directly.

That covers every mask even where the model's own inputs are hard to guess, or the rest of it cannot be run.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from maskfuse.graph.builder import Builder, Names
from maskfuse.graph.dims import Dim, Symbol, evaluate, symbols_in
from maskfuse.graph.protos import Array, copy_without, in_order, numpy_type, set_opset
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import LengthMask, Mask, StepMask
from maskfuse.options import Options
from maskfuse.parity import padding
from maskfuse.parity.compare import compare, not_run
from maskfuse.parity.inputs import LARGE_SIZE, MAX_INPUT_ELEMENTS, Case
from maskfuse.parity.rounding import Subject
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison
from maskfuse.runtime.session import Rejected, Runtime
from maskfuse.targets import target_named
from maskfuse.targets.base import Target

# An embedding is replaced by a small random one: a fresh table's tiny values would hide a wrong gate.
_TABLE_ROWS = 16
# From here on, newer opsets only add types to the operators that a cell or its rewrite uses.
_SETTLED_OPSET = 19


class LayerChecker:
    def __init__(
        self, runtime: Runtime, large_weights: LargeWeights, options: Options, opset: int, taken: set[str]
    ) -> None:
        self.runtime, self.large_weights, self.options, self.taken = runtime, large_weights, options, taken
        self.opset = self._loadable(opset)

    def _loadable(self, opset: int) -> int:
        """A rewrite can still be checked when the model's opset is newer than the installed runtime."""
        for candidate in range(min(opset, onnx.defs.onnx_opset_version()), _SETTLED_OPSET, -1):
            x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
            graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
            with contextlib.suppress(Rejected), self.runtime.load(_model(graph, candidate)):
                return candidate
        return min(opset, _SETTLED_OPSET)

    def check(self, block: Block) -> Comparison:
        if not all(recurrence.source_runs for recurrence in block.recurrences):
            return not_run(
                self.runtime.provider, "it was not compared with the cuDNN node, which ONNX Runtime cannot run"
            )
        cut = _Excerpt(block, Names(self.taken))
        source, rewritten = cut.models(self.opset, target_named(self.options.target_name))
        cases = list(cut.cases(target_named(self.options.target_name)))
        if not cases:
            return not_run(self.runtime.provider, f"its inputs would have over {MAX_INPUT_ELEMENTS} elements")
        subjects = (
            Subject(source, self.large_weights, "the source layer"),
            Subject(rewritten, self.large_weights, "the rewritten layer"),
        )
        return compare(self.runtime, *subjects, cases, Tolerance.choose(self.options, source))


def _model(graph: onnx.GraphProto, opset: int) -> ModelProto:
    model = helper.make_model(graph, ir_version=8)
    set_opset(model, opset)
    return model


class _FedSizes(Builder):
    """Takes the sizes of tensors outside the cut as inputs."""

    def __init__(self, opset: int, cut: _Excerpt, target: Target) -> None:
        super().__init__(opset, cut.names, target.operators)
        self.cut = cut

    def symbol(self, symbol: Symbol) -> str:
        if symbol.tensor in self.cut.data:
            return super().symbol(symbol)
        if symbol not in self.cut.sizes:
            self.cut.sizes[symbol] = self.names.tensor()
        return self.cut.sizes[symbol]


class _Excerpt:
    """The part of the source graph between a block's inputs and its outputs."""

    def __init__(self, block: Block, names: Names) -> None:
        self.block, self.names = block, names
        lookup: tuple[Tensor | None, Tensor | None] = block.lookup or (None, None)
        self.table, self.ids = lookup
        self.data = dict.fromkeys(t for t in block.data_inputs if not t.compute or t is self.table)
        # Inputs that stand for what the rest of the model contributes, which is sizes and zeros.
        self.known: dict[Tensor, None] = {}
        self.sizes: dict[Symbol, str] = {}

    def models(self, opset: int, target: Target) -> tuple[ModelProto, ModelProto]:
        builder = _FedSizes(opset, self, target)
        produced = target.lower(builder, self.block)
        nodes, weights = builder.adopt({tensor.name: name for tensor, name in produced.items()})
        constant_nodes, constants = self._extract([t for t in self.block.data_inputs if t not in self.data])
        parts = [self._extract(list(self.block.outputs)), ([*constant_nodes, *nodes], [*constants, *weights])]
        inputs = [(tensor.name, self._dtype(tensor)) for tensor in (*self.data, *self.known)]
        inputs += [(name, TensorProto.INT64) for name in self.sizes.values()]
        ends = [
            [helper.make_tensor_value_info(name, dtype, None) for name, dtype in end]
            for end in (inputs, [(tensor.name, self.block.dtype) for tensor in self.block.outputs])
        ]
        source, rewritten = (helper.make_graph(in_order(n), "layer", ends[0], ends[1], stored) for n, stored in parts)
        return _model(source, opset), _model(rewritten, opset)

    def _dtype(self, tensor: Tensor) -> int:
        is_index = tensor is self.ids or (isinstance(self.block.mask, LengthMask) and tensor is self.block.mask.tensor)
        return tensor.dtype or (TensorProto.INT64 if is_index else self.block.dtype)

    def _extract(self, outputs: list[Tensor]) -> tuple[list[NodeProto], list[TensorProto]]:
        nodes: dict[Node, None] = {}
        links, stored, seen, pending = [], [], set(self.data), list(outputs)
        while pending:
            if (tensor := pending.pop()) in seen:
                continue
            seen.add(tensor)
            if self._comes_from_outside(tensor):
                self.known[tensor] = None
            elif tensor.alias and (not tensor.node or tensor.node.bodies or tensor.op == "Mul"):
                links.append(helper.make_node("Identity", [tensor.alias.name], [tensor.name]))
                pending.append(tensor.alias)
            elif tensor.node:
                nodes[tensor.node] = None
                pending += tensor.node.reads
            else:
                stored += [proto for proto in tensor.scope.graph.initializer if proto.name == tensor.name]
        taken = {tensor.name for tensor in (*self.data, *self.known)} | {link.output[0] for link in links}
        protos = [copy_without(node.proto) for node in nodes]
        for proto in protos:
            proto.output[:] = [self.names.tensor() if name in taken else name for name in proto.output]
        return [*protos, *links], stored

    def _comes_from_outside(self, tensor: Tensor) -> bool:
        node = tensor.node
        if node is None:
            return not tensor.compute and not tensor.alias
        if node.op == "Shape":
            return tensor.elements is not None and node.reads[0] not in self.data
        is_own_symbol = any(symbol.tensor is tensor for symbol in symbols_in(tensor.dims or ()))
        return is_own_symbol or (node.op == "Mul" and tensor.fill == 0 and tensor.shape is not None and tensor.varies)

    def cases(self, target: Target) -> Iterator[Case]:
        rng = np.random.default_rng(0)
        few_rows = isinstance(self.block.batch, int) and self.block.batch < len(padding.PATTERNS)
        wanted = [(padding.MIXED, 7, 6), ("full", 1, 1), (padding.MIXED, *LARGE_SIZE)]
        steps = max(1, evaluate(self.block.steps, self._bind(*LARGE_SIZE)))
        wanted += [(padding.MIXED, rows, LARGE_SIZE[1]) for rows in target.rows_for_every_branch(self.block, steps)]
        for pattern, batch, steps in wanted + [(pattern, 1, 9) for pattern in padding.PATTERNS if few_rows]:
            values = self._bind(batch, steps)
            batch, steps = evaluate(self.block.batch, values), evaluate(self.block.steps, values)
            if steps > 0 and batch * steps * self.block.recurrences[0].cell.input_size <= MAX_INPUT_ELEMENTS:
                feeds = {name: np.array([values[symbol]], np.int64) for symbol, name in self.sizes.items()}
                for tensor in (*self.data, *self.known):
                    feeds[tensor.name] = self._feed(tensor, values, pattern, rng).astype(
                        numpy_type(self._dtype(tensor))
                    )
                yield Case(pattern if self.block.mask else "no mask", feeds, batch, steps)

    def _bind(self, batch: int, steps: int) -> dict[Symbol, int]:
        """Sizes for the unknowns. One that is not a length or a width can only be a batch."""
        block, mask = self.block, self.block.mask
        sequences = [block.input, *([mask.sequence] if isinstance(mask, StepMask) else [])]
        lengths: list[Dim] = [block.steps, *(sequence.length for sequence in sequences)]
        batches = [block.batch, *(sequence.batch for sequence in sequences)]
        steps = max((dim for dim in lengths if isinstance(dim, int)), default=steps)
        batch = (
            block.batch if isinstance(block.batch, int) else max([batch, *(d for d in batches if isinstance(d, int))])
        )
        values = collections.defaultdict(lambda: batch, dict.fromkeys(symbols_in(lengths), steps))
        values.update(
            dict.fromkeys(symbols_in((block.input.tensor.shape or ())[2:]), block.recurrences[0].cell.input_size)
        )
        for recurrence in block.recurrences:
            widths = [dim for state in recurrence.states for dim in (state.tensor.shape or ())[1:]]
            values.update(dict.fromkeys(symbols_in(widths), recurrence.cell.hidden_size))
        return values

    def _feed(self, tensor: Tensor, values: dict[Symbol, int], pattern: str, rng: np.random.Generator) -> Array:
        shape, mask = [evaluate(dim, values) for dim in tensor.shape or ()], self.block.mask
        if tensor in self.known:
            elements = tensor.elements
            return (
                np.zeros(shape)
                if elements is None
                else np.reshape([evaluate(_plain(d), values) for d in elements.flat], shape)
            )
        if tensor is self.table:
            return rng.standard_normal((_TABLE_ROWS, self.block.recurrences[0].cell.input_size))
        if mask and tensor is mask.tensor:
            return self._mask(mask, shape, evaluate(self.block.steps, values), pattern, rng)
        return rng.integers(0, _TABLE_ROWS, shape) if tensor is self.ids else rng.standard_normal(shape)

    def _mask(self, mask: Mask, shape: list[int], steps: int, pattern: str, rng: np.random.Generator) -> Array:
        if isinstance(mask, LengthMask):
            return np.reshape(padding.valid_steps(pattern, shape[0], steps, rng).sum(axis=1), shape)
        rows, columns = shape[:2] if mask.sequence.batch_major else shape[1::-1]
        valid: Array = padding.valid_steps(pattern, rows, columns, rng) != mask.inverted
        valid = (valid if mask.sequence.batch_major else valid.T).reshape(shape)
        if mask.padding is None:
            return valid
        # The tensor may be the token ids as well, so its other values must stay within the table.
        others = rng.integers(1, _TABLE_ROWS, shape)
        return np.where(valid, np.where(others == mask.padding, 0, others), mask.padding)


def _plain(element: Dim) -> Dim:
    return int(element) if isinstance(element, np.generic) else element
