"""A Hub name may choose a config and a split."""

import pytest

from datamodules import ChatSFTDataModule, DataError, ImageFolderDataModule, TokenDataModule
from datamodules.sources.hub import is_hub_name
from tests.images.samples.test_hub import pets
from tests.text.support import numbered_chats, usual_tokenizer

datasets = pytest.importorskip("datasets")

READERS = {
    "chats": (ChatSFTDataModule, lambda: datasets.Dataset.from_list(numbered_chats(5))),
    "tokens": (TokenDataModule, lambda: datasets.Dataset.from_dict({"text": ["hello there"]})),
    "images": (ImageFolderDataModule, lambda: pets([0, 1, 0])),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("owner/set:en", {"name": "en"}),
        ("owner/set:v1.json:test", {"name": "v1.json", "split": "test"}),
        ("owner/set::train_sft[:10%]", {"split": "train_sft[:10%]"}),
    ],
)
def test_a_config_and_a_split_reach_the_hub(monkeypatch, reader, name, expected):
    kind, make = READERS[reader]

    def load_dataset(path, **options):
        assert (path, options) == ("owner/set", expected)
        return make() if "split" in options else datasets.DatasetDict(train=make())

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    options = {"seq_len": 4} if reader == "tokens" else {}
    options |= {} if reader == "images" else {"tokenizer": usual_tokenizer()}
    assert kind(name, val_split=0, **options).report.counts["train"] > 0


def test_a_data_set_that_needs_a_config_says_how_to_name_one(monkeypatch):
    def load_dataset(path):
        raise ValueError("Config name is missing.")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with pytest.raises(DataError, match="owner/set:CONFIG:SPLIT"):
        ChatSFTDataModule("owner/set", usual_tokenizer()).prepare_data()


def test_a_mistyped_path_is_no_hub_name():
    assert not any(map(is_hub_name, ("data/a.jsonl", "data/a.jsonl:3", "a/b/c:d", "a/b:c/d")))
