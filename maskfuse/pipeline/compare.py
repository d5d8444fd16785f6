"""Whether two models agree."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnx import ModelProto

from maskfuse.errors import MaskfuseError
from maskfuse.graph.model import STATE_SUFFIX, Model
from maskfuse.graph.protos import declared_shape
from maskfuse.lower.native import has_int8_weights
from maskfuse.options import Options
from maskfuse.parity.chunks import Chunking
from maskfuse.parity.compare import on_generated
from maskfuse.parity.elsewhere import compare_as_deployed, runtimes_for, with_advice
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.inputs.given import describe_sizes
from maskfuse.parity.inputs.tracing import input_usages
from maskfuse.parity.inputs.usage import InputUsage
from maskfuse.parity.runners import Runner, counterparts, feeds_for
from maskfuse.parity.streams import compare_in_chunks
from maskfuse.parity.tolerance import Tolerance
from maskfuse.pipeline.adapted import Adapted
from maskfuse.report import Comparison


@dataclass(frozen=True)
class Pair:
    a: Model
    b: Model
    generator: Generator
    # For each of B's inputs, A's.
    fed_as: dict[str, str]
    # Set if B is streamed and A is not.
    chunking: Chunking | None

    @staticmethod
    def of(a: Model, b: Model, options: Options) -> Pair:
        """Inputs must suit both models, and only one of the two may show where its padding is."""
        is_streamed = any(name + STATE_SUFFIX not in a.outputs for name in b.states)
        theirs = [name for name in b.inputs if not is_streamed or name in a.inputs or name not in b.states]
        if len(a.inputs) != len(theirs):
            raise MaskfuseError(f"the models take different inputs: A has {[*a.inputs]}, and B has {[*b.inputs]}")
        fed_as = dict(zip(counterparts(list(a.inputs), theirs), a.inputs, strict=True))
        chunking, generator = _chunking(a, b, options) if is_streamed else None, Generator(a, options)
        others = {fed_as.get(usage.name): usage for usage in input_usages(b)}
        for usage in generator.usages:
            other = others[usage.name]
            if chunking and other.sizes and usage.name in chunking.time_axes:
                other.sizes[chunking.time_axes[usage.name]] = None
            _narrow(usage, other)
        return Pair(a, b, generator, fed_as, chunking)

    def first_chunk(self, case: Case) -> Case:
        """What B is fed in one run."""
        if self.chunking:
            steps = self.chunking.fixed_size(self.b) or 1
            feeds = self.chunking.chunk(self.chunking.with_zero_states(self.b, case.feeds), 0, steps)
            case = replace(case, feeds=feeds, steps=steps)
        return replace(case, feeds=feeds_for(self.b, case.feeds, self.fed_as))


def _chunking(source: Model, streamed: Model, options: Options) -> Chunking:
    try:
        return replace(Adapted(source, options).streamed()[0].chunking, states=streamed.states)
    except MaskfuseError as error:
        raise MaskfuseError(f"model B has states that model A lacks, and cannot be its chunks: {error}") from error


def _narrow(usage: InputUsage, other: InputUsage) -> None:
    usage.padding = other.padding if usage.padding is None else usage.padding
    usage.vocabulary = min(filter(None, (usage.vocabulary, other.vocabulary)), default=None)
    usage.landmarks |= other.landmarks
    usage.narrow(other.sizes, "model A", "model B")


def is_coarse(model: Model, options: Options) -> bool:
    """Whether it is quantised, and so is judged by the spread of its outputs. The user's tolerance goes first."""
    return options.atol is None and options.rtol is None and has_int8_weights(model.scope)


def check_models(a: ModelProto, b: ModelProto, options: Options) -> Comparison:
    pair = Pair.of(Model.of(a), Model.of(b), options)
    first, second, coarse = pair.a, pair.b, is_coarse(pair.b, options) and not is_coarse(pair.a, options)
    if len(first.outputs) != len(second.outputs) and not pair.chunking:
        raise MaskfuseError(f"the models give different outputs: A has {first.outputs}, and B has {second.outputs}")

    def attempt(cases: list[Case]) -> Comparison:
        if pair.chunking:
            return compare_in_chunks(first, second, pair.chunking, cases, options, coarse)
        tolerance = replace(Tolerance.choose(options, first, second), is_coarse=coarse)
        with runtimes_for(options) as (reference_runtime, user_runtime):
            reference = Runner(reference_runtime, first, "model A")
            candidate = Runner(user_runtime, second, "model B", fed_as=pair.fed_as)
            return compare_as_deployed(
                reference, candidate, cases, tolerance, lambda text: options.announce(f"checking {text}")
            )

    result = on_generated(pair.generator, attempt)
    return with_advice(replace(result, warnings=(*_narrower_inputs(pair), *result.warnings)), second, options)


def _narrower_inputs(pair: Pair) -> Iterator[str]:
    """The check keeps to the shapes that both models take, so it says nothing of the others."""
    for other, name in () if pair.chunking else pair.fed_as.items():
        wide, narrow = declared_shape(pair.a.inputs[name]), declared_shape(pair.b.inputs[other])
        if wide and narrow and any(y and not x for x, y in zip(wide, narrow, strict=True)):
            yield (
                f"model B takes fewer shapes than model A: input {name!r} is {describe_sizes(narrow)}, "
                f"not {describe_sizes(wide)}"
            )
