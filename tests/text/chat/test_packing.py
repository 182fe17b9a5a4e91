import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from datamodules.text.batches import packed_batch
from datamodules.text.chat.sources import best_fit


def rooms_left_one_by_one(lengths, capacity):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((room or capacity) - length)
    return sorted(rooms)


@given(st.lists(st.integers(1, 24), min_size=1, max_size=80), st.integers(24, 60))
def test_rows_are_those_of_best_fit_done_one_sequence_at_a_time(lengths, capacity):
    fill = np.bincount(best_fit(np.array(lengths), capacity), lengths)
    assert sorted(capacity - fill) == rooms_left_one_by_one(lengths, capacity)


def test_positions_restart_and_neither_first_tokens_nor_padding_have_loss():
    batch = packed_batch(
        np.arange(10, 19), np.ones(9, bool), np.array([3, 2, 4]), [2, 1, 0], pad_id=7
    )
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0], [0, 1, 2, 3, 4]]
    assert batch["input_ids"].tolist() == [[10, 11, 12, 13, 14], [15, 16, 17, 18, 7], [7] * 5]
    assert batch["labels"].clamp(min=0).tolist() == [
        [0, 11, 12, 0, 14],
        [0, 16, 17, 18, 0],
        [0] * 5,
    ]
    assert batch["use_cache"] is False and "attention_mask" not in batch
