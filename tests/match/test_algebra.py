"""Spellings of one equation have one normal form, and different equations do not."""

import numpy as np
import pytest

from maskfuse.ir.refusal import Refusal
from maskfuse.match.algebra import Atoms, Value

W, R = np.random.default_rng(0).normal(size=(2, 3, 6))
B = np.arange(6.0)


@pytest.fixture
def leaves():
    atoms = Atoms()
    return atoms.leaf("x", 3).value, atoms.leaf("h", 3).value


def test_a_split_after_one_product_is_a_product_for_each_gate(leaves):
    x, h = leaves
    whole = (x @ W + h @ R + Value.constant(B, 6)).through("Tanh")
    own = (h @ R[:, 3:] + Value.constant(B[3:], 3) + x @ W[:, 3:]).through("Tanh")
    assert whole.columns(slice(3, 6)).equals(own)
    assert not whole.columns(slice(0, 3)).equals(own)


def test_both_spellings_of_a_gru_update(leaves):
    x, h = leaves
    z, n = (x @ W[:, :3]).through("Sigmoid"), (x @ W[:, 3:]).through("Tanh")
    assert (z * h + (1 - z) * n).equals(n + z * (h - n))
    assert not (z * h + (1 - z) * n).equals(z * n + (1 - z) * h)


def test_the_complement_of_a_gate_is_a_gate(leaves):
    x, _ = leaves
    gate = (x @ W).through("Sigmoid")
    assert (x @ -W).through("Sigmoid").equals(1 - gate)


def test_spellings_of_a_hard_sigmoid(leaves):
    x, _ = leaves
    plain = (x * (1 / 6) + 0.5).clip(0, 1)
    assert ((x + 3).clip(0, 6) * (1 / 6)).equals(plain)
    assert (x * (1 / 6) + 0.5).clip(-np.inf, 1).clip(0, np.inf).equals(plain)
    assert not (x * 0.2 + 0.5).clip(0, 1).equals(plain)


def test_weights_are_equal_only_up_to_float32_rounding(leaves):
    x, _ = leaves
    assert (x @ W).equals(x @ W.astype(np.float32).astype(np.float64))
    assert not (x @ W).equals(x @ (W * (1 + 1e-5)))


def test_division_by_an_atom(leaves):
    x, h = leaves
    gate = x.through("Sigmoid")
    quotient, rest = (gate * h + x * 2).divided_by(h.atoms()[0])
    assert quotient.equals(gate)
    assert rest.equals(x + x)


def test_a_polynomial_is_refused_before_it_explodes(leaves):
    x, h = leaves
    with pytest.raises(Refusal, match="computes more than an LSTM"):
        for _ in range(8):
            x = x * (x + h)
