"""Training on photos that outgrow the local disk."""

import json
import math
import pickle
import re
import shutil
from collections import Counter
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from datamodules import (
    ChatSFTDataModule,
    DataError,
    ImageFolderDataModule,
    MemmapDataModule,
    TokenDataModule,
)
from datamodules.arrays import windows
from datamodules.cache import Cache, fetching, shards
from datamodules.cache.remote import RemoteFolder
from datamodules.common.checks import optional_size
from datamodules.images.storage import build
from datamodules.loading import run, shard_shuffle
from tests.cache.fetching import bytes_on_disk, node, objects_in, uploaded_since  # noqa: F401
from tests.text.support import usual_tokenizer
from tests.training import SaveAt, Toy, as_bytes, quiet_trainer, ready

# ruff: noqa: F811
COUNT, SIDE = 240, 208
SET_BYTES = COUNT * SIDE * SIDE * 3
LIMIT = SET_BYTES // 5
VALUES = np.arange(1 << 20)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """With the folder of a remote cache that holds them, and every sample's bytes."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(COUNT):
        (class_folder := folder / "data" / f"class{number % 3}").mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
        image.resize((SIDE, SIDE), Image.Resampling.NEAREST).save(class_folder / f"{number}.bmp")
    made = SimpleNamespace(data=folder / "data", bucket=folder / "bucket")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 1 << 19)
        # The files' versions decide where shards end, and they hold the time of writing.
        groups = partial(build.stable_groups, rng.integers(0, 1 << 63, COUNT, np.uint64))
        patch.setattr(build, "stable_groups", lambda _, size: groups(size))
        made.samples = Counter(samples(module(made).train_dataloader()))
    return made


def module(photos, url=None, **options):
    usual = {"image_size": 8, "max_size": SIDE, "crop": False, "flip": False, "normalize": "raw"}
    usual |= {"batch_size": 4, "val_split": 0, "cache_dir": url or f"file://{photos.bucket}"}
    return ready(ImageFolderDataModule(photos.data, **usual | options))


def samples(batches):
    return [as_bytes(sample) for batch in batches for sample in zip(*batch, strict=True)]


@pytest.fixture
def fetched(monkeypatch):
    """The size of each shard of photos that was fetched."""
    sizes, read = [], RemoteFolder.read

    def counting_read(self, name, *span):
        content = read(self, name, *span)
        sizes.extend([len(content)] if content and len(content) % (SIDE * SIDE * 3) == 0 else [])
        return content

    monkeypatch.setattr(RemoteFolder, "read", counting_read)
    return sizes


def test_two_nodes_stay_within_the_limit_and_fetch_the_set_about_once(
    photos, node, fetched, monkeypatch
):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 20)
    epochs = [[], []]
    for rank in range(2):
        folder = node(f"node{rank}")
        loader = module(photos, local_cache_size=LIMIT).train_dataloader()
        monkeypatch.setattr(run, "plain_run", lambda *_, rank=rank: run.Run(rank, 2))
        for epoch in epochs:
            for batch in loader:
                epoch += samples([batch])
                assert bytes_on_disk(folder) <= LIMIT
    assert epochs[0] != epochs[1]
    assert Counter(epochs[0]) == Counter(epochs[1]) == photos.samples
    assert SET_BYTES < sum(fetched) < 2 * 1.2 * SET_BYTES


def test_training_starts_early_and_a_second_epoch_fetches_nothing(photos, node, fetched):
    node("a")
    # Workers would read into further windows, as far as their timing takes them.
    loader = module(photos, num_workers=0).train_dataloader()
    assert not fetched
    batches = iter(loader)
    next(batches)
    assert sum(fetched) < SET_BYTES / 3
    list(batches)
    fetched.clear()
    assert Counter(samples(loader)) == photos.samples and not fetched


@pytest.mark.parametrize(
    "options",
    [
        {"local_cache_size": "4MB", "num_workers": 2, "prefetch_factor": 8},
        {"local_cache_size": "4MB", "num_workers": 1, "worker_type": "process"},
    ],
)
def test_room_for_one_pool_gives_the_same_batches(photos, node, options):
    node("roomy")
    expected = samples(module(photos).train_dataloader())
    folder = node("tight")
    assert samples(module(photos, **options).train_dataloader()) == expected
    assert bytes_on_disk(folder) <= 4e6


def test_a_limit_below_the_window_is_refused_with_what_would_do(photos, node):
    node("a")
    with pytest.raises(DataError, match="local_cache_size is 1 MB, but one window") as raised:
        next(iter(module(photos, local_cache_size="1MB").train_dataloader()))
    advised = re.search(r"needs (\d MB)", str(raised.value))[1]
    loader = module(photos, local_cache_size=advised).train_dataloader()
    assert Counter(samples(loader)) == Counter(samples(loader)) == photos.samples


def test_the_machine_that_built_the_cache_comes_within_the_limit(photos, node, tmp_path):
    folder = node("builder")
    data = module(photos, f"file://{tmp_path}/bucket", local_cache_size=LIMIT)
    assert Counter(samples(data.train_dataloader())) == photos.samples
    assert bytes_on_disk(folder) <= LIMIT


def test_one_loader_does_not_evict_what_another_reads(photos, node):
    node("a")
    one, other = (module(photos, seed=seed, local_cache_size="8MB") for seed in (0, 1))
    pairs = list(zip(one.train_dataloader(), other.train_dataloader(), strict=True))
    for batches in zip(*pairs, strict=True):
        assert Counter(samples(batches)) == photos.samples


def test_a_run_resumes_exactly_on_another_node_but_not_from_a_local_cache(photos, node, tmp_path):
    def fit(name, checkpoint=None, callbacks=(), **options):
        node(name)
        model = Toy(lambda batch: batch[0].float().mean((2, 3)) / 255)
        data = module(photos, local_cache_size=2 * LIMIT, val_split=0.1, batch_size=16, **options)
        trainer = quiet_trainer(max_epochs=1, val_check_interval=5, callbacks=list(callbacks))
        trainer.fit(model, data, ckpt_path=checkpoint)
        return model.seen

    saver = SaveAt(tmp_path)
    whole = fit("first", callbacks=[saver])
    path, done = saver.saved[6]
    assert fit("second", path) == whole[done:]
    with pytest.raises(DataError, match="was by shards of .* and is now of all samples"):
        fit("third", path, cache_dir=tmp_path / "local")


def test_an_epoch_is_finished_on_another_number_of_nodes(photos, node, monkeypatch):
    def loader_of(name, ranks):
        node(name)
        loader = module(photos, local_cache_size=LIMIT).train_dataloader()
        monkeypatch.setattr(run, "plain_run", lambda *_: ranks)
        return loader

    seen = []
    for rank in range(2):
        loader = loader_of(f"node{rank}", run.Run(rank, 2))
        seen += samples(islice(loader, 13))
        state = loader.state_dict()
        monkeypatch.setattr(run, "plain_run", lambda *_: run.Run())
    loader = loader_of("alone", run.Run(accumulate=2))
    loader.load_state_dict(state)
    assert Counter(seen + samples(loader)) == photos.samples


def test_damage_to_the_local_copy_is_mended(photos, node):
    folder = node("a")
    list(module(photos).train_dataloader())
    for pack in folder.rglob("shards/*"):
        with pack.open("r+b") as file:
            file.write(b"damage")
    assert Counter(samples(module(photos).train_dataloader())) == photos.samples


def numbers_on(node_folder, tmp_path, limit=None):
    """`VALUES`, from a remote cache."""
    cache = Cache(f"file://{tmp_path}/bucket", local_size=limit)
    assert node_folder in cache.root.parents
    return cache.entry(
        "numbers", "source", {}, 0, lambda d: np.save(d.folder / "a.npy", VALUES) or {}, ["a.*"]
    ).mapped("a.npy")


def test_reads_outside_a_plan_are_fetched_within_the_limit(node, tmp_path, monkeypatch):
    numbers_on(node("builder"), tmp_path)
    numbers = pickle.loads(pickle.dumps(numbers_on(node("small"), tmp_path, 1 << 20)))
    for start in range(0, len(VALUES), 20_000):
        assert np.array_equal(numbers[start : start + 20_000], VALUES[start : start + 20_000])
        assert bytes_on_disk(tmp_path / "small") <= 1 << 20
    monkeypatch.setattr(fetching, "_MOST_BYTES_JOINED_IN_MEMORY", 0)
    with pytest.raises(DataError, match="local_cache_size"):
        numbers.array  # noqa: B018
    assert np.array_equal(numbers_on(node("large"), tmp_path, 9 << 20).array, VALUES)
    assert bytes_on_disk(tmp_path / "large") <= 9 << 20


def test_sizes_are_read_as_people_write_them():
    given = [5000, 5e3, "5000", "5kB", "5 KB", "0.005MB", "5k"]
    assert {optional_size("size", size) for size in given} == {5000}
    assert optional_size("size", "1.5GiB") == 3 << 29
    for wrong in (0, -1, True, "", "much", "5 apples", "-5GB", math.inf, math.nan, [5]):
        with pytest.raises(DataError, match="size must be a number of bytes"):
            optional_size("size", wrong)


@pytest.fixture
def training(photos, node, s3):
    """The batches of an epoch from an S3 server, and the samples of its first."""
    node("builder")
    module(photos)
    node("trainer")
    batches = iter(module(photos, s3.upload(photos.bucket)).train_dataloader())
    return batches, samples([next(batches)])


def test_training_outlasts_errors_cut_replies_and_an_outage(photos, training, s3):
    batches, seen = training
    for kind, times in [("500", 2), ("503", 2), ("cut", 1), ("down", 1)]:
        s3.fail(kind, times, path="shards")
    assert Counter(seen + samples(batches)) == photos.samples
    assert not s3.faults_left


@pytest.mark.parametrize(
    "fault, message",
    [
        ("down", "cannot be reached"),
        ("403", "was refused"),
        ("changed", r"is damaged: a shard of pack-\d+.bin is not as it was written"),
        ("shortened", r"is damaged: a shard of pack-\d+.bin is not as it was written"),
        ("deleted", "is missing"),
    ],
)
def test_a_lasting_fault_is_one_error_after_right_batches(photos, training, s3, fault, message):
    batches, seen = training
    for key in [key for key in s3.keys() if "/shards/" in key]:  # noqa: SIM118
        if fault == "deleted":
            s3.delete(key)
        elif fault in ("changed", "shortened"):
            s3.put(key, s3.get(key)[::-1] if fault == "changed" else s3.get(key)[:-9])
    if fault in ("down", "403"):
        s3.fail(fault, math.inf)
    with pytest.raises(DataError, match=f"s3://{s3.bucket}/.*{message}"):
        for batch in batches:
            seen += samples([batch])
    assert not Counter(seen) - photos.samples


def test_a_loaders_state_is_refused_where_the_shuffle_differs(photos, node, tmp_path):
    node("a")
    loaders = [module(photos, at).train_dataloader() for at in (tmp_path / "local", None)]
    for saving, other in (loaders, loaders[::-1]):
        next(iter(saving))
        with pytest.raises(DataError, match="shuffled in another way"):
            other.load_state_dict(saving.state_dict())


def test_rows_that_were_read_outlive_their_eviction(node, tmp_path):
    numbers = numbers_on(node("small"), tmp_path, 1 << 20)
    parts = [numbers[start : start + 20_000] for start in range(0, len(VALUES), 20_000)]
    assert np.array_equal(np.concatenate(parts), VALUES)


def test_a_reader_goes_on_when_its_local_folder_is_deleted(node, tmp_path):
    numbers_on(node("builder"), tmp_path)
    numbers = numbers_on(folder := node("a"), tmp_path)
    shutil.rmtree(folder)
    assert numbers[500_000] == 500_000


@pytest.fixture
def own_photos(photos, tmp_path):
    return SimpleNamespace(
        data=shutil.copytree(photos.data, tmp_path / "data"), bucket=tmp_path / "b"
    )


@pytest.mark.parametrize("machine", ["builder", "another"])
def test_an_added_photo_uploads_only_what_changed(photos, own_photos, node, machine):
    node("builder")
    module(own_photos, local_cache_size=LIMIT)
    before = objects_in(own_photos.bucket)
    Image.new("RGB", (SIDE, SIDE), "red").save(own_photos.data / "class1" / "new.bmp")
    node(machine)
    module(own_photos, local_cache_size=LIMIT)
    assert 0 < uploaded_since(before, own_photos.bucket) < SET_BYTES / 8
    node("trainer")
    found = Counter(samples(module(own_photos).train_dataloader()))
    assert (found - photos.samples).total() == 1 and not photos.samples - found


def test_a_flipped_bit_in_the_bucket_stops_one_run_and_is_then_rebuilt(photos, own_photos, node):
    node("builder")
    module(own_photos)
    largest = max(own_photos.bucket.rglob("shards/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(bytes([largest.read_bytes()[0] ^ 1]) + largest.read_bytes()[1:])
    node("trainer")
    with pytest.raises(DataError, match="is damaged.*it will be rebuilt"):
        list(module(own_photos).train_dataloader())
    for machine in ("with the source", "trainer"):
        node(machine)
        assert Counter(samples(module(own_photos).train_dataloader())) == photos.samples


def test_a_shuffle_by_other_shards_refuses_the_state(own_photos, node, tmp_path, monkeypatch):
    node("a")
    next(iter(loader := module(own_photos).train_dataloader()))
    moved = shutil.copytree(own_photos.data, tmp_path / "moved", copy_function=shutil.copy)
    other = module(SimpleNamespace(data=moved, bucket=tmp_path / "other")).train_dataloader()
    with pytest.raises(DataError, match="shuffled in another way"):
        other.load_state_dict(loader.state_dict())


@pytest.fixture
def small_disk(node, tmp_path, monkeypatch):
    """Gives an epoch's batches, and the bytes fetched for them, from a disk of `limit` bytes."""

    def epoch(make, limit):
        options = {"cache_dir": f"file://{tmp_path}/bucket", "val_split": 0, "batch_size": 16}
        node("builder")
        ready(make(**options))
        folder = node("trainer")
        loader = ready(make(local_cache_size=limit, **options)).train_dataloader()
        sizes, read = [], RemoteFolder.read
        monkeypatch.setattr(RemoteFolder, "read", lambda *a: sizes.append(len(c := read(*a))) or c)
        batches = list(loader)
        assert bytes_on_disk(folder) <= limit
        return batches, sum(sizes)

    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 16)
    return epoch


