import numpy as np
import pytest

from ..support import assert_close, export, keras, keras_outputs, run

# isort: split
# Only now that `support` has skipped this module if it had to.
from maskfuse.rewriters import Rewriter


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_the_plugin_gives_all_the_steps(is_recurrent):
    x = y = keras.Input((None, 6), name="x")
    if is_recurrent and not hasattr(keras, "ops"):
        pytest.skip("Keras 2 cannot give a mask to a Reshape")
    if is_recurrent:
        y = keras.layers.GRU(6, return_sequences=True)(keras.layers.Masking()(x))
    model = keras.Model(x, keras.layers.TimeDistributed(keras.layers.Reshape((3, 2)))(y))
    feeds = {"x": np.random.default_rng(0).normal(size=(3, 5, 6)).astype(np.float32)}
    exported = export(model, feeds, custom_rewriter=[Rewriter()])
    assert_close(run(exported, feeds), keras_outputs(model, feeds))
