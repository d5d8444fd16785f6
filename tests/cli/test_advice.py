"""Each message that names a flag is followed, and must lead further."""

import re
import shlex

import numpy as np
import onnx
import pytest
from graphs import build, feeds_for
from natives import COUNTS, FEATURES, Sketch, summed
from samples import WIDE, unmasked
from support import ROOT

from maskfuse.cli import main

FIX = "--fix x:1,5,3 --fix mask:1,5"


def mask_of_numbers():
    source = build(masking="blend")
    source.graph.input[1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    graph = next(node for node in source.graph.node if node.op_type == "Loop").attribute[0].g
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1), "one"))
    for node in (node for node in graph.node if node.op_type == "Not"):
        node.CopyFrom(onnx.helper.make_node("Sub", ["one", *node.input], node.output))
    return source


def summed_numbers():
    g = Sketch()
    x, mask = g.input("x", ["batch", "steps", FEATURES]), g.input("mask", ["batch", "steps"])
    return g.model(g.native(g.swap(x), COUNTS["floats"](g, mask))[0])


def traced():
    source = build(form="unrolled", steps=5)
    for value in source.graph.input:
        value.type.tensor_type.shape.dim[1].dim_param = "steps"
    return source


def shapeless():
    source = build()
    source.graph.input[1].type.tensor_type.ClearField("shape")
    return source


def odd_steps():
    """It takes only multiples of 37 steps, though it declares any number."""
    source = build()
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.array([0, 37, -1]), "sizes"))
    source.graph.node.append(onnx.helper.make_node("Reshape", [source.graph.output[0].name, "sizes"], ["odd"]))
    source.graph.output[0].name = "odd"
    return source


def cudnn():
    return onnx.load(ROOT / "models" / "keras3" / "cudnn_gru.onnx")


def swish():
    return build(activation="swish")


# A model, its flags, the advice that they get, and the flags that follow it. Without those, it is typed as it stands.
ADVICE = [
    (lambda: build(**WIDE), "", "--target cpu", None),
    (swish, "", "--target cpu", None),
    (swish, "--target portable", "with --fix", FIX),
    (swish, "--target cuda", "with --fix", FIX),
    (build, "--target unrolled", r"--fix x:\S+ --fix mask:\S+", None),
    (lambda: build(cell="gru_before"), "", "--target portable with --fix", f"--target portable {FIX}"),
    (lambda: build(cell="gru_before"), "--target portable", "with --fix", FIX),
    (lambda: build(cell="gru_before"), "--target cuda", "with --fix", FIX),
    (lambda: build(gate="softsign", outputs=("cell",)), "--target portable", "with --fix", FIX),
    (traced, "", "with --fix", FIX),
    (mask_of_numbers, "", "--assume-binary mask", None),
    (summed, "", "--repair", None),
    (summed, "--stream", "--repair", None),
    (summed_numbers, "", "--assume-binary mask --repair", None),
    (lambda: unmasked("lengths"), "", "--add-mask lengths", None),
    (cudnn, "--no-check", "--traced-on nvidia", None),
    (shapeless, "", "pass --shape or --inputs", "--shape mask:2,5 --shape x:2,5,3"),
    (odd_steps, "", "pass --inputs or --shape", "--shape mask:2,37 --shape x:2,37,3"),
    (odd_steps, "", "pass --inputs or --shape", "--inputs given.npz"),
    (lambda: build(steps=37), "--target portable --tune", "--inputs tunes", "--inputs given.npz"),
]


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("maskfuse.pipeline.tune._SECONDS_EACH", 0.0)
    np.savez("given.npz", **feeds_for(build(), 2, 37))

    def run(command):
        status = main(shlex.split(command))
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(("make", "flags", "advice", "then"), ADVICE, ids=[f"{row[1]} {row[2]}" for row in ADVICE])
@pytest.mark.quick(" --target cpu0", " --repair", " --add-mask lengths")
def test_following_it_ends_it(make, flags, advice, then, call):
    onnx.save(make(), "a.onnx")
    found = re.search(advice, call(f"convert a.onnx {flags}")[1])
    assert found
    assert not set(re.findall(r"--[\w-]+", found[0])) & set(flags.split())
    status, text = call(f"convert a.onnx {flags} {then or found[0]} --strict")
    assert status == 0 and not re.search(advice, text), text


def quantised_steps():
    source = build()
    step = next(node for node in source.graph.node if node.op_type == "Loop").attribute[0].g
    step.node.append(onnx.helper.make_node("DynamicQuantizeLinear", [step.output[1].name], ["q", "scale", "zero"]))
    return source


ONLY_THE_BATCH = "--fix x:1,-1,3 --fix mask:1,-1"
# A model, flags that do not end its trouble, the flag among them that is advised without them, and what is said now.
GIVEN = [
    (swish, f"--target portable {ONLY_THE_BATCH}", "--fix", "give other sizes, which pin the number of steps"),
    (swish, f"--target cuda {ONLY_THE_BATCH}", "--fix", "give other sizes, which pin the number of steps"),
    (swish, "--target portable --fix x:1,3000,3", "--fix", "up to 2048"),
    (build, "--target unrolled --fix x:1,3000,3", "--fix", "it has 3000; use fewer"),
    (traced, ONLY_THE_BATCH, "--fix", "give other sizes, which pin the axis"),
    (lambda: build(cell="gru_before"), ONLY_THE_BATCH, "--fix", "--target portable on a fixed number of steps"),
    (lambda: build(gate="softsign", outputs=("cell",)), f"--target portable {ONLY_THE_BATCH}", "--fix", "other sizes"),
    (summed_numbers, "--repair", "--repair", "pass --assume-binary mask"),
    (quantised_steps, "--int8 --no-check", "--int8", "the step is quantised"),
    (odd_steps, "--inputs short.npz", "--inputs", "pass other inputs"),
    (odd_steps, "--shape x:2,5,3 --shape mask:2,5", "--shape", "pass other shapes"),
]


@pytest.mark.parametrize(("make", "flags", "flag", "instead"), GIVEN, ids=[f"{row[1]} {row[3]}" for row in GIVEN])
@pytest.mark.quick("--target unrolled --fix x:1,3000,3 it has 3000; use fewer", "--inputs short.npz pass other inputs")
def test_what_was_given_is_not_advised(make, flags, flag, instead, call):
    onnx.save(make(), "a.onnx")
    np.savez("short.npz", **feeds_for(build(), 2, 5))
    _, text = call(f"convert a.onnx {flags}")
    assert instead in text and flag not in text, text


def test_the_tolerance_that_would_have_passed(call):
    onnx.save(build(), "a.onnx")
    onnx.save(build(scale=0.5001), "b.onnx")
    status, text = call("check a.onnx b.onnx")
    assert status == 1 and call(f"check a.onnx b.onnx {re.search(r'--atol [^ ]+', text)[0]}")[0] == 0


@pytest.mark.thorough
def test_bench_ends_with_the_command_for_the_fastest(call):
    onnx.save(build(**WIDE), "a b.onnx")
    status, text = call("bench 'a b.onnx' --batch 1 --seconds 0")
    assert status == 0 and all(target in text for target in ("generic", "cpu", "portable"))
    program, command = text.splitlines()[-1].split(" ", 1)
    assert program == "maskfuse" and call(f"{command} --strict")[0] == 0
