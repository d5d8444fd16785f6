"""The rules for what a masked step emits, which every source form shares."""

import pytest

from maskfuse.match.emits import cheapest, emits_of_start, possible_emits


def test_without_a_mask_every_kind_is_right_and_the_state_is_chosen():
    emits = possible_emits(has_mask=False, is_zero=False)
    assert emits == {"state", "previous", "zero"}
    assert cheapest(emits) == "state"


def test_a_value_that_is_neither_zero_nor_repeated_is_no_output():
    assert cheapest(possible_emits(has_mask=True, is_zero=False)) is None


def test_repeating_a_zeroed_output_gives_no_zeros():
    assert possible_emits(has_mask=True, is_zero=False, repeated={"zero", "previous"}) == {"previous"}


def test_zeros_at_the_first_step_are_also_the_previous_output():
    start = emits_of_start(None, "initial state")
    assert possible_emits(has_mask=True, is_zero=True, repeated=start) == {"zero", "previous"}


@pytest.mark.parametrize(
    ("start", "initial_state", "expected"),
    [
        (None, None, {"state", "previous"}),
        (None, "h0", {"previous"}),
        ("h0", "h0", {"state"}),
        ("other", "h0", set()),
        ("other", None, set()),
    ],
)
def test_the_start_of_a_held_value_decides_its_kind(start, initial_state, expected):
    assert emits_of_start(start, initial_state) == expected
