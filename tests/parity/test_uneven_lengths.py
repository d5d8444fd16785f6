"""The check gives unequal lengths to axes that nothing proves equal, and a result that refuses them fails."""

import numpy as np
import pytest
from graphs import build
from natives import FEATURES, INT32, Sketch
from onnx import TensorProto
from support import BOTH, TARGETS, cases_for

import maskfuse
from maskfuse.graph.model import Model
from maskfuse.lower import masked
from maskfuse.options import Options
from maskfuse.parity.compare import compare
from maskfuse.parity.feeding import Chunking
from maskfuse.parity.runners import Runner
from maskfuse.parity.streams import compare_in_chunks
from maskfuse.parity.tolerance import Tolerance
from maskfuse.runtime.session import Runtime
from parity.support import size


def numbered_apart(model):
    """As tf2onnx names dynamic axes."""
    dims = [dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim if dim.dim_param]
    for number, dim in enumerate(dims):
        dim.dim_param = f"unk__{number}"
    return model


def passing_on(**shapes):
    g = Sketch()
    return g.model(*(g("Neg", g.input(name, shape)) for name, shape in shapes.items()))


def orders(model, first, second):
    """The signs of the difference between two axes, over the uneven cases."""
    cases = [case for case in cases_for(model, Options()) if case.uneven]
    sizes = [[case.feeds[name].shape[axis] for name, axis in (first, second)] for case in cases]
    return {int(np.sign(a - b)) for a, b in sizes}


@pytest.mark.parametrize(
    ("a", "b", "axes"),
    [
        (["n", "t", 3], ["n", "u", 3], (1, 1)),
        (["t", "n", 3], ["u", "n", 3], (0, 0)),
        (["n", 3, "t"], ["n", "u", 3], (2, 1)),
        (["n", 2, "f", "t"], ["n", 2, "f", "u"], (3, 3)),
        ([None, None, 3], [None, None, 3], (1, 1)),
        (["?", 5, 3], ["?", 5, 3], (0, 0)),
        (["n", 10, 3], ["n", "u", 3], (1, 1)),
        (["n", "t", 3], ["m"], (0, 0)),
    ],
    ids=str,
)
def test_each_axis_is_both_shorter_and_longer(a, b, axes):
    assert orders(passing_on(a=a, b=b), ("a", axes[0]), ("b", axes[1])) >= {-1, 1}


def test_two_axes_of_one_input_differ():
    assert orders(passing_on(a=["n", "h", "w"]), ("a", 1), ("a", 2)) == {-1, 1}


def test_axes_of_one_name_stay_equal():
    assert orders(passing_on(a=["n", "t", 3], b=["n", "t", 3], c=["n", "u", 3]), ("a", 1), ("b", 1)) == {0}
    assert not any(case.uneven for case in cases_for(build(), Options()))


def test_a_time_major_mask_goes_with_its_sequence():
    g = Sketch()
    y, _ = g.native(g.input("x", ["steps", "batch", FEATURES]))
    g.input("mask", ["steps", "batch"], TensorProto.BOOL)
    for case in cases_for(g.model(y), Options()):
        assert case.feeds["mask"].shape == case.feeds["x"].shape[:2] == (case.steps, case.batch)


def test_a_sequence_changes_together_with_its_mask(check):
    def model(cuts_to_the_first):
        g = Sketch()
        for name in ("a", "b", "b_weights", "a_weights"):
            g.input(name, ["batch", f"{name}_steps", 3])
        second = g("Mul", "b", "b_weights")
        if cuts_to_the_first:
            second = g("Slice", second, [0], size(g, "a", [1]), [1])
        return g.model(g("Mul", "a", "a_weights"), second)

    assert check(model(False), model(False)).passed
    assert check(model(False), model(True)).parity.status == "failed"


def test_lengths_reach_the_end_of_their_own_sequence(check):
    def model(clips_to_the_first):
        g = Sketch()
        a, b = (g.input(name, [f"{name}_steps", "batch", FEATURES]) for name in "ab")
        b_lengths, a_lengths = (g.input(name, ["batch"], INT32) for name in ("b_lengths", "a_lengths"))
        limit = g("Cast", size(g, a if clips_to_the_first else b, [0]), to=INT32)
        second = g.native(b, g("Min", b_lengths, limit))[0]
        return g.model(g.native(a, a_lengths)[0], second)

    assert check(model(False), model(True)).parity.status == "failed"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.quick("generic")
def test_a_longer_mask_is_refused_on_purpose_by_a_bidirectional_layer_alone(target):
    one_way = maskfuse.fuse(numbered_apart(build(given_state=True)), target=target).report
    assert (one_way.confirmed, one_way.warnings) == (True, ())
    source = numbered_apart(build(directions=BOTH))
    result = maskfuse.fuse(source, target=target)
    assert result.report.confirmed
    assert "must be as long as its data" in result.report.warnings[0]
    assert maskfuse.check(source, result.model).passed


def test_a_rewrite_alone_is_checked_with_a_longer_mask(monkeypatch):
    valid_steps = masked.valid_steps

    def demanding_equal_lengths(builder, block, mask):
        return builder.op("And", mask.tensor.name, valid_steps(builder, block, mask))

    monkeypatch.setattr(masked, "valid_steps", demanding_equal_lengths)
    with pytest.raises(maskfuse.ParityError, match=r"for layer .* takes fewer shapes"):
        maskfuse.fuse(numbered_apart(build()))


def test_a_stream_that_joins_two_sequences_fails():
    def model(joins):
        g = Sketch()
        a, b = g.input("a", ["batch", "t", 3]), g.input("b", ["batch", "u", 3])
        return Model.of(g.model(g("Neg", a), g("Add", b, g("Mul", a, 0.0)) if joins else g("Identity", b)))

    cases = cases_for(model(False).whole(), Options())
    chunking = Chunking(states=[], time_axes={"a": 1, "b": 1})
    assert compare_in_chunks(model(False), model(False), chunking, cases, Options()).passed
    assert compare_in_chunks(model(False), model(True), chunking, cases, Options()).parity.status == "failed"


def test_the_check_goes_on_after_the_source_crashes_on_an_uneven_case():
    class Fragile(Runner):
        def outputs_for(self, session, case, like):
            if case is uneven:
                self.runtime._child._process.kill()
            return super().outputs_for(session, case, like)

    source = passing_on(a=["n", "t", 3], b=["n", "u", 3])
    cases = cases_for(source, Options())
    uneven = next(case for case in cases if case.uneven)
    with Runtime() as runtime:
        runners = Fragile(runtime, Model.of(source), "A"), Runner(runtime, Model.of(source), "B")
        assert compare(*runners, [uneven, cases[0]], Tolerance()).passed
