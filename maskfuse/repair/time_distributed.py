"""Mends a `TimeDistributed` that Keras, from 3.14 on, has traced over the size of the batch in place of the steps."""

from __future__ import annotations

import functools

import numpy as np

from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.options import Options
from maskfuse.parity.compare import compare
from maskfuse.parity.inputs import padding
from maskfuse.parity.inputs.generator import Generator
from maskfuse.parity.inputs.values import NoInputs
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.prepare.slicing_loops import SlicingLoop, replace_loop, slicing_loops
from maskfuse.report import Parity
from maskfuse.runtime.session import Runtime


def over_the_batch(model: Model) -> list[SlicingLoop]:
    return [loop for loop in slicing_loops(model.scope) if loop.counts_the_batch]


def mended(model: Model, loops: list[SlicingLoop]) -> Model:
    patch = Patch(model.scope)
    for loop in loops:
        replace_loop(patch, loop, takes_all=True)
    return patch.applied_to(model)


def check(old: Model, new: Model, options: Options) -> Parity:
    """The old model is right where there are as many rows as steps."""
    generator, rng = Generator(old, options), np.random.default_rng(0)
    sizes = dict.fromkeys(generator.settled(size, size)[0] for size in (2, 7))
    choose_valid = functools.partial(padding.valid_steps, padding.BUSY)
    try:
        cases = [generator.case(padding.label(padding.BUSY), size, size, choose_valid, rng) for size in sizes]
    except NoInputs as error:
        return Parity("not_run", detail=str(error))
    with Runtime(options.provider) as runtime:
        runners = Runner(runtime, old, "the old model"), Runner(runtime, new, "the new model")
        return compare(*runners, cases, Tolerance.choose(options, old)).parity
