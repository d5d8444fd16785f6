"""Lists every node that keeps a model from being streamed, with what it does and where it comes from."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Mapping

from maskfuse.adapt.stream.chunked import Attempt
from maskfuse.graph.labels import STEPS, Axis
from maskfuse.graph.model import Model
from maskfuse.graph.operators import SHAPE_READERS, operator_of
from maskfuse.graph.tracking import AxisLabels, Mixed, Obstacle
from maskfuse.graph.view import Node, Tensor
from maskfuse.graph.walk import walk
from maskfuse.ir.recurrence import Recurrence
from maskfuse.match.timeline import TimeAxes

# What an operator does along time if it cannot be streamed, by the rule of its axes.
_DEEDS = {
    "reduction": "it reduces all the steps to one",
    "global_pool": "it pools all the steps into one",
    "along_axis": "each result depends on all the steps",
    "from_axis": "it normalises over all the steps",
    "per_channel": "it normalises over all the steps",
    "matmul": "it weighs the steps against one another",
    "gemm": "it weighs the steps against one another",
    "einsum": "it weighs the steps against one another",
    "attention": "it attends to other steps",
    "gather": "it picks steps by their place in the whole run",
    "slice": "it picks steps by their place in the whole run",
    "picks_along_axis": "it picks steps out of the whole run",
    "reverse": "it reverses the steps",
    "resize": "it resamples the steps",
    "reshape": "it regroups the steps",
    "concat": "it joins something to the steps",
    "window": "its window takes in all the steps",
    "fourier": "it transforms all the steps at once",
}
# A line of a stack trace, as PyTorch's two exporters write it.
_SOURCE_LINE = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+)|(?P<path>\S+\.py)\((?P<number>\d+)\)')


class _Survey(Attempt):
    """An attempt that goes on after an obstacle, as if the node had kept the steps wherever its sizes say so."""

    def __init__(self, model: Model, layers: list[Recurrence], time_axes: TimeAxes) -> None:
        super().__init__(model, layers, time_axes, frees_batch=False)
        # Each obstacle, by the results that it stands before.
        self.found: dict[Tensor, Obstacle] = {}

    def stop_at(self, item: Node | Recurrence, results: list[Tensor], obstacle: Obstacle) -> None:
        reads = item.operands if isinstance(item, Recurrence) else item.reads
        for tensor in results:
            self.found.setdefault(tensor, obstacle)
            self.tracker.layouts[tensor] = AxisLabels(self._axes_by_size(tensor, reads))

    def _axes_by_size(self, result: Tensor, reads: Iterable[Tensor]) -> tuple[Axis, ...]:
        """Labels the result's axis that is as long as the steps of something that it is computed from."""
        axes: list[Axis] = [()] * len(result.dims)
        for tensor in reads:
            layout = self.tracker.labelled(tensor) or AxisLabels()
            for index, (axis, size) in enumerate(zip(layout.axes, tensor.dims, strict=False)):
                fitting = [place for place, other in enumerate(result.dims) if other == size]
                if len(result.dims) == len(tensor.dims) and index in fitting:
                    fitting = [index]
                if axis and len(fitting) == 1:
                    axes[fitting[0]] = axis
                    return tuple(axes)
        return tuple(axes)

    def needed(self) -> set[Tensor]:
        """The tensors whose values reach an output, without what only the source's form of a layer reads."""
        made_by = {output.tensor: layer for layer in self.layers for output in layer.outputs}

        def operands(tensor: Tensor) -> list[Tensor]:
            if tensor in made_by:
                return made_by[tensor].operands
            if tensor.node is None or tensor.op in SHAPE_READERS or tensor.fill is not None:
                return []
            return tensor.node.reads

        return set(walk(self.scope.outputs, operands))


def in_words(
    model: Model, layers: list[Recurrence], time_axes: TimeAxes, refusals: Mapping[Node, str], first: Obstacle
) -> str:
    """The obstacle that an attempt has met, and every other node that looks across these axes of time, in one line."""
    survey = _Survey(model, layers, time_axes)
    with contextlib.suppress(Obstacle):
        survey.write_all(refusals)
    needed = survey.needed()
    by_node = {first.node: first}
    for tensor, obstacle in survey.found.items():
        if tensor in needed and _is_certain(obstacle, refusals):
            by_node.setdefault(obstacle.node, obstacle)
    alike: dict[object, list[Obstacle]] = {}
    for node, obstacle in by_node.items():
        kind = (node.op, _origin_of(node)) if node else None
        alike.setdefault((kind, obstacle.what), []).append(obstacle)
    return "; ".join(map(_described_together, alike.values()))


def _described_together(obstacles: list[Obstacle]) -> str:
    """Describes the first of several nodes that do the same, and names the others."""
    first, *others = obstacles
    places = dict.fromkeys(obstacle.place for obstacle in others if obstacle.place.strip() not in ("", first.place))
    if not places:
        return _described(first)
    return f"{_described(first)}, and so does {', and '.join(places)}"


def _is_certain(obstacle: Obstacle, refusals: Mapping[Node, str]) -> bool:
    """Whether the obstacle is the node's own doing, and not that of a label which the survey has lost on the way."""
    if obstacle.node in refusals:
        return True
    is_about_steps = obstacle.label is not None and obstacle.label.name == STEPS.name
    if not is_about_steps or obstacle.node is None:
        return False
    is_about_an_operand = any(tensor.varies and repr(tensor.name) in obstacle.what for tensor in obstacle.node.reads)
    return not is_about_an_operand


def _described(obstacle: Obstacle) -> str:
    """An obstacle's message, with what its node does to the steps and where it comes from, if those are known."""
    node = obstacle.node
    if node is None:
        return str(obstacle)
    text = str(obstacle)
    deed = _DEEDS.get(operator_of(node.op).rule)
    if deed and isinstance(obstacle, Mixed) and obstacle.label and obstacle.label.name == STEPS.name:
        text += f": {deed}"
    origin = _origin_of(node)
    return f"{text} ({origin})" if origin else text


def _origin_of(node: Node) -> str:
    """The module and the line of source that an exporter has noted for the node. Empty if there are none."""
    notes = {entry.key: entry.value for entry in getattr(node.proto, "metadata_props", ())}
    places = []
    # The list runs from the whole model to the operation itself, whose module comes before it.
    scopes = re.findall(r"'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
    if len(scopes) > 1 and scopes[-2]:
        places.append(f"module {scopes[-2]}")
    line = _own_line(notes.get("pkg.torch.onnx.stack_trace", ""), innermost=-1) or _own_line(node.proto.doc_string, 0)
    if line:
        places.append(line)
    return ", ".join(places)


def _own_line(trace: str, innermost: int) -> str:
    """The innermost line of a stack trace outside installed packages, as "model.py:12"."""
    lines = []
    for match in _SOURCE_LINE.finditer(trace):
        folders = re.split(r"[/\\]", match["file"] or match["path"])
        if "site-packages" not in folders and "dist-packages" not in folders:
            lines.append(f"{folders[-1]}:{match['line'] or match['number']}")
    return lines[innermost] if lines else ""
