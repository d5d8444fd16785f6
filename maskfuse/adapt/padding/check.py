"""Confirms a masked model against the old one on each row's valid steps alone.

The valid steps are read from the inputs, or from the old model. Nothing that the rules have written is taken on trust.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from maskfuse.adapt.padding.free_steps import with_free_steps
from maskfuse.adapt.padding.marks import LengthsMark, PaddedSequence, StepsMark
from maskfuse.adapt.padding.masking import Aim
from maskfuse.adapt.padding.repair import RepairWalk
from maskfuse.adapt.padding.walk import Masked
from maskfuse.graph.labels import BATCH, STEPS, Axis, Label, holds
from maskfuse.graph.model import Model
from maskfuse.graph.operators import MOVES, Trait, has_trait
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import Array
from maskfuse.graph.view import Node, Tensor, before
from maskfuse.options import Options
from maskfuse.parity.compare import compare, failed, not_run, on_generated, worst
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.rows_alone import Padded, RowsAlone
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison, Parity
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime

# Each row takes a run of its own.
_MAX_BATCH = 64
_OLD = "the old model"
_NEW = "the new model"
_ALONE = "beside a row's valid steps alone"
# What the axes of a native node's inputs, and then of its outputs, hold.
_STATE: list[Axis] = [(), (BATCH,), ()]
_NATIVE_INPUTS: list[list[Axis]] = [[(STEPS,), (BATCH,), ()], [], [], [], [(BATCH,)], _STATE, _STATE, []]
_NATIVE_OUTPUTS: list[list[Axis]] = [[(STEPS,), (), (BATCH,), ()], _STATE, _STATE]


def check_rows_alone(source: Model, masked: Masked, options: Options) -> Parity:
    """Compares the masked model with the old one, which is run on each row's valid steps alone.

    `source` is the model as the user gave it, which the new one must also equal on rows without padding.
    """
    with Runtime(options.provider) as runtime:
        checker = _Checker(runtime, source, masked, Tolerance.choose(options, source))
        return on_generated(Generator(masked.model, options), checker.on_cases).parity


@dataclass(frozen=True)
class _Checker:
    runtime: Runtime
    source: Model
    masked: Masked
    tolerance: Tolerance

    @property
    def _old(self) -> Model:
        return self.masked.walk.masking.model

    @property
    def _sequences(self) -> Sequence[PaddedSequence]:
        return self.masked.walk.masking.sequences

    def on_cases(self, cases: list[Case]) -> Comparison:
        """Compares the new model with the old one on each row alone, and with the source on cases without padding."""
        cases = [case for case in cases if (case.batch or 1) <= _MAX_BATCH and not case.has_nan]
        if self.masked.walk.masking.aim is Aim.ADD_MASK:
            cases += self._with_nan_as_padding(cases)
        is_by_layer = self.masked.walk.masking.aim is Aim.REPAIR_LAYERS
        compared = [] if is_by_layer else self._compared()
        marks = [sequence.mark.tensor for sequence in self._sequences if isinstance(sequence.mark, StepsMark)]
        try:
            tensors_by_case = self._tensors_of(self._old, [*compared, *marks], cases)
        except (Rejected, Crashed) as error:
            return not_run(self.runtime.provider, f"ONNX Runtime cannot run {_OLD}: {error}")
        grids = {case: self._grids(tensors) for case, tensors in tensors_by_case.items()}
        padded = {case: Padded(tensors_by_case[case], case_grids) for case, case_grids in grids.items() if case_grids}
        checks = self._layers_alone(list(padded)) if is_by_layer else [self._rows_alone(compared, padded)]
        unpadded = [case for case, (_, case_grids) in padded.items() if self._is_unpadded(case_grids)]
        if unpadded:
            old = Runner(self.runtime, self.source, _OLD)
            new = Runner(self.runtime, self.masked.model, _NEW)
            checks.append(_with_circumstance(compare(old, new, unpadded, self.tolerance), "on unpadded rows"))
        return Comparison(self.runtime.provider, worst(checks))

    def _with_nan_as_padding(self, cases: list[Case]) -> list[Case]:
        """A list of one extra case whose features are NaN at every masked step. Empty if none can be made."""
        for case in cases:
            grids = self._grids(case.feeds)
            if not any(grid.any() and not grid.all() and len(grid) > 1 for grid in grids.values()):
                continue
            feeds = dict(case.feeds)
            for sequence in self._sequences:
                feeds |= _nan_at_masked_steps(sequence, case.feeds, grids[sequence.label])
            is_changed = any(feeds[name] is not array for name, array in case.feeds.items())
            return [replace(case, pattern="NaN as padding", feeds=feeds)] if is_changed else []
        return []

    def _is_unpadded(self, grids: Mapping[Label, Array]) -> bool:
        """Whether every step of every row is valid, and the rows are long enough for each window to give a step."""
        masking = self.masked.walk.masking
        return all(
            grids[sequence.label].all() and grids[sequence.label].shape[1] >= masking.fewest_steps(sequence)
            for sequence in self._sequences
        )

    def _compared(self) -> list[Tensor]:
        """The tensors to compare: the outputs, and the scores behind each output that is a decision, as of ArgMax.

        A decision can come out the same though its scores differ.
        """
        tracker = self.masked.walk.tracker
        outputs = self._old.scope.outputs
        scores = [before(tensor, _only_decides) for tensor in outputs if _is_decided(tensor)]
        shared_scores = [tensor for tensor in scores if tensor.name in self.masked.model.scope.tensors and tensor.node]
        moves_steps = tracker.valid_steps_come_first
        comparable_scores = [
            tensor
            for tensor in shared_scores
            if tracker.labelled(tensor) and not (moves_steps and tracker.steps_axes(tensor))
        ]
        return list(dict.fromkeys([*outputs, *comparable_scores]))

    def _tensors_of(
        self, model: Model, tensors: Iterable[Tensor], cases: Iterable[Case]
    ) -> dict[Case, dict[str, Array]]:
        """Runs a model, and returns its inputs and the given tensors by name, for each case that it accepts."""
        names = list(dict.fromkeys(tensor.name for tensor in tensors if tensor.node or tensor.name in model.outputs))
        if not names:
            return {case: dict(case.feeds) for case in cases}
        tensors_by_case = {}
        with Runner(self.runtime, model.showing(names), "").started(is_reference=True) as run:
            for case in cases:
                try:
                    tensors_by_case[case] = case.feeds | dict(zip(names, run(case, ()), strict=True))
                except Rejected:
                    continue
                except Crashed:
                    # A native node aborts where pooling leaves it no steps. The cases of one step come last.
                    if case.steps != 1:
                        raise
                    self.runtime.restart()
                    break
        return tensors_by_case

    def _grids(self, tensors: Mapping[str, Array]) -> dict[Label, Array]:
        """The valid steps of each sequence, as booleans of [batch, steps].

        Empty if a mask's shape does not fit its sequence: the source may accept such inputs, but they mean nothing.
        """
        grids = {sequence.label: _grid_of(sequence, tensors) for sequence in self._sequences}
        for sequence in self._sequences:
            rows, steps = grids[sequence.label].shape
            has_steps = all(tensors[tensor.name].shape[axis] == steps for tensor, axis in sequence.time_axes.items())
            has_rows = all(tensors[tensor.name].shape[axis] == rows for tensor, axis in sequence.batch_axes.items())
            if not has_steps or not has_rows:
                return {}
        return grids if len({len(grid) for grid in grids.values()}) == 1 else {}

    def _rows_alone(self, compared: list[Tensor], padded: Mapping[Case, Padded]) -> Parity:
        """Compares tensors of the new model, run on padded cases, with the old model's on each row's valid steps."""
        walk = self.masked.walk
        names = [tensor.name for tensor in compared]
        old = with_free_steps(walk) if any(sequence.has_fixed_steps for sequence in self._sequences) else self._old
        inputs = [self._old.scope.tensors[name] for name in self._old.inputs]
        axes = {tensor.name: walk.tracker.layout(tensor).axes for tensor in inputs}
        axes |= {tensor.name: self._axes_of(tensor, padded) for tensor in compared}
        fewest = {sequence.label: walk.masking.fewest_steps(sequence) for sequence in self._sequences}
        reference = RowsAlone(self.runtime, old.showing(names), _OLD, axes=axes, padded=padded, fewest_steps=fewest)
        return self._against(reference)

    def _axes_of(self, tensor: Tensor, padded: Mapping[Case, Padded]) -> tuple[Axis, ...]:
        """What each axis of a tensor holds.

        Where an unknown operator has hidden the rows, they are taken to be the first axis, if its size is the batch in
        every case.
        """
        tracker = self.masked.walk.tracker
        shapes = [
            (np.shape(tensors[tensor.name]), len(next(iter(grids.values())))) for tensors, grids in padded.values()
        ]
        axes = list(tracker.layout(tensor).axes) or [()] * max((len(shape) for shape, _ in shapes), default=0)
        has_rows_first = all(shape[:1] == (batch,) for shape, batch in shapes)
        if tensor.varies and axes[:1] == [()] and not holds(axes, BATCH) and has_rows_first:
            axes[0] = (BATCH,)
        return tuple(axes)

    def _layers_alone(self, cases: list[Case]) -> list[Parity]:
        """Compares each repaired layer with the old native node, cut out of the model and run on each row alone.

        The old node is fed the inputs that the layer gets in the new model. Whole models cannot be compared, since
        other nodes go on reading the padding.
        """
        walk = self.masked.walk
        assert isinstance(walk, RepairWalk)
        checks = []
        for node, mark in {layer.node: mark for layer, mark in walk.marks.items()}.items():
            fed = {tensor: axes for tensor, axes in zip(node.inputs, _NATIVE_INPUTS, strict=False) if tensor and axes}
            pairs = zip(node.outputs, _NATIVE_OUTPUTS, strict=False)
            produced = {tensor: axes for tensor, axes in pairs if tensor.name and tensor in self._old.scope.live}
            shown = [ValueInfoProto(name=tensor.name) for tensor in dict.fromkeys([*fed, *produced, mark.tensor])]
            new = self._old.with_graph(walk.masking.patch.graph(self._old.graph.input, shown))
            try:
                tensors_by_case = self._tensors_of(new, [*fed, *produced, mark.tensor], cases)
            except (Rejected, Crashed) as error:
                return [failed(self.runtime.provider, f"cannot run {_NEW}: {error}").parity]
            padded = {
                case: Padded(tensors, {STEPS: _marked(mark, tensors)}) for case, tensors in tensors_by_case.items()
            }
            axes = {tensor.name: tensor_axes for tensor, tensor_axes in (fed | produced).items()}
            old = _cut_out(self._old, node, list(fed), list(produced))
            reference = RowsAlone(self.runtime, old, _OLD, axes=axes, padded=padded, fewest_steps={STEPS: 1})
            checks.append(self._against(reference, new))
        return checks

    def _against(self, reference: RowsAlone, new: Model | None = None) -> Parity:
        """Compares the reference with `new`, which is by default the masked model, on the reference's padded cases."""
        candidate = Runner(self.runtime, (new or self.masked.model).showing(reference.model.outputs), _NEW)
        cases = list(reference.padded)
        return _with_circumstance(compare(reference, candidate, cases, self.tolerance, looks_inside=False), _ALONE)


