"""`int8`: quantises the confirmed model, and measures how far that moves each output."""

from __future__ import annotations

from dataclasses import replace

from maskfuse.errors import MaskfuseError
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
from maskfuse.report import Comparison
from maskfuse.runtime import REFERENCE

# Before it, a Mul does not broadcast the scales over the stored weights.
_MIN_OPSET = 7


def quantised(model: Model, options: Options) -> tuple[Model, Comparison]:
    """If int8 arithmetic moves an output too far, the weights alone are tried."""
    if model.opset < _MIN_OPSET:
        raise MaskfuseError(f"--int8 needs opset {_MIN_OPSET}, and the model has opset {model.opset}; export it again")
    with_kernels = _with_kernels(model, options)
    fastest = stored_as_int8(with_kernels)
    if not options.check:
        return fastest, not_run(options.provider, "the check was turned off")
    options.announce("checking int8 against float32")
    result = _against(model, fastest, options)
    if result.parity.status != "failed" or with_kernels is model:
        return fastest, result
    note = f"only the weights are int8, since int8 arithmetic was too coarse: {result.parity.detail}"
    stored = stored_as_int8(model)
    result = _against(model, stored, options)
    return stored, replace(result, warnings=(*result.warnings, note))


def _with_kernels(model: Model, options: Options) -> Model:
    target = options.made_target()
    if target.computes_in_int8 and options.runtime == REFERENCE and options.provider == "cpu":
        return with_int8_arithmetic(model, target.may_branch)
    return model


def _against(model: Model, small: Model, options: Options) -> Comparison:
    """Raises if the two cannot be compared: nothing but the comparison vouches for a rounded model."""
    generator = Generator(model, options)
    with runtimes_for(options) as (for_float, for_int8):
        runners = Runner(for_float, model, "the float32 model"), Runner(for_int8, small, "the int8 model")
        result = on_generated(generator, lambda cases: _compared(runners, cases, generator))
    if result.parity.status == "not_run":
        raise MaskfuseError(
            f"--int8 changes the results, and they could not be checked: {result.parity.detail}. "
            "Give inputs that the model runs on with --inputs, or write it unchecked with --no-check"
        )
    return result


def _compared(runners: tuple[Runner, Runner], cases: list[Case], generator: Generator) -> Comparison:
    """On the cases as they are, and then with outliers and raw features."""
    result = compare(*runners, cases, Tolerance(is_coarse=True))
    if not result.passed:
        return result
    are_generated = generator.given is None
    fault = fault_when_disturbed(runners, cases, generator.usages, result.quantised, are_generated)
    if fault is None:
        return result
    return replace(result, parity=replace(result.parity, status="failed", detail=fault))
