"""Which of two models is faster, or which target suits one model best."""

from __future__ import annotations

import contextlib
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx import ModelProto

from maskfuse.errors import MaskfuseError
from maskfuse.graph.model import Model
from maskfuse.options import PADDINGS, Options, require_one_of
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.inputs.values import NoInputs
from maskfuse.pipeline.compare import Pair
from maskfuse.pipeline.fuse import fuse_model
from maskfuse.pipeline.timing import Entrant, Pace, race, timing_cases
from maskfuse.prepare.fixed_sizes import pinned
from maskfuse.report import Benchmark, Timing
from maskfuse.runtime import REFERENCE

_SOURCE, _STEPS = "the source", 64
# A target that gains less than this is within the noise.
_WORTH_IT = 1.05


@dataclass(frozen=True)
class Workload:
    batches: Sequence[int]
    steps: int | None
    padding: str
    threads: int
    seconds: float

    def __post_init__(self) -> None:
        require_one_of("padding", self.padding, PADDINGS)
        counts = [*self.batches, self.threads, *([] if self.steps is None else [self.steps])]
        if not self.batches or min(counts) < 1 or not 0 <= self.seconds < math.inf:
            raise MaskfuseError("batch sizes, steps and threads must be at least 1, and seconds at least 0")

    def cases(self, generator: Generator, model: Model) -> list[Case]:
        try:
            return timing_cases(generator, self.batches, self.steps or (1 if model.states else _STEPS), self.padding)
        except NoInputs as error:
            raise MaskfuseError(str(error)) from error

    def result(self, timings: Sequence[Timing], options: Options, per_step: bool) -> Benchmark:
        padding = self.padding if options.inputs is None else "given"
        return Benchmark(options.provider, self.threads, padding, tuple(timings), options.runtime, per_step)


def bench_models(a: ModelProto, b: ModelProto, options: Options, load: Workload) -> Benchmark:
    pair = Pair.of(Model.of(a), Model.of(b), options)
    cases, timings = load.cases(pair.generator, pair.a), []
    chunks = [pair.first_chunk(case) for case in cases]
    entrants = {
        "model A": Entrant(pair.a, [c.feeds for c in cases]),
        "model B": Entrant(pair.b, [c.feeds for c in chunks]),
    }
    for case, chunk, paces in zip(cases, chunks, race(entrants, options, load.threads, load.seconds, ()), strict=True):
        steps = (case.steps, chunk.steps) if pair.b.states else (1, 1)
        timings.append(_timing(case, _each(paces["model A"], steps[0]), _each(paces["model B"], steps[1])))
    return load.result(timings, options, bool(pair.b.states))


def bench_targets(proto: ModelProto, options: Options, name: str, load: Workload) -> Benchmark:
    """`name` is what the command calls the model."""
    source = pinned(Model.of(proto), options.fix)
    cases, timings = load.cases(Generator(source, options), source), []
    models = {_SOURCE: source} | _for_each_target(proto, source, replace(options, check=False, threads=load.threads))
    entrants = {key: Entrant(model, [case.feeds for case in cases]) for key, model in models.items()}
    races = race(entrants, options, load.threads, load.seconds, [_SOURCE] if len(models) > 1 else ())
    for case, paces in zip(cases, races, strict=True):
        own = {key: _each(pace, case.steps if source.states else 1) for key, pace in paces.items()}
        # A source that does not load, as one with cuDNN nodes, has no time.
        baseline = own.get(_SOURCE, Pace(math.nan, math.nan, 0))
        timings += [_timing(case, baseline, pace, key) for key, pace in own.items() if key != _SOURCE or len(own) == 1]
    means = {key: math.prod(paces[key].ms for paces in races) ** (1 / len(races)) for key in races[0]}
    best = min(means, key=lambda key: means[key] / (_WORTH_IT if key == _SOURCE else 1))
    command = None if best == _SOURCE else _command(name, best, options, load.threads)
    return replace(load.result(timings, options, bool(source.states)), command=command)


def _for_each_target(proto: ModelProto, source: Model, options: Options) -> dict[str, Model]:
    """Those that suit the runtime and the provider, and write something of their own."""
    first, *others = ("generic", options.provider) if options.runtime == REFERENCE else ("portable", "generic")
    made = {first: fuse_model(proto, replace(options, target=first)).model}
    for target in dict.fromkeys([*others, "portable", "unrolled"]):
        with contextlib.suppress(MaskfuseError):  # `unrolled` needs fixed steps
            made[target] = made.get(target) or fuse_model(proto, replace(options, target=target)).model
    seen = [proto, source.whole(), *made.values()]
    return {key: Model.of(model) for at, (key, model) in enumerate(made.items(), 2) if model not in seen[:at]}


def _command(name: str, target: str, options: Options, threads: int) -> str:
    words = ["maskfuse", "convert", name, "--target", target]
    flags = [
        *([("--threads", "1")] if target == "cpu" and threads == 1 else []),
        *([("--provider", options.provider)] if options.provider != "cpu" else []),
        *([("--runtime", options.runtime)] if options.runtime != REFERENCE else []),
        *([("--traced-on", options.traced_on)] if options.traced_on else []),
        *(("--fix", f"{key}:{','.join(map(str, sizes))}") for key, sizes in (options.fix or {}).items()),
        *(("--assume-binary", key) for key in options.assume_binary),
    ]
    return shlex.join([*words, *(word for flag in flags for word in flag)])


def _each(pace: Pace, steps: int | None) -> Pace:
    return Pace(pace.ms / (steps or 1), pace.spread_ms / (steps or 1), pace.rounds)


def _timing(case: Case, a: Pace, b: Pace, target: str | None = None) -> Timing:
    return Timing(case.batch, case.steps, a.ms, a.spread_ms, b.ms, b.spread_ms, a.ms / b.ms, b.rounds, target)
