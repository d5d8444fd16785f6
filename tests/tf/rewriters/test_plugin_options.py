"""The plugin takes each option that keeps the inputs and outputs, and advises no other."""

import numpy as np
import onnx
import pytest

from ..support import assert_close, export, interface, keras, keras_outputs, run

# isort: split
# Only now that `support` has skipped this module if it had to.
from maskfuse.rewriters import Rewriter

FEEDS = {"tokens": np.array([[3, 1, 4, 1, 5, 0], [0, 0, 9, 2, 6, 5]], np.int32)}


def tagger(**settings):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    embedded = keras.layers.Embedding(500, 64, mask_zero=True)(tokens)
    return keras.Model(tokens, keras.layers.LSTM(128, **settings)(embedded))


@pytest.mark.parametrize("target", ["generic", "cpu"])
@pytest.mark.quick("cpu")
def test_int8_survives_the_optimisers_of_tf2onnx(target):
    model = tagger()
    plain = export(model, FEEDS)
    rewriter = Rewriter(int8=True, target=target, threads=1)
    small = export(model, FEEDS, custom_rewriter=[rewriter])
    assert rewriter.report.ok and rewriter.report.int8.status == "passed"
    assert small.ByteSize() < plain.ByteSize() / 3
    onnx.checker.check_model(small)
    assert interface(small.graph.input) == interface(plain.graph.input)
    np.testing.assert_allclose(run(small, FEEDS)[0], keras_outputs(model, FEEDS)[0], atol=2e-3)


@pytest.mark.thorough
def test_tuning_dumping_and_progress(tmp_path, monkeypatch):
    monkeypatch.setattr("maskfuse.pipeline.tune._SECONDS_EACH", 0.0)
    model = tagger()
    messages = []
    rewriter = Rewriter(tune=True, batch=2, repair=True, dump=tmp_path, progress=messages.append)
    assert_close(run(export(model, FEEDS, custom_rewriter=[rewriter]), FEEDS), keras_outputs(model, FEEDS))
    assert rewriter.report.tuning and messages and (tmp_path / "000-source.onnx").exists()


@pytest.mark.parametrize("target", ["portable", "unrolled"])
@pytest.mark.thorough
def test_it_advises_no_option_that_it_lacks(target, caplog):
    export(tagger(activation="swish"), FEEDS, custom_rewriter=[Rewriter(target=target)])
    assert "in the input signature" in caplog.text and "--fix" not in caplog.text


@pytest.mark.parametrize("option", ["fix", "stream", "add_mask", "dynamic"])
def test_it_takes_no_option_that_changes_inputs_or_outputs(option):
    with pytest.raises(TypeError, match=option):
        Rewriter(**{option: None})
