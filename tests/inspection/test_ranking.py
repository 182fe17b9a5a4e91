from datamodules.preparing.scoring import Scorer
from tests.inspection.support import numbers, read_issues, read_page


def inspected(folder, count, threshold, score=lambda sample: sample.data[0], **options):
    numbers(count, scorers={"size": Scorer(score, threshold)}, **options).inspect(folder)
    return read_page(folder).text, read_issues(folder / "issues.csv")


def test_the_page_shows_both_sides_of_the_threshold_and_the_table_every_rank(tmp_path):
    text, rows = inspected(tmp_path, 1000, 900)
    assert [(row["item"], row["rank"], row["threshold"]) for row in rows] == [
        (f"train/{1000 - rank}", str(rank), "900") for rank in range(1, 101)
    ]
    worst, borderline = text.split("Borderline cases: flagged from a score of 900")
    flagged, not_flagged = borderline.split("The nearest that were not flagged")
    assert "rank 1 of 1,000, score 999|" in worst
    assert "rank 100 of 1,000, score 900|" in flagged
    assert "rank 101 of 1,000, score 899|" in not_flagged and "train/899" in not_flagged
    assert text.count("rank ") == 12 + 6 + 6


def test_equal_scores_share_a_rank_and_dropped_items_keep_theirs(tmp_path):
    _, rows = inspected(tmp_path, 20, 8, lambda sample: sample.data[0] // 2, drop=["size"])
    assert [(row["action"], row["rank"]) for row in rows] == [("dropped", r) for r in "1133"]


def test_a_rule_has_no_ranking(tmp_path):
    text, rows = inspected(tmp_path, 20, 0.5, lambda sample: sample.data[0] > 17)
    assert "Borderline" not in text and [row["rank"] for row in rows] == ["", ""]
