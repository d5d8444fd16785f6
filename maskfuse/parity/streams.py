"""Compares a streamed model, fed in ragged chunks, with one whole run of its source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from maskfuse.graph.model import Model
from maskfuse.graph.protos import declared_shape
from maskfuse.options import Options
from maskfuse.parity.compare import compare, not_run
from maskfuse.parity.elsewhere import runtimes_for
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.runners import Chunking, InChunks, Runner, batch_axis
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison


def compare_in_chunks(
    whole: Model, streamed: Model, chunking: Chunking, cases: Sequence[Case], options: Options, is_coarse: bool = False
) -> Comparison:
    cases = [case for case in cases if not case.has_nan]
    cases = [case for case in cases if not case.has_uneven_rows or chunking.has_one_batch(case.feeds)]
    if fixed := chunking.fixed_size(streamed):
        chunking = replace(chunking, sizes=[fixed])
        steps = {case: chunking.steps_of(case.feeds) // fixed * fixed for case in cases}
        cases = [
            replace(c, feeds=chunking.chunk(c.feeds, 0, count), steps=count) for c, count in steps.items() if count
        ]
    if not cases:
        return not_run(options.provider, f"the inputs are shorter than one chunk of {fixed} steps")
    lead, time = next(iter(chunking.time_axes.items()))
    was_fixed = (declared_shape(whole.inputs[lead]) or [None, None])[time == 0] is not None
    shows_rows = all(batch_axis(value) is not None for value in (streamed.inputs[lead], *streamed.graph.output))
    with runtimes_for(options) as (home, away):
        candidate = InChunks(
            away, streamed, "the streaming model", chunking=chunking, is_crowded=was_fixed and shows_rows
        )
        tolerance = replace(Tolerance.choose(options, whole), is_coarse=is_coarse)
        return compare(Runner(home, whole, "the source model"), candidate, cases, tolerance)
