"""The new source model that `repair` or `stream` makes, and what the report says of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from onnx import ModelProto

from maskfuse._text import summary
from maskfuse.errors import MaskfuseError
from maskfuse.graph.protos import opset_of
from maskfuse.ir.recurrence import Recurrence
from maskfuse.options import Options
from maskfuse.pipeline.prepare import with_opset
from maskfuse.report import Layer, Parity, Report


@dataclass
class Adapted:
    """The model to rewrite and the options for that, with what the report has to say of how it came about."""

    model: ModelProto
    options: Options
    # The name and the source form of the layer behind each new Loop.
    origins: dict[str, tuple[str, str]] = field(default_factory=dict)
    checks: list[Parity] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    states: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def note(self, loops: dict[str, Recurrence]) -> None:
        self.origins |= {loop: self.origins.get(each.name, (each.name, each.form)) for loop, each in loops.items()}

    def raise_opset(self, needed: int) -> None:
        before = opset_of(self.model)
        if before >= needed:
            return
        if not self.options.may_raise_opset:
            raise MaskfuseError(f"the rewrite needs opset {needed}, and the model has opset {before}")
        try:
            self.model = with_opset(self.model, needed)
        except Exception as error:  # onnx's converter raises whatever its C++ adapters do
            raise MaskfuseError(
                f"onnx could not raise the opset to {needed}, which is needed: {summary(error)}"
            ) from error
        self.warnings.append(f"the opset was raised from {before} to {needed}, which the rewrite needs")

    def told_in(self, report: Report) -> Report:
        def as_in_source(layer: Layer) -> Layer:
            name, form = self.origins.get(layer.name, (layer.name, layer.form))
            return replace(layer, name=name, form=form)

        return replace(
            report,
            layers=tuple(map(as_in_source, report.layers)),
            other_layers=tuple(map(as_in_source, report.other_layers)),
            parity=_worst([*self.checks, report.parity]),
            warnings=tuple(dict.fromkeys([*self.warnings, *report.warnings])),
            repaired=tuple(self.repaired),
            states=tuple(self.states),
        )


def _worst(checks: Sequence[Parity]) -> Parity:
    order = ("passed", "not_run", "failed")
    return max(checks, key=lambda check: (order.index(check.status), check.max_difference or 0))
