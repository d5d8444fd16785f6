"""Seeded random layers in every spelling, against the graph that they were fused from."""

import dataclasses
import random

import pytest
from graphs import build, feeds_for, with_stale_sizes
from samples import random_spec
from support import BOTH, CONTROL, NATIVE, TARGETS, assert_close, assert_same, fuse_all, ops, run, written_as

import maskfuse
from maskfuse.targets.cpu import LANES, LEAN_LOOP, Way


@pytest.mark.parametrize("seed", range(300))
@pytest.mark.quick("0", "1", "2", "3", "4", "5", "6", "7", "8", "9")
def test_random_layer_is_fused_exactly(seed):
    spec, target = random_spec(seed), TARGETS[seed % 4]
    source = build(spec)
    if target in ("portable", "cuda") and spec.form == "unrolled" and spec.product == "hoisted":
        target = "generic"  # the source may be the plain steps that portable would write
    fused = fuse_all(source, target=target)
    if target in ("generic", "cuda"):
        assert not ops(fused, CONTROL) and not (ops(fused, NATIVE) and ops(fused, {"Tanh", "Sigmoid"}))
        assert len(ops(fused, NATIVE)) <= spec.layers * len(spec.directions)
    assert_same(fused, source)
    assert maskfuse.fuse(fused, check=False, target=target).model == fused


@pytest.mark.parametrize("seed", range(320, 350))
@pytest.mark.quick("320", "321")
def test_random_layer_in_every_way_of_the_cpu_target(seed):
    source = build(random_spec(seed))
    for way in Way(LANES, lanes=3), Way(LEAN_LOOP):
        assert_same(written_as(source, way), source, sizes=[(7, 6), (1, 1), (23, 11)])


@pytest.mark.parametrize("seed", range(350, 380))
@pytest.mark.quick("350", "351")
def test_random_layer_as_plain_steps(seed):
    source = build(dataclasses.replace(random_spec(seed), steps=1 + seed % 4, form="loop"))
    fused = fuse_all(source, target="unrolled")
    assert not ops(fused, CONTROL | NATIVE)
    assert_same(fused, source)


@pytest.mark.parametrize("seed", range(300, 320))
@pytest.mark.quick("300")
def test_random_layer_is_confirmed(seed):
    assert maskfuse.fuse(build(random_spec(seed))).report.confirmed


@pytest.mark.parametrize("seed", range(400, 460))
@pytest.mark.quick("400", "401", "402")
def test_random_work_on_each_steps_input_with_sizes_that_are_all_equal(seed):
    rng = random.Random(-seed)
    size, in_step = rng.choice([2, 3, 4]), rng.choice(["centred", "centred", "differences", "row", "column"])
    centre = rng.choice([0.3, 7.0, 300.0, 5e4]) if in_step in ("centred", "differences") else 0.0
    sizes = dict.fromkeys(["batch", "steps", "features", "units"], size)
    spec = dataclasses.replace(random_spec(seed), in_step=in_step, centre=centre, vocabulary=0, **sizes)
    source = build(dataclasses.replace(spec, product="split") if spec.product == "hoisted" else spec)
    result = maskfuse.fuse(source, check=False, target=TARGETS[seed % 4])
    feeds = feeds_for(source, seed=seed, centre=centre)
    assert_close(run(result.model, feeds), run(source, feeds))
    kept = {layer.reason_code for layer in result.report.layers if layer.status == "kept"}
    # A factor for each row mixes the rows, and is not taken out of the steps of every spelling.
    if in_step != "column" or spec.form != "unrolled":
        assert kept == ({"weights"} if in_step == "column" else set())


@pytest.mark.parametrize("seed", range(460, 500))
@pytest.mark.quick("460", "461")
def test_random_layer_under_stale_declarations_and_a_longer_mask(seed):
    rng = random.Random(-seed)
    way, masking = rng.choice(BOTH), rng.choice(["where", "blend", "inverted"])
    changes = {"batch": None, "steps": None, "vocabulary": 0, "form": "loop", "directions": (way,), "masking": masking}
    honest = build(dataclasses.replace(random_spec(seed), **changes))
    stale = with_stale_sizes(honest, batch=rng.choice([1, 7]), steps=rng.choice([1, 3, 200]))
    fused = fuse_all(stale, target=TARGETS[seed % 4])
    for steps in (1, 5):
        feeds = feeds_for(honest, steps=steps + rng.choice([0, 3]), seed=seed)
        feeds["x"] = feeds["x"][:, :steps]
        assert_close(run(fused, feeds), run(honest, feeds))
