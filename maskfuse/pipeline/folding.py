"""What `--fix` and `--target unrolled` do beside rewriting layers: they leave nothing that the sizes decide."""

from __future__ import annotations

from functools import partial

from maskfuse.graph.declarations import correct_ranks, correct_sizes
from maskfuse.graph.model import Model
from maskfuse.graph.operators import DECIDED_BY_SIZES
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import all_nodes
from maskfuse.options import Options
from maskfuse.passes import run_pass
from maskfuse.prepare.dead_branches import Pruned, without_dead_branches
from maskfuse.prepare.decided_branches import without_decided_ifs
from maskfuse.prepare.known_shapes import fold_shapes
from maskfuse.prepare.whole_model import with_functions_inlined

_MOST_NODES_NAMED = 5
# For each operator that `unrolled` may have to leave, the reason.
_WHY_LEFT = {
    "If": "the fixed sizes do not decide the condition",
    "Loop": "the number of iterations is not fixed, or is too large",
    "Scan": "the number of iterations is not fixed, or is too large",
    "Shape": "the sizes are not known until the model runs",
    "Size": "the sizes are not known until the model runs",
}


def folds_everything(options: Options) -> bool:
    """Whether the options ask for all that the sizes decide to be folded, even if no layer is rewritten."""
    return bool(options.fix) or not options.made_target().has_recurrent_ops


def with_branches_decided(source: Model) -> Pruned:
    """The model without the Ifs that its sizes decide, and without the branches that cannot run at those sizes."""
    model = run_pass("inline functions", source, partial(with_functions_inlined, source, DECIDED_BY_SIZES))
    model = run_pass("drop unused shape nodes", model, partial(_without_unused_nodes, model))
    notes: list[str] = []
    while any(node.op_type == "If" for node in all_nodes(model.graph)):
        model = run_pass("decide branches", model, partial(without_decided_ifs, model))
        pruned = run_pass("remove dead branches", model, partial(without_dead_branches, model))
        if not pruned.notes:
            break
        model = pruned.model
        notes += pruned.notes
    if model is not source:
        model = run_pass("correct declarations", model, partial(_with_true_declarations, model))
    return Pruned(model, tuple(notes))


def _without_unused_nodes(model: Model) -> Model:
    """If a node that no output needs is one that the sizes might decide, drops all such unused nodes."""
    scope = model.scope
    if not any(node.op in DECIDED_BY_SIZES and scope.live.isdisjoint(node.outputs) for node in scope.nodes):
        return model
    return model.with_graph(Patch(scope).graph(outputs=model.graph.output))


def _with_true_declarations(model: Model) -> Model:
    """A copy that declares the proved ranks and sizes. The exporter declared those of the branches that it saw."""
    result = model.copy()
    correct_ranks(result.graph, model.scope)
    correct_sizes(model.scope, [*result.graph.value_info, *result.graph.output])
    return result


def with_shapes_folded(model: Model, patch: Patch) -> Model:
    """Adds the folding of known shapes to the patch, and applies the patch to the model."""
    fold_shapes(patch)
    graph = patch.graph()
    correct_sizes(model.scope, graph.value_info)
    return model if graph == model.graph else model.with_graph(graph)


def what_is_left(model: Model) -> list[str]:
    """Sentences that name the control flow and the shape arithmetic which a model still has, one for each operator."""
    names: dict[str, list[str]] = {}
    for node in all_nodes(model.graph):
        if node.op_type in _WHY_LEFT:
            names.setdefault(node.op_type, []).append(repr(node.name or next(iter(node.output), "")))
    sentences = []
    for op, found in names.items():
        listed = ", ".join(found[:_MOST_NODES_NAMED])
        if len(found) > _MOST_NODES_NAMED:
            listed += f" and {len(found) - _MOST_NODES_NAMED} more"
        noun = "node" if len(found) == 1 else "nodes"
        sentences.append(f"--target unrolled leaves the {op} {noun} {listed}: {_WHY_LEFT[op]}")
    return sentences
