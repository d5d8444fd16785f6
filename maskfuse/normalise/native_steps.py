"""Hands the states of one-step native ops on as matrices, where they go from step to step as [1, batch, units].

    y, h = GRU(x[t], h)        becomes        m = squeeze(GRU(x[t], unsqueeze(m)));  y, h = unsqueeze(m), unsqueeze(m)

That is how `nn.LSTM` and `nn.GRU` export when a hand-written loop calls them once for each step.
"""

from __future__ import annotations

from dataclasses import replace

from onnx import helper

from maskfuse.graph.layout import matrix_behind
from maskfuse.graph.protos import copy_without
from maskfuse.graph.view import Loop, Node, Scope
from maskfuse.match.leftovers.native_steps import chained_steps
from maskfuse.match.weights import is_plain_step
from maskfuse.normalise.edit import Edit, Writer
from maskfuse.normalise.loops import LoopDraft


def flatten_unrolled_states(edit: Edit, scope: Scope) -> None:
    for chain in chained_steps(scope.live_nodes()):
        for native in filter(is_plain_step, chain):
            _through_matrices(Writer(edit, scope, edit.replaced.setdefault(native, [])), native)


def flatten_loop_states(edit: Edit, node: Node, loop: Loop) -> None:
    draft, outside = LoopDraft(edit, node, loop), edit.writer(node.scope)
    natives = list(filter(is_plain_step, loop.body.nodes))
    for native in natives:
        draft.drop(native)
        _through_matrices(draft.inside, native)
    for index, (slot, carried) in enumerate(zip(loop.slots, list(draft.slots), strict=True)):
        if natives and slot.kind == "state" and slot.before.rank == 3 and (slot.before.shape or ())[0] == 1:
            before, after = (
                helper.make_tensor_value_info(name, slot.before.dtype, [None, None])
                for name in (edit.name("state"), draft.inside.squeeze(slot.after.name, 0))
            )
            final = edit.name("final")
            draft.inside("Identity", draft.inside.unsqueeze(before.name, 0), into=slot.before.name)
            outside("Identity", outside.unsqueeze(final, 0), into=carried.final)
            initial = outside.squeeze(slot.initial, 0)
            draft.slots[index] = replace(carried, initial=initial, before=before, after=after, final=final)
    draft.commit()


def _through_matrices(write: Writer, native: Node) -> None:
    proto = copy_without(native.proto)
    for index in (5, 6):
        if (state := native.optional(index)) and not matrix_behind(state, 0):
            proto.input[index] = write.unsqueeze(write.squeeze(state.name, 0), 0)
    proto.output[:] = [write.edit.name("step") for _ in range(3 if native.op == "LSTM" else 2)]
    write.nodes.append(proto)
    hidden, *cell = (write.unsqueeze(write.squeeze(name, 0), 0) for name in proto.output[1:])
    for output, result in zip(native.outputs, (write.unsqueeze(hidden, 0), hidden, *cell), strict=False):
        if output.name:
            write("Identity", result, into=output.name)
