"""The rules for nodes that work across the steps: sums, attention, normalisations, windows and padding.

Each says what becomes of one axis of steps, or raises if the node is right for one number of steps only.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from maskfuse.adapt.padding.hidden_places import require_no_filling
from maskfuse.adapt.padding.tracker import Crossing, MayBeTheSteps
from maskfuse.adapt.padding.windows import pools_all_steps
from maskfuse.adapt.sizes import doubts
from maskfuse.adapt.sizes.tracker import SizeTracker, WeightForEachStep
from maskfuse.graph.axes import einsum_terms, window_pads
from maskfuse.graph.labels import Label
from maskfuse.graph.operators import BROADCASTING_NORMS, operator_of
from maskfuse.graph.tracking import Carried, Obstacle
from maskfuse.graph.view import Node

# Gives the axis of the node's result that the steps go to, or None if they are gone.
Rule = Callable[[SizeTracker, Node, Crossing], Carried | None]


def shifted(label: Label, added: int) -> Label:
    """The label of an axis that has this many more positions."""
    return replace(label, lead=label.lead + added)


def require_steps_alone(tracker: SizeTracker, node: Node, crossing: Crossing) -> None:
    """Raises unless the steps are in the node's data, on an axis of their own."""
    if crossing.position != 0:
        raise WeightForEachStep()
    if len(tracker.layout(node.input(0)).axes[crossing.axis]) > 1:
        raise Obstacle("works along an axis in which the steps are flattened together with another")


def _reduced(tracker: SizeTracker, node: Node, crossing: Crossing) -> None:
    """A sum, a mean or an extreme takes any number of steps."""


def _mixed_in_place(tracker: SizeTracker, node: Node, crossing: Crossing) -> Carried:
    """A Softmax, a running sum, or a reversal within each row's length."""
    if node.op == "ReverseSequence" and node.input(1).is_constant:
        raise MayBeTheSteps("has constant lengths")
    return Carried(crossing.axis, tracker.layout(node.input(crossing.position)).axes[crossing.axis])


def _normalised(tracker: SizeTracker, node: Node, crossing: Crossing) -> Carried:
    """A normalisation over the steps, whose scale and bias must be the same for all of them."""
    axes_from_the_end = len(node.input(0).dims) - crossing.axis
    if node.op in BROADCASTING_NORMS:
        has_weights = any(len(tensor.dims) >= axes_from_the_end for tensor in node.reads[1:])
    else:
        has_weights = crossing.axis == 1 and len(node.reads) > 1
    if has_weights:
        raise WeightForEachStep()
    return _mixed_in_place(tracker, node, crossing)


def _summed_products(tracker: SizeTracker, node: Node, crossing: Crossing) -> None:
    """A product that sums over the steps, as attention does. Every factor must have those steps."""
    held = tracker.layout(node.input(crossing.position)).axes[crossing.axis]
    for position, axis in _summed_axes(tracker, node, crossing):
        if tracker.layout(node.input(position)).axes[axis] != held:
            raise WeightForEachStep()


def _summed_axes(tracker: SizeTracker, node: Node, crossing: Crossing) -> list[tuple[int, int]]:
    """The position and the axis of each factor that a product sums over together with the crossing."""
    if node.op == "Einsum":
        terms, _ = einsum_terms(node)
        letter = terms[crossing.position][crossing.axis]
        return [(position, term.index(letter)) for position, term in enumerate(terms) if letter in term]
    links = tracker.links(node)
    return [(position, links[position].index(None)) for position in (0, 1)]


def _attended(tracker: SizeTracker, node: Node, crossing: Crossing) -> Carried | None:
    """For the Attention operator, whose mask must have the steps of its keys."""
    if crossing.link:
        return Carried(crossing.link.axis, (crossing.label,))
    keys = tracker.layout(node.input(1)).axes[-2]
    if keys != (crossing.label,) or tracker.layout(node.input(2)).axes[-2] != keys:
        raise WeightForEachStep()
    if any(tracker.layout(mask).axes[-1] != keys for mask in node.reads[3:]):
        raise Obstacle("has a mask with a value for each step")
    return None


