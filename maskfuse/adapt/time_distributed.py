"""Mends a `TimeDistributed` that Keras, from 3.14 on, has traced over the size of the batch in place of the steps.

    positions = Range(0, batch)                      count = steps
    count = Shape(positions)                 ->      y = x
    y = Loop(x[i] for i in positions)                Reshape(layer(y), [count, -1, ...])
    Reshape(layer(y), [count, -1, ...])

Here `x` is (steps, batch, ...). A loop that takes one row of the batch at a time is another thing, and is left alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from onnx import ValueInfoProto

from maskfuse import advice
from maskfuse.graph.dims import size_symbols
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.model import Model
from maskfuse.graph.operators import SHAPE_READERS
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node, NotKnown, Tensor, upstream
from maskfuse.graph.walk import walk
from maskfuse.options import Options
from maskfuse.parity.compare import compare
from maskfuse.parity.inputs import padding
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.inputs.values import NoInputs
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.prepare.slicing_loops import SlicingLoop, replace_loop, slicing_loops
from maskfuse.report import Parity
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime

# The lengths that the check tries, until enough of them can be used. A convolution or pooling needs the longer ones.
_STEPS_TO_TRY = (2, 7, 16, 32)
_CASES_WANTED = 2


@dataclass(frozen=True)
class Mended:
    model: Model
    # The names of the loops that are gone.
    names: list[str]
    # The tensors of the main graph that the removed loops gave. Their first axis now has all the steps.
    sequences: list[str]


def over_the_batch(model: Model) -> list[SlicingLoop]:
    """The loops that copy the steps of a sequence, but as many of them as the batch has rows."""
    return [loop for loop in slicing_loops(model.scope) if _counts_the_batch(loop, model)]


def over_a_batch_of_one(model: Model) -> list[Node]:
    """The nodes that take only the first of a dynamic number of steps, to make a sequence of that one step.

    Over a fixed batch of 1, that is all that is left of the loop. It may as well be meant, so it is never mended.
    """
    return [node for node in model.scope.live_nodes() if _takes_first_step_only(node) and _is_stacked_again(node)]


def _takes_first_step_only(node: Node) -> bool:
    """Whether a Slice is the only reader of a sequence with one row and dynamic steps, and takes its first step."""
    if node.op != "Slice":
        return False
    sequence = node.input(0)
    sizes = sequence.dims[:2]
    if len(sequence.dims) < 3 or 1 not in sizes or all(isinstance(size, int) for size in sizes):
        return False
    steps_axis = 1 - sizes.index(1)
    is_only_reader = all(user is node or user.op in SHAPE_READERS for user in sequence.users)
    try:
        return is_only_reader and slice_ranges(node).get(steps_axis) == (0, 1, 1)
    except NotKnown:
        return False


def _is_stacked_again(pick: Node) -> bool:
    """Whether the picked step loses its axis, and what is computed from it gets one of size 1 beside the batch."""
    if [user.op for user in pick.outputs[0].users] != ["Squeeze"]:
        return False
    return any(tensor.op == "Unsqueeze" and tensor.dims[:2] == (1, 1) for tensor in _downstream(pick.outputs))


def describe(loop: SlicingLoop, model: Model) -> str:
    """A message that says what is wrong with a loop that `over_the_batch` has found, and how to mend it."""
    fault = "it gives as many steps as the batch has rows, as a TimeDistributed does from Keras 3.14 on"
    if not _can_be_mended(loop, over_the_batch(model)):
        remedy = advice.unless_given(advice.KERAS_MODEL, "; convert the .keras file")
        return f"{fault}, and other nodes depend on that number{remedy}"
    if _has_fixed_count(loop):
        return f"{fault}; unless that number is meant, --repair gives all the steps"
    return f"{fault}; convert mends that, and gives all the steps"


def mended(model: Model, with_fixed_counts: bool) -> Mended:
    """The model with each faulty loop replaced by all the steps of its sequence, where that is proved to be right.

    A trip count that is a plain number may equal the batch by chance. Such a loop is mended only `with_fixed_counts`.
    """
    names: list[str] = []
    sequences: list[str] = []
    # A second TimeDistributed seems to have the right count until the one before it is mended.
    while loops := _to_mend(model, with_fixed_counts):
        for loop in loops:
            names.append(loop.name)
            sequences += [output.name for output in loop.copies if output.scope is model.scope]
        model = _with_all_steps(model, loops)
    return Mended(model, list(dict.fromkeys(names)), sequences)


def _to_mend(model: Model, with_fixed_counts: bool) -> list[SlicingLoop]:
    """The faulty loops that may be mended, and can be."""
    faulty = over_the_batch(model)
    wanted = [loop for loop in faulty if with_fixed_counts or not _has_fixed_count(loop)]
    return [loop for loop in wanted if _can_be_mended(loop, faulty)]


def _has_fixed_count(loop: SlicingLoop) -> bool:
    return isinstance(loop.trips, int)


def _counts_the_batch(loop: SlicingLoop, model: Model) -> bool:
    """Whether a loop copies time-major sequences with dynamic steps, and its trip count is the size of their batch."""
    for sequence, axis in loop.copies.values():
        if axis != 0 or sequence.shape is None or len(sequence.shape) < 2:
            return False
        steps, batch = sequence.shape[:2]
        # Keras traces a loop only where the steps are dynamic.
        if isinstance(steps, int) or steps == loop.trips or batch != loop.trips:
            return False
    # Keras has the batch first, so another axis of an input is not the batch.
    symbols = size_symbols(loop.trips)
    input_axes = {symbol.axis for symbol in symbols if symbol.tensor and symbol.tensor.name in model.inputs}
    return input_axes <= {0}


def _sequence(loop: SlicingLoop) -> Tensor:
    """The first of the sequences that a loop copies."""
    return next(iter(loop.copies.values())).sequence


def _counts(loop: SlicingLoop) -> list[Tensor]:
    """The tensors `Shape(Range(0, batch))` of the loop. TensorFlow gives the wrapped layer its sizes from them."""
    sequences = {copied.sequence.origin for copied in loop.copies.values()}
    operands = [tensor for tensor in loop.node.reads if tensor.origin not in sequences]
    counts = []
    for tensor in upstream(operands, lambda node: node.op != "Shape"):
        if tensor.node and tensor.op == "Shape" and tensor.listed == [loop.trips]:
            measured = tensor.node.input(0).origin
            if measured.op == "Range":
                counts.append(tensor)
    return counts


def _downstream(tensors: Iterable[Tensor], passes: Callable[[Node], bool] = lambda _: True) -> set[Tensor]:
    """The tensors, and all live tensors that are computed from them by nodes for which `passes` holds."""

    def results(tensor: Tensor) -> Iterable[Tensor]:
        for node in filter(passes, tensor.users):
            yield from node.scope.live.intersection(node.outputs)

    return set(walk(tensors, results))


def _can_be_mended(loop: SlicingLoop, faulty: list[SlicingLoop]) -> bool:
    """Whether every node that depends on the loop's trip count is known to mean the number of steps by it.

    `faulty` has all the loops of the model that count the batch.
    """
    counts = _counts(loop)
    if not counts:
        return not _count_is_used_later(loop)
    # An optimiser may have merged the counts of several loops. All of those must then want the same number of steps.
    sharing = [other for other in faulty if not set(counts).isdisjoint(_counts(other))]
    steps = {sequence.shape[0] for sequence in map(_sequence, sharing) if sequence.shape}
    return len(steps) == 1 and not _positions_are_used_elsewhere(counts, sharing)


def _count_is_used_later(loop: SlicingLoop) -> bool:
    """Whether a node after the loop reads the batch size, where it might as well mean the number of steps."""
    later = _downstream(loop.copies)
    nodes = {tensor.node for tensor in later if tensor.node and tensor.node is not loop.node}
    other_operands = {tensor for node in nodes for tensor in node.reads} - later
    return any(operand.listed and loop.trips in operand.listed for operand in other_operands)


def _positions_are_used_elsewhere(counts: list[Tensor], loops: list[SlicingLoop]) -> bool:
    """Whether positions that depend on the counts reach an output of the graph on a path that avoids the loops.

    Mending changes the counts, and with them such positions. Only the loops, which are replaced, may read those.
    """
    loop_nodes = {loop.node for loop in loops}
    ranges = [count.node.input(0) for count in counts if count.node]
    from_counts = _downstream(counts, lambda node: node not in loop_nodes)
    positions = _downstream(ranges, lambda node: node not in loop_nodes and node.op != "Shape")
    # A node after the loops may use the plain range, as `y[range(batch), last]` does.
    after_loops = _downstream(tensor for loop in loops for tensor in loop.copies)
    picked = (positions & from_counts) - after_loops
    reached = _downstream(picked, lambda node: node not in loop_nodes)
    return any(tensor in tensor.scope.outputs for tensor in reached)


def _with_all_steps(model: Model, loops: list[SlicingLoop]) -> Model:
    """The model with each loop replaced by its whole sequence, and the loop's counts set to the number of steps."""
    root = Patch(model.scope)
    redefined: list[Tensor] = []
    for loop in loops:
        replace_loop(root, loop, takes_all=True)
        redefined += loop.copies
        for count in _counts(loop):
            redefined.append(count)
            patch = root.inside(count.scope)
            shape = patch.builder.op("Shape", _sequence(loop))
            patch.define(count, patch.builder.op("Gather", shape, np.array([0], np.int64)))
    changed = _downstream(redefined)
    result = root.applied_to(model)
    _forget_shapes(result, {tensor.name for tensor in changed})
    return result


