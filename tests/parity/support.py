"""Small models without a recurrent layer, on which the check is tried."""

import numpy as np
from graphs import Graph, Spec
from onnx import TensorProto
from samples import model_of, value

from maskfuse.graph.analyse import analyse

IDS = value("ids", ["batch", "steps"], TensorProto.INT64)


RNG = np.random.default_rng(0)


TABLE, DENSE = RNG.normal(size=(10000, 4)), RNG.normal(size=(4, 500))


def size(g, tensor, axis):
    return g("Gather", g("Shape", tensor), axis)


def count(g, axis):
    return g("Range", 0, size(g, "ids", axis), 1)


def pooled(change=lambda g, mask: mask, head=lambda g, y: [y]):
    """The mean embedding under a mask, and whatever `head` makes of it."""
    g = Graph(Spec())
    mask = change(g, g("Not", g("Equal", "ids", 0)))
    kept = g("Where", g("Unsqueeze", mask, [2]), g("Gather", TABLE, "ids"), 0.0)
    outputs = head(g, g("ReduceMean", kept, axes=[1], keepdims=0))
    model = model_of(g, [IDS], [])
    tensors = analyse(model).tensors
    model.graph.output.extend(value(name, None, tensors[name].dtype) for name in outputs)
    return model


def features(*inputs, compute):
    g = Graph(Spec())
    return model_of(g, [value("x", ["batch", "steps", 3]), *inputs], [value(compute(g), None)])
