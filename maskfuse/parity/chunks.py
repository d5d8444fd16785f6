"""Whether a streaming model, run in chunks from zeros, gives what its source gives in one run."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maskfuse.adapt.states import SUFFIX
from maskfuse.adapt.stream import Stream
from maskfuse.graph.protos import Array, declared_shape, numpy_type
from maskfuse.parity.compare import Referee, failed
from maskfuse.parity.inputs import Case
from maskfuse.parity.rounding import noise_of
from maskfuse.parity.subject import Subject
from maskfuse.parity.tally import Tally
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime, Session

_CHUNKS = (1, 3, 1, 2, 8, 50)


def zero_states(stream: Stream, feeds: Mapping[str, Array]) -> dict[str, Array]:
    batch = next((feeds[name].shape[axis] for name, axis in stream.batch_axes.items() if name in feeds), 1)
    return {
        value.name: np.zeros(
            [size or batch for size in declared_shape(value) or []], numpy_type(value.type.tensor_type.elem_type)
        )
        for value in stream.model.graph.input
        if value.name in stream.states
    }


def chunk_of(stream: Stream, feeds: Mapping[str, Array], start: int, end: int) -> dict[str, Array]:
    chunk = dict(feeds)
    for name, array in feeds.items():
        if name in stream.time_axes:
            chunk[name] = array[(slice(None),) * stream.time_axes[name] + (slice(start, end),)]
        elif name in stream.lengths:
            chunk[name] = np.clip(array.astype(np.int64) - start, 0, end - start).astype(array.dtype)
    return chunk


def compare_in_chunks(
    runtime: Runtime, source: Subject, streamed: Subject, stream: Stream, cases: Sequence[Case], tolerance: Tolerance
) -> Comparison:
    tally = Tally(source.outputs, tolerance, runtime.provider, source.label, streamed.label)
    with contextlib.ExitStack() as sessions:
        referee = Referee.seat(sessions, runtime, source, tolerance)
        if isinstance(referee, Comparison):
            return referee
        try:
            session = sessions.enter_context(runtime.load(streamed.model, streamed.large_weights))
            # Chunks of sequences whose lengths differ have no meaning.
            for number, case in enumerate(case for case in cases if not case.uneven):
                try:
                    want = referee.session.run(case.feeds)
                except Rejected as error:
                    tally.skip(case, str(error))
                    continue
                got = _run_in_chunks(session, streamed.outputs, stream, case.feeds, _CHUNKS[number % 3 :])
                noises = functools.partial(noise_of, runtime, source, case.feeds, want)
                tally.add(case, got[: len(want)], want, noises, functools.partial(_is_tie, got, want))
        except (Rejected, Crashed) as error:
            return failed(runtime.provider, f"cannot run {streamed.label}: {error}")
    return tally.result()


def _run_in_chunks(
    session: Session, outputs: list[str], stream: Stream, feeds: Mapping[str, Array], sizes: Sequence[int]
) -> list[Any]:
    steps = next(feeds[name].shape[axis] for name, axis in stream.time_axes.items() if name in feeds)
    starts = list(itertools.takewhile(lambda start: start < steps, itertools.accumulate(itertools.cycle(sizes))))
    feeds, results = {**zero_states(stream, feeds), **feeds}, []
    for start, end in itertools.pairwise([0, *starts, steps]):
        results.append(dict(zip(outputs, session.run(chunk_of(stream, feeds, start, end)), strict=True)))
        feeds |= {name: results[-1][name + SUFFIX] for name in stream.states}
    return [
        np.concatenate([result[name] for result in results], stream.time_axes[name])
        if name in stream.time_axes
        else results[-1][name]
        for name in outputs
    ]


def _is_tie(got: list[Any], want: list[Any], position: int) -> bool:
    """Labels may tip at a near tie, which is far rarer than the effect of a lost state."""
    ours, theirs = np.asarray(got[position]), np.asarray(want[position])
    return theirs.dtype.kind != "f" and ours.shape == theirs.shape and bool(np.mean(ours != theirs) <= 1e-3)
