"""Writes a layer step after step, with no recurrent op and no control flow. The number of steps must be fixed.

p = x W + b, for all steps at once
h0 --> [ Gather(p, 0) + h R --> gates --> Where(valid, new, old) ] --> h1 --> [ Gather(p, 1) ... ] --> ...
"""

from __future__ import annotations

from collections.abc import Callable

from maskfuse.graph.builder import Builder
from maskfuse.graph.layout import before_reshapes, joined_parts, step_slice_of
from maskfuse.graph.operators import PLAIN_PRODUCTS
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import Cell, CustomCell, Emit, InitialState, Recurrence
from maskfuse.lower import custom
from maskfuse.lower.equations import write_step
from maskfuse.lower.mask import if_valid, valid_steps
from maskfuse.lower.outputs import in_final_form, merge, stack_finals
from maskfuse.lower.products import JointProducts, JointWeights
from maskfuse.lower.states import States, state_rows
from maskfuse.lower.unmasked import time_major_input

# A step is some fifteen nodes, and converters take minutes over graphs much larger than this gives.
MAX_STEPS = 2048
# Writes one step: from the step's position and the states before it, to the states after it.
_StepWriter = Callable[[int, States], States]


def can_write(block: Block) -> bool:
    """Whether the block has a fixed number of steps, and few enough to write each of them."""
    return isinstance(block.steps, int) and 0 < block.steps <= MAX_STEPS


def can_replace_unusual_cell(block: Block) -> bool:
    """Whether the block has a cell that cuDNN lacks, and can be written as plain steps instead of a native op."""
    return can_write(block) and not all(member.cell.is_usual for member in block.recurrences)


def is_written_already(block: Block) -> bool:
    """Whether the source has the block as plain steps, with the input multiplied once for all of them."""
    return all(member.form == "unrolled" and not _multiplies_input_by_step(member) for member in block.recurrences)


def _multiplies_input_by_step(member: Recurrence) -> bool:
    """Whether some matrix product in the source's layer reads a single step of a sequence."""
    for tensor in member.interior:
        if tensor.node and tensor.node.op in PLAIN_PRODUCTS:
            parts = joined_parts(tensor.node.input(0))
            if any(step_slice_of(before_reshapes(part)) for part in parts):
                return True
    return False


def lower_plain_steps(builder: Builder, block: Block) -> dict[Tensor, str]:
    """Writes every step of the block, and names the new tensor for each of the block's outputs."""
    flags = _flags_by_step(builder, block)
    layers: dict[Recurrence, _WrittenLayer] = {}

    def sequence_of(output: BlockOutput) -> str:
        return merge(builder, output, [layers[member].sequence(output.emit) for member in output.members])

    for stage in block.stages:
        x = sequence_of(stage.source) if stage.source else time_major_input(builder, block)
        for member in stage.recurrences:
            builder.names.layer = member.name
            layers[member] = _WrittenLayer(builder, block, member, x, flags)

    produced = {}
    for tensor, output in block.outputs.items():
        if output.is_final:
            finals = [layers[member].final(output) for member in output.members]
            produced[tensor] = stack_finals(builder, output, finals)
        else:
            sequence = sequence_of(output)
            if output.batch_major:
                sequence = builder.swap(sequence, 3)
            produced[tensor] = in_final_form(builder, output, sequence)
    return produced


def _flags_by_step(builder: Builder, block: Block) -> list[str]:
    """For each step, booleans of [batch, 1] that say which rows are valid. Without a mask, each is the empty name."""
    assert isinstance(block.steps, int)
    if not block.mask:
        return [""] * block.steps
    time_major = builder.swap(valid_steps(builder, block, block.mask), 2)
    columns = builder.unsqueeze(time_major, 2)
    return [builder.op("Gather", columns, step) for step in range(block.steps)]


