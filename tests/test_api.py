"""The public surface, which every later release has to keep."""

import gc
import inspect
import subprocess
import sys

import numpy as np
import onnx
import pytest
from graphs import build
from support import EXAMPLE, assert_same, first

import maskfuse
from maskfuse.graph.view import Tensor

RUNNING = "provider inputs shapes atol rtol progress runtime"
FACTS = "fix assume_binary traced_on"
CONVERTING = f"check target {RUNNING} fix assume_binary repair stream tune batch threads traced_on add_mask int8"
CONVERTING += " time_axis masked_steps dynamic dump"


def test_public_names():
    functions = ["bench", "check", "from_keras", "fuse", "inspect"]
    classes = ["Benchmark", "Comparison", "Inspection", "MaskfuseError", "ParityError", "Report", "Result", "Stream"]
    assert maskfuse.__all__ == [*classes, "__version__", *functions]
    assert all(callable(getattr(maskfuse, name)) for name in (*functions, *classes))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("fuse", f"model opset expose_states {CONVERTING}"),
        ("inspect", f"model target repair masked_steps add_mask stream time_axis dynamic {FACTS}"),
        ("check", f"a b {RUNNING}"),
        (
            "bench",
            f"a b batches steps padding threads seconds provider inputs shapes progress runtime {FACTS}",
        ),
        ("from_keras", f"model input_signature opset expose_states {CONVERTING}"),
    ],
)
def test_arguments(function, arguments):
    assert set(inspect.signature(getattr(maskfuse, function)).parameters) == set(arguments.split())


def test_converting_imports_neither_tensorflow_nor_the_plugin():
    script = f"import sys, maskfuse; maskfuse.from_keras; maskfuse.fuse({str(EXAMPLE)!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"tensorflow", "keras", "tf2onnx", "maskfuse.rewriters"} & set(modules)


def test_bad_arguments():
    with pytest.raises(maskfuse.MaskfuseError, match="ModelProto or a path, not int"):
        maskfuse.fuse(3)
    with pytest.raises(maskfuse.MaskfuseError, match="target must be one of"):
        maskfuse.fuse(EXAMPLE, target="tpu")
    with pytest.raises(maskfuse.MaskfuseError, match="has no graph"):
        maskfuse.fuse(onnx.ModelProto())


def test_progress_is_told_of_each_check():
    messages = []
    maskfuse.fuse(EXAMPLE, progress=messages.append)
    assert messages[0] == "checking rewrite 1 of 1"
    assert messages[-1].startswith("checking the whole model")


def test_large_initializers_come_through_whole():
    source = build(vocabulary=3000, features=600, units=128, scale=0.03)
    result = maskfuse.fuse(source)
    assert result.report.confirmed
    assert source.graph.initializer[0] in result.model.graph.initializer
    assert_same(result.model, source)


def test_nothing_of_the_source_stays_in_memory():
    def views():
        gc.collect()
        return sum(type(item) is Tensor for item in gc.get_objects())

    before = views()
    maskfuse.fuse(EXAMPLE, check=False)
    assert views() <= before


def test_inspect_describes_each_direction():
    source = build(cell="gru", masking="lengths", emit="zero", directions=("forward", "backward"))
    seen = [(x.status, x.cell, x.direction, x.mask, x.masked_output) for x in maskfuse.inspect(source).layers]
    assert seen == [("fusable", "GRU", way, "step < input lengths", "zero") for way in ("forward", "reverse")]


@pytest.mark.parametrize("target", ["generic", "cpu"])
def test_a_model_from_before_ir_version_4(target):
    source = build(opset=11, units=48, scale=0.1, outputs=("hidden",))
    source.ir_version = 3
    source.graph.input.extend(
        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in source.graph.initializer
    )
    fused = maskfuse.fuse(source, target=target).model
    assert first(fused, "LSTM")
    onnx.checker.check_model(fused)
    assert np.array_equal([value.name for value in fused.graph.input[:2]], ["x", "mask"])
