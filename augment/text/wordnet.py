"""Synonyms from WordNet, through NLTK.

WordNet lists every sense of a word, and nothing here can tell which one a sentence means. So
two words count as synonyms only if both nearly always have the sense that they share.
"""

import re
import threading
import warnings
from functools import cache, lru_cache
from typing import Any

from augment.checks import AugmentError
from augment.text.protected import HAN, HIDDEN, hide_numbers

LEAST_SHARE_OF_USES = 0.6
_CHINESE = re.compile(rf"[{HAN}]{{2,}}")
_ENGLISH = re.compile(r"[A-Za-z][a-z]{2,}")
# WordNet knows these only in senses that they rarely have: "can" is a tin, "are" an area.
_FUNCTION_WORDS = re.compile(
    r"about|all|also|any|are|back|both|but|can|does|down|each|even|few|get|has|have|here|how|just"
    r"|let|like|make|many|may|might|more|most|much|must|not|now|off|only|other|out|over|please"
    r"|some|still|such|then|there|too|very|was|way|well|while|who|why|will|yes|yet"
    r"|above|after|before|below|help|kind|later|mind|person|pretty|quite|rather|several|use"
)
_lock = threading.Lock()  # NLTK's reader shares open files between its callers.


class WordNet:
    """English synonyms from Princeton WordNet; Chinese ones from the Chinese Open Wordnet."""

    most_units = 4

    def synonyms(self, words: str, is_name: bool) -> tuple[str, ...] | None:
        """The synonyms of `words`, or None if they are not one word that WordNet knows."""
        if _CHINESE.fullmatch(words):
            with _lock:
                return _chinese().get(words)
        if _ENGLISH.fullmatch(words) and not is_name:
            with _lock:
                return _english(words.lower())
        return None

    def contents(self) -> str:
        """Text that differs between releases of WordNet."""
        with _lock:
            return f"WordNet {_reader().get_version()}"


@cache
def _reader() -> Any:
    try:
        from nltk.corpus import wordnet

        wordnet.ensure_loaded()
    except (ImportError, LookupError):
        raise AugmentError(
            "Synonyms from WordNet need NLTK and its data: run "
            "`pip install 'datamodules[wordnet]'` and `python -m nltk.downloader wordnet`. "
            "Or give a table of your own."
        ) from None
    except OSError as error:
        raise AugmentError(
            f"NLTK cannot read its copy of WordNet ({error}). Get a new one with "
            "`python -m nltk.downloader wordnet`, or give a table of your own."
        ) from None
    return wordnet


@lru_cache(maxsize=100_000)
def _english(word: str) -> tuple[str, ...]:
    sense = _usual_sense(word)
    others = [] if sense is None else sense.lemma_names()
    return tuple(other for other in others if other != word and _usual_sense(other) == sense)


def _usual_sense(word: str) -> Any:
    """The sense of most uses of `word` in WordNet's tagged texts, if there is one."""
    wordnet = _reader()
    if not (_ENGLISH.fullmatch(word) and word.islower()) or _FUNCTION_WORDS.fullmatch(word):
        return None
    # A synonym would lack the inflection of "used" or "glasses".
    inflected = any(wordnet.morphy(word, part) not in (None, word) for part in "nva")
    if inflected or word.endswith(("ing", "ed")) or HIDDEN in hide_numbers(word):
        return None
    uses = {lemma.synset(): lemma.count() for lemma in wordnet.lemmas(word)}
    total = sum(uses.values())
    return next((sense for sense, n in uses.items() if n > LEAST_SHARE_OF_USES * total), None)


@cache
def _chinese() -> dict[str, tuple[str, ...]]:
    """Every Chinese word, with synonyms for those of one sense. There are no counts of uses."""
    wordnet = _reader()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "cmn: invalid offset")
            names = sorted(wordnet.all_lemma_names(lang="cmn"))
    except LookupError as error:
        package = re.search(r"omw-[\d.]*\d", str(error))
        raise AugmentError(
            "Chinese synonyms from WordNet need the Open Multilingual Wordnet: run `python -m "
            f"nltk.downloader {package[0] if package else 'omw'}`. Or give a table of your own."
        ) from None
    senses = {name: wordnet.synsets(name, lang="cmn") for name in names if _CHINESE.fullmatch(name)}
    sharing: dict[Any, list[str]] = {}
    for name, found in senses.items():
        if len(found) == 1 and HIDDEN not in hide_numbers(name):
            sharing.setdefault(found[0], []).append(name)
    entries: dict[str, tuple[str, ...]] = dict.fromkeys(senses, ())
    for group in sharing.values():
        for name in group:
            entries[name] = tuple(other for other in group if _alike(name, other))
    return entries


def _alike(word: str, other: str) -> bool:
    """Many entries are loose glosses. True synonyms tend to match in length and in a character."""
    return word != other and len(word) == len(other) and not set(word).isdisjoint(other)
