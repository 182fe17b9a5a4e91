"""The one join: it matches annotations to images, and reads splits, groups and folds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.common.names import COLUMNS, find_column, find_columns, require_column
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
    picture_columns,
    refuse_second_image_column,
)
from datamodules.preparing.split_columns import (
    NO_SPLIT,
    SPLITS,
    SplitArguments,
    SplitColumns,
    refuse_row_filters,
)
from datamodules.readers.table import UNUSED_KEYS, distinct_cells

# The indices in the listing of an image and of its paired picture, an index into `SPLITS`, and the
# first row of the annotations that names the image. What a sample lacks is -1.
_SAMPLE = np.dtype([("image", "i4"), ("paired", "i4"), ("split", "i1"), ("first_row", "i4")])


class Joined(NamedTuple):
    """A record for each sample, in the order of the listing. `Samples` describes the rest."""

    samples: np.ndarray
    cells: pa.Table
    rows: pa.Table
    starts: np.ndarray
    details: list[dict[str, Any]]
    missing_target: str | None


@dataclass
class _Matched:
    """One table after matching. The arrays and `cells` have a value for each of its rows."""

    images: np.ndarray
    splits: np.ndarray
    paired: np.ndarray | None = None
    cells: dict[str, Any] = field(default_factory=dict)
    target: Selected | None = None
    missing_target: str | None = None


def join(listing: Listing, reading: Reading, select: Select, options: ColumnOptions) -> Joined:
    """Reads the annotations, and gives each image its rows. It adds to the listing's report."""
    may_be_sample = listing.by_folder([bool(folder.given) for folder in listing.folders], bool)
    if reading.not_samples is not None:
        may_be_sample &= ~reading.not_samples
    try:
        annotations, missing_target = reading.read(), reading.missing_target
    except MissingTarget as error:
        annotations, missing_target = [], str(error)

    matcher, tables = Matcher(listing, may_be_sample), []
    stated = np.full(len(listing), NO_SPLIT, np.int8)
    for table in _with_named_columns(annotations, options):
        tables.append(matched := _match(listing, matcher, table, select, options))
        np.maximum.at(stated, matched.images, matched.splits)
        if table.split not in ("test", "predict"):  # Only those may come without their target.
            missing_target = missing_target or matched.missing_target
    paired = _paired_pictures(listing, tables)
    may_be_sample[paired[paired >= 0]] = False

    splits = decide_splits(listing, matcher, reading, stated, may_be_sample)
    images = np.flatnonzero(splits != NO_SPLIT).astype(np.int32)
    if not len(images):
        raise DataError(f"No image of {listing.source} is in a split. Check the root.")
    if reading.folder_target:
        tables.append(_from_folders(listing, reading.folder_target, tables, splits))

    count, sample_of = len(images), np.full(len(listing), -1, np.int32)
    sample_of[images] = np.arange(count)
    sample_of_row = sample_of[np.concatenate([images[:0], *(table.images for table in tables)])]
    samples = np.empty(count, _SAMPLE)
    samples["image"], samples["paired"], samples["split"] = images, paired[images], splits[images]
    samples["first_row"] = _first_rows(sample_of_row, count)
    cells = _first_cells(tables, sample_of_row, count)
    if isinstance(options.group_by, str) and "group" not in cells:
        cells["group"] = pa.array(groups_in_names(listing, images, options.group_by))
    rows, starts = _target_rows(tables, sample_of, count)
    details = [dict(table.target.details or {}) for table in tables if table.target]
    return Joined(samples, pa.table(cells), rows, starts, details, missing_target)


def _with_named_columns(tables: list[Annotations], options: ColumnOptions) -> list[Annotations]:
    """A column that an argument names must be in one of the tables. In the others it is empty."""
    needs_table = f"needs a table. Pass one as {options.argument}=."
    has_user_table = any(table.is_root or table.images is None for table in tables)
    for argument in ("image_column", "column_names"):
        if getattr(options, argument) is not None and not has_user_table:
            raise DataError(f"{argument} {needs_table}")
    columns = list(dict.fromkeys(name for table in tables for name in table.rows.column_names))
    where = " and ".join(dict.fromkeys(table.name for table in tables))
    for argument, names in (
        ("split_column", [options.split_column]),
        ("fold_column", [options.fold_column]),
        ("group_by", options.group_by if isinstance(options.group_by, list) else ()),
        ("extras", options.extras),
    ):
        for name in filter(None, names):
            if not columns:
                raise DataError(f"{argument} names the column {name!r}, so it {needs_table}")
            require_column(columns, name, argument, where)
            tables = [_with_column(table, name) for table in tables]
    return tables


