"""Export the TensorFlow 1 layers into models/exporters/tensorflow1. Needs TensorFlow 2.15 or older, and tf2onnx."""

from __future__ import annotations

import argparse

import numpy as np
import tensorflow.compat.v1 as tf
import tf2onnx
from reference_files import MODELS, store
from tf1_definitions import TF1_DEFINITIONS, Inputs, Tf1Definition


def write(name: str, definition: Tf1Definition) -> None:
    inputs, generator = Inputs(), np.random.default_rng(0)
    with tf.Graph().as_default(), tf.Session() as session:
        results = [tf.identity(result, "y") for result in tf.nest.flatten(definition.build(inputs))]
        for variable in tf.global_variables():
            variable.load(generator.uniform(-0.7, 0.7, variable.shape.as_list()), session)
        outputs = session.run(results, inputs.feeds)
        frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, [y.op.name for y in results])
    exported, _ = tf2onnx.convert.from_graph_def(
        frozen, input_names=list(inputs.feeds), output_names=[y.name for y in results], opset=definition.opset
    )
    store(MODELS / "exporters" / "tensorflow1" / f"{name}.onnx", exported, inputs.feeds, outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the models to export (default: all)")
    names = parser.parse_args().names
    if unknown := set(names) - set(TF1_DEFINITIONS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    tf.disable_v2_behavior()
    for name in names or TF1_DEFINITIONS:
        write(name, TF1_DEFINITIONS[name])
        print(f"tensorflow1/{name}", flush=True)


if __name__ == "__main__":
    main()
