"""Two real ranks share a cache's building, and exchange checkpoints with one process."""

import os
import pickle
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from datamodules import DataError, DatasetDataModule
from datamodules.cache import Draft
from tests.cache.elsewhere import entries_in
from tests.loading.resume import support
from tests.promises.cases.image_folder import ImageFolder
from tests.ranks import on_two_ranks
from tests.training import SaveAt, Toy, quiet_trainer

COUNT = 50  # At eight samples a step, the last two steps of two ranks are evened out.


class Numbers(Toy):
    def __init__(self):
        super().__init__(lambda batch: batch[0][:, None].expand(-1, 3) / COUNT)
        self.epochs, self.validations = {}, 0

    def training_step(self, batch, batch_idx):
        self.epochs.setdefault(self.current_epoch, []).extend(batch[0].tolist())
        self.log(
            "mean",
            batch[0].float().mean(),
            on_step=False,
            on_epoch=True,
            batch_size=len(batch[0]),
            sync_dist=True,
        )
        return super().training_step(batch, batch_idx)

    def on_validation_start(self):
        self.validations += 1


def fit(batch_size, accumulate, checkpoint=None, kind=DatasetDataModule, **options):
    numbers, model = TensorDataset(torch.arange(COUNT)), Numbers()
    data = kind(numbers, numbers, batch_size=batch_size, num_workers=0)
    trainer = quiet_trainer(**{"max_epochs": 2} | options, accumulate_grad_batches=accumulate)
    trainer.fit(model, data, ckpt_path=checkpoint)
    return model


class Saver(SaveAt):
    """Also notes the samples that are behind each checkpoint."""

    def save(self, trainer, model, *_):
        super().save(trainer, model)
        self.saved[-1] = self.saved[-1][0], list(model.epochs[0])


def test_any_checkpoint_of_an_epoch_goes_on_in_another_shape_and_then_in_a_third(tmp_path):
    first = Saver(tmp_path / "first")
    fit(4, 2, callbacks=[first])
    for path, seen in first.saved[1:12:2]:
        second = Saver(tmp_path / "second")
        model = fit(8, 1, path, callbacks=[second])
        assert sorted(seen + model.epochs[0]) == sorted(model.epochs[1]) == list(range(COUNT))
        assert model.validations == 2 and model.trainer.global_step == 14
    fit(8, 1, first.saved[3][0], callbacks=[second := Saver(tmp_path / "again")])
    path, more = second.saved[1]
    for shape in [(2, 4), (8, 1)]:
        model = fit(*shape, path, max_epochs=1)
        assert sorted(first.saved[3][1] + more + model.epochs[0]) == list(range(COUNT))
        assert model.trainer.callback_metrics["mean"] == pytest.approx((COUNT - 1) / 2)


def test_what_cannot_finish_the_epoch_is_refused(tmp_path):
    class Own(DatasetDataModule):
        def train_dataloader(self):
            return DataLoader(TensorDataset(torch.arange(COUNT)), self.batch_size)

    fit(4, 2, callbacks=[saver := Saver(tmp_path)], max_epochs=1, kind=Own)
    with pytest.raises(DataError, match=r"Keep ranks x .* at 8 \(it is now 1 x 4 x 1 = 4\)"):
        fit(4, 1, saver.saved[1][0], kind=Own)
    with pytest.raises(DataError, match="a loader of your own"):
        fit(8, 1, saver.saved[1][0], kind=Own)
    saver = SaveAt(tmp_path / "stream")
    support.fit(support.Sensitive(), support.data("stream"), callbacks=[saver], max_epochs=1)
    with pytest.raises(DataError, match="A stream"):
        data = support.data("stream", batch_size=8)
        support.fit(support.Sensitive(), data, saver.saved[1][0], accumulate_grad_batches=1)


def wait_for_a_helper(lead):
    """The data is so small that the leader would be done before the other rank had come."""

    def patient_lead(draft, units, *more):
        def held_back():
            for number, unit in enumerate(units):
                while number == 1 and not (draft.inbox / "1.claim").exists():
                    time.sleep(0.01)
                yield unit

        return lead(draft, held_back(), *more)

    return patient_lead


def run_rank(folder):
    ranks, lead = {"devices": 2, "strategy": "ddp"}, Draft._lead
    Draft._lead = wait_for_a_helper(lead)
    case = ImageFolder(folder / "images")
    quiet_trainer(max_steps=1, **ranks).fit(Toy(case.features), case.make(cache_dir=folder / "two"))
    Draft._lead = lead
    saver = Saver(folder / "of-two")
    fit(4, 1, callbacks=[saver], **ranks)
    resumed = fit(4, 1, folder / "of-one" / "3.ckpt", **ranks).epochs
    (folder / f"rank{os.environ['RANK']}").write_bytes(pickle.dumps((saver.saved, resumed)))


def test_two_ranks_share_a_build_and_trade_checkpoints_with_one(tmp_path):
    (case := ImageFolder(tmp_path / "images")).folder.mkdir()
    case.write()
    case.make(cache_dir=tmp_path / "one").prepare()
    fit(4, 2, callbacks=[saver := Saver(tmp_path / "of-one")])
    on_two_ranks(__name__, tmp_path)
    assert entries_in(tmp_path / "two") == entries_in(tmp_path / "one")

    ranks = [pickle.loads((tmp_path / f"rank{rank}").read_bytes()) for rank in range(2)]
    (saved, resumed), (other_saved, other_resumed) = ranks
    assert sorted(saver.saved[3][1] + resumed[0] + other_resumed[0]) == list(range(COUNT))
    assert sorted(resumed[1] + other_resumed[1]) == list(range(COUNT))
    for step in (1, 5):
        model = fit(4, 2, saved[step][0], max_epochs=1)
        seen = saved[step][1] + other_saved[step][1] + model.epochs[0]
        assert sorted(seen) == list(range(COUNT)) and model.trainer.global_step == 7
        assert model.trainer.callback_metrics["mean"] == pytest.approx((COUNT - 1) / 2)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
