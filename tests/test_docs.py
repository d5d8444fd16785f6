"""The manual's examples run, it names every option and field, and its links lead somewhere."""

import dataclasses
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import sized
from natives import FEATURES, UNITS, Sketch, packed, summed
from support import ROOT, assert_close, run

from maskfuse import report
from maskfuse.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    for model in re.findall(r"models/\S+\.onnx", example):
        Path(model).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / model, model)
    namespace = {}
    exec(example, namespace)
    assert namespace["result"].report.confirmed


def test_the_readme_shows_the_real_output(tmp_path, monkeypatch, capsys):
    pattern = r"maskfuse convert (\S+)\n```\n\n```text\n(.*?)```"
    ((model, shown),) = re.findall(pattern, (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path(model).parent.mkdir(parents=True)
    shutil.copy(ROOT / model, model)
    assert main(["convert", model]) == 0
    # The differences depend on the processor.
    difference = re.compile(r"\d\.\de[+-]\d+")
    printed = capsys.readouterr().out.replace(os.sep, "/")
    assert difference.sub("", printed) == difference.sub("", shown)


def classifier():
    """The recipe's, as PyTorch exports it."""
    g = Sketch()
    x = g("Gather", g.weights(5, FEATURES), g.input("tokens", ["batch", "steps"], onnx.TensorProto.INT64))
    y = g.swap(g.native(g.swap(x))[0])
    attended = g.sum(g("Mul", g("Softmax", g("MatMul", y, g.weights(UNITS, 1)), axis=1), y), 1)
    return g.model(g("Gemm", g("Add", attended, g("Gather", y, -1, axis=1)), g.weights(UNITS, 2)))


def waveform_to_waveform():
    g = Sketch()
    x = g("Unsqueeze", g.input("x", [4, 160]), [1])
    frames = g("Relu", g("Conv", x, g.weights(FEATURES, 1, 16), pads=[4, 4], strides=[8]))
    y, _ = g.native(g("Transpose", frames, perm=[2, 0, 1]), op="GRU", linear_before_reset=1)
    samples = g("ConvTranspose", g("Transpose", y, perm=[1, 2, 0]), g.weights(UNITS, 1, 16), pads=[4, 4], strides=[8])
    g("Squeeze", samples, [1])
    g.nodes[-1].output[0] = "y"
    return g.model("y")


@pytest.mark.thorough
def test_recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    windows = waveform_to_waveform()
    for name, model in {"old": summed(), "classifier": classifier(), "packed": packed(), "windows": windows}.items():
        onnx.save(model, f"{name}.onnx")
    onnx.save(sized.window(), "trained.onnx")
    namespace = {}
    for language, code in re.findall(
        r"```(\w+)\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text("utf-8"), re.DOTALL
    ):
        if language == "python":
            exec(code, namespace)
        elif language == "sh":
            assert [main(shlex.split(line)[1:]) for line in code.splitlines()] == [0] * code.count("\n")
    (whole,) = run(windows, {"x": namespace["signal"].repeat(4, axis=0)})
    assert_close([np.concatenate(namespace["pieces"], axis=1), namespace["waveform"]], [whole[:1, :148]] * 2)

    for name, sizes in {"one_row": (1, 12), "longer": (4, 30), "any_size": (2, 5)}.items():
        given = sized.feeds(*sizes)
        assert_close(run(onnx.load(f"{name}.onnx"), given), run(sized.window(*sizes), given))

    tokens = np.array([[3, 1, 4, 0, 0]], np.int64)
    want = run(classifier(), {"tokens": tokens[:, :3]})
    assert_close(run(onnx.load("masked.onnx"), {"tokens": tokens}), want)
    assert_close(run(onnx.load("with_lengths.onnx"), {"tokens": tokens, "lengths": np.array([3], np.int64)}), want)


@pytest.mark.parametrize("command", ["convert", "inspect", "check", "bench"])
def test_every_option_is_described(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flag = re.compile(r"--[a-z][a-z0-9-]*")
    usage = capsys.readouterr().out.partition("\n\n")[0]
    assert set(flag.findall(usage)) <= set(flag.findall((ROOT / "docs" / "cli.md").read_text("utf-8")))


def test_every_field_of_a_report_is_described():
    classes = [value for value in vars(report).values() if dataclasses.is_dataclass(value)]
    fields = {field.name for value in classes if value is not report.Result for field in dataclasses.fields(value)}
    assert fields and fields <= set(re.findall(r"`(\w+)`", (ROOT / "docs" / "api.md").read_text("utf-8")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