class _WrittenLayer:
    """Writes all steps of one direction of a layer, and hands out their results."""

    def __init__(self, builder: Builder, block: Block, member: Recurrence, x: str, flags: list[str]) -> None:
        """`x` is [steps, batch, inputs]. Both `x` and `flags` are in the block's order of time."""
        self.builder = builder
        self.member = member
        cell = member.cell
        self.zero_states = [builder.full(builder.sizes(block.batch, size), 0, block.dtype) for size in cell.state_sizes]
        if isinstance(cell, CustomCell):
            write_step_at = _custom_step_writer(builder, block, cell, x, flags)
        else:
            write_step_at = _step_writer(builder, block, cell, x)
        self.states = self._initial_states(block)
        # These lists have an entry for each step, in the order in which the steps run: which rows are valid, the
        # cell's output for all rows, and the hidden state, which a masked row keeps from the step before.
        self.flags: list[str] = []
        self.cell_outputs: list[str] = []
        self.hidden_states: list[str] = []
        positions = list(range(len(flags)))
        if member.input.reverse:
            positions.reverse()
        for position in positions:
            self._add_step(flags[position], write_step_at(position, self.states))

    def _initial_states(self, block: Block) -> States:
        pairs = zip(self.member.initial, self.zero_states, strict=True)
        return tuple(state_rows(self.builder, block, state) if state else zeros for state, zeros in pairs)

    def _add_step(self, is_valid: str, new_states: States) -> None:
        """Takes on a step's new states in the valid rows, and records the step's results."""
        pairs = zip(new_states, self.states, strict=True)
        self.states = tuple(if_valid(self.builder, is_valid, new, old) for new, old in pairs)
        self.flags.append(is_valid)
        self.cell_outputs.append(new_states[0])
        self.hidden_states.append(self.states[0])

    def _emitted(self, emit: Emit) -> list[str]:
        """The layer's output at each step, in the order in which the steps ran, if a masked step emits `emit`."""
        starts_from_zeros = not self.member.initial[0]
        if emit == "state" or (emit == "previous" and starts_from_zeros):
            return self.hidden_states
        zeros = self.zero_states[0]
        outputs = []
        previous = zeros
        for is_valid, cell_output in zip(self.flags, self.cell_outputs, strict=True):
            when_masked = previous if emit == "previous" else zeros
            previous = if_valid(self.builder, is_valid, cell_output, when_masked)
            outputs.append(previous)
        return outputs

    def sequence(self, emit: Emit) -> str:
        """The layer's outputs as [steps, batch, hidden], in the block's order of time."""
        emitted = self._emitted(emit)
        if self.member.input.reverse:
            emitted = emitted[::-1]
        return self.builder.concat([self.builder.unsqueeze(step, 0) for step in emitted], 0)

    def final(self, output: BlockOutput) -> str:
        """This direction's part of an output that holds the last step or a final state."""
        if output.part != "state":
            return self._emitted(output.emit)[-1]
        state = self.states[output.state]
        is_masked = bool(self.flags[0])
        if output.emit == "state" or not is_masked:
            return state
        # A row without any valid step shows zeros, and not its initial state.
        has_run = self.flags[0]
        for is_valid in self.flags[1:]:
            has_run = self.builder.op("Or", has_run, is_valid)
        return if_valid(self.builder, has_run, state, self.zero_states[output.state])


def _step_writer(builder: Builder, block: Block, cell: Cell, x: str) -> _StepWriter:
    """Writes `x W + b` for all steps at once, and returns a function that writes the rest of one step."""
    weights = JointWeights(builder, cell, block.dtype)
    projected = builder.op("Add", builder.op("MatMul", x, weights.kernel), weights.bias)

    def write_step_at(position: int, states: States) -> States:
        products = JointProducts(builder, weights, builder.op("Gather", projected, position))
        return write_step(builder, cell, block.dtype, products, states)

    return write_step_at


def _custom_step_writer(builder: Builder, block: Block, cell: CustomCell, x: str, flags: list[str]) -> _StepWriter:
    """Writes a custom cell's work on its input for all steps, and returns a function that writes the rest of a step."""
    rows = block.batch if isinstance(block.batch, int) else builder.name(builder.sizes(block.batch))
    batch_size = builder.sizes(block.batch)
    features = builder.rows_of(x, cell.input_size)
    if block.mask and custom.may_raise(cell):
        for_all_steps = {cell.x: features}
    else:
        all_rows = builder.op("Mul", batch_size, builder.sizes(block.steps))
        results = custom.write_input_work(builder, cell, features, all_rows)
        for_all_steps = dict(zip(custom.input_work(cell), results, strict=True))
    contexts = {context: state_rows(builder, block, InitialState(context)) for context in cell.contexts}

    def write_step_at(position: int, states: States) -> States:
        start = builder.op("Mul", batch_size, position)
        end = builder.op("Mul", batch_size, position + 1)
        for_this_step = {tensor: builder.slice(name, start, end, [0]) for tensor, name in for_all_steps.items()}
        return custom.write_step(builder, cell, contexts | for_this_step, states, rows, is_valid=flags[position])

    return write_step_at
