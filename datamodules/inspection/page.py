"""A piece of the report, for a notebook or as a file that needs nothing else."""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from markupsafe import Markup

from datamodules.common.outputs import claim_file
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.inspection.figures import number, shortened

_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test", "predict": "prediction"}
_HEAD_BYTES = 20_000


@dataclass(frozen=True, repr=False)
class Page:
    """A notebook shows it. `save` writes it as HTML."""

    title: str
    body: Markup

    def save(self, path: str | os.PathLike, checksum: str = "") -> None:
        """Write one self-contained file. `checksum` is that of the issues.csv beside it."""
        if str(path).lower().endswith((".png", ".jpg", ".jpeg", ".pdf")):
            raise DataError(f"This is a web page, so it cannot be {path}. End the name in .html.")
        document = render("document.html", title=self.title, body=self.body, checksum=checksum)
        claim_file("path", path, is_our_page).write_text(document, encoding="utf-8")

    def _repr_html_(self) -> str:
        return self.body

    def __repr__(self) -> str:
        return f"<{self.title}: a notebook shows it, and .save('page.html') writes it>"


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def is_our_page(path: Path) -> bool:
    return b".datamodules-report" in head_of(path)


def render(template: str, **values: Any) -> Markup:
    """Fill in a template. Every value is escaped, and its control characters are made visible."""
    html = _environment().get_template(template).render(**values)
    return Markup(html)


@cache
def _environment() -> Any:
    import jinja2
    from jinja2.ext import Extension

    class WithoutIndentation(Extension):
        """Keeps the layout of the templates out of the page, where it would show in text."""

        def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
            source = re.sub(r"(?<=[>}])\n\s*(?=[<{])", "", source.strip())
            return re.sub(r"\n\s*", " ", source)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("datamodules.inspection"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        extensions=[WithoutIndentation],
    )
    environment.filters |= {"number": number, "shortened": shortened, "thousands": "{:,}".format}
    environment.globals["split_names"] = _SPLIT_NAMES
    return environment


def _shown(value: Any) -> str:
    return value if isinstance(value, Markup) else printable(value, keep="\n\t")
