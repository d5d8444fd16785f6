"""What the TensorFlow tests share. Importing it skips the importing module where TensorFlow is missing."""

import collections
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

REASON = 'the plugin and Keras tests need TensorFlow and tf2onnx: pip install ".[tf]"'
tf = pytest.importorskip("tensorflow", reason=REASON)
tf2onnx = pytest.importorskip("tf2onnx", reason=REASON)

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "models"))
definitions = __import__("definitions")

keras = tf.keras
IS_KERAS_3 = definitions.is_keras_3(keras)


def reference(name, keras=keras):
    """A reference model, and its padded inputs."""
    definition = definitions.DEFINITIONS[name]
    return definition.model(keras), definition.feeds()


def with_a_lookup_table():
    """A model whose output depends on a table of strings, and its inputs."""
    x, word = keras.Input((None, definitions.FEATURES), name="x"), keras.Input((1,), dtype="string", name="word")
    layers = keras.layers
    looked_up = layers.Embedding(3, 2)(layers.StringLookup(vocabulary=["a", "b"])(word))
    model = keras.Model([x, word], [layers.GRU(3)(layers.Masking()(x)), looked_up])
    return model, definitions.features() | {"word": np.array(list("ab?ba?"), dtype=object)[:, None]}


def keras_outputs(model, feeds):
    arrays = [tf.constant(value) for value in feeds.values()]
    return [value.numpy() for value in tf.nest.flatten(model(arrays if len(arrays) > 1 else arrays[0], training=False))]


def specs_of(model, feeds):
    return [tf.TensorSpec(x.shape, x.dtype, name=name) for name, x in zip(feeds, model.inputs, strict=True)]


def function_of(model):
    return tf.function(lambda *inputs: model(list(inputs) if len(inputs) > 1 else inputs[0], training=False))


def export(model, feeds, **options):
    """Through tf2onnx's own entry point."""
    return tf2onnx.convert.from_function(function_of(model), specs_of(model, feeds), **options)[0]


def run(model, feeds):
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, feeds)


RUNNER = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
numpy.savez("outputs.npz", *session.run(None, dict(numpy.load("inputs.npz"))))
"""


def run_apart(model, feeds, folder):
    """In another process, for inputs on which a bare native op aborts."""
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **feeds)
    done = subprocess.run([sys.executable, "-c", RUNNER], cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    with np.load(folder / "outputs.npz") as outputs:
        return list(outputs.values())


def assert_close(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def op_counts(model):
    """Of the whole model, subgraphs included."""
    counts, graphs = collections.Counter(), [model.graph]
    while graphs:
        for node in graphs.pop().node:
            counts[node.op_type] += 1
            graphs.extend(a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH)
    return counts


def assert_native(model):
    counts = op_counts(model)
    assert counts["LSTM"] + counts["GRU"] + counts["RNN"] > 0
    assert counts["Loop"] == 0
    onnx.checker.check_model(model, full_check=True)


def interface(values):
    return [(value.name, [dim.dim_value or None for dim in value.type.tensor_type.shape.dim]) for value in values]


def opset_of(model):
    return next(entry.version for entry in model.opset_import if entry.domain == "")


def save_folder(model, path):
    if IS_KERAS_3:
        model.export(str(path))
    else:
        model.save(path)
