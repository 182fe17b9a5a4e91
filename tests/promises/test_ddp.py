"""Two real DDP ranks. One pair of processes serves every DataModule, since they start slowly."""

import os
import pickle
import sys
from collections import Counter
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from datamodules import BalancedSampler, DatasetDataModule
from tests.promises.case import all_cases
from tests.ranks import on_two_ranks
from tests.training import SaveAt, Toy, quiet_trainer

RANK = int(os.environ.get("LOCAL_RANK", 0))


class Recording(Toy):
    def __init__(self, ids, features):
        super().__init__(features)
        self.ids, self.trained = ids, []

    def on_train_batch_start(self, batch, batch_idx):
        self.trained += self.ids(batch)


class Mean(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.mean, self.weight = MeanMetric(), torch.nn.Parameter(torch.zeros(1))

    def validation_step(self, batch, batch_idx):
        self.mean.update(batch[0])
        self.log("mean", self.mean)


def trainer(**options):
    return quiet_trainer(devices=2, strategy="ddp", **options)


def run_case(case, folder):
    L.seed_everything(10 + RANK, verbose=False)  # Seeded apart, as many scripts do.
    plain = Recording(case.ids, case.features)
    trainer(max_epochs=1).fit(plain, case.make(batch_size=4, **case.plain))
    saver, weights = SaveAt(folder), []
    for resuming in (False, True):
        model, data = Toy(case.features), case.make(batch_size=4, **case.augmented)
        options = {"max_epochs": 2, "accumulate_grad_batches": 2}
        run = trainer(callbacks=[] if resuming else [saver], **options)
        run.fit(model, data, ckpt_path=saver.saved[3][0] if resuming else None)
        weights.append(model.weights())
    evaluated = [i for batch in plain.evaluated for i in case.ids(batch)]
    return {"trained": plain.trained, "evaluated": evaluated, "weights": weights}


def run_rank(folder):
    results = {}
    for kind in all_cases():
        results[kind] = run_case(kind(folder / kind.__name__), folder / f"{kind.__name__}-saved")
    values = TensorDataset(torch.arange(5.0))
    for size in (1, 2):
        data = DatasetDataModule(values, values, batch_size=size)
        results["mean", size] = trainer().validate(Mean(), data, verbose=False)[0]["mean"]
    labels = torch.tensor([0] * 90 + [1] * 10)
    model = Recording(lambda batch: batch.tolist(), lambda batch: torch.ones(len(batch), 3))
    loader = DataLoader(range(100), 25, sampler=BalancedSampler(labels))
    trainer(max_epochs=2, limit_val_batches=0).fit(model, loader)
    results["sampler"] = model.trained
    (folder / f"rank{RANK}").write_bytes(pickle.dumps(results))


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    for kind in all_cases():
        (folder / kind.__name__).mkdir()
        kind(folder / kind.__name__).write()
    on_two_ranks(__name__, folder)
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(2)]


def test_ranks_see_every_sample_once_between_them(ranks, case):
    results = [rank[type(case)] for rank in ranks]
    seen = Counter(i for result in results for i in result["trained"] + result["evaluated"])
    assert len(seen) == seen.total() == case.count


def test_ranks_resume_to_the_weights_of_an_unbroken_run(ranks, case):
    for rank in ranks:
        assert torch.equal(*rank[type(case)]["weights"])


def test_five_validation_values_on_two_ranks_have_their_true_mean(ranks):
    assert [rank["mean", size] for rank in ranks for size in (1, 2)] == [2] * 4


def test_lightning_does_not_shard_the_balanced_sampler_again(ranks):
    epochs = [[row for rank in ranks for row in rank["sampler"][i : i + 50]] for i in (0, 50)]
    common = [{row for row in epoch if row < 90} for epoch in epochs]
    assert [len(rows) for rows in (*epochs, *common)] == [100, 100, 50, 50]
    assert common[0] != common[1]


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
