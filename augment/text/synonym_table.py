"""A user's table of synonyms."""

import json
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from augment.checks import AugmentError, as_list
from augment.text.protected import HAN

_SEPARATOR = re.compile(r"[,;:\t|，；：、]")
_HEADER = re.compile(
    r"(?:word|term|phrase|original|source|\w?词语?)s?,(?:synonym|replacement|alternative|[同近]义词)",
    re.IGNORECASE,
)


class SynonymTable:
    """Synonyms from a mapping or a file. Words are looked up whatever their case."""

    def __init__(self, source: Mapping[str, Any] | str) -> None:
        name = source if isinstance(source, str) else "table"
        entries = _read(Path(source).expanduser()) if isinstance(source, str) else source
        if not isinstance(entries, Mapping):
            raise AugmentError(f'{name} must map words to synonyms, as in {{"big": ["large"]}}.')
        self._entries: dict[str, tuple[str, ...]] = {}
        for word, synonyms in entries.items():
            texts = [word, *as_list(synonyms)]
            if not all(isinstance(text, str) and text.strip() for text in texts):
                raise AugmentError(f"{name} must hold only words, but has {word!r}: {synonyms!r}.")
            key = word.strip().lower()
            others = [text.strip() for text in texts if text.strip().lower() != key]
            self._entries[key] = tuple(dict.fromkeys([*self._entries.get(key, ()), *others]))
        if not any(self._entries.values()):
            raise AugmentError(
                f"{name} holds no synonyms. Give each word and then its synonyms: "
                'as a line "big, large, huge", or in JSON as {"big": ["large", "huge"]}.'
            )
        self.most_units = max(len(re.findall(rf"[{HAN}]|[^\s{HAN}]+", k)) for k in self._entries)

    def synonyms(self, words: str, is_name: bool) -> tuple[str, ...] | None:
        """The synonyms of `words`, or None if the table does not list them."""
        return self._entries.get(words.lower())

    def contents(self) -> str:
        """Text that differs between tables that differ."""
        return json.dumps(self._entries, sort_keys=True)


def _read(path: Path) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            return json.loads(text)
    except OSError as error:
        raise AugmentError(
            f"The synonym table {path} cannot be read: {error.strerror}. "
            "Correct the path, or leave table out to use WordNet."
        ) from None
    except UnicodeDecodeError:
        raise AugmentError(f"The synonym table {path} is not UTF-8. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise AugmentError(f"The synonym table {path} is not valid JSON: {error}.") from None
    if path.suffix.lower() in (".yaml", ".yml") or "\0" in text:
        raise AugmentError(f"The synonym table {path} must be JSON, CSV or plain text, in UTF-8.")
    text = unicodedata.normalize("NFC", text)
    lines = [line for line in text.splitlines() if not line.lstrip().startswith(("#", "```"))]
    cells = ([cell.strip().strip('"').strip() for cell in _SEPARATOR.split(line)] for line in lines)
    rows = [[cell for cell in row if cell] for row in cells]
    rows = [row for row in rows if row]
    headers = (place for place, row in enumerate(rows[:5], 1) if _HEADER.match(",".join(row)))
    entries: dict[str, list[str]] = {}
    for word, *synonyms in rows[next(headers, 0) :]:  # Titles above a header go with it.
        entries.setdefault(word, []).extend(synonyms)
    return entries
