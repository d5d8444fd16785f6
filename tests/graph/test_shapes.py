"""A size that the view states is the one that ONNX Runtime gives, whatever the dynamic sizes are."""

import collections

import numpy as np
import pytest

from maskfuse.graph.dims import evaluate, symbols_in

from .support import computed, one_node, seen

END = 2**63 - 1


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("Add", [(None, 1, 3), (4, 1)], {}),
        ("Transpose", [(None, 2, 3)], {"perm": [1, 0, 2]}),
        ("Reshape", [(None, 2, 3), [-1, 6]], {}),
        ("Reshape", [(None, 2, 3), [0, -1]], {}),
        ("Expand", [(None, 1), [2, 1, 3]], {}),
        ("Tile", [(None, 2), [1, 3]], {}),
        ("Concat", [(None, 2), (None, 3)], {"axis": -1}),
        ("Slice", [(None, 4), [0, 1], [END, -1]], {}),
        ("Slice", [(None, 4), [-1], [-END], [0], [-1]], {}),
        ("Slice", [(None, 4), [-9], [-END], [1], [-1]], {}),
        ("Squeeze", [(1, 4, 1), np.zeros(0, np.int64)], {}),
        ("Unsqueeze", [(None, 4), [-1]], {}),
        ("MatMul", [(None, 2, 3), np.ones((3, 7), np.float32)], {}),
    ],
)
@pytest.mark.parametrize("unknown", [1, 5])
def test_proved_sizes(op, operands, attributes, unknown):
    model = one_node(op, *operands, **attributes)
    shape = seen(model).shape
    assert all(symbol.tensor.node is None for symbol in symbols_in(shape))
    values = collections.defaultdict(lambda: unknown)
    assert tuple(evaluate(dim, values) for dim in shape) == computed(model, unknown).shape


@pytest.mark.parametrize("axes", [[], [np.zeros(0, np.int64)]])
def test_squeezing_every_axis_leaves_the_rank_of_a_dynamic_tensor_open(axes):
    model = one_node("Squeeze", (None, 1, 4), *axes)
    assert computed(model, 1).ndim != computed(model, 5).ndim
    assert seen(model).shape is None


def test_part_of_a_dynamic_axis_has_a_size_of_its_own():
    result = seen(one_node("Slice", (None, 4), [1], [END]))
    assert [symbol.tensor for symbol in symbols_in(result.shape)] == [result]
