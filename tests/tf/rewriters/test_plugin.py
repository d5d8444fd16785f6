import dataclasses
import logging

import numpy as np
import onnx
import pytest

import maskfuse
from maskfuse import MaskfuseError
from maskfuse.targets import TARGETS

from ..support import (
    IS_KERAS_3,
    assert_close,
    assert_native,
    definitions,
    export,
    function_of,
    interface,
    keras,
    keras_outputs,
    op_counts,
    opset_of,
    reference,
    run,
    run_apart,
    specs_of,
    tf,
    tf2onnx,
    with_a_lookup_table,
)

# isort: split
# Only now that `support` has skipped this module if it had to.
from maskfuse.rewriters import REWRITERS, Rewriter, _bridge, _fuse


@pytest.fixture(scope="module")
def example():
    model, feeds = reference("report2_front_padding")
    return model, feeds, keras_outputs(model, feeds)


@pytest.fixture(scope="module")
def plain(example):
    return export(*example[:2])


@pytest.fixture(scope="module")
def frozen(example):
    """The example as a GraphDef, with its input and output names."""
    model, feeds, _ = example
    function = function_of(model).get_concrete_function(*specs_of(model, feeds))
    inputs, outputs = ["tokens:0"], [function.outputs[0].name]
    return tf2onnx.tf_loader.from_function(function, inputs, outputs), inputs, outputs


def process(frozen, custom_rewriter):
    graph_def, inputs, outputs = frozen
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        return tf2onnx.tfonnx.process_tf_graph(
            graph, input_names=inputs, output_names=outputs, custom_rewriter=custom_rewriter
        )


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "maskfuse" and r.levelno >= logging.WARNING]


def test_the_public_names():
    assert maskfuse.rewriters.__all__ == ["REWRITERS", "Rewriter"]


def test_from_function_keeps_the_interface_and_warns_of_nothing(example, plain, caplog):
    model, feeds, wanted = example
    fused = export(model, feeds, custom_rewriter=REWRITERS)
    assert op_counts(plain)["Loop"] == 1
    assert_native(fused)
    assert_close(run(fused, feeds), wanted)
    assert interface(fused.graph.input) == interface(plain.graph.input)
    assert interface(fused.graph.output) == interface(plain.graph.output)
    assert fused.opset_import == plain.opset_import
    assert warnings_in(caplog) == []
    assert not any(hasattr(rewriter, "report") for rewriter in REWRITERS)


def test_from_graph_def(example, frozen):
    graph_def, inputs, outputs = frozen
    fused, _ = tf2onnx.convert.from_graph_def(
        graph_def, input_names=inputs, output_names=outputs, custom_rewriter=REWRITERS
    )
    assert_native(fused)
    assert_close(run(fused, {"tokens:0": example[1]["tokens"]}), example[2])


def test_process_tf_graph_with_no_optimiser_after_it(example, frozen):
    fused = process(frozen, REWRITERS).make_model("test")
    assert_native(fused)
    assert_close(run(fused, {"tokens:0": example[1]["tokens"]}), example[2])


def negate_the_output(graph, ops):
    """A user's rewriter, which adds a node that tf2onnx has still to convert."""
    if not graph._is_subgraph:
        [name] = graph.outputs
        output = graph.get_node_by_output(name)
        minus_one = graph.make_const("minus_one", np.array(-1, np.float32))
        negated = graph.make_node("RealDiv", [output.input[0], minus_one.output[0]], skip_conversion=False)
        graph.replace_input(output, output.input[0], negated.output[0])
    return graph.get_nodes()


def add_an_output(graph, ops):
    """One whose new node comes after everything that was there."""
    if not graph._is_subgraph:
        [name] = graph.outputs
        squared = graph.make_node("Square", [name], name="A_squared", skip_conversion=False, infer_shape_dtype=False)
        graph.outputs = [name]
        graph.add_graph_output(squared.output[0], graph.get_dtype(name), graph.get_shape(name))
    return graph.get_nodes()


