"""The cuDNN nodes that Keras 3 traces on a machine with a GPU."""

import numpy as np
import pytest
from support import ROOT, assert_close, fuse_all, run, stored

import maskfuse


@pytest.mark.parametrize("name", ["cudnn_lstm", "cudnn_gru", "cudnn_bidirectional"])
def test_a_cudnn_layer_follows_its_mask(name):
    """Keras' outputs are for rows that are padded at the end. Moving the padding to the front moves them along."""
    path = ROOT / "models" / "keras3" / f"{name}.onnx"
    (feeds, keras), fused = stored(path), fuse_all(path)
    ((key, x),) = feeds.items()
    padding = (x == 0).reshape(*x.shape[:2], -1).all(axis=2).sum(axis=1)
    assert padding.any()

    def in_front(array):
        return np.stack([np.roll(row, count, axis=0) for row, count in zip(array, padding, strict=True)])

    for got, value in zip(run(fused, {key: in_front(x)}), fused.graph.output, strict=True):
        want = keras[value.name]
        valid = np.arange(x.shape[1]) >= padding[:, None] if want.ndim == 3 else padding < x.shape[1]
        assert_close([got[valid]], [(in_front(want) if want.ndim == 3 else want)[valid]])


def test_a_cudnn_node_needs_its_build():
    path = ROOT / "models" / "keras3" / "cudnn_lstm.onnx"
    with pytest.raises(maskfuse.MaskfuseError, match=r"--traced-on nvidia\|rocm\|apple"):
        maskfuse.fuse(path)
    assert [(x.status, "--traced-on" in x.reason) for x in maskfuse.inspect(path).layers] == [("kept", True)]
    assert fuse_all(path, traced_on="rocm") != fuse_all(path, traced_on="nvidia")
