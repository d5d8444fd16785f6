"""Matches and plans every graph of a model. Nothing is written here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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


class Replaced(NamedTuple):
    """A node that was written in another way, without being taken for a layer."""

    node: Node
    lowering: str


@dataclass
class Findings:
    model: Model
    target: Target
    traced_on: str | None
    plans: dict[Scope, Plan] = field(default_factory=dict)
    kept: list[Kept] = field(default_factory=list)
    # Native nodes that could not be rewritten, and are recurrent ops all the same.
    refused_natives: list[Kept] = field(default_factory=list)
    # Layers that are already as the target wants them.
    as_wanted: list[Recurrence] = field(default_factory=list)
    # Steps that no form has claimed, and that may match once they are in another form.
    loose_steps: list[Leftover] = field(default_factory=list)
    # What the preparations that led to this model have done, and what they could not do.
    replaced: tuple[Replaced, ...] = ()
    notes: tuple[str, ...] = ()
    setbacks: tuple[str, ...] = ()
    # The inputs of the source that had defaults, and were taken for constants.
    frozen: tuple[str, ...] = ()
    # The model with its local functions, if inlining them is all that has been done to it.
    before_inlining: Model | None = None

    @property
    def blocks(self) -> list[Block]:
        return [block for plan in self.plans.values() for block in plan.blocks]

    @property
    def fused(self) -> list[Recurrence]:
        return [recurrence for block in self.blocks for recurrence in block.recurrences]

    @property
    def layers(self) -> list[Recurrence]:
        """All that are understood, whatever becomes of them, in the order of their graph."""
        refused = (kept.recurrence for kept in (*self.kept, *self.refused_natives) if kept.recurrence)
        return sorted([*self.fused, *self.as_wanted, *refused], key=lambda layer: layer.node.position)

    def layers_in(self, scope: Scope) -> list[Recurrence]:
        return [layer for layer in self.layers if layer.node.scope is scope]

    def of(self, model: Model, *notes: str, replaced: Iterable[Replaced] = ()) -> Findings:
        """The findings for a changed model."""
        if model is self.model:
            return self
        found, done = find(model, self.target, self.traced_on), (*self.replaced, *replaced)
        return replace(found, replaced=done, notes=(*self.notes, *notes), setbacks=self.setbacks, frozen=self.frozen)

    def despite(self, setback: str) -> Findings:
        return replace(self, setbacks=(*self.setbacks, setback))


def find(model: Model, target: Target, traced_on: str | None, faults: Mapping[Node, Refusal] | None = None) -> Findings:
    """`faults` are layers to keep, since lowering them has failed."""
    findings = Findings(model, target, traced_on)
    for scope in _scopes(model.scope):
        _find_in(scope, findings, faults or {})
    # Whether steps repeat is for the leftovers to say. A form that has tried them only knows better why they stay.
    tried = [kept for kept in findings.kept if kept.form == "unrolled" and not kept.recurrence]
    findings.kept = [kept for kept in findings.kept if kept not in tried or kept.refusal.code == "internal"]
    matched = [layer for layer in findings.layers if layer.form != NATIVE_FORM]
    repeated, single = leftovers(model.scope, matched)
    findings.loose_steps = [*repeated, *single]
    for steps in repeated:
        findings.kept.append(next((kept for kept in tried if steps.includes(kept.node)), None) or steps.kept())
    findings.kept += kept_native_steps(model.scope, matched)
    return findings


def _scopes(scope: Scope) -> Iterator[Scope]:
    """Subgraphs go first, since what they capture afterwards decides what stays alive around them."""
    for node in scope.live_nodes():
        for body in () if node.is_ours else node.bodies.values():
            yield from _scopes(body)
    yield scope


def _find_in(scope: Scope, findings: Findings, faults: Mapping[Node, Refusal]) -> None:
    target = findings.target
    found = [each if isinstance(each, Kept) else without_reversals(each) for each in match(scope)]
    lengths = Lengths(scope, [each for each in found if isinstance(each, Recurrence)])
    found = [cudnn.as_traced_on(cudnn.with_its_mask(each, lengths), findings.traced_on) for each in found]
    kept, offered = [each for each in found if isinstance(each, Kept)], list[Recurrence]()
    for layer in (each for each in found if isinstance(each, Recurrence)):
        is_final = not target.rewrites_native_ops or (layer.node.is_ours and target.has_recurrent_ops)
        if layer.node in faults:
            kept.append(Kept.despite(layer, faults[layer.node]))
        else:
            (findings.as_wanted if layer.form == NATIVE_FORM and is_final else offered).append(layer)
    ours = (node for node in scope.live_nodes() if node.is_ours and node.bodies and not target.allows_source)
    kept += [Kept(node.op.lower(), node, Refusal("target", ALREADY_FUSED)) for node in ours]
    reads = {node: _reads(node, findings.plans) for node in scope.live_nodes() if node.bodies and not node.is_ours}
    findings.plans[scope] = plan = make_plan(scope, offered, reads, target)
    findings.as_wanted += plan.as_wanted
    for entry in (*kept, *plan.kept):
        is_harmless = entry.form == NATIVE_FORM and target.has_recurrent_ops and entry.refusal.code != "opset"
        (findings.refused_natives if is_harmless else findings.kept).append(entry)


def _reads(node: Node, plans: Mapping[Scope, Plan]) -> list[Tensor]:
    """What a node will read once its subgraphs are rewritten."""
    if not any(plans[inner].blocks for body in node.bodies.values() for inner in _scopes(body)):
        return node.reads
    captured = (t for body in node.bodies.values() for t in plans[body].live if t.scope.depth <= node.scope.depth)
    return [*filter(None, node.inputs), *captured]
