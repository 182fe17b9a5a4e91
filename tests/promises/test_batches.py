"""Same seed, same batches; every sample once; exact evaluation; batches stay as they were."""

import multiprocessing
import pickle
import threading
from collections import Counter

import lightning as L
import pytest
import torch

from datamodules import DataError
from datamodules.loading import global_random, run, transport
from datamodules.loading.transfer import tensors_in
from tests.training import as_bytes, ready


def two_epochs(datamodule):
    loader = ready(datamodule).train_dataloader()
    epochs = [[as_bytes(batch) for batch in loader] for _ in range(2)]
    datamodule.teardown()
    return epochs


def on_ranks(monkeypatch, world_size, make_loader):
    batches = []
    for rank in range(world_size):
        monkeypatch.setattr(run, "distributed_ranks", lambda rank=rank: (rank, world_size))
        loader = make_loader()
        batches.append(list(loader))
        assert len(batches[-1]) == len(loader)
    return batches


@pytest.mark.parametrize(
    "workers",
    [
        {"num_workers": 1, "worker_type": "thread"},
        {"num_workers": 4, "worker_type": "thread", "prefetch_factor": 1},
        {"num_workers": 2, "worker_type": "process", "persistent_workers": True},
    ],
    ids=["1-thread", "4-threads", "2-processes"],
)
def test_workers_and_global_state_do_not_change_the_batches(case, workers):
    options = {"batch_size": 8, "seed": 3, **case.augmented}
    L.seed_everything(1)
    expected = two_epochs(case.make(num_workers=0, **options))
    L.seed_everything(2)
    assert two_epochs(case.make(**workers, **options)) == expected


def test_epochs_and_seeds_differ_and_the_default_seed_is_seed_everythings(case):
    options = {"batch_size": 8, **case.augmented}
    first, second = two_epochs(case.make(**options))
    assert first != second
    assert two_epochs(case.make(seed=0, **options))[0] == first
    L.seed_everything(1)
    seeded = two_epochs(case.make(**options))
    assert seeded[0] not in (first, second)
    assert two_epochs(case.make(seed=1, **options)) == seeded


def test_loading_leaves_the_global_generators_alone(case):
    with global_random.seeded(0):
        expected = global_random.draw_from_each()
    with global_random.seeded(0):
        two_epochs(case.make(batch_size=8, **case.augmented))
        assert global_random.draw_from_each() == expected


@pytest.mark.parametrize(("batch_size", "world_size"), [(7, 1), (8, 2), (4, 3), (64, 2), (1, 4)])
def test_ranks_share_every_sample_in_equal_steps(case, monkeypatch, batch_size, world_size):
    data = ready(case.make(batch_size=batch_size, val_split=0, **case.plain))
    ranks = on_ranks(monkeypatch, world_size, data.train_dataloader)
    assert len({len(batches) for batches in ranks}) == 1
    seen = Counter(i for batches in ranks for batch in batches for i in case.ids(batch))
    assert len(seen) == case.count
    repeats = -case.count % world_size if batch_size == 1 and not case.fills_without_loss else 0
    assert seen.total() == case.count + repeats
    data.setup("fit")
    assert ("repeated" in str(data.report)) == bool(repeats)
    sizes = [case.size(batch) for batches in ranks for batch in batches]
    assert max(sizes) <= batch_size
    assert min(sizes) > 1 or batch_size == 1 or case.fills_without_loss


@pytest.mark.parametrize(("batch_size", "world_size"), [(4, 2), (3, 4), (1, 3)])
def test_evaluation_counts_each_sample_once(case, monkeypatch, batch_size, world_size):
    data = ready(case.make(batch_size=batch_size, val_split=0.26, **case.plain))
    expected = Counter(i for batch in data.val_dataloader() for i in case.ids(batch))
    ranks = on_ranks(monkeypatch, world_size, data.val_dataloader)
    assert Counter(i for batches in ranks for b in batches for i in case.ids(b)) == expected
    assert set(expected.values()) == {1}
    assert len({len(batches) for batches in ranks}) == 1 or batch_size == 1


def test_evaluation_is_the_same_in_every_pass_and_for_every_seed(case):
    loaders = [
        ready(case.make(batch_size=4, seed=seed, **case.augmented)).val_dataloader()
        for seed in (0, 1)
    ]
    first, *others = ([as_bytes(batch) for batch in loader] for loader in [*loaders, loaders[0]])
    assert first and all(other == first for other in others)


def test_a_rank_with_nothing_to_evaluate_is_an_error_at_setup(case, monkeypatch):
    monkeypatch.setattr(run, "distributed_ranks", lambda: (0, 16))
    with pytest.raises(DataError, match="a rank would get none"):
        ready(case.make(batch_size=2))


def test_predictions_can_be_traced_to_their_items(case):
    data = case.make(batch_size=4)
    items = [item for _, index in data.predict_dataloader() for item in data.items(index)]
    assert len(items) == len(set(items)) >= 10
    assert all(isinstance(item, str) for item in items)


def test_kept_batches_do_not_change_and_changed_batches_do_not_change_the_data(case):
    loader = ready(case.make(batch_size=8, shuffle=False, **case.plain)).train_dataloader()
    kept = [(batch, as_bytes(batch)) for _ in range(3) for batch in loader]
    assert all(as_bytes(batch) == copy for batch, copy in kept)
    for batch, _ in kept:
        for tensor in tensors_in(batch):
            tensor.zero_()
    assert [as_bytes(batch) for batch in loader] == [copy for _, copy in kept[: len(loader)]]


def test_shared_memory_with_room_or_without_changes_nothing(case, monkeypatch):
    options = {"batch_size": 16, **case.augmented}
    expected = two_epochs(case.make(**options))
    monkeypatch.setattr(transport, "_BYTES_WORTH_SHARING", 0)
    assert two_epochs(case.make(num_workers=1, worker_type="process", **options)) == expected
    monkeypatch.setattr(transport, "_SHARED_MEMORY_MARGIN_BYTES", 1 << 60)
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", None)
    assert two_epochs(case.make(num_workers=1, worker_type="process", **options)) == expected


def test_a_loader_reaches_another_process_by_pickle(case):
    loader = ready(case.make(batch_size=8, **case.augmented)).train_dataloader()
    twin = pickle.loads(pickle.dumps(loader))
    assert [as_bytes(batch) for batch in twin] == [as_bytes(batch) for batch in loader]


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_an_interrupted_loop_leaves_no_worker(case, worker_type):
    loader = ready(
        case.make(batch_size=2, num_workers=2, worker_type=worker_type)
    ).train_dataloader()
    earlier = set(threading.enumerate())  # Those that fetch files last as long as the process.
    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            raise KeyboardInterrupt
    assert not multiprocessing.active_children()
    assert not [t for t in {*threading.enumerate()} - earlier if t.name.startswith("datamodules")]


@pytest.mark.gpu
def test_a_gpu_gets_the_same_batches_without_synchronising(case):
    options = {"batch_size": 8, **case.augmented}
    expected = ready(case.make(**options)).train_dataloader()
    loader = ready(case.make(device="cuda", **options)).train_dataloader()
    assert len(list(loader)) == len(list(expected))
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = list(loader)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for batch, twin in zip(batches, expected, strict=True):
        for tensor, reference in zip(tensors_in(batch), tensors_in(twin), strict=True):
            assert tensor.is_cuda
            torch.testing.assert_close(tensor.cpu(), reference, atol=1e-4, rtol=1e-4)
