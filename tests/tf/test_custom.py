"""`--import`: files whose layers and functions are the user's own."""

import json
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest

from maskfuse.cli import main
from maskfuse.keras import custom
from maskfuse.keras.load import trace_saved

from .support import IS_KERAS_3, assert_close, definitions, keras, keras_outputs, run

CODE = """
import keras

print("not for the report")
with open("imports.log", "a") as log:
    log.write("imported ")


def tripled(x):
    return 3 * x


class Doubled(keras.layers.Layer):
    def call(self, x):
        return 2 * x
"""
FEEDS = definitions.features()


@pytest.fixture
def model(tmp_path, monkeypatch):
    """It is saved in the working folder, beside the code, which has not been imported."""
    monkeypatch.chdir(tmp_path)
    Path("own_layers.py").write_text(CODE)
    own = runpy.run_path("own_layers.py", run_name="training")
    Path("imports.log").unlink()
    x = keras.Input((None, definitions.FEATURES), name="x")
    built = keras.Model(x, own["Doubled"]()(keras.layers.Dense(2, activation=own["tripled"])(x)))
    built.save("a.keras")
    built.save("b.h5")
    yield built
    sys.modules.pop("own_layers", None)


@pytest.mark.parametrize("source", ["own_layers", "own_layers.py"])
def test_the_code_runs_once_for_all_models(model, source, capfd):
    capfd.readouterr()
    assert main(["convert", "a.keras", "b.h5", "--import", source, "--json"]) == 0
    for entry in json.loads(capfd.readouterr().out)["models"]:
        assert entry["report"]["keras"]["status"] == "passed"
        assert_close(run(onnx.load(entry["output"]), FEEDS), keras_outputs(model, FEEDS))
    assert Path("imports.log").read_text() == "imported "


@pytest.mark.parametrize("name", ["a.keras", "b.h5"])
def test_what_is_unknown_is_named_with_both_remedies(model, name, refusal):
    message = refusal(name)
    assert "Keras does not know tripled: " in message
    assert "--import MODULE_OR_FILE" in message
    assert "from_keras" in message
    assert not Path("imports.log").exists()


def test_a_class_that_was_registered_only_when_it_was_saved(model):
    own = runpy.run_path("own_layers.py", run_name="training")
    registered = keras.utils.register_keras_serializable("Mine")(own["Doubled"])
    keras.Model(model.input, registered()(model.input)).save("c.keras")
    del keras.utils.get_custom_objects()["Mine>Doubled"]
    with custom.imported(["own_layers.py"]):
        assert_close(trace_saved(Path("c.keras"), False).run(FEEDS, False), [2 * FEEDS["x"]])


def test_names_that_mean_two_things(model, refusal):
    Path("clashing.py").write_text(CODE + "def linear(x): return x")
    assert "which more than one --import defines" in refusal("b.h5", "--import=clashing", "--import=own_layers")
    keras.Model(model.input, keras.layers.Dense(1)(model.input)).save("c.h5")
    with custom.imported(["clashing.py"]):
        [warning] = trace_saved(Path("c.h5"), False).warnings
    assert "uses linear, which both Keras and the imported code define" in warning


@pytest.mark.skipif(not (IS_KERAS_3 and find_spec("tf_keras")), reason="needs both Keras 3 and tf-keras")
def test_code_for_another_keras(model, refusal):
    Path("own_layers.py").write_text(CODE.replace("import keras", "import tf_keras as keras"))
    assert "Doubled is for another Keras: have your code import keras" in refusal("a.keras", "--import=own_layers.py")
