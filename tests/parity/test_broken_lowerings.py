"""Breaks each lowering in several ways. The check must catch every one."""

import numpy as np
import pytest
from graphs import build
from support import BOTH

import maskfuse
from maskfuse.graph.builder import Builder
from maskfuse.lower import lanes, loop_batch, merged, native, plain_steps, products, steering
from maskfuse.lower.counts import ONE, ZERO
from maskfuse.lower.masked import Masked

WIDE = {"features": 24, "units": 32, "scale": 0.2}
# Each lowering: a target, and a layer for which it writes that. A fixed batch of 8 never takes the large branches.
LOWERINGS = {
    "native ops": ("generic", {"directions": BOTH}),
    "steering": ("portable", {"outputs": ("cell",)}),
    "lanes": ("cpu", {**WIDE, "batch": 8}),
    "branches": ("cpu", WIDE),
    "lean Loop": ("cpu", {**WIDE, "cell": "rnn"}),
    "pair": ("cuda", {"directions": BOTH}),
    "stack": ("cuda", {"layers": 2}),
    "plain steps": ("unrolled", {"steps": 4, "cell": "gru"}),
}


def wrap(patch, owner, name, change):
    """`change` gets the original function, and then its arguments."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: change(original, *args, **kwargs))


def lengths_one_short(patch):
    def shorten(init, self, *args):
        init(self, *args)
        self.lengths = self.builder.maximum(self.builder.op("Sub", self.lengths, ONE), ONE)

    wrap(patch, Masked, "__init__", shorten)


def outputs_one_step_late(patch):
    def earlier(places, self, output):
        return self.builder.maximum(self.builder.op("Sub", places(self, output), ONE), ZERO)

    wrap(patch, Masked, "_shown_steps", earlier)


def gates_swapped(patch):
    def swapped(arrays, cell):
        kernel, *others = arrays(cell)
        first, second, *rest = np.split(kernel, max(2, len(cell.gates)))
        return np.concatenate([second, first, *rest]), *others

    wrap(patch, native, "_arrays", swapped)


def gates_swapped_in_the_steps(patch):
    wrap(patch, products.JointProducts, "gate", lambda gate, self, index, hidden: gate(self, max(0, 1 - index), hidden))


def mask_one_step_late(patch):
    wrap(
        patch, plain_steps._WrittenLayer, "__init__", lambda init, *args: init(*args[:-1], [*args[-1][1:], args[-1][0]])
    )


def weak_steering(patch):
    patch.setattr(steering, "_push_needed", lambda cell: 5.0)


def cell_state_not_reset(patch):
    patch.setitem(steering.RESET, "LSTM", (-1, -1, 1, 0))


def lanes_one_step_off(patch):
    def shifted(packed, self, *args):
        sequence = packed(self, *args)
        return type(sequence)(**vars(sequence) | {"start": self.builder.op("Sub", self.start, self.stride)})

    wrap(patch, lanes.Lanes, "packed", shifted)


def rows_left_sorted(patch):
    def unsorted(init, self, packing, *args):
        init(self, packing, *args)
        self._columns = packing.counts.row_numbers

    wrap(patch, loop_batch.ShrinkingBatch, "__init__", unsorted)


def bias_lost_in_the_loop(patch):
    def without_bias(self, builder, x, index):
        return builder.op("Gemm", x, self.kernels[index], np.float32([0]), transB=1)

    patch.setattr(products.GateWeights, "input_product", without_bias)


def directions_swapped(patch):
    wrap(patch, merged, "_side_by_side", lambda join, cells: join(cells[::-1]))


def upper_layer_starts_early(patch):
    wrap(
        patch,
        Builder,
        "op",
        lambda op, self, kind, *a, **k: op(self, kind, *((a[0], -1 + a[1]) if kind == "Greater" else a), **k),
    )


FAULTS = {
    "native ops": [lengths_one_short, outputs_one_step_late, gates_swapped],
    "steering": [lengths_one_short, gates_swapped, weak_steering],
    "lanes": [lanes_one_step_off, gates_swapped, cell_state_not_reset, weak_steering],
    "branches": [lanes_one_step_off, cell_state_not_reset, rows_left_sorted, bias_lost_in_the_loop],
    "lean Loop": [outputs_one_step_late, gates_swapped, rows_left_sorted, bias_lost_in_the_loop],
    "pair": [lengths_one_short, gates_swapped, directions_swapped],
    "stack": [outputs_one_step_late, gates_swapped, upper_layer_starts_early],
    "plain steps": [mask_one_step_late, gates_swapped_in_the_steps],
}


@pytest.mark.parametrize(("lowering", "fault"), [(name, fault) for name in FAULTS for fault in FAULTS[name]])
@pytest.mark.quick(
    "native ops-lengths_one_short",
    "steering-weak_steering",
    "branches-cell_state_not_reset",
    "lean Loop-rows_left_sorted",
    "pair-directions_swapped",
    "stack-upper_layer_starts_early",
    "plain steps-mask_one_step_late",
)
def test_the_check_catches(lowering, fault, monkeypatch):
    target, layer = LOWERINGS[lowering]
    fault(monkeypatch)
    with pytest.raises(maskfuse.ParityError, match="parity failed for layer") as caught:
        maskfuse.fuse(build(**layer), target=target, threads=1)
    assert "cannot load" not in str(caught.value)


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.quick("branches")
def test_the_check_passes_it_unbroken(lowering):
    target, layer = LOWERINGS[lowering]
    assert maskfuse.fuse(build(**layer), target=target, threads=1).report.confirmed
