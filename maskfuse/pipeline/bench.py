"""Which of two models is faster, or which target suits one model best."""

from __future__ import annotations

import contextlib
import functools
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from onnx import ModelProto

from maskfuse.errors import MaskfuseError, UncheckedError
from maskfuse.graph.model import Model
from maskfuse.options import Options, Workload
from maskfuse.parity.feeding import hop_of
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.inputs.values import NoInputs
from maskfuse.pipeline.compare import Pair
from maskfuse.pipeline.fuse import fuse_model
from maskfuse.pipeline.timing import Entrant, Pace, race, timing_cases
from maskfuse.prepare.fixed_sizes import pinned
from maskfuse.report import Benchmark, CpuTiming, Timing
from maskfuse.runtime import REFERENCE
from maskfuse.targets import TargetName

_SOURCE = "the source"
_DEFAULT_STEPS = 64
# A target that gains less than this is within the noise.
_LEAST_USEFUL_SPEEDUP = 1.05
# The pace of a source that does not load, such as one with cuDNN nodes.
_NOT_TIMED = Pace(math.nan, math.nan, 0)

# For each case, the pace of each model by its label.
_Races = list[dict[str, Pace]]


def bench_models(a: ModelProto, b: ModelProto, options: Options, workload: Workload) -> Benchmark:
    """Times two models on the same inputs. If B is streamed, the times are those of one step."""
    pair = Pair.of(Model.of(a), Model.of(b), options)
    cases = _cases(workload, pair.generator, pair.a, hop_of(pair.b))
    chunks = [pair.first_chunk(case) for case in cases]
    entrants = {
        "model A": Entrant(pair.a, [case.feeds for case in cases]),
        "model B": Entrant(pair.b, [chunk.feeds for chunk in chunks]),
    }
    is_streamed = bool(pair.b.states)

    def race_with(options: Options) -> _Races:
        """Times both models under these options. Against a streamed model, the times are divided by the steps."""
        races = race(entrants, options, workload.threads, workload.seconds, baselines=())
        if is_streamed:
            for case, chunk, paces in zip(cases, chunks, races, strict=True):
                paces["model A"] = _per_step(paces["model A"], case)
                paces["model B"] = _per_step(paces["model B"], chunk)
        return races

    races = race_with(options)
    timings = [_timing(case, paces["model A"], paces["model B"]) for case, paces in zip(cases, races, strict=True)]
    result = _benchmark(timings, workload, options, per_step=is_streamed)
    return replace(result, on_cpu=_beside_the_cpu(cases, races, race_with, options))


def bench_targets(proto: ModelProto, options: Options, name: str, workload: Workload) -> Benchmark:
    """Times a model beside what each target makes of it. `name` stands for the model in the suggested command."""
    source = pinned(Model.of(proto), options.fix)
    cases = _cases(workload, Generator(source, options), source, hop_of(source))
    race_with = functools.partial(_race_targets, proto, source, cases, workload)
    races = race_with(options)
    timings = []
    for case, paces in zip(cases, races, strict=True):
        timings += _timings_against_source(case, paces)
    result = _benchmark(timings, workload, options, per_step=bool(source.states))
    result = replace(result, on_cpu=_beside_the_cpu(cases, races, race_with, options))
    fastest = _fastest(races)
    if fastest == _SOURCE:
        return result
    return replace(result, command=_convert_command(name, fastest, options, workload.threads))


def _race_targets(proto: ModelProto, source: Model, cases: list[Case], workload: Workload, options: Options) -> _Races:
    """Times the source and each target's result. A streamed model's times are those of one step."""
    converted = _converted_for_each_target(proto, source, replace(options, check=False, threads=workload.threads))
    feeds = [case.feeds for case in cases]
    entrants = {label: Entrant(model, feeds) for label, model in ({_SOURCE: source} | converted).items()}
    baselines = [_SOURCE] if converted else []
    races = race(entrants, options, workload.threads, workload.seconds, baselines)
    if source.states:
        for case, paces in zip(cases, races, strict=True):
            for label, pace in paces.items():
                paces[label] = _per_step(pace, case)
    return races


def _beside_the_cpu(
    cases: list[Case], races: _Races, race_with: Callable[[Options], _Races], options: Options
) -> tuple[CpuTiming, ...]:
    """After races on a GPU, runs them again on the CPU, and sets the best times of the two side by side."""
    if options.provider == "cpu":
        return ()
    try:
        cpu_races = race_with(replace(options, provider="cpu"))
    except UncheckedError:
        # The CPU lacks some kernels that the GPU has. The GPU's times are still of use.
        return ()
    timings = []
    for case, on_gpu, on_cpu in zip(cases, races, cpu_races, strict=True):
        fastest = _fastest_in(on_cpu)
        cpu_ms = on_cpu[fastest].ms
        gpu_ms = on_gpu[_fastest_in(on_gpu)].ms
        timings.append(CpuTiming(case.batch, case.steps, fastest, cpu_ms, gpu_ms, cpu_wins=cpu_ms < gpu_ms))
    return tuple(timings)


def _fastest_in(paces: Mapping[str, Pace]) -> str:
    return min(paces, key=lambda label: paces[label].ms)


def _cases(workload: Workload, generator: Generator, model: Model, hop: int) -> list[Case]:
    default_steps = hop if model.states else _DEFAULT_STEPS * hop
    try:
        return timing_cases(generator, workload.batches, workload.steps or default_steps, workload.padding)
    except NoInputs as error:
        raise UncheckedError(str(error)) from error


def _converted_for_each_target(proto: ModelProto, source: Model, options: Options) -> dict[str, Model]:
    """The results of the targets that suit the runtime and the provider, without any that repeats an earlier model."""
    targets: list[TargetName]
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
    distinct: dict[str, Model] = {}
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
    return pace._replace(ms=pace.ms / steps, spread_ms=pace.spread_ms / steps)


def _timing(case: Case, a: Pace, b: Pace, target: str | None = None) -> Timing:
    """The report's row for one case, from the measured paces of models A and B."""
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
        a_captured=a.captured,
        b_captured=b.captured,
    )


def _benchmark(timings: Sequence[Timing], workload: Workload, options: Options, per_step: bool) -> Benchmark:
    padding = workload.padding if options.inputs is None else "given"
    return Benchmark(options.provider, workload.threads, padding, tuple(timings), options.runtime, per_step)
