"""The ways in which exporters write a recurrent layer. Each module offers a search for every place where one may be."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from maskfuse.graph.view import Scope
from maskfuse.match.forms import cudnn, loop, native, tensorflow, unrolled
from maskfuse.match.search import Search

FORMS: tuple[Callable[[Scope], Iterable[Search]], ...] = (
    loop.searches,
    cudnn.searches,
    unrolled.searches,
    native.searches,
    tensorflow.searches,
)
