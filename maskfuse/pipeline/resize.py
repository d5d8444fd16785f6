"""Frees the batch and the steps of a model: all that can be for `--dynamic`, and those that `--fix` changes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from maskfuse.adapt.padding.tracker import MayBeTheSteps
from maskfuse.adapt.sizes import axes as labelling
from maskfuse.adapt.sizes.axes import InputAxes
from maskfuse.adapt.sizes.built_in import built_in_sizes
from maskfuse.adapt.sizes.rolling import rolled_up
from maskfuse.adapt.sizes.traced_cells import with_traced_cells_as_loops
from maskfuse.adapt.sizes.walk import Freed, Walk
from maskfuse.adapt.time import ask_for_the_axis, axes_with, named_places
from maskfuse.errors import MaskfuseError, UsageError
from maskfuse.graph.free_axes import FreeAxis
from maskfuse.graph.labels import BATCH, Label
from maskfuse.graph.model import Model
from maskfuse.graph.protos import declared_shape
from maskfuse.graph.tracking import Mixed, Obstacle
from maskfuse.match.sequences import Place, Sequences, steps_place
from maskfuse.match.timeline import TimeAxes, time_readings
from maskfuse.options import Options, Shapes
from maskfuse.parity.inputs.given import fits, given_inputs
from maskfuse.passes import run_pass
from maskfuse.pipeline.traced import traced_counts
from maskfuse.prepare.findings import Findings
from maskfuse.prepare.fixed_sizes import FREE, pinned

# Finds a model's layers, whatever their cells.
Find = Callable[[Model], Findings]


class Resized(NamedTuple):
    """A model with freed sizes, and how it came about."""

    # The source, with the sizes declared that it has built in.
    source: Model
    findings: Findings
    freed: Freed
    time_axes: dict[str, int]
    warnings: list[str]


def frees_sizes(model: Model, options: Options) -> bool:
    """Whether the options need this pass. A stream frees its own sizes, and `--fix` then gives those of a chunk."""
    return not options.stream and (options.dynamic or bool(changed_axes(model, options.fix)))


def changed_axes(model: Model, fix: Shapes | None) -> list[FreeAxis]:
    """The axes that the model fixes or has a size built in for, and to which `--fix` gives another size."""
    if not fix:
        return []
    built_in = {} if model.has_fixed_sizes else _built_in(model, findings=None)
    changed = []
    for name, sizes in fix.items():
        declared = declared_shape(model.inputs[name]) if name in model.inputs else None
        if declared is None or len(declared) != len(sizes):
            continue
        for axis, new in enumerate(sizes):
            old = declared[axis] or built_in.get(FreeAxis(name, axis))
            if old and isinstance(new, (int, np.integer)) and new > 0 and new != old:
                changed.append(FreeAxis(name, axis))
    return changed


def _built_in(model: Model, findings: Findings | None) -> dict[FreeAxis, int]:
    """For each axis that the model calls dynamic, but runs or is right at one size of: that size."""
    found = built_in_sizes(model, [])
    if findings:
        found |= built_in_sizes(findings.model, findings.layers_in(findings.model.scope))
    return traced_counts(model, findings) | {axis: built_in.size for axis, built_in in found.items()}


def resized(model: Model, options: Options, find: Find) -> Resized:
    """Frees the model's sizes. Raises if one that `--fix` changes cannot be freed, or if `--dynamic` frees none."""
    if any(node.is_ours for node in model.scope.all_nodes()):
        raise MaskfuseError(
            f"{_failure(model, options)}: maskfuse has fused the model already; convert the original one"
        )
    source = model if model.has_fixed_sizes else _with_built_in_sizes_declared(model, find(model))
    findings = find(run_pass("roll up steps", source, partial(rolled_up, source)))
    # Steps that match no cell are only looked for if something stands in the way.
    freeing = _Freeing(model, findings, options)
    if freeing.frees_the_steps():
        return freeing.result(source)
    looped = run_pass("roll up traced cells", findings, partial(with_traced_cells_as_loops, findings.model))
    if looped is not findings.model:
        with_loops = find(looped)
        if _count_loops(with_loops) > _count_loops(findings):
            freeing = _Freeing(model, with_loops, options)
    return freeing.result(source)


def _count_loops(findings: Findings) -> int:
    return sum(layer.node.loop is not None for layer in findings.layers)


def _failure(model: Model, options: Options) -> str:
    """The words that an error begins with."""
    changed = changed_axes(model, options.fix)
    if not changed or not options.fix:
        return "cannot make the sizes dynamic"
    name = changed[0].input
    return f"input {name!r} cannot be fixed to {list(options.fix[name])}"


