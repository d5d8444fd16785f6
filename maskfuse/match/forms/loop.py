"""Recurrences written as a Loop or Scan around one cell, or around a stack of them."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from maskfuse import advice
from maskfuse.graph.dims import Dim
from maskfuse.graph.native import Native
from maskfuse.graph.operators import CUDNN_OPS, LOOPS, NATIVE_OPS, PRODUCTS, QUANTISED_STEP_OPS, Trait, has_trait
from maskfuse.graph.protos import STANDARD_DOMAINS, all_nodes
from maskfuse.graph.view import Loop, Node, NotKnown, Scope, Slot, Tensor
from maskfuse.ir.recurrence import Output, Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.match.custom import custom_recurrence
from maskfuse.match.emits import LoopOutputs
from maskfuse.match.forms import tensorflow
from maskfuse.match.inputs import hand_over, mask_from, sequence_from
from maskfuse.match.loop_cells import Body, CellStack, EvaluatedOutput, LoopCell, find_layers, float_states, initial_of
from maskfuse.match.reasons import require_kernel
from maskfuse.match.search import Search


def searches(scope: Scope) -> Iterator[Search]:
    """A search for each Loop and Scan that maskfuse has not written itself."""
    for node in scope.live_nodes():
        if node.proto.op_type in LOOPS and node.proto.domain in STANDARD_DOMAINS and not node.is_ours:
            yield Search(node.proto.op_type.lower(), node, functools.partial(recurrences_of, node))


def recurrences_of(node: Node) -> list[Recurrence]:
    """The loop's cells from the bottom up, or nothing for a loop that only hands batches to native operators."""
    if _wraps_native(node):
        return []
    loop = _recurrent_loop(node)
    states = float_states(loop)
    if not states:
        raise Refusal("not-recurrent", "the loop carries no state from step to step, so it is not a recurrent layer")
    require_kernel(states[0].before.dtype)
    if loop.trips is None:
        raise Refusal("trip-count", "the loop does not provably run once per time step")
    try:
        return _plain_cells(node, Body(loop, loop.trips, states), states)
    except Refusal as error:
        refusal = error
    except NotKnown as error:
        refusal = Refusal("shape", str(error))
    if refusal.code == "not-recurrent" and _weighs_its_state(loop):
        refusal = Refusal("sequence", "the step reads no sequence, and feeds itself as a decoder does")
    if refusal.code in ("limit", "dtype") or any(inner.defect for inner in loop.body.all_nodes()):
        raise refusal
    return [custom_recurrence(node, Body(loop, loop.trips, states), refusal)]


def _plain_cells(node: Node, body: Body, states: list[Slot]) -> list[Recurrence]:
    """A recurrence for each LSTM, GRU or simple RNN cell of the loop. Raises if the step is anything else."""
    _refuse_other_products(body.loop)
    stack = find_layers(body, states)
    bottom = stack.layers[0]
    body.require_all_features(bottom.match.cell)
    if stack.input.tensor.dtype not in (0, body.dtype):
        raise Refusal("dtype", "the input is cast to another type at each step; cast it before the layer")
    batch = bottom.hidden.after.dim(0)
    source = sequence_from(stack.input, *body.course(stack.input))
    for layer in stack.layers:
        _require_plain_states(layer, batch, body.dtype)
    if node.was_native:
        # A native op broadcasts nothing, so its states have the rows of its input.
        batch = source.batch
    recurrences = []
    for layer in stack.layers:
        outputs = _outputs_of(body, stack, layer)
        shape = (body.trips, batch, layer.output.width)
        handed_up, next_source = hand_over(node.scope, body.dtype, shape, source.reverse)
        if layer is not stack.layers[-1]:
            outputs.append(handed_up)
        mask = mask_from(stack.mask, *body.course(stack.mask), stack.inverted) if stack.mask else None
        recurrences.append(
            Recurrence(
                form=node.op.lower(),
                node=node,
                cell=layer.match.cell,
                dtype=body.dtype,
                input=source,
                steps=body.trips,
                batch=batch,
                mask=mask,
                initial=tuple(initial_of(slot) for slot in layer.slots),
                outputs=tuple(outputs),
                interior=frozenset(node.outputs),
            )
        )
        source = next_source
    return recurrences