def _nan_at_masked_steps(sequence: PaddedSequence, feeds: Mapping[str, Array], grid: Array) -> dict[str, Array]:
    """Copies of the sequence's float features, with NaN at the masked steps.

    An input of two axes is left out, since it may hold ids or a mask.
    """
    changed = {}
    for tensor, time_axis in sequence.time_axes.items():
        array = feeds[tensor.name].copy()
        if array.dtype.kind == "f" and array.ndim > 2 and tensor in sequence.batch_axes:
            np.moveaxis(array, [sequence.batch_axes[tensor], time_axis], [0, 1])[~grid] = np.nan
            changed[tensor.name] = array
    return changed


def _grid_of(sequence: PaddedSequence, tensors: Mapping[str, Array]) -> Array:
    """A sequence's valid steps as booleans of [batch, steps], from the values of its lengths or its mask."""
    mark = sequence.mark
    if not isinstance(mark, LengthsMark):
        return _marked(mark, tensors)
    lengths = tensors[mark.name].reshape(-1, 1)
    steps = tensors[sequence.lead.name].shape[sequence.lead.axis]
    # A length beyond the steps makes the grid too wide, so that `_grids` drops the case.
    return np.asarray(np.arange(max(steps, lengths.max(initial=0))) < lengths)


def _marked(mark: StepsMark, tensors: Mapping[str, Array]) -> Array:
    """The steps that a mask's values say are valid, as booleans of [batch, steps] in the order of the inputs."""
    values = tensors[mark.tensor.name]
    grid = np.moveaxis(values.reshape(values.shape[:2]), mark.time_axis, 1) != mark.padding
    return np.asarray(grid[:, ::-1] if mark.is_mirrored else grid)


