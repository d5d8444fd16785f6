"""Rewrites a model as it is, and again with the layers that were kept in normal form."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from onnx import ModelProto, NodeProto

from maskfuse.graph.analyse import analyse
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.graph.view import Loop, Node, NotKnown, Scope
from maskfuse.ir.recurrence import NATIVE_FORM, Recurrence
from maskfuse.ir.refusal import Refusal, internal_fault
from maskfuse.match.leftovers import Leftover, kept_native_steps, leftovers
from maskfuse.normalise.binary import read_as_bool
from maskfuse.normalise.edit import Edit
from maskfuse.normalise.guards import pin_step_slices, unguard_loop, unguard_unrolled_steps
from maskfuse.normalise.hoist import hoist_from_loop, hoist_from_unrolled_steps
from maskfuse.normalise.joined_states import bypass_joins_in_loop, bypass_joins_in_unrolled_steps, separate_states
from maskfuse.normalise.line_up import line_up
from maskfuse.normalise.native_steps import flatten_loop_states, flatten_unrolled_states
from maskfuse.normalise.residuals import split_residual_stack
from maskfuse.pipeline.rewrite import Rewrite, rewrite
from maskfuse.targets.base import Target

LOOP_PASSES: tuple[Callable[[Edit, Node, Loop], None], ...] = (
    pin_step_slices,
    unguard_loop,
    flatten_loop_states,
    separate_states,
    bypass_joins_in_loop,
    hoist_from_loop,
    split_residual_stack,
)
UNROLLED_PASSES: tuple[Callable[[Edit, Scope], None], ...] = (
    unguard_unrolled_steps,
    flatten_unrolled_states,
    bypass_joins_in_unrolled_steps,
    hoist_from_unrolled_steps,
)

# A loop is known by the names of its outputs, which stay the same from one view of a model to the next.
LoopKey = tuple[str, ...]


def fused(result: Rewrite) -> int:
    return sum(len(block.recurrences) for block in result.blocks)


def _understood(result: Rewrite) -> int:
    """Layers that are fused, or will be once the opset is raised."""
    return fused(result) + sum(kept.refusal.code == "opset" for kept in result.kept)


def _key(loop: NodeProto) -> LoopKey:
    return tuple(loop.output)


@dataclass(frozen=True)
class Attempts:
    large_weights: LargeWeights
    target: Target
    traced_on: str | None

    def plain(self, model: ModelProto) -> Rewrite:
        result = rewrite(model, self.large_weights, self.target, self.traced_on)
        refused = [kept.node for kept in result.kept if not kept.recurrence]
        result.kept += [steps.kept() for steps in _leftovers(result) if not any(map(steps.includes, refused))]
        result.kept += kept_native_steps(result.scope, _matched(result))
        return result

    def normalised(self, plain: Rewrite, binary: Sequence[str]) -> Rewrite:
        """`binary` names the inputs that hold only 0 and 1. A loop that stays a loop is left as it was."""
        if any(node.defect for node in plain.scope.all_nodes()):
            return plain
        try:
            return self._lined_up(self._with_passes(plain, binary))
        except Exception as error:
            fault = internal_fault(error)
            return replace(plain, kept=[replace(kept, refusal=fault) for kept in plain.kept])

    def _with_passes(self, plain: Rewrite, binary: Sequence[str]) -> Rewrite:
        loops = {_key(kept.node.proto) for kept in plain.kept if kept.node.loop}
        reasons: dict[LoopKey, Refusal] = {}
        while True:
            model, origins = self._apply_passes(plain, binary, loops)
            result = plain if model is plain.source else self.plain(model)
            changed = [(origins[key], kept) for kept in result.kept if (key := _key(kept.node.proto)) in origins]
            failed = {origin: kept.refusal for origin, kept in changed[::-1] if kept.refusal.code != "opset"}
            if not failed:
                break
            loops -= failed.keys()
            reasons |= failed
        # The changed loop shows what really stands in the way: its activation, say, and not its embedding.
        explained = [replace(kept, refusal=reasons.get(_key(kept.node.proto), kept.refusal)) for kept in result.kept]
        return replace(result, kept=explained)

    def _apply_passes(
        self, plain: Rewrite, binary: Sequence[str], loops: Collection[LoopKey]
    ) -> tuple[ModelProto, dict[LoopKey, LoopKey]]:
        """The model after every pass, and for each loop that they wrote, the one that it comes from."""
        origins: dict[LoopKey, LoopKey] = {}
        refused = {_key(kept.node.proto) for kept in plain.kept if kept.refusal.code != "not-recurrent"}

        def on_loops(loop_pass: Callable[[Edit, Node, Loop], None], edit: Edit) -> None:
            for node in edit.scope.all_nodes():
                origin = origins.get(_key(node.proto), _key(node.proto))
                if node.loop and origin in loops and not any(inner.loop for inner in node.loop.body.all_nodes()):
                    with contextlib.suppress(Refusal, NotKnown):
                        loop_pass(edit, node, node.loop)
                    origins.update({_key(new): origin for new in edit.replaced.get(node, ()) if new.op_type == node.op})

        def on_unrolled_steps(unrolled_pass: Callable[[Edit, Scope], None], edit: Edit) -> None:
            bodies = {node.loop.body for node in edit.scope.all_nodes() if node.loop and _key(node.proto) in refused}
            for scope in dict.fromkeys(node.scope for node in edit.scope.all_nodes() if node.scope not in bodies):
                with contextlib.suppress(NotKnown):
                    unrolled_pass(edit, scope)

        passes: list[Callable[[Edit], None]] = [functools.partial(read_as_bool, names=binary)]
        passes += [functools.partial(on_loops, loop_pass) for loop_pass in LOOP_PASSES]
        if any(kept.form == "unrolled" for kept in plain.kept):
            passes += [functools.partial(on_unrolled_steps, unrolled_pass) for unrolled_pass in UNROLLED_PASSES]
        model, scope = plain.source, plain.scope
        for run in passes:
            run(edit := Edit(model, scope))
            if changed := edit.result():
                model, scope = changed, analyse(changed, self.large_weights)
        return model, origins

    def _lined_up(self, best: Rewrite) -> Rewrite:
        """Each layer that fuses may bring the one above it within reach."""
        while any(kept.form == "unrolled" for kept in best.kept):
            edit = Edit(best.source, best.scope)
            for steps in _leftovers(best):
                line_up(edit, steps)
            if (model := edit.result()) is None or _understood(result := self.plain(model)) <= _understood(best):
                break
            best = result
        return best


def _leftovers(result: Rewrite) -> list[Leftover]:
    return leftovers(result.scope, _matched(result))


def _matched(result: Rewrite) -> list[Recurrence]:
    """The layers that account for their steps. A native op that is one step of a layer does not."""
    matched = [*result.left, *(recurrence for block in result.blocks for recurrence in block.recurrences)]
    matched += [kept.recurrence for kept in result.kept if kept.recurrence]
    return [recurrence for recurrence in matched if recurrence.form != NATIVE_FORM]


def with_reasons_of(normalised: Rewrite, plain: Rewrite) -> Rewrite:
    """The plain rewrite, with the reasons that were left when everything else was out of the way."""
    if [kept.form for kept in normalised.kept] != [kept.form for kept in plain.kept]:
        return plain
    pairs = zip(plain.kept, normalised.kept, strict=True)
    return replace(plain, kept=[replace(kept, refusal=better.refusal) for kept, better in pairs])
