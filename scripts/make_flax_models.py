"""Export flax's recurrent layers with `seq_lengths` into models/exporters/flax. Needs flax and jax2onnx."""

from __future__ import annotations

from typing import Any

import jax
import jax2onnx
import numpy as np
from flax import nnx
from reference_files import MODELS, drop_stack_traces, store

# isort: split
from definitions import FEATURES, ROWS, UNITS, VALID_AT_THE_START, features

FEEDS = features(VALID_AT_THE_START) | {"lengths": VALID_AT_THE_START.sum(axis=1, dtype=np.int32)}
LAYERS = {
    "gru_lengths": (nnx.GRUCell, {"return_carry": True}),
    "lstm_backwards": (nnx.LSTMCell, {"reverse": True, "keep_order": True}),
}


def write(name: str, kind: Any, options: dict[str, bool]) -> None:
    cell = kind(FEATURES, UNITS, bias_init=nnx.initializers.normal(0.5), rngs=nnx.Rngs(0))
    # jax2onnx cannot export a random key, and the layer needs none if it is given its first states.
    zeros = cell.initialize_carry((ROWS, FEATURES), nnx.Rngs(0))

    def forward(x: Any, lengths: Any) -> Any:
        layer = nnx.RNN(nnx.clone(cell), rngs=False, **options)
        return jax.tree.leaves(layer(x, seq_lengths=lengths, initial_carry=zeros))

    outputs = [np.asarray(output) for output in forward(*FEEDS.values())]
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in FEEDS.values()]
    exported = jax2onnx.to_onnx(forward, specs, opset=18, input_names=list(FEEDS))
    drop_stack_traces(exported.graph)
    store(MODELS / "exporters" / "flax" / f"{name}.onnx", exported, FEEDS, outputs)


def main() -> None:
    for name, (kind, options) in LAYERS.items():
        write(name, kind, options)
        print(f"flax/{name}", flush=True)


if __name__ == "__main__":
    main()