def _only_decides(node: Node) -> bool:
    """Whether a node turns scores into a decision, as ArgMax does, or only moves values."""
    return has_trait(node.op, Trait.DECIDES) or node.op in MOVES


def _is_decided(tensor: Tensor) -> bool:
    """Whether a tensor is the result of a decision such as ArgMax, perhaps moved or reshaped since."""
    return has_trait(before(tensor, lambda node: node.op in MOVES).op, Trait.DECIDES)


def _cut_out(model: Model, node: Node, fed: list[Tensor], produced: list[Tensor]) -> Model:
    """A model of one node, with `fed` as its inputs and `produced` as its outputs, for any batch and steps."""
    patch = Patch(model.scope)
    for producer in {tensor.node for tensor in fed if tensor.node}:
        patch.edit(producer).output[:] = [
            patch.former(tensor) if tensor in fed else tensor.name for tensor in producer.outputs
        ]
    inputs = [
        helper.make_tensor_value_info(tensor.name, tensor.dtype or TensorProto.FLOAT, [None] * (tensor.rank or 0))
        for tensor in dict.fromkeys(fed)
    ]
    graph = patch.graph(inputs, [ValueInfoProto(name=tensor.name) for tensor in produced])
    del graph.value_info[:]
    stored = [tensor for tensor in graph.initializer if all(tensor.name != value.name for value in inputs)]
    graph.ClearField("initializer")
    graph.initializer.extend(stored)
    return model.with_graph(graph)


def _with_circumstance(comparison: Comparison, circumstance: str) -> Parity:
    """The parity of a comparison. Unless it passed, its detail is prefixed with the circumstance."""
    parity = comparison.parity
    return parity if parity.status == "passed" else replace(parity, detail=f"{circumstance}: {parity.detail}")
