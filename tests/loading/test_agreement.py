import json
import os
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from datamodules import DataError, DatasetDataModule, ImageFolderDataModule, MemmapDataModule
from datamodules.loading.ranks import refuse_differences
from tests.images.photos import write
from tests.ranks import on_two_ranks
from tests.training import Toy, quiet_trainer

RANK = int(os.environ.get("RANK", 0))


def test_the_first_rank_that_differs_is_named_with_each_difference():
    refuse_differences([{"a": "1"}] * 3)
    message = "a is 1 on rank 0 and 2 on rank 2; b is missing on rank 0 and 3 on rank 2"
    with pytest.raises(DataError, match=message):
        refuse_differences([{"a": "1"}, {"a": "1"}, {"a": "2", "b": "3"}])


class One(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def validation_step(self, batch, batch_idx):
        assert "reduce" not in vars(self.trainer.strategy)
        self.log("one", 1.0, sync_dist=True)

    def training_step(self, batch, batch_idx):
        self.log("trained", 1.0, on_step=False, on_epoch=True, sync_dist=True)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    test_step = validation_step


def rows(count):
    return TensorDataset(torch.ones(count, 3))


def outcome_of_fit(data):
    model = Toy(lambda batch: batch[0].flatten(1)[:, :3])
    try:
        quiet_trainer(devices=2, strategy="ddp", max_epochs=1).fit(model, data)
    except Exception as error:
        return f"{len(model.seen)} steps, {error}"
    return "trained"


def run_rank(folder):
    photos = write(folder / f"photos{RANK}", *(f"{c}/{i}.png" for c in "ab" for i in range(6)))

    def images():
        return ImageFolderDataModule(photos, image_size=8, val_split=0, num_workers=0)

    results = {"copies": outcome_of_fit(images())}
    if RANK == 1:
        write(photos, "a/late.png")
    results["photos"] = outcome_of_fit(images())
    results["setting"] = outcome_of_fit(DatasetDataModule(rows(20), rows(4), batch_size=4 + RANK))
    results["val"] = outcome_of_fit(DatasetDataModule(rows(20), rows(4 + RANK)))
    for failing in (0, 1):
        array = folder / f"array{RANK}-{failing}.npy"
        array.write_bytes(b"\x93NUMPY" if failing == RANK else (folder / "good.npy").read_bytes())
        results[f"fails{failing}"] = outcome_of_fit(MemmapDataModule(array))
    trainer = quiet_trainer(devices=2, strategy="ddp", max_epochs=2)
    data = DatasetDataModule(rows(21), rows(21), rows(21), batch_size=4)
    trainer.fit(One(), data)
    results["means"] = [
        *(float(trainer.callback_metrics[name]) for name in ("trained", "one")),
        trainer.validate(One(), data, verbose=False)[0]["one"],
        trainer.test(One(), data, verbose=False)[0]["one"],
    ]
    (folder / f"rank{RANK}.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agreement")
    np.save(folder / "good.npy", np.arange(120, dtype=np.float32).reshape(40, 3))
    on_two_ranks(__name__, folder)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("photos", "the training data is 12 samples"),
        ("setting", "batch_size is 4 on rank 0 and 5 on rank 1"),
        ("val", "the val data is 4 samples"),
        ("fails0", "array0-0.npy"),
        ("fails1", "array1-1.npy"),
    ],
)
def test_every_rank_names_the_cause_before_step_1(ranks, case, message):
    assert all(rank[case].startswith("0 steps") and message in rank[case] for rank in ranks)


def test_ranks_may_each_have_their_own_copy_of_the_data(ranks):
    assert [rank["copies"] for rank in ranks] == ["trained"] * 2


def test_a_mean_over_21_samples_on_two_ranks_is_right(ranks):
    assert [rank["means"] for rank in ranks] == [[1.0] * 4] * 2


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