def _windowed(tracker: SizeTracker, node: Node, crossing: Crossing) -> Carried | None:
    """A convolution or a pooling. One window of all the steps is how exporters write global pooling."""
    require_steps_alone(tracker, node, crossing)
    result = node.outputs[0]
    if crossing.axis < 2:
        raise WeightForEachStep()
    if pools_all_steps(tracker, node):
        doubts.require_plain_global_pooling(node)
        norm = {"p": node.attributes["p"]} if "p" in node.attributes else {}
        tracker.patch.define(result, tracker.patch.builder.op(f"Global{node.op}", node.input(0), **norm))
        return None
    if result.dim(crossing.axis) == 1:
        raise MayBeTheSteps("has one window over all the steps")
    doubts.require_plain_window(tracker, node, crossing)
    link = crossing.link
    if link:
        return Carried(link.axis, (shifted(crossing.label, link.front + link.end - link.reach),))
    return Carried(crossing.axis, (_after_stride(tracker, node, crossing),))


def _after_stride(tracker: SizeTracker, node: Node, crossing: Crossing) -> Label:
    """The label after a window with a stride. Two windows that always give equally many steps give one label."""
    result = node.outputs[0]
    if "output_shape" in node.attributes:
        raise MayBeTheSteps("has a fixed length for its result")
    is_plain = node.op != "ConvTranspose" and not node.attributes.get("ceil_mode")
    if not is_plain or node.attributes.get("auto_pad", b"").startswith(b"SAME"):
        return tracker.own_label(result, crossing.axis)
    index = crossing.axis - 2
    reaches, pads = window_pads(node)
    front = pads[index]
    end = pads[len(reaches) + index]
    if end == front + 1 and tracker.fixed(crossing.label) is not None:
        # TensorFlow's "same" padding comes out so for some lengths, and evenly for others.
        raise MayBeTheSteps(f"has a stride, and pads by {front} in front and {end} at the end")
    added = crossing.label.lead + front + end - reaches[index]
    stride = node.attributes["strides"][index]
    return tracker.measure(Label(f"({crossing.label.name} {added:+}) / {stride}"), result, crossing.axis)


def _padded(tracker: SizeTracker, node: Node, crossing: Crossing) -> Carried:
    """A Pad, or a Concat with a fixed number of further steps or with another sequence."""
    result = node.outputs[0]
    data = node.input(crossing.position)
    if len(tracker.layout(data).axes[crossing.axis]) > 1:
        raise Obstacle("joins flattened steps to other values, so its width depends on the number of steps")
    sequences = [tensor for tensor in node.reads if crossing.axis in tracker.steps_axes(tensor)]
    link = crossing.link
    added = link.front + link.end if link else result.dim(crossing.axis) - data.dim(crossing.axis)
    if len(sequences) == 1 and isinstance(added, int):
        is_start_token = node.op == "Concat" and added == 1 and data is node.reads[-1]
        if added and not is_start_token:
            require_no_filling(tracker, node, crossing.label, added)
        return Carried(crossing.axis, (shifted(crossing.label, added),))
    return Carried(crossing.axis, (tracker.own_label(result, crossing.axis),))


def _resampled(tracker: SizeTracker, node: Node, crossing: Crossing) -> Carried:
    """A Resize, which must have a scale for the steps and not a size."""
    if node.optional(3):
        raise MayBeTheSteps("has a fixed length for its result")
    scales = node.reads[-1].listed
    scale = scales[crossing.axis] if scales else 1
    # Upsampling and downsampling go by whole numbers. Any other scale may have been chosen to reach a length.
    factor = max(scale, 1 / scale)
    if not math.isclose(factor, round(factor), rel_tol=1e-5):
        raise MayBeTheSteps(f"has a scale of {scale:g}")
    require_steps_alone(tracker, node, crossing)
    return Carried(crossing.axis, (tracker.own_label(node.outputs[0], crossing.axis),))


# By the kind of operator, as `graph/operators.py` names it.
_RULES: dict[str, Rule] = {
    "reduction": _reduced,
    "global_pool": _reduced,
    "along_axis": _mixed_in_place,
    "triangle": _mixed_in_place,
    "reverse": _mixed_in_place,
    "from_axis": _normalised,
    "matmul": _summed_products,
    "gemm": _summed_products,
    "einsum": _summed_products,
    "attention": _attended,
    "window": _windowed,
    "pad": _padded,
    "concat": _padded,
    "resize": _resampled,
}


def outcome_of(tracker: SizeTracker, node: Node, crossing: Crossing) -> Carried | None:
    """What the node makes of an axis of steps that it does not simply keep."""
    rule = _RULES.get(operator_of(node.op).rule)
    if node.op == "Split":
        raise Obstacle("cuts the steps into a fixed number of parts")
    if rule is None:
        raise Obstacle("works across the steps, and maskfuse has no rule for it at other sizes")
    return rule(tracker, node, crossing)
