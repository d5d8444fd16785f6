"""Reports as text for a terminal. Everything goes through `_text`, so that no name is read as markup or an escape."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from maskfuse._text import printable
from maskfuse.options import Progress
from maskfuse.report import (
    NOTHING_REWRITTEN,
    Benchmark,
    Comparison,
    Inspection,
    Layer,
    Parity,
    QuantisedOutput,
    Report,
    Timing,
)
from maskfuse.runtime import RUNTIMES

_STYLES = {
    "fused": "green",
    "fusable": "green",
    "passed": "green",
    "kept": "yellow",
    "not_run": "yellow",
    "failed": "red",
}
_EMITS = {"zero": "emit zeros", "previous": "repeat the previous output", "state": "emit the state"}
# Off a terminal, progress is a line now and then, and only once the wait is long enough to notice.
_QUIET_SECONDS = 2.0
_INDENT, _LONGEST_NAME = 8, 46


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style=style)


def _print(*parts: Text | str, indent: int = 0) -> None:
    """Only a terminal gets its lines wrapped, so that a log can be searched."""
    console, text = Console(soft_wrap=True), Text.assemble(*(_text(p) if isinstance(p, str) else p for p in parts))
    for line in text.wrap(console, console.width - indent) if console.is_terminal and indent else [text]:
        console.print(Text(" " * indent) + line)


def _print_table(header: Iterable[str], rows: Iterable[Iterable[Text]]) -> None:
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(_text(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    Console().print(table)


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    console, last = Console(stderr=True, soft_wrap=True), time.monotonic()

    def log(message: str) -> None:
        nonlocal last
        if time.monotonic() - last > _QUIET_SECONDS:
            last = time.monotonic()
            console.print(_text(message))

    if not console.is_terminal:
        yield log
        return
    with console.status("working") as status:
        yield lambda message: status.update(_text(message))


def _parity(parity: Parity) -> Text:
    verdict = _text(parity.status.replace("_", " "), _STYLES[parity.status])
    if parity.max_difference is not None:
        verdict += _text(f", largest difference {parity.max_difference:.1e}")
    return verdict + _text(f": {parity.detail}") if parity.detail else verdict


def _place(result: Report | Comparison | Benchmark) -> str:
    return f"in {RUNTIMES[result.runtime].title} on {result.provider}"


def _layer(layer: Layer) -> None:
    cell = f": {layer.cell} {layer.input_size or '?'} -> {layer.hidden_size or '?'} {layer.direction or ''}"
    name = layer.name if len(layer.name) <= _LONGEST_NAME else f"...{layer.name[3 - _LONGEST_NAME :]}"
    status = _text(f"{layer.status:{_INDENT - 1}} ", _STYLES.get(layer.status, ""))
    _print(status, _text(name, "bold"), cell.rstrip() if layer.cell else f": {layer.form}")
    if layer.cell:
        emit = f"; masked steps {_EMITS[layer.masked_output]}" if layer.masked_output else ""
        _print(f"mask {layer.mask}{emit}" if layer.mask else "no mask", indent=_INDENT)
    if layer.lowerings:
        _print(f"{layer.form} -> {' or '.join(layer.lowerings)}", indent=_INDENT)
    if layer.reason:
        _print(layer.reason + (f" [{layer.reason_code}]" if layer.reason_code else ""), indent=_INDENT)
    if layer.parity:
        _print("parity ", _parity(layer.parity), indent=_INDENT)
    _warnings(layer.warnings, _INDENT)


def _layers(layers: tuple[Layer, ...], none: str) -> None:
    for layer in layers:
        _layer(layer)
    if not layers:
        _print(none)


def _warnings(warnings: Iterable[str], indent: int = 0) -> None:
    for warning in warnings:
        _print(_text("warning: ", "yellow"), warning, indent=indent)


def _other_warnings(warnings: Iterable[str], layers: Iterable[Layer]) -> None:
    """Prints those that do not already stand under one of these layers."""
    printed = {f"{layer.name}: {text}" for layer in layers for text in layer.warnings}
    _warnings(warning for warning in warnings if warning not in printed)


def report(result: Report, written: str | None) -> None:
    # The warnings of the other layers are among the report's own.
    others = (dataclasses.replace(layer, warnings=()) for layer in result.other_layers)
    _layers((*result.layers, *others), "no recurrent layers found")
    for what, names in (("repaired", result.repaired), ("masked", result.masked)):
        for name in names:
            _print(_text(f"{what} ", "yellow"), f"{name}: its results now differ from the source's, on purpose")
    if result.assumed_binary:
        _print(f"assumed to hold only 0 and 1: {', '.join(result.assumed_binary)}")
    if result.time_axes:
        axes = (f"axis {axis} of {name}" for name, axis in result.time_axes.items())
        _print(f"time is {', '.join(axes)}")
    if result.states:
        _print(f"states to feed, zeros at first and then their _out outputs: {', '.join(result.states)}")
    if result.tuning:
        rows = ([_text(t.lowering), _text(f"{t.ms:.3f}"), _text("chosen" * t.chosen, "green")] for t in result.tuning)
        _print_table(["lowering", "ms", ""], rows)
    _print(f"nodes: {result.nodes_before} -> {result.nodes_after}")
    if result.trial_run:
        _print("nothing to rewrite; trial run in ONNX Runtime ", _parity(result.trial_run))
    if result.parity != NOTHING_REWRITTEN:
        _print(f"whole model {_place(result)}: parity ", _parity(result.parity))
    for title, parity in (("against Keras", result.keras), ("int8 against float32", result.int8)):
        if parity:
            _print(f"{title}: parity ", _parity(parity))
    _quantised(result.quantised)
    _other_warnings(result.warnings, result.layers)
    for advice in result.advice:
        _print(advice)
    if written:
        _print(f"wrote {written}", _text(" (not confirmed)" if _is_unconfirmed(result) else "", "yellow"))


def _quantised(outputs: Sequence[QuantisedOutput]) -> None:
    def cells(output: QuantisedOutput) -> list[str]:
        sizes = ["-" if size is None else f"{size:.2g}" for size in (output.error, output.spread)]
        share = f"{output.error / output.spread:.1%}" if output.error is not None and output.spread else "-"
        return [output.output, *sizes, share, f"{output.labels_agreeing} of {output.labels}" if output.labels else "-"]

    if outputs:
        _print_table(
            ["output", "error", "spread", "share", "top labels that agree"], (map(_text, cells(o)) for o in outputs)
        )


def document(content: object) -> None:
    print(json.dumps(content, indent=2))


def heading(model: str) -> None:
    _print(_text(f"== {model}", "bold"))


def summary(models: Sequence[tuple[str, Report | None, str | None, str | None]]) -> None:
    """A line for each model, from its name, its report, the file that was written and its error."""
    heading("summary")
    for model, result, written, error in models:
        if result and written:
            statuses = [layer.status for layer in result.layers]
            facts = [f"{statuses.count('fused')} fused", f"{statuses.count('kept')} kept"]
            facts += ["not confirmed"] if _is_unconfirmed(result) else []
            _print(_text("ok      ", "green"), f"{model} -> {written} ({', '.join(facts)})")
        else:
            _print(_text("failed  ", "red"), f"{model}: {error}")
    _print(f"{sum(bool(written) for _, _, written, _ in models)} of {len(models)} models written")


def _is_unconfirmed(result: Report) -> bool:
    if result.trial_run and result.trial_run.status == "failed":
        return True
    if result.trial_run and result.parity != NOTHING_REWRITTEN:
        return not result.confirmed
    return not result.confirmed and any(layer.status == "fused" for layer in result.layers)


def inspection(result: Inspection) -> None:
    _layers(result.layers, "no recurrent layers found")
    _other_warnings(result.warnings, result.layers)
    _print(f"{result.nodes} nodes, opset {result.opset}")


def comparison(result: Comparison, saved: str | None) -> None:
    cells = {(entry.pattern, entry.output): entry for entry in result.grid}
    patterns, outputs = (list(dict.fromkeys(key[side] for key in cells)) for side in (0, 1))

    def cell(pattern: str, output: str) -> Text:
        entry = cells[pattern, output]
        size = "-" if entry.max_difference is None else f"{entry.max_difference:.1e}"
        return _text(f"{size} ok", "green") if entry.passed else _text(f"{size} FAIL", "red")

    if result.quantised:
        _quantised(result.quantised)
    elif cells:
        _print_table(["padding", *outputs], ([_text(p), *(cell(p, output) for output in outputs)] for p in patterns))
    _print(f"parity {_place(result)} ", _parity(result.parity))
    _warnings(result.warnings)
    if saved:
        _print(f"saved the failing inputs to {saved}")


def benchmark(result: Benchmark) -> None:
    def cells(timing: Timing) -> list[Text]:
        times = ((timing.a_ms, timing.a_spread_ms), (timing.b_ms, timing.b_spread_ms))
        sizes = [str(timing.batch or "-"), str(timing.steps or "-"), *filter(None, [timing.target])]
        shown = [*sizes, *("-" if math.isnan(ms) else f"{ms:.{digits}f} ({spread:.{digits}f})" for ms, spread in times)]
        return [*map(_text, shown), _text("-" if math.isnan(timing.speedup) else f"{timing.speedup:.2f}x", "bold")]

    digits, has_targets = 4 if result.per_step else 3, any(timing.target for timing in result.timings)
    sides = ["target", "source ms (spread)", "ms (spread)"] if has_targets else ["A ms (spread)", "B ms (spread)"]
    _print_table(["batch", "steps", *sides, "speed-up"], map(cells, result.timings))
    what = "medians for one step" if result.per_step else "medians"
    _print(f"{_place(result)}, threads: {result.threads}, padding: {result.padding}; {what}, with interquartile ranges")
    if has_targets:
        _print(result.command or "no target is faster than the source")
