"""Which of two models is faster."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np
from onnx import ModelProto

from maskfuse.errors import MaskfuseError
from maskfuse.graph.protos import Array
from maskfuse.options import PADDINGS, Options, require_one_of
from maskfuse.parity import padding
from maskfuse.parity.compare import feeds_for
from maskfuse.parity.inputs import Case, NoInputs
from maskfuse.pipeline.compare import prepare_pair
from maskfuse.report import Benchmark, Timing
from maskfuse.runtime import RUNTIMES
from maskfuse.runtime.session import Rejected, Runtime, Session

_MIN_ROUNDS, _ROUND_SECONDS = 5, 0.005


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

    def choose_valid(rows: int, columns: int, rng: np.random.Generator) -> Array:
        lengths = rng.integers(max(1, columns // 10), columns + 1, rows) if rows > 1 else np.array([(columns + 1) // 2])
        return padding.place(pattern, lengths, columns, rng)

    timings = []
    try:
        sizes = dict.fromkeys(generator.settled(batch, steps) for batch in batches)
        given = generator.given_case()
        cases = (
            [given]
            if given
            else [generator.case(pattern, *size, choose_valid, np.random.default_rng(0)) for size in sizes]
        )
        with (
            Runtime(options.provider, threads, exact=False, name=options.runtime) as runtime,
            runtime.load(first.model, first.large_weights) as session_a,
            runtime.load(second.model, second.large_weights) as session_b,
        ):
            for number, case in enumerate(cases, 1):
                options.announce(f"timing batch {case.batch} ({number} of {len(cases)})")
                session_a.run(case.feeds)
                session_b.run(feeds_for(second, first, case.feeds))
                timings.append(_race(case, [session_a, session_b], seconds))
    except NoInputs as error:
        raise MaskfuseError(str(error)) from error
    except Rejected as error:
        title = RUNTIMES[options.runtime].title
        raise MaskfuseError(f"{title} cannot run both models on these inputs: {error}") from error
    return Benchmark(options.provider, threads, "given" if given else pattern, tuple(timings), options.runtime)


def _race(case: Case, sessions: list[Session], seconds: float) -> Timing:
    """The models take turns, so that a machine that speeds up or slows down treats both alike."""
    repeats = [max(1, int(_ROUND_SECONDS / session.time(1))) for session in sessions]
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < end:
        rounds.append([1e3 * session.time(count) for session, count in zip(sessions, repeats, strict=True)])
    low, median, high = np.quantile(rounds, [0.25, 0.5, 0.75], axis=0).tolist()
    return Timing(
        case.batch,
        case.steps,
        median[0],
        high[0] - low[0],
        median[1],
        high[1] - low[1],
        median[0] / median[1],
        len(rounds),
    )
