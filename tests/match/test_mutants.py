"""One change to a real export must give a kept loop or an equal model; damage must never give a traceback."""

import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import EXPORTS, assert_close, export_id, nodes, stored

import maskfuse
from maskfuse.graph.model import Model
from maskfuse.runtime import session as runtime
from maskfuse.runtime.child import Crashed

pytestmark = pytest.mark.thorough

NAMES = ("lstm_embedding", "report3", "backwards", "bidirectional", "states", "hard_sigmoid", "cells", "unrolled")
CUSTOM = [path for path in EXPORTS if path.stem in ("keep_swish", "keep_layer_norm", "keep_extra_term")]
SOURCES = [path for path in EXPORTS if any(name in path.stem for name in NAMES) and "cudnn" not in path.stem]
OTHER = {"Add": "Mul", "Mul": "Sub", "Sub": "Add", "Tanh": "Sigmoid", "Sigmoid": "Relu", "Less": "LessOrEqual"}
OTHER |= {"Min": "Max", "Max": "Min", "And": "Or"}


class Mutant:
    """Each method makes one kind of change, or raises IndexError if the model has no place for it."""

    def __init__(self, model, rng):
        self.model, self.rng = model, rng
        self.loops = [node for node in model.graph.node if node.op_type == "Loop"]
        self.loop = rng.choice(self.loops) if self.loops else None
        self.body = self.loop.attribute[0].g if self.loop else model.graph
        self.graph = self.body if rng.random() < 0.75 else model.graph

    def pick(self, *kinds, graph=None):
        graph = graph or self.graph
        return self.rng.choice([(at, node) for at, node in enumerate(graph.node) if not kinds or node.op_type in kinds])

    def constant(self, array):
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), "mutant"))
        return "mutant"

    def nudge(self, node):
        known = {tensor.name: tensor for tensor in (*self.model.graph.initializer, *self.body.initializer)}
        slot = self.rng.choice([slot for slot, name in enumerate(node.input) if name in known])
        array = numpy_helper.to_array(known[node.input[slot]]).copy()
        array.flat[self.rng.choice(range(array.size))] += self.rng.choice([-1, 1, 2])
        node.input[slot] = self.constant(array)

    def operator(self):
        _, node = self.pick(*OTHER)
        node.op_type = OTHER[node.op_type]

    def operand(self):
        at, node = self.pick()
        earlier = [name for other in self.graph.node[max(0, at - 15) : at] for name in other.output]
        node.input[self.rng.choice(range(len(node.input)))] = self.rng.choice(
            [*earlier, *(v.name for v in self.graph.input)]
        )

    def a_constant(self):
        self.nudge(self.pick()[1])

    def axis(self):
        attribute = self.rng.choice(
            [a for node in self.graph.node for a in node.attribute if "axis" in a.name or a.name == "perm"]
        )
        attribute.i = int(attribute.i == 0) if attribute.name != "perm" else 0
        attribute.ints[:] = self.rng.sample(list(attribute.ints), len(attribute.ints))
        attribute.ClearField("i" if attribute.name == "perm" else "ints")

    def counter_start(self):
        self.rng.choice(self.loops).input[2] = self.constant(np.int32(self.rng.choice([-1, 1, 2])))

    def counter_stride(self):
        counter = self.rng.choice(self.loops).attribute[0].g.input[2].name
        self.nudge(
            self.rng.choice([node for node in self.body.node if node.op_type == "Add" and counter in node.input])
        )

    def trip_count(self):
        # Not 0: ONNX Runtime's Concat lets the empty result through, and fills its place with stale memory.
        self.rng.choice(self.loops).input[0] = self.constant(np.int64(self.rng.randint(1, 8)))

    def polarity(self):
        _, node = self.pick("Not")
        node.op_type = "Identity"

    def time_index(self):
        at, node = self.pick("Gather", graph=self.body)
        inputs = [node.input[1], self.constant(np.int32(self.rng.choice([-1, 1])))]
        node.input[1] = "moved"
        self.body.node.insert(
            at, helper.make_node(self.rng.choice(["Add", "Sub"]), inputs[:: self.rng.choice([1, -1])], ["moved"])
        )

    def unmasked_state(self):
        made = {node.output[0]: node for node in self.body.node}
        _, node = self.pick("Add", graph=self.body)
        product = made.get(self.rng.choice(node.input))
        node.input[:] = [self.rng.choice(product.input if product else [])]
        node.op_type = "Identity"

    def inner_value(self):
        _, node = self.pick("Sigmoid", "Tanh", "Mul", "Add", graph=self.body)
        self.body.node.append(helper.make_node("Identity", node.output, ["inner"]))
        self.body.output.add(name="inner")
        if self.loop:
            self.loop.output.append("exported")
            self.model.graph.output.add(name="exported")


CHANGES = [Mutant.operator, Mutant.operand, Mutant.a_constant, Mutant.axis, Mutant.counter_start, Mutant.counter_stride]
CHANGES += [Mutant.trip_count, Mutant.polarity, Mutant.time_index, Mutant.unmasked_state, Mutant.inner_value]

