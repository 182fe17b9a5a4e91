import numpy as np
import pytest

from datamodules import DataError
from tests.text.quality.support import edited, found, pairs, prose
from tests.text.support import chat, module, tiny_model, usual_tokenizer


def distinct(count, start=0):
    return [chat(prose(n, 20), prose(n + 5000)) for n in range(start, start + count)]


def test_edited_copies_are_flagged_with_their_originals():
    copies = [chat(prose(n, 20), edited(prose(n + 5000))) for n in range(0, 100, 5)]
    data = module(distinct(100) + copies)
    expected = [(f"train/{100 + at}", f"train/{5 * at}") for at in range(20)]
    assert pairs(data, "near duplicate") == expected


def test_chinese_is_compared_by_its_characters():
    texts = [
        "".join(map(chr, np.random.default_rng(n).integers(0x4E00, 0x5000, 80))) for n in (0, 1)
    ]
    rows = [chat("问", text) for text in (*texts, texts[0][:40] + "改" + texts[0][41:])]
    assert pairs(module(rows), "near duplicate") == [("train/2", "train/0")]


def test_one_of_many_alike_stays_and_so_does_one_whose_twin_is_excluded():
    rows = [chat(f"Number {n}?", prose(0, 99)) for n in range(300)]
    assert module(rows, drop="near_duplicate").parts["train"].rows.array().tolist() == [0]
    data = module(rows, drop="near_duplicate", exclude=[0])
    assert data.parts["train"].rows.array().tolist() == [1]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_shared_system_prompt_or_instruction_makes_no_duplicate_and_no_overlap(train_on):
    system, task = prose(0, 200), prose(1, 80)
    rows = [chat(f"{task} {prose(n, 12)}", "positive", system=system) for n in range(2, 50)]
    assert not module(rows[:40], val=rows[40:], train_on=train_on).report.flagged


def test_two_questions_on_one_passage_are_two_examples():
    rows = [chat(f"{prose(0, 200)} {prose(n, 5)}", prose(n + 9, 8)) for n in (1, 2)]
    assert not found(module(rows + distinct(20, 50)), "near duplicate")


def test_overlap_finds_copies_edits_prompts_and_quotations_of_evaluation_data():
    val, test = distinct(10, 100), distinct(10, 200)
    leaks = [
        val[0],
        chat(prose(101, 20), edited(prose(5101))),
        chat(prose(102, 20), "Another answer."),
        chat(prose(900), f"{prose(901, 150)} {prose(203, 20)} {prose(5203)} {prose(902)}"),
    ]
    data = module(distinct(30) + leaks, val=val, test=test)
    twins = ["val/0", "val/1", "val/2", "test/3"]
    assert sorted(pairs(data, "overlap")) == [(f"train/{30 + n}", t) for n, t in enumerate(twins)]
    dropping = module(distinct(30) + leaks, val=val, test=test, drop="overlap")
    assert dropping.report.counts == {"train": 30, "val": 10, "test": 10}


def test_near_duplicates_across_a_carved_split_are_pointed_out():
    rows = [chat(f"Number {n}?", prose(0, 99)) for n in range(20)]
    assert "one side in the validation split" in str(module(rows, val_split=0.5).report)


def test_several_answers_are_noted_and_cannot_be_dropped():
    rows = [chat("Why?", prose(0)), chat("How?", prose(1)), chat("Why?", prose(2))]
    data = module(rows)
    assert pairs(data, "several answers") == [("train/2", "train/0")] and not data.report.flagged
    with pytest.raises(DataError, match="drop names"):
        module(rows, drop="several answers")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_chat_is_scored_by_a_models_loss_on_its_replies(tmp_path, device, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: device == "cuda")
    (model := tiny_model().eval()).save_pretrained(tmp_path)
    usual_tokenizer().save_pretrained(tmp_path)
    rows = [chat("question", prose(n, 3 + 4 * n)) for n in range(5)]
    batches = module(rows, batch_size=1).train_dataloader()
    losses = [model(batch["input_ids"], labels=batch["labels"]).loss.item() for batch in batches]
    threshold = {"high loss": np.mean(sorted(losses)[-2:])}
    data = module(rows, loss_model=tmp_path, thresholds=threshold, drop="high loss")
    np.testing.assert_allclose(data.report.scores["high loss"].values, losses, rtol=1e-3)
    assert [issue.item for issue in data.report.dropped] == [f"train/{np.argmax(losses)}"]
    with pytest.raises(DataError, match="needs a loss_model"):
        module(rows, drop="high loss")
