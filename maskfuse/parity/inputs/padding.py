"""Which steps of which rows are valid, for each way of padding."""

from __future__ import annotations

import numpy as np

from maskfuse.graph.protos import Array

PATTERNS = ("end", "front", "holes", "empty row", "full", "one step")
MIXED = "mixed"
# Mixed, under a first row with just one hole. Even a batch of one then has many valid steps.
BUSY = "busy"
# No padding, and a NaN in one step of the first row.
NAN = "nan"


def valid_steps(pattern: str, batch: int, steps: int, rng: np.random.Generator) -> Array:
    """As [batch, steps] booleans. Unless the pattern is "full", every row has padding if there is room for any."""
    if pattern == BUSY:
        return np.concatenate([[np.arange(steps) != 1], valid_steps(MIXED, batch, steps, rng)[1:]])
    if pattern == MIXED:
        first = rng.integers(len(PATTERNS))
        rows = [valid_steps(PATTERNS[(first + row) % len(PATTERNS)], 1, steps, rng) for row in range(batch)]
        return np.concatenate(rows)
    lengths = rng.integers(max(1, steps // 10), max(2, steps), batch)
    if pattern == "one step":
        lengths[:] = 1
    elif pattern == "empty row":
        lengths[rng.integers(batch)] = 0
    valid = place(pattern, lengths, steps, rng)
    if pattern == "holes" and steps > 2:
        valid[0, :3] = True, False, True  # a shuffle can leave a short row in one piece
    return valid


def put_nan(features: Array, time_axis: int) -> None:
    steps = np.moveaxis(features, time_axis, 1)
    steps[0, steps.shape[1] // 2] = np.nan


def label(pattern: str) -> str:
    """What reports call it."""
    return MIXED if pattern == BUSY else pattern


def place(pattern: str, lengths: Array, steps: int, rng: np.random.Generator) -> Array:
    """Rows with so many valid steps, and their padding where the pattern has it."""
    valid: Array = np.arange(steps) < lengths[:, None]
    if pattern in ("full", NAN):
        return np.ones_like(valid)
    return valid if pattern == "end" else valid[:, ::-1] if pattern == "front" else rng.permuted(valid, axis=1)