def _with_built_in_sizes_declared(model: Model, findings: Findings) -> Model:
    """The model with each built-in size in place of the dynamic axis that it declares."""
    shapes: dict[str, list[int]] = {}
    for (name, axis), size in _built_in(model, findings).items():
        rank = len(model.scope.tensors[name].dims)
        shapes.setdefault(name, [FREE] * rank)[axis] = size
    return run_pass("declare built-in sizes", model, partial(pinned, model, shapes))


class _Freeing:
    """Chooses the axes to free in one model, and tries them together and then fewer of them."""

    def __init__(self, original: Model, findings: Findings, options: Options) -> None:
        self._original = original
        self._findings = findings
        self._model = findings.model
        self._options = options
        self._failure = _failure(original, options)
        self._layers = findings.layers_in(self._model.scope)
        self._sequences = Sequences(self._model.scope, self._layers)
        self._changed = changed_axes(original, options.fix)

    def frees_the_steps(self) -> bool:
        """Whether the axes of time are known, and nothing stands in the way of those that are to be freed."""
        try:
            axes = self._input_axes()
            self._freed(axes, [label for label in self._wanted(axes) if label != BATCH])
        except (Obstacle, MaskfuseError):
            return False
        return True

    def result(self, source: Model) -> Resized:
        """Frees as many of the wanted labels as can be. Raises if a required one, or every one, has to stay."""
        axes = self._input_axes()
        wanted = self._wanted(axes)
        required = self._required(axes)
        obstacles: dict[tuple[Label, ...], Obstacle] = {}
        for labels in _largest_first(wanted):
            if not required <= set(labels) or not self._frees_something(axes, labels, wanted):
                continue
            try:
                freed = self._freed(axes, labels)
            except Obstacle as obstacle:
                obstacles[labels] = obstacle
                continue
            left = [label for label in wanted if label not in labels]
            warnings = [self._warning(axes, label, labels, obstacles) for label in left]
            warnings += self._warnings_of_unproved_axes(axes, labels)
            return Resized(source, self._findings, freed, _time_axes(labelling.only(axes, labels)), warnings)
        # The last try has the fewest axes, so its obstacle cannot be got round.
        reasons = list(obstacles.values())
        raise MaskfuseError(f"{self._failure}: {reasons[-1]}")

    def _frees_something(self, axes: InputAxes, labels: Sequence[Label], wanted: Sequence[Label]) -> bool:
        """False for labels that are dynamic already, if there is a fixed one to free."""
        fixed = {label for label in wanted if labelling.fixed_size(self._model, axes, label)}
        return not fixed or not fixed.isdisjoint(labels)

    def _warning(
        self, axes: InputAxes, label: Label, freed: Sequence[Label], obstacles: dict[tuple[Label, ...], Obstacle]
    ) -> str:
        """Says why a label was not freed, by the smallest failed try that had it together with the freed ones."""
        reasons = [obstacle for labels, obstacle in obstacles.items() if {label, *freed} <= set(labels)]
        name, axis = labelling.places_of(axes, label)[0]
        subject = "the batch" if label == BATCH else "the number of steps"
        size = labelling.fixed_size(self._model, axes, label)
        state = f"stays {size}" if size else "is left as in the source"
        reason = reasons[-1]
        if isinstance(reason, Mixed) and reason.label in freed and reason.node:
            # The node works across an axis that holds two labels, and takes the freed one alone.
            reason = Mixed(label).at(reason.node, reason.place)
        return f"{subject} (axis {axis} of {name!r}) {state}, since {reason}"

    def _warnings_of_unproved_axes(self, axes: InputAxes, freed: Sequence[Label]) -> list[str]:
        """Names the axes of other inputs that stay fixed, though they are as long as a freed one was."""
        warnings = []
        for label in freed:
            meaning = "the batch" if label == BATCH else "the steps"
            size = labelling.fixed_size(self._model, axes, label)
            for name, axis in labelling.unproved_axes(self._model, axes, label):
                warnings.append(f"axis {axis} of {name!r} stays {size}, since nothing proves that it is {meaning}")
        return warnings

    def _freed(self, axes: InputAxes, labels: Sequence[Label]) -> Freed:
        """The model with the axes of these labels made dynamic. Raises an Obstacle if that cannot be done."""
        for label in labels:
            if label != BATCH and labelling.fixed_size(self._model, axes, label) == 1:
                raise Obstacle("an export of one step does not show how its steps belong together")
        chosen = labelling.only(axes, labels)
        walk = Walk(self._model, self._layers, chosen)
        walk.run()
        return walk.freed(labelling.axis_names(self._original, chosen))

    def _wanted(self, axes: InputAxes) -> list[Label]:
        """The labels to free, the batch first. For `--fix`, an axis that the source calls dynamic is to stay so."""
        labels = set(labelling.labels_of(axes))
        if not self._options.dynamic:
            labels = self._required(axes) | {label for label in labels if self._is_dynamic_in_name(axes, label)}
        return sorted(labels, key=lambda label: (label != BATCH, label.name))

    def _is_dynamic_in_name(self, axes: InputAxes, label: Label) -> bool:
        is_declared_dynamic = labelling.fixed_size(self._original, axes, label) is None
        return is_declared_dynamic and labelling.fixed_size(self._model, axes, label) is not None

    def _required(self, axes: InputAxes) -> set[Label]:
        """The labels of the axes that `--fix` changes."""
        required = set()
        for name, axis in self._changed:
            if axis not in axes.get(name, {}):
                raise UsageError(f"{self._failure}: axis {axis} of {name!r} is neither the batch nor the steps")
            required.add(axes[name][axis])
        return required

    def _input_axes(self) -> InputAxes:
        return labelling.input_axes(self._sequences, self._layers, self._readings())

    def _readings(self) -> list[TimeAxes]:
        """The sequences: those that the user names, or else those that the layers run along."""
        named = named_places(self._model, self._options.time_axis or {})
        if named:
            return _without_repeats([axes_with([place], self._sequences) for place in named])
        candidates = time_readings(self._sequences, self._layers)
        if not candidates:
            raise MaskfuseError(f"{self._failure}: no input has an axis of time")
        stepped = self._along_layers(candidates)
        inputs = [tensor for reading in stepped for tensor in reading]
        if stepped and len(inputs) == len(set(inputs)):
            return stepped
        if not self._options.dynamic and all(axis == 0 for _, axis in self._changed):
            # The check shows whether the first axis is a batch, whichever of the others is time.
            return candidates[:1]
        raise ask_for_the_axis("free the sizes", stepped or candidates[:2])

    def _along_layers(self, candidates: list[TimeAxes]) -> list[TimeAxes]:
        """The candidates that pass the strongest of three tests that any of them passes.

        Steps that pass only the last will stay, and their obstacle tells the user more than a question would.
        """
        for test in (self._is_proved_time, self._reaches_a_layer, self._is_doubted_before_a_layer):
            passed = [reading for reading in candidates if test(reading)]
            if passed:
                return passed
        return []

    def _is_proved_time(self, reading: TimeAxes) -> bool:
        lead = Place(*next(iter(reading.items())))
        return any(lead in self._sequences.inputs_along(steps_place(layer.input)) for layer in self._layers)

    def _reaches_a_layer(self, reading: TimeAxes) -> bool:
        """Whether a layer runs along what strides or reshapes make of these axes."""
        tracker = self._walked(reading).tracker
        for layer in self._layers:
            layout = tracker.labelled(layer.input.tensor)
            if layout and layout.axes[layer.input.steps_axis]:
                return True
        return False

    def _is_doubted_before_a_layer(self, reading: TimeAxes) -> bool:
        """Whether a constant that may follow from the size of these axes stands between them and a layer."""
        layouts = self._walked(reading).tracker.layouts
        return any(isinstance(layouts.get(layer.input.tensor), MayBeTheSteps) for layer in self._layers)

    def _walked(self, reading: TimeAxes) -> Walk:
        """A trial that frees these axes alone."""
        axes = labelling.input_axes(self._sequences, self._layers, [reading])
        steps = [label for label in labelling.labels_of(axes) if label != BATCH]
        walk = Walk(self._model, self._layers, labelling.only(axes, steps))
        walk.run()
        return walk


