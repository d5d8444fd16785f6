"""Models that start with TextVectorization take token ids, and the manual's recipe makes the ids that Keras makes."""

import json
import re
import string

import numpy as np
import onnx
import onnxruntime
import pytest

import maskfuse
from maskfuse import MaskfuseError
from maskfuse.cli import main

from ..support import ROOT, assert_native, keras, tf

layers = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore:input .* now takes token ids")

KNOWN = [
    "The cat's hat, isn't it?",
    "ÉCOLE école École İstanbul STRASSE straße ΣΟΦΟΣ 猫 🙂 e\u0301",
    f"a{string.punctuation}b {string.punctuation} “curly” ¿qué? a—b",
    "tab\tfeed\fvertical\vreturn\rline\n  two",
    "no\u00a0break wide\u3000space next\x85line unit\x1fseparator line\u2028end",
    "nul\x00 nul \x00",
]
TEXTS = [*KNOWN, "", " \t ", "...", "unheard of [UNK] cat", "THE CAT " * 30]


def to_ids(model, name, texts=TEXTS):
    """By the manual's recipe."""
    page = (ROOT / "docs" / "tensorflow.md").read_text("utf-8")
    (recipe,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def to_ids" in code)
    namespace = {"np": np}
    exec(recipe, namespace)
    return namespace["to_ids"](texts, onnxruntime.InferenceSession(model.SerializeToString()), name)


def outputs(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def vectoriser(texts=KNOWN, **settings):
    layer = layers.TextVectorization(**settings)
    layer.adapt(tf.constant(texts))
    return layer


def embedding(layer):
    return layers.Embedding(layer.vocabulary_size(), 4, mask_zero=True)


def text_input(name="text", shape=(1,)):
    return keras.Input(shape, dtype="string", name=name)


def column(texts=TEXTS):
    return tf.constant(texts)[:, None]


def only_ids(layer):
    text = text_input()
    return keras.Model(text, embedding(layer)(layer(text)))


@pytest.mark.parametrize("length", [None, 5])
@pytest.mark.parametrize("split", ["whitespace", "character"])
@pytest.mark.parametrize("standardize", ["lower_and_strip_punctuation", "lower", "strip_punctuation", None])
@pytest.mark.quick("lower_and_strip_punctuation-whitespace-None", "lower-character-5")
def test_the_recipe_makes_the_ids_of_keras(standardize, split, length):
    layer = vectoriser(standardize=standardize, split=split, output_sequence_length=length)
    converted = maskfuse.from_keras(only_ids(layer), check=False).model
    np.testing.assert_array_equal(to_ids(converted, "text"), layer(column()))


@pytest.mark.parametrize("shape", [(), (1,)], ids=["flat", "column"])
@pytest.mark.quick("column")
def test_a_classifier_takes_ids_and_says_so(shape):
    layer = vectoriser()
    model = keras.Sequential([text_input(shape=shape), layer, embedding(layer), layers.LSTM(3), layers.Dense(1)])
    texts = tf.reshape(TEXTS, [-1, *shape])
    with pytest.warns(UserWarning, match="input 'text' now takes token ids"):
        result = maskfuse.from_keras(model)
    assert result.report.confirmed and result.report.keras.status == "passed"
    assert any("now takes token ids" in warning for warning in result.report.warnings)
    assert_native(result.model)
    np.testing.assert_allclose(outputs(result.model, {"text": to_ids(result.model, "text")}), model(texts), atol=1e-5)


@pytest.mark.thorough
def test_a_file_is_converted_and_checked(tmp_path):
    # Keras cannot load every vocabulary that has NUL characters or Unicode line breaks.
    layer = vectoriser(KNOWN[:4], output_sequence_length=6)
    model = keras.Sequential([text_input(), layer, embedding(layer), layers.GRU(3)])
    saved, written = str(tmp_path / "a.keras"), str(tmp_path / "a.onnx")
    model.save(saved)
    assert main(["convert", saved, "-o", written, "--strict"]) == 0
    assert main(["check", saved, written]) == 0
    converted = onnx.load(written)
    want = keras.models.load_model(saved)(column())
    np.testing.assert_allclose(outputs(converted, {"text": to_ids(converted, "text")}), want, atol=1e-5)


@pytest.mark.thorough
def test_a_vocabulary_that_keras_loads_wrongly_is_refused(tmp_path, capsys):
    layer = vectoriser(["left\u2028right", "other words"])
    saved = str(tmp_path / "a.keras")
    only_ids(layer).save(saved)
    is_loaded_right = keras.models.load_model(saved).layers[1].get_vocabulary() == layer.get_vocabulary()
    assert main(["convert", saved, "-o", str(tmp_path / "a.onnx")]) == (0 if is_loaded_right else 2)
    assert is_loaded_right or "so the ids would be wrong" in capsys.readouterr().err


@pytest.mark.thorough
def test_a_saved_model_is_sent_to_the_keras_file(tmp_path, capsys):
    only_ids(vectoriser()).export(str(tmp_path / "saved"))
    assert main(["convert", str(tmp_path / "saved"), "-o", str(tmp_path / "a.onnx")]) == 2
    assert "convert the .keras file" in capsys.readouterr().err


@pytest.mark.thorough
def test_each_text_and_each_layer_gets_its_own_ids():
    words = vectoriser(name="words")
    letters = vectoriser(split="character", name="letters")
    encoder = keras.Sequential([text_input("inner"), words, embedding(words), layers.GRU(3)])
    left, number, right = text_input("left"), keras.Input((2,), name="number"), text_input("right")
    parts = [encoder(right), number, encoder(left), layers.GRU(2)(embedding(letters)(letters(right)))]
    model = keras.Model([left, number, right], layers.Concatenate()(parts))
    converted = maskfuse.from_keras(model).model
    numbers = np.ones((len(TEXTS), 2), np.float32)
    feeds = {name: to_ids(converted, name, TEXTS[::-1]) for name in ("right_words", "right_letters")}
    feeds |= {"left": to_ids(converted, "left"), "number": numbers}
    want = model([column(), tf.constant(numbers), column(TEXTS[::-1])])
    np.testing.assert_allclose(outputs(converted, feeds), want, atol=1e-5)


@pytest.mark.thorough
def test_a_subclassed_model():
    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.words = vectoriser()
            self.embed = embedding(self.words)
            self.encode = layers.GRU(2)

        def call(self, text):
            return self.encode(self.embed(self.words(text)))

    model = Classifier()
    converted = maskfuse.from_keras(model, [tf.TensorSpec((None,), tf.string, name="text")]).model
    want = model(tf.constant(TEXTS))
    np.testing.assert_allclose(outputs(converted, {"text": to_ids(converted, "text")}), want, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"standardize": lambda text: tf.strings.upper(text)}, "a custom standardize function"),
        ({"split": lambda text: tf.strings.split(text, ",")}, "a custom split function"),
        ({"split": None}, "split=None"),
        ({"ngrams": 2}, "n-grams"),
    ],
    ids=["standardize", "split", "whole", "ngrams"],
)
@pytest.mark.quick("standardize")
def test_what_the_recipe_cannot_follow_is_said(settings, said):
    layer = vectoriser(**settings)
    model = only_ids(layer)
    result = maskfuse.from_keras(model)
    assert any(f"recipe cannot follow {said}" in warning for warning in result.report.warnings)
    with pytest.raises(ValueError, match="cannot follow"):
        to_ids(result.model, "text")
    (metadata,) = result.model.metadata_props
    assert len(json.loads(metadata.value)["text"]["vocabulary"]) == layer.vocabulary_size()
    np.testing.assert_allclose(outputs(result.model, {"text": np.asarray(layer(column()))}), model(column()), atol=1e-6)


def with_work_before(text):
    return vectoriser()(layers.Lambda(lambda x: tf.strings.strip(x), output_shape=(1,), dtype="string")(text))


def with_work_beside(text):
    return [vectoriser()(text), layers.Lambda(lambda x: tf.strings.length(x), output_shape=(1,))(text)]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (with_work_before, "works on the text before layer"),
        (with_work_beside, "works on the text beside layer"),
        (lambda text: vectoriser(output_mode="count")(text), "gives no token ids, as its output_mode is 'count'"),
        (lambda text: vectoriser(ragged=True)(text), "gives ragged ids"),
        (lambda text: layers.TextVectorization()(text), "has no vocabulary"),
    ],
    ids=["before", "beside", "counts", "ragged", "empty"],
)
@pytest.mark.quick("beside")
def test_other_work_on_text_is_refused(make, reason):
    text = text_input()
    with pytest.raises(MaskfuseError, match=reason):
        maskfuse.from_keras(keras.Model(text, make(text)))
