"""Times models in turns, so that a machine that speeds up or slows down treats all alike."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from maskfuse.errors import MaskfuseError
from maskfuse.graph.model import Model
from maskfuse.graph.protos import Array
from maskfuse.options import Options
from maskfuse.parity.inputs import padding
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime, Session

_MIN_ROUNDS, _ROUND_SECONDS = 5, 0.005


class Entrant(NamedTuple):
    model: Model
    # For each race.
    feeds: Sequence[Mapping[str, Array]]


class Pace(NamedTuple):
    """The median time of one run, and the distance between the quartiles."""

    ms: float
    spread_ms: float
    rounds: int


def timing_cases(generator: Generator, batches: Sequence[int], steps: int, pattern: str) -> list[Case]:
    """The user's inputs, or a case with rows of many lengths for each batch size. Raises NoInputs."""

    def choose_valid(rows: int, columns: int, rng: np.random.Generator) -> Array:
        lengths = rng.integers(max(1, columns // 10), columns + 1, rows) if rows > 1 else np.array([(columns + 1) // 2])
        return padding.place(pattern, lengths, columns, rng)

    if given := generator.given_case():
        return [given]
    sizes = dict.fromkeys(generator.settled(batch, steps) for batch in batches)
    return [generator.case(pattern, *size, choose_valid, np.random.default_rng(0)) for size in sizes]


def race(
    entrants: Mapping[str, Entrant], options: Options, threads: int, seconds: float, baselines: Collection[str]
) -> list[dict[str, Pace]]:
    """The paces in each race. A model that the runtime refuses is left out. It raises if only baselines are left."""
    sessions: dict[str, Session] = {}
    with contextlib.ExitStack() as stack:
        runtime = stack.enter_context(Runtime(options.provider, threads, exact=False, name=options.runtime))
        problems, results = ["there is nothing to time"], []
        try:
            for name, (model, feeds) in entrants.items():
                try:
                    # A CUDA graph replays fixed sizes.
                    session = stack.enter_context(runtime.load(model, capture=model.has_fixed_sizes))
                    session.run(feeds[0])
                    sessions[name] = session
                except Rejected as error:
                    problems.append(f"{runtime.title} cannot run {name} on these inputs: {error}")
            if not sessions.keys() - set(baselines) or not (baselines or len(sessions) == len(entrants)):
                raise MaskfuseError(problems[-1])
            for number, each in enumerate(zip(*(entrants[name].feeds for name in sessions), strict=True), 1):
                options.announce(f"timing {len(sessions)} models, run {number}")
                for session, inputs in zip(sessions.values(), each, strict=True):
                    session.run(inputs)
                results.append(dict(zip(sessions, _paces(list(sessions.values()), seconds), strict=True)))
        except (Rejected, Crashed) as error:
            raise MaskfuseError(f"{runtime.title} cannot run the models on these inputs: {error}") from error
    return results


def _paces(sessions: Sequence[Session], seconds: float) -> list[Pace]:
    """Each session runs the inputs that it last ran."""
    repeats = [max(1, int(_ROUND_SECONDS / session.time(1))) for session in sessions]
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < end:
        rounds.append([1e3 * session.time(count) for session, count in zip(sessions, repeats, strict=True)])
    quartiles = np.quantile(rounds, [0.25, 0.5, 0.75], axis=0).T.tolist()
    return [Pace(median, high - low, len(rounds)) for low, median, high in quartiles]
