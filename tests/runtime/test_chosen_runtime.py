"""`runtime=`: the result runs where the user will run it, against the source in ONNX Runtime."""

import subprocess
import sys

import numpy as np
import pytest
from graphs import build
from samples import sampling, with_custom_operator
from support import PACKAGES, ROOT, installed

import maskfuse
from maskfuse.cli import main
from maskfuse.parity.deviation import conformed

pytestmark = pytest.mark.fresh_runtime


def plain(**layer):
    return build(**{"masking": None, "form": "unrolled", "batch": 2, "steps": 3, "cell": "gru", **layer})


@pytest.mark.parametrize("runtime", [installed(name) for name in PACKAGES])
@pytest.mark.thorough
def test_check_tells_right_from_wrong_and_leaves_no_files(runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    right, wrong = (maskfuse.check(plain(), plain(seed=seed), runtime=runtime) for seed in (0, 1))
    assert (right.passed, right.runtime, wrong.parity.status) == (True, runtime, "failed")
    assert wrong.parity.detail.lower().startswith(f"in {runtime}, pattern")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def fake_tract(tmp_path, monkeypatch):
    """Puts a package in tract's place whose `run` has the given body. `right` is the right output."""

    def install(body):
        (tmp_path / "tract.py").write_text(
            "import os, onnxruntime\n"
            "class onnx:\n"
            "    def load(self, path):\n"
            "        self.session = onnxruntime.InferenceSession(path)\n"
            "        return self\n"
            "    into_model = into_runnable = lambda self: self\n"
            "    def run(self, inputs):\n"
            "        names = [value.name for value in self.session.get_inputs()]\n"
            "        right = self.session.run(None, dict(zip(names, inputs)))[0]\n"
            f"        {body}\n"
            "class Tensor:\n"
            "    def __init__(self, array): self.to_numpy = lambda: array\n"
        )
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.thorough
def test_other_types_and_unit_axes_pass(fake_tract):
    fake_tract("return [Tensor(right[None].astype('d'))]")
    report = maskfuse.fuse(build(), runtime="tract").report
    assert (report.confirmed, report.runtime, report.target) == (True, "tract", "portable")
    assert maskfuse.bench(plain(), plain(), runtime="tract", seconds=0).runtime == "tract"


def test_conforming_changes_no_value():
    assert conformed(np.array([[1.0, 0.0]]), np.array([True, False])).tolist() == [True, False]
    assert conformed(np.array([1.5]), np.array([1])).tolist() == [1.5]
    assert conformed(np.zeros((2, 3)), np.zeros((3, 2))).shape == (2, 3)


@pytest.mark.parametrize(
    ("body", "words"),
    [("raise ValueError('no such op')", "no such op"), ("os._exit(9)", "crashed"), ("return [Tensor(-right)]", "not")],
    ids=["refuses", "crashes", "differs"],
)
@pytest.mark.thorough
@pytest.mark.quick("differs")
def test_nothing_is_written_unless_the_runtime_agrees(fake_tract, tmp_path, capsys, body, words):
    fake_tract(body)
    (source := tmp_path / "model.onnx").write_bytes(build().SerializeToString())
    assert main(["convert", str(source), "--runtime", "tract"]) == 1
    error = capsys.readouterr().err
    assert "in tract" in error and words in error and "--fix x:1,50,3 --fix mask:1,50" in error
    assert not list(tmp_path.glob("*.fused.onnx"))
    assert main(["convert", str(source), "--runtime", "tract", "--no-check"]) == 0


@pytest.mark.thorough
def test_a_model_is_run_there_even_if_nothing_was_rewritten(fake_tract):
    fake_tract("return [Tensor(-right)]")
    with pytest.raises(maskfuse.ParityError, match="whole model: in tract"):
        maskfuse.fuse(build(activation="swish"), runtime="tract")


@pytest.mark.thorough
def test_a_check_that_cannot_run_confirms_nothing_but_still_loads_the_model(fake_tract):
    fake_tract("return [Tensor(right)]")
    report = maskfuse.fuse(sampling(build(), keeps_outputs=False), runtime="tract").report
    assert (report.parity.status, report.confirmed) == ("not_run", False)
    with pytest.raises(maskfuse.ParityError, match=r"in tract, cannot load the fused model.*Mystery"):
        maskfuse.fuse(with_custom_operator(), runtime="tract")


def test_a_missing_package_names_its_extra(tmp_path, monkeypatch):
    (tmp_path / "cv2.py").write_text("raise ModuleNotFoundError('no cv2')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(maskfuse.MaskfuseError, match=r"pip install 'maskfuse\[opencv\]'"):
        maskfuse.fuse(build(), runtime="opencv")


@pytest.mark.parametrize("runtime", [installed("openvino"), installed("mnn")])
def test_no_module_that_reports_usage_is_imported(runtime):
    script = (
        f"import sys; from maskfuse.runtime import {runtime}, protocol; {runtime}.Backend(protocol.Settings()); "
        "print(*(name for name, module in sys.modules.items() if module))"
    )
    modules = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert PACKAGES[runtime] in modules.stdout.split()
    assert not [name for name in modules.stdout.split() if "telemetry" in name or name.startswith("MNN.tools")]