def _with_column(table: Annotations, name: str) -> Annotations:
    if find_column(table.rows.column_names, [name]):
        return table
    return replace(table, rows=table.rows.append_column(name, pa.nulls(len(table.rows))))


def _match(
    listing: Listing, matcher: Matcher, table: Annotations, select: Select, options: ColumnOptions
) -> _Matched:
    """Gives each column of a table its role, and keeps the rows whose image is there."""
    ledger, rows = listing.report.ledger, table.rows
    columns = list(ledger.open(dict.fromkeys(rows.column_names)))
    image_column = paired_column = None
    if table.images is None or table.image_column:
        image_column, paired_column = picture_columns(table, options, ledger.ignore)
        if options.image_column is None and image_column != "image":
            ledger.note_choice("Image column", f"{image_column!r} of {table.name}", "image_column=")
    table = replace(table, image_column=image_column, ledger=ledger)
    free = [column for column in columns if column not in (image_column, paired_column)]

    roles = _split_columns(table, free, options)
    splits = np.full(len(rows), SPLITS.index(table.split) if table.split else NO_SPLIT, np.int8)
    if roles.split and table.split in (None, "train"):
        splits = np.maximum(splits, roles.splits(rows, table.name))

    images, paired = table.images, table.paired
    if images is None:
        images, paired = find_images(listing, matcher, table, paired_column, splits)
    if image_column:
        if options.image_column is None:
            refuse_second_image_column(matcher, table, image_column, images, free)
        _report_missing(listing, table, images, splits, options.skips_missing)
    if len(kept := np.flatnonzero(images != NO_IMAGE)) < len(images):
        rows, images, splits = rows.take(kept), images[kept], splits[kept]
        paired = None if paired is None else paired[kept]

    matched = _Matched(images, splits, paired)
    table = replace(table, rows=rows, images=images, paired=paired)
    _read_columns(matched, table, free, roles, select, options)
    return matched


def _split_columns(table: Annotations, free: list[str], options: ColumnOptions) -> SplitColumns:
    """A column that the user named for the target has no other role by its name alone."""
    excluded, group_by = list(options.named), options.group_by
    if isinstance(group_by, str) and not find_column(free, [group_by]):
        group_by = None  # It is a regular expression, and no column takes its place.
        excluded += COLUMNS["group"]
    groups = [group_by] if isinstance(group_by, str) else group_by or []
    named = find_columns(free, filter(None, [options.split_column, options.fold_column, *groups]))
    columns = [name for name in free if name in named or not find_column([name], excluded)]
    given = SplitArguments(
        split_column=options.split_column, group_by=group_by, fold_column=options.fold_column
    )
    return SplitColumns.find(columns, given, table.ledger, table.name)


def _read_columns(
    matched: _Matched,
    table: Annotations,
    free: list[str],
    roles: SplitColumns,
    select: Select,
    options: ColumnOptions,
) -> None:
    """Adds the cells and the target to `matched`, and names the columns that are left over."""
    rows, ledger = table.rows, table.ledger
    dropped = find_column(free, COLUMNS["dropped"])
    taken = {*roles.used, dropped}
    for extra in options.extras:
        column = find_column(rows.column_names, [extra])
        matched.cells[f"extra {extra}"] = rows[column]
        taken.add(column)
    for role, sources in (("group", roles.group), ("fold", [roles.fold]), ("dropped", [dropped])):
        if any(sources):  # The result is null if any of the cells is.
            texts = [_as_text(rows[source]) for source in sources]
            matched.cells[role] = pc.binary_join_element_wise(*texts, "/")

    named = find_columns(free, [*options.named, *options.target_names])
    try:
        matched.target = select(table, [one for one in free if one not in taken or one in named])
        taken.update(matched.target.used)
    except MissingTarget as error:
        matched.missing_target = str(error)
    unused = [column for column in free if column not in taken]
    refuse_row_filters(rows, unused, table.name)
    ledger.close(unused, "column", table.name)
    keys = json.loads((rows.schema.metadata or {}).get(UNUSED_KEYS, b"[]"))
    ledger.close(ledger.open(dict.fromkeys(keys)), "key", table.name)


