"""Which build of TensorFlow traced a function's cuDNN nodes.

Keras cuts its kernel into gates, and joins them in the order that the build wants. Exporting folds that away.

    kernel -> Split -> Transpose -> Reshape -> ConcatV2 -> the node's params

Keras 2's CuDNNLSTM and CuDNNGRU join their weights alike on every build, so they do not show it.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from maskfuse.errors import MaskfuseError, UsageError
from maskfuse.graph.operators import CUDNN_OPS
from maskfuse.keras.tf_graph import TfNode, tf_nodes
from maskfuse.options import BUILDS, Options

_GATE_COUNTS = {b"lstm": 4, b"gru": 3}
# The order in which the node gets Keras' gates, four for an LSTM and three for a GRU, and the builds that have it.
_BUILDS_BY_ORDER: dict[tuple[int | None, ...], set[str]] = {
    (0, 1, 2, 3): {"nvidia", "apple"},
    (0, 1, 3, 2): {"rocm"},
    (1, 0, 2): {"nvidia"},
    (0, 1, 2): {"rocm", "apple"},
}


def with_build_of(function: Any, options: Options) -> Options:
    """The options with `traced_on` set, if every cuDNN node shows its order. Any build with that order will do."""
    nodes = [node for node in tf_nodes(function) if node.proto.op in CUDNN_OPS and _mode(node) in _GATE_COUNTS]
    # For each node, the builds that may have traced it, or None if it does not show that.
    shown = [_BUILDS_BY_ORDER.get(_gate_order(node)) for node in nodes]
    possible = [build for build in BUILDS if all(build in builds for builds in shown if builds)]
    if not possible:
        raise MaskfuseError(
            "different builds of TensorFlow traced the model's cuDNN nodes: save its parts again with use_cudnn=False"
        )
    if options.traced_on is None:
        if shown and all(shown):
            return dataclasses.replace(options, traced_on=possible[0])
        return options
    if options.traced_on not in possible:
        raise UsageError(
            f"the model's cuDNN nodes have the gate order of {' or '.join(possible)}, not of {options.traced_on}: "
            "leave out --traced-on (traced_on=)"
        )
    return options


def _mode(node: TfNode) -> bytes:
    return bytes(node.proto.attr["rnn_mode"].s) if "rnn_mode" in node.proto.attr else b"lstm"


def _gate_order(node: TfNode) -> tuple[int | None, ...]:
    """Keras' gates in the order in which the node gets them, as far as the params are made in Keras' way."""
    count = _GATE_COUNTS[_mode(node)]
    params = node.source(3)
    # Each gate has two matrices and two biases, and the last input is the axis.
    if not (params and params.proto.op == "ConcatV2" and len(params.proto.input) == 4 * count + 1):
        return ()
    return tuple(_gate_behind(params.source(position)) for position in range(count))


def _gate_behind(part: TfNode | None) -> int | None:
    """Which output of the kernel's Split a part of the params is made from."""
    if part is None or part.proto.op != "Reshape":
        return None
    transpose = part.source(0)
    if transpose is None or transpose.proto.op != "Transpose":
        return None
    split = transpose.source(0)
    if split is None or split.proto.op != "Split":
        return None
    return split.output
