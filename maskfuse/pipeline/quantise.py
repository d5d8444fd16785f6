"""`int8`: quantises the confirmed model, and measures how far that moves each output."""

from __future__ import annotations

from dataclasses import replace

from maskfuse.graph.model import Model
from maskfuse.int8.arithmetic import with_int8_arithmetic
from maskfuse.int8.storage import stored_as_int8
from maskfuse.options import Options
from maskfuse.parity.compare import compare, not_run, on_generated
from maskfuse.parity.elsewhere import runtimes_for
from maskfuse.parity.inputs.generator import Generator
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison
from maskfuse.runtime import REFERENCE


def quantised(model: Model, options: Options) -> tuple[Model, Comparison]:
    """If int8 arithmetic moves an output too far, the weights alone are tried."""
    stored = stored_as_int8(model)
    has_kernels = options.made_target().computes_in_int8 and (options.runtime, options.provider) == (REFERENCE, "cpu")
    fastest = with_int8_arithmetic(stored) if has_kernels else stored
    if not options.check:
        return fastest, not_run(options.provider, "the check was turned off")
    options.announce("checking int8 against float32")
    if (result := _against(model, fastest, options)).parity.status != "failed" or fastest is stored:
        return fastest, result
    note = f"only the weights are int8, since with int8 arithmetic {result.parity.detail}"
    result = _against(model, stored, options)
    return stored, replace(result, warnings=(*result.warnings, note))


def _against(model: Model, small: Model, options: Options) -> Comparison:
    with runtimes_for(options) as (home, away):
        runners = Runner(home, model, "the float32 model"), Runner(away, small, "the int8 model")
        return on_generated(
            Generator(model, options), lambda cases: compare(*runners, cases, Tolerance(is_coarse=True))
        )
