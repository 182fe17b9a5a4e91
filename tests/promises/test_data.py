"""No leak; nothing lost silently; a cache that is never stale."""

import json

import pytest

from datamodules import DataError
from datamodules.cache import entries
from tests.training import as_bytes, ready


def ids_in(case, loader):
    return [i for batch in loader for i in case.ids(batch)]


def epoch(datamodule):
    return [as_bytes(batch) for batch in ready(datamodule).train_dataloader()]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_training_and_validation_share_nothing_whatever_the_seed(case):
    data = ready(case.make(val_split=0.2, **case.plain))
    train, val = (set(ids_in(case, d)) for d in (data.train_dataloader(), data.val_dataloader()))
    assert val and not train & val
    assert len(train) + len(val) == case.count
    reseeded = ready(case.make(val_split=0.2, seed=5, **case.plain))
    assert set(ids_in(case, reseeded.val_dataloader())) == val


def test_folds_hold_out_every_sample_once(case):
    folds = [ready(case.make(fold=fold, num_folds=3, **case.plain)) for fold in range(3)]
    held_out = [i for data in folds for i in ids_in(case, data.val_dataloader())]
    assert len(held_out) == len(set(held_out)) == case.count


def test_subset_trains_on_so_many_of_the_training_samples(case):
    whole = ids_in(case, ready(case.make(**case.plain)).train_dataloader())
    subset = ids_in(case, ready(case.make(subset=12, **case.plain)).train_dataloader())
    assert len(set(subset)) == 12 and set(subset) < set(whole)


def test_excluded_items_are_left_out_and_named(case):
    options = {"val_split": 0, **case.plain}
    items = case.make(**options).items(range(3), "train")
    data = ready(case.make(exclude=items, **options))
    assert len(ids_in(case, data.train_dataloader())) == case.count - 3
    assert [issue.item for issue in data.report.dropped if issue.issue == "excluded"] == items
    assert items[0] in str(data.report)


@pytest.mark.parametrize(
    "wrong",
    [
        {"batch_size": 0},
        {"val_split": 1.0},
        {"fold": 5, "num_folds": 5},
        {"subset": -1},
        {"worker_type": "fiber"},
        {"num_workers": -1},
        {"drop": ["ugly"]},
        {"seed": "one"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_argument_is_named_at_construction(case, wrong):
    with pytest.raises(DataError, match=next(iter(wrong))):
        case.make(**wrong)


def test_an_unknown_argument_gets_the_nearest_name_or_else_all(case):
    with pytest.raises(DataError, match="no argument 'batchsize'. Did you mean batch_size?"):
        case.make(batchsize=2)
    with pytest.raises(TypeError, match="no argument 'xyz'. It takes accumulate, .*val_split"):
        case.make(xyz=2)


def test_changed_data_is_noticed_and_the_source_is_only_read(own_case, tmp_path):
    source = files_in(own_case.folder)
    before = epoch(own_case.make(cache_dir=tmp_path / "cache"))
    assert files_in(own_case.folder) == source
    own_case.write(variant=1)
    after = epoch(own_case.make(cache_dir=tmp_path / "cache"))
    assert before != after == epoch(own_case.make(cache_dir=tmp_path / "fresh"))


@pytest.mark.parametrize("damage", ["cut", "deleted", "old format"])
def test_a_damaged_cache_is_rebuilt(case, tmp_path, monkeypatch, damage):
    if not case.caches:
        pytest.skip("has no cache")
    expected = epoch(case.make(cache_dir=tmp_path))
    manifests = list(tmp_path.rglob("manifest.json"))
    assert manifests
    for manifest in manifests:
        content = json.loads(manifest.read_text())
        assert {"format", "source", "settings", "details"} <= content.keys()
        for path in (manifest.parent / name for name in content["files"]):
            data = path.read_bytes()
            path.unlink()
            if damage != "deleted":
                path.write_bytes(data[: len(data) // 2] if damage == "cut" else bytes(len(data)))
    if damage == "old format":
        monkeypatch.setattr(entries, "FORMAT_VERSION", entries.FORMAT_VERSION + 1)
    assert epoch(case.make(cache_dir=tmp_path)) == expected
