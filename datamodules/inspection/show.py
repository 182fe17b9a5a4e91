"""What `inspect`, `show_batch` and a notebook's view of `report` do."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata
from itertools import count as numbers_from
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from datamodules.common import checks
from datamodules.common.outputs import claim_file
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.inspection.batch_view import BatchView, view_batch
from datamodules.inspection.charts import ClassChart, binned, class_chart
from datamodules.inspection.figures import as_array, number, shortened, thumbnail
from datamodules.inspection.gallery import Gallery
from datamodules.inspection.issues import count_items, groups_of, write_issues
from datamodules.inspection.page import Page, head_of, is_our_page, render
from datamodules.loading.run import Run
from datamodules.loading.source import Split, TokenSource
from datamodules.loading.transfer import tensors_in
from datamodules.preparing.kind import Kind, Prepared
from datamodules.preparing.loaders import make_loader
from datamodules.preparing.report import kind_title
from datamodules.preparing.viewer import Histogram

_BATCH_SAMPLES = 24
_MOST_NOTES, _MOST_SCORE_CHARTS = 40, 18
_UNSET = ("None", "[]", "{}")


@dataclass(frozen=True)
class Subject:
    """The data that a page is about.

    Attributes:
        places: The arguments that say where it is.
        settings: Those that shape its batches.
    """

    kind: Kind
    prepared: Prepared
    places: Mapping[str, Any]
    settings: Mapping[str, Any]

    @property
    def title(self) -> str:
        """The name of the data's file or folder, if it has one."""
        place = self.places.get("root") or self.places.get("data")
        if isinstance(place, str):
            place = [place]
        elif not place or not all(isinstance(p, str) and os.path.exists(p) for p in place):
            return self.prepared.report.title
        return shortened(", ".join(os.path.basename(os.path.abspath(p)) or p for p in place), 80)


def findings(subject: Subject) -> str:
    """The report without its charts and its batch."""
    return _report(subject, classes=None, charts=[], batch=None)


def batch(subject: Subject, split: Split, count: int) -> Page:
    checks.one_of("split", split, ("train", "val", "test"))
    checks.whole_number("count", count)
    if (first := _first_batch(subject, split)) is None:
        raise DataError(f"There is no {split} data to show.")
    return Page(f"A {split} batch", render("batch.html", batch=_view(subject, first, split, count)))


def claim_page(out: str | os.PathLike) -> Path:
    """Where report.html goes in the folder `out`."""
    return claim_file("out", checks.path("out", out) / "report.html", is_our_page)


def whole_report(subject: Subject, path: Path | None) -> Page:
    """The page. Given a `path`, it is written there, with issues.csv beside it."""
    prepared, first = subject.prepared, _first_batch(subject, "train")
    histograms = list(prepared.viewer.histograms())
    if not histograms:
        inputs = islice(tensors_in(first), 1)
        histograms = [Histogram("Values in one batch", as_array(values)) for values in inputs]
    charts = [chart for h in [*histograms, *_score_histograms(prepared)] if (chart := binned(h))]
    view = None if first is None else _view(subject, first, "train", _BATCH_SAMPLES)
    body = _report(subject, classes=_class_chart(prepared), charts=charts, batch=view)
    page = Page(f"Data report: {subject.title}", body)
    if path is not None:
        _write(prepared, page, path)
    return page


