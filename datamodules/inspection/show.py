"""What `inspect`, `show_batch` and a notebook's view of `report` do."""

import os
from itertools import count as numbers_from
from pathlib import Path
from typing import Any

import xxhash

from datamodules.base import BaseDataModule
from datamodules.common import checks
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.inspection.issue_table import write_issues
from datamodules.inspection.markup import joined
from datamodules.inspection.page import Page
from datamodules.inspection.sections import Sections, batch_section
from datamodules.loading.source import Split

_BATCH_SAMPLES = 24


def findings(datamodule: BaseDataModule) -> str:
    sections = Sections(datamodule, datamodule.report)
    body = [sections.header(), sections.overview(), sections.cases(), sections.preparation()]
    return Page(sections.title, joined(body))._repr_html_()


def batch(datamodule: BaseDataModule, split: Split, count: int) -> Page:
    checks.one_of("split", split, ("train", "val", "test"))
    checks.whole_number("count", count)
    if (first := _first_batch(datamodule, split)) is None:
        raise DataError(f"There is no {split} data to show.")
    return Page(f"A {split} batch", batch_section(datamodule, first, split, count))


def inspect(datamodule: BaseDataModule, out: str | os.PathLike | None) -> Page:
    folder = None if out is None else _folder(out)
    datamodule.prepare_data()
    print(report := datamodule.report)
    if preview := datamodule.preview():
        print(f"\n{preview}")
    sections, first = Sections(datamodule, report), _first_batch(datamodule, "train")
    body = [
        sections.header(),
        sections.overview(),
        sections.distributions(first),
        None if first is None else batch_section(datamodule, first, "train", _BATCH_SAMPLES),
        sections.cases(),
        sections.preparation(),
    ]
    page = Page(f"Data report: {sections.title}", joined(body))
    if folder is not None:
        _write(datamodule, page, folder)
    return page


def _first_batch(datamodule: BaseDataModule, split: Split) -> Any:
    """From a loader of its own, so that no other loses an epoch."""
    if split not in datamodule.parts and split not in getattr(datamodule, "streams", ()):
        return None
    loader = getattr(datamodule, f"{split}_dataloader")()
    try:
        return next(iter(loader), None)
    finally:
        getattr(loader, "close", lambda: None)()


def _folder(out: str | os.PathLike) -> Path:
    folder = checks.path("out", out)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"out {folder} cannot be made a folder: {error.strerror}.") from None
    return folder


def _write(datamodule: BaseDataModule, page: Page, folder: Path) -> None:
    html = folder / "report.html"
    try:
        table = _free_table(folder, html, datamodule.exclude.tables)
        write_issues(datamodule.report, datamodule.exclude.kept, table)
        page.save(html, note=_checksum(table))
    except OSError as error:
        raise DataError(
            f"{error.filename or folder} cannot be written ({error.strerror}). Close it, or give "
            "another folder as out."
        ) from None
    left = "" if table.name == "issues.csv" else " (issues.csv is edited or in use, and stays)"
    print("\n" + printable(f"Wrote {html} and {table}{left}"))


def _free_table(folder: Path, html: Path, in_use: list[Path]) -> Path:
    """issues.csv or, if that holds somebody's decisions, issues-2.csv and so on.

    The page beside a table carries its checksum, which tells whether it is as it was written.
    """
    last_page = html.read_bytes()[:1000].decode(errors="replace") if html.is_file() else ""
    paths = (folder / f"issues{f'-{n}' * (n > 1)}.csv" for n in numbers_from(1))
    return next(
        path
        for path in paths
        if not path.exists() or (path.resolve() not in in_use and _checksum(path) in last_page)
    )


def _checksum(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())
