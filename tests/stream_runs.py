"""Runs a streamed model in chunks, beside its source in one run. It shares no code with maskfuse."""

import itertools
import json

import numpy as np
import onnx
import onnxruntime


def session(model, is_optimised):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not is_optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run(source, feeds):
    """Without ONNX Runtime's optimiser, which crashes on some valid graphs."""
    return session(source, is_optimised=False).run(None, feeds)


def axes_named(values, name):
    """For each input or output that has an axis of this name: that axis."""
    axes = {}
    for value in values:
        names = [dim.dim_param for dim in value.type.tensor_type.shape.dim]
        if name in names:
            axes[value.name] = names.index(name)
    return axes


def output_time_axes(result):
    """The axis of time of each output that has one, as the model's metadata says."""
    metadata = {entry.key: entry.value for entry in result.model.metadata_props}
    return json.loads(metadata["maskfuse.stream"])["output_time_axes"]


def in_chunks(result, feeds, rows, sizes=(1, 2, 1, 3)):
    """Runs a streamed model as its interface tells a user to. Gives the outputs by name, joined along their steps."""
    graph = result.model.graph
    # The optimiser crashes on a Transpose before a MatMul in float16, which a source may bring along.
    loaded = session(result.model, is_optimised=feeds["x"].dtype != np.float16)
    names = [value.name for value in graph.output]
    time_axes = axes_named([*graph.input, *graph.output], "steps")
    lengths = {feeds[name].shape[axis] for name, axis in time_axes.items() if name in feeds}
    assert len(lengths) == 1, "sequences of unequal length are cut into the same chunks"
    hop = result.report.hop
    steps = lengths.pop() // hop * hop

    feeds = dict(feeds)
    for value in graph.input:
        if value.name not in feeds:
            declared = value.type.tensor_type
            shape = [dim.dim_value or rows for dim in declared.shape.dim]
            feeds[value.name] = np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))

    chunks = []
    start = 0
    for size in itertools.cycle(sizes):
        end = min(start + size * hop, steps)
        chunk = dict(feeds)
        for name in time_axes.keys() & feeds.keys():
            chunk[name] = feeds[name].take(range(start, end), time_axes[name])
        if "input 'lengths' now counts the steps within each chunk" in result.report.warnings:
            chunk["lengths"] = np.clip(feeds["lengths"] - start, 0, end - start)
        chunks.append(dict(zip(names, loaded.run(None, chunk), strict=True)))
        for name in result.report.states:
            feeds[name] = chunks[-1][f"{name}_out"]
        start = end
        if start == steps:
            break

    joined = chunks[-1]
    for name, axis in output_time_axes(result).items():
        all_steps = np.concatenate([chunk[name] for chunk in chunks], axis)
        joined[name] = np.split(all_steps, [result.report.delays[name]], axis)[1]
    return joined


def assert_right(g, result):
    """Where the streamed model takes any batch, it gets the rows of two runs of the source at once."""
    source = g.model()
    graph = result.model.graph
    onnx.checker.check_model(result.model, full_check=True)
    batch_axes = axes_named([*graph.input, *graph.output], "batch")
    feeds = g.feeds()
    names = [name for name, _ in g.outputs]
    want = dict(zip(names, run(source, feeds), strict=True))
    rows = g.rows
    # An input that keeps the source's name for its batch would have to grow as well.
    if all(name in batch_axes for name in ["x", *names]) and not axes_named(graph.input, "n"):
        rows *= 2
        more = feeds | {name: values for name, values in g.feeds().items() if name in batch_axes}
        for name, values in zip(names, run(source, more), strict=True):
            want[name] = np.concatenate([want[name], values], batch_axes[name])
        for name in batch_axes.keys() & feeds.keys():
            feeds[name] = np.concatenate([feeds[name], more[name]], batch_axes[name])
    got = in_chunks(result, feeds, rows)
    tolerance = 5e-2 if g.spec.dtype == np.float16 else 1e-4
    for name, axis in output_time_axes(result).items():
        # The steps that are late, or that come from padding at the end, are still to come.
        if name in want:
            want[name] = np.split(want[name], [got[name].shape[axis]], axis)[0]
    for name in names:
        assert got[name].shape == want[name].shape
        np.testing.assert_allclose(got[name], want[name], rtol=tolerance, atol=tolerance)
