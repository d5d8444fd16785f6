"""Times models in turns, so that a machine that speeds up or slows down treats all alike."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from maskfuse.errors import UncheckedError
from maskfuse.graph.model import Model
from maskfuse.graph.protos import Array
from maskfuse.options import Options
from maskfuse.parity.inputs import padding
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime, Session

_MIN_ROUNDS = 5
# In each round, a fast model is run as many times as fill this time.
_ROUND_SECONDS = 0.005


class Entrant(NamedTuple):
    """A model to time, and its inputs for each race. All entrants have the same number of races."""

    model: Model
    feeds: Sequence[Mapping[str, Array]]


class Pace(NamedTuple):
    """The median time of one run, and the distance between the quartiles."""

    ms: float
    spread_ms: float
    rounds: int
    # Whether the runs were replays of a CUDA graph.
    captured: bool = False


def timing_cases(generator: Generator, batches: Sequence[int], steps: int, pattern: str) -> list[Case]:
    """The user's inputs, or a case with rows of many lengths for each batch size. Raises NoInputs."""

    def choose_valid_steps(rows: int, columns: int, rng: np.random.Generator) -> Array:
        """A [rows, columns] mask with random lengths from a tenth of the steps up. A single row is half valid."""
        if rows > 1:
            shortest = max(1, columns // 10)
            lengths = rng.integers(shortest, columns + 1, rows)
        else:
            half = (columns + 1) // 2
            lengths = np.array([half])
        return padding.place(pattern, lengths, columns, rng)

    given = generator.given_case()
    if given:
        return [given]
    # Where the model fixes its batch, several batch sizes come to the same case.
    sizes = dict.fromkeys(generator.settled(batch, steps) for batch in batches)
    return [generator.case(pattern, *size, choose_valid_steps, np.random.default_rng(0)) for size in sizes]


def race(
    entrants: Mapping[str, Entrant], options: Options, threads: int, seconds: float, baselines: Collection[str]
) -> list[dict[str, Pace]]:
    """Times the entrants on each of their inputs, and returns for each race the paces by the entrants' names.

    Without baselines, every entrant must run. With them, an entrant that the runtime refuses is left out, as long as
    one that is no baseline remains.
    """
    with Runtime(options.provider, threads, exact=False, name=options.runtime, timed=True) as runtime:
        try:
            with _loaded(runtime, entrants, baselines) as sessions:
                return _run_races(sessions, entrants, options, seconds)
        except (Rejected, Crashed) as error:
            raise UncheckedError(f"{runtime.title} cannot run the models on these inputs: {error}") from error


@contextlib.contextmanager
def _loaded(
    runtime: Runtime, entrants: Mapping[str, Entrant], baselines: Collection[str]
) -> Iterator[dict[str, Session]]:
    """A session for each entrant that loads and runs on its first inputs. Raises if too few do, as `race` says."""
    sessions: dict[str, Session] = {}
    problem = "there is nothing to time"
    with contextlib.ExitStack() as stack:
        for name, entrant in entrants.items():
            try:
                # Only a model of fixed sizes can be captured as a CUDA graph.
                session = stack.enter_context(runtime.load(entrant.model, capture=entrant.model.has_fixed_sizes))
                session.run(entrant.feeds[0])
                sessions[name] = session
            except Rejected as error:
                problem = f"{runtime.title} cannot run {name} on these inputs: {error}"
        only_baselines_run = all(name in baselines for name in sessions)
        lacks_a_required_entrant = not baselines and len(sessions) < len(entrants)
        if only_baselines_run or lacks_a_required_entrant:
            raise UncheckedError(problem)
        yield sessions


def _run_races(
    sessions: Mapping[str, Session], entrants: Mapping[str, Entrant], options: Options, seconds: float
) -> list[dict[str, Pace]]:
    """Times all models on each set of feeds in turn. Returns, for each set, the pace of each model by its name."""
    race_count = min(len(entrant.feeds) for entrant in entrants.values())
    races = []
    for index in range(race_count):
        options.announce(f"timing {len(sessions)} models, run {index + 1}")
        for name, session in sessions.items():
            session.run(entrants[name].feeds[index])
        races.append(_paces(sessions, seconds))
    return races


def _paces(sessions: Mapping[str, Session], seconds: float) -> dict[str, Pace]:
    """Times the sessions in turns for at least `seconds`, each on the inputs that it last ran."""
    repeats = {name: max(1, int(_ROUND_SECONDS / session.time(1))) for name, session in sessions.items()}
    milliseconds: dict[str, list[float]] = {name: [] for name in sessions}
    rounds = 0
    end = time.perf_counter() + seconds
    while rounds < _MIN_ROUNDS or time.perf_counter() < end:
        for name, session in sessions.items():
            milliseconds[name].append(1e3 * session.time(repeats[name]))
        rounds += 1
    paces = {}
    for name, times in milliseconds.items():
        low, median, high = np.quantile(times, [0.25, 0.5, 0.75]).tolist()
        paces[name] = Pace(median, high - low, rounds, sessions[name].is_captured())
    return paces
