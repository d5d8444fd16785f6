"""A model as the check handles it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from onnx import ModelProto

from maskfuse.graph.protos import Array, copy_without, numpy_type, required_inputs
from maskfuse.graph.skeleton import LargeWeights


@dataclass(frozen=True)
class Subject:
    """A model to run: its skeleton, its large initializers, and what to call it in messages."""

    model: ModelProto
    large_weights: LargeWeights
    label: str
    # Fed in every run, beside the case's own inputs.
    presets: Mapping[str, Array] = field(default_factory=dict)

    @property
    def inputs(self) -> list[str]:
        return [value.name for value in required_inputs(self.model.graph)]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.model.graph.output]

    def showing(self, names: Iterable[str]) -> Subject:
        """The model with these tensors as its outputs."""
        model = copy_without(self.model)
        del model.graph.output[:]
        for name in names:
            model.graph.output.add(name=name)
        return dataclasses.replace(self, model=model)


def counterparts(names: list[str], others: list[str]) -> list[str]:
    """For each name, the other model's. Another converter may choose other names, which then go by position."""
    return names if set(names) == set(others) else others


def feeds_for(subject: Subject, reference: Subject, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """The reference's inputs, under the subject's names and in its types."""
    own = required_inputs(subject.model.graph)
    optional = {value.name: feeds[value.name] for value in subject.model.graph.input if value.name in feeds}
    required = {
        value.name: feeds[source].astype(numpy_type(value.type.tensor_type.elem_type), copy=False)
        for value, source in zip(own, counterparts(subject.inputs, reference.inputs), strict=True)
    }
    return {**optional, **required, **subject.presets}
