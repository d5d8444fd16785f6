"""`--add-mask` together with `--stream`, and without its check."""

import numpy as np
import pytest
from natives import FEATURES, Sketch
from onnx import TensorProto
from stream_runs import in_chunks, run

import maskfuse
from maskfuse.errors import UncheckedError


def model_of(head, batch="batch"):
    g = Sketch()
    x = g.input("x", [batch, "steps", FEATURES])
    g.input("mask", [batch, "steps"], TensorProto.BOOL)
    y, _ = g.native(g.swap(x), op="GRU")
    return g.model(head(g, g.swap(y)))


def test_a_mask_of_booleans_is_fed_in_chunks():
    source = model_of(lambda g, y: y)
    result = maskfuse.fuse(source, add_mask="mask", stream=True, check=False)
    valid = np.arange(9) % 3 != 1
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 9, FEATURES)).astype("f"), "mask": np.tile(valid, (2, 1))}
    (want,) = run(source, {name: values[:, valid] for name, values in feeds.items()})
    got = in_chunks(result, feeds, rows=2)[source.graph.output[0].name]
    np.testing.assert_allclose(got[:, valid], want, atol=1e-5)


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        (lambda g, y: g("ReduceMean", y, axes=[1]), "the ReduceMean node .* reduces all the steps to one$"),
        (lambda g, y: g("Gather", y, -1, axis=1), "with --add-mask: its last step"),
    ],
)
def test_the_error_names_only_nodes_of_the_source(head, reason):
    with pytest.raises(maskfuse.MaskfuseError, match=reason) as raised:
        maskfuse.fuse(model_of(head), add_mask="mask", stream=True, check=False)
    assert "maskfuse/" not in str(raised.value)


def first_row_only(g, y):
    return g("Compress", g("ReduceMax", y, axes=[1]), np.array([True]), axis=0)


def test_an_unknown_node_over_several_rows_needs_the_check():
    with pytest.raises(UncheckedError, match=r"only the check can show that the Compress node .* keeps the rows"):
        maskfuse.fuse(model_of(first_row_only), add_mask="mask", check=False)
    assert not maskfuse.inspect(model_of(first_row_only), add_mask="mask").obstacles
    assert maskfuse.fuse(model_of(first_row_only, batch=1), add_mask="mask", check=False).report.masked
