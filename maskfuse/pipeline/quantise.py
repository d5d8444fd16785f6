"""`int8`: quantises the confirmed model, and measures how far that moves each output.

Where that is too far, it gives up the int8 arithmetic, and then leaves one layer after another in float32.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from maskfuse import advice
from maskfuse.errors import MaskfuseError, UncheckedError
from maskfuse.graph.model import Model
from maskfuse.int8.arithmetic import with_int8_arithmetic
from maskfuse.int8.layers import WeightedLayer, weighted_layers
from maskfuse.int8.storage import stored_as_int8
from maskfuse.options import Options
from maskfuse.parity.compare import compare, not_run, on_generated
from maskfuse.parity.disturbed import fault_when_disturbed
from maskfuse.parity.elsewhere import runtimes_for
from maskfuse.parity.fed_back import compare_over_long_run, fed_back_states
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import COARSE_SHARE, Tolerance
from maskfuse.passes import keep_or_drop, run_pass
from maskfuse.report import Comparison, QuantisedOutput
from maskfuse.runtime import REFERENCE

# Before this opset, a Mul does not broadcast the scales over the stored weights.
_MIN_OPSET = 7
_ON_GENERATED_INPUTS = "That was on generated inputs, which may be harsher than real ones: pass yours with --inputs"


class Quantised(NamedTuple):
    """An int8 model, and its comparison with the float32 one."""

    model: Model
    comparison: Comparison

    @property
    def has_failed(self) -> bool:
        return self.comparison.parity.status == "failed"


def quantised(model: Model, options: Options) -> Quantised:
    """The model with as much of it in int8 as its outputs allow. The comparison fails if no layer can be int8."""
    if model.opset < _MIN_OPSET:
        raise MaskfuseError(f"--int8 needs opset {_MIN_OPSET}, and the model has opset {model.opset}; export it again")
    if not options.check:
        fastest = _with_int8_weights(_with_int8_arithmetic(model, options, spared=()), spared=())
        return Quantised(fastest, not_run(options.provider, "the check was turned off"))
    options.announce("checking int8 against float32")
    whole = _attempt(model, options, spared=())
    if not whole.has_failed:
        return whole

    layers = _most_harmful_first(model, options)
    problem = whole.comparison.parity.detail
    for count in range(1, len(layers)):
        options.announce(f"checking int8 with {count} of {len(layers)} layers in float32")
        partly = _attempt(model, options, spared=_weights_of(layers[:count]))
        if not partly.has_failed:
            warning = f"float32 is kept for {_in_words(layers[:count])}, since with all layers in int8 {problem}"
            if options.inputs is None:
                warning += f". {_ON_GENERATED_INPUTS}"
            return Quantised(partly.model, _with_warning(partly.comparison, warning))
    return Quantised(whole.model, _as_failed(whole.comparison, f"{problem}. {_next_step(layers, options)}"))


def _attempt(model: Model, options: Options, spared: Collection[str]) -> Quantised:
    """Quantises all but the `spared` weights. If int8 arithmetic is too coarse, only the weights are int8."""
    with_arithmetic = _with_int8_arithmetic(model, options, spared)
    fastest = _compared(model, _with_int8_weights(with_arithmetic, spared), options)
    if not fastest.has_failed or with_arithmetic is model:
        return fastest

    objection = f"int8 arithmetic was too coarse: {fastest.comparison.parity.detail}"
    without_arithmetic = keep_or_drop("int8 arithmetic", model, fastest.model, objection)
    weights_only = _compared(model, _with_int8_weights(without_arithmetic, spared), options)
    warning = f"only the weights are int8, since {objection}"
    return Quantised(weights_only.model, _with_warning(weights_only.comparison, warning))


def _most_harmful_first(model: Model, options: Options) -> list[WeightedLayer]:
    """The model's layers, sorted by how far the outputs move when the weights of that layer alone are rounded."""
    layers = weighted_layers(model)
    if len(layers) < 2:
        return layers
    states = _only_fed_back(model).values()

    def harm(layer: WeightedLayer) -> tuple[bool, float]:
        options.announce(f"checking int8 in layer {layer.name!r} alone")
        others = _weights_of(layers) - layer.weights
        alone = _compared(model, _with_int8_weights(model, spared=others), options)
        shares = [_share(output) for output in alone.comparison.quantised if output.output not in states]
        return alone.has_failed, max(shares, default=0.0)

    return sorted(layers, key=harm, reverse=True)


def _share(output: QuantisedOutput) -> float:
    """An output's error as a share of its spread. For labels, the share of those that differ."""
    if output.error is not None and output.spread:
        return output.error / output.spread
    return 1 - output.labels_agreeing / output.labels if output.labels else 0.0


def _weights_of(layers: Sequence[WeightedLayer]) -> set[str]:
    return {name for layer in layers for name in layer.weights}


