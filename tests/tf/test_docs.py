import re
import shlex
import subprocess
import sys

import onnx

from .support import ROOT, assert_native, opset_of


def test_the_examples_of_the_tensorflow_page_run(tmp_path, monkeypatch):
    page = ROOT / "docs" / "tensorflow.md"
    blocks = re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert {language for language, _ in blocks} == {"python", "sh"}
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for language, code in blocks:
        if language == "python":
            exec(code, namespace)
        else:
            subprocess.run([sys.executable, "-m", *shlex.split(code)], check=True, timeout=300)
    written = onnx.load("encoder.fused.onnx")
    assert_native(written)
    assert opset_of(written) == 17
