"""The record of what a reader left unused in the input, and of what it guessed.

A reader takes what it understands out of a copy of each record, and hands the rest to the ledger.
So a field that nobody thought of is named in the summary without any reader listing it:

    fields = ledger.open(row)
    text = fields.pop("text")
    ledger.close(fields, "column", item="data.jsonl:7")
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from datamodules.errors import DataError

_MOST_NAMES = 200  # For each sort of field. Some files use ids as keys.
_SHOWN_NAMES = 40


class Ledger:
    """Unused fields, guesses, and which of the names in `ignore` were met.

    Args:
        ignore: Names that the user leaves out on purpose. Readers never see those fields.
    """

    def __init__(self, ignore: Collection[str] = ()) -> None:
        self.ignore = frozenset(ignore)
        self.ignored: set[str] = set()
        self.guesses: list[str] = []
        # By sort of field, such as "column": each unused name, and the first item that had it.
        self.unused: dict[str, dict[str, str]] = {}

    def open(self, record: Mapping[Any, Any]) -> dict[Any, Any]:
        """A copy of the record without the ignored fields, from which to pop what is read."""
        fields = dict(record)
        for name in self.ignore:
            if name in fields:
                del fields[name]
                self.ignored.add(name)
        return fields

    def close(
        self,
        left_over: Iterable[Any],
        sort: str,
        item: str,
        refused: Mapping[str, str] | None = None,
    ) -> None:
        """Record the fields that were not read.

        Args:
            left_over: Their names.
            sort: What such a field is called, such as "column", "message key" or "band".
            item: Where they were found, such as "data.jsonl:7".
            refused: Lower-case names that would change what the model learns if they were left
                out, each with a sentence of advice. Such a field is an error.
        """
        for name in map(str, left_over):
            if refused and name.lower() in refused:
                raise DataError(
                    f"{item} has the {sort} {name!r}, which would be left out. "
                    f"{refused[name.lower()]} To leave it out on purpose, pass ignore=[{name!r}]."
                )
            names = self.unused.setdefault(sort, {})
            if len(names) < _MOST_NAMES:
                names.setdefault(name, item)

    def note_choice(self, what: str, taken: str, argument: str) -> None:
        """State what a conventional name decided, and the argument that would change it."""
        role = what.removeprefix("the ")
        sentence = f"{role[0].upper()}{role[1:]}: {taken} (set {argument} to change it)."
        if sentence not in self.guesses:
            self.guesses.append(sentence)

    def choose(self, what: str, candidates: Collection[str], argument: str, item: str) -> str:
        """The only candidate, stated as a guess. Several are a tie, which is an error."""
        first, *others = candidates
        if others:
            names = " or ".join(map(repr, candidates))
            raise DataError(f"In {item}, {names} could be {what}. Pass {argument} to say which.")
        self.note_choice(what, repr(first), argument)
        return first

    def state(self) -> dict[str, Any]:
        """The entries as JSON values, for a cache or for the way back from a worker."""
        return {"ignored": sorted(self.ignored), "guesses": self.guesses, "unused": self.unused}

    def merge(self, state: Mapping[str, Any]) -> None:
        """Add the entries of another ledger's `state`."""
        self.ignored.update(state["ignored"])
        self.guesses += [guess for guess in state["guesses"] if guess not in self.guesses]
        for sort, names in state["unused"].items():
            for name, item in names.items():
                self.close([name], sort, item)

    def refuse_needless_ignores(self) -> None:
        """A name in `ignore` that the data lacks is most likely misspelt."""
        if missing := sorted(self.ignore - self.ignored):
            raise DataError(
                f"ignore names {missing[0]!r}, but the data has no such column or key. "
                "Check its spelling, or take it out of ignore."
            )

    def sentences(self) -> list[str]:
        """The lines for the summary."""
        lines = list(self.guesses)
        for sort, names in self.unused.items():
            shown = ", ".join(repr(name[:100]) for name in list(names)[:_SHOWN_NAMES])
            more = " and more" if len(names) > _SHOWN_NAMES else ""
            plural = "s" if len(names) > 1 else ""
            example = next(iter(names.values()))
            lines.append(f"Unused {sort}{plural}: {shown}{more} (see {example}).")
        if self.ignored:
            lines.append(f"Ignored as asked: {', '.join(map(repr, sorted(self.ignored)))}.")
        return lines
