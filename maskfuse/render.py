"""Each kind of report as text, for the commands and for `print`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from rich.text import Text

from maskfuse.report import (
    NOTHING_REWRITTEN,
    Benchmark,
    Comparison,
    CpuTiming,
    Difference,
    Inspection,
    InterfaceChange,
    Layer,
    Parity,
    QuantisedOutput,
    Report,
    Timing,
    Trial,
)
from maskfuse.runtime import RUNTIMES
from maskfuse.text_blocks import Blocks, as_string, line, styled, table

_COLOUR_OF_STATUS = {
    "fused": "green",
    "fusable": "green",
    "passed": "green",
    "kept": "yellow",
    "not_run": "yellow",
    "failed": "red",
}
_MASKED_OUTPUT_IN_WORDS = {"zero": "emit zeros", "previous": "repeat the previous output", "state": "emit the state"}
# These two values of the JSON report say nothing to a user who has not read the manual.
_LOWERING_IN_WORDS = {
    "lanes": "lanes (rows laid end to end)",
    "lean Loop": "lean Loop (a Loop with the least work in each step)",
}
_INDENT = 8
_LONGEST_NAME = 46


def text_of(document: object) -> str:
    """What the document's command prints, without the lines about files."""
    if isinstance(document, Report):
        return as_string(report(document))
    if isinstance(document, Inspection):
        return as_string(inspection(document))
    if isinstance(document, Comparison):
        return as_string(comparison(document))
    assert isinstance(document, Benchmark)
    return as_string(benchmark(document))


def report(result: Report, written: str | None = None) -> Blocks:
    """What `convert` did. `written` is the path of the output, if there is one."""
    # The warnings of the other layers are among the report's own.
    others = [dataclasses.replace(layer, warnings=()) for layer in result.other_layers]
    yield from _layers([*result.layers, *others])
    yield from _changes_on_purpose(result)
    yield from _interface(result.interface)
    yield from _tuning(result.tuning)
    yield line(f"nodes: {result.nodes_before} -> {result.nodes_after}")
    yield from _checks(result)
    yield from _remaining_warnings(result.warnings, result.layers)
    for advice in result.advice:
        yield line(advice)
    if written:
        caveat = " (not confirmed)" if _is_unconfirmed(result) else ""
        yield line(f"wrote {written}", styled(caveat, "yellow"))


def _changes_on_purpose(result: Report) -> Blocks:
    """The lines on what options changed or assumed: repairs, masks, axes of time, and how to feed a stream."""
    for verb, names in (("repaired", result.repaired), ("masked", result.masked)):
        for name in names:
            yield line(styled(f"{verb} ", "yellow"), f"{name}: its results now differ from the source's, on purpose")
    if result.assumed_binary:
        yield line(f"assumed to hold only 0 and 1: {', '.join(result.assumed_binary)}")
    if result.time_axes:
        axes = [f"axis {axis} of {name}" for name, axis in result.time_axes.items()]
        yield line(f"time is {', '.join(axes)}")
    if result.hop:
        delays = ", ".join(f"{steps} for {name}" for name, steps in result.delays.items())
        yield line(f"hop: {result.hop}; delay in steps: {delays}")
    if result.states:
        yield line(f"states to feed, zeros at first and then their _out outputs: {', '.join(result.states)}")


def _interface(changes: Iterable[InterfaceChange]) -> Blocks:
    """One line for each input or output that was added, removed or changed."""
    for change in changes:
        subject = f"{change.role} {change.name}"
        if change.before is None:
            yield line(f"added {subject}: {change.after}")
        elif change.after is None:
            yield line(f"removed {subject}")
        else:
            yield line(f"changed {subject}: {change.before} -> {change.after}")


def _lowering_in_words(lowering: str) -> str:
    """The name of a lowering, with an explanation if it needs one. A number may come first, as in "4 lanes"."""
    name = lowering.lstrip("0123456789 ")
    return lowering.removesuffix(name) + _LOWERING_IN_WORDS.get(name, name)


def _tuning(trials: Sequence[Trial]) -> Blocks:
    """A table of the lowerings that were timed, with the chosen one marked. Nothing if none was timed."""
    rows = []
    for trial in trials:
        verdict = "chosen" if trial.chosen else ""
        rows.append([styled(_lowering_in_words(trial.lowering)), styled(f"{trial.ms:.3f}"), styled(verdict, "green")])
    if rows:
        yield table(["lowering", "ms", ""], rows)