def test_beside_the_users_own_rewriters(example, frozen):
    mine = Rewriter()
    fused = process(frozen, [negate_the_output, mine, *REWRITERS, add_an_output]).make_model("test")
    assert_native(fused)
    assert mine.report.confirmed
    [wanted] = example[2]
    assert_close(run(fused, {"tokens:0": example[1]["tokens"]}), [-wanted, wanted**2])


@pytest.mark.parametrize(
    ("name", "target"),
    [*(("gru_states", target) for target in TARGETS if target != "unrolled"), ("bilstm_concat", "cpu")],
)
def test_every_target_survives_the_optimisers_that_run_afterwards(name, target, tmp_path):
    model, feeds = reference(name)
    rewriter = Rewriter(target=target)
    fused = export(model, feeds, custom_rewriter=[rewriter])
    assert {layer.status for layer in rewriter.report.layers} == {"fused"}
    assert (rewriter.report.target, rewriter.report.confirmed) == (target, True)
    onnx.checker.check_model(fused, full_check=True)
    wanted = keras_outputs(model, feeds)
    assert_close(run(fused, feeds), wanted)
    many_rows = np.arange(200) % definitions.ROWS
    assert_close(run(fused, {key: value[many_rows] for key, value in feeds.items()}), [w[many_rows] for w in wanted])

    no_rows = {key: value[:0] for key, value in feeds.items()}
    no_steps = {key: value if key.startswith("state") else value[:, :0] for key, value in feeds.items()}
    for empty in (no_rows, no_steps):
        sequence = run_apart(fused, empty, tmp_path)[0]
        assert sequence.size == 0


def test_plain_steps_need_a_signature_with_fixed_steps(caplog):
    model, feeds = reference("gru_states")
    rewriter = Rewriter(target="unrolled")
    export(model, feeds, custom_rewriter=[rewriter])
    assert not rewriter.report.ok and "pin it in the input signature" in caplog.text

    specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype, name=name) for name, x in feeds.items()]
    fused, _ = tf2onnx.convert.from_function(function_of(model), specs, custom_rewriter=[rewriter])
    assert rewriter.report.confirmed and not {"Loop", "GRU"} & set(op_counts(fused))
    assert_close(run(fused, feeds), keras_outputs(model, feeds))


def test_a_kept_loop_is_logged_and_the_others_are_fused(caplog):
    x = keras.Input((None, 4), name="x")
    swish = keras.layers.LSTM(3, activation="swish", return_sequences=True, name="odd")
    stack = [keras.layers.Masking(), swish, keras.layers.GRU(2)]
    model, feeds = keras.Model(x, definitions.applied(keras, stack, x)), definitions.features()
    fused = export(model, feeds, custom_rewriter=REWRITERS)
    assert (op_counts(fused)["Loop"], op_counts(fused)["GRU"]) == (1, 1)
    assert_close(run(fused, feeds), keras_outputs(model, feeds))
    [warning] = warnings_in(caplog)
    assert "odd" in warning
    assert "swish" in warning


def test_the_opset_is_never_raised(example, caplog):
    model, feeds, wanted = example
    rewriter = Rewriter()
    kept = export(model, feeds, opset=10, custom_rewriter=[rewriter])
    assert (opset_of(kept), op_counts(kept)["Loop"]) == (10, 1)
    assert [layer.reason_code for layer in rewriter.report.layers] == ["opset"]
    assert "opset 11" in warnings_in(caplog)[0]
    assert_close(run(kept, feeds), wanted)


def test_a_lookup_table_is_checked_on_strings_from_its_vocabulary():
    model, feeds = with_a_lookup_table()
    rewriter = Rewriter()
    fused, _ = tf2onnx.convert.from_keras(model, specs_of(model, feeds), custom_rewriter=[rewriter])
    assert (op_counts(fused)["GRU"], op_counts(fused)["Loop"]) == (1, 0)
    assert_close(run(fused, feeds), keras_outputs(model, feeds))
    assert rewriter.report.confirmed


