"""A file that is not what it should be gets an error that says what it is."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from support import EXAMPLE


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (EXAMPLE.read_bytes()[:2000], "truncated or damaged"),
        (EXAMPLE.read_bytes()[:2], "truncated or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "a Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "an HTML page"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "a TFLite model"),
        (b"\x14\0\0\0ORTM" + bytes(40), "an ORT-format model"),
        (b"PK\3\4" + bytes(40), "a zip archive"),
        (b"hello", "a text file"),
        (bytes(range(200, 256)), "is not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_something_else(error, data, message):
    Path("b.onnx").write_bytes(data)
    assert message in error("convert", "b.onnx")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"words": np.ones((2, 3), np.int32)}, "lack ['tokens'] and have unknown ['words']"),
        ({"tokens": np.ones((2, 3))}, "'tokens' is float64, but the model takes int32"),
        ({"tokens": np.ones(3, np.int32)}, "'tokens' has shape [3], but the model takes [?, ?]"),
        ({"tokens": np.array([Trap()])}, "pickled objects, which are never loaded"),
        (None, "is not an .npz file"),
    ],
)
def test_bad_inputs(error, arrays, message):
    np.savez("inputs.npz", **arrays) if arrays else Path("inputs.npz").write_bytes(pickle.dumps(Trap()))
    assert message in error("convert", "a.onnx", "--inputs", "inputs.npz")