def test_token_windows_are_fetched_about_once_on_a_small_disk(small_disk, tmp_path):
    tokens = np.random.default_rng(0).integers(0, 50_000, 1 << 20, np.uint16)
    np.save(tmp_path / "tokens.npy", tokens)
    batches, fetched = small_disk(partial(TokenDataModule, tmp_path / "tokens.npy", 100), 10**6)
    windows = np.concatenate([batch["input_ids"] for batch in batches])
    expected = np.pad(tokens, (0, -len(tokens) % 100)).reshape(-1, 100)
    assert sorted(windows.tolist()) == sorted(expected.tolist())
    assert fetched < 1.15 * tokens.nbytes


def test_series_windows_are_fetched_about_once_on_a_small_disk(small_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "MOST_FINISHED_BYTES", 0)
    monkeypatch.setattr(shard_shuffle, "LEAST_POOL_SHARDS", 16)
    series = np.random.default_rng(0).random((12_000, 200), np.float32)
    np.save(tmp_path / "series.npy", series)
    make = partial(MemmapDataModule, tmp_path / "series.npy", window=8, horizon=2, normalize=None)
    batches, fetched = small_disk(make, 2_300_000)
    firsts = np.concatenate([x[:, 0, 0] for x, _ in batches])
    assert sorted(firsts) == sorted(series[:-9, 0])
    assert fetched < 1.35 * series.nbytes


def test_packed_chats_are_fetched_about_once_on_a_small_disk(small_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 15)
    rng, path = np.random.default_rng(0), tmp_path / "chats.jsonl"
    replies = ["".join(rng.choice(list("QXZJVK"), rng.integers(100, 1500))) for _ in range(1200)]
    rows = ({"prompt": f"Number {n}", "response": reply} for n, reply in enumerate(replies))
    path.write_text("\n".join(map(json.dumps, rows)))
    make = partial(ChatSFTDataModule, path, usual_tokenizer(), max_length=2048, packing=True)
    batches, fetched = small_disk(make, 10**6)
    local = ready(make(val_split=0, cache_dir=tmp_path / "local")).train_dataloader()

    def chats(batches):
        pieces = (np.split(b["input_ids"].ravel(), b["cu_seq_lens_q"].tolist()) for b in batches)
        unpadded = (chat for some in pieces for chat in some if len(chat.unique()) > 1)
        return Counter(chat.numpy().tobytes() for chat in unpadded)

    assert chats(batches) == chats(local) and len(chats(batches)) == len(replies)
    stored = sum(path.stat().st_size for path in tmp_path.glob("bucket/*/shards/*"))
    assert stored > 2 * 10**6 and fetched < 1.35 * stored
