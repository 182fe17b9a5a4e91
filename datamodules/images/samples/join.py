"""The one join: it matches annotations to images, and reads splits, groups and folds."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.common.names import (
    COLUMNS,
    find_column,
    find_columns,
    require_column,
)
from datamodules.errors import DataError
from datamodules.images.samples.listing import Annotations, Listing
from datamodules.images.samples.matching import NO_IMAGE, Matcher, id_text
from datamodules.images.samples.reading import (
    ColumnOptions,
    MissingTarget,
    Reading,
    Select,
    Selected,
)
from datamodules.images.samples.splits import TRAIN, decide_splits, groups_in_names
from datamodules.images.samples.user_tables import (
    find_images,
    image_column_of,
    paired_column_of,
    refuse_second_image_column,
)
from datamodules.preparing.split_columns import (
    NO_SPLIT,
    SPLITS,
    SplitArguments,
    SplitColumns,
    refuse_row_filters,
)
from datamodules.readers.table import distinct_cells


@dataclass(frozen=True)
class Joined:
    """The samples, in the order of the listing. The arrays have a value for each.

    Attributes:
        images: Its index in the listing.
        splits: An index into `SPLITS`.
        paired: The index in the listing of its paired picture, or `NO_IMAGE`.
        first_rows: The first row of the annotations that names it, or -1 if none does.
        cells: Its "group", its "fold", why it is "dropped", and "extra NAME", where there are such.
        rows: The target's rows, sorted by sample.
        starts: The first of `rows` of each sample, and then their number.
        details: Those of each `Selected`.
        missing_target: Why the samples cannot be trained on, if they have no target.
    """

    images: np.ndarray
    splits: np.ndarray
    paired: np.ndarray
    first_rows: np.ndarray
    cells: pa.Table
    rows: pa.Table
    starts: np.ndarray
    details: list[dict[str, Any]]
    missing_target: str | None


@dataclass
class _Matched:
    """One table after matching. The arrays and `cells` have a value for each of its rows."""

    annotations: Annotations
    images: np.ndarray
    paired: np.ndarray | None
    splits: np.ndarray
    cells: dict[str, Any] = field(default_factory=dict)
    selected: Selected | None = None
    missing_target: str | None = None

    @property
    def images_of_target(self) -> np.ndarray:
        assert self.selected is not None
        parents = self.selected.parents
        return self.images if parents is None else self.images[parents]


def join(listing: Listing, reading: Reading, select: Select, options: ColumnOptions) -> Joined:
    """Reads the annotations, and gives each image its rows. It adds to the listing's report."""
    may_be_sample = listing.by_folder(
        [folder.given is not None for folder in listing.folders], bool
    )
    if reading.not_samples is not None:
        may_be_sample &= ~reading.not_samples
    matcher = Matcher(listing, may_be_sample)
    try:
        annotations, missing = reading.read(), [reading.missing_target]
    except MissingTarget as error:
        annotations, missing = [], [str(error)]
    tables = [_match(listing, matcher, table, select, options) for table in annotations]
    _refuse_unknown_columns(listing, tables, options)

    paired = np.full(len(listing), NO_IMAGE, np.int32)
    for table in tables:
        if table.paired is not None:
            _pair(listing, paired, table)
    may_be_sample[paired[paired >= 0]] = False
    stated = np.full(len(listing), NO_SPLIT, np.int8)
    for table in tables:
        np.maximum.at(stated, table.images, table.splits)
    splits = decide_splits(listing, matcher, reading.split_lists or {}, stated, may_be_sample)
    images = np.flatnonzero(splits != NO_SPLIT).astype(np.int32)
    if not len(images):
        raise DataError(f"No image of {listing.source} is in a split. Check the root.")
    _drop_needless_fallbacks(tables, splits)

    sample_of = np.full(len(listing) + 1, -1, np.int32)  # The last is that of `NO_IMAGE`.
    sample_of[images] = np.arange(len(images))
    sample_of_row = sample_of[np.concatenate([images[:0], *(table.images for table in tables)])]
    first_rows = _first_rows(sample_of_row, len(images))
    cells = _cells(tables, sample_of_row, len(images))
    if isinstance(options.group_by, str) and "group" not in cells:
        cells["group"] = pa.array(groups_in_names(listing, images, options.group_by))
    with_target = [table for table in tables if table.selected is not None]
    rows, starts = _target_rows(with_target, sample_of, len(images))
    # Only images to test on or to predict may come without their target.
    missing += [t.missing_target for t in tables if t.annotations.split not in ("test", "predict")]
    details = [dict(table.selected.details or {}) for table in with_target if table.selected]
    return Joined(
        *(images, splits[images], paired[images], first_rows, pa.table(cells), rows, starts),
        details,
        next(filter(None, missing), None),
    )


