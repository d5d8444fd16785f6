"""Matches and plans every graph of a model. Nothing is written here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from maskfuse.graph.model import Model
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import NATIVE_FORM, Kept, Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.match import match
from maskfuse.match.forms import cudnn
from maskfuse.match.leftovers import Leftover, kept_native_steps, leftovers
from maskfuse.match.lengths import Lengths
from maskfuse.plan import Plan, make_plan
from maskfuse.plan.reversal import without_reversals
from maskfuse.targets.base import Target

ALREADY_FUSED = "maskfuse has fused it already; for another target, convert the original model"


@dataclass
class FoundLayers:
    """The recurrent layers of one model, sorted by what a target will do with each."""

    model: Model
    target: Target
    traced_on: str | None
    # The layers to rewrite, for each graph of the model.
    plans: dict[Scope, Plan] = field(default_factory=dict)
    # The layers that stay as they are, each with its reason.
    kept: list[Kept] = field(default_factory=list)
    # Native nodes that could not be rewritten, and are recurrent ops all the same.
    refused_natives: list[Kept] = field(default_factory=list)
    # Layers that are already as the target wants them.
    as_wanted: list[Recurrence] = field(default_factory=list)
    # Steps that no form has claimed, and that may match once they are in another form.
    loose_steps: list[Leftover] = field(default_factory=list)

    @property
    def blocks(self) -> list[Block]:
        return [block for plan in self.plans.values() for block in plan.blocks]

    @property
    def fused(self) -> list[Recurrence]:
        """The layers that will be rewritten."""
        return [recurrence for block in self.blocks for recurrence in block.recurrences]

    @property
    def layers(self) -> list[Recurrence]:
        """All layers that are understood, whatever becomes of them, in the order of their graph."""
        refused = [kept.recurrence for kept in (*self.kept, *self.refused_natives) if kept.recurrence]
        return sorted([*self.fused, *self.as_wanted, *refused], key=lambda layer: layer.node.position)

    def layers_in(self, scope: Scope) -> list[Recurrence]:
        return [layer for layer in self.layers if layer.node.scope is scope]


def find_layers(model: Model, target: Target, traced_on: str | None, faults: Mapping[Node, Refusal]) -> FoundLayers:
    """Matches each layer and plans its rewrite. `faults` names layers to keep, since lowering them has failed."""
    found = FoundLayers(model, target, traced_on)
    for scope in _scopes_innermost_first(model.scope):
        _add_layers_of(scope, found, faults)
    _add_unmatched_steps(found)
    return found


def _scopes_innermost_first(scope: Scope) -> Iterator[Scope]:
    """Subgraphs go first, since what they capture once they are rewritten decides what stays alive around them."""
    for node in scope.live_nodes():
        if node.is_ours:
            continue
        for body in node.bodies.values():
            yield from _scopes_innermost_first(body)
    yield scope


def _add_layers_of(scope: Scope, found: FoundLayers, faults: Mapping[Node, Refusal]) -> None:
    """Matches and plans one graph, and adds the results to `found`, which holds those of its subgraphs already."""
    target = found.target
    matches = _matches_in(scope, found.traced_on)
    kept = [each for each in matches if isinstance(each, Kept)]
    layers = [each for each in matches if isinstance(each, Recurrence)]
    to_plan = []
    for layer in layers:
        if layer.node in faults:
            kept.append(Kept.despite(layer, faults[layer.node]))
        elif _is_wanted_native_op(layer, target):
            found.as_wanted.append(layer)
        else:
            to_plan.append(layer)
    kept += _fused_for_another_target(scope, target)

    plan = make_plan(scope, to_plan, _reads_of_control_flow(scope, found.plans), target)
    found.plans[scope] = plan
    found.as_wanted += plan.as_wanted
    for entry in (*kept, *plan.kept):
        if entry.form == NATIVE_FORM and target.has_recurrent_ops and entry.refusal.code != "opset":
            found.refused_natives.append(entry)
        else:
            found.kept.append(entry)


def _matches_in(scope: Scope, traced_on: str | None) -> list[Recurrence | Kept]:
    """The matches in one graph, with reversals folded in. cuDNN nodes get their mask and gate order."""
    matches = [each if isinstance(each, Kept) else without_reversals(each) for each in match(scope)]
    lengths = Lengths(scope, [each for each in matches if isinstance(each, Recurrence)])
    return [cudnn.as_traced_on(cudnn.with_its_mask(each, lengths), traced_on) for each in matches]


def _is_wanted_native_op(layer: Recurrence, target: Target) -> bool:
    """Whether the layer is a native op that the target leaves alone."""
    if layer.form != NATIVE_FORM:
        return False
    return not target.rewrites_native_ops or (layer.node.is_ours and target.has_recurrent_ops)


def _fused_for_another_target(scope: Scope, target: Target) -> list[Kept]:
    """The control flow that an earlier conversion wrote, if this target cannot accept it."""
    if target.allows_source:
        return []
    written_earlier = [node for node in scope.live_nodes() if node.is_ours and node.bodies]
    return [Kept(node.op.lower(), node, Refusal("target", ALREADY_FUSED)) for node in written_earlier]


def _reads_of_control_flow(scope: Scope, plans: Mapping[Scope, Plan]) -> dict[Node, list[Tensor]]:
    """For each node with subgraphs, the tensors that it will read once those subgraphs are rewritten."""
    nodes = [node for node in scope.live_nodes() if node.bodies and not node.is_ours]
    return {node: _reads_after_rewrite(node, plans) for node in nodes}


def _reads_after_rewrite(node: Node, plans: Mapping[Scope, Plan]) -> list[Tensor]:
    """The tensors that a node will read from outside itself once the layers in its subgraphs are rewritten."""
    inner_scopes = [inner for body in node.bodies.values() for inner in _scopes_innermost_first(body)]
    if not any(plans[inner].blocks for inner in inner_scopes):
        return node.reads
    reads = [tensor for tensor in node.inputs if tensor]
    for body in node.bodies.values():
        reads += [tensor for tensor in plans[body].live if tensor.scope.depth <= node.scope.depth]
    return reads


def _add_unmatched_steps(found: FoundLayers) -> None:
    """Lists as kept the repeated steps that no form has matched.

    Only the search for leftovers can tell whether steps repeat. So a failed match of unrolled steps is not listed by
    itself: it only lends its more exact reason to the leftover that includes it.
    """
    scope = found.model.scope
    failed_matches = [kept for kept in found.kept if kept.form == "unrolled" and not kept.recurrence]
    found.kept = [kept for kept in found.kept if kept not in failed_matches or kept.refusal.code == "internal"]
    matched = [layer for layer in found.layers if layer.form != NATIVE_FORM]
    repeated, single = leftovers(scope, matched)
    found.loose_steps = [*repeated, *single]
    for steps in repeated:
        failed_match = next((kept for kept in failed_matches if steps.includes(kept.node)), None)
        found.kept.append(failed_match or steps.kept())
    found.kept += kept_native_steps(scope, matched)
