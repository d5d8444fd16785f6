"""Compares a model in the user's runtime with a reference in ONNX Runtime, and says what to try if that fails."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx import helper

from maskfuse import advice
from maskfuse.graph.model import Model
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import declared_shape
from maskfuse.graph.view import Node
from maskfuse.options import Options
from maskfuse.parity.compare import Announce, compare
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison, Failure, Parity
from maskfuse.runtime import REFERENCE, RUNTIMES
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime

# What the suggested `--fix` puts for a dynamic first axis, and for any other dynamic axis.
_EXAMPLE_BATCH = 1
_EXAMPLE_STEPS = 50


class _FailedAtDefaultPrecision(Parity):
    """The failure of a model that is right in float32, and too far off with the fewer digits that a runtime prefers.

    `with_advice` turns it into a plain Parity.
    """


@contextlib.contextmanager
def runtimes_for(options: Options) -> Iterator[tuple[Runtime, Runtime]]:
    """The runtimes for the reference and for the candidate. They are one unless the user named another runtime."""
    with Runtime(options.provider) as reference_runtime:
        if options.runtime == REFERENCE:
            yield reference_runtime, reference_runtime
        else:
            with Runtime(name=options.runtime) as user_runtime:
                yield reference_runtime, user_runtime


def compare_as_deployed(
    reference: Runner, candidate: Runner, cases: Sequence[Case], tolerance: Tolerance, announce: Announce
) -> Comparison:
    """Compares at full precision. If the candidate's runtime uses fewer digits by default, compares that way too."""
    result = compare(reference, candidate, cases, tolerance, announce)
    if not result.passed or not RUNTIMES[candidate.runtime.name].rounds_by_default:
        return result
    with Runtime(exact=False, name=candidate.runtime.name) as rounding_runtime:
        rounding_candidate = replace(candidate, runtime=rounding_runtime)
        coarse = compare(reference, rounding_candidate, cases, replace(tolerance, is_coarse=True), announce).parity
    if coarse.status != "failed":
        return result
    detail = f"at its default precision, {coarse.detail}"
    return replace(result, parity=_FailedAtDefaultPrecision("failed", coarse.max_difference, detail))


def with_advice(result: Comparison, model: Model, options: Options, source: Model | None = None) -> Comparison:
    """Adds which runtime a check was for, and what to try if `model` failed in a runtime other than ONNX Runtime.

    `source` is the model that `model` was converted from, if it was converted just now.
    """
    result = replace(result, runtime=options.runtime)
    parity = result.parity
    if options.runtime == REFERENCE or parity.status != "failed":
        return result
    blocking_node = None
    # With no difference measured, the runtime has refused to load or to run the model.
    if parity.max_difference is None:
        blocking_node = _blocking_node(model, options.runtime, result.failure)
    if isinstance(parity, _FailedAtDefaultPrecision):
        remedies = ["run it in float32"]
    else:
        remedies = _remedies(model, options, source, blocking_node)
    problem = (parity.detail or "").rstrip(".")
    sentences = [f"in {RUNTIMES[options.runtime].title}, {problem}."]
    if blocking_node:
        sentences.append(f"It stops at {blocking_node.mention}.")
    sentences.append(f"To try: {'; or '.join(remedies)}")
    return replace(result, parity=Parity("failed", parity.max_difference, " ".join(sentences)))


def _remedies(model: Model, options: Options, source: Model | None, blocking_node: Node | None) -> list[str]:
    """What the user can try so that the model runs rightly in their runtime. The list is never empty."""
    remedies = []
    flags = fix_flags(model)
    if flags:
        remedies.append(f"fix the input sizes ({flags})")
    if blocking_node and source and _no_target_changes(blocking_node, source):
        return remedies or ["take that node out of the model, which no target changes"]
    target = _more_portable_target(options.target_name) if source else "portable"
    if target == "unrolled" and flags:
        # Unrolling needs the fixed sizes.
        remedies.append("convert with --target unrolled as well")
    elif target:
        remedies.append(f"convert with --target {target}")
    return remedies or ["use another runtime"]


def _more_portable_target(target: str) -> str | None:
    """The next target whose graphs load in more runtimes than this target's, if there is one."""
    if target == "unrolled":
        return None
    return "unrolled" if target == "portable" else "portable"


def _no_target_changes(node: Node, source: Model) -> bool:
    """Whether a node of the result is copied from the source, and is not a recurrent layer."""
    if node.op in NATIVE_OPS or node.loop:
        return False
    return any(node.proto == source_node for source_node in source.graph.node)


def _blocking_node(model: Model, runtime_name: str, failure: Failure | None) -> Node | None:
    """The first node that the runtime cannot get past, found by bisection. A runtime's messages seldom name one.

    With a `failure`, each part of the model is run on the inputs that failed. Without one, it is only loaded.
    """
    if failure and not all(name in failure.inputs for name in model.inputs):
        return None
    nodes = [node for node in model.scope.live_nodes() if node.outputs[0].varies]

    def is_refused_up_to(last: Node) -> bool:
        """Whether the runtime fails to load, or to run on the failing inputs, the model cut off after `last`."""
        part = _cut_off_after(last, nodes, model)
        try:
            with Runtime(name=runtime_name) as runtime, runtime.load(part) as session:
                if failure:
                    session.run({name: failure.inputs[name] for name in model.inputs})
        except (Rejected, Crashed):
            return True
        return False

    first_refused = bisect.bisect_left(nodes, True, key=is_refused_up_to)
    return nodes[first_refused] if first_refused < len(nodes) else None


def _cut_off_after(last: Node, nodes: Sequence[Node], model: Model) -> Model:
    """The model up to and including one of its `nodes`. Each tensor that is still needed then becomes an output."""
    outputs = []
    for node in nodes:
        if node.position > last.position:
            continue
        for tensor in node.outputs:
            is_read_later = any(user.position > last.position for user in tensor.users)
            if is_read_later or tensor in model.scope.outputs:
                outputs.append(helper.make_tensor_value_info(tensor.name, tensor.dtype, None))
    return model.with_graph(Patch(model.scope).graph(outputs=outputs))


def fix_flags(model: Model, batch: int = _EXAMPLE_BATCH) -> str:
    """Example `--fix` flags for all inputs that have a dynamic size. Empty if none has, or if there is no `--fix`."""
    if not advice.can_be_given("fix"):
        return ""
    flags = []
    for name, value in model.inputs.items():
        sizes = declared_shape(value)
        if sizes is None or None not in sizes:
            continue
        example = [sizes[0] or batch]
        example += [size or _EXAMPLE_STEPS for size in sizes[1:]]
        flags.append(f"--fix {name}:{','.join(map(str, example))}")
    return " ".join(flags)
