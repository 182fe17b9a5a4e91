"""No damaged cache is trusted: each file of each kind of cache is damaged in turn."""

import gc
import json
import pickle
import shutil

import numpy as np
import pytest

from datamodules import DataError, MemmapDataModule, TokenDataModule
from datamodules.cache import blobs, checksums, entries
from recipes.command import main
from tests.cache.damage import DAMAGES, damage
from tests.text.support import numbered_chats, usual_tokenizer
from tests.training import as_bytes, ready


@pytest.fixture(autouse=True)
def like_large_data(monkeypatch):
    """Bulk data is verified only as it is read, and a read covers only some of its blocks."""
    monkeypatch.setattr(entries, "MOST_BULK_BYTES_VERIFIED_ON_OPENING", 0)
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 256)


def batches(make, cache_dir):
    data = ready(make(cache_dir=cache_dir, val_split=0.2, batch_size=8, num_workers=0))
    for loader in (data.train_dataloader(), data.val_dataloader()):
        yield from map(as_bytes, loader)


def files_to_damage(cache_dir):
    """Each file, but of the packs, which are all alike, only one; and whether it is bulk data."""
    for manifest in sorted(cache_dir.rglob("manifest.json")):
        files = json.loads(manifest.read_bytes())["files"]
        for path in sorted(manifest.parent.iterdir()):
            if not path.match("pack-*") or path.name == blobs.pack_name(1):
                yield path.relative_to(cache_dir), files.get(path.name, {}).get("bulk", False)


def assert_no_damage_reaches_a_batch(make, folder, seed=0):
    rng = np.random.default_rng(seed)
    expected = list(batches(make, folder / "whole"))
    files = list(files_to_damage(folder / "whole"))
    assert files
    for file, is_bulk in files:
        # Each reader of bulk data has to do the verifying, so that gets every kind of damage.
        for how in DAMAGES if is_bulk else [rng.choice(DAMAGES)]:
            cache_dir = shutil.copytree(folder / "whole", folder / "damaged")
            damage(cache_dir / file, how, rng)
            try:
                for batch, right in zip(batches(make, cache_dir), expected, strict=True):
                    assert batch == right, f"{file} was {how}"
            except DataError as error:
                assert is_bulk and str(cache_dir) in str(error), f"{file} was {how}: {error}"
                assert list(batches(make, cache_dir)) == expected
            shutil.rmtree(cache_dir)


def test_the_cache_of_each_datamodule(case, tmp_path):
    if not case.caches:
        pytest.skip("has no cache")
    assert_no_damage_reaches_a_batch(case.make, tmp_path)


def test_the_cache_of_tokenised_text(tmp_path):
    texts = [chat["messages"][1]["content"] * 3 for chat in numbered_chats(40)]
    path = tmp_path / "text.jsonl"
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))

    def make(**options):
        return TokenDataModule(path, 16, tokenizer=usual_tokenizer(), **options)

    assert_no_damage_reaches_a_batch(make, tmp_path)


def test_the_cache_of_a_compressed_npz(tmp_path):
    path = tmp_path / "data.npz"
    np.savez_compressed(path, x=np.random.default_rng(0).random((60, 20)), y=np.arange(60) % 3)
    assert_no_damage_reaches_a_batch(lambda **options: MemmapDataModule(path, **options), tmp_path)


@pytest.mark.usefixtures("quick_collections")
def test_workers_that_start_late_find_a_cache_that_was_replaced_and_cleared(own_case, tmp_path):
    if not own_case.caches:
        pytest.skip("has no cache")
    options = {"cache_dir": tmp_path / "cache", "num_workers": 0}
    loader = ready(own_case.make(**options)).train_dataloader()
    for_a_worker = pickle.dumps(loader)
    for path in own_case.folder.rglob("*.*"):
        path.touch()
    ready(own_case.make(**options))
    gc.collect()
    main(["cache", "clear", "--cache_dir", str(tmp_path / "cache")])
    assert list(map(as_bytes, pickle.loads(for_a_worker))) == list(map(as_bytes, loader))