def _as_text(column: Any) -> pa.Array:
    texts, indices = distinct_cells(column)
    return pa.array([text or None for text in texts], pa.string()).take(indices)


def _report_missing(
    listing: Listing, table: Annotations, images: np.ndarray, splits: np.ndarray, are_skipped: bool
) -> None:
    reason = f"in {table.name}, but no such file"
    remedy = f"Files are named like {listing.short_names[0]!r}. Check the root, or remove the rows."
    is_missing, splits = images == NO_IMAGE, np.maximum(splits, TRAIN)
    for number in np.unique(splits[is_missing]).tolist():
        split, rows = SPLITS[number], np.flatnonzero(is_missing & (splits == number))
        cells = zip(rows.tolist(), table.rows[table.image_column].take(rows), strict=True)
        items = list(dict.fromkeys(id_text(cell.as_py()) or f"row {n + 1}" for n, cell in cells))
        if are_skipped:
            listing.report.add("no image", "skipped", split, items, reason)
        else:
            listing.report.add("missing", "dropped", split, items, reason, remedy=remedy)


def _paired_pictures(listing: Listing, tables: Sequence[_Matched]) -> np.ndarray:
    """For each image of the listing, the picture that goes with it, or `NO_IMAGE`."""
    pairs = [[table.images, table.paired] for table in tables if table.paired is not None]
    both = np.hstack([np.empty((2, 0), np.int32), *pairs])
    images, pictures = both[:, both[1] != NO_IMAGE]
    paired = np.full(len(listing), NO_IMAGE, np.int32)
    paired[images] = pictures
    for row in np.flatnonzero(paired[images] != pictures)[:1]:
        image, one, other = (
            listing.short_names[n[row]] for n in (images, pictures, paired[images])
        )
        raise DataError(
            f"The table gives {image!r} both {one!r} and {other!r}. Merge them into one picture, "
            "or remove one row."
        )
    return paired


def _from_folders(
    listing: Listing, target: Selected, tables: Sequence[_Matched], splits: np.ndarray
) -> _Matched:
    """The folders' target, for the images of the splits that no table gives one."""
    is_left = np.ones(len(listing), bool)
    for table in tables:
        if table.target and table.target.used:
            is_left &= ~np.isin(splits, splits[table.images])
    images = np.flatnonzero(is_left).astype(np.int32)
    rows = target.rows.take(listing.folder_of[images])
    return _Matched(images, splits[images], target=target._replace(rows=rows))


def _first_rows(sample_of_row: np.ndarray, count: int) -> np.ndarray:
    """For each sample its first row, counted through all tables, or -1."""
    total = len(sample_of_row)
    first_rows = np.full(count + 1, total, np.int32)  # The last is for the rows without a sample.
    np.minimum.at(first_rows, sample_of_row, np.arange(total, dtype=np.int32))
    return np.where(first_rows < total, first_rows, np.int32(-1))[:-1]


def _first_cells(
    tables: Sequence[_Matched], sample_of_row: np.ndarray, count: int
) -> dict[str, Any]:
    """Each sample's first cell that is not empty, in each column."""
    cells = {}
    for name in dict.fromkeys(name for table in tables for name in table.cells):
        parts = [table.cells.get(name, pa.nulls(len(table.images))) for table in tables]
        if len({part.type for part in parts} - {pa.null()}) > 1:
            parts = list(map(_as_text, parts))
        own = [pa.table({name: part}) for part in parts]
        column = pa.concat_tables(own, promote_options="default")[name]
        rows = _first_rows(np.where(column.is_valid(), sample_of_row, -1), count)
        cells[name] = column.take(pa.array(rows, mask=rows < 0))
    return cells


def _target_rows(
    tables: Sequence[_Matched], sample_of: np.ndarray, count: int
) -> tuple[pa.Table, np.ndarray]:
    """The target's rows, sorted by sample, and the first of each sample's."""
    parts, owners = [], []
    for table in tables:
        if (target := table.target) and target.rows.num_columns:
            parts.append(target.rows)
            owners.append(table.images if target.parents is None else table.images[target.parents])
    if not parts:
        return pa.table({}), np.zeros(count + 1, np.int64)
    samples = sample_of[np.concatenate(owners)]
    order = np.argsort(samples, kind="stable")[np.count_nonzero(samples < 0) :]
    rows = pa.concat_tables(parts, promote_options="permissive")
    return rows.take(order), samples[order].searchsorted(np.arange(count + 1))