def _match(
    listing: Listing, matcher: Matcher, table: Annotations, select: Select, options: ColumnOptions
) -> _Matched:
    """Gives each column of a table its role, and accounts for those that have none."""
    ledger, rows, name = listing.report.ledger, table.rows, table.name
    columns = rows.column_names
    if not table.is_fallback:
        columns = list(ledger.open(dict.fromkeys(columns)))
    image_column = paired_column = None
    if table.images is None or table.image_column:
        image_column = table.image_column or image_column_of(table, options, ledger.ignore)
        paired_column = paired_column_of(rows.select(columns), options)
        if options.image_column is None and image_column != "image":
            ledger.note_choice("Image column", f"{image_column!r} of {name}", "image_column=")
    free = [column for column in columns if column not in (image_column, paired_column)]
    # The folders' own column of splits is not the user's to choose.
    roles = SplitColumns(find_columns(free, ["split"]))
    if not table.is_fallback:
        roles = _split_columns(free, listing, table, options)

    splits = np.full(len(rows), SPLITS.index(table.split) if table.split else NO_SPLIT, np.int8)
    if roles.split and table.split in (None, "train"):
        splits = np.maximum(splits, roles.splits(rows, name))
    images, paired = table.images, table.paired
    if images is None:
        images = find_images(listing, matcher, table, str(image_column), splits)
        if len(images) and images.max() == NO_IMAGE:
            raise DataError(
                f"No cell in column {image_column!r} of {name}, such as "
                f"{rows[image_column][0].as_py()!r:.100}, names an image. Files are named like "
                f"{listing.short_names[0]!r}. Check the root, and name the right column with "
                "image_column=."
            )
        if paired_column:
            unclaimed = ~np.isin(np.arange(len(listing)), images)
            paired = find_images(listing, Matcher(listing, unclaimed), table, paired_column, splits)
    if image_column and options.image_column is None:
        refuse_second_image_column(matcher, table, image_column, images, free)
    if image_column:
        _report_missing(listing, table, image_column, images, splits, options.skips_missing)
    if len(kept := np.flatnonzero(images != NO_IMAGE)) < len(images):
        rows, images, splits = rows.take(kept), images[kept], splits[kept]
        paired = None if paired is None else paired[kept]
    table = replace(
        table, rows=rows, images=images, paired=paired, image_column=image_column, ledger=ledger
    )
    matched = _Matched(table, images, paired, splits)

    dropped = find_column(free, COLUMNS["dropped"])
    extras = {extra: find_column(free, [extra]) for extra in options.extras}
    matched.cells = {f"extra {extra}": rows[own] for extra, own in extras.items() if own}
    for role, sources in (("group", roles.group), ("fold", [roles.fold]), ("dropped", [dropped])):
        if any(sources):
            matched.cells[role] = _joined_text([rows[source] for source in sources])

    taken = {*roles.used, dropped, *extras.values()}
    named = find_columns(free, [*options.named, *options.target_names])
    candidates = [column for column in free if column not in taken or column in named]
    try:
        matched.selected = select(table, candidates)
        taken.update(matched.selected.used)
    except MissingTarget as error:
        matched.missing_target = str(error)
    unused = [column for column in free if column not in taken]
    refuse_row_filters(rows, unused, name)
    ledger.close(unused, "column", name)
    keys = json.loads((rows.schema.metadata or {}).get(b"unused_keys", b"[]"))
    ledger.close(ledger.open(dict.fromkeys(keys)), "key", name)
    return matched


def _split_columns(
    free: list[str], listing: Listing, table: Annotations, options: ColumnOptions
) -> SplitColumns:
    """One of several tables may lack a column that an argument names."""
    named = find_columns(free, options.named)
    columns = [column for column in free if column not in named]
    given = {}
    for argument, role in (
        ("split_column", "split"),
        ("group_by", "group"),
        ("fold_column", "fold"),
    ):
        value = getattr(options, argument)
        wanted = [value] if isinstance(value, str) else value or []
        is_here = bool(wanted) and len(find_columns(free, wanted)) == len(wanted)
        given[argument] = value if is_here else None
        if is_here:
            columns += find_columns(named, wanted)
        elif wanted:  # No other column may take its place.
            columns = [c for c in columns if not find_column([c], COLUMNS[role])]
    return SplitColumns.find(columns, SplitArguments(**given), listing.report.ledger, table.name)


def _refuse_unknown_columns(
    listing: Listing, tables: Sequence[_Matched], options: ColumnOptions
) -> None:
    """A column that an argument names must be in one of the tables."""
    users = [table.annotations for table in tables if not table.annotations.is_fallback]
    columns = list(dict.fromkeys(name for table in users for name in table.rows.column_names))
    where = " and ".join(dict.fromkeys(table.name for table in users))
    groups = () if isinstance(options.group_by, str) else options.group_by or ()
    for argument, names in (
        ("split_column", [options.split_column]),
        ("fold_column", [options.fold_column]),
        ("group_by", groups),
        ("extras", options.extras),
    ):
        for name in filter(None, names):
            if not columns:
                raise DataError(
                    f"{argument} names the column {name!r}. Pass a table with it as "
                    f"{options.argument}=."
                )
            require_column(columns, name, argument, where)
    has_user_table = listing.tables or any(table.image_column for table in users)
    for argument in ("image_column", "column_names"):
        if getattr(options, argument) is not None and not has_user_table:
            raise DataError(f"{argument} needs a table. Pass one as {options.argument}=.")


