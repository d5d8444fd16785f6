"""Checks one rewrite by itself: the nodes that ship beside those that they replace, with the mask fed directly.

That covers every mask even where the model's own inputs are hard to guess, or the rest of it cannot be run.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import onnx
from onnx import TensorProto, helper

from maskfuse.graph.model import Model
from maskfuse.ir.block import Block
from maskfuse.options import Options
from maskfuse.parity.compare import compare, not_run, worst
from maskfuse.parity.excerpt import Excerpt, ModelPair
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
    """Checks blocks one by one. `source` and `rewritten` are the models that they were found in and written into."""

    def __init__(self, runtime: Runtime, source: Model, rewritten: Model, options: Options) -> None:
        self.runtime = runtime
        self.models = ModelPair(source, rewritten)
        self.options = options
        self.opset = _loadable_opset(runtime, rewritten.opset)

    def check(self, block: Block, lengths_are_hints: bool = False) -> Comparison:
        """Compares a block's new nodes with its old ones, as they are and with each branch of each new If forced.

        With `lengths_are_hints`, the new nodes must also give the same results without their `sequence_lens`.
        """
        excerpt = Excerpt(block, self.models, self.opset)
        cases = list(LayerInputs(excerpt).cases())
        if not cases:
            return not_run(self.runtime.provider, f"its inputs would have over {MAX_INPUT_ELEMENTS} elements")
        source_runs = all(recurrence.source_runs for recurrence in block.recurrences)
        if source_runs:
            reference = Runner(self.runtime, excerpt.source, "the source layer", answers={})
        else:
            # Without a source to run, the variants of the new nodes must still agree with each other.
            reference = Runner(self.runtime, excerpt.shipped, "the rewritten layer", answers={})
        result = self._overall_result(self._trials(reference, excerpt, cases, lengths_are_hints))
        if source_runs or result.parity.status == "failed":
            return result
        return not_run(self.runtime.provider, _NO_SOURCE)

    def _overall_result(self, trials: Iterable[tuple[str, Comparison]]) -> Comparison:
        """The first trial that does not pass, or else the first of all, with the worst verdict of those run."""
        results: list[Comparison] = []
        for circumstance, result in trials:
            if not result.passed:
                result = replace(result, parity=replace(result.parity, detail=f"{circumstance}{result.parity.detail}"))
            results.append(result)
            if not result.passed or not self.runtime.is_running:
                break
        reported = results[0] if results[-1].passed else results[-1]
        return replace(reported, parity=worst([result.parity for result in results]))

    def _trials(
        self, reference: Runner, excerpt: Excerpt, cases: list[Case], lengths_are_hints: bool
    ) -> Iterator[tuple[str, Comparison]]:
        """Compares each variant of the new nodes. Yields words that say which variant it was, and the outcome."""
        tolerance = self._tolerance(reference.model, excerpt.block)
        variants = {"": excerpt.shipped}
        if lengths_are_hints:
            ignoring_lengths = without_lengths(excerpt.shipped, excerpt.is_new)
            if ignoring_lengths is not excerpt.shipped:
                variants["without sequence_lens, "] = ignoring_lengths
        for circumstance, model in variants.items():
            candidate = Runner(self.runtime, model, "the rewritten layer")
            yield circumstance, compare(reference, candidate, cases, tolerance, looks_inside=False)
            switchable, branches = with_switches(model, excerpt.is_new)
            for branch in branches:
                forced = replace(candidate.with_model(switchable), presets=branch.forcing)
                its_cases = list(LayerInputs(excerpt).cases_of_one_row()) if branch.is_for_one_row else cases
                result = compare(reference, forced, its_cases, tolerance, looks_inside=False)
                cases_run = list(reference.answers or ())
                if result.passed and not _is_reached(forced, branch, cases_run):
                    result = not_run(self.runtime.provider, "nothing was compared, since no input reached it")
                yield f"{circumstance}in {branch.title}, ", result

    def _tolerance(self, reference: Model, block: Block) -> Tolerance:
        tolerance = replace(Tolerance.choose(self.options, reference), may_lose_nans=block.may_forget_nans)
        if block.dtype == TensorProto.FLOAT16:
            return replace(tolerance, in_float16=frozenset(reference.outputs))
        return tolerance


def _loadable_opset(runtime: Runtime, wanted: int) -> int:
    """The newest opset up to `wanted` that the runtime loads, so that a model newer than it can still be checked."""
    newest = min(wanted, onnx.defs.onnx_opset_version())
    for opset in range(newest, _SETTLED_OPSET, -1):
        with contextlib.suppress(Rejected), runtime.load(_identity_model(opset)):
            return opset
    return min(wanted, _SETTLED_OPSET)


def _identity_model(opset: int) -> Model:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1])
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
    return Model(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)]))


def _is_reached(forced: Runner, branch: Branch, cases: list[Case]) -> bool:
    """Whether any case gets as far as the branch's If. The If is set to raise, so an error shows that one does."""
    try:
        with replace(forced, presets=branch.tripwire).started() as run:
            for case in cases:
                run(case, ())
    except Rejected:
        return True
    return False
