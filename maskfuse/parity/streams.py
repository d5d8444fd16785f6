"""Compares a streamed model, fed in ragged chunks, with one whole run of its source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from maskfuse.graph.model import Model
from maskfuse.graph.protos import declared_shape
from maskfuse.options import Options
from maskfuse.parity.chunks import InChunks, free_batch_axis
from maskfuse.parity.compare import compare, not_run
from maskfuse.parity.elsewhere import runtimes_for
from maskfuse.parity.feeding import Chunking
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.inputs.usage import batch_axis_beside
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison

# A generated case has at least this many hops after the model has warmed up.
_FEWEST_HOPS = 8


def compare_in_chunks(
    whole: Model, streamed: Model, chunking: Chunking, cases: Sequence[Case], options: Options, is_coarse: bool = False
) -> Comparison:
    """Runs `whole` on each case at once, and `streamed` on the same case in chunks, and compares the outputs."""
    cases = [case for case in cases if not case.has_nan]
    cases = [case for case in cases if not case.has_uneven_rows or chunking.has_one_batch(case.feeds)]
    cases = [case for case in cases if _has_equal_named_axes(case, options)]
    chunk_size = chunking.fixed_size(streamed)
    if chunking.hop > 1 or chunking.warm_up:
        cases = _cases_past_warm_up(cases, whole, chunking, chunk_size or chunking.hop)
    elif chunk_size:
        cases = _cut_to_whole_chunks(cases, chunking, chunk_size)
    if not cases:
        needed = chunking.warm_up + (chunk_size or chunking.hop)
        return not_run(options.provider, f"the inputs are shorter than the {needed} steps that give a first result")
    doubles_batch = _has_freed_batch(whole, streamed, chunking)
    tolerance = replace(Tolerance.choose(options, whole), is_coarse=is_coarse)
    with runtimes_for(options) as (reference_runtime, user_runtime):
        reference = Runner(reference_runtime, whole, "the source model")
        candidate = InChunks(
            user_runtime, streamed, "the streaming model", chunking=chunking, doubles_batch=doubles_batch
        )
        # How late an inner tensor is, only the writer of the stream knew.
        looks_inside = not any(chunking.delays.values())
        return compare(reference, candidate, cases, tolerance, looks_inside=looks_inside)


def _has_equal_named_axes(case: Case, options: Options) -> bool:
    """Whether the axes that the user has named as time, and so declared to be one sequence, are equally long."""
    named = options.time_axis or {}
    step_counts = {case.feeds[name].shape[axis] for name, axis in named.items() if name in case.feeds}
    return len(step_counts) <= 1


def _cases_past_warm_up(cases: Sequence[Case], whole: Model, chunking: Chunking, chunk_size: int) -> list[Case]:
    """Fits the cases to a stream that has a hop or a warm-up, and drops those too short to give any output.

    A short generated case is lengthened by repeating its steps, and each case is then cut to whole chunks. If the
    source `whole` has a fixed number of steps, the cases cannot change, and all or none are kept.
    """
    if chunking.fixed_size(whole):
        steps = chunking.fixed_size(whole) or 0
        # Steps that fill no last chunk are never fed. The output that this loses is known only if they fill no hop.
        return list(cases) if steps % chunk_size == steps % chunking.hop else []
    fewest_steps = chunking.warm_up + _FEWEST_HOPS * chunking.hop + chunk_size
    lengthened = []
    for case in cases:
        steps = chunking.steps_of(case.feeds)
        # A case without steps, or whose inputs differ in their number of steps, cannot be repeated or cut.
        if steps == 0 or len(set(chunking.step_counts(case.feeds))) > 1:
            continue
        # The user's own inputs are never lengthened.
        if case.pattern == "given" or steps >= fewest_steps:
            lengthened.append(case)
            continue
        indices = np.arange(fewest_steps + steps) % steps
        repeated = {name: case.feeds[name].take(indices, axis) for name, axis in chunking.time_axes.items()}
        lengthened.append(replace(case, feeds={**case.feeds, **repeated}))
    whole_chunks = _cut_to_whole_chunks(lengthened, chunking, chunk_size)
    return [case for case in whole_chunks if chunking.steps_of(case.feeds) > chunking.warm_up]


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
    if not chunking.time_axes:
        return False
    name, time_axis = next(iter(chunking.time_axes.items()))
    sizes = declared_shape(whole.inputs[name])
    if not sizes or sizes[batch_axis_beside(time_axis)] is None:
        return False
    values = [streamed.inputs[name], *streamed.graph.output]
    return all(free_batch_axis(value) is not None for value in values)