def _in_words(layers: Sequence[WeightedLayer]) -> str:
    return ", ".join(f"layer {layer.name!r}" for layer in layers)


def _next_step(layers: Sequence[WeightedLayer], options: Options) -> str:
    """What to tell the user when no layer can be int8. `layers` has the most harmful one first."""
    sentences = []
    if layers:
        sentences.append(f"Most of that comes from {_in_words(layers[:1])}, and no layer can be int8")
    if options.inputs is None:
        sentences.append(f"{_ON_GENERATED_INPUTS}, or convert in float32")
    else:
        sentences.append("Convert in float32")
    return ". ".join(sentences)


def _with_warning(comparison: Comparison, warning: str) -> Comparison:
    return replace(comparison, warnings=(*comparison.warnings, warning))


def _as_failed(comparison: Comparison, detail: str) -> Comparison:
    return replace(comparison, parity=replace(comparison.parity, status="failed", detail=detail))


def _with_int8_arithmetic(model: Model, options: Options, spared: Collection[str]) -> Model:
    """Only ONNX Runtime on a CPU has the int8 kernels, so for any other runtime the model stays as it is."""
    target = options.made_target()
    if target.computes_in_int8 and options.runtime == REFERENCE and options.provider == "cpu":
        return run_pass("int8 arithmetic", model, partial(with_int8_arithmetic, model, target.may_branch, spared))
    return model


def _with_int8_weights(model: Model, spared: Collection[str]) -> Model:
    return run_pass("int8 weights", model, partial(stored_as_int8, model, spared))


def _compared(model: Model, small: Model, options: Options) -> Quantised:
    """Raises if the two cannot be compared: nothing but the comparison vouches for a rounded model."""
    generator = Generator(model, options)
    with runtimes_for(options) as (reference_runtime, user_runtime):
        reference = Runner(reference_runtime, model, "the float32 model")
        candidate = Runner(user_runtime, small, "the int8 model")
        result = on_generated(generator, partial(_compare_on_cases, reference, candidate, generator))
    if result.parity.status == "not_run":
        flag = advice.unless_given("inputs", " with --inputs")
        raise UncheckedError(
            f"--int8 changes the results, and they could not be checked: {result.parity.detail}. "
            f"Give inputs that the model runs on{flag}, or write it unchecked with --no-check"
        )
    return Quantised(small, result)


def _only_fed_back(model: Model) -> dict[str, str]:
    """The output for each input that is a state. If the model has no other outputs, its states are its results."""
    states = fed_back_states(model)
    has_other_outputs = not set(model.outputs) <= set(states.values())
    return states if has_other_outputs else {}


def _compare_on_cases(reference: Runner, candidate: Runner, generator: Generator, cases: list[Case]) -> Comparison:
    """Compares the models on the cases. A state that can be fed back is judged by the other outputs over a long run."""
    as_results = Tolerance(is_coarse=True)
    states = _only_fed_back(reference.model)
    if not states:
        return _compare_in_single_runs(reference, candidate, generator, cases, as_results)
    as_states = replace(as_results, fed_back=frozenset(states.values()))
    result = _compare_in_single_runs(reference, candidate, generator, cases, as_states)
    if not result.passed:
        return result
    long_run = compare_over_long_run(reference, candidate, states, cases, as_states).parity
    if long_run.status == "failed":
        return _as_failed(result, f"over a long run with the states fed back, {long_run.detail}")
    # The detail of any other verdict says that some calls were rejected. Then nothing vouches for the states.
    if long_run.detail:
        return _compare_in_single_runs(reference, candidate, generator, cases, as_results)
    return _with_warnings_of_drift(result, as_states.fed_back)


def _compare_in_single_runs(
    reference: Runner, candidate: Runner, generator: Generator, cases: list[Case], tolerance: Tolerance
) -> Comparison:
    """Compares the models on the cases as they are, and then with outliers and raw features put into them."""
    result = compare(reference, candidate, cases, tolerance)
    if not result.passed:
        return result
    judged = [output for output in result.quantised if output.output not in tolerance.fed_back]
    are_generated = generator.given is None
    fault = fault_when_disturbed((reference, candidate), cases, generator.usages, judged, are_generated)
    if fault is None:
        return result
    return _as_failed(result, fault)


def _with_warnings_of_drift(comparison: Comparison, states: Collection[str]) -> Comparison:
    """Warns of each state that would have failed as a result."""
    for output in comparison.quantised:
        if output.output in states and _share(output) > COARSE_SHARE:
            warning = (
                f"state {output.output!r} is off by {_share(output):.0%} of its spread in int8, so only feed it back. "
                "The other outputs stay within the limit over a long run"
            )
            comparison = _with_warning(comparison, warning)
    return comparison
