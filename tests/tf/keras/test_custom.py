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

from ..support import IS_KERAS_3, assert_close, definitions, keras, keras_outputs, run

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


def test_a_name_that_two_imports_define(model, refusal):
    Path("twin.py").write_text(CODE)
    assert "which more than one --import defines" in refusal("b.h5", "--import=twin.py", "--import=own_layers")


GELU = "import tensorflow as tf\ndef gelu(x): return tf.nn.gelu(x, approximate={})"
LAYER = """
import keras

class {name}(keras.layers.Layer):
    def __init__(self, {argument}=2, **kwargs):
        super().__init__(**kwargs)
        self.factor = {argument}

    def call(self, x):
        return self.factor * x

    def get_config(self):
        return super().get_config() | dict({argument}=self.factor)
"""


@pytest.fixture
def namesake(tmp_path, monkeypatch):
    """Writes code for --import, and saves a model of one layer, which `make` builds from that code's names."""
    monkeypatch.chdir(tmp_path)

    def save(code, make, path):
        Path("namesake.py").write_text(code)
        x = keras.Input((None, definitions.FEATURES), name="x")
        model = keras.Model(x, make(runpy.run_path("namesake.py", run_name="training"))(x))
        model.save(path)
        return model

    yield save
    sys.modules.pop("namesake", None)


def dense_with_gelu(_):
    return keras.layers.Dense(2, activation="gelu")


@pytest.mark.parametrize(
    ("code", "make", "path"),
    [
        (GELU.format(True), dense_with_gelu, "a.keras"),
        (LAYER.format(name="Dropout", argument="rate"), lambda _: keras.layers.Dropout(0.5), "a.h5"),
    ],
    ids=["activation", "layer"],
)
def test_a_name_that_may_be_keras_own_is_refused(code, make, path, namesake, refusal):
    namesake(code, make, path)
    message = refusal(path, "--import=namesake.py")
    assert "does not say whether that is Keras' or the imported one: if it is Keras', rename yours" in message


@pytest.mark.parametrize(
    ("code", "make", "path"),
    [
        (GELU.format(False), dense_with_gelu, "a.keras"),
        (LAYER.format(name="Attention", argument="factor"), lambda own: own["Attention"](3), "a.h5"),
        (LAYER.format(name="Dropout", argument="rate"), lambda own: own["Dropout"](3), "a.keras"),
        (LAYER.format(name="Dropout", argument="rate"), lambda _: keras.layers.Dropout(0.5), "a.keras"),
    ],
    ids=["same_function", "other_arguments", "own_class_in_archive", "keras_class_in_archive"],
)
def test_a_shared_name_that_leaves_no_doubt(code, make, path, namesake):
    model = namesake(code, make, path)
    with custom.imported(["namesake.py"]):
        assert_close(trace_saved(Path(path), False).run(FEEDS, False), keras_outputs(model, FEEDS))


@pytest.mark.parametrize("path", ["a.keras", "a.h5"])
def test_an_own_activation_with_a_name_of_keras_is_used_or_refused(path, namesake, convert, refusal):
    """Only some releases mark it as the user's."""
    model = namesake(GELU.format(True), lambda own: keras.layers.Dense(2, activation=own["gelu"]), path)
    if isinstance(model.layers[-1].get_config()["activation"], dict):
        assert_close(run(convert(path, "--import=namesake.py")[0], FEEDS), keras_outputs(model, FEEDS))
    else:
        assert "does not say whether that is Keras'" in refusal(path, "--import=namesake.py")


@pytest.mark.skipif(not (IS_KERAS_3 and find_spec("tf_keras")), reason="needs both Keras 3 and tf-keras")
def test_code_for_another_keras(model, refusal):
    Path("own_layers.py").write_text(CODE.replace("import keras", "import tf_keras as keras"))
    assert "Doubled is for another Keras: have your code import keras" in refusal("a.keras", "--import=own_layers.py")
