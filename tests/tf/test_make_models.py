import subprocess
import sys

import numpy as np
import onnx

from .support import IS_KERAS_3, ROOT, assert_close, run


def test_the_script_reproduces_a_stored_model(tmp_path):
    script = ROOT / "scripts" / "make_models.py"
    subprocess.run([sys.executable, script, "lstm_embedding", "--into", tmp_path], check=True, timeout=300)
    folder = "keras3" if IS_KERAS_3 else "keras2"
    made, stored = tmp_path / folder, ROOT / "models" / folder
    with np.load(stored / "lstm_embedding.inputs.npz") as feeds, np.load(stored / "lstm_embedding.outputs.npz") as kept:
        assert_close(run(onnx.load(made / "lstm_embedding.onnx"), dict(feeds)), [kept["y"]])
        with np.load(made / "lstm_embedding.outputs.npz") as outputs:
            assert_close([outputs["y"]], [kept["y"]])