# These leave no recurrent layer that runs once over its sequence.
NEVER_FUSED = [Mutant.counter_start, Mutant.counter_stride, Mutant.trip_count]


def outputs(model, feeds, child):
    with child.load(Model.of(model)) as session:
        return session.run(feeds)


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
@pytest.mark.parametrize("target", ["generic", "cpu", "unrolled"])
def test_a_mutant_is_kept_or_still_equal(change, target, monkeypatch):
    rng, tried, fused = random.Random(change.__name__), 0, 0
    with contextlib.ExitStack() as stack:
        child = stack.enter_context(runtime.Runtime(threads=1))
        for _ in range(400):
            path = rng.choice(SOURCES if target == "generic" else CUSTOM)
            model, feeds = onnx.load(path), stored(path)[0]
            try:
                change(Mutant(model, rng))
                with monkeypatch.context() as patch:
                    patch.setattr(runtime, "TIME_LIMIT_SECONDS", 1)  # some mutants loop for ever
                    want = outputs(model, feeds, child)
            except (IndexError, runtime.Rejected):
                continue
            except Crashed:
                child = stack.enter_context(runtime.Runtime(threads=1))
                continue
            if all(np.isfinite(array).all() and np.abs(array).max(initial=0) < 1e3 for array in want):
                print(export_id(path))
                fix = {name: array.shape for name, array in feeds.items()} if target == "unrolled" else None
                result = maskfuse.fuse(model, check=False, target=target, fix=fix)
                assert_close(outputs(result.model, feeds, child), want)
                fused += any(layer.status == "fused" for layer in result.report.layers)
                if (tried := tried + 1) == (30 if target == "generic" else 12):
                    break
    assert tried >= 10
    # A matcher that kept everything would agree with every mutant.
    assert fused or change in NEVER_FUSED


def damage(model, rng):
    every = list(nodes(model.graph))
    node, tensor = rng.choice(every), rng.choice(model.graph.initializer)
    graph = rng.choice([model.graph, *(a.g for other in every for a in other.attribute if a.HasField("g"))])
    attribute = rng.choice([a for other in every for a in other.attribute])
    rng.choice(
        [
            lambda: node.input and node.input.pop(),
            lambda: node.output and node.output.pop(),
            lambda: node.input.append(rng.choice(rng.choice(every).output or [""])),
            lambda: node.input.insert(0, ""),
            lambda: node.ClearField("attribute"),
            lambda: setattr(node, "op_type", rng.choice(every).op_type),
            lambda: setattr(node, "domain", "elsewhere"),
            lambda: setattr(attribute, "type", rng.choice([1, 2, 3, 4, 5, 7])),
            lambda: setattr(attribute, "i", rng.choice([-9, 9, 2**40])),
            lambda: attribute.ints.append(rng.choice([-9, 0, 9])),
            lambda: setattr(tensor, "data_type", rng.choice([0, 1, 6, 7, 8, 9, 16, 99])),
            lambda: tensor.dims.append(rng.choice([0, 1, -1, 2**40])),
            lambda: setattr(tensor, "raw_data", rng.randbytes(rng.choice([3, len(tensor.raw_data)]))),
            lambda: graph.node and graph.node.pop(rng.randrange(len(graph.node))),
            lambda: graph.input and graph.input.pop(),
            lambda: len(graph.output) > 1 and graph.output.pop(0),
            lambda: graph.input and graph.input[0].ClearField("type"),
            lambda: setattr(model.opset_import[0], "version", rng.choice([0, 1, 7, 9, 999])),
        ]
    )()


@pytest.mark.parametrize("seed", range(10))
def test_damage_gives_a_refusal_or_a_clear_error(seed):
    rng, outcomes = random.Random(seed), set()
    for _ in range(60):
        model = onnx.load(rng.choice(EXPORTS))
        for _ in range(rng.randint(1, 3)):
            damage(model, rng)
        target = rng.choice(["generic", "portable", "cpu"])
        try:
            layers = maskfuse.fuse(model, check=False, target=target, traced_on="nvidia").report.layers
        except maskfuse.MaskfuseError as error:
            assert str(error).startswith("the model is not valid ONNX")
        else:
            assert all(layer.reason for layer in layers if layer.status == "kept")
            outcomes |= {layer.status for layer in layers}
    assert outcomes == {"kept", "fused"}


def test_nesting_past_the_limit():
    model = onnx.load(EXPORTS[0])
    graph = helper.make_graph([], "leaf", [], model.graph.input)
    for _ in range(18):
        leaf = helper.make_graph([], "leaf", [], model.graph.input)
        node = helper.make_node("If", [model.graph.input[0].name], ["y"], then_branch=graph, else_branch=leaf)
        graph = helper.make_graph([node], "level", [], [onnx.ValueInfoProto(name="y")])
    model.graph.node.extend(graph.node)
    with pytest.raises(maskfuse.MaskfuseError, match="more than 16 deep"):
        maskfuse.fuse(model)
