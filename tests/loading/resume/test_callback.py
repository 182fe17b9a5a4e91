"""What surrounds the weights: other callbacks, loggers, second fits, and what is refused."""

import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    TQDMProgressBar,
)
from lightning.pytorch.loggers import Logger
from torch.utils.data import IterableDataset, get_worker_info

from datamodules import DataError, DatasetDataModule
from datamodules.loading.resume import ExactResume
from tests.loading.resume.support import Sensitive, data, fit
from tests.training import SaveAt, quiet_trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*was called without a model", "ignore:.*no last checkpoint", "ignore:Be aware that"
)


class Steps(Logger):
    name, version = "steps", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        if "train_loss_epoch" not in metrics:  # It needs a batch of that epoch after the resume.
            self.rows.append((step, metrics))


@pytest.mark.parametrize(
    ("hook", "options"),
    [
        ("on_train_batch_start", {}),
        ("on_after_backward", {}),
        ("on_validation_batch_end", {}),
        ("on_validation_end", {}),
        ("on_validation_end", {"val_check_interval": 3}),
        ("on_train_batch_end", {"val_check_interval": 2, "max_steps": 8}),
        ("on_train_epoch_end", {}),
    ],
)
def test_a_plateau_scheduler_and_the_loggers_steps_go_on_from_any_hook(tmp_path, hook, options):
    def run(checkpoint=None, callbacks=None):
        logger = Steps()
        settings = options | {"logger": logger, "log_every_n_steps": 1, "callbacks": callbacks}
        return fit(Sensitive("plateau"), data(), checkpoint, **settings).values(), logger.rows

    saver = SaveAt(tmp_path, hook)
    unbroken, all_rows = run(callbacks=[saver])
    for path, _ in saver.saved[: len(saver.saved) // 3 + 1]:
        weights, rows = run(path)
        assert torch.equal(weights, unbroken)
        assert rows and rows == all_rows[-len(rows) :]


@pytest.mark.parametrize("kind", ["map", "stream"])
def test_an_accumulation_that_changes_with_the_epoch_is_resumed(tmp_path, kind):
    def run(checkpoint=None, *savers):
        callbacks = [GradientAccumulationScheduler({0: 2, 1: 4, 2: 1}), *savers]
        options = {"callbacks": callbacks, "accumulate_grad_batches": 1}
        return fit(Sensitive(), data(kind), checkpoint, **options).values()

    saver = SaveAt(tmp_path)
    unbroken = run(None, saver)
    for path, _ in saver.saved[1:11:2]:
        assert torch.equal(run(path), unbroken)


def test_early_stopping_counts_the_epoch_whose_last_batch_was_saved(tmp_path):
    def run(checkpoint=None, *savers):
        stopper = EarlyStopping("val_loss", min_delta=100, patience=2)
        return fit(Sensitive(), data(), checkpoint, callbacks=[stopper, *savers], max_epochs=9)

    saver = SaveAt(tmp_path)
    unbroken = run(None, saver)
    assert len(unbroken.seen) == 15 and run(saver.saved[9][0]).seen == unbroken.seen[10:]


@pytest.mark.parametrize("bar", [None, TQDMProgressBar], ids=["default", "tqdm"])
def test_progress_bars_bear_an_epoch_that_has_only_its_validation_left(tmp_path, bar):
    saver = SaveAt(tmp_path)
    fit(Sensitive(), data(), callbacks=[saver], max_epochs=1)
    options = {"enable_progress_bar": True, "callbacks": [bar()] if bar else [], "max_epochs": 2}
    assert len(fit(Sensitive(), data(), saver.saved[-1][0], **options).seen) == 5


def test_a_checkpoint_from_mid_epoch_is_tested_on_other_data(tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=2)
    model = fit(Sensitive(), data(), callbacks=[saver], enable_checkpointing=True, max_epochs=1)
    other = data(batch_size=3)
    other.test_dataloader = other.val_dataloader
    assert model.trainer.test(model, other, ckpt_path="best", verbose=False)[0]["test_loss"] > 0


@pytest.mark.parametrize("kind", ["map", "stream"])
def test_a_second_fit_goes_on_where_max_steps_stopped_the_first(kind):
    unbroken = fit(Sensitive(None), data(kind))
    model = fit(Sensitive(None), data(kind), max_steps=1)
    for steps in (3, 5, -1):
        model.trainer.fit_loop.epoch_loop.max_steps = steps
        model.trainer.fit(model, data(kind, seed=1))
    assert model.seen == unbroken.seen


def test_a_second_fit_on_other_data_starts_an_epoch():
    model = fit(Sensitive(None), data(), max_steps=1, max_epochs=2)
    model.trainer.fit_loop.epoch_loop.max_steps = -1
    model.trainer.fit(model, data(batch_size=10))
    assert [len(batch) for batch in model.seen] == [4, 4, 10, 10]


def interrupted_in(hook, folder):
    class Interrupted(Sensitive):
        pass

    def interrupt(model, *arguments, **options):
        getattr(Sensitive, hook)(model, *arguments, **options)
        if len(model.seen) == 7:
            raise MemoryError

    setattr(Interrupted, hook, interrupt)
    with pytest.raises(MemoryError):
        options = {"callbacks": [OnExceptionCheckpoint(folder)], "enable_checkpointing": True}
        fit(Interrupted(), data(), **options)
    return folder / "on_exception.ckpt"


def test_an_exception_inside_a_batch_resumes_exactly(tmp_path):
    resumed = fit(Sensitive(), data(), interrupted_in("backward", tmp_path))
    assert torch.equal(resumed.values(), fit(Sensitive(), data()).values())


def test_an_exception_inside_an_optimiser_step_is_refused_unless_allowed(tmp_path):
    checkpoint = interrupted_in("lr_scheduler_step", tmp_path)
    with pytest.raises(DataError, match="in the middle of an optimiser step"):
        fit(Sensitive(), data(), checkpoint)
    assert fit(Sensitive(), data(), checkpoint, callbacks=[ExactResume(allow_inexact=True)]).seen
    assert quiet_trainer().validate(Sensitive(), data(), ckpt_path=checkpoint, verbose=False)


class SplitByWorker(IterableDataset):
    """The first worker has three batches, and the second five."""

    def __iter__(self):
        worker = get_worker_info().id
        return ((torch.full((3,), worker + row / 100),) for row in range(12 + 8 * worker))


def test_a_streams_workers_keep_their_turns(tmp_path):
    def run(checkpoint=None, callbacks=None):
        stream = DatasetDataModule(
            SplitByWorker(), batch_size=4, num_workers=2, shard_streams=False
        )
        options = {"callbacks": callbacks, "max_epochs": 1, "accumulate_grad_batches": 1}
        return fit(Sensitive(), stream, checkpoint, **options).seen

    saver = SaveAt(tmp_path)
    unbroken = run(callbacks=[saver])
    for path, behind in saver.saved[0:5:2]:
        assert run(path) == unbroken[behind:]


@pytest.mark.parametrize("options", [{}, {"limit_train_batches": 4, "val_check_interval": 2}])
def test_a_stream_resumes_under_a_limit_and_a_look_at_its_batches(tmp_path, options):
    class Curious(Sensitive):
        def on_train_start(self):
            list(self.trainer.train_dataloader)

    def run(checkpoint=None, callbacks=None):
        settings = options | {"callbacks": callbacks, "accumulate_grad_batches": 1, "max_epochs": 2}
        return fit(Curious(), data("stream"), checkpoint, **settings).values()

    saver = SaveAt(tmp_path)
    unbroken = run(callbacks=[saver])
    for path, _ in saver.saved[:4]:
        assert torch.equal(run(path), unbroken)
