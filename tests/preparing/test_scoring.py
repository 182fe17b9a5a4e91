import re

import numpy as np
import pytest
import torch
from PIL import Image

from datamodules import DataError, DatasetDataModule, ImageFolderDataModule
from datamodules.preparing.scoring import Scorer
from tests.inspection.support import numbers, rows_left
from tests.text.support import chat, module


def flagged(data):
    return [(issue.item, issue.issue) for issue in data.report.flagged]


def test_a_rule_flags_under_its_name_and_drops_only_when_named():
    scorers = {"late odd": lambda sample: sample.label == "odd" and sample.data[0] > 16}
    data = numbers(scorers=scorers)
    assert flagged(data) == [("train/17", "late odd"), ("train/19", "late odd")]
    assert len(rows_left(data)) == 20
    assert rows_left(numbers(scorers=scorers, drop=["late_odd"])) == [*range(17), 18]


def test_a_model_scores_batches_against_a_threshold():
    model, sizes = torch.nn.Linear(1, 1), []
    torch.nn.init.ones_(model.weight), torch.nn.init.zeros_(model.bias)

    def score(samples):
        sizes.append(len(samples))
        return model(torch.tensor(np.stack([sample.data for sample in samples])))

    data = numbers(scorers={"high": Scorer(score, threshold=18, batch_size=8)})
    assert [issue.score for issue in data.report.flagged] == [18, 19] and sizes == [8, 8, 4]
    assert data.report.scores["high"].values.tolist() == list(range(20))


def test_without_a_threshold_only_outliers_are_flagged():
    spike = Scorer(lambda sample: 500 if sample.data[0] == 4 else sample.data[0], threshold=None)
    assert flagged(numbers(scorers={"spike": spike})) == [("train/4", "spike")]


def test_a_scorer_waits_for_the_report_and_runs_once():
    seen = []
    data = numbers(scorers={"spy": seen.append})
    data.prepare_data(), data.setup("fit"), next(iter(data.train_dataloader()))
    assert not seen and "spy" in data.summary()
    assert not data.report.flagged and not data.report.flagged and len(seen) == 20


def test_the_users_own_validation_data_is_flagged_but_stays_whole():
    samples = [(torch.tensor([float(i)]), i % 2) for i in range(6)]
    zero = {"zero": lambda sample: sample.data[0] == 0}
    data = DatasetDataModule(samples, val=list(samples), scorers=zero, drop="zero")
    assert data.report.counts == {"train": 5, "val": 6} and flagged(data) == [("val/0", "zero")]


def test_a_chat_scorer_sees_the_replies_apart():
    rows = [chat("Sorry?", "Fine."), chat("Well?", "Sorry, no.")]
    data = module(rows, scorers={"refusal": lambda sample: re.search("Sorry", sample.reply)})
    assert flagged(data) == [("train/1", "refusal")]


def test_versioned_scores_are_cached_until_the_version_or_an_image_changes(tmp_path):
    def paint(number, value):
        Image.new("RGB", (20, 12), (value, number, 0)).save(tmp_path / f"{number}.png")

    def scored(version="1", **options):
        shapes = []
        red = Scorer(lambda s: shapes.append(s.data.shape) or s.data[0, 0, 0], 200, None, version)
        data = ImageFolderDataModule(tmp_path, scorers={"red": red}, drop="red", **options)
        return [issue.item[-5] for issue in data.report.dropped if issue.issue == "red"], shapes

    for number in range(4):
        paint(number, 70 * number)
    assert scored() == (["3"], [(12, 20, 3)] * 4)
    assert scored() == scored(exclude=["1.png"]) == (["3"], [])
    assert len(scored("2")[1]) == 4
    paint(0, 255)
    assert scored("2")[0] == ["0", "3"]


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (lambda sample: 1 / (int(sample.data[0]) - 3), "failed on train/3. ZeroDivisionError"),
        (lambda sample: "bad", "True, False or one number"),
        (Scorer(lambda samples: [0], batch_size=4), "1 scores for 4 samples"),
        (lambda sample: sample.reply, "only if it is text"),
    ],
)
def test_a_faulty_scorer_is_named_with_its_cause(scorer, message):
    with pytest.raises(DataError, match=message):
        numbers(scorers={"mine": scorer}, drop="mine").prepare_data()


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(DataError, match="dict from names"):
        numbers(scorers=[len])
    with pytest.raises(DataError, match="flags .*'mine'"):
        numbers(scorers={"mine": len}, drop=["yours"])
    with pytest.raises(DataError, match="another check has"):
        module([chat("a", "b")], scorers={"symbol_soup": len})
