"""Resuming from every hook. The promise suite has the common cases for every DataModule."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import TensorDataset

from datamodules import DatasetDataModule
from tests.training import SaveAt, Toy, as_bytes, quiet_trainer


def data(**options):
    rows = torch.linspace(0, 1, 66).view(22, 3)
    return DatasetDataModule(TensorDataset(rows), **{"batch_size": 4, **options})


def fit(checkpoint=None, model=None, settings=None, **options):
    model = model or Toy(lambda batch: batch[0])
    torch.manual_seed(7 if checkpoint else 0)
    trainer = quiet_trainer(**{"max_epochs": 3, **options})
    trainer.fit(model, data(**(settings or {})), ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_epochs": None, "max_steps": 13},
        {"val_check_interval": 2},
        {"limit_val_batches": 0},
    ],
    ids=["epochs", "steps", "validating-often", "never-validating"],
)
@pytest.mark.parametrize(
    "hook",
    [
        "on_train_batch_start",
        "on_train_batch_end",
        "on_validation_end",
        "on_train_epoch_start",
        "on_train_epoch_end",
    ],
)
def test_resuming_twice_from_any_hook_is_exact(tmp_path, hook, options):
    saver = SaveAt(tmp_path, hook)
    unbroken = fit(callbacks=[saver], **options)
    points = [point for point in saver.saved if 0 < point[1] < len(unbroken.seen)]
    assert points or options == {"limit_val_batches": 0}
    for path, behind in points[:1] + points[3:6]:
        again = SaveAt(tmp_path / "again")
        resumed = fit(path, callbacks=[again], **options)
        assert resumed.seen == unbroken.seen[behind:]
        assert torch.equal(resumed.weights(), unbroken.weights())
        assert torch.equal(fit(again.saved[0][0], **options).weights(), unbroken.weights())


@pytest.mark.parametrize("when", [{"every_n_train_steps": 2}, {"every_n_epochs": 1}])
def test_lightnings_own_checkpoints_resume_exactly_with_accumulation(tmp_path, when):
    saver = ModelCheckpoint(tmp_path, save_top_k=-1, **when)
    unbroken = fit(callbacks=[saver], enable_checkpointing=True, accumulate_grad_batches=2)
    paths = list(tmp_path.glob("*.ckpt"))
    assert len(paths) >= 3
    for path in paths:
        assert torch.equal(fit(path, accumulate_grad_batches=2).weights(), unbroken.weights())


def test_a_run_stopped_by_max_steps_goes_on_with_the_next_batch(tmp_path):
    def model():
        return Toy(lambda batch: batch[0], one_cycle=False)

    stopped = fit(model=model(), max_steps=2)
    stopped.trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    resumed, unbroken = fit(tmp_path / "stopped.ckpt", model()), fit(model=model())
    assert stopped.seen + resumed.seen == unbroken.seen
    assert torch.equal(resumed.weights(), unbroken.weights())


def test_a_window_whose_gradients_were_lost_is_taken_again(tmp_path):
    saver = SaveAt(tmp_path)
    unbroken = fit(callbacks=[saver], accumulate_grad_batches=2)
    assert fit(saver.saved[2][0], accumulate_grad_batches=2).seen == unbroken.seen[2:]


def test_a_change_between_epochs_is_allowed_and_named(tmp_path):
    saver = SaveAt(tmp_path, "on_train_epoch_end")
    fit(callbacks=[saver])
    with pytest.warns(UserWarning, match="batch_size was 4 and is now 5"):
        assert len(fit(saver.saved[0][0], settings={"batch_size": 5}).seen) == 2 * 4


def test_a_look_at_the_data_neither_takes_nor_shares_the_resumed_place(tmp_path):
    class Curious(Toy):
        def on_train_start(self):
            next(iter(self.trainer.train_dataloader))
            self.count = len(list(self.trainer.datamodule.train_dataloader()))

    saver = SaveAt(tmp_path)
    unbroken = fit(callbacks=[saver])
    resumed = fit(saver.saved[1][0], Curious(lambda batch: batch[0]))
    assert resumed.seen == unbroken.seen[2:] and resumed.count == 5


def test_a_plain_loop_resumes_from_the_loaders_state():
    loader = data().train_dataloader()
    seen = [(as_bytes(batch), loader.state_dict()) for _ in range(2) for batch in loader]
    for behind in (2, 5):
        resumed = data().train_dataloader()
        resumed.load_state_dict(seen[behind - 1][1])
        rest = [as_bytes(batch) for _ in range(2) for batch in resumed]
        assert rest[: 10 - behind] == [batch for batch, _ in seen[behind:]]