def _refuse_other_products(loop: Loop) -> None:
    """Raises for a step that applies its weights as integers or by convolution, which no native op does."""
    inside = {inner.op for inner in loop.body.all_nodes()}
    if inside & QUANTISED_STEP_OPS:
        flag = advice.unless_given("int8", ", and pass --int8")
        raise Refusal("operator", f"the step is quantised; convert the model before that is done{flag}")
    if "Conv" in inside:
        raise Refusal("operator", "the cell is convolutional, and ONNX has no native ConvLSTM")


def _require_plain_states(layer: LoopCell, batch: Dim, dtype: int) -> None:
    """Raises unless each of the cell's states is a [batch, units] matrix of the given type, from the start."""
    units = layer.output.width
    for slot in layer.slots:
        if slot.after.shape != (batch, units) or slot.initial.dtype != dtype:
            raise Refusal("shape", "the loop's states do not all have one type, and one row per sequence")
    for slot in layer.slots:
        if units != 1 and initial_of(slot) and slot.initial.dims[1:] == (1,):
            raise Refusal("shape", "an initial state has one column, and not one for each unit")


def _outputs_of(body: Body, stack: CellStack, layer: LoopCell) -> list[Output]:
    """The results of the loop that are one cell's states or outputs. Its other results only matter if they are used."""
    outputs = []
    if layer.cell and layer.cell.final:
        outputs.append(Output(layer.cell.final, "state", state=1))
    step = EvaluatedOutput(body, layer.output, layer.hidden.after, body.dtype, stack.mask, stack.inverted)
    outputs.extend(LoopOutputs(step, body.loop, body.states.values(), initial_of(layer.hidden)))
    return outputs


def _wraps_native(node: Node) -> bool:
    """Whether a loop only runs native ops over whole sequences, and has no matrix product of its own."""
    inside = [inner for body in node.bodies.values() for inner in body.all_nodes()]
    if any(inner.op in PRODUCTS for inner in inside):
        return False
    return any(inner.op in NATIVE_OPS and not _may_be_one_step(inner, node.loop) for inner in inside)


def _may_be_one_step(native: Node, loop: Loop | None) -> bool:
    """Whether a native op in a loop may be that loop's step.

    It may if its sequence is one step long, or if that length is unknown and the op starts from a state of the loop.
    """
    sizes = native.input(0).dims
    steps = sizes[0] if sizes else None
    if isinstance(steps, int) or loop is None:
        return steps == 1
    return Native(native).initial[0] in _made_from_states(loop)


def _made_from_states(loop: Loop) -> set[Tensor]:
    """The loop's float states, and the tensors of its body whose values depend on them."""
    tensors = {slot.before for slot in float_states(loop)}
    for node in loop.body.nodes:
        if node.op != "Shape" and not tensors.isdisjoint(node.reads):
            tensors.update(node.outputs)
    return tensors


def _weighs_its_state(loop: Loop) -> bool:
    """Whether the step itself applies weights to what the loop carries, which makes the loop recurrent."""
    from_states = _made_from_states(loop)
    return any(_may_use_weights(node) and not from_states.isdisjoint(node.reads) for node in loop.body.nodes)


def _recurrent_loop(node: Node) -> Loop:
    """The node's loop. Raises if it cannot be read, or if it plainly is no recurrent layer."""
    if node.loop is None:
        if node.op == "Scan" and node.scope.opset < 9:
            raise Refusal("opset", "maskfuse does not read the batched Scan of opset 8; export at opset 11 or later")
        raise Refusal("malformed", f"the body of the {node.proto.op_type} does not fit its inputs and outputs")
    inside = {inner.op_type for inner in all_nodes(node.loop.body.graph)}
    if inside.intersection(LOOPS) or inside.intersection(CUDNN_OPS):
        if _weighs_its_state(node.loop):
            raise Refusal("operator", "the step runs another loop, which no cell does")
        raise Refusal("not-recurrent", "the loop runs other loops, which are listed on their own")
    for op_type in sorted(inside):
        if tensorflow.is_recurrent_op(op_type):
            raise tensorflow.refusal_for(op_type)
    if not any(_may_use_weights(inner) for inner in node.loop.body.all_nodes()):
        raise Refusal("not-recurrent", "the loop multiplies by no weights, so it is not a recurrent layer")
    return node.loop


def _may_use_weights(node: Node) -> bool:
    # An invalid node counts by its plain name, so that the loop is kept for that defect.
    names = (node.op, node.proto.op_type)
    return any(has_trait(name, Trait.WEIGHS | Trait.PRODUCT) for name in names)
