"""The table of samples, which the cache keeps so that annotations are read only once."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from datamodules.cache import Cache, Draft, Entry, digest
from datamodules.errors import DataError
from datamodules.images.formats import Unreadable
from datamodules.images.samples.join import Joined, join
from datamodules.images.samples.listing import Listing, stamp_of
from datamodules.images.samples.originals import AbsentImages, Originals, PackedNames, Paths
from datamodules.images.samples.reading import ColumnOptions, Reading, Select
from datamodules.images.samples.user_tables import hash_table
from datamodules.preparing.report import Finding, Report
from datamodules.preparing.split_columns import SPLITS, SplitColumns
from datamodules.sources.files import map_files

FORMAT_VERSION = 4
# The cells of a binary column with this name are stored apart, and are read only when asked for.
BLOB = "blob"
# The arguments of `Report.add` that the readers use.
_FINDING = ("kind", "action", "split", "requested", "remedy")


class Samples:
    """Every image that may be used, in the order of the listing, with its rows of the target.

    Args:
        entry: What `open_samples` stored.
        listing: The source. Without it, the images are known only by their names and versions.

    Attributes:
        source: Where the images are, which names their cache.
        originals: The images.
        paths: Their names, which also has `short` ones.
        paired: The pictures that go with them, such as masks.
        paired_rows: Each sample's row in `paired`, or -1.
        splits: Each sample's index in `SPLITS`, as the data gives it.
        first_rows: The first row of the annotations that names each sample, or -1 if none does.
        starts: The first of `rows` of each sample, and then their number.
        cells: Each sample's "group", "fold", reason to be "dropped" and "extra NAME", if any.
        details: What the kind's `select` gave for each table of annotations.
    """

    def __init__(self, entry: Entry, listing: Listing | None) -> None:
        self.entry, self.source = entry, entry.details["source"]
        self.details: list[dict[str, Any]] = entry.details["details"]
        records = entry.mapped("samples.npy").array
        self.splits, self.first_rows = records["split"], records["first_row"]
        self.paired_rows, self.starts = records["paired"], entry.mapped("starts.npy").array
        pictures = self._absent_pictures() if listing is None else listing.images
        self.originals = pictures.take(records["image"])
        self.paired = pictures.take(entry.mapped("paired.npy").array)
        self.paths = self.originals.names
        self.cells = self._table("cells.arrow")
        self.cell_names = self.cells.column_names

    def __len__(self) -> int:
        return len(self.splits)

    @cached_property
    def rows(self) -> pa.Table:
        """The target's rows, sorted by sample. Those of one sample keep their order."""
        return self._table("rows.arrow")

    @property
    def sample_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.starts))

    @property
    def is_annotated(self) -> np.ndarray:
        """Marks the samples that an annotation names. It may give them no row."""
        return self.first_rows >= 0

    @property
    def groups(self) -> np.ndarray | None:
        has_groups = "group" in self.cell_names
        return SplitColumns(group=["group"]).groups(self.cells) if has_groups else None

    @property
    def folds(self) -> np.ndarray | None:
        has_folds = "fold" in self.cell_names
        return SplitColumns(fold="fold").folds(self.cells) if has_folds else None

    def detail(self, name: str) -> Any:
        """The first value that any of `details` has under this name, or None."""
        return next((own[name] for own in self.details if own.get(name)), None)

    def in_split(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == SPLITS.index(split))

    def blobs(self) -> tuple[Any, np.ndarray]:
        """The bytes of the `BLOB` column as a `Mapped`, and where each row's start and end."""
        return self.entry.mapped("blobs.npy"), self.entry.mapped("blob-starts.npy").array

    def as_cells(self, pictures: Originals) -> pa.Array:
        """The images or the paired pictures as a table holds them: paths, or encoded images."""
        if any(self.paths.prefixes):
            return pa.array(list(pictures.names), pa.string())
        cells = []
        for row, name in enumerate(pictures.names):
            try:
                cells.append({"bytes": pictures.read(row), "path": name})
            except Unreadable:
                cells.append({"bytes": b"", "path": name})
        return pa.array(cells, pa.struct({"bytes": pa.large_binary(), "path": pa.string()}))

    def require_target(self) -> None:
        if message := self.entry.details["missing_target"]:
            raise DataError(message)

    def add_to_report(self, report: Report, only_skipped: bool = False) -> None:
        """Repeats what was passed over, dropped or decided while the annotations were read."""
        stored = self.entry.details
        for finding in stored["findings"]:
            if finding["action"] == "skipped" or not only_skipped:
                report.add(**finding)
        if not only_skipped:
            report.ledger.merge(stored["ledger"])
            report.notes += stored["notes"]

    def _absent_pictures(self) -> AbsentImages:
        mapped = self.entry.mapped
        short = PackedNames(mapped("pictures.names", np.uint8).array.tobytes())
        paths = Paths(self.entry.details["roots"], mapped("picture-roots.npy").array, short)
        return AbsentImages(paths, mapped("picture-versions.npy").array)

    def _table(self, name: str) -> pa.Table:
        return pa.ipc.open_stream(pa.py_buffer(self.entry.mapped(name, np.uint8).array)).read_all()