def _forget_shapes(model: Model, names: set[str]) -> None:
    """Drops what shape inference has noted of these tensors, since it may call the steps by the name of the batch."""
    graph = model.graph
    still_true = [value for value in graph.value_info if value.name not in names]
    del graph.value_info[:]
    graph.value_info.extend(still_true)
    for output in graph.output:
        if output.name in names:
            _forget_repeated_axis_names(output)


def _forget_repeated_axis_names(value: ValueInfoProto) -> None:
    """Where two axes of a declared shape have one name, as in [batch, batch, units], takes it off the later one."""
    seen = set()
    for dim in value.type.tensor_type.shape.dim:
        if dim.dim_param in seen:
            dim.ClearField("dim_param")
        seen.add(dim.dim_param)


def check(old: Model, new: Mended, options: Options) -> Parity:
    """Compares the mended model with the old one, on inputs whose batch has as many rows as the loops have steps.

    The old model is right on such inputs, and only on those.
    """
    # The user's inputs and shapes need not be of that kind.
    generator = Generator(old, replace(options, inputs=None, shapes=None))
    with Runtime(options.provider) as runtime:
        try:
            cases = _square_cases(generator, new, runtime)
        except (NoInputs, Rejected, Crashed) as error:
            return Parity("not_run", detail=str(error))
        if not cases:
            detail = "found no input on which the source's TimeDistributed is right, to compare the mended one with"
            return Parity("not_run", detail=detail)
        reference = Runner(runtime, old, "the old model")
        candidate = Runner(runtime, new.model, "the new model")
        return compare(reference, candidate, cases, Tolerance.choose(options, old)).parity


def _square_cases(generator: Generator, new: Mended, runtime: Runtime) -> list[Case]:
    """Inputs whose batch has as many rows as the mended loops have steps.

    Pooling before a loop gives it fewer steps than the input has, so the mended model is run to count them.
    """
    rng = np.random.default_rng(0)
    choose_valid = functools.partial(padding.valid_steps, padding.BUSY)

    def case_of(batch: int, steps: int) -> Case:
        return generator.case(padding.label(padding.BUSY), batch, steps, choose_valid, rng)

    lengths = dict.fromkeys(generator.settled(steps, steps)[0] for steps in _STEPS_TO_TRY)
    if not new.sequences:
        return [case_of(steps, steps) for steps in lengths]
    cases = []
    with runtime.load(new.model.showing(new.sequences)) as session:
        for steps in lengths:
            try:
                sequences = session.run(case_of(1, steps).feeds)
            except Rejected:
                continue
            rows = len(sequences[0])
            case = case_of(max(rows, 1), steps)
            if all(len(sequence) == case.batch for sequence in sequences):
                cases.append(case)
            if len(cases) == _CASES_WANTED:
                break
    return cases
