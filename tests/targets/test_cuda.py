"""The cuda target. Its graphs are exact on the CPU too, which is where most of this runs."""

import onnx
import onnxruntime
import pytest
from graphs import GATES, build, feeds_for
from support import BOTH, EXAMPLE, NATIVE, assert_same, attributes, first, fuse_all, ops, run

import maskfuse

HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
EVERYTHING = ("sequence", "hidden", "cell")


@pytest.mark.parametrize("states", [{}, {"given_state": True, "batch": 7}], ids=["from zeros", "from states"])
@pytest.mark.parametrize("masking", ["where", None])
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
@pytest.mark.quick("lstm-where-*", "gru-None-from states", "rnn-where-from zeros")
def test_a_pair_is_one_forward_op(cell, masking, states):
    source = build(cell=cell, masking=masking, directions=BOTH, outputs=EVERYTHING, **states)
    fused = fuse_all(source, target="cuda")
    assert ops(fused, NATIVE) == [cell.upper()]
    assert attributes(first(fused, cell.upper())).keys() <= {"hidden_size", "linear_before_reset"}
    assert_same(fused, source)


@pytest.mark.parametrize("masking", ["where", None])
@pytest.mark.parametrize("layers", [2, 3])
def test_a_stack_of_lstms_is_one_op(layers, masking):
    source = build(layers=layers, masking=masking, outputs=("sequence", "hidden"))
    fused = fuse_all(source, target="cuda")
    assert ops(fused, NATIVE) == ["LSTM"]
    assert_same(fused, source)


@pytest.mark.parametrize(
    "layer", [{"cell": "gru", "layers": 2}, {"units": 400, "scale": 0.02, "directions": BOTH}], ids=["GRUs", "large"]
)
def test_what_cannot_gain_is_not_merged(layer):
    assert len(ops(fuse_all(build(**layer), target="cuda"), NATIVE)) == 2


@pytest.mark.parametrize(
    "layer", [{"directions": BOTH}, {"layers": 2, "vocabulary": 5}, {"outputs": EVERYTHING}], ids=str
)
def test_with_fixed_sizes_nothing_needs_the_cpu(layer):
    """The provider keeps shapes, ranges, computed slice bounds and sequence_lens there, which rules out capture."""
    source = build(batch=7, steps=6, **layer)
    fused = fuse_all(source, target="cuda")
    constants = {tensor.name for tensor in fused.graph.initializer}
    assert not ops(fused, {"Shape", "Range", "NonZero", "ReduceMax", "If", "Loop"})
    for node in fused.graph.node:
        sizes = {"Slice": node.input[1:], "Reshape": node.input[1:], "Expand": node.input[1:]}.get(node.op_type, [])
        assert set(sizes) <= constants
        assert node.op_type not in NATIVE or not any(node.input[4:5])
    assert_same(fused, source)


def test_no_sum_drops_an_empty_axis():
    """The provider raises on that."""
    source = build(emit="zero", outputs=("last", "sequence"))
    fused = fuse_all(source, target="cuda")
    sums = [node for node in fused.graph.node if node.op_type.startswith("ReduceSum")]
    dropping = [node for node in sums if attributes(node).get("keepdims") == 0]
    fused.graph.output.extend(onnx.ValueInfoProto(name=node.input[0]) for node in dropping)
    _, _, *summed = run(fused, feeds_for(source, 0, 0))
    # Each of those sums is over the last axis.
    assert summed and all(values.shape[-1] > 0 for values in summed)


@pytest.mark.parametrize(
    ("layer", "warning"),
    [
        ({"cell": "lstm"}, None),
        ({"cell": "gru"}, None),
        ({"cell": "gru_before"}, "on the CPU, because of its reset_after=False"),
        ({"gate": "hard_sigmoid2"}, "on the CPU, because of its activations"),
        ({"cell": "rnn", "activation": "relu"}, "on the CPU, because of its activations"),
        ({"peepholes": True}, "on the CPU, because of its peepholes"),
    ],
)
def test_warnings_of_cells_that_run_on_the_cpu(layer, warning):
    result = maskfuse.fuse(build(**layer), check=False, target="cuda")
    for found in result.report.layers[0].warnings, maskfuse.inspect(result.model, target="cuda").layers[0].warnings:
        assert [warning in text for text in found] == [True] * bool(warning)


@pytest.mark.parametrize("opset", [19, 22])
def test_a_warning_of_later_opsets(opset):
    source = build(opset=18)
    source.opset_import[0].version = opset
    (warning,) = maskfuse.inspect(source, target="cuda").layers[0].warnings
    assert f"up to 1.26 runs some operators of opset {opset} on the CPU" in warning and "at opset 18" in warning


@pytest.mark.skipif(HAS_CUDA, reason="the CUDA provider is installed")
def test_a_missing_cuda_provider_is_an_error():
    for attempt in (maskfuse.check, maskfuse.bench, lambda a, _, **options: maskfuse.fuse(a, **options)):
        with pytest.raises(maskfuse.MaskfuseError, match="onnxruntime-gpu"):
            attempt(EXAMPLE, EXAMPLE, provider="cuda")


@pytest.mark.skipif(not HAS_CUDA, reason="needs onnxruntime-gpu and a GPU")
@pytest.mark.parametrize("cell", GATES)
def test_parity_on_cuda(cell):
    source = build(cell=cell, directions=BOTH, given_state=True, outputs=("sequence", "hidden", "cell"))
    report = maskfuse.fuse(source, target="cuda", provider="cuda").report
    assert report.confirmed
    assert any("fell back to the CPU" in warning for warning in report.warnings) == (cell == "gru_before")
