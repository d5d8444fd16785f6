"""Which steps of which rows are valid, for each way of padding."""

from __future__ import annotations

import numpy as np

from maskfuse.graph.protos import Array

PATTERNS = ("end", "front", "holes", "empty row", "full", "one step")
MIXED = "mixed"
# As mixed, but the first row has just one padded step. Even a batch of one then has many valid steps.
BUSY = "busy"
# No padding, and a NaN in one step of the first row.
NAN = "nan"


def valid_steps(pattern: str, batch: int, steps: int, rng: np.random.Generator) -> Array:
    """Draws [batch, steps] booleans that are true at the valid steps.

    Unless the pattern is "full", every row has some padding if it has more than one step.
    """
    if pattern == BUSY:
        valid = _mixed(batch, steps, rng)
        valid[0] = np.arange(steps) != 1
        return valid
    if pattern == MIXED:
        return _mixed(batch, steps, rng)
    lengths = rng.integers(low=max(1, steps // 10), high=max(2, steps), size=batch)
    if pattern == "one step":
        lengths[:] = 1
    elif pattern == "empty row":
        lengths[rng.integers(batch)] = 0
    valid = place(pattern, lengths, steps, rng)
    if pattern == "holes" and steps > 2:
        # A shuffle can leave a short row in one piece, so the first row gets a hole for certain.
        valid[0, :3] = [True, False, True]
    return valid


def _mixed(batch: int, steps: int, rng: np.random.Generator) -> Array:
    """Valid steps whose rows take each of the patterns in turn, starting from a random one."""
    first = rng.integers(len(PATTERNS))
    rows = []
    for row in range(batch):
        pattern = PATTERNS[(first + row) % len(PATTERNS)]
        rows.append(valid_steps(pattern, 1, steps, rng))
    return np.concatenate(rows)


def put_nan(features: Array, time_axis: int) -> None:
    """Overwrites the middle step of the first row with NaN, in place."""
    batch_major = np.moveaxis(features, time_axis, 1)
    middle = batch_major.shape[1] // 2
    batch_major[0, middle] = np.nan


def label(pattern: str) -> str:
    """What reports call a pattern."""
    return MIXED if pattern == BUSY else pattern


def place(pattern: str, lengths: Array, steps: int, rng: np.random.Generator) -> Array:
    """Booleans for rows with these numbers of valid steps. The padding is at the end, in front, or scattered."""
    valid: Array = np.arange(steps) < lengths[:, None]
    if pattern in ("full", NAN):
        return np.ones_like(valid)
    if pattern == "end":
        return valid
    if pattern == "front":
        return valid[:, ::-1]
    return rng.permuted(valid, axis=1)
