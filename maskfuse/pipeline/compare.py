"""Whether two models agree."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from onnx import ModelProto

from maskfuse.errors import MaskfuseError, UsageError
from maskfuse.graph.model import STATE_SUFFIX, Model
from maskfuse.graph.protos import declared_shape
from maskfuse.lower.native import has_int8_weights
from maskfuse.options import Options
from maskfuse.parity.compare import on_generated
from maskfuse.parity.elsewhere import compare_as_deployed, runtimes_for, with_advice
from maskfuse.parity.feeding import Chunking
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.inputs.given import describe_sizes
from maskfuse.parity.inputs.tracing import input_usages
from maskfuse.parity.inputs.usage import InputUsage
from maskfuse.parity.runners import Runner, counterparts, feeds_for
from maskfuse.parity.streams import compare_in_chunks
from maskfuse.parity.tolerance import Tolerance
from maskfuse.pipeline.adapted import streamed_model
from maskfuse.report import Comparison


@dataclass(frozen=True)
class Pair:
    """Two models that are to be run on the same inputs."""

    a: Model
    b: Model
    # Makes inputs for A that suit B too.
    generator: Generator
    # For the name of each input of B, the name of the input of A that gets the same value.
    fed_as: dict[str, str]
    # Set if B is streamed and A is not.
    chunking: Chunking | None

    @staticmethod
    def of(a: Model, b: Model, options: Options) -> Pair:
        """Matches the inputs of the two models. Raises if they cannot be fed alike."""
        is_streamed = any(state + STATE_SUFFIX not in a.outputs for state in b.states)
        inputs_of_b = list(b.inputs)
        if is_streamed:
            extra_states = set(b.states) - set(a.inputs)
            inputs_of_b = [name for name in inputs_of_b if name not in extra_states]
        if len(a.inputs) != len(inputs_of_b):
            raise UsageError(f"the models take different inputs: A has {[*a.inputs]}, and B has {[*b.inputs]}")
        fed_as = dict(zip(counterparts(list(a.inputs), inputs_of_b), a.inputs, strict=True))
        chunking = _chunking(a, b, options) if is_streamed else None
        return Pair(a, b, _generator_for_both(a, b, fed_as, chunking, options), fed_as, chunking)

    def first_chunk(self, case: Case) -> Case:
        """What B is fed in one run: the whole case, or if B is streamed, the first chunk with zero states."""
        if self.chunking:
            steps = self.chunking.fixed_size(self.b) or self.chunking.hop
            feeds = self.chunking.chunk(self.chunking.with_zero_states(self.b, case.feeds), 0, steps)
            case = replace(case, feeds=feeds, steps=steps)
        return replace(case, feeds=feeds_for(self.b, case.feeds, self.fed_as))


def _chunking(source: Model, streamed: Model, options: Options) -> Chunking:
    """How to cut the source's inputs into chunks for `streamed`, which is learnt by streaming the source anew."""
    try:
        stream, _ = streamed_model(source, options)
    except MaskfuseError as error:
        raise MaskfuseError(f"model B has states that model A lacks, and cannot be its chunks: {error}") from error
    return replace(stream.chunking, states=streamed.states)


def _generator_for_both(
    a: Model, b: Model, fed_as: dict[str, str], chunking: Chunking | None, options: Options
) -> Generator:
    """A generator of inputs for A, narrowed by what B shows of the same inputs."""
    generator = Generator(a, options)
    usages_in_b = {fed_as.get(usage.name): usage for usage in input_usages(b)}
    for usage in generator.usages:
        usage_in_b = usages_in_b[usage.name]
        if chunking and usage_in_b.sizes and usage.name in chunking.time_axes:
            # The size of B's chunks does not limit the length of the whole sequence.
            usage_in_b.sizes[chunking.time_axes[usage.name]] = None
        _narrow(usage, usage_in_b)
    return generator


def _narrow(usage: InputUsage, usage_in_b: InputUsage) -> None:
    """Adds to A's usage of an input what B shows of that input. Only one of the two may show where the padding is."""
    if usage.padding is None:
        usage.padding = usage_in_b.padding
    vocabularies = [size for size in (usage.vocabulary, usage_in_b.vocabulary) if size]
    usage.vocabulary = min(vocabularies, default=None)
    usage.landmarks |= usage_in_b.landmarks
    usage.narrow(usage_in_b.sizes, "model A", "model B")


def is_coarse(model: Model, options: Options) -> bool:
    """Whether the model is quantised, and so is judged by the spread of its outputs. A given tolerance goes first."""
    return options.atol is None and options.rtol is None and has_int8_weights(model.scope)


def check_models(a: ModelProto, b: ModelProto, options: Options) -> Comparison:
    """Compares model B with the reference A, on the user's inputs or on generated ones."""
    pair = Pair.of(Model.of(a), Model.of(b), options)
    if len(pair.a.outputs) != len(pair.b.outputs) and not pair.chunking:
        raise UsageError(f"the models give different outputs: A has {pair.a.outputs}, and B has {pair.b.outputs}")
    result = on_generated(pair.generator, partial(_compare_pair, pair, options))
    result = replace(result, warnings=(*_warnings_of_narrower_inputs(pair), *result.warnings))
    return with_advice(result, pair.b, options)


def _compare_pair(pair: Pair, options: Options, cases: list[Case]) -> Comparison:
    """Compares model B with model A on the cases: in chunks if B is A's stream, and otherwise in whole runs."""
    only_b_is_coarse = is_coarse(pair.b, options) and not is_coarse(pair.a, options)
    if pair.chunking:
        return compare_in_chunks(pair.a, pair.b, pair.chunking, cases, options, only_b_is_coarse)

    def announce(text: str) -> None:
        options.announce(f"checking {text}")

    tolerance = replace(Tolerance.choose(options, pair.a, pair.b), is_coarse=only_b_is_coarse)
    with runtimes_for(options) as (reference_runtime, user_runtime):
        reference = Runner(reference_runtime, pair.a, "model A")
        candidate = Runner(user_runtime, pair.b, "model B", fed_as=pair.fed_as)
        return compare_as_deployed(reference, candidate, cases, tolerance, announce)


def _warnings_of_narrower_inputs(pair: Pair) -> list[str]:
    """Warns where B fixes an axis that A leaves dynamic, since the check keeps to the shapes that both take."""
    if pair.chunking:
        return []
    warnings = []
    for name_in_b, name in pair.fed_as.items():
        shape_in_a = declared_shape(pair.a.inputs[name])
        shape_in_b = declared_shape(pair.b.inputs[name_in_b])
        if not shape_in_a or not shape_in_b:
            continue
        if any(size_b and not size_a for size_a, size_b in zip(shape_in_a, shape_in_b, strict=True)):
            warnings.append(
                f"model B takes fewer shapes than model A: input {name!r} is {describe_sizes(shape_in_b)}, "
                f"not {describe_sizes(shape_in_a)}"
            )
    return warnings
