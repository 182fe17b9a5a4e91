from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

from datamodules import BalancedSampler, DataError

LABELS = np.array([0] * 900 + [1] * 100)


def test_two_ranks_share_one_balanced_draw_and_epochs_differ():
    whole = BalancedSampler(LABELS)
    ranks = [BalancedSampler(LABELS, num_replicas=2, rank=rank) for rank in range(2)]
    epochs = []
    for _ in range(2):
        drawn = [row for sampler in ranks for row in sampler]
        assert Counter(drawn) == Counter(whole)
        assert np.bincount(LABELS[drawn]).tolist() == [500, 500]
        epochs.append({row for row in drawn if row < 900})
    assert len(epochs[0]) == 500 and epochs[0] != epochs[1]


def test_it_drives_a_plain_loader_from_text_labels_and_follows_set_epoch():
    sampler = BalancedSampler(np.array(["cat", "dog"])[LABELS].tolist(), "undersample")
    sampler.set_epoch(3)
    first, second = (next(iter(DataLoader(LABELS, 1000, sampler=sampler))) for _ in range(2))
    assert len(first) == 200 and first.sum() == 100 and first.equal(second)


def test_more_rows_than_torch_multinomial_takes():
    labels = np.zeros(2**24 + 1, np.uint8)
    labels[-10:] = 1
    rows = iter(BalancedSampler(labels))
    assert labels[[next(rows) for _ in range(4000)]].mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("labels", [[], [[1, 0], [0, 1]], [1.0, float("nan")], ["a", None]])
def test_unusable_labels_are_refused(labels):
    with pytest.raises(DataError, match="labels"):
        BalancedSampler(labels)
