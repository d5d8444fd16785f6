"""Compares an ONNX model with Keras itself, and tells a fault of the export from a fault of the rewrite."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import ModelProto

from maskfuse._text import summary
from maskfuse.graph.model import Model
from maskfuse.graph.operators import CUDNN_OPS
from maskfuse.graph.protos import Array, all_nodes
from maskfuse.keras.trace import Arrays
from maskfuse.options import Options
from maskfuse.parity.compare import compare, not_run, on_generated
from maskfuse.parity.deviation import measure
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.runners import Run, Runner
from maskfuse.parity.tolerance import Spread, Tolerance
from maskfuse.report import Comparison, Failure, Parity
from maskfuse.runtime import REFERENCE
from maskfuse.runtime.session import Rejected, Runtime

# Takes the ONNX model's inputs and whether to run eagerly, and gives its outputs in order.
RunKeras = Callable[[Arrays, bool], list[Any]]
_EAGER_CASES = 3


@dataclass(frozen=True, kw_only=True)
class _Keras(Runner):
    """Its first answer comes from an eager call, which shows up a layer that behaves differently when it is traced.

    Eager calls take milliseconds for each step, so the rest come from the traced function, as those of `predict` do.
    """

    run_keras: RunKeras
    is_onnx = False

    @contextlib.contextmanager
    def started(self, is_reference: bool = False) -> Iterator[Run]:
        """Yields a function that runs Keras on a case: eagerly until one call has succeeded, and then as a graph."""
        eagerly = True

        def run(case: Case, like: Sequence[Any]) -> list[Any]:
            """Keras' outputs for a case, in the form that ONNX gives them. Raises Rejected if Keras fails."""
            nonlocal eagerly
            try:
                outputs = self.run_keras(case.feeds, eagerly)
            except Exception as error:  # a user's layer can raise anything
                raise Rejected(summary(error)) from error
            eagerly = False
            return [_as_onnx_gives(output) for output in outputs]

        yield run


def compare_with_keras(run_keras: RunKeras, exported: ModelProto, fused: ModelProto | None, options: Options) -> Parity:
    """Without a fused model, the export alone is compared."""
    if any(node.op_type in CUDNN_OPS for node in all_nodes(exported.graph)):
        return Parity("not_run", detail="the source model has cuDNN nodes, which TensorFlow cannot run on the CPU")
    plain = Model.of(exported)
    rewritten = Model.of(fused or exported)
    generator = Generator(plain, options)
    options = replace(options, runtime=REFERENCE)
    generator.narrow_to(rewritten)
    outcome = against_keras(run_keras, rewritten, generator, options).parity
    if outcome.status != "failed":
        return outcome
    before = against_keras(run_keras, plain, generator, options).parity
    if before.status == "failed":
        verdict = f"the export differs from Keras before any rewrite: {before.detail}"
        return Parity("failed", before.max_difference, verdict)
    verdict = f"the rewrite differs from Keras, though the export agrees: {outcome.detail}"
    return Parity("failed", outcome.max_difference, verdict)


def compare_at_other_sizes(run_keras: Callable[[Arrays], list[Any]], resized: ModelProto, options: Options) -> Parity:
    """Compares a model whose sizes were freed with eager Keras, on a few cases of the sizes that it now takes."""
    model = Model.of(resized)
    tolerance = replace(Tolerance.choose(options, model), elsewhere=True)
    with Runtime(options.provider) as runtime:
        reference = _Keras(runtime, model, "Keras", run_keras=lambda feeds, _: run_keras(feeds))
        candidate = Runner(runtime, model, "the ONNX model")

        def attempt(cases: list[Case]) -> Comparison:
            # Eager calls are slow, so each size gets one case, and the long ones get none.
            by_size = {(case.batch, case.steps): case for case in cases if not case.uneven and not case.has_nan}
            return compare(reference, candidate, list(by_size.values())[:_EAGER_CASES], tolerance)

        parity = on_generated(Generator(model, options), attempt).parity
    if parity.status != "failed":
        return parity
    return replace(parity, detail=f"at other sizes than the export's, the result differs from Keras: {parity.detail}")


def against_keras(
    run_keras: RunKeras, model: Model, generator: Generator, options: Options, is_coarse: bool = False
) -> Comparison:
    """Compares an ONNX model with Keras on generated inputs. The check is "not run" if Keras itself is random."""
    tolerance = replace(Tolerance.choose(options, model), elsewhere=True, is_coarse=is_coarse)
    with Runtime(options.provider, name=options.runtime) as runtime:
        reference = _Keras(runtime, model, "Keras", run_keras=run_keras)
        candidate = Runner(runtime, model, "the ONNX model")
        result = on_generated(generator, lambda cases: compare(reference, candidate, cases, tolerance))
    if result.failure and _is_random(run_keras, result.failure, model, tolerance):
        return not_run(options.provider, "Keras gives other outputs on every call; is a layer set to training=True?")
    return result


def _as_onnx_gives(output: Any) -> Array:
    """The output as an array. TensorFlow gives strings as bytes, and ONNX Runtime as text."""
    array = np.asarray(output)
    if array.dtype.kind not in "OS":
        return array
    return np.array([text.decode(errors="replace") for text in array.flat], object).reshape(array.shape)


def _is_random(run_keras: RunKeras, failure: Failure, model: Model, tolerance: Tolerance) -> bool:
    """Whether the output that failed differs between two calls. Another one may be sampled, which excuses nothing."""
    position = model.outputs.index(failure.output)
    first, second = (run_keras(failure.inputs, False)[position] for _ in range(2))
    return not measure(first, second, tolerance.limit(failure.output, Spread(np.asarray(second)))).passed
