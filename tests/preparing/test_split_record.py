"""A checkpoint's validation split stays its own, whatever happens to the data or the arguments."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.preparing.split_data import Copies
from tests.preparing.support import Given, part, sides
from tests.training import Toy, quiet_trainer

NO_COPIES = Copies(np.empty(0, np.int64), np.empty(0, np.int64))


def module(hashes, state=None, names=None, **options):
    data = Given({"train": part(hashes)}, names, **options)
    if state:
        data.load_state_dict(state)
    return data


def numbered(count, state=None, fingerprint="a", hold_out="random", gap=0, **options):
    """Data that is known only by its row numbers."""
    whole = part(NO_COPIES, count=count, fingerprint=fingerprint, hold_out=hold_out, gap=gap)
    data = Given({"train": whole}, **options)
    if state:
        data.load_state_dict(state)
    return data


def contents(data):
    hashes = data.splits["train"].identities.hashes
    return [set(hashes[rows].tolist()) for rows in sides(data)]


def saved_size(state):
    torch.save(state, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state
    return file.tell()


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 10**6), st.integers(0, 900), st.integers(0, 30), st.booleans())
def test_samples_come_and_go_but_none_moves_into_validation(seed, added, removed, is_prepared):
    rng = np.random.default_rng(seed)
    run = module(range(100), fold=1, num_folds=2)
    later = module(rng.permutation(np.arange(removed, 100 + added)))
    if is_prepared:  # As under a Trainer.
        later.prepare()
    later.load_state_dict(run.state_dict())
    train, val = contents(later)
    assert val == contents(run)[1] - set(range(removed))
    assert train == set(range(removed, 100 + added)) - val


def test_out_of_fold_predictions_need_no_arguments():
    run = module(range(100), fold=3, num_folds=5)
    later = module(range(100), run.state_dict(), predict_split="val")
    later.setup("predict")
    assert torch.cat([rows for rows, _ in later.predict_dataloader()]).tolist() == sides(run)[1]
    assert later.state_dict()["split"] == run.state_dict()["split"]


def test_a_trainer_resumes_on_more_data_with_the_same_validation_split(tmp_path):
    def fit(data, epochs, checkpoint=None):
        trainer = quiet_trainer(max_epochs=epochs)
        model = Toy(lambda rows: rows[:, None].expand(-1, 3).float().sin(), one_cycle=False)
        trainer.fit(model, data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "run.ckpt")
        return contents(data)

    val = fit(module(range(50)), 1)[1]
    with pytest.warns(UserWarning, match="the training data was 45 samples"):
        assert fit(module(range(200)), 2, tmp_path / "run.ckpt") == [set(range(200)) - val, val]


def test_exclude_is_not_forgotten():
    splits = {"train": part(range(50)), "test": part(range(50, 60), name="test")}
    with pytest.warns(UserWarning, match="your own test set"):
        run, later = Given(splits, exclude=[*range(20), "test/3"]), Given(splits)
        later.load_state_dict(run.state_dict())
        assert sides(later) == sides(run) and len(later.parts["test"].rows) == 9


def test_corrections_that_are_not_given_again_are_asked_for(tmp_path):
    (tmp_path / "issues.csv").write_text("item,action\ntrain/1,keep\n")
    state = module(range(20), exclude=tmp_path / "issues.csv").state_dict()
    assert "Pass that file again" in module(range(20), state).summary()


def test_another_split_is_refused_but_the_next_fold_is_a_new_run():
    run = module(range(100), fold=0, num_folds=5)
    with pytest.raises(DataError, match=r"fold is 1, but .* fold=0.*--init_from"):
        module(range(100), run.state_dict(), fold=1, num_folds=5).prepare()
    run.load_state_dict(run.state_dict())
    run.fold = 1
    assert sides(run) == sides(module(range(100), fold=1, num_folds=5))


def test_a_run_that_trained_on_everything_has_nothing_to_validate_on():
    later = module(range(110), module(range(100), val_split=0).state_dict())
    assert not sides(later)[1] and "held out none" in later.summary()


def test_other_data_is_split_anew():
    later = module(range(99, 300), module(range(100)).state_dict(), val_split=0.3)
    assert sides(later) == sides(module(range(99, 300), val_split=0.3))
    assert "other data" in later.summary()


@pytest.mark.parametrize("options", [{}, {"hold_out": "tail", "gap": 3}])
def test_huge_splits_are_stored_by_their_rule(options):
    run = numbered(10**10, val_split=0.25, **options)
    state = run.state_dict()
    assert saved_size(state) < 5000
    later = numbered(10**10, state, **options)
    assert all(later.parts[s].describe() == run.parts[s].describe() for s in ("train", "val"))


def test_the_default_split_takes_under_200_kb():
    hashes = np.random.default_rng(0).integers(2**64, size=10**6, dtype=np.uint64)
    assert saved_size(module(hashes).state_dict()) < 200_000


def test_changed_data_without_hashes_is_not_resumed_and_validates_with_a_warning():
    later = numbered(120, numbered(100).state_dict(), fingerprint="b")
    with pytest.raises(DataError, match="--init_from"):
        later.check_resume(mid_epoch=False)
    with pytest.warns(UserWarning, match="may have been trained on"):
        later.val_dataloader()


def test_a_version_1_state_resumes_only_on_its_own_training_rows():
    state = module(range(100)).state_dict()
    texts = {name: v if " " in name else repr(v) for name, v in state["settings"].items()}
    old = {**state, "version": 1, "settings": texts}
    del old["split"]
    assert module(range(100), old).check_resume(mid_epoch=True) is None
    with pytest.raises(DataError, match="--init_from"):
        module(range(110), old).check_resume(mid_epoch=False)


def test_a_new_class_is_refused_except_for_predicting():
    state = module(range(20), names=["cat", "dog"]).state_dict()
    later = module(range(30), state, ["cat", "cow", "dog"])
    later.setup("predict")
    assert later.classes == ["cat", "dog"]
    with pytest.raises(DataError, match=r"'cow'.*--init_from"):
        later.setup("validate")


def test_a_damaged_state_is_refused():
    state = module(range(100)).state_dict()
    state["split"]["held_out"]["rows"] = "AAAA"
    for damaged in (state, {"version": 2}):
        with pytest.raises(DataError, match="damaged"):
            module(range(100), damaged).prepare()


def test_accumulate_must_agree_with_the_trainer():
    with pytest.raises(DataError, match="accumulate_grad_batches=4"):
        quiet_trainer(max_steps=1).fit(Toy(None), module(range(20), accumulate=4))
