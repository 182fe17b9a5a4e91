"""A piece of the report, for a notebook or as a file that needs nothing else."""

import os
from dataclasses import dataclass
from pathlib import Path

from datamodules.inspection import style
from datamodules.inspection.markup import Html, joined, tag

# Even if some text did slip through as markup, it could neither run nor fetch anything.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@dataclass(frozen=True, repr=False)
class Page:
    """A notebook shows it. `save` writes it as HTML."""

    title: str
    body: Html

    def save(self, path: str | os.PathLike, note: str = "") -> None:
        """Write one self-contained file. `note` goes into its head."""
        head = [
            tag("meta", charset="utf-8"),
            tag("meta", name="issues", content=note) if note else None,
            tag("meta", **{"http-equiv": "Content-Security-Policy"}, content=_POLICY),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("link", rel="icon", href="data:,"),
            tag("title", self.title),
            tag("style", Html(style.DOCUMENT)),
        ]
        page = tag("html", tag("head", head), tag("body", self._repr_html_()), lang="en")
        Path(path).write_text(f"<!DOCTYPE html>\n{page}\n", encoding="utf-8")

    def _repr_html_(self) -> Html:
        # The other two classes keep a notebook from reading "$" in users' text as mathematics.
        content = tag(f"div.{style.SCOPE}.tex2jax_ignore.mathjax_ignore", self.body)
        return joined([tag("style", Html(style.FRAGMENT)), content])

    def __repr__(self) -> str:
        return f"<{self.title}: a notebook shows it, and .save('page.html') writes it>"
