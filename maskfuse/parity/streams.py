"""Compares a streamed model, fed in ragged chunks, with one whole run of its source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from maskfuse.graph.model import Model
from maskfuse.graph.protos import declared_shape
from maskfuse.options import Options
from maskfuse.parity.chunks import Chunking, InChunks, free_batch_axis
from maskfuse.parity.compare import compare, not_run
from maskfuse.parity.elsewhere import runtimes_for
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.inputs.usage import batch_axis_beside
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison


def compare_in_chunks(
    whole: Model, streamed: Model, chunking: Chunking, cases: Sequence[Case], options: Options, is_coarse: bool = False
) -> Comparison:
    """Runs `whole` on each case at once, and `streamed` on the same case in chunks, and compares the outputs."""
    cases = [case for case in cases if not case.has_nan]
    cases = [case for case in cases if not case.has_uneven_rows or chunking.has_one_batch(case.feeds)]
    chunk_size = chunking.fixed_size(streamed)
    if chunk_size:
        chunking = replace(chunking, sizes=[chunk_size])
        cases = _cut_to_whole_chunks(cases, chunking, chunk_size)
    if not cases:
        return not_run(options.provider, f"the inputs are shorter than one chunk of {chunk_size} steps")
    doubles_batch = _has_freed_batch(whole, streamed, chunking)
    tolerance = replace(Tolerance.choose(options, whole), is_coarse=is_coarse)
    with runtimes_for(options) as (reference_runtime, user_runtime):
        reference = Runner(reference_runtime, whole, "the source model")
        candidate = InChunks(
            user_runtime, streamed, "the streaming model", chunking=chunking, doubles_batch=doubles_batch
        )
        return compare(reference, candidate, cases, tolerance)


def _cut_to_whole_chunks(cases: Sequence[Case], chunking: Chunking, chunk_size: int) -> list[Case]:
    """Cuts each case's steps down to a multiple of `chunk_size`, and drops the cases shorter than one chunk."""
    shortened = []
    for case in cases:
        steps = chunking.steps_of(case.feeds) // chunk_size * chunk_size
        if steps:
            shortened.append(replace(case, feeds=chunking.chunk(case.feeds, 0, steps), steps=steps))
    return shortened


def _has_freed_batch(whole: Model, streamed: Model, chunking: Chunking) -> bool:
    """Whether the source has a fixed batch, while the streamed model takes any, and shows it in every output."""
    name, time_axis = next(iter(chunking.time_axes.items()))
    sizes = declared_shape(whole.inputs[name])
    if not sizes or sizes[batch_axis_beside(time_axis)] is None:
        return False
    values = [streamed.inputs[name], *streamed.graph.output]
    return all(free_batch_axis(value) is not None for value in values)
