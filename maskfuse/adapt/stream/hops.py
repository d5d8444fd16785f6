"""Works out a finished stream's hop and delays, and makes a chunk that is no multiple of the hop fail."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto

from maskfuse.adapt.stream.timing import axis_of_steps, delay_of
from maskfuse.adapt.stream.tracking import ChunkTracker
from maskfuse.graph.labels import STEPS, Label, labels_in
from maskfuse.graph.model import STATE_SUFFIX, Model
from maskfuse.graph.operators import operator_of
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS, copy_without, reachable, rename, with_nodes
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.parity.feeding import Chunking


class Pace(NamedTuple):
    """How a stream's outputs keep up with its inputs. `Chunking` says what each field means."""

    hop: int
    output_axes: dict[str, int]
    delays: dict[str, int]
    unfinished: dict[str, int]
    warm_up: int
    # Whether the graph only pads in front and looks back, which no model does along another axis than time.
    is_causal: bool


def pace_of(tracker: ChunkTracker, source: Scope, graph: GraphProto) -> Pace:
    """The pace of `graph`, which was written from `source`. Raises if an output would never be the source's."""
    needed = reachable(graph.node, (value.name for value in graph.output))
    for node, crossing in tracker.crossings.items():
        # Such a Pad is written with zeros, which is only right as long as nothing reads it.
        if crossing.pads_with_own_frames and node.outputs[0].name in needed:
            raise Obstacle("pads in front with frames of the signal itself, and not just for one window").at(node)
    layouts = [tracker.labelled(tensor) for name, tensor in source.tensors.items() if name in needed]
    labels = [label for layout in layouts if layout for label in layout.labels]
    hop = math.lcm(*tracker.roundings, *(label.period.numerator for label in labels))
    is_causal = all(label.period == 1 and label.lead >= 0 for label in labels)
    is_causal = is_causal and not any(_is_no_sign_of_time(node) for node in tracker.crossings)
    warm_up = max((math.ceil(delay_of(label) * label.period) for label in labels), default=0)
    pace = Pace(hop, {}, {}, {}, warm_up, is_causal)
    for tensor in source.outputs:
        axes = tracker.layout(tensor).axes
        axis = axis_of_steps(axes)
        if axis is None:
            _require_whole_hops(tracker, tensor, hop)
            pace.delays[tensor.name] = 0
            continue
        (label,) = labels_in([axes[axis]])
        pace.output_axes[tensor.name] = axis
        pace.delays[tensor.name] = delay_of(label)
        pace.unfinished[tensor.name] = _unfinished_frames(tracker, tensor, label, hop)
    return pace._replace(is_causal=is_causal and not any(pace.unfinished.values()))


def _is_no_sign_of_time(node: Node) -> bool:
    """Whether a node that only looks back is as usual along frequency, as a running sum is."""
    return operator_of(node.op).rule in ("along_axis", "gather")


def _require_whole_hops(tracker: ChunkTracker, output: Tensor, hop: int) -> None:
    """Raises if an output follows from the last step of a source whose steps no chunks add up to."""
    steps = tracker.fixed(STEPS)
    if output in tracker.finals and steps is not None and steps % hop:
        raise Obstacle(
            f"output {output.name!r} follows from the last of {steps} steps, where no chunk of a multiple of {hop} "
            "ends; export the model with such a multiple, or with dynamic steps"
        )


def _unfinished_frames(tracker: ChunkTracker, output: Tensor, label: Label, hop: int) -> int:
    """How many frames at the end of the source's output a stream has not given, after all of its whole hops."""
    steps = tracker.fixed(STEPS)
    size = tracker.fixed(label)
    if steps is None or size is None:
        return label.trail
    given = int(steps // hop * hop / label.period) + label.lead
    if given < 1:
        raise Obstacle(
            f"output {output.name!r} looks so far ahead that all of it waits for more than the source's {steps} steps; "
            "export the model with more steps"
        )
    return size - given


def name_of_axis(label: Label) -> str:
    """The name under which an axis of an output is declared, such as "steps" or "steps/8"."""
    name = label.name
    if label.period.denominator > 1:
        name += f"*{label.period.denominator}"
    if label.period.numerator > 1:
        name += f"/{label.period.numerator}"
    return name


def without_unread_states(graph: GraphProto, states: Sequence[str], kept: Collection[str]) -> GraphProto:
    """Drops the states that no output depends on, but for those in `kept`.

    Exporters cut steps out of a tensor just to read their shape. Such a cut was given a state, which nothing needs.
    """
    unread = {name for name in states if name not in kept}
    while True:
        dropped = unread | {name + STATE_SUFFIX for name in unread}
        needed = reachable(graph.node, (value.name for value in graph.output if value.name not in dropped))
        if unread.isdisjoint(needed):
            break
        unread -= needed
    if not unread:
        return graph
    smaller = copy_without(graph, ["node", "input", "output"])
    smaller.input.extend(value for value in graph.input if value.name not in dropped)
    smaller.output.extend(value for value in graph.output if value.name not in dropped)
    return with_nodes(smaller, graph.node, needed)


def refusing_other_lengths(model: Model, chunking: Chunking) -> Model:
    """The model with a node that fails unless a chunk is a multiple of the hop.

    It reshapes one zero to `1 + the steps that are left over` along two axes, which no runtime can do unless none are.
    The zero is then added to an input, so that this comes first: too few steps could make a recurrent op abort.
    """
    if chunking.hop == 1:
        return model
    builder = Patch(model.scope).builder
    name, axis = next(iter(chunking.time_axes.items()))
    steps = builder.axis_size(name, axis)
    left_over = builder.op("Sub", steps, builder.op("Mul", builder.op("Div", steps, chunking.hop), chunking.hop))
    rule = f"a_chunk_must_be_a_multiple_of_{chunking.hop}_steps"
    (zeros,) = builder.node("Reshape", [np.zeros((1, 1), np.float32), builder.op("Add", left_over, [1, 1])], 1, rule)

    inputs = [model.scope.tensors[name] for name in (*chunking.time_axes, *chunking.states)]
    first = next((tensor for tensor in inputs if tensor.dtype in FLOATS), inputs[0])
    zero = builder.op("ReduceSum", zeros, keepdims=0)
    if first.dtype != TensorProto.FLOAT:
        zero = builder.cast(zero, first.dtype)
    guarded = builder.op("Add", first, zero)

    nodes = [copy_without(node) for node in model.graph.node]
    rename(nodes, {first.name: guarded})
    graph = copy_without(model.graph, ["node"])
    graph.node.extend([*builder.nodes, *nodes])
    graph.initializer.extend(builder.initializers)
    return model.with_graph(graph)
