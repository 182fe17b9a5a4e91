import json
import os
import random
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from datamodules import DataError, DatasetDataModule
from tests.ranks import on_two_ranks
from tests.training import SaveAt, Toy, quiet_trainer

SHARD_SIZES = [5, 30, 7, 22]


class Counting(IterableDataset):
    def __init__(self, count=21):
        self.count = count

    def __iter__(self):
        for number in range(self.count):
            yield {"id": number, "x": torch.rand(3), "y": number % 2}


class ShardsItself(Counting):
    def __iter__(self):
        worker = get_worker_info()
        share, shares = (worker.id, worker.num_workers) if worker else (0, 1)
        if dist.is_initialized():
            share, shares = share * 2 + dist.get_rank(), shares * 2
        return (sample for sample in super().__iter__() if sample["id"] % shares == share)


class Ids(Toy):
    def __init__(self):
        super().__init__(lambda batch: batch["id"][:, None].expand(-1, 3).sin(), one_cycle=False)
        self.epochs, self.steps = {}, []

    def on_train_batch_start(self, batch, batch_idx):
        self.epochs.setdefault(self.current_epoch, []).extend(batch["id"].tolist())
        self.steps.append(batch["id"].tolist())

    def configure_optimizers(self):
        _ = self.trainer.estimated_stepping_batches  # This makes Lightning start the loader early.
        return super().configure_optimizers()


def ids(loader):
    return [number for batch in loader for number in batch["id"].tolist()]


def library_stream(sizes=SHARD_SIZES):
    import datasets

    whole = datasets.Dataset.from_dict({"id": range(sum(sizes))})
    return whole.to_iterable_dataset(num_shards=len(sizes))


def shuffled_stream():
    return library_stream([10, 11]).shuffle(seed=0, buffer_size=6)


@pytest.mark.parametrize("stream", [Counting(), ShardsItself()], ids=["whole", "self-sharding"])
@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2}, {}])
def test_a_stream_gives_every_sample_once_and_no_batch_of_one(stream, options):
    loader = DatasetDataModule(stream, batch_size=4, **options).train_dataloader()
    assert [len(batch["id"]) for batch in loader] == [4, 4, 4, 4, 3, 2]
    assert ids(loader) == list(range(21))


def test_workers_share_the_shards_of_a_stream():
    assert sorted(
        ids(DatasetDataModule(library_stream(), num_workers=2).train_dataloader())
    ) == list(range(64))
    data = DatasetDataModule(ShardsItself(), num_workers=2, shard_streams=False)
    assert sorted(ids(data.train_dataloader())) == list(range(21))


def test_mixing_and_the_streams_own_draws_follow_the_seed_and_the_epoch():
    def epochs(num_workers):
        data = DatasetDataModule(Counting(), mixup=1.0, num_classes=2, num_workers=num_workers)
        loader = data.train_dataloader()
        return [batch for _ in range(2) for batch in loader]

    (first, second), again = epochs(0), epochs(1)
    assert first["y"].shape == (21, 2) and not first["x"].equal(second["x"])
    torch.testing.assert_close([first, second], again)


@pytest.mark.parametrize("make", [Counting, partial(library_stream, [10, 11]), shuffled_stream])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_resumed_stream_goes_on_with_the_next_batch(tmp_path, make, accumulate):
    def fit(checkpoint=None, **options):
        torch.manual_seed(0)
        model, data = Ids(), DatasetDataModule(make(), Counting(5), batch_size=4, num_workers=0)
        trainer = quiet_trainer(max_epochs=2, accumulate_grad_batches=accumulate, **options)
        trainer.fit(model, data, ckpt_path=checkpoint)
        return model

    saver = SaveAt(tmp_path)
    unbroken = fit(callbacks=[saver])
    for path, behind in saver.saved[accumulate - 1 : -1 : accumulate]:
        resumed = fit(path)
        assert resumed.seen == unbroken.seen[behind:]
        assert resumed.weights().equal(unbroken.weights())


class Stateful(Counting):
    start = taken = 0

    def __iter__(self):
        first, self.start = self.start, 0
        for number in range(first, self.count):
            self.taken = number + 1
            yield {"id": number + random.randrange(100)}

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.start = state["taken"]


def collate_with_noise(samples):
    return {"id": torch.tensor([sample["id"] for sample in samples]) + torch.randint(999, ())}


