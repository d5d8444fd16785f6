"""The last passes over a rewritten model: the workarounds for its target's runtimes, and folding fixed sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node
from maskfuse.options import Options
from maskfuse.passes import Edit, run_in_one_patch, run_pass
from maskfuse.pipeline.folding import folds_everything, with_shapes_folded
from maskfuse.pipeline.lower import Rewrite
from maskfuse.prepare.findings import Findings
from maskfuse.prepare.loops import origin_of
from maskfuse.targets.base import PLAIN_STEPS
from maskfuse.targets.cuda import Cuda
from maskfuse.workarounds.misread_ops import guard_misread_nodes
from maskfuse.workarounds.mnn_negative_zero import take_negative_zero_for_zero
from maskfuse.workarounds.openvino_shared_input import give_inputs_of_their_own
from maskfuse.workarounds.ort_captured_no_ops import keep_captures_apart
from maskfuse.workarounds.ort_cuda_capture import made_capturable
from maskfuse.workarounds.ort_norm_without_bias import give_norms_a_bias
from maskfuse.workarounds.ort_transposed_factors import keep_transposes_from_products
from maskfuse.workarounds.ort_unread_outputs import settle_unread_outputs, slice_what_is_read
from maskfuse.workarounds.softplus_overflow import keep_softplus_finite


def finished(model: Model, findings: Findings, options: Options) -> Model:
    """The lowered model with the workarounds for its target's runtimes, and with fixed sizes folded."""
    pending = run_in_one_patch(model, _workarounds(model, findings, options))
    if folds_everything(options) or model.has_fixed_sizes:
        return run_pass("fold shapes", pending.preview, partial(with_shapes_folded, model, pending.patch))
    return pending.patch.applied_to(model)


def for_fixed_sizes(result: Rewrite, options: Options) -> Rewrite:
    """The passes that do not wait for a layer to be rewritten: folding on request, and making CUDA's capture work."""
    findings = result.findings
    model = result.model
    is_folded = bool(findings.blocks or findings.replaced)
    if folds_everything(options) and not is_folded:
        model = run_pass("fold shapes", model, partial(with_shapes_folded, model, Patch(model.scope)))
    if isinstance(findings.target, Cuda):
        model = run_pass("make capturable", model, partial(made_capturable, model))
    return replace(result, model=model)


def _workarounds(model: Model, findings: Findings, options: Options) -> dict[str, Edit]:
    """The workarounds that the target needs, by the names of their passes, in the order in which they run."""
    target = findings.target
    names_all_outputs = options.names_all_outputs or target.names_all_outputs(model)
    masks = _possible_masks(model, findings)
    is_written = _test_for_written_nodes(findings)
    for_other_runtimes: dict[str, Edit] = {
        "give native ops their own input": give_inputs_of_their_own,
        "guard misread ops": lambda patch: guard_misread_nodes(patch, is_written),
        "take negative zero for zero": lambda patch: take_negative_zero_for_zero(patch, masks),
        "keep Softplus finite": keep_softplus_finite,
    }
    for_onnx_runtime: dict[str, Edit] = {
        "keep transposes from products": lambda patch: keep_transposes_from_products(patch, is_written),
        "keep captures apart": keep_captures_apart,
        "give norms a bias": give_norms_a_bias,
        "slice what is read of a Split": slice_what_is_read,
        "settle unread outputs": lambda patch: settle_unread_outputs(patch, names_all_outputs),
    }
    if target.runs_elsewhere:
        return for_other_runtimes | for_onnx_runtime
    return for_onnx_runtime


def _possible_masks(model: Model, findings: Findings) -> list[str]:
    """The names of the tensors that are masks, or may be computed from one."""
    masks = [block.mask.tensor.name for block in findings.blocks if block.mask]
    # The mask of a loop that was only written out is not known, so any comparison may be that mask.
    if any(each.lowering == PLAIN_STEPS for each in findings.replaced):
        masks += model.outputs
    return masks


def _test_for_written_nodes(findings: Findings) -> Callable[[Node], bool]:
    """Returns a function that tells the nodes that this conversion has written from those that the source had.

    A new node gets a name that the model does not have yet, whatever the source's names are.
    """
    old_names = {node.proto.name for node in findings.model.scope.all_nodes()}
    replaced = {origin_of(each.node) for each in findings.replaced}

    def is_written(node: Node) -> bool:
        return node.proto.name not in old_names or origin_of(node) in replaced

    return is_written
