"""Whether two models agree."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from onnx import ModelProto

from maskfuse.errors import MaskfuseError
from maskfuse.graph.analyse import analyse
from maskfuse.graph.protos import declared_shape, required_inputs
from maskfuse.graph.skeleton import detach
from maskfuse.options import Options
from maskfuse.parity.compare import compare, not_run
from maskfuse.parity.elsewhere import runtimes_for, with_advice
from maskfuse.parity.input_usage import input_usages
from maskfuse.parity.inputs import Generator, NoInputs
from maskfuse.parity.subject import Subject, counterparts
from maskfuse.parity.tolerance import Tolerance
from maskfuse.parity.user_inputs import describe_sizes
from maskfuse.report import Comparison


def prepare_pair(a: ModelProto, b: ModelProto, options: Options) -> tuple[Subject, Subject, Generator]:
    """Inputs must suit both models, and only one of the two may show where its padding is."""
    first, second = Subject(*detach(a), "model A"), Subject(*detach(b), "model B")
    inputs = [required_inputs(model.graph) for model in (a, b)]
    if len(inputs[0]) != len(inputs[1]):
        names = [[value.name for value in values] for values in inputs]
        raise MaskfuseError(f"the models take different inputs: A has {names[0]}, and B has {names[1]}")
    generator = Generator(analyse(first.model, first.large_weights), options)
    others = input_usages(analyse(second.model, second.large_weights))
    if (by_name := {usage.name: usage for usage in others}).keys() == {usage.name for usage in generator.usages}:
        others = [by_name[usage.name] for usage in generator.usages]
    for usage, other in zip(generator.usages, others, strict=True):
        usage.padding = other.padding if usage.padding is None else usage.padding
        usage.vocabulary = min(filter(None, (usage.vocabulary, other.vocabulary)), default=None)
        usage.landmarks |= other.landmarks
        if usage.sizes is not None and other.sizes is not None:
            pairs = list(zip(usage.sizes, other.sizes, strict=False))
            if len(usage.sizes) != len(other.sizes) or any(x and y and x != y for x, y in pairs):
                shapes = describe_sizes(usage.sizes), describe_sizes(other.sizes)
                raise MaskfuseError(f"input {usage.name!r} is {shapes[0]} for model A, but {shapes[1]} for model B")
            usage.sizes = [x or y for x, y in pairs]
    return first, second, generator


def check_models(a: ModelProto, b: ModelProto, options: Options) -> Comparison:
    first, second, generator = prepare_pair(a, b, options)
    if len(first.outputs) != len(second.outputs):
        raise MaskfuseError(f"the models give different outputs: A has {first.outputs}, and B has {second.outputs}")
    with runtimes_for(options) as (home, away):
        try:
            cases = generator.cases()
        except NoInputs as error:
            return with_advice(not_run(options.provider, str(error)), b, options)
        tolerance = Tolerance.choose(options, first.model, second.model)
        result = compare(home, first, second, cases, tolerance, lambda text: options.announce(f"checking {text}"), away)
    result = dataclasses.replace(result, warnings=(*_narrower_inputs(first, second), *result.warnings))
    return with_advice(result, b, options)


def _narrower_inputs(first: Subject, second: Subject) -> Iterator[str]:
    """The check keeps to the shapes that both models take, so it says nothing of the others."""
    ours, theirs = ({value.name: declared_shape(value) for value in s.model.graph.input} for s in (first, second))
    for name, other in zip(first.inputs, counterparts(first.inputs, second.inputs), strict=True):
        wide, narrow = ours[name], theirs[other]
        if wide and narrow and any(y and not x for x, y in zip(wide, narrow, strict=True)):
            yield (
                f"model B takes fewer shapes than model A: input {name!r} is {describe_sizes(narrow)}, "
                f"not {describe_sizes(wide)}"
            )
