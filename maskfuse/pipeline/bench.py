"""Which of two models is faster, or which target suits one model best."""

from __future__ import annotations

import contextlib
import math
import shlex
from collections.abc import Sequence
from dataclasses import replace

from onnx import ModelProto

from maskfuse.errors import MaskfuseError, UncheckedError
from maskfuse.graph.model import Model
from maskfuse.options import Options, Workload
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.inputs.values import NoInputs
from maskfuse.pipeline.compare import Pair
from maskfuse.pipeline.fuse import fuse_model
from maskfuse.pipeline.timing import Entrant, Pace, race, timing_cases
from maskfuse.prepare.fixed_sizes import pinned
from maskfuse.report import Benchmark, Timing
from maskfuse.runtime import REFERENCE

_SOURCE = "the source"
_DEFAULT_STEPS = 64
# A target that gains less than this is within the noise.
_LEAST_USEFUL_SPEEDUP = 1.05
# The pace of a source that does not load, such as one with cuDNN nodes.
_NOT_TIMED = Pace(math.nan, math.nan, 0)


def bench_models(a: ModelProto, b: ModelProto, options: Options, workload: Workload) -> Benchmark:
    """Times two models on the same inputs. If B is streamed, the times are those of one step."""
    pair = Pair.of(Model.of(a), Model.of(b), options)
    cases = _cases(workload, pair.generator, pair.a)
    chunks = [pair.first_chunk(case) for case in cases]
    entrants = {
        "model A": Entrant(pair.a, [case.feeds for case in cases]),
        "model B": Entrant(pair.b, [chunk.feeds for chunk in chunks]),
    }
    races = race(entrants, options, workload.threads, workload.seconds, baselines=())
    is_streamed = bool(pair.b.states)
    timings = []
    for case, chunk, paces in zip(cases, chunks, races, strict=True):
        pace_a = paces["model A"]
        pace_b = paces["model B"]
        if is_streamed:
            pace_a = _per_step(pace_a, case)
            pace_b = _per_step(pace_b, chunk)
        timings.append(_timing(case, pace_a, pace_b))
    return _benchmark(timings, workload, options, per_step=is_streamed)


def bench_targets(proto: ModelProto, options: Options, name: str, workload: Workload) -> Benchmark:
    """Times a model beside what each target makes of it. `name` stands for the model in the suggested command."""
    source = pinned(Model.of(proto), options.fix)
    cases = _cases(workload, Generator(source, options), source)
    converted = _converted_for_each_target(proto, source, replace(options, check=False, threads=workload.threads))
    feeds = [case.feeds for case in cases]
    entrants = {label: Entrant(model, feeds) for label, model in ({_SOURCE: source} | converted).items()}
    baselines = [_SOURCE] if converted else []
    races = race(entrants, options, workload.threads, workload.seconds, baselines)

    is_streamed = bool(source.states)
    timings = []
    for case, paces in zip(cases, races, strict=True):
        if is_streamed:
            paces = {label: _per_step(pace, case) for label, pace in paces.items()}
        timings += _timings_against_source(case, paces)
    result = _benchmark(timings, workload, options, per_step=is_streamed)
    fastest = _fastest(races)
    if fastest == _SOURCE:
        return result
    return replace(result, command=_convert_command(name, fastest, options, workload.threads))


def _cases(workload: Workload, generator: Generator, model: Model) -> list[Case]:
    default_steps = 1 if model.states else _DEFAULT_STEPS
    try:
        return timing_cases(generator, workload.batches, workload.steps or default_steps, workload.padding)
    except NoInputs as error:
        raise UncheckedError(str(error)) from error


def _converted_for_each_target(proto: ModelProto, source: Model, options: Options) -> dict[str, Model]:
    """The results of the targets that suit the runtime and the provider, without any that repeats an earlier model."""
    if options.runtime == REFERENCE:
        targets = ["generic", options.provider, "portable", "unrolled"]
    else:
        targets = ["portable", "generic", "unrolled"]
    # An error under the first target is the user's to see. The others may refuse, as `unrolled` does dynamic steps.
    results = {targets[0]: fuse_model(proto, replace(options, target=targets[0])).model}
    for target in targets[1:]:
        with contextlib.suppress(MaskfuseError):
            results[target] = fuse_model(proto, replace(options, target=target)).model
    seen = [proto, source.whole()]
    distinct = {}
    for target, model in results.items():
        if model not in seen:
            seen.append(model)
            distinct[target] = Model.of(model)
    return distinct


def _timings_against_source(case: Case, paces: dict[str, Pace]) -> list[Timing]:
    """A timing for each target. The source gets one of its own only if nothing else was timed."""
    baseline = paces.get(_SOURCE, _NOT_TIMED)
    targets = [label for label in paces if label != _SOURCE]
    if not targets:
        return [_timing(case, baseline, baseline, _SOURCE)]
    return [_timing(case, baseline, paces[target], target) for target in targets]


def _fastest(races: Sequence[dict[str, Pace]]) -> str:
    """The entrant with the lowest geometric mean time. The source wins unless a target is clearly faster."""
    means = {}
    for label in races[0]:
        times = [paces[label].ms for paces in races]
        means[label] = math.prod(times) ** (1 / len(times))
    if _SOURCE in means:
        means[_SOURCE] /= _LEAST_USEFUL_SPEEDUP
    return min(means, key=lambda label: means[label])


def _convert_command(name: str, target: str, options: Options, threads: int) -> str:
    """The shell command that writes the model as it was timed."""
    words = ["maskfuse", "convert", name, "--target", target]
    if target == "cpu" and threads == 1:
        words += ["--threads", "1"]
    if options.provider != "cpu":
        words += ["--provider", options.provider]
    if options.runtime != REFERENCE:
        words += ["--runtime", options.runtime]
    if options.traced_on:
        words += ["--traced-on", options.traced_on]
    if options.fix:
        for input_name, sizes in options.fix.items():
            words += ["--fix", f"{input_name}:{','.join(map(str, sizes))}"]
    for input_name in options.assume_binary:
        words += ["--assume-binary", input_name]
    return shlex.join(words)


def _per_step(pace: Pace, case: Case) -> Pace:
    steps = case.steps or 1
    return Pace(pace.ms / steps, pace.spread_ms / steps, pace.rounds)


def _timing(case: Case, a: Pace, b: Pace, target: str | None = None) -> Timing:
    return Timing(
        batch=case.batch,
        steps=case.steps,
        a_ms=a.ms,
        a_spread_ms=a.spread_ms,
        b_ms=b.ms,
        b_spread_ms=b.spread_ms,
        speedup=a.ms / b.ms,
        rounds=b.rounds,
        target=target,
    )


def _benchmark(timings: Sequence[Timing], workload: Workload, options: Options, per_step: bool) -> Benchmark:
    padding = workload.padding if options.inputs is None else "given"
    return Benchmark(options.provider, workload.threads, padding, tuple(timings), options.runtime, per_step)
