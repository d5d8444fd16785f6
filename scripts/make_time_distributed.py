"""Export a `TimeDistributed` over dynamic steps into models/exporters/keras3-tensorflow. Needs Keras 3.14 or later.

Keras traces such a layer with a Loop that only copies the steps, and that counts the batch in place of them.
"""

from __future__ import annotations

from typing import Any

from make_models import write
from reference_files import MODELS

# isort: split
from definitions import FEATURES, UNITS, Definition, features


def tagger(keras: Any) -> Any:
    x = keras.Input((None, FEATURES), name="x")
    sequence = keras.layers.GRU(UNITS, return_sequences=True)(x)
    return keras.Model(x, keras.layers.TimeDistributed(keras.layers.Dense(2))(sequence))


def main() -> None:
    write("time_distributed", Definition(tagger, features), MODELS / "exporters" / "keras3-tensorflow")


if __name__ == "__main__":
    main()
