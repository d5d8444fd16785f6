"""`int8`: quantises the confirmed model, and measures how far that moves each output."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from maskfuse.errors import MaskfuseError, UncheckedError
from maskfuse.graph.model import Model
from maskfuse.int8.arithmetic import with_int8_arithmetic
from maskfuse.int8.storage import stored_as_int8
from maskfuse.options import Options
from maskfuse.parity.compare import compare, not_run, on_generated
from maskfuse.parity.disturbed import fault_when_disturbed
from maskfuse.parity.elsewhere import runtimes_for
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.passes import keep_or_drop, run_pass
from maskfuse.report import Comparison
from maskfuse.runtime import REFERENCE

# Before this opset, a Mul does not broadcast the scales over the stored weights.
_MIN_OPSET = 7


def quantised(model: Model, options: Options) -> tuple[Model, Comparison]:
    """The int8 model, and its comparison with `model`. If int8 arithmetic is too coarse, only the weights are int8."""
    if model.opset < _MIN_OPSET:
        raise MaskfuseError(f"--int8 needs opset {_MIN_OPSET}, and the model has opset {model.opset}; export it again")
    with_arithmetic = _with_int8_arithmetic(model, options)
    fastest = _with_int8_weights(with_arithmetic)
    if not options.check:
        return fastest, not_run(options.provider, "the check was turned off")
    options.announce("checking int8 against float32")
    comparison = _compare_with_float(model, fastest, options)
    if comparison.parity.status != "failed" or with_arithmetic is model:
        return fastest, comparison

    objection = f"int8 arithmetic was too coarse: {comparison.parity.detail}"
    without_arithmetic = keep_or_drop("int8 arithmetic", model, fastest, objection)
    weights_only = _with_int8_weights(without_arithmetic)
    comparison = _compare_with_float(model, weights_only, options)
    warning = f"only the weights are int8, since {objection}"
    return weights_only, replace(comparison, warnings=(*comparison.warnings, warning))


def _with_int8_arithmetic(model: Model, options: Options) -> Model:
    """Only ONNX Runtime on a CPU has the int8 kernels, so for any other runtime the model stays as it is."""
    target = options.made_target()
    if target.computes_in_int8 and options.runtime == REFERENCE and options.provider == "cpu":
        return run_pass("int8 arithmetic", model, partial(with_int8_arithmetic, model, target.may_branch))
    return model


def _with_int8_weights(model: Model) -> Model:
    return run_pass("int8 weights", model, partial(stored_as_int8, model))


def _compare_with_float(model: Model, small: Model, options: Options) -> Comparison:
    """Raises if the two cannot be compared: nothing but the comparison vouches for a rounded model."""
    generator = Generator(model, options)
    with runtimes_for(options) as (reference_runtime, user_runtime):
        reference = Runner(reference_runtime, model, "the float32 model")
        candidate = Runner(user_runtime, small, "the int8 model")
        result = on_generated(generator, partial(_compare_on_cases, reference, candidate, generator))
    if result.parity.status == "not_run":
        raise UncheckedError(
            f"--int8 changes the results, and they could not be checked: {result.parity.detail}. "
            "Give inputs that the model runs on with --inputs, or write it unchecked with --no-check"
        )
    return result


def _compare_on_cases(reference: Runner, candidate: Runner, generator: Generator, cases: list[Case]) -> Comparison:
    """Compares the models on the cases as they are, and then with outliers and raw features put into them."""
    result = compare(reference, candidate, cases, Tolerance(is_coarse=True))
    if not result.passed:
        return result
    are_generated = generator.given is None
    fault = fault_when_disturbed((reference, candidate), cases, generator.usages, result.quantised, are_generated)
    if fault is None:
        return result
    return replace(result, parity=replace(result.parity, status="failed", detail=fault))
