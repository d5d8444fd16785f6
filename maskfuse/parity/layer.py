"""Checks one rewrite by itself: the nodes that ship beside those that they replace, with the mask fed directly.

That covers every mask even where the model's own inputs are hard to guess, or the rest of it cannot be run.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import onnx
from onnx import ModelProto, TensorProto, helper

from maskfuse.graph.protos import opset_of
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.ir.block import Block
from maskfuse.options import Options
from maskfuse.parity.budget import MAX_INPUT_ELEMENTS
from maskfuse.parity.compare import Referee, failed, fallback_warnings, not_run
from maskfuse.parity.excerpt import Excerpt
from maskfuse.parity.inputs import Case
from maskfuse.parity.layer_inputs import LayerInputs
from maskfuse.parity.subject import Subject
from maskfuse.parity.tolerance import Tolerance
from maskfuse.parity.variants import Branch, with_switches, without_lengths
from maskfuse.report import Comparison
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime, Session

# From here on, newer opsets only add types to the operators that a cell or its rewrite uses.
_SETTLED_OPSET = 19
_NO_SOURCE = "it was not compared with the cuDNN node, which ONNX Runtime cannot run"
_END_PADDING_ONLY = (
    "a cuDNN node takes lengths and no mask, so it and its rewrite are exact only for padding at the end"
)


class LayerChecker:
    """`source` and `rewritten` are the skeletons that the blocks were found in and spliced into."""

    def __init__(
        self, runtime: Runtime, source: ModelProto, rewritten: ModelProto, large_weights: LargeWeights, options: Options
    ) -> None:
        self.runtime, self.source, self.rewritten = runtime, source, rewritten
        self.large_weights, self.options = large_weights, options
        self.opset = self._loadable(opset_of(rewritten))

    def _loadable(self, opset: int) -> int:
        """A rewrite can still be checked when the model's opset is newer than the installed runtime."""
        for candidate in range(min(opset, onnx.defs.onnx_opset_version()), _SETTLED_OPSET, -1):
            x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
            graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
            model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", candidate)])
            with contextlib.suppress(Rejected), self.runtime.load(model):
                return candidate
        return min(opset, _SETTLED_OPSET)

    def check(self, block: Block, lengths_are_hints: bool = False) -> Comparison:
        """With `lengths_are_hints`, the new nodes must give the same without their `sequence_lens`."""
        provider, cut = self.runtime.provider, Excerpt(block, self.source, self.rewritten, self.opset)
        cases = list(LayerInputs(cut).cases())
        if not cases:
            return not_run(provider, f"its inputs would have over {MAX_INPUT_ELEMENTS} elements")
        if all(recurrence.source_runs for recurrence in block.recurrences):
            return self._against(self._subject(cut.source, "the source layer"), cut, cases, lengths_are_hints)
        # The variants of the new nodes must still agree with each other.
        result = self._against(self._subject(cut.shipped, "the rewritten layer"), cut, cases, lengths_are_hints)
        result = result if result.parity.status == "failed" else not_run(provider, _NO_SOURCE)
        return dataclasses.replace(result, warnings=(_END_PADDING_ONLY,) if block.mask else ())

    def _subject(self, model: ModelProto, label: str) -> Subject:
        return Subject(model, self.large_weights, label)

    def _against(self, reference: Subject, cut: Excerpt, cases: list[Case], lengths_are_hints: bool) -> Comparison:
        tolerance = Tolerance.choose(self.options, reference.model)
        if cut.block.dtype == TensorProto.FLOAT16:
            tolerance = dataclasses.replace(tolerance, in_float16=frozenset(reference.outputs))
        with contextlib.ExitStack() as sessions:
            referee = Referee.seat(sessions, self.runtime, reference, tolerance)
            if isinstance(referee, Comparison):
                return referee
            referee.answers = {}
            results = []
            for circumstance, result in self._trials(referee, cut, cases, lengths_are_hints):
                if not result.passed:
                    parity = dataclasses.replace(result.parity, detail=f"{circumstance}{result.parity.detail}")
                    result = dataclasses.replace(result, parity=parity)
                results.append(result)
                if result.parity.status == "failed" or not self.runtime.is_running:
                    break
        return _worst(results)

    def _trials(
        self, referee: Referee, cut: Excerpt, cases: list[Case], lengths_are_hints: bool
    ) -> Iterator[tuple[str, Comparison]]:
        """Each outcome, after words for how the new nodes were run."""
        models = {"": cut.shipped}
        if lengths_are_hints and (blind := without_lengths(cut.shipped, cut.is_new)):
            models["without sequence_lens, "] = blind
        for circumstance, model in models.items():
            subject = self._subject(model, "the rewritten layer")
            switched, branches = with_switches(model, cut.is_new)
            profile = self.runtime.provider == "cuda" and model is cut.shipped
            try:
                with self.runtime.load(model, self.large_weights, profile) as session:
                    tally = referee.judge(subject, session, cases)
                    tally.warnings += fallback_warnings(session) if profile and self.runtime.is_running else []
                yield circumstance, tally.result()
                if branches:
                    with self.runtime.load(switched, self.large_weights) as session:
                        for branch in branches:
                            forced = dataclasses.replace(subject, model=switched, presets=branch.forcing)
                            outcome = self._in_branch(referee, forced, session, branch, cases)
                            yield f"{circumstance}in {branch.title}, ", outcome
            except (Rejected, Crashed) as error:
                yield circumstance, failed(self.runtime.provider, f"cannot load {subject.label}: {error}")

    def _in_branch(
        self, referee: Referee, forced: Subject, session: Session, branch: Branch, cases: Sequence[Case]
    ) -> Comparison:
        result = referee.judge(forced, session, cases).result()
        if not result.passed:
            return result
        for case in referee.answers or ():
            try:
                session.run({**case.feeds, **branch.tripwire})
            except Rejected:
                return result
        return not_run(self.runtime.provider, "nothing was compared, since no input reached it")


def _worst(results: list[Comparison]) -> Comparison:
    """The first failure, or else the first that could not run, or else the first with the largest difference of all."""
    for status in ("failed", "not_run"):
        if found := [result for result in results if result.parity.status == status]:
            return found[0]
    largest = max(result.parity.max_difference or 0.0 for result in results)
    return dataclasses.replace(results[0], parity=dataclasses.replace(results[0].parity, max_difference=largest))