def _report(subject: Subject, **sections: Any) -> Any:
    prepared = subject.prepared
    report, viewer, groups = prepared.report, prepared.viewer, groups_of(prepared.report)
    notes = [*report.ledger.sentences(), *report.notes[:_MOST_NOTES]]
    if "val" in viewer.items:
        notes.insert(0, "The validation split came with the data.")
    elif "val" in report.counts:
        notes.insert(0, "The validation split was held out from the main data.")
    if "train" in viewer.items:
        dropped = ", ".join(group.title for group in groups if group.action == "dropped")
        notes.insert(0, f"Left out: {dropped}." if dropped else "Nothing was left out.")
    settings = {name: str(value) for name, value in subject.settings.items()}
    settings["scorers"] = ", ".join(prepared.settings.scorers) or "None"
    for name in prepared.statistics.keys() & {"mean", "std"}:
        settings[name] = ", ".join(map(number, prepared.statistics[name]))
    installed = next(iter(metadata.distributions(name="datamodules")), None)
    return render(
        "report.html",
        title=subject.title,
        report=report,
        noun="windows" if viewer.noun == "documents" else viewer.noun,
        is_text=viewer.is_text,
        totals={action: count_items(report, action) for action in ("dropped", "flagged")},
        gallery=Gallery(viewer, groups),
        notes=notes,
        places=subject.places,
        settings={name: value for name, value in settings.items() if value not in _UNSET},
        release=f"datamodules {installed.version}" if installed else "datamodules",
        **sections,
    )


def _class_chart(prepared: Prepared) -> ClassChart | None:
    train, settings = prepared.splits.get("train"), prepared.settings.classes
    if train is None or (counts := prepared.viewer.class_counts(train)) is None:
        return None
    after = None if settings.balance == "none" else settings.balanced_totals(train, len(counts))
    return class_chart(prepared.classes, counts, after)


def _score_histograms(prepared: Prepared) -> Iterator[Histogram]:
    for name, scores in islice(prepared.report.scores.items(), _MOST_SCORE_CHARTS):
        if np.isin(scores.values, (0, 1)).all():  # A rule's count says it all.
            continue
        has_threshold = np.isfinite(scores.threshold)
        is_built_in = name not in prepared.settings.scorers
        if is_built_in and has_threshold and not (scores.values >= scores.threshold).any():
            continue
        mark = ("flagged from", scores.threshold) if has_threshold else None
        yield Histogram(f"Score: {kind_title(name)}", scores.values, mark)


def _first_batch(subject: Subject, split: Split) -> Any:
    """From a loader of its own, so that no other loses an epoch."""
    if split not in subject.prepared.splits and split not in subject.kind.streamed:
        return None
    with closing(make_loader(subject.kind, split, subject.prepared, Run)) as loader:
        return next(iter(loader), None)


def _view(subject: Subject, first: Any, split: Split, count: int) -> BatchView:
    batches = subject.kind.batches(split, subject.prepared, Run())
    view = view_batch(first, split, count, subject.prepared.viewer, batches.pixel_scale)
    if isinstance(batches.source, TokenSource):
        loader: Any = make_loader(subject.kind, split, subject.prepared, Run)
        rows = next(loader.plan(Run()).steps(0)).rows
        for at, pictures in enumerate(islice(batches.source.pictures(rows), len(view.figures))):
            view.figures[at] = view.figures[at]._replace(pictures=list(map(thumbnail, pictures)))
    return view


def _write(prepared: Prepared, page: Page, path: Path) -> None:
    exclusions = prepared.settings.exclusions
    try:
        table = _free_table(path, exclusions.tables)
        write_issues(prepared.report, exclusions.kept, table)
        page.save(path, _checksum(table))
    except OSError as error:
        raise DataError(
            f"{error.filename or path.parent} cannot be written ({error.strerror}). Close it, or "
            "give another folder as out."
        ) from None
    left = "" if table.name == "issues.csv" else " (issues.csv is edited or in use, and stays)"
    print("\n" + printable(f"Wrote {path} and {table}{left}"))


def _free_table(page_path: Path, in_use: list[Path]) -> Path:
    """issues.csv or, if that holds somebody's decisions, issues-2.csv and so on.

    The page beside a table carries its checksum, which tells whether it is as it was written.
    """
    last_page = head_of(page_path) if page_path.is_file() else b""

    def is_free(path: Path) -> bool:
        if not path.exists():
            return True
        return path.resolve() not in in_use and _checksum(path).encode() in last_page

    names = ("issues.csv" if n == 1 else f"issues-{n}.csv" for n in numbers_from(1))
    return next(filter(is_free, map(page_path.with_name, names)))


def _checksum(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())
