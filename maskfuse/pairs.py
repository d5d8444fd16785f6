"""Two models side by side: whether they agree, and which is faster."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np
from onnx import ModelProto

from maskfuse.errors import MaskfuseError
from maskfuse.graph.analyse import analyse
from maskfuse.graph.bulk import detach
from maskfuse.graph.protos import Array, required_inputs
from maskfuse.options import PADDINGS, Options, require_one_of
from maskfuse.parity import padding
from maskfuse.parity.compare import compare, feeds_for, not_run
from maskfuse.parity.gaps import Tolerance
from maskfuse.parity.given import describe_sizes
from maskfuse.parity.inputs import Case, Generator, NoInputs
from maskfuse.parity.roles import roles_of
from maskfuse.parity.rounding import Subject
from maskfuse.parity.runtime import Rejected, Runtime, Session
from maskfuse.report import Benchmark, Comparison, Timing

_MIN_ROUNDS, _ROUND_SECONDS = 5, 0.005


def _prepare(a: ModelProto, b: ModelProto, options: Options) -> tuple[Subject, Subject, Generator]:
    """Inputs must suit both models, and only one of the two may show where its padding is."""
    first, second = Subject(*detach(a), "model A"), Subject(*detach(b), "model B")
    inputs = [required_inputs(model.graph) for model in (a, b)]
    if len(inputs[0]) != len(inputs[1]):
        names = [[value.name for value in values] for values in inputs]
        raise MaskfuseError(f"the models take different inputs: A has {names[0]}, and B has {names[1]}")
    generator = Generator(analyse(first.model, first.bulk), options)
    others = roles_of(analyse(second.model, second.bulk))
    if (by_name := {role.name: role for role in others}).keys() == {role.name for role in generator.roles}:
        others = [by_name[role.name] for role in generator.roles]
    for role, other in zip(generator.roles, others, strict=True):
        role.padding = other.padding if role.padding is None else role.padding
        role.vocabulary = min(filter(None, (role.vocabulary, other.vocabulary)), default=None)
        if role.sizes is not None and other.sizes is not None:
            pairs = list(zip(role.sizes, other.sizes, strict=False))
            if len(role.sizes) != len(other.sizes) or any(x and y and x != y for x, y in pairs):
                shapes = describe_sizes(role.sizes), describe_sizes(other.sizes)
                raise MaskfuseError(f"input {role.name!r} is {shapes[0]} for model A, but {shapes[1]} for model B")
            role.sizes = [x or y for x, y in pairs]
    return first, second, generator


def check_models(a: ModelProto, b: ModelProto, options: Options) -> Comparison:
    first, second, generator = _prepare(a, b, options)
    if len(first.outputs) != len(second.outputs):
        raise MaskfuseError(f"the models give different outputs: A has {first.outputs}, and B has {second.outputs}")
    with Runtime(options.provider) as runtime:
        try:
            cases = generator.cases()
        except NoInputs as error:
            return not_run(options.provider, str(error))
        tolerance = Tolerance.choose(options, first.model, second.model)
        return compare(runtime, first, second, cases, tolerance, lambda text: options.announce(f"checking {text}"))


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
    first, second, generator = _prepare(a, b, options)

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
            Runtime(options.provider, threads, exact=False) as runtime,
            runtime.load(first.model, first.bulk) as session_a,
            runtime.load(second.model, second.bulk) as session_b,
        ):
            for number, case in enumerate(cases, 1):
                options.announce(f"timing batch {case.batch} ({number} of {len(cases)})")
                session_a.run(case.feeds)
                session_b.run(feeds_for(second, first, case.feeds))
                timings.append(_race(case, [session_a, session_b], seconds))
    except NoInputs as error:
        raise MaskfuseError(str(error)) from error
    except Rejected as error:
        raise MaskfuseError(f"ONNX Runtime cannot run both models on these inputs: {error}") from error
    return Benchmark(options.provider, threads, "given" if given else pattern, tuple(timings))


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