def _largest_first(labels: Sequence[Label]) -> list[tuple[Label, ...]]:
    """All the labels, then all but one, then each alone."""
    counts = sorted({len(labels), len(labels) - 1, 1} - {0}, reverse=True)
    return [subset for count in counts for subset in itertools.combinations(labels, count)]


def _without_repeats(readings: list[TimeAxes]) -> list[TimeAxes]:
    distinct: list[TimeAxes] = []
    for reading in readings:
        if reading not in distinct:
            distinct.append(reading)
    return distinct


def _time_axes(axes: InputAxes) -> dict[str, int]:
    return {name: axis for name, by_axis in axes.items() for axis, label in by_axis.items() if label != BATCH}


def options_for(model: Model, options: Options) -> Options:
    """The options without the user's inputs or shapes, unless the model takes their sizes."""
    shapes = options.shapes or {}
    if options.inputs is not None:
        free_inputs = model.copy()
        for value in free_inputs.graph.input:
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
        shapes = {name: array.shape for name, array in given_inputs(options.inputs, free_inputs.graph).items()}
    for name, sizes in shapes.items():
        declared = declared_shape(model.inputs[name]) if name in model.inputs else None
        if declared is not None and not fits(sizes, declared):
            return replace(options, inputs=None, shapes=None)
    return options
