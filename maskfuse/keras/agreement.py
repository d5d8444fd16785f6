"""Compares a fused model with Keras itself, and tells a fault of the export from a fault of the rewrite."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto

from maskfuse._text import summary
from maskfuse.graph.protos import CUDNN_OPS, Array, all_nodes
from maskfuse.graph.skeleton import detach
from maskfuse.keras.trace import Arrays
from maskfuse.options import Options
from maskfuse.parity.compare import failure_of
from maskfuse.parity.inputs import Case, NoInputs, cases_for
from maskfuse.parity.rounding import Subject, noise_of
from maskfuse.parity.tolerance import Deviation, Tolerance, measure
from maskfuse.report import Parity
from maskfuse.runtime.session import Rejected, Runtime

RunKeras = Callable[[Arrays, bool], list[Any]]
Expectation = tuple[Case, list[Array]]

# Keras cannot be probed for near ties before an ArgMax or a threshold, so this share of decisions may differ.
_TIES = 1e-3


def compare_with_keras(run_keras: RunKeras, exported: ModelProto, fused: ModelProto, options: Options) -> Parity:
    if any(node.op_type in CUDNN_OPS for node in all_nodes(exported.graph)):
        return Parity("not_run", detail="the source model has cuDNN nodes, which TensorFlow cannot run on the CPU")
    try:
        expected = list(_expectations(run_keras, cases_for(exported, options)))
    except NoInputs as error:
        return Parity("not_run", detail=str(error))
    tolerance = Tolerance.choose(options, exported)
    with Runtime(options.provider) as runtime:
        outcome = _compare(runtime, fused, expected, tolerance)
        if outcome.status != "failed":
            return outcome
        if _is_random(run_keras, expected[-1], tolerance):
            return Parity("not_run", detail="Keras gives other outputs on every call; is a layer set to training=True?")
        plain = _compare(runtime, exported, expected, tolerance)
    if plain.status == "failed":
        verdict = f"the export differs from Keras before any rewrite: {plain.detail}"
        return Parity("failed", plain.max_difference, verdict)
    verdict = f"the rewrite differs from Keras, though the export agrees: {outcome.detail}"
    return Parity("failed", outcome.max_difference, verdict)


def _expectations(run_keras: RunKeras, cases: Sequence[Case]) -> Iterator[Expectation]:
    """Keras' outputs for the cases that it accepts.

    The first comes from an eager call, which shows up a layer that behaves differently when it is traced. Eager
    calls take milliseconds for each step, so the rest come from the traced function, as those of `predict` do.
    """
    accepted, rejection = False, ""
    for case in cases:
        try:
            outputs = run_keras(case.feeds, not accepted)
        except Exception as error:  # a user's layer can raise anything
            rejection = rejection or summary(error)
            continue
        accepted = True
        yield case, [_as_onnx_gives(output) for output in outputs]
    if not accepted:
        raise NoInputs(f"Keras rejected the inputs ({rejection}); pass --inputs or --shape")


def _as_onnx_gives(output: Any) -> Array:
    """TensorFlow's strings are bytes."""
    array = np.asarray(output)
    if array.dtype.kind not in "OS":
        return array
    return np.array([text.decode(errors="replace") for text in array.flat], object).reshape(array.shape)


def _is_random(run_keras: RunKeras, expectation: Expectation, tolerance: Tolerance) -> bool:
    feeds = expectation[0].feeds
    pairs = zip(run_keras(feeds, False), run_keras(feeds, False), strict=True)
    return not all(measure(first, second, tolerance).passed for first, second in pairs)


def _compare(runtime: Runtime, model: ModelProto, expected: Sequence[Expectation], tolerance: Tolerance) -> Parity:
    subject, differences = Subject(*detach(model), "the model"), []
    try:
        with runtime.load(subject.model, subject.large_weights) as session:
            for case, wanted in expected:
                got = session.run(case.feeds)
                deviations = _deviations(got, wanted, tolerance, [0.0] * len(got))
                if not tolerance.exact and not all(deviation.passed for deviation in deviations):
                    deviations = _deviations(got, wanted, tolerance, noise_of(runtime, subject, case.feeds, got))
                for name, deviation, output in zip(subject.outputs, deviations, wanted, strict=True):
                    if not deviation.passed:
                        return Parity(
                            "failed", deviation.largest, failure_of(case, name, deviation, output.shape).message
                        )
                differences += [deviation.largest for deviation in deviations if deviation.largest is not None]
    except Rejected as error:
        return Parity("failed", detail=f"ONNX Runtime cannot run it: {error}")
    if not differences:
        return Parity("not_run", detail="Keras gave no finite output to compare; pass --inputs")
    return Parity("passed", max(differences))


def _deviations(got: list[Any], wanted: list[Array], tolerance: Tolerance, noises: list[float]) -> list[Deviation]:
    def deviation_of(ours: Array, theirs: Array, noise: float) -> Deviation:
        deviation = measure(ours, theirs, tolerance, noise)
        is_decision = theirs.dtype.kind != "f" and deviation.index is not None
        return (
            Deviation(True, 0.0)
            if is_decision and not tolerance.exact and np.mean(ours != theirs) <= _TIES
            else deviation
        )

    return [deviation_of(*each) for each in zip(got, wanted, noises, strict=True)]
