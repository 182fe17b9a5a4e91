"""Synonym replacement."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from augment.checks import checks
from augment.text.base import TextAugmentation
from augment.text.protected import HAN, hide_literals, hide_numbers
from augment.text.synonym_table import SynonymTable
from augment.text.wordnet import WordNet

# A Chinese character, or a word with its hyphens and apostrophes.
_UNIT = re.compile(rf"[{HAN}]|[^\W{HAN}]+(?:['’-][^\W{HAN}]+)*")
_ARTICLE = re.compile(r"(?<![\w\0])(a|an|A|An) $")
_VOWEL_SOUND = re.compile(
    r"hour|hon(?:est|ou?r)|heir|(?!uni[^mn]|u[rst][aeiou]|eu|on[ce]e?\b)[aeiou]"
)


class _Match(NamedTuple):
    start: int
    end: int
    synonyms: tuple[str, ...]


class ReplaceSynonyms(TextAugmentation):
    """Replace some words with synonyms, keeping their capitals.

    Code, numbers with their units, mathematics, addresses and quotations are never changed.

    Args:
        table: A dict from a word or phrase to its synonyms, or the path of a file that holds
            one: JSON, or text with a word and then its synonyms on each line, parted by commas
            or tabs. Left out, the synonyms come from WordNet, through NLTK.
        p: The chance that a word with synonyms is replaced. Unless it is 0, at least one is.
    """

    def __init__(
        self, table: dict[str, list[str]] | str | Path | None = None, p: float = 0.3
    ) -> None:
        self.table = os.fspath(table) if isinstance(table, os.PathLike) else table
        self.p = checks.probability("p", p)
        self._thesaurus = WordNet() if self.table is None else SynonymTable(self.table)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._thesaurus.contents().encode()).hexdigest()
        return f"{type(self).__name__}({digest}, p={self.p})"

    def apply(self, text: str, rng: np.random.Generator) -> str:
        visible = hide_numbers(hide_literals(text))
        matches = list(self._matches(visible))
        if not matches or self.p == 0:
            return text
        draws = rng.random(len(matches))
        pieces, done = [], 0
        for index in np.flatnonzero(draws <= max(self.p, draws.min())):
            start, end, synonyms = matches[index]
            word = _cased_like(text[start:end], synonyms[rng.integers(len(synonyms))])
            article = _ARTICLE.search(visible, max(start - 3, done), start)
            if article and (article[1] != "A" or _opens_sentence(text, article.start())):
                ending = "n " if _VOWEL_SOUND.match(word.lower()) else " "
                start, word = article.start() + 1, ending + word
            pieces += [text[done:start], word]
            done = end
        return "".join(pieces) + text[done:]

    def _matches(self, visible: str) -> Iterator[_Match]:
        """The known words from left to right, taking the longest at each place."""
        units = [match.span() for match in _UNIT.finditer(visible)]
        done = 0
        for place, (start, _) in enumerate(units):
            if start < done:
                continue
            for _, end in reversed(units[place : place + self._thesaurus.most_units]):
                words = visible[start:end]
                is_name = words[0].isupper() and not _opens_sentence(visible, start)
                synonyms = self._thesaurus.synonyms(words, is_name)
                if synonyms is not None:
                    done = end
                    if synonyms:
                        yield _Match(start, end, synonyms)
                    break


def _opens_sentence(text: str, start: int) -> bool:
    return text[max(start - 4, 0) : start].rstrip(" ")[-1:] in ("", ".", "!", "?", "\n")


def _cased_like(original: str, word: str) -> str:
    if len(original) > 1 and original.isupper():
        return word.upper()
    return word[0].upper() + word[1:] if original[0].isupper() else word
