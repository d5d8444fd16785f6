"""The plan for a model, before anything is written."""

from maskfuse.graph.model import Model
from maskfuse.options import Options
from maskfuse.prepare.driver import prepare


def planned(model, target="generic"):
    return prepare(Model.of(model), Options(target=target))


def only_block(model, target="generic"):
    (block,) = planned(model, target).blocks
    return block
