"""One attempt to match a layer, and the three ways in which it can come to nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from maskfuse.graph.view import Node, NotKnown
from maskfuse.ir.recurrence import Form, Kept, Recurrence
from maskfuse.ir.refusal import Refusal, internal_fault

Finding = Recurrence | Kept


@dataclass(frozen=True)
class Search:
    """`attempt` gives the layers at a node, or raises a Refusal."""

    form: Form
    node: Node
    attempt: Callable[[], Iterable[Finding]]

    def run(self) -> list[Finding]:
        """A refusal, an invalid node and a fault of ours each keep this one layer, and the others go on."""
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
        for node in self._nodes():
            if node.defect:
                return Refusal("malformed", f"{node.mention} {node.defect}")
        return None

    def _nodes(self) -> Iterator[Node]:
        yield self.node
        for body in self.node.bodies.values():
            yield from body.all_nodes()
