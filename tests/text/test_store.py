"""The store gives the same rows however its records fall into chunks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import ChatSFTDataModule, PreferenceDataModule
from datamodules.readers import json_rows
from tests.text.chat.test_samples import reasoned, reasoning_module
from tests.text.preference.support import pair
from tests.text.quality.support import prose
from tests.text.support import chat, usual_tokenizer
from tests.training import as_bytes

WORDS = st.sampled_from(["", "two", "four", "hello there", prose(0, 30)])


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(st.tuples(WORDS, WORDS, WORDS), max_size=8), st.integers(1, 5), st.booleans())
def test_the_size_of_a_chunk_changes_no_batch_and_no_issue(
    tmp_path_factory, texts, chunk_rows, as_pairs
):
    texts = [*texts, *((f"question {n}", "yes", "no") for n in range(9))]
    rows = [pair(*own) if as_pairs else chat(*own[:2]) for own in texts]

    def outcome():
        module = PreferenceDataModule if as_pairs else ChatSFTDataModule
        options = {"max_length": 64, "max_lost": 1, "num_workers": 0, "seed": 0}
        data = module(rows, usual_tokenizer(), cache_dir=tmp_path_factory.mktemp("c"), **options)
        loaders = data.train_dataloader(), data.val_dataloader()
        return [as_bytes(batch) for one in loaders for batch in one], list(data.prepared.report)

    expected = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "CHUNK_ROWS", chunk_rows)
        assert outcome() == expected


@pytest.mark.parametrize("cells", [lambda n: {}, lambda n: {"group": n // 2}])
def test_the_samples_of_a_chat_stay_on_one_side(cells):
    rows = [reasoned(prose(n // 3, 4), prose(n, 3), "c", "d") | cells(n) for n in range(30)]
    data = reasoning_module(rows, val_split=0.3)
    train, val = (data.parts[split].rows.array() // 2 for split in ("train", "val"))
    assert len(val) and len(train) + len(val) == 60 and not np.isin(train, val).any()


def test_pairs_to_predict_on_may_be_bare_prompts():
    rows = [pair("Why?", "Because.", "No.")]
    data = PreferenceDataModule(rows, usual_tokenizer(), predict=[{"prompt": "How?"}])
    assert data.report.counts["predict"] == 1 and not data.report.dropped
