"""What is wrong with pairs as a whole: opposite verdicts, and a preference for length."""

import numpy as np

from datamodules.preparing.report import Described, Report
from datamodules.preparing.split_data import SplitData
from datamodules.text.preference.store import PairStore

CONTRADICTORY, LENGTH_BIAS = "contradictory", "length bias"
_LEAST_BIASED_SHARE = 0.65
# Chance alone seldom takes a count further than this from a half, in standard deviations.
_LEAST_DEVIATIONS = 3


def without_contradictions(
    data: SplitData[PairStore], split: str, clean: bool, report: Report
) -> SplitData[PairStore]:
    """Drops the pairs that the data also has the other way round, or without `clean` flags them."""
    rows = data.rows.array()
    identities, firsts = np.unique(data.data.table["identity"][rows], return_index=True)
    opposites = data.data.pairs["reversed_identity"]
    found = rows[np.isin(opposites[rows], identities)]

    def opposite_of(some: np.ndarray | int) -> np.ndarray:
        return rows[firsts[identities.searchsorted(opposites[some])]]

    report.add(
        CONTRADICTORY,
        "dropped" if clean else "flagged",
        split,
        data.names_of(found),
        Described(found, lambda row: f"{data.names[int(opposite_of(row))]} says the opposite"),
        rows=found,
        remedy="Keep them with clean=False.",
        twins=data.names_of(opposite_of(found)),
    )
    return data.without(found) if clean else data


def flag_length_bias(data: SplitData[PairStore], report: Report) -> None:
    """Says how often the longer reply wins. In biased data, flags the pairs that tip the scale."""
    rows, reply_lengths = data.rows.array(), data.data.pairs["reply_lengths"]
    if not len(rows):
        return
    chosen, rejected = reply_lengths[rows].T
    longer, shorter = int((chosen > rejected).sum()), int((chosen < rejected).sum())
    report.note(
        f"The chosen reply is longer in {longer / len(rows):.0%} of the pairs and shorter in "
        f"{shorter / len(rows):.0%} (median {np.median(chosen):,.0f} tokens against "
        f"{np.median(rejected):,.0f})."
    )
    excess = abs(longer - shorter)
    is_chance = excess < _LEAST_DEVIATIONS * np.sqrt(longer + shorter)
    if is_chance or max(longer, shorter) < _LEAST_BIASED_SHARE * len(rows):
        return
    habit = "more" if longer > shorter else "less"
    report.note(
        f"That is a length bias: the model may learn to write {habit} and nothing else. "
        f"drop=[{LENGTH_BIAS!r}] evens the counts out."
    )
    ratios = chosen / rejected if longer > shorter else rejected / chosen
    worst = np.sort(np.argsort(-ratios, kind="stable")[:excess])
    reasons = Described(
        rows[worst],
        lambda row: "{:,} tokens are chosen over {:,}".format(*reply_lengths[row]),
    )
    names = data.names_of(rows[worst])
    report.add(
        LENGTH_BIAS, "flagged", "train", names, reasons, scores=ratios[worst], rows=rows[worst]
    )