@pytest.mark.parametrize("make", [Counting, Stateful])
def test_a_streams_draws_and_those_of_its_collate_fn_are_seeded_and_resumed(tmp_path, make):
    def fit(checkpoint=None, callbacks=None, **options):
        options = {"collate_fn": collate_with_noise, "batch_size": 4, "num_workers": 0} | options
        model, trainer = Ids(), quiet_trainer(max_epochs=2, callbacks=callbacks)
        trainer.fit(model, DatasetDataModule(make(), **options), ckpt_path=checkpoint)
        return model.steps

    saver = SaveAt(tmp_path)
    steps = fit(callbacks=[saver])
    assert steps[:6] != steps[6:] and fit(num_workers=1) == steps and fit(seed=1) != steps
    for path, behind in saver.saved[2:5]:
        assert fit(path) == steps[behind:]


def test_far_into_a_shuffled_stream_a_resume_says_what_it_leaves_out(tmp_path, monkeypatch):
    def fit(steps, checkpoint=None):
        data = DatasetDataModule(shuffled_stream(), batch_size=4, num_workers=0)
        trainer = quiet_trainer(max_steps=steps)
        trainer.fit(Ids(), data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")

    monkeypatch.setattr("datamodules.loading.streams._MOST_REREAD_SAMPLES", 4)
    fit(2)
    with pytest.warns(UserWarning, match="shuffle buffer are left out"):
        fit(3, tmp_path / "last.ckpt")


@pytest.mark.parametrize(
    "option", [{"val_split": 0.1}, {"balance": "sqrt"}, {"subset": 5}, {"labels": [0]}]
)
def test_what_needs_an_index_is_refused(option):
    with pytest.raises(DataError, match=f"{next(iter(option))} needs .* stream"):
        DatasetDataModule(Counting(), **option)


def run_rank(folder, address):
    import datasets

    def fit(stream, checkpoint=None, callbacks=(), **options):
        model, data = Ids(), DatasetDataModule(stream, Counting(11), batch_size=4, **options)
        trainer = quiet_trainer(devices=2, strategy="ddp", max_epochs=2, callbacks=list(callbacks))
        trainer.fit(model, data, ckpt_path=checkpoint)
        return {
            "epochs": list(model.epochs.values()),
            "steps": model.steps,
            "evaluated": ids(model.evaluated),
        }

    files = [f"{address}/{shard}.jsonl" for shard in range(len(SHARD_SIZES))]
    served = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    saver = SaveAt(folder)
    results = {"unbroken": fit(served, callbacks=[saver], num_workers=2)}
    for step in (1, 5):
        results[f"resumed-{step}"] = fit(served, saver.saved[step][0], num_workers=1)
    results["plain"] = fit(Counting(24), num_workers=0)
    results["own"] = fit(ShardsItself(24), shard_streams=False, num_workers=0)
    with pytest.raises(DataError, match="shard_streams=False"):
        list(DatasetDataModule(ShardsItself(24), num_workers=0).train_dataloader())
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))


def test_two_ranks_train_on_uneven_shards_over_http_and_resume_without_repeats(
    tmp_path, monkeypatch
):
    numbers = iter(range(sum(SHARD_SIZES)))
    for shard, size in enumerate(SHARD_SIZES):
        lines = (json.dumps({"id": next(numbers)}) for _ in range(size))
        (tmp_path / f"{shard}.jsonl").write_text("\n".join(lines))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        on_two_ranks(__name__, tmp_path, f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))

    def together(run, epoch):
        return first[run]["epochs"][epoch] + second[run]["epochs"][epoch]

    for epoch in range(2):
        seen = together("unbroken", epoch)
        assert len(seen) == len(set(seen)) >= sum(SHARD_SIZES) - 4
        assert sorted(together("plain", epoch)) == sorted(together("own", epoch)) == list(range(24))
    for step in (1, 5):
        rest = together(f"resumed-{step}", 0)
        assert len(rest) == len(set(rest))
        before = first["unbroken"]["steps"][: step + 1] + second["unbroken"]["steps"][: step + 1]
        before = {number for batch in before for number in batch}
        assert not before & set(rest) and len(before) + len(rest) >= sum(SHARD_SIZES) - 4
    assert sorted(first["plain"]["evaluated"] + second["plain"]["evaluated"]) == sorted(
        [*range(11)] * 2
    )


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), sys.argv[2])