def _checks(result: Report) -> Blocks:
    """One line with the verdict of each check on the whole model, and the errors of quantised outputs."""
    if result.trial_run:
        yield line("nothing to rewrite; trial run in ONNX Runtime ", _verdict(result.trial_run))
    if result.parity != NOTHING_REWRITTEN:
        yield line(f"whole model {_where_run(result)}: parity ", _verdict(result.parity))
    if result.keras:
        yield line("against Keras: parity ", _verdict(result.keras))
    if result.int8:
        yield line("int8 against float32: parity ", _verdict(result.int8))
    if result.quantised:
        yield from _quantised_outputs(result.quantised)


def _is_unconfirmed(result: Report) -> bool:
    """Whether the written file needs the caveat "not confirmed". A model that is unchanged and runs needs none."""
    if result.trial_run and result.trial_run.status == "failed":
        return True
    if result.trial_run and result.parity != NOTHING_REWRITTEN:
        return not result.confirmed
    return not result.confirmed and any(layer.status == "fused" for layer in result.layers)


def counts_of_layers(result: Report | Inspection) -> str:
    """As in `2 fused, 1 kept`."""
    statuses = [layer.status for layer in result.layers]
    kept = f"{statuses.count('kept')} kept"
    if isinstance(result, Inspection):
        caveat = ", but convert would stop" if result.obstacles else ""
        return f"{statuses.count('fusable')} fusable, {kept}{caveat}"
    counts = f"{statuses.count('fused')} fused, {kept}"
    if _is_unconfirmed(result):
        counts += ", not confirmed"
    return counts


def inspection(result: Inspection) -> Blocks:
    """The report of `inspect`: the layers, changes of interface, obstacles, warnings, and the model's size."""
    yield from _layers(result.layers)
    yield from _interface(result.interface)
    for obstacle in result.obstacles:
        yield line(styled("convert would stop: ", "red"), obstacle.message)
    yield from _remaining_warnings(result.warnings, result.layers)
    yield line(f"{result.nodes} nodes, opset {result.opset}")


def comparison(result: Comparison, saved: str | None = None) -> Blocks:
    """What `check` found. `saved` is the file with the failing inputs, if one was written."""
    if result.quantised:
        yield from _quantised_outputs(result.quantised)
    elif result.grid:
        yield from _grid(result.grid)
    yield line(f"parity {_where_run(result)} ", _verdict(result.parity))
    yield from _warnings(result.warnings)
    if saved:
        yield line(f"saved the failing inputs to {saved}")


def _grid(grid: Sequence[Difference]) -> Blocks:
    """A table with a row for each padding pattern, and a column for each output."""
    cells = {(entry.pattern, entry.output): _grid_cell(entry) for entry in grid}
    patterns = dict.fromkeys(entry.pattern for entry in grid)
    outputs = dict.fromkeys(entry.output for entry in grid)
    rows = []
    for pattern in patterns:
        differences = [cells[pattern, output] for output in outputs]
        rows.append([styled(pattern), *differences])
    yield table(["padding", *outputs], rows)


def _grid_cell(entry: Difference) -> Text:
    size = _number_or_dash(entry.max_difference, ".1e")
    if entry.passed:
        return styled(f"{size} ok", "green")
    return styled(f"{size} FAIL", "red")


def _quantised_outputs(outputs: Sequence[QuantisedOutput]) -> Blocks:
    yield table(["output", "error", "spread", "share", "top labels that agree"], map(_quantised_row, outputs))


def _quantised_row(output: QuantisedOutput) -> list[Text]:
    """One output's row in the int8 table: its error, its spread, their ratio, and how many labels agree."""
    share = None
    if output.error is not None and output.spread:
        share = output.error / output.spread
    cells = [
        output.output,
        _number_or_dash(output.error, ".2g"),
        _number_or_dash(output.spread, ".2g"),
        _number_or_dash(share, ".1%"),
        f"{output.labels_agreeing} of {output.labels}" if output.labels else "-",
    ]
    return [styled(cell) for cell in cells]


def benchmark(result: Benchmark) -> Blocks:
    """The report of `bench`: a table of timings, how they were taken, and the command for the best target, if any."""
    compares_targets = any(timing.target for timing in result.timings)
    if compares_targets:
        header = ["batch", "steps", "target", "source ms (spread)", "ms (spread)", "speed-up"]
    else:
        header = ["batch", "steps", "A ms (spread)", "B ms (spread)", "speed-up"]
    digits = 4 if result.per_step else 3
    yield table(header, [_timing_row(timing, digits) for timing in result.timings])
    setting = f"{_where_run(result)}, threads: {result.threads}, padding: {result.padding}"
    measure = "medians for one step" if result.per_step else "medians"
    yield line(f"{setting}; {measure}, with interquartile ranges")
    for beside in result.on_cpu:
        yield line(_cpu_beside_gpu(beside, digits))
    if any(timing.a_captured or timing.b_captured for timing in result.timings):
        yield line('* replayed as a CUDA graph; for that speed, follow the recipe under "cuda" in docs/targets.md')
    if compares_targets:
        yield line(result.command or "no target is faster than the source")


