"""Compares a model in the user's runtime with a reference in ONNX Runtime, and says what to try if that fails."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from onnx import helper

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
from maskfuse.report import Comparison
from maskfuse.runtime import REFERENCE, RUNTIMES
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime

# What the suggested `--fix` puts for a dynamic first axis, and for any other.
_EXAMPLE_BATCH, _EXAMPLE_STEPS = 1, 50
_AT_DEFAULTS = "at its default precision"
# Each target's graphs load in more runtimes than those of the one before it.
_NEXT_TARGET = {"portable": "unrolled", "unrolled": None}


@contextlib.contextmanager
def runtimes_for(options: Options) -> Iterator[tuple[Runtime, Runtime]]:
    """Where to run the reference, and where the candidate. They are one unless the user named another runtime."""
    with Runtime(options.provider) as own, contextlib.ExitStack() as stack:
        yield own, own if options.runtime == REFERENCE else stack.enter_context(Runtime(name=options.runtime))


def compare_as_deployed(
    reference: Runner, candidate: Runner, cases: Sequence[Case], tolerance: Tolerance, announce: Announce
) -> Comparison:
    """A runtime that trades digits for speed unless it is told not to is run both ways."""
    result = compare(reference, candidate, cases, tolerance, announce)
    if not result.passed or not RUNTIMES[candidate.runtime.name].rounds_by_default:
        return result
    with Runtime(exact=False, name=candidate.runtime.name) as runtime:
        coarse = dataclasses.replace(tolerance, is_coarse=True)
        parity = compare(reference, dataclasses.replace(candidate, runtime=runtime), cases, coarse, announce).parity
    if parity.status != "failed":
        return result
    return dataclasses.replace(result, parity=dataclasses.replace(parity, detail=f"{_AT_DEFAULTS}, {parity.detail}"))


def with_advice(result: Comparison, model: Model, options: Options, source: Model | None = None) -> Comparison:
    """Says which runtime a check was for, and what to try if the model failed in it. `source` is what was converted."""
    result, detail = dataclasses.replace(result, runtime=options.runtime), result.parity.detail or ""
    if options.runtime == REFERENCE or result.parity.status != "failed":
        return result
    is_refusal = result.parity.max_difference is None
    node = _blocking_node(model, options.runtime, result) if is_refusal else None
    remedies = [f"fix the input sizes ({flags})"] if (flags := fix_flags(model)) else []
    target = _NEXT_TARGET.get(options.target_name if source else "", "portable")
    is_recurrent = node and (node.op in NATIVE_OPS or node.loop)
    is_theirs = node and source and not is_recurrent and any(node.proto == each for each in source.graph.node)
    if detail.startswith(_AT_DEFAULTS):
        remedies = ["run it in float32"]
    elif target and not is_theirs:
        remedies.append(f"convert with --target {target}" + " as well" * (bool(flags) and target == "unrolled"))
    elif not remedies:
        remedies = ["take that node out of the model, which no target changes" if is_theirs else "use another runtime"]
    where = f" It stops at {node.mention}." if node else ""
    detail = f"in {RUNTIMES[options.runtime].title}, {detail.rstrip('.')}.{where} To try: {'; or '.join(remedies)}"
    return dataclasses.replace(result, parity=dataclasses.replace(result.parity, detail=detail))


def _blocking_node(model: Model, runtime_name: str, result: Comparison) -> Node | None:
    """The first node that the runtime cannot get past. Its own messages seldom name one."""
    scope = model.scope
    nodes = [node for node in scope.live_nodes() if node.outputs[0].varies]

    def is_refused(last: Node) -> bool:
        made = (tensor for node in nodes if node.position <= last.position for tensor in node.outputs)
        ends = [t for t in made if t in scope.outputs or any(user.position > last.position for user in t.users)]
        graph = Patch(scope).graph(outputs=[helper.make_tensor_value_info(t.name, t.dtype, None) for t in ends])
        try:
            with Runtime(name=runtime_name) as runtime, runtime.load(model.with_graph(graph)) as session:
                if result.failure:
                    session.run({name: result.failure.inputs[name] for name in model.inputs})
        except (Rejected, Crashed):
            return True
        return False

    if result.failure and not model.inputs.keys() <= result.failure.inputs.keys():
        return None
    return next(iter(nodes[bisect.bisect_left(nodes, True, key=is_refused) :]), None)


def fix_flags(model: Model, batch: int = _EXAMPLE_BATCH) -> str:
    flags = []
    for name, value in model.inputs.items():
        if None in (sizes := declared_shape(value) or []):
            example = [size or (_EXAMPLE_STEPS if axis else batch) for axis, size in enumerate(sizes)]
            flags.append(f"--fix {name}:{','.join(map(str, example))}")
    return " ".join(flags)