def _report_missing(
    listing: Listing,
    table: Annotations,
    column: str,
    images: np.ndarray,
    splits: np.ndarray,
    are_skipped: bool,
) -> None:
    rows = np.flatnonzero(images == NO_IMAGE)
    if not len(rows):
        return
    names = table.rows[column].take(rows).to_pylist()
    remedy = f"Files are named like {listing.short_names[0]!r}. Check the root, or remove the rows."
    splits = np.maximum(splits[rows], TRAIN)
    for number in np.unique(splits).tolist():
        own = np.flatnonzero(splits == number).tolist()
        items = list(dict.fromkeys(id_text(names[at]) or f"row {rows[at] + 1}" for at in own))
        reason = f"in {table.name}, but no such file"
        if are_skipped:
            listing.report.add("no image", "skipped", SPLITS[number], items, reason)
        else:
            listing.report.add("missing", "dropped", SPLITS[number], items, reason, remedy=remedy)


def _joined_text(columns: Sequence[Any]) -> pa.Array:
    """The cells of one or more columns as one text, which is null if any of them is empty."""
    cells = [np.array(texts, object)[indices] for texts, indices in map(distinct_cells, columns)]
    return pa.array(
        ["/".join(row) if all(row) else None for row in zip(*cells, strict=True)], pa.string()
    )


def _pair(listing: Listing, paired: np.ndarray, table: _Matched) -> None:
    assert table.paired is not None
    known = (table.images >= 0) & (table.paired >= 0)
    images, pictures = table.images[known], table.paired[known]
    earlier, paired[images] = paired[images], pictures
    others = np.where(earlier >= 0, earlier, paired[images])
    for row in np.flatnonzero(others != pictures)[:1].tolist():
        names = [listing.short_names[one] for one in (images[row], others[row], pictures[row])]
        raise DataError(
            f"{table.annotations.name} gives {names[0]!r} both {names[1]!r} and {names[2]!r}. "
            "Merge them into one picture, or remove one row."
        )


def _drop_needless_fallbacks(tables: Sequence[_Matched], splits: np.ndarray) -> None:
    covered = [
        splits[images[images >= 0]]
        for table in tables
        if not table.annotations.is_fallback and table.selected and table.selected.used
        if len(images := table.images)
    ]
    for table in tables:
        if table.annotations.is_fallback and covered:
            is_covered = np.isin(splits[table.images], np.concatenate(covered))
            table.images = np.where(is_covered, NO_IMAGE, table.images)


def _first_rows(sample_of_row: np.ndarray, count: int) -> np.ndarray:
    """For each sample its first row, counted through all tables, or -1."""
    total = len(sample_of_row)
    first_rows = np.full(count + 1, total, np.int32)
    np.minimum.at(first_rows, sample_of_row, np.arange(total, dtype=np.int32))
    return np.where(first_rows < total, first_rows, np.int32(-1))[:-1]


def _cells(tables: Sequence[_Matched], sample_of_row: np.ndarray, count: int) -> dict[str, Any]:
    """Each sample's first cell that is not empty, in each column."""
    cells = {}
    for name in dict.fromkeys(name for table in tables for name in table.cells):
        parts = [pa.table({name: t.cells.get(name, pa.nulls(len(t.images)))}) for t in tables]
        column = _concatenate(parts)[name]
        rows = _first_rows(np.where(column.is_valid(), sample_of_row, -1), count)
        cells[name] = column.take(pa.array(rows, mask=rows < 0))
    return cells


def _target_rows(
    tables: Sequence[_Matched], sample_of: np.ndarray, count: int
) -> tuple[pa.Table, np.ndarray]:
    tables = [table for table in tables if table.selected and table.selected.rows.num_columns]
    if not tables:
        return pa.table({}), np.zeros(count + 1, np.int64)
    samples = np.concatenate([sample_of[table.images_of_target] for table in tables])
    order = np.argsort(samples, kind="stable")[np.count_nonzero(samples < 0) :]
    rows = _concatenate([table.selected.rows for table in tables if table.selected])
    return rows.take(order), samples[order].searchsorted(np.arange(count + 1))


def _concatenate(tables: Sequence[pa.Table]) -> pa.Table:
    """A column that has clashing types in the tables becomes text."""
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):
        return pa.concat_tables(list(_as_text_where_clashing(tables)), promote_options="permissive")


def _as_text_where_clashing(tables: Sequence[pa.Table]) -> Iterator[pa.Table]:
    fields = {(one.name, one.type) for table in tables for one in table.schema}
    names = [name for name, kind in fields if not pa.types.is_null(kind)]
    for table in tables:
        columns = {name: table[name] for name in table.column_names}
        yield pa.table(
            {n: own.cast(pa.string()) if names.count(n) > 1 else own for n, own in columns.items()}
        )
