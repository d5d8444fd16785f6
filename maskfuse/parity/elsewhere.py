"""Compares a model in the user's runtime with a reference in ONNX Runtime."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import ModelProto

from maskfuse.graph.protos import NATIVE_OPS, Array, all_nodes, declared_shape, required_inputs
from maskfuse.options import Options
from maskfuse.parity.deviation import as_array
from maskfuse.report import Comparison
from maskfuse.runtime import REFERENCE, RUNTIMES
from maskfuse.runtime.session import Runtime

# What the suggested `--fix` puts for a dynamic first axis, and for any other.
_EXAMPLE_BATCH, _EXAMPLE_STEPS = 1, 50


@contextlib.contextmanager
def runtimes_for(options: Options) -> Iterator[tuple[Runtime, Runtime]]:
    """Where to run the reference, and where the candidate. They are one unless the user named another runtime."""
    with Runtime(options.provider) as home, contextlib.ExitStack() as stack:
        yield home, home if options.runtime == REFERENCE else stack.enter_context(Runtime(name=options.runtime))


def conformed(got: Any, want: Any) -> Array:
    """An output without a runtime's habits: axes of size 1 added or dropped, and its own types. No value changes."""
    got, want = as_array(got), as_array(want)
    if got.squeeze().shape == want.squeeze().shape:
        got = got.reshape(want.shape)
    if got.dtype.kind not in "biuf" or want.dtype.kind not in "biuf":
        return np.asarray(got)
    with np.errstate(all="ignore"):
        cast: Array = got.astype(want.dtype)
    return cast if want.dtype.kind == "f" or np.array_equal(cast, got) else got


def with_advice(result: Comparison, model: ModelProto, options: Options) -> Comparison:
    """Says which runtime a check was for, and what to try if the model failed in it."""
    result = dataclasses.replace(result, runtime=options.runtime)
    if options.runtime == REFERENCE or result.parity.status != "failed":
        return result
    remedies = [f"fix the input sizes ({flags})"] if (flags := _fix_flags(model)) else []
    if options.target is not None and options.target != (usual := Options(runtime=options.runtime).target_name):
        remedies.append(f"convert with --target {usual}")
    if any(node.op_type in (*NATIVE_OPS, "Loop", "Scan") for node in all_nodes(model.graph)):
        remedies.append("convert with --target unrolled, which needs no recurrent operator")
    remedies = remedies or ["use another release of it, or ONNX Runtime"]
    detail = f"in {RUNTIMES[options.runtime].title}, {result.parity.detail}. To try: {'; or '.join(remedies)}"
    return dataclasses.replace(result, parity=dataclasses.replace(result.parity, detail=detail))


def _fix_flags(model: ModelProto) -> str:
    flags = []
    for value in required_inputs(model.graph):
        if None in (sizes := declared_shape(value) or []):
            example = [size or (_EXAMPLE_STEPS if axis else _EXAMPLE_BATCH) for axis, size in enumerate(sizes)]
            flags.append(f"--fix {value.name}:{','.join(map(str, example))}")
    return " ".join(flags)
