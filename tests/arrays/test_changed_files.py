import os

import numpy as np
import pytest

from datamodules import DataError
from datamodules.cache import entries
from tests.arrays.reading import in_order, joined, numbered, saved
from tests.training import ready

ROWS = 20_000
LARGE = numbered(ROWS, 64)  # Over 4 MB, so it is not hashed whole.


def test_a_large_file_that_is_saved_again_is_noticed(tmp_path):
    data = in_order(saved(tmp_path, "x", LARGE), batch_size=ROWS)
    loader = data.train_dataloader()
    (tmp_path / "x.npy").chmod(0o600)
    assert len(joined(loader)) == ROWS
    saved(tmp_path, "x", np.where(LARGE == 70, np.nan, LARGE))
    with pytest.raises(DataError, match=r"x.npy changed while it was in use"):
        joined(loader)
    assert len(joined(ready(data).train_dataloader())) == ROWS - 1


def test_edits_through_an_open_map_are_noticed_each_time(tmp_path):
    array = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", LARGE.dtype, LARGE.shape)
    array[:] = LARGE
    data = in_order(array, batch_size=ROWS)
    for stop in (400, 800):
        loader = ready(data).train_dataloader()
        array[1:stop] = np.nan
        with pytest.raises(DataError, match="changed while it was in use"):
            joined(loader)
        assert len(joined(in_order(tmp_path / "x.npy").train_dataloader())) == ROWS + 1 - stop


@pytest.mark.parametrize("count", [1, 200])
def test_a_file_that_is_made_shorter_within_an_epoch_is_named(tmp_path, count):
    paths = [saved(tmp_path, f"x_{n}", some) for n, some in enumerate(np.split(LARGE, count))]
    batches = iter(in_order(paths, num_workers=0, batch_size=10).train_dataloader())
    next(batches)
    os.truncate(paths[-1], 200)
    with pytest.raises(DataError, match=f"{paths[-1].name}.*shorter"):
        list(batches)


def test_a_file_that_is_made_shorter_after_many_batches_is_named(tmp_path):
    paths = [saved(tmp_path, f"x_{n}", some) for n, some in enumerate(np.split(LARGE, 200))]
    one, last = in_order(paths).parts["train"].data.arrays.inputs[""], np.array([ROWS - 1])
    for _ in range(20):
        assert one.take(last)[0, 0] == LARGE[-1, 0]
    os.truncate(paths[-1], 200)
    for _ in range(2):
        with pytest.raises(DataError, match=f"{paths[-1].name}.*shorter"):
            one.take(last)


def test_a_folder_with_brackets_in_its_name_is_taken_literally(tmp_path):
    for name, value in (("run[1]", 7), ("run1", 8)):
        (tmp_path / name).mkdir()
        saved(tmp_path / name, "x", np.full(2, value))
    assert joined(in_order(tmp_path / "run[1]" / "*.npy").train_dataloader()).tolist() == [7, 7]


def test_damage_to_an_unpacked_archive_never_reaches_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "MOST_BULK_BYTES_VERIFIED_ON_OPENING", 0)
    x, options = (
        LARGE[:, :60].astype(np.int64),
        {"cache_dir": tmp_path / "cache", "batch_size": 500},
    )
    np.savez_compressed(tmp_path / "x.npz", x=x)
    in_order(tmp_path / "x.npz", **options).summary()
    with next(tmp_path.glob("cache/npz-*/*/array.npy")).open("r+b") as file:
        file.seek(300_000)
        file.write(bytes(4096))
    with pytest.raises(DataError, match="cache"):
        joined(in_order(tmp_path / "x.npz", **options).train_dataloader())
    assert (joined(in_order(tmp_path / "x.npz", **options).train_dataloader()) == x).all()
