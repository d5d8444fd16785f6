"""Which of two models is faster."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from maskfuse.errors import MaskfuseError
from maskfuse.graph.protos import Array, declared_shape, required_inputs
from maskfuse.options import PADDINGS, Options, require_one_of
from maskfuse.parity import padding
from maskfuse.parity.inputs import Case, Generator, NoInputs
from maskfuse.parity.subject import feeds_for
from maskfuse.pipeline.compare import prepare_pair
from maskfuse.report import Benchmark, Timing
from maskfuse.runtime import RUNTIMES
from maskfuse.runtime.session import Rejected, Runtime, Session

_MIN_ROUNDS, _ROUND_SECONDS = 5, 0.005


class Pace(NamedTuple):
    """The median time of one run, and the distance between the quartiles."""

    ms: float
    spread_ms: float
    rounds: int


def bench_models(
    a: ModelProto,
    b: ModelProto,
    options: Options,
    batches: Sequence[int],
    steps: int,
    pattern: str,
    threads: int,
    seconds: float,
) -> Benchmark:
    require_one_of("padding", pattern, PADDINGS)
    if not batches or min(*batches, steps, threads) < 1 or not 0 <= seconds < float("inf"):
        raise MaskfuseError("batch sizes, steps and threads must be at least 1, and seconds at least 0")
    first, second, generator = prepare_pair(a, b, options)
    timings = []
    try:
        cases = timing_cases(generator, batches, steps, pattern)
        with (
            Runtime(options.provider, threads, exact=False, name=options.runtime) as runtime,
            runtime.load(first.model, first.large_weights, capture=can_capture(first.model)) as session_a,
            runtime.load(second.model, second.large_weights, capture=can_capture(second.model)) as session_b,
        ):
            for number, case in enumerate(cases, 1):
                options.announce(f"timing batch {case.batch} ({number} of {len(cases)})")
                session_a.run(case.feeds)
                session_b.run(feeds_for(second, first, case.feeds))
                pace_a, pace_b = race([session_a, session_b], seconds)
                speedup = pace_a.ms / pace_b.ms
                timings.append(Timing(case.batch, case.steps, *pace_a[:2], *pace_b[:2], speedup, pace_a.rounds))
    except NoInputs as error:
        raise MaskfuseError(str(error)) from error
    except Rejected as error:
        title = RUNTIMES[options.runtime].title
        raise MaskfuseError(f"{title} cannot run both models on these inputs: {error}") from error
    return Benchmark(
        options.provider, threads, pattern if generator.given is None else "given", tuple(timings), options.runtime
    )


def can_capture(model: ModelProto) -> bool:
    """A CUDA graph replays fixed sizes."""
    shapes = map(declared_shape, required_inputs(model.graph))
    return all(shape is not None and None not in shape for shape in shapes)


def timing_cases(generator: Generator, batches: Sequence[int], steps: int, pattern: str) -> list[Case]:
    """The user's inputs, or a case with rows of many lengths for each batch size. Raises NoInputs."""

    def choose_valid(rows: int, columns: int, rng: np.random.Generator) -> Array:
        lengths = rng.integers(max(1, columns // 10), columns + 1, rows) if rows > 1 else np.array([(columns + 1) // 2])
        return padding.place(pattern, lengths, columns, rng)

    if given := generator.given_case():
        return [given]
    sizes = dict.fromkeys(generator.settled(batch, steps) for batch in batches)
    return [generator.case(pattern, *size, choose_valid, np.random.default_rng(0)) for size in sizes]


def race(sessions: Sequence[Session], seconds: float) -> list[Pace]:
    """Times each session on the inputs that it last ran.

    They take turns, so that a machine that speeds up or slows down treats all alike.
    """
    repeats = [max(1, int(_ROUND_SECONDS / session.time(1))) for session in sessions]
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < end:
        rounds.append([1e3 * session.time(count) for session, count in zip(sessions, repeats, strict=True)])
    quartiles = np.quantile(rounds, [0.25, 0.5, 0.75], axis=0).T.tolist()
    return [Pace(median, high - low, len(rounds)) for low, median, high in quartiles]
