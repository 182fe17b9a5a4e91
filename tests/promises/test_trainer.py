"""Real `Trainer` runs: exact resume, checkpoints, and the Trainer's own switches."""

import pytest
import torch
from lightning.pytorch.tuner import Tuner

from datamodules import DataError
from tests.training import SaveAt, Toy, as_bytes, quiet_trainer, ready


def fit(case, checkpoint=None, data=None, **options):
    model = Toy(case.features)
    torch.manual_seed(7 if checkpoint else 0)
    data = case.make(**{"batch_size": 8, **case.augmented, **(data or {})})
    quiet_trainer(**{"max_epochs": 2, **options}).fit(model, data, ckpt_path=checkpoint)
    return model


def test_a_model_sees_the_batches_of_a_plain_loop(case):
    loader = ready(case.make(batch_size=8, **case.augmented)).train_dataloader()
    assert fit(case).seen == [as_bytes(batch) for _ in range(2) for batch in loader]


@pytest.mark.parametrize("accumulate", [1, 4])
def test_resumed_runs_end_with_the_weights_of_an_unbroken_one(case, tmp_path, accumulate):
    options = {"accumulate_grad_batches": accumulate}
    saver = SaveAt(tmp_path)
    unbroken = fit(case, callbacks=[saver], **options)
    for path, behind in (saver.saved[3], saver.saved[len(unbroken.seen) // 2 - 1]):
        again = SaveAt(tmp_path / "again")
        resumed = fit(case, path, callbacks=[again], **options)
        assert resumed.seen == unbroken.seen[behind:]
        assert torch.equal(resumed.weights(), unbroken.weights())
    twice = fit(case, again.saved[3][0], **options)
    assert torch.equal(twice.weights(), unbroken.weights())


def test_a_resume_that_cannot_be_exact_says_what_changed(own_case, tmp_path):
    saver = SaveAt(tmp_path)
    fit(own_case, callbacks=[saver], max_epochs=1)
    with pytest.raises(DataError, match="batch_size was 8 and is now 4"):
        fit(own_case, saver.saved[1][0], data={"batch_size": 4})
    own_case.write(variant=1)
    with pytest.raises(DataError, match="the training data was"):
        fit(own_case, saver.saved[1][0])


def test_checkpoints_hold_plain_values_whose_statistics_override_the_datas(own_case, tmp_path):
    data, trainer = own_case.make(cache_dir=tmp_path / "cache"), quiet_trainer(max_steps=1)
    trainer.fit(Toy(own_case.features), data)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    assert type(data).__name__ in torch.load(tmp_path / "model.ckpt", weights_only=True)
    own_case.write(variant=1)
    other = own_case.make()
    quiet_trainer().validate(Toy(own_case.features), other, ckpt_path=tmp_path / "model.ckpt")
    assert other.statistics == data.statistics
    assert getattr(other, "classes", None) == getattr(data, "classes", None)


def test_overfit_batches_repeats_the_same_batches(case):
    seen = fit(case, overfit_batches=2).seen
    assert len(seen) == 4 and seen[:2] == seen[2:]


def test_batch_limits_take_other_batches_each_epoch(case):
    model = fit(case, limit_train_batches=2, limit_val_batches=1, data={"batch_size": 2})
    assert len(set(model.seen)) == 4 and len(model.evaluated) == 2


def test_fast_dev_run_in_true_bfloat16(case):
    model = fit(case, fast_dev_run=True, precision="bf16-true")
    assert len(model.seen) == len(model.evaluated) == 1
    assert model.weights().isfinite().all()


def test_training_without_validation(case):
    model = fit(case, data={"val_split": 0}, num_sanity_val_steps=2)
    assert model.seen and not model.evaluated


@pytest.mark.usefixtures("quick_collections")
def test_the_batch_size_finder_sets_the_batch_size(case, tmp_path):
    data, model = case.make(batch_size=2), Toy(case.features, one_cycle=False)
    trainer = quiet_trainer(max_epochs=1, default_root_dir=tmp_path)
    found = Tuner(trainer).scale_batch_size(model, datamodule=data, max_trials=3, margin=0)
    assert data.batch_size == found > 2
    model.seen.clear()
    trainer.fit(model, data)
    assert len(model.seen) == len(data.train_dataloader())
