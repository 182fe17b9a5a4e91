"""What other libraries expect of a loader, and what they do together with it on two ranks."""

import weakref

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import TensorDataset

from datamodules import DataError, DatasetDataModule
from datamodules.loading import processes, ranks, transfer
from datamodules.loading.run import Run
from tests.ranks import on_two_ranks
from tests.training import Toy, quiet_trainer


def numbers_stream(count, shards):
    import datasets

    return datasets.Dataset.from_dict({"id": range(count)}).to_iterable_dataset(shards)


def test_a_prediction_writer_gets_each_batchs_rows():
    """This fails if Lightning changes the private class from which it takes them."""
    written = []

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
            written.append(batch_indices)

        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            written.append(batch_indices)

    class Model(Toy):
        def predict_step(self, batch):
            return batch[0]

    data = DatasetDataModule(TensorDataset(torch.rand(15, 3)), batch_size=2, exclude=[0])
    quiet_trainer(callbacks=[Writer("batch_and_epoch")]).predict(Model(None), data)
    expected = [[row, row + 1] for row in range(1, 15, 2)]
    assert written == [*expected, [expected]]


def test_a_packed_sequence_moves_without_its_batch_sizes():
    packed = pack_sequence([torch.ones(1, 3), torch.ones(2, 3)], enforce_sorted=False)
    moved = transfer.map_tensors(lambda tensor: tensor.to("meta"), {"x": [packed]})["x"][0]
    assert moved.data.is_meta and moved.sorted_indices.is_meta and moved.unsorted_indices.is_meta
    assert moved.batch_sizes.tolist() == [2, 1]


def test_each_of_eight_ranks_gets_a_worker_for_each_of_its_shards(monkeypatch):
    started = []

    def read_stream(reader, execution):
        started.append(execution.workers)
        yield from ()

    monkeypatch.setattr(processes, "read_stream", read_stream)
    monkeypatch.setattr(ranks, "differ", lambda number: False)
    monkeypatch.setattr(ranks, "in_step", lambda batches, *_, **__: batches)
    monkeypatch.setattr(DatasetDataModule, "_run", lambda _: Run(rank=3, world_size=8))
    list(DatasetDataModule(numbers_stream(64, 64), num_workers=8).train_dataloader())
    assert started == [8]


def test_a_stream_that_is_shuffled_anew_cannot_resume_within_an_epoch(tmp_path):
    def fit(checkpoint=None):
        stream = numbers_stream(16, 4).shuffle(buffer_size=2)
        trainer = quiet_trainer(max_steps=3 if checkpoint else 1)
        model = Toy(lambda batch: torch.ones(2, 3), one_cycle=False)
        data = DatasetDataModule(stream, batch_size=4, num_workers=0)
        trainer.fit(model, data, ckpt_path=checkpoint)
        return trainer

    fit().save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(DataError, match="same seed"):
        fit(tmp_path / "a.ckpt")


def run_rank():
    from accelerate import Accelerator
    from datasets.distributed import split_dataset_by_node

    accelerator = Accelerator(cpu=True)
    original = dict(vars(Accelerator))
    rows, options = TensorDataset(torch.arange(21)), {"batch_size": 4, "num_workers": 0}
    for batch_size in (4, 1):
        data = DatasetDataModule(rows, rows, batch_size=batch_size)
        own = []
        with pytest.warns(UserWarning, match="on that list after the loop"):
            for (x,) in accelerator.prepare(data.val_dataloader()):
                assert dict(vars(Accelerator)) == original
                own += x.tolist()
        assert sorted(accelerator.gather_for_metrics(own)) == list(range(21))

    loader = DatasetDataModule(rows, rows, batch_size=4).val_dataloader()
    gathered = [accelerator.gather_for_metrics(x, use_gather_object=True) for (x,) in loader]
    assert [int(row) for step in gathered for row in step] == list(range(21))

    even = TensorDataset(torch.arange(22))
    loader = DatasetDataModule(even, even, batch_size=4).val_dataloader()
    gathered = [accelerator.gather_for_metrics(x) for (x,) in loader]
    assert torch.cat(gathered).tolist() == list(range(22))

    loader = DatasetDataModule(rows, numbers_stream(15, 1), **options).val_dataloader()
    with pytest.warns(UserWarning, match="on that list after the loop"):
        own = [number for batch in loader for number in batch["id"].tolist()]
    assert sorted(accelerator.gather_for_metrics(own)) == list(range(15))

    for shards in (16, 3):
        unseeded = numbers_stream(64, shards).shuffle(buffer_size=5).map(lambda row: row)
        # This also fails if `datasets` changes where a stream notes that it was split.
        for stream in (unseeded, split_dataset_by_node(unseeded, dist.get_rank(), 2)):
            loader = DatasetDataModule(stream, batch_size=4, num_workers=0).train_dataloader()
            for _ in range(2):
                own = [number for batch in loader for number in batch["id"].tolist()]
                assert sorted(accelerator.gather_for_metrics(own)) == list(range(64))


def test_two_ranks_gather_uneven_batches_and_share_a_stream_that_has_no_seed():
    pytest.importorskip("accelerate")
    on_two_ranks(__name__)


if __name__ == "__main__":
    run_rank()
    groups = list(map(weakref.ref, dist.distributed_c10d._world.pg_map))
    dist.destroy_process_group()
    # A group that lives on has threads, which now and then abort Python as it exits.
    assert len(groups) == 2 and groups[1]() is None
