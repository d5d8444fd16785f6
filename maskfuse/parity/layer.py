"""Checks one rewrite by itself: the nodes that ship beside those that they replace, with the mask fed directly.

That covers every mask even where the model's own inputs are hard to guess, or the rest of it cannot be run.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import onnx
from onnx import TensorProto, helper

from maskfuse.graph.model import Model
from maskfuse.ir.block import Block
from maskfuse.options import Options
from maskfuse.parity.compare import compare, not_run, worst
from maskfuse.parity.excerpt import Excerpt
from maskfuse.parity.inputs.budget import MAX_INPUT_ELEMENTS
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.inputs.layer import LayerInputs
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.parity.variants import Branch, with_switches, without_lengths
from maskfuse.report import Comparison
from maskfuse.runtime.session import Rejected, Runtime

# From here on, newer opsets only add types to the operators that a cell or its rewrite uses.
_SETTLED_OPSET = 19
_NO_SOURCE = "it was not compared with the cuDNN node, which ONNX Runtime cannot run"


class LayerChecker:
    """`source` and `rewritten` are the models that the blocks were found in and written into."""

    def __init__(self, runtime: Runtime, source: Model, rewritten: Model, options: Options) -> None:
        self.runtime, self.source, self.rewritten, self.options = runtime, source, rewritten, options
        self.opset = self._loadable(rewritten.opset)

    def _loadable(self, opset: int) -> int:
        """A rewrite can still be checked when the model's opset is newer than the installed runtime."""
        for candidate in range(min(opset, onnx.defs.onnx_opset_version()), _SETTLED_OPSET, -1):
            x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
            graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
            model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", candidate)])
            with contextlib.suppress(Rejected), self.runtime.load(Model(model)):
                return candidate
        return min(opset, _SETTLED_OPSET)

    def check(self, block: Block, lengths_are_hints: bool = False) -> Comparison:
        """With `lengths_are_hints`, the new nodes must give the same without their `sequence_lens`."""
        provider, cut = self.runtime.provider, Excerpt(block, self.source, self.rewritten, self.opset)
        cases = list(LayerInputs(cut).cases())
        if not cases:
            return not_run(provider, f"its inputs would have over {MAX_INPUT_ELEMENTS} elements")
        source_runs = all(recurrence.source_runs for recurrence in block.recurrences)
        # Without a source to run, the variants of the new nodes must still agree with each other.
        model, label = (cut.source, "the source layer") if source_runs else (cut.shipped, "the rewritten layer")
        results: list[Comparison] = []
        for circumstance, result in self._trials(
            Runner(self.runtime, model, label, answers={}), cut, cases, lengths_are_hints
        ):
            if result.parity.status == "failed" or (results and not result.passed):
                parity = dataclasses.replace(result.parity, detail=f"{circumstance}{result.parity.detail}")
                result = dataclasses.replace(result, parity=parity)
            results.append(result)
            if not result.passed or not self.runtime.is_running:
                break
        parity = worst([each.parity for each in results])
        result = dataclasses.replace(results[0] if results[-1].passed else results[-1], parity=parity)
        return result if source_runs or result.parity.status == "failed" else not_run(provider, _NO_SOURCE)

    def _trials(
        self, reference: Runner, cut: Excerpt, cases: list[Case], lengths_are_hints: bool
    ) -> Iterator[tuple[str, Comparison]]:
        """Each outcome, after words for how the new nodes were run."""
        tolerance = Tolerance.choose(self.options, reference.model)
        tolerance = dataclasses.replace(tolerance, may_lose_nans=cut.block.may_forget_nans)
        if cut.block.dtype == TensorProto.FLOAT16:
            tolerance = dataclasses.replace(tolerance, in_float16=frozenset(reference.model.outputs))
        models = {"": cut.shipped}
        if lengths_are_hints and (blind := without_lengths(cut.shipped, cut.is_new)) is not cut.shipped:
            models["without sequence_lens, "] = blind
        for circumstance, model in models.items():
            shipped = Runner(self.runtime, model, "the rewritten layer")
            yield circumstance, compare(reference, shipped, cases, tolerance, looks_inside=False)
            switched, branches = with_switches(model, cut.is_new)
            for branch in branches:
                forced = dataclasses.replace(shipped.with_model(switched), presets=branch.forcing)
                result = compare(reference, forced, cases, tolerance, looks_inside=False)
                if result.passed and not _is_reached(forced, branch, list(reference.answers or ())):
                    result = not_run(self.runtime.provider, "nothing was compared, since no input reached it")
                yield f"{circumstance}in {branch.title}, ", result


def _is_reached(forced: Runner, branch: Branch, cases: list[Case]) -> bool:
    try:
        with dataclasses.replace(forced, presets=branch.tripwire).started(is_reference=True) as run:
            for case in cases:
                run(case, ())
    except Rejected:
        return True
    return False
