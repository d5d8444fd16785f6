"""Prints each kind of report as text."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from rich.text import Text

from maskfuse.cli.convert import Outcome
from maskfuse.cli.terminal import print_line, print_table, styled
from maskfuse.report import (
    NOTHING_REWRITTEN,
    Benchmark,
    Comparison,
    Difference,
    Inspection,
    Layer,
    Parity,
    QuantisedOutput,
    Report,
    Timing,
    Trial,
)
from maskfuse.runtime import RUNTIMES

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


def report(result: Report, written: str | None) -> None:
    """Prints what `convert` did. `written` is the path of the output, if there is one."""
    # The warnings of the other layers are among the report's own.
    others = [dataclasses.replace(layer, warnings=()) for layer in result.other_layers]
    _print_layers([*result.layers, *others])
    _print_changes_on_purpose(result)
    _print_tuning(result.tuning)
    print_line(f"nodes: {result.nodes_before} -> {result.nodes_after}")
    _print_checks(result)
    _print_remaining_warnings(result.warnings, result.layers)
    for advice in result.advice:
        print_line(advice)
    if written:
        caveat = " (not confirmed)" if _is_unconfirmed(result) else ""
        print_line(f"wrote {written}", styled(caveat, "yellow"))


def _print_changes_on_purpose(result: Report) -> None:
    for verb, names in (("repaired", result.repaired), ("masked", result.masked)):
        for name in names:
            print_line(styled(f"{verb} ", "yellow"), f"{name}: its results now differ from the source's, on purpose")
    if result.assumed_binary:
        print_line(f"assumed to hold only 0 and 1: {', '.join(result.assumed_binary)}")
    if result.time_axes:
        axes = [f"axis {axis} of {name}" for name, axis in result.time_axes.items()]
        print_line(f"time is {', '.join(axes)}")
    if result.states:
        print_line(f"states to feed, zeros at first and then their _out outputs: {', '.join(result.states)}")


def _lowering_in_words(lowering: str) -> str:
    """The name of a lowering, with an explanation if it needs one. A number may come first, as in "4 lanes"."""
    name = lowering.lstrip("0123456789 ")
    return lowering.removesuffix(name) + _LOWERING_IN_WORDS.get(name, name)


def _print_tuning(trials: Sequence[Trial]) -> None:
    rows = []
    for trial in trials:
        verdict = "chosen" if trial.chosen else ""
        rows.append([styled(_lowering_in_words(trial.lowering)), styled(f"{trial.ms:.3f}"), styled(verdict, "green")])
    if rows:
        print_table(["lowering", "ms", ""], rows)


def _print_checks(result: Report) -> None:
    if result.trial_run:
        print_line("nothing to rewrite; trial run in ONNX Runtime ", _verdict(result.trial_run))
    if result.parity != NOTHING_REWRITTEN:
        print_line(f"whole model {_where_run(result)}: parity ", _verdict(result.parity))
    if result.keras:
        print_line("against Keras: parity ", _verdict(result.keras))
    if result.int8:
        print_line("int8 against float32: parity ", _verdict(result.int8))
    if result.quantised:
        _print_quantised_outputs(result.quantised)


def _is_unconfirmed(result: Report) -> bool:
    """Whether the written file needs the caveat "not confirmed". A model that is unchanged and runs needs none."""
    if result.trial_run and result.trial_run.status == "failed":
        return True
    if result.trial_run and result.parity != NOTHING_REWRITTEN:
        return not result.confirmed
    return not result.confirmed and any(layer.status == "fused" for layer in result.layers)


def heading(title: str) -> None:
    print_line(styled(f"== {title}", "bold"))


def summary(outcomes: Sequence[Outcome]) -> None:
    """Prints a line for each model of a conversion of several, and how many were written."""
    heading("summary")
    for outcome in outcomes:
        if outcome.report and outcome.written:
            counts = _counts_of_layers(outcome.report)
            print_line(styled("ok      ", "green"), f"{outcome.model} -> {outcome.written} ({counts})")
        else:
            print_line(styled("failed  ", "red"), f"{outcome.model}: {outcome.error}")
    written = [outcome for outcome in outcomes if outcome.written]
    print_line(f"{len(written)} of {len(outcomes)} models written")


def _counts_of_layers(result: Report) -> str:
    statuses = [layer.status for layer in result.layers]
    counts = f"{statuses.count('fused')} fused, {statuses.count('kept')} kept"
    if _is_unconfirmed(result):
        counts += ", not confirmed"
    return counts


def inspection(result: Inspection) -> None:
    _print_layers(result.layers)
    _print_remaining_warnings(result.warnings, result.layers)
    print_line(f"{result.nodes} nodes, opset {result.opset}")


def comparison(result: Comparison, saved: str | None) -> None:
    """Prints what `check` found. `saved` is the file with the failing inputs, if one was written."""
    if result.quantised:
        _print_quantised_outputs(result.quantised)
    elif result.grid:
        _print_grid(result.grid)
    print_line(f"parity {_where_run(result)} ", _verdict(result.parity))
    _print_warnings(result.warnings)
    if saved:
        print_line(f"saved the failing inputs to {saved}")


def _print_grid(grid: Sequence[Difference]) -> None:
    """Prints a table with a row for each padding pattern, and a column for each output."""
    cells = {(entry.pattern, entry.output): _grid_cell(entry) for entry in grid}
    patterns = dict.fromkeys(entry.pattern for entry in grid)
    outputs = dict.fromkeys(entry.output for entry in grid)
    rows = []
    for pattern in patterns:
        differences = [cells[pattern, output] for output in outputs]
        rows.append([styled(pattern), *differences])
    print_table(["padding", *outputs], rows)


def _grid_cell(entry: Difference) -> Text:
    size = _number_or_dash(entry.max_difference, ".1e")
    if entry.passed:
        return styled(f"{size} ok", "green")
    return styled(f"{size} FAIL", "red")


def _print_quantised_outputs(outputs: Sequence[QuantisedOutput]) -> None:
    print_table(["output", "error", "spread", "share", "top labels that agree"], map(_quantised_row, outputs))


def _quantised_row(output: QuantisedOutput) -> list[Text]:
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


def benchmark(result: Benchmark) -> None:
    compares_targets = any(timing.target for timing in result.timings)
    if compares_targets:
        header = ["batch", "steps", "target", "source ms (spread)", "ms (spread)", "speed-up"]
    else:
        header = ["batch", "steps", "A ms (spread)", "B ms (spread)", "speed-up"]
    digits = 4 if result.per_step else 3
    print_table(header, [_timing_row(timing, digits) for timing in result.timings])
    setting = f"{_where_run(result)}, threads: {result.threads}, padding: {result.padding}"
    measure = "medians for one step" if result.per_step else "medians"
    print_line(f"{setting}; {measure}, with interquartile ranges")
    if compares_targets:
        print_line(result.command or "no target is faster than the source")


def _timing_row(timing: Timing, digits: int) -> list[Text]:
    """The cells for one timing. A model that did not load has NaN for its time, which is shown as a dash."""
    cells = [str(timing.batch or "-"), str(timing.steps or "-")]
    if timing.target:
        cells.append(timing.target)
    for ms, spread in ((timing.a_ms, timing.a_spread_ms), (timing.b_ms, timing.b_spread_ms)):
        cells.append("-" if math.isnan(ms) else f"{ms:.{digits}f} ({spread:.{digits}f})")
    speedup = "-" if math.isnan(timing.speedup) else f"{timing.speedup:.2f}x"
    return [*map(styled, cells), styled(speedup, "bold")]


def _print_layers(layers: Sequence[Layer]) -> None:
    for layer in layers:
        _print_layer(layer)
    if not layers:
        print_line("no recurrent layers found")


def _print_layer(layer: Layer) -> None:
    """Prints a line with the layer's status, name and kind, and indented lines with all else that is known of it."""
    status = styled(layer.status.ljust(_INDENT - 1) + " ", _COLOUR_OF_STATUS.get(layer.status, ""))
    print_line(status, styled(_shortened(layer.name), "bold"), f": {_kind_of(layer)}")
    if layer.cell:
        print_line(_masking_of(layer), indent=_INDENT)
    if layer.lowerings:
        lowerings = [_lowering_in_words(lowering) for lowering in layer.lowerings]
        print_line(f"{layer.form} -> {' or '.join(lowerings)}", indent=_INDENT)
    if layer.reason:
        code = f" [{layer.reason_code}]" if layer.reason_code else ""
        print_line(layer.reason + code, indent=_INDENT)
    if layer.parity:
        print_line("parity ", _verdict(layer.parity), indent=_INDENT)
    _print_warnings(layer.warnings, _INDENT)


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


def _print_warnings(warnings: Iterable[str], indent: int = 0) -> None:
    for warning in warnings:
        print_line(styled("warning: ", "yellow"), warning, indent=indent)


def _print_remaining_warnings(warnings: Iterable[str], layers: Iterable[Layer]) -> None:
    """Prints the warnings that do not already stand under one of these layers."""
    printed = {f"{layer.name}: {text}" for layer in layers for text in layer.warnings}
    _print_warnings(warning for warning in warnings if warning not in printed)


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
