"""`DatasetDataModule` in an ordinary project: dict batches, subclasses, the tuner, workers."""

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import Dataset, IterableDataset

from datamodules import BalancedSampler, DataError, DatasetDataModule
from datamodules.loading import run, transport
from tests.training import Toy, quiet_trainer


class Records(Dataset):
    def __init__(self, count=20):
        self.count, self.transform = count, torch.sin

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return {"x": self.transform(torch.full((3,), row / 1)), "label": int(row > 15), "id": row}


class Streamed(IterableDataset):
    def __iter__(self):
        return (Records()[row] for row in range(20))


class Model(Toy):
    def __init__(self):
        super().__init__(lambda batch: batch["x"], one_cycle=False)
        self.lr = 0.1


class Own(DatasetDataModule):
    def __init__(self, count=20, **options):
        super().__init__(Records(count), val_split=0, num_workers=0, **options)
        self.save_hyperparameters()


def column(loader, name):
    return torch.cat([batch[name] for batch in loader]).tolist()


def test_a_loaders_dataset_is_the_users_own_or_a_subset_of_it():
    records = Records()
    assert DatasetDataModule(records, Records(4)).train_dataloader().dataset is records
    data = DatasetDataModule(records, num_workers=0)
    loader = data.val_dataloader()
    assert [sample["id"] for sample in loader.dataset] == column(loader, "id")
    assert (loader.num_workers, loader.drop_last, len(loader.dataset)) == (0, False, 2)


def test_classes_are_found_in_dict_samples_and_in_a_label_column():
    import datasets

    data = Own(balance="oversample")
    assert data.num_classes == 2 and sum(column(data.train_dataloader(), "label")) == 10
    table = datasets.Dataset.from_dict({"label": [0, 0, 1, 2]}).select([3, 0, 1])
    assert DatasetDataModule(table, val_split=0).class_counts.tolist() == [2, 0, 1]


def test_a_subclass_saves_its_own_arguments_and_is_rebuilt_from_them(tmp_path):
    model, trainer = Model(), quiet_trainer(max_steps=1, logger=CSVLogger(tmp_path))
    model.save_hyperparameters({"seed": 5, "num_classes": 2})
    trainer.fit(model, Own(12, batch_size=4))
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    assert len(Own.load_from_checkpoint(tmp_path / "own.ckpt").train_dataloader()) == 3


def test_a_setup_that_skips_ours_is_warned_of():
    class Forgetful(Own):
        def setup(self, stage=None):
            pass

    with pytest.warns(UserWarning, match=r"super\(\).setup"):
        quiet_trainer(max_steps=1).fit(Model(), Forgetful())


def test_under_a_trainer_a_given_seed_is_rank_zeros(monkeypatch):
    data, trainer = Own(seed=8), quiet_trainer(max_steps=1)
    monkeypatch.setattr(trainer.strategy, "broadcast", lambda value: 7 if value == 8 else value)
    trainer.fit(Model(), data)
    assert data.seed == 7


def test_nothing_is_held_out_when_validation_is_a_stream():
    data = DatasetDataModule(Records(), Streamed(), num_workers=0)
    assert sorted(column(data.train_dataloader(), "id")) == list(range(20))
    with pytest.raises(DataError, match="fold"):
        DatasetDataModule(Records(), Streamed(), fold=0, num_folds=2)


def test_the_learning_rate_finder_works_on_a_stream(tmp_path):
    data = DatasetDataModule(Streamed(), batch_size=4, num_workers=0)
    tuner = Tuner(quiet_trainer(max_epochs=1, default_root_dir=tmp_path))
    found = tuner.lr_find(Model(), datamodule=data, num_training=4, early_stop_threshold=None)
    assert len(found.results["lr"]) == 4


def test_a_balanced_sampler_is_not_sharded_twice(monkeypatch):
    data, seen = Own(sampler=BalancedSampler([0, 1] * 10)), []
    for rank in range(2):
        monkeypatch.setattr(run, "distributed_ranks", lambda rank=rank: (rank, 2))
        seen += column(data.train_dataloader(), "id")
    assert sorted(seen) == list(range(20))


@pytest.mark.parametrize(("margin", "shared"), [(-(1 << 60), True), (1 << 60, False)])
def test_workers_use_shared_memory_only_if_there_is_room(monkeypatch, margin, shared):
    monkeypatch.setattr(transport, "_SHARED_MEMORY_MARGIN_BYTES", margin)
    if not shared:
        monkeypatch.setattr(torch.UntypedStorage, "_new_shared", None)
    data = DatasetDataModule([torch.zeros(50_000)] * 4, num_workers=1, val_split=0)
    assert [batch.is_shared() for batch in data.train_dataloader()] == [shared]
