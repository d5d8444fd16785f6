"""Compares an ONNX model with Keras itself, and tells a fault of the export from a fault of the rewrite."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto

from maskfuse._text import summary
from maskfuse.graph.analyse import analyse
from maskfuse.graph.protos import CUDNN_OPS, Array, all_nodes
from maskfuse.graph.skeleton import detach
from maskfuse.keras.trace import Arrays
from maskfuse.options import Options
from maskfuse.parity.compare import failed, not_run
from maskfuse.parity.deviation import measure
from maskfuse.parity.elsewhere import conformed
from maskfuse.parity.inputs import Case, Generator, NoInputs
from maskfuse.parity.rounding import noise_of
from maskfuse.parity.subject import Subject
from maskfuse.parity.tally import Tally
from maskfuse.parity.tolerance import Spread, Tolerance
from maskfuse.report import Comparison, Parity
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime

# Takes the ONNX model's inputs and whether to run eagerly, and gives its outputs in order.
RunKeras = Callable[[Arrays, bool], list[Any]]

# Keras cannot be probed for near ties before an ArgMax or a threshold, so this share of decisions may differ.
_TIES = 1e-3


def compare_with_keras(run_keras: RunKeras, exported: ModelProto, fused: ModelProto | None, options: Options) -> Parity:
    """Without a fused model, the export alone is compared."""
    if any(node.op_type in CUDNN_OPS for node in all_nodes(exported.graph)):
        return Parity("not_run", detail="the source model has cuDNN nodes, which TensorFlow cannot run on the CPU")
    plain, rewritten = (Subject(*detach(model), "the model") for model in (exported, fused or exported))
    generator = Generator(analyse(plain.model, plain.large_weights), options)
    generator.narrow_to(rewritten.model)
    try:
        cases = generator.cases()
    except NoInputs as error:
        return Parity("not_run", detail=str(error))
    with Runtime(options.provider) as runtime:
        outcome = against_keras(runtime, run_keras, rewritten, cases, options).parity
        if outcome.status != "failed":
            return outcome
    with Runtime(options.provider) as runtime:
        before = against_keras(runtime, run_keras, plain, cases, options).parity
    if before.status == "failed":
        verdict = f"the export differs from Keras before any rewrite: {before.detail}"
        return Parity("failed", before.max_difference, verdict)
    verdict = f"the rewrite differs from Keras, though the export agrees: {outcome.detail}"
    return Parity("failed", outcome.max_difference, verdict)


def against_keras(
    runtime: Runtime, run_keras: RunKeras, subject: Subject, cases: Sequence[Case], options: Options
) -> Comparison:
    """Keras' first answer comes from an eager call, which shows up a layer that behaves differently when it is traced.

    Eager calls take milliseconds for each step, so the rest come from the traced function, as those of `predict` do.
    """
    tolerance = Tolerance.choose(options, subject.model, elsewhere=True)
    tally, eagerly = Tally(subject.outputs, tolerance, options.provider, "Keras", subject.label), True
    try:
        with runtime.load(subject.model, subject.large_weights) as session:
            for case in cases:
                try:
                    want = [_as_onnx_gives(output) for output in run_keras(case.feeds, eagerly)]
                except Exception as error:  # a user's layer can raise anything
                    tally.skip(case, summary(error))
                    continue
                eagerly = False
                try:
                    outputs = session.run(case.feeds)
                except Rejected as error:
                    tally.refuse(case, str(error))
                    continue
                got = [conformed(*pair) for pair in zip(outputs, want, strict=True)]
                noises = functools.partial(noise_of, runtime, subject, case.feeds, outputs)
                tally.add(case, got, want, noises, functools.partial(_is_tie, got, want))
    except (Rejected, Crashed) as error:
        return failed(options.provider, f"{runtime.title} cannot run it: {error}")
    if tally.failure and _is_random(run_keras, tally.failure.inputs, subject, tolerance):
        return not_run(options.provider, "Keras gives other outputs on every call; is a layer set to training=True?")
    tally.warn_of_weakness([] if tally.failure else tally.weak_outputs())
    return tally.result()


def _as_onnx_gives(output: Any) -> Array:
    """TensorFlow's strings are bytes."""
    array = np.asarray(output)
    if array.dtype.kind not in "OS":
        return array
    return np.array([text.decode(errors="replace") for text in array.flat], object).reshape(array.shape)


def _is_tie(got: list[Array], want: list[Array], position: int) -> bool:
    ours, theirs = got[position], want[position]
    return theirs.dtype.kind != "f" and ours.shape == theirs.shape and bool(np.mean(ours != theirs) <= _TIES)


def _is_random(run_keras: RunKeras, feeds: Arrays, subject: Subject, tolerance: Tolerance) -> bool:
    pairs = zip(subject.outputs, run_keras(feeds, False), run_keras(feeds, False), strict=True)
    return not all(measure(a, b, tolerance.limit(name, Spread(np.asarray(b)))).passed for name, a, b in pairs)
