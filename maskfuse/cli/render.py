"""Reports as text for a terminal. Everything goes through `_text`, so that no name is read as markup or an escape."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from maskfuse._text import printable
from maskfuse.options import Progress
from maskfuse.report import Benchmark, Comparison, Inspection, Layer, Parity, Report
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


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style=style)


def _print(*parts: Text | str) -> None:
    Console(soft_wrap=True).print(Text.assemble(*(_text(p) if isinstance(p, str) else p for p in parts)))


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
    facts: list[str] = [layer.form] if layer.form != "native" else []
    if layer.cell:
        facts += [f"{layer.cell} {layer.input_size or '?'} -> {layer.hidden_size or '?'}", layer.direction or ""]
        facts.append(f"mask {layer.mask}" if layer.mask else "no mask")
    if layer.masked_output:
        facts.append(f"masked steps {_EMITS[layer.masked_output]}")
    line: list[Text | str] = [_text(f"{layer.status:8}", _STYLES.get(layer.status, "")), _text(layer.name, "bold")]
    line.append(f" ({', '.join(facts)})")
    if layer.reason:
        line.append(f": {layer.reason}" + (f" [{layer.reason_code}]" if layer.reason_code else ""))
    if layer.parity:
        line += [": parity ", _parity(layer.parity)]
    _print(*line)
    _warnings(layer.warnings, indent=8)


def _layers(layers: tuple[Layer, ...], none: str) -> None:
    for layer in layers:
        _layer(layer)
    if not layers:
        _print(none)


def _warnings(warnings: Iterable[str], indent: int = 0) -> None:
    for warning in warnings:
        _print(" " * indent, _text("warning: ", "yellow"), warning)


def report(result: Report, written: str | None) -> None:
    # The warnings of the other layers are among the report's own.
    others = (dataclasses.replace(layer, warnings=()) for layer in result.other_layers)
    _layers((*result.layers, *others), "no recurrent loops found")
    for name in result.repaired:
        _print(
            _text("repaired ", "yellow"), f"{name}: its results now differ from the source's unless padded at the end"
        )
    if result.assumed_binary:
        _print(f"assumed to hold only 0 and 1: {', '.join(result.assumed_binary)}")
    if result.states:
        _print(f"states to feed, zeros at first and then their _out outputs: {', '.join(result.states)}")
    if result.tuning:
        rows = ([_text(t.lowering), _text(f"{t.ms:.3f}"), _text("chosen" * t.chosen, "green")] for t in result.tuning)
        _print_table(["lowering", "ms", ""], rows)
    _print(f"nodes: {result.nodes_before} -> {result.nodes_after}")
    _print(f"whole model {_place(result)}: parity ", _parity(result.parity))
    if result.keras:
        _print("against Keras: parity ", _parity(result.keras))
    _warnings(result.warnings)
    if written:
        _print(f"wrote {written}", _text(" (not confirmed)" if _is_unconfirmed(result) else "", "yellow"))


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
    return not result.confirmed and any(layer.status == "fused" for layer in result.layers)


def inspection(result: Inspection) -> None:
    _layers(result.layers, "no recurrent layers found")
    _print(f"{result.nodes} nodes, opset {result.opset}")


def comparison(result: Comparison, saved: str | None) -> None:
    cells = {(entry.pattern, entry.output): entry for entry in result.grid}
    patterns, outputs = (list(dict.fromkeys(key[side] for key in cells)) for side in (0, 1))

    def cell(pattern: str, output: str) -> Text:
        entry = cells[pattern, output]
        size = "-" if entry.max_difference is None else f"{entry.max_difference:.1e}"
        return _text(f"{size} ok", "green") if entry.passed else _text(f"{size} FAIL", "red")

    if cells:
        _print_table(["padding", *outputs], ([_text(p), *(cell(p, output) for output in outputs)] for p in patterns))
    _print(f"parity {_place(result)} ", _parity(result.parity))
    _warnings(result.warnings)
    if saved:
        _print(f"saved the failing inputs to {saved}")


def benchmark(result: Benchmark) -> None:
    rows = (
        [
            _text(str(timing.batch or "-")),
            _text(str(timing.steps or "-")),
            _text(f"{timing.a_ms:.3f} ({timing.a_spread_ms:.3f})"),
            _text(f"{timing.b_ms:.3f} ({timing.b_spread_ms:.3f})"),
            _text(f"{timing.speedup:.2f}x", "bold"),
        ]
        for timing in result.timings
    )
    _print_table(["batch", "steps", "A ms (spread)", "B ms (spread)", "speed-up"], rows)
    _print(
        f"{_place(result)}, threads: {result.threads}, padding: {result.padding}; medians, with interquartile ranges"
    )
