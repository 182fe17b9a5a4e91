"""Sentence reordering."""

import re
from itertools import pairwise

import numpy as np

from augment.checks import checks
from augment.text.base import TextAugmentation
from augment.text.protected import HAN, HIDDEN, hide_literals

_LIST_ITEM = re.compile(
    r"\s*(?:[-*•>#]|\(?(?:\d+|[A-Za-z])[.)、）](?!\d)|[（(]?[一二三四五六七八九十][、）)])"
)
_BRACKETED = re.compile(r"\([^()]*\)|（[^（）]*）")
_END = re.compile(
    rf"(?<![.!?])[.!?]+(?= +(?:[A-Z{HAN}{HIDDEN}$]|\d)|\s*$)|[。！？]+|(?<=[{HAN}])[!?]+"
)
_ABBREVIATION = re.compile(
    r"\b(?:Mr|Mrs|Ms|Dr|Prof|Sr|Jr|St|Mt|No|Fig|Eq|Inc|Ltd|Co|Corp|Dept|Gen|Capt|vs|etc|approx|cf"
    r"|Jan|Feb|Aug|Sept?|Oct|Nov|Dec|al|p|pp|[A-Z]|\d{1,2}(?<=[:.?!] \d))\.$"
    r"|(?i:\b(?:e\.g|i\.e|[ap]\.m|u\.s|u\.k|ph\.d))\.$|\.\.$"
)
_REFERS_BACK = re.compile(
    r"(?:He|She|It|They|His|Her|Its|Their|This(?! is)|That|These|Those|Then|Next|After(?:wards?)?"
    r"|Finally|Later|But|And|Or|So|Also|However|Therefore|Thus|Otherwise|Instead|Because|Why\?"
    r"|If (?:so|not)|For (?:example|instance))(?![a-z])"
    r"|[他她它那其该此但]|这(?!是)|然后|接着|之后|最后|可是|不过|所以|因此|而且|另外|否则|例如|比如"
)


class ReorderSentences(TextAugmentation):
    """Shuffle the sentences within each paragraph.

    Lists, code and quotations keep their order. A sentence that opens by referring back, with
    a word such as "Then", "It" or "但是", moves together with the one before it.

    Args:
        p: The chance that a paragraph of several sentences gets another order.
    """

    def __init__(self, p: float = 1.0) -> None:
        self.p = checks.probability("p", p)

    def apply(self, text: str, rng: np.random.Generator) -> str:
        lines, visible = text.split("\n"), hide_literals(text).split("\n")
        for number, line in enumerate(lines):
            spans = _sentences(line, visible[number])
            if number and _runs_on(lines[number - 1]):
                spans = spans[1:]
            if len(spans) > 1 and rng.random() < self.p:
                lines[number] = _shuffled(line, spans, rng)
        return "\n".join(lines)


def _runs_on(line: str) -> bool:
    """Whether the next line may open with the rest of a sentence, as in wrapped text."""
    return line.rstrip()[-1:].isalnum() or line.rstrip().endswith((",", "，"))


def _sentences(line: str, visible: str) -> list[tuple[int, int]]:
    """Where the movable pieces lie. Words after the last full stop stay at the end."""
    if _LIST_ITEM.match(line):
        return []
    spans: list[tuple[int, int]] = []
    start = 0
    for end in _END.finditer(_BRACKETED.sub(lambda match: HIDDEN * len(match[0]), visible)):
        if _ABBREVIATION.search(line, max(end.end() - 12, 0), end.end()):
            continue
        while line[start].isspace():
            start += 1
        if spans and _REFERS_BACK.match(line, start):
            start = spans.pop()[0]
        spans.append((start, end.end()))
        start = end.end()
    if _REFERS_BACK.match(line[start:].lstrip()):
        spans = spans[:-1]
    return spans[1:] if spans and _REFERS_BACK.match(line, spans[0][0]) else spans


def _shuffled(line: str, spans: list[tuple[int, int]], rng: np.random.Generator) -> str:
    order = rng.permutation(len(spans))
    while (np.diff(order) > 0).all():
        order = rng.permutation(len(spans))
    sentences = [line[slice(*spans[index])] for index in order]
    gaps = [line[left[1] : right[0]] for left, right in pairwise(spans)]
    # Chinese needs no space after a sentence, but an English one that lands there does.
    joined = "".join(
        sentence + (" " if not gap and sentence.endswith(".") else gap)
        for sentence, gap in zip(sentences, gaps, strict=False)
    )
    return line[: spans[0][0]] + joined + sentences[-1] + line[spans[-1][1] :]
