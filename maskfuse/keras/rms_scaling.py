"""Before 3.4, a LayerNormalization did not save `rms_scaling`. Its weights tell: it then has a gamma and no beta."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from maskfuse.keras.frameworks import tensorflow
from maskfuse.keras.layers import set_for_now
from maskfuse.keras.stored import Stored, records


def _omits_rms_scaling(stored: Stored) -> bool:
    return (3, 0) <= stored.release < (3, 4)


def restore_in_hdf5(stored: Stored, weights: Path) -> None:
    """An .h5 file names each weight after its layer."""
    import h5py

    if not (_omits_rms_scaling(stored) and stored.is_hdf5):
        return
    paths: list[str] = []
    with h5py.File(weights, "r") as file:
        file["model_weights"].visit(paths.append)
    # Pairs of a layer's name and a weight's.
    names = {tuple(path.split("/")[-2:]) for path in paths}
    for record in records(stored.config):
        if record.get("class_name") != "LayerNormalization":
            continue
        config = record["config"]
        has_gamma_alone = (config["name"], "gamma") in names and (config["name"], "beta") not in names
        asks_for_gamma_alone = config.get("scale", True) and not config.get("center")
        if has_gamma_alone and not asks_for_gamma_alone:
            config["rms_scaling"] = True


def restoring_in_archive(keras: Any, stored: Stored) -> contextlib.AbstractContextManager[None]:
    """A .keras file only numbers the weights, and the loader alone knows which are a layer's."""
    if not _omits_rms_scaling(stored):
        return contextlib.nullcontext()
    load_own_variables = keras.layers.LayerNormalization.load_own_variables

    def load(layer: Any, store: Any) -> None:
        """Loads a LayerNormalization's weights.

        If the file has only a gamma and the layer expects otherwise, the layer is switched to `rms_scaling`.
        """
        if len(store.keys()) == 1 and len(layer.weights) != 1:
            gamma = tensorflow().constant(store["0"][...])
            # Through vars, since Keras allows a built layer no new state.
            vars(layer).update(rms_scaling=True, gamma=gamma, beta=None)
        else:
            load_own_variables(layer, store)

    return set_for_now(keras.layers.LayerNormalization, "load_own_variables", load)