def test_an_export_on_a_machine_with_a_gpu(request, caplog):
    model, feeds = reference("cudnn_lstm")
    wanted = keras_outputs(model, feeds)
    request.getfixturevalue("gpu_host")
    rewriter = Rewriter()
    fused = export(model, feeds, custom_rewriter=[rewriter])
    assert_native(fused)
    assert_close(run(fused, feeds), wanted)
    # Keras 3's cuDNN node runs nowhere, so its replacement is applied unconfirmed, and the log says so.
    assert rewriter.report.confirmed is not IS_KERAS_3
    assert any("could not be confirmed" in warning for warning in warnings_in(caplog)) is IS_KERAS_3


def assert_left_alone(exported, plain, example, caplog, reason):
    assert op_counts(exported) == op_counts(plain)
    assert interface(exported.graph.input) == interface(plain.graph.input)
    assert interface(exported.graph.output) == interface(plain.graph.output)
    np.testing.assert_array_equal(run(exported, example[1]), run(plain, example[1]))
    [warning] = warnings_in(caplog)
    assert "left the export as it was" in warning
    assert reason in warning


def test_a_failed_check_leaves_the_export_alone(example, plain, caplog):
    rewriter = Rewriter(atol=0, rtol=0)  # the native op rounds differently
    assert_left_alone(export(*example[:2], custom_rewriter=[rewriter]), plain, example, caplog, "parity failed")
    assert not rewriter.report.confirmed
    assert [layer.status for layer in rewriter.report.layers] == ["fusable"]


def test_a_crash_of_the_engine_leaves_the_export_alone(example, plain, caplog, monkeypatch):
    def crash(model, options):
        raise RuntimeError("out of\n\x1b[31mluck")

    monkeypatch.setattr(_fuse, "fuse_model", crash)
    exported = export(*example[:2], custom_rewriter=REWRITERS)
    assert_left_alone(exported, plain, example, caplog, "out of \\x1b[31mluck")


def test_a_rewrite_that_could_not_be_checked_is_not_applied(example, plain, caplog, monkeypatch):
    def skip_the_checks(model, options):
        return fuse_model(model, dataclasses.replace(options, check=False))

    fuse_model = _fuse.fuse_model
    monkeypatch.setattr(_fuse, "fuse_model", skip_the_checks)
    assert_left_alone(export(*example[:2], custom_rewriter=REWRITERS), plain, example, caplog, "could not be confirmed")


def test_damage_on_the_way_back_into_tf2onnx_is_caught(example, plain, caplog, monkeypatch):
    def damage(graph, model):
        duplicate = with_contents(graph, model)
        negate_the_output(duplicate, [])
        [node] = [node for node in duplicate.get_nodes() if node.type == "RealDiv"]
        node.type = "Div"
        return duplicate

    with_contents = _bridge.with_contents
    monkeypatch.setattr(_bridge, "with_contents", damage)
    assert_left_alone(export(*example[:2], custom_rewriter=REWRITERS), plain, example, caplog, "tf2onnx's optimisers")


def test_the_plugin_fuses_what_convert_fuses():
    model, feeds = reference("unrolled_gru")
    rewriter = Rewriter(check=False)
    fused = export(model, feeds, custom_rewriter=[rewriter])
    assert op_counts(fused)["GRU"] == op_counts(maskfuse.fuse(export(model, feeds), check=False).model)["GRU"] == 1
    assert not rewriter.report.confirmed
    assert_close(run(fused, feeds), keras_outputs(model, feeds))


def test_bad_options_fail_at_once():
    with pytest.raises(MaskfuseError, match="target must be one of"):
        Rewriter(target="tpu")