def _cpu_beside_gpu(timing: CpuTiming, digits: int) -> str:
    winner = "CPU" if timing.cpu_wins else "GPU"
    where = f"batch {timing.batch}: " if timing.batch else ""
    times = f"{timing.cpu_ms:.{digits}f} ms on the CPU ({timing.fastest}), {timing.gpu_ms:.{digits}f} on the GPU"
    return f"{where}the {winner} is faster; at best {times}"


def _time_cell(ms: float, spread: float, is_captured: bool, digits: int) -> str:
    """A median with its spread. A model that did not load has NaN for its time, which is shown as a dash."""
    if math.isnan(ms):
        return "-"
    mark = " *" if is_captured else ""
    return f"{ms:.{digits}f} ({spread:.{digits}f}){mark}"


def _timing_row(timing: Timing, digits: int) -> list[Text]:
    """The cells for one timing."""
    cells = [str(timing.batch or "-"), str(timing.steps or "-")]
    if timing.target:
        cells.append(timing.target)
    cells.append(_time_cell(timing.a_ms, timing.a_spread_ms, timing.a_captured, digits))
    cells.append(_time_cell(timing.b_ms, timing.b_spread_ms, timing.b_captured, digits))
    speedup = "-" if math.isnan(timing.speedup) else f"{timing.speedup:.2f}x"
    return [*map(styled, cells), styled(speedup, "bold")]


def _layers(layers: Sequence[Layer]) -> Blocks:
    for layer in layers:
        yield from _layer(layer)
    if not layers:
        yield line("no recurrent layers found")


def _layer(layer: Layer) -> Blocks:
    """A line with the layer's status, name and kind, and indented lines with all else that is known of it."""
    status = styled(layer.status.ljust(_INDENT - 1) + " ", _COLOUR_OF_STATUS.get(layer.status, ""))
    yield line(status, styled(_shortened(layer.name), "bold"), f": {_kind_of(layer)}")
    if layer.cell:
        yield line(_masking_of(layer), indent=_INDENT)
    if layer.lowerings:
        lowerings = [_lowering_in_words(lowering) for lowering in layer.lowerings]
        yield line(f"{layer.form} -> {' or '.join(lowerings)}", indent=_INDENT)
    if layer.reason:
        code = f" [{layer.reason_code}]" if layer.reason_code else ""
        yield line(layer.reason + code, indent=_INDENT)
    if layer.parity:
        yield line("parity ", _verdict(layer.parity), indent=_INDENT)
    yield from _warnings(layer.warnings, _INDENT)


def _shortened(name: str) -> str:
    """The end of a long name, which is the part that tells layers apart."""
    if len(name) <= _LONGEST_NAME:
        return name
    kept_characters = _LONGEST_NAME - len("...")
    return "..." + name[-kept_characters:]


def _kind_of(layer: Layer) -> str:
    """As in `LSTM 16 -> 32 forward`, or only the source form if the cell is not known."""
    if not layer.cell:
        return layer.form
    kind = f"{layer.cell} {layer.input_size or '?'} -> {layer.hidden_size or '?'}"
    if layer.direction:
        kind += f" {layer.direction}"
    return kind


def _masking_of(layer: Layer) -> str:
    if not layer.mask:
        return "no mask"
    if not layer.masked_output:
        return f"mask {layer.mask}"
    return f"mask {layer.mask}; masked steps {_MASKED_OUTPUT_IN_WORDS[layer.masked_output]}"


def _warnings(warnings: Iterable[str], indent: int = 0) -> Blocks:
    for warning in warnings:
        yield line(styled("warning: ", "yellow"), warning, indent=indent)


def _remaining_warnings(warnings: Iterable[str], layers: Iterable[Layer]) -> Blocks:
    """The warnings that do not already stand under one of these layers."""
    printed = {f"{layer.name}: {text}" for layer in layers for text in layer.warnings}
    yield from _warnings(warning for warning in warnings if warning not in printed)


def _verdict(parity: Parity) -> Text:
    """As in `passed, largest difference 1.2e-07`, with the status in its colour."""
    verdict = styled(parity.status.replace("_", " "), _COLOUR_OF_STATUS[parity.status])
    if parity.max_difference is not None:
        verdict += styled(f", largest difference {parity.max_difference:.1e}")
    if parity.detail:
        verdict += styled(f": {parity.detail}")
    return verdict


def _where_run(result: Report | Comparison | Benchmark) -> str:
    return f"in {RUNTIMES[result.runtime].title} on {result.provider}"


def _number_or_dash(number: float | None, number_format: str) -> str:
    return "-" if number is None else format(number, number_format)
