"""The passes that turn the findings into the result: lowering, unrolling, tidying and the runtimes' workarounds."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from maskfuse.graph.tidy import tidied
from maskfuse.int8.storage import stored_as_in_source
from maskfuse.lower.one_frame import for_one_frame
from maskfuse.options import Options
from maskfuse.passes import keep_or_drop, run_pass
from maskfuse.pipeline.finish import finished
from maskfuse.pipeline.lower import Rewrite, lowered
from maskfuse.pipeline.unroll import without_loops
from maskfuse.prepare.findings import Findings
from maskfuse.workarounds.openvino_bfloat16 import with_exact_ids


def rewrite(findings: Findings, options: Options) -> Rewrite:
    """Writes the model that the findings plan. Nothing is checked here."""
    result = run_pass("lower", findings, partial(lowered, findings))
    if not findings.target.has_recurrent_ops:
        result = run_pass("unroll", result, partial(without_loops, result))
    findings = result.findings
    model = result.model
    is_one_frame = _is_one_frame(findings)
    if model is findings.model and not findings.replaced and not is_one_frame:
        return _with_functions_restored(result)

    model = run_pass("tidy", model, partial(tidied, model, findings.model))
    stored = run_pass("store weights as in the source", model, partial(stored_as_in_source, model, findings.model))
    # Each block is checked in this model, since the passes after it may remove a block's inputs and outputs.
    with_blocks = finished(stored, findings, options)
    model = with_blocks
    if is_one_frame:
        frame = run_pass("write for one frame", stored, partial(for_one_frame, stored))
        model = finished(frame, findings, options)
    if findings.target.runs_elsewhere:
        model = run_pass("keep ids exact in bfloat16", model, partial(with_exact_ids, model))
    return Rewrite(findings, model, untied=with_blocks)


def _is_one_frame(findings: Findings) -> bool:
    """Whether the model is a stream of fixed sizes, and no layer shows that a chunk has more than one step."""
    if not findings.target.writes_frames or not findings.model.has_fixed_sizes:
        return False
    return not findings.layers or any(layer.steps == 1 for layer in findings.layers)


def _with_functions_restored(unchanged: Rewrite) -> Rewrite:
    """Local functions that were inlined only to be looked into stay functions."""
    findings = unchanged.findings
    if findings.before_inlining is None:
        return unchanged
    with_functions = Rewrite(replace(findings, notes=()), findings.before_inlining)
    return keep_or_drop("inline native ops", with_functions, unchanged, "nothing was rewritten")
