"""Tells the report what became of chats and pairs, and refuses to lose too much of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.preparing.report import Action, Report
from datamodules.preparing.split_data import SplitData
from datamodules.text.chat.store import ChatStore, PairStore
from datamodules.text.chat.templates.formatter import CHANGES, FLAGS, REMARK_BITS
from datamodules.text.store import report_rows

CONTRADICTORY, LENGTH_BIAS = "contradictory", "length bias"

_ANOTHER_TEMPLATE = "Fix the chats, or pass another template with chat_template=."
_PROMPTS_ALONE = "To predict on prompts alone, pass them as predict=."
_REMEDIES = {
    "unfinished reply": "Generate the replies again, with room to finish.",
    "no reply": f"Each row needs a reply. {_PROMPTS_ALONE}",
    "unmatched pictures": "Give each row as many <image> marks, or image parts, as pictures.",
    "unreadable picture": "Paths start from the data file's folder. Fix them, or use convert=.",
    "empty reply": "Check the reply column, or keep them with clean=False.",
    "too long": "Raise max_length, or accept the loss with max_lost=1.",
    "refused by the template": _ANOTHER_TEMPLATE,
    "unmaskable": _ANOTHER_TEMPLATE,
}
# The data or the arguments say to leave these out, so they may be most of the rows.
_REQUESTED = ("marked bad", "unwanted role", "left out by convert")
_LEAST_BIASED_SHARE = 0.65
# Chance alone seldom takes a count further than this from a half, in standard deviations.
_LEAST_DEVIATIONS = 3
_MOST_LISTED = 20


def advice(kind: str, max_lost: float) -> dict[str, Any]:
    """What the report is told with the rows that are dropped for this kind of problem."""
    requested = kind in _REQUESTED or (kind == "too long" and max_lost > 0.5)
    return {"requested": requested, "remedy": _REMEDIES.get(kind, "")}


def refuse_unknown_origins(store: ChatStore) -> None:
    """A stray row is dropped, but a file of another shape must not vanish among the others."""
    if "unknown columns" in store.details["problems"]:
        is_unknown, origins = store.has_problem("unknown columns"), store.origins()
        is_mostly_unknown = 2 * np.bincount(origins, is_unknown) > np.bincount(origins)
        for row in np.flatnonzero(is_unknown & is_mostly_unknown[origins])[:1]:
            raise DataError(
                f"{printable(store.names[row])} has unknown columns: "
                f"{store.reason('unknown columns', row)}. {_PROMPTS_ALONE}"
            )


def report_changes(part: SplitData[ChatStore], split: str, max_lost: float, report: Report) -> None:
    """What `max_length` and the template did to the chats that are used."""
    store, rows = part.data, part.rows.array()
    length, full_length, cut, removed = map(
        store.totals, ("length", "full_length", "cut_tokens", "removed_tokens")
    )

    def truncated(row: int) -> str:
        return f"from {full_length[row]:,} tokens to {length[row]:,}, losing {cut[row]:,} with loss"

    def text_removed(row: int) -> str:
        return f"the template leaves out {removed[row]:,} reply tokens"

    for kind, marks, reason in (
        ("truncated", length < full_length, truncated),
        ("text removed", removed > 0, text_removed),
    ):
        report_rows(report, kind, split, part, rows[marks[rows]], reason, action="cut")
    remarks = store.table["remarks"][rows]
    for remark, bit in REMARK_BITS.items() if remarks.any() else ():
        action: Action = "flagged" if remark in FLAGS else "changed"
        marked = rows[remarks & bit > 0]
        report_rows(report, remark, split, part, marked, (CHANGES | FLAGS)[remark], action=action)
    is_counted = store.records_of(split) & (store.table["problem"] != 0)
    is_counted[rows] = True
    _account_for_tokens(store, is_counted, split, max_lost, report)


def describe_loss(tokens: np.ndarray, names: list[str]) -> Iterator[str]:
    """Each source's share of an epoch's tokens with loss."""
    if len(names) > 1:
        largest = np.sort(np.argsort(-tokens, kind="stable")[:_MOST_LISTED])
        shares = [f"{names[at]} {tokens[at] / tokens.sum():.1%}" for at in largest]
        if len(names) > len(largest):
            shares.append(f"{len(names) - len(largest):,} smaller ones")
        yield f"share of the loss tokens: {', '.join(shares)}."


def without_contradictions(
    part: SplitData[PairStore], split: str, clean: bool, report: Report
) -> SplitData[PairStore]:
    """Drops the pairs that the data also has the other way round, or without `clean` flags them."""
    rows, table = part.rows.array(), part.data.table
    identities, firsts = np.unique(table["identity"][rows], return_index=True)
    found = rows[np.isin(table["reversed_identity"][rows], identities)]

    def opposite_of(some: Any) -> Any:
        return rows[firsts[identities.searchsorted(table["reversed_identity"][some])]]

    report_rows(
        report,
        CONTRADICTORY,
        split,
        part,
        found,
        lambda row: f"{part.names[opposite_of(row)]} says the opposite",
        action="dropped" if clean else "flagged",
        remedy="Keep them with clean=False.",
        twins=part.names_of(opposite_of(found)),
    )
    return part.without(found) if clean else part


def flag_length_bias(train: SplitData[PairStore], report: Report) -> None:
    """Says how often the longer reply wins. In biased data, flags the pairs that tip the scale."""
    rows, reply_lengths = train.rows.array(), train.data.table["reply_lengths"]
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

    def reason(row: int) -> str:
        return "{:,} tokens are chosen over {:,}".format(*reply_lengths[row])

    report_rows(report, LENGTH_BIAS, "train", train, rows[worst], reason, ratios[worst])


def _account_for_tokens(
    store: ChatStore, counted: np.ndarray, split: str, max_lost: float, report: Report
) -> None:
    table, noun = store.table, store.noun
    kept, cut, removed = (
        int(store.totals(name).sum(where=counted, dtype=np.int64))
        for name in ("loss_tokens", "cut_tokens", "removed_tokens")
    )
    if not (total := kept + cut + removed):
        return
    lengths = table["full_length"][counted & (table["full_length"] > 0)]
    median, high, longest = np.percentile(lengths, [50, 95, 100], method="higher")
    losses = f"{cut / total:.1%} cut by max_length, {removed / total:.1%} removed by the template"
    if cut + removed > max_lost * total:
        remedy = (
            f"Raise max_length (the median {noun} has {median:,} tokens, the longest {longest:,})"
            if cut >= removed
            else "Use a template that shows reasoning"
        )
        raise DataError(
            f"{(cut + removed) / total:.0%} of the reply tokens in the {split} data would be lost: "
            f"{losses}. {remedy}, or accept the loss with max_lost=1."
        )
    report.note(
        f"{split} data: {noun} lengths median {median:,}, 95th percentile {high:,}, longest "
        f"{longest:,}; {total:,} reply tokens, {losses}."
    )
