"""The manual's Python examples run, and its links lead somewhere."""

import re
import shlex

import numpy as np
import onnx
import pytest
from graphs import build
from natives import packed, summed
from support import ROOT, assert_close, run

from maskfuse.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_examples(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    namespace = {}
    exec(example, namespace)
    assert namespace["result"].report.confirmed


def test_recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    windows = build(masking=None, layers=2, batch=4, steps=20)
    for name, model in {"old": summed(), "packed": packed(), "windows": windows}.items():
        onnx.save(model, f"{name}.onnx")
    namespace = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text(), re.DOTALL):
        if language == "python":
            exec(code, namespace)
        else:
            assert [main(shlex.split(line)[1:]) for line in code.splitlines()] == [0] * code.count("\n")
    (whole,) = run(windows, {"x": namespace["signal"].repeat(4, axis=0)})
    assert_close([np.concatenate(namespace["outputs"], axis=1)], [whole[:1]])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
