"""One attempt to match a layer, and the three ways in which it can come to nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from maskfuse.graph.view import Node, NotKnown, Scope
from maskfuse.ir.recurrence import Form, Kept, Recurrence
from maskfuse.ir.refusal import Refusal, internal_fault

Finding = Recurrence | Kept


@dataclass(frozen=True)
class Search:
    """A place where a layer may be. `attempt` gives the layers at the node, or raises a Refusal."""

    form: Form
    node: Node
    attempt: Callable[[], Iterable[Finding]]

    def run(self) -> list[Finding]:
        """Makes the attempt. A refusal, an invalid node and a fault in maskfuse each keep only this one layer."""
        try:
            with np.errstate(all="ignore"):
                return list(self.attempt())
        except Refusal as refusal:
            reason = self._malformed() or refusal
        except NotKnown as error:
            reason = self._malformed() or Refusal("shape", str(error))
        except Exception as error:
            reason = self._malformed() or internal_fault(error)
        return [Kept(self.form, self.node, reason)]

    def _malformed(self) -> Refusal | None:
        """A refusal that names the first invalid node among the layer's node and those in its bodies, if any."""
        nodes = [self.node]
        for body in self.node.bodies.values():
            nodes.extend(body.all_nodes())
        for node in nodes:
            if node.defect:
                return Refusal("malformed", f"{node.mention} {node.defect}")
        return None


def is_loop_body(scope: Scope) -> bool:
    """Whether a graph is the body of a Loop or Scan, whose own search covers the nodes in it."""
    if scope.parent is None:
        return False
    return any(node.loop and node.loop.body is scope for node in scope.parent.nodes)
