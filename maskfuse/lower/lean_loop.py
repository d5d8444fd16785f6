"""A Loop over a shrinking batch, with nothing in a step but the cell's own arithmetic.

    rows, longest first     step   0  1  2  3  4
    a a a a a               alive  4  3  2  2  1
    b b b b
    c c                     each step:  h = h[:alive];  gate = Gemm(h, R, Gemm(x, W, b))  for each gate
    d

A Gemm for each gate needs no Split, and the activations then run in ONNX Runtime's vectorised kernels, which its GRU,
RNN and hard sigmoid do not use. A small vocabulary is multiplied by W once, when the model is loaded.
A custom cell keeps its own nodes, and what they make of the input alone can be computed for all steps before the loop.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from maskfuse.graph.loop_writer import NewLoop
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import CustomCell, Recurrence
from maskfuse.lower import custom
from maskfuse.lower.equations import write_step
from maskfuse.lower.loop_batch import LoopBatch, ShrinkingBatch, WholeBatch
from maskfuse.lower.native import WeightStore
from maskfuse.lower.packing import DirectionResult, PackedSequence, Reversible
from maskfuse.lower.products import GateWeights, GemmProducts
from maskfuse.lower.stages import Results, run_in_direction
from maskfuse.lower.states import States

# What the projected vocabularies of one block may add to the loaded model, as float32.
MAX_PROJECTED_BYTES = 16 * 2**20
_BYTES_OF_FLOAT32 = 4


def can_project(block: Block) -> bool:
    """Whether the input is an embedding that is small enough to be multiplied by W beforehand."""
    if not block.lookup or isinstance(block.recurrences[0].cell, CustomCell):
        return False
    embedding, _ = block.lookup
    if not embedding.is_constant or not embedding.size:
        return False
    cells = [member.gated_cell for member in block.stages[0].recurrences]
    vocabulary = embedding.size // cells[0].input_size
    columns = sum(len(cell.gates) * cell.hidden_size for cell in cells)
    return _BYTES_OF_FLOAT32 * vocabulary * columns <= MAX_PROJECTED_BYTES


@dataclass(frozen=True)
class LeanLoops:
    """Runs a chain of stages in one Loop, or the two directions of a stage in a Loop each."""

    packing: Reversible
    store: WeightStore
    # Whether rows are dropped as they end. That costs a few nodes in each step, which a single row does not earn back.
    shrinks: bool = True
    # Whether a custom cell's work on its input is done before the loop, which takes memory for all steps.
    hoists: bool = True

    def __call__(self, stages: Sequence[Stage], source: PackedSequence) -> Results:
        results: Results = {}
        for direction, first_layer in enumerate(stages[0].recurrences):
            run = functools.partial(self._write_loop, stages, direction)
            results |= run_in_direction(self.packing, first_layer.input.reverse, source, run)
        return results

    def _write_loop(self, stages: Sequence[Stage], direction: int, source: PackedSequence) -> Results:
        """Writes one forward Loop, each step of which goes through one direction of all the stages."""
        packing = self.packing
        loop = NewLoop(packing.builder, packing.block.dtype)
        batch_type = ShrinkingBatch if self.shrinks and packing.lengths else WholeBatch
        batch = batch_type(packing, loop, source)
        results = {}
        output_below = ""
        for stage in stages:
            member = stage.recurrences[direction]
            before = self._carried_states(batch, member)
            running = tuple(batch.running_rows(state) for state in before)
            after = self._write_step(batch, stage, member, output_below, running)
            for old, new in zip(before, after, strict=True):
                loop.update(old, new)
            if packing.block.reads_sequence_of(stage, ignoring=stages):
                sequence = self._stacked_outputs(batch, stage, member, after[0])
            else:
                sequence = PackedSequence("")
            results[member] = DirectionResult(sequence, self._final_states(batch, member, before, after))
            output_below = after[0]
        loop.close(packing.builder.squeeze(packing.steps, 0), stages[0].recurrences[direction].name)
        return results

    def _carried_states(self, batch: LoopBatch, member: Recurrence) -> States:
        """Makes the loop carry a layer's states, and returns their names at the start of a step."""
        carried = []
        for state, units in zip(self.packing.initial(member), member.cell.state_sizes, strict=True):
            initial = batch.in_loop_order(state) if state else self.packing.zero_state(units)
            carried.append(batch.loop.carry(initial))
        return tuple(carried)

    def _final_states(self, batch: LoopBatch, member: Recurrence, step_inputs: States, step_outputs: States) -> States:
        """Writes each row's states after its last valid step, for the layer `member`, and returns their names.

        `step_inputs` and `step_outputs` name the states as they enter and leave the Loop's body. A state that the block
        does not output is not written, and gets the empty name.
        """
        outputs = self.packing.block.outputs.values()
        output_states = {output.state for output in outputs if output.is_final and member in output.members}
        finals = []
        for index, units in enumerate(member.cell.state_sizes):
            finals.append(batch.final(step_inputs[index], step_outputs[index], units) if index in output_states else "")
        return tuple(finals)

    def _write_step(
        self, batch: LoopBatch, stage: Stage, member: Recurrence, output_below: str, states: States
    ) -> States:
        """Writes one layer's step, and returns its new states.

        `output_below` is the output of the layer below if that runs in the same loop, and otherwise the empty name.
        """
        block = self.packing.block
        cell = member.cell
        if isinstance(cell, CustomCell):
            return self._write_custom_step(batch, cell, output_below, states)
        weights = GateWeights(batch.outer, self.store.op_for(batch.outer, [member]))
        projects_embedding = stage is block.stages[0] and can_project(block)
        input_products = []
        for index in range(len(cell.gates)):
            if projects_embedding:
                projected = weights.input_product(batch.outer, batch.source.table, index)
                input_products.append(batch.body.op("Gather", projected, batch.table_rows))
            else:
                input_products.append(weights.input_product(batch.body, output_below or batch.x, index))
        return write_step(batch.body, cell, block.dtype, GemmProducts(batch.body, weights, input_products), states)

    def _write_custom_step(self, batch: LoopBatch, cell: CustomCell, output_below: str, states: States) -> States:
        """Copies a custom cell's nodes into the loop, and returns its new states."""
        # A single row is multiplied faster by a matrix that is not packed.
        given = custom.store_constants(batch.outer, cell, packs=self.store.shared and self.shrinks)
        for context in cell.contexts:
            given[context] = batch.running_rows(batch.in_loop_order(self.packing.context(context)))
        may_raise = custom.may_raise(cell)
        if self.hoists and not output_below and not may_raise:
            work = functools.partial(custom.write_input_work, batch.outer, cell, uses_gemm=True)
            for_this_step = batch.computed_beforehand(work, cell.input_size)
            given.update(zip(custom.input_work(cell), for_this_step, strict=True))
        else:
            given[cell.x] = output_below or batch.x
        is_valid = batch.is_valid() if may_raise else ""
        return custom.write_step(batch.body, cell, given, states, batch.count, uses_gemm=True, is_valid=is_valid)

    def _stacked_outputs(self, batch: LoopBatch, stage: Stage, member: Recurrence, hidden: str) -> PackedSequence:
        """Collects a layer's output over all steps.

        Stacking copies each step several times. So if only a narrow Dense layer reads the output, the product with
        that layer's matrix is taken inside the loop, and the smaller result is stacked.
        """
        output = self.packing.block.only_sequence_of(stage)
        if not output or not output.narrowing or member not in output.members:
            return batch.stack(hidden, member.cell.hidden_size)
        by_direction = batch.outer.split(batch.outer.name(output.narrowing.matrix), len(output.members), 0)
        narrowed = batch.body.op("MatMul", hidden, by_direction[output.members.index(member)])
        return replace(batch.stack(narrowed, output.narrowing.columns), is_narrowed=True)
