"""A checkpoint keeps its validation samples, and any DataModule can predict them."""

import pytest

from datamodules import DataError
from tests.training import as_bytes, ready


def test_a_checkpoint_validates_on_its_own_fold_without_being_told(case):
    run, later = ready(case.make(fold=1, num_folds=3)), case.make()
    later.load_state_dict(run.state_dict())
    expected = [as_bytes(batch) for batch in run.val_dataloader()]
    assert [as_bytes(batch) for batch in ready(later).val_dataloader()] == expected
    other = case.make(fold=2, num_folds=3)
    other.load_state_dict(run.state_dict())
    with pytest.raises(DataError, match="--init_from"):
        other.prepare()


def test_predict_split_gives_each_held_out_sample_once(case):
    data = ready(case.make(predict_split="val"))
    predicted = [item for *_, index in data.predict_dataloader() for item in data.items(index)]
    assert sorted(predicted) == sorted(data.items(range(len(data.parts["val"].rows)), "val"))


def test_no_path_or_layout_in_memory_is_a_setting_of_the_run(case):
    data = case.make()
    moving = {"labels", "val_labels", "test_labels", "masks", "annotations", "captions"}
    assert not data.run_settings().keys() & {*moving, "tokenizer", "channels_last", "download"}
