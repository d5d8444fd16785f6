"""A symbolic integer that the view states is the one that ONNX Runtime computes."""

import collections

import onnx
import pytest

from maskfuse.graph.dims import evaluate

from .support import computed, seen


@pytest.mark.parametrize("op", ["Min", "Max"])
@pytest.mark.parametrize("operands", ["size", "size, more", "size, more, less", "less, size, more, size"])
def test_an_extreme_of_any_number_of_sizes(op, operands):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 15]>
        extreme (float[n] x) => (int64[1] out) <int64[1] one = {{1}}> {{
            size = Shape(x)
            more = Add(size, one)
            less = Sub(size, one)
            out = {op}({operands})
        }}
    """)
    stated = evaluate(seen(model).integer, collections.defaultdict(lambda: 5))
    assert [stated] == computed(model, unknown=5).tolist()
