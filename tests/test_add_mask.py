"""`add_mask=`. What is right comes from running the source on each row's valid steps alone."""

import numpy as np
import pytest
from graphs import feeds_for
from natives import FEATURES, INT64, UNITS, Sketch, with_lengths
from onnx import TensorProto
from support import TARGETS, assert_close, run, said, session

import maskfuse

pytestmark = pytest.mark.usefixtures("warm_runtime")


def unmasked(extra=None, head=lambda g, y: y, op="LSTM", direction="bidirectional", ids=False, sizes=None):
    g = Sketch()
    x = g.embedded()[0] if ids else g.swap(g.input("x", [*(sizes or ["batch", "steps"]), FEATURES]))
    if extra:
        g.input(extra, *((["batch"], INT64) if extra == "lengths" else (["batch", "steps"], TensorProto.BOOL)))
    y, _ = g.native(x, op=op, direction=direction)
    y, finals = g.native(y, op=op, direction=direction, width=UNITS * (1 + (direction == "bidirectional")))
    return g.model(head(g, g.swap(y)), *finals)


def assert_masked(source, name, **options):
    result = maskfuse.fuse(source, add_mask=name, **options)
    feeds, old = feeds_for(result.model), session(source)
    valid = feeds["x"] != 0 if name == "x" else feeds[name] if name == "mask" else np.arange(6) < feeds[name][:, None]
    sequence, *finals = run(result.model, feeds)
    assert not sequence[~valid].any()
    for row in np.flatnonzero(valid.any(axis=1)):
        alone = {v.name: feeds[v.name][[row]] for v in source.graph.input}
        alone = {key: array[:, valid[row]] if array.ndim > 1 else array for key, array in alone.items()}
        assert_close([sequence[[row]][:, valid[row]], *(final[:, [row]] for final in finals)], old.run(None, alone))
    return result.report


@pytest.mark.parametrize(
    ("source", "name"),
    [({"extra": "lengths"}, "lengths"), ({"extra": "mask"}, "mask"), ({"ids": True}, "x"), ({}, "lengths")],
    ids=["lengths", "booleans", "ids", "a new input"],
)
def test_each_kind_of_input(source, name):
    report = assert_masked(unmasked(**source), name)
    assert report.confirmed and len(report.masked) == 2 and "padding" not in said(report)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("op", "direction"), [("GRU", "forward"), ("RNN", "reverse")])
def test_cells_and_targets(op, direction, target):
    assert_masked(unmasked("mask", op=op, direction=direction), "mask", target=target, check=False)


def test_fixed_sizes_are_confirmed():
    """The reverse direction must be fed a row's valid steps alone, though the model takes no other length."""
    assert maskfuse.fuse(unmasked(sizes=(3, 6)), add_mask="lengths").report.confirmed


def test_what_still_reads_the_padding_is_named():
    source = unmasked("lengths", head=lambda g, y: g("ReduceMax", y, axes=[1]))
    report = maskfuse.fuse(source, add_mask="lengths").report
    assert report.confirmed and "the ReduceMax node" in said(report)


def test_the_check_sees_a_mask_that_is_turned_round(monkeypatch):
    from maskfuse.repair import add_mask

    write = add_mask.write_masked

    def turned(patch, layers):
        flipped = {k: (v._replace(name=patch.builder.flip(*v)), emit) for k, (v, emit) in layers.items()}
        write(patch, flipped)

    monkeypatch.setattr(add_mask, "write_masked", turned)
    with pytest.raises(maskfuse.ParityError, match="valid steps alone"):
        maskfuse.fuse(unmasked("lengths"), add_mask="lengths")


@pytest.mark.parametrize(
    ("make", "name", "reason"),
    [
        (unmasked, "x", "must hold lengths"),
        (unmasked, "t3", "a name that it does not use"),
        (with_lengths, "lengths", "has a mask or lengths already"),
        (lambda: (g := Sketch()).model(g("Relu", g.input("x", [1, 2, 3]))), "lengths", "no recurrent layer"),
    ],
)
def test_refusals(make, name, reason):
    with pytest.raises(maskfuse.MaskfuseError, match=reason):
        maskfuse.fuse(make(), add_mask=name)