def open_samples(
    cache: Cache,
    listing: Listing,
    reading: Reading,
    select: Select,
    options: ColumnOptions,
    settings: Any,
) -> Samples:
    """The samples from the cache, which are joined first if anything that shapes them changed.

    Args:
        settings: JSON values for every other argument that `reading` and `select` depend on.
    """
    lists = [path for paths in (reading.split_lists or {}).values() for path in paths]
    files = [*reading.files, *lists]
    stamp = [
        xxhash.xxh3_128_hexdigest(listing.images.versions.data),
        digest([listing.roots, list(map(asdict, listing.folders)), listing.others]),
        digest([files, list(map_files(stamp_of, files)), reading.split_lists, reading.choices]),
        [hash_table(table.rows) for table in listing.tables],
    ]

    def build(draft: Draft) -> dict[str, Any]:
        joined = join(listing, reading, select, options)
        used = set(files)
        others = {path: reason for path, reason in listing.others.items() if path not in used}
        listing.report.add("non-image", "skipped", "train", list(others), list(others.values()))
        return _write(draft.folder, listing, joined)

    ignore = sorted(listing.report.ledger.ignore)
    shaping = {"version": FORMAT_VERSION, **asdict(options), "ignore": ignore, "kind": settings}
    entry = cache.entry("samples", listing.source, shaping, stamp, build, ["blobs.npy"])
    return Samples(entry, listing)


def _write(folder: Path, listing: Listing, joined: Joined) -> dict[str, Any]:
    samples, rows, pictures = joined.samples, joined.rows, listing.images
    paired, paired_rows = np.unique(samples["paired"], return_inverse=True)
    samples["paired"] = paired_rows - np.count_nonzero(paired < 0)
    np.save(folder / "samples.npy", samples)
    np.save(folder / "paired.npy", paired[paired >= 0])
    np.save(folder / "starts.npy", joined.starts)
    np.save(folder / "picture-roots.npy", pictures.names.roots)
    np.save(folder / "picture-versions.npy", pictures.versions)
    (folder / "pictures.names").write_bytes(pictures.names.short.buffer)
    if BLOB in rows.column_names:
        _write_blobs(folder, rows[BLOB])
        rows = rows.drop_columns([BLOB])
    for name, table in (("rows.arrow", rows), ("cells.arrow", joined.cells)):
        with (folder / name).open("wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table.unify_dictionaries().combine_chunks())
    return {
        "source": listing.source,
        "roots": list(listing.roots),
        "details": joined.details,
        "missing_target": joined.missing_target,
        "ledger": listing.report.ledger.state(),
        "notes": listing.report.notes,
        "findings": list(map(_as_json, listing.report.findings)),
    }


def _write_blobs(folder: Path, column: pa.ChunkedArray) -> None:
    cells = column.cast(pa.large_binary()).fill_null(b"").combine_chunks()
    _, offsets, content = cells.buffers()
    starts = np.frombuffer(offsets, np.int64)[cells.offset :][: len(cells) + 1]
    np.save(folder / "blob-starts.npy", starts)
    np.save(folder / "blobs.npy", np.frombuffer(content or b"", np.uint8)[: starts[-1]])


def _as_json(finding: Finding) -> dict[str, Any]:
    """The arguments for `Report.add`."""
    reasons = [finding.reasons] if isinstance(finding.reasons, str) else list(finding.reasons)
    arguments = {name: getattr(finding, name) for name in _FINDING}
    arguments["items"] = list(finding.items)
    arguments["reasons"] = reasons[0] if len(set(reasons)) == 1 else reasons
    return arguments
