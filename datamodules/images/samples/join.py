"""The one join: it matches annotations to images, and reads splits, groups and folds."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from datamodules.common import limits
from datamodules.common.names import (
    COLUMNS,
    find_column,
    find_columns,
    require_column,
    split_named,
    splits_of_paths,
)
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.formats import IMAGE_SUFFIXES
from datamodules.images.samples import split_lists
from datamodules.images.samples.listing import Annotations, Listing
from datamodules.images.samples.matching import NO_IMAGE, Matcher, id_text, is_image_name
from datamodules.images.samples.originals import PackedNames
from datamodules.loading.hashing import hash_names
from datamodules.preparing.split_columns import (
    NO_SPLIT,
    SPLITS,
    SplitArguments,
    SplitColumns,
    refuse_row_filters,
)
from datamodules.readers.table import distinct_cells, from_columns, is_frame, read_table
from datamodules.sources.files import File

TRAIN = SPLITS.index("train")
OTHER_LAYOUTS = (
    'For any other layout, pass a table of samples as the root (see "The table of samples" in the '
    "manual)."
)

_CELLS_TO_TRY = 20
_ROWS_AT_ONCE = 1 << 14
# Flickr numbers an image's captions, as in "a.jpg#0".
_ROW_NUMBER = re.compile(r"(?<=\.[a-zA-Z]{3})#\d+$")
_PATH_AND_REST = re.compile(rf"(.+?\.(?:{'|'.join(IMAGE_SUFFIXES)})) +([^,;|\s].*)", re.IGNORECASE)


class MissingTarget(DataError):
    """The data lacks the target. That is an error in training, but the images can be predicted."""

    def __init__(self, message: str, not_samples: np.ndarray | None = None) -> None:
        super().__init__(message)
        self.not_samples = not_samples


@dataclass(frozen=True)
class ColumnOptions:
    """The arguments that name columns, and what the kind says of its own.

    Attributes:
        argument: The argument that gives the annotations, such as "labels", for messages.
        extras: The columns to keep for each sample, beside its target.
        target_names: The conventional names of the target's columns, which mark a header.
        named: The columns that the user named for the target. They have no other role.
        paired_names: The names of a column whose pictures go with the images, such as masks.
        skips_missing: Rows whose image is absent are no loss, as with a part of a large set.
    """

    argument: str
    image_column: str | None = None
    column_names: Sequence[str] | None = None
    split_column: str | None = None
    group_by: str | Sequence[str] | None = None
    fold_column: str | None = None
    extras: Sequence[str] = ()
    target_names: Sequence[str] = ()
    named: Sequence[str] = ()
    paired_names: Sequence[str] = ()
    skips_missing: bool = False

    def paired_column(self, rows: pa.Table) -> str | None:
        """The column that holds the paths of paired pictures."""
        for name in find_columns(rows.column_names, self.paired_names):
            if _holds_file_names(rows[name]):
                return name
        return None


@dataclass(frozen=True)
class Reading:
    """Where a kind's annotations are, and how to read them. Making it should read little.

    Attributes:
        read: Reads them. It is called only if the cache lacks the result.
        files: The path of every file that `read` opens.
        frames: The tables in memory that `read` uses.
        choices: JSON values for whatever else `read` depends on, such as the split of each file.
        not_samples: Marks the listed pictures that are no samples, such as masks.
        split_lists: For each split, the folders and text files that list its images, if the format
            says so. By default they are found by their names.
        missing_target: Why there is nothing to read, if the images need a target.
    """

    read: Callable[[], list[Annotations]]
    files: Sequence[str] = ()
    frames: Sequence[pa.Table] = ()
    not_samples: np.ndarray | None = None
    split_lists: Mapping[str, Sequence[str]] | None = None
    missing_target: str | None = None
    choices: Any = None


class Selected(NamedTuple):
    """The target's part of some annotations.

    Attributes:
        rows: The target, in the kind's own columns and types.
        used: The columns of the annotations that it came from.
        parents: For each of `rows`, its row in the annotations. By default they are the same.
        details: JSON values to keep with the samples.
    """

    rows: pa.Table
    used: Collection[str]
    parents: np.ndarray | None = None
    details: Mapping[str, Any] | None = None


# Given annotations and those of their columns that have no other role. It may raise MissingTarget.
Select = Callable[[Annotations, list[str]], Selected]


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


def user_tables(listing: Listing, given: Any, options: ColumnOptions) -> Reading:
    """The reading of an argument that gives a table, a list of them, or one for each split."""
    tables = [
        (read_table(one) if is_frame(one) else listing.locate(one, options.argument), split)
        for one, split in by_split(given, options.argument)
    ]
    return Reading(
        lambda: [read_user_table(table, split, options) for table, split in tables],
        [table.path for table, _ in tables if isinstance(table, File)],
        [table for table, _ in tables if not isinstance(table, File)],
        choices=[split for _, split in tables],
    )


def by_split(given: Any, argument: str) -> list[tuple[Any, str | None]]:
    """Each path or table of an argument, with the split that its key or its name gives it."""
    if isinstance(given, Mapping):
        pairs = [(one, split_named(str(key))) for key, one in given.items()]
        splits = [split for _, split in pairs]
        if None in splits or len(set(splits)) < len(splits):
            raise DataError(
                f"The keys of {argument} must be different splits, as in "
                f"{{'train': ..., 'val': ...}}, not {some(map(str, given))}."
            )
    elif isinstance(given, list | tuple) and len(given) > 1:
        names = [os.path.basename(str(one)) for one in given]
        pairs = list(zip(given, splits_of_paths(names), strict=True))
    else:
        pairs = [(one, None) for one in (given if isinstance(given, list | tuple) else [given])]
    if not pairs or not all(
        is_frame(one) or isinstance(one, str | os.PathLike) for one, _ in pairs
    ):
        raise DataError(
            f"{argument} must be a path or a table, or such by split as in "
            f"{{'train': 'train.csv', 'val': 'val.csv'}}, not {given!r:.80}."
        )
    return pairs


def read_user_table(given: Any, split: str | None, options: ColumnOptions) -> Annotations:
    """A file, a DataFrame or an Arrow table."""
    if not isinstance(given, File):
        return Annotations(_with_own_labels(read_table(given)), "the table", split=split)
    if given.is_folder() or given.format in (".xlsx", ".xls", ".ods", ".xml", ".yaml", ".yml"):
        raise DataError(
            f"{options.argument} must be a CSV, TSV, JSON or parquet file, which {given} is not. "
            + OTHER_LAYOUTS
        )
    known = [*COLUMNS["image"], *options.target_names, *options.named]
    known += filter(None, [options.image_column])
    rows = _spaced_lines(given) if options.column_names is None else None
    if rows is None:
        rows = read_table(given, known, options.column_names, _names_an_image)
    if not len(rows):
        raise DataError(f"{given} has no rows. It needs one for each image.")
    return Annotations(_with_own_labels(rows), given.name, folder=given.parent.path, split=split)


def _with_own_labels(rows: pa.Table) -> pa.Table:
    """A column of cells such as "7.jpg_3" becomes two, in a table of run lengths."""
    column = find_column(rows.column_names, COLUMNS["image and label"])
    if column is None or not find_column(rows.column_names, COLUMNS["run lengths"]):
        return rows
    parts = [id_text(cell).rpartition("_") for cell in rows[column].to_pylist()]
    rows = rows.drop_columns([column])
    for name, at in (("image", 0), ("label", 2)):
        rows = rows.append_column(name, pa.array([part[at] for part in parts], pa.string()))
    return rows


def without_ids(columns: Sequence[str]) -> list[str]:
    """The columns that are not named for ids or files. pandas gives its row numbers no name."""
    ids = find_columns(columns, [*COLUMNS["image"], *COLUMNS["id"], "column 1"])
    return [name for name in columns if name not in ids]


def _holds_file_names(column: Any) -> bool:
    if column.type not in (pa.string(), pa.large_string()):
        return False
    filled = (cell for block in _blocks(column) for cell in block.to_pylist() if cell)
    return any(map(_names_an_image, islice(filled, _CELLS_TO_TRY)))


def _names_an_image(cell: str) -> bool:
    return is_image_name(_ROW_NUMBER.sub("", cell))


def _spaced_lines(file: File) -> pa.Table | None:
    """A text file whose lines are a path, a space and the target, as ImageNet's lists are."""
    if file.format not in (".txt", ".lst", ".list") or file.size() > limits.MAX_DOCUMENT_BYTES:
        return None
    lines = [_PATH_AND_REST.fullmatch(line) for line in split_lists.read_lines(file)]
    if not any(lines[:1]) or any(mark in lines[0][1] for mark in ",;\t|"):  # type: ignore[index]
        return None
    for number, line in enumerate(lines, 1):
        if line is None:
            raise DataError(f"{file}, entry {number}: expected a path, a space and a target.")
    return from_columns({f"column {n}": [line[n] for line in lines if line] for n in (1, 2)})


def image_column_of(
    table: Annotations, options: ColumnOptions, ignored: Collection[str] = ()
) -> str:
    columns = [name for name in table.rows.column_names if name not in ignored]
    if options.image_column is not None:
        return require_column(columns, options.image_column, "image_column", table.name)
    named = find_columns(columns, options.named)
    free = [name for name in columns if name not in named]
    if column := find_column(free, COLUMNS["image"]):
        return column
    if free and free[0] in ("column 1", "index") and _holds_file_names(table.rows[free[0]]):
        return free[0]  # The file has no header, or the names are a frame's index.
    raise DataError(
        f"The columns of {table.name} are {some(columns, 20)}. Name the one that holds the images' "
        "paths or ids with image_column= or, if the file has no header, pass column_names=."
    )


def join(listing: Listing, reading: Reading, select: Select, options: ColumnOptions) -> Joined:
    """Reads the annotations, and gives each image its rows. It adds to the listing's report."""
    may_be_sample = listing.by_folder(
        [folder.given is not None for folder in listing.folders], bool
    )
    if reading.not_samples is not None:
        may_be_sample &= ~reading.not_samples
    matcher = Matcher(listing, may_be_sample)
    tables = [_match(listing, matcher, table, select, options) for table in reading.read()]
    _refuse_unknown_columns(listing, tables, options)

    paired = np.full(len(listing), NO_IMAGE, np.int32)
    for table in tables:
        if table.paired is not None:
            _pair(listing, paired, table)
    may_be_sample[paired[paired >= 0]] = False
    splits = _splits(listing, reading, matcher, tables, may_be_sample)
    images = np.flatnonzero(splits != NO_SPLIT).astype(np.int32)
    if not len(images):
        raise DataError(f"No image of {listing.source} is in a split. Check the root.")
    _drop_needless_fallbacks(tables, splits)

    sample_of = np.full(len(listing) + 1, -1, np.int32)  # The last is that of `NO_IMAGE`.
    sample_of[images] = np.arange(len(images))
    first_rows = _first_rows([sample_of[table.images] for table in tables], len(images))
    cells = _cells(tables, first_rows)
    if isinstance(options.group_by, str) and "group" not in cells:
        cells["group"] = pa.array(_groups_in_names(listing, images, options.group_by))
    with_target = [table for table in tables if table.selected is not None]
    rows, starts = _target_rows(with_target, sample_of, len(images))
    missing = [
        table.missing_target for table in tables if table.annotations.split in (None, "train")
    ]
    details = [dict(table.selected.details or {}) for table in with_target if table.selected]
    return Joined(
        *(images, splits[images], paired[images], first_rows, pa.table(cells), rows, starts),
        details,
        next(filter(None, missing), reading.missing_target),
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
        paired_column = options.paired_column(rows.select(columns))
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
        images = _find_images(listing, matcher, table, str(image_column), splits)
        if len(images) and images.max() == NO_IMAGE:
            raise DataError(
                f"No cell in column {image_column!r} of {name}, such as "
                f"{rows[image_column][0].as_py()!r:.100}, names an image. Files are named like "
                f"{listing.short_names[0]!r}. Check the root, and name the right column with "
                "image_column=."
            )
        if paired_column:
            unclaimed = ~np.isin(np.arange(len(listing)), images)
            paired = _find_images(
                listing, Matcher(listing, unclaimed), table, paired_column, splits
            )
    if image_column and options.image_column is None:
        _refuse_second_image_column(matcher, table, image_column, images, free)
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


def _find_images(
    listing: Listing, matcher: Matcher, table: Annotations, column: str, splits: np.ndarray
) -> np.ndarray:
    pa.default_memory_pool().release_unused()  # Arrow keeps what it took to read the table.
    names, row_splits, rows = _distinct_names(table.rows[column], splits)
    images, ambiguous = matcher.find(names, table.folder, table.split, row_splits)
    for position, candidates in ambiguous.items():
        raise DataError(
            f"{names[position]!r} in {table.name} may mean any of "
            f"{some(listing.short_names[image] for image in candidates)}. Give the folder and the "
            "extension too."
        )
    return images[rows]


def _distinct_names(cells: Any, splits: np.ndarray) -> tuple[PackedNames, list[Any], np.ndarray]:
    """Each name once for each split that has it, that split, and each row's index among them."""
    texts = (id_text(cell) for chunk in _blocks(cells) for cell in chunk.to_pylist())
    names = PackedNames(_ROW_NUMBER.sub("", text).replace("\0", "?") for text in texts)
    keys = hash_names(names) + splits.astype(np.uint64)
    _, firsts, rows = np.unique(keys, return_index=True, return_inverse=True)
    order = firsts.argsort()
    row_splits = [(*SPLITS, None)[number] for number in splits[firsts[order]].tolist()]
    return names.take(firsts[order]), row_splits, order.argsort().astype(np.int32)[rows]


def _blocks(cells: Any) -> Iterator[Any]:
    return (cells.slice(start, _ROWS_AT_ONCE) for start in range(0, len(cells), _ROWS_AT_ONCE))


def _refuse_second_image_column(
    matcher: Matcher, table: Annotations, column: str, images: np.ndarray, others: list[str]
) -> None:
    """Two columns of file names may disagree, and "id" may find "1.jpg" and so on by chance."""
    may_be_row_number = find_column([column], ["id"]) and not _holds_file_names(table.rows[column])
    for other in others if may_be_row_number else find_columns(others, COLUMNS["image"]):
        if find_column([other], ("uid", "sample_id")) or _holds_file_names(table.rows[other]):
            names = list(map(id_text, table.rows[other][:_CELLS_TO_TRY].to_pylist()))
            found = matcher.find(names, table.folder, table.split).images
            if ((found != NO_IMAGE) & (found != images[: len(found)])).any():
                raise DataError(
                    f"In {table.name}, {column!r} and {other!r} name different images. Pass "
                    "image_column= to say which is meant."
                )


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
    """The cells of one or more columns as one text, which is empty if any of them is."""
    cells = [np.array(texts, object)[indices] for texts, indices in map(distinct_cells, columns)]
    return pa.array(["/".join(row) if all(row) else "" for row in zip(*cells, strict=True)])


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


def _splits(
    listing: Listing,
    reading: Reading,
    matcher: Matcher,
    tables: Sequence[_Matched],
    may_be_sample: np.ndarray,
) -> np.ndarray:
    """Each picture's split, or `NO_SPLIT` if it is no sample.

    An argument decides first, then what tables and lists say, and then the folder. An image that
    they put into several splits is held out.
    """
    report, folders = listing.report, listing.folders
    listed = split_lists.follow(listing, matcher, reading.split_lists or {})
    is_unlisted = (listed == TRAIN).any() & (listed == NO_SPLIT)
    stated = listed.copy()
    for table in tables:
        np.maximum.at(stated, table.images, table.splits)

    by_folder = listing.by_folder([SPLITS.index(own.split or "train") for own in folders], np.int8)
    in_root = listing.by_folder([folder.given == "train" for folder in folders], bool)
    splits = np.where(in_root & (stated != NO_SPLIT), stated, by_folder)
    follows_folder = may_be_sample & in_root & (splits == by_folder) & (splits != TRAIN)
    if len(named := np.unique(listing.folder_of[follows_folder])):
        examples = {folders[index].split: folders[index] for index in named[::-1].tolist()}
        taken = ", ".join(f"{_split_folder(listing, own)!r} for {s}" for s, own in examples.items())
        report.ledger.note_choice("Split", taken, "val= or test=")

    # A split that the user gave by itself replaces the one inside the root.
    given = [
        SPLITS.index(folder.given) for folder in folders if folder.given not in (None, "train")
    ]
    is_unused = in_root & (np.isin(splits, given) | (is_unlisted & (splits == TRAIN)))
    unused = [listing.images.names[row] for row in np.flatnonzero(is_unused & may_be_sample)]
    report.add("unused", "skipped", "train", unused, "it is in none of the splits in use")
    return np.where(may_be_sample & ~is_unused, splits, np.int8(NO_SPLIT))


def _split_folder(listing: Listing, folder: Any) -> str:
    """The shortest start of the folder's path that gives its split."""
    for end in range(len(folder.parts) + 1):
        if end and not folder.shard_split and replace(folder, parts=folder.parts[:end]).split:
            return "/".join(folder.parts[:end])
    image = int(np.argmax(listing.folder_of == listing.folders.index(folder)))
    return listing.short_names[image].partition("/")[0]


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


def _first_rows(samples: Sequence[np.ndarray], count: int) -> np.ndarray:
    """For each sample its first row, counted through all tables, or -1."""
    of_rows = np.concatenate([np.empty(0, np.int32), *samples])
    first_rows = np.full(count + 1, len(of_rows), np.int32)
    np.minimum.at(first_rows, of_rows, np.arange(len(of_rows), dtype=np.int32))
    return np.where(first_rows < len(of_rows), first_rows, np.int32(-1))[:-1]


def _cells(tables: Sequence[_Matched], first_rows: np.ndarray) -> dict[str, Any]:
    """Each sample's cells in its first row."""
    cells = {}
    for name in dict.fromkeys(name for table in tables for name in table.cells):
        parts = [pa.table({name: t.cells.get(name, pa.nulls(len(t.images)))}) for t in tables]
        cells[name] = concatenate(parts)[name].take(pa.array(first_rows, mask=first_rows < 0))
    return cells


def _target_rows(
    tables: Sequence[_Matched], sample_of: np.ndarray, count: int
) -> tuple[pa.Table, np.ndarray]:
    tables = [table for table in tables if table.selected and table.selected.rows.num_columns]
    if not tables:
        return pa.table({}), np.zeros(count + 1, np.int64)
    samples = np.concatenate([sample_of[table.images_of_target] for table in tables])
    order = np.argsort(samples, kind="stable")[np.count_nonzero(samples < 0) :]
    rows = concatenate([table.selected.rows for table in tables if table.selected])
    return rows.take(order), samples[order].searchsorted(np.arange(count + 1))


def concatenate(tables: Sequence[pa.Table]) -> pa.Table:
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


def _groups_in_names(listing: Listing, images: np.ndarray, expression: str) -> list[str]:
    """`group_by` as a regular expression, on the file names or else on their paths."""
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise DataError(
            f"group_by={expression!r} is neither a column nor a regular expression ({error}). "
            "An example: r'(patient\\d+)_'."
        ) from None
    paths = list(listing.short_names.take(images))
    for names in ([path.rpartition("/")[2] for path in paths], paths):
        matches = map(pattern.search, names)
        groups = ["/".join(match.groups("") or [match[0]]) if match else "" for match in matches]
        if len(set(groups) - {""}) > 1:
            return groups
    raise DataError(
        f"group_by={expression!r} is no column, and as a regular expression it finds fewer than "
        f"two groups in names like {paths[0]!r}. Put the part that names the group in brackets, "
        "as in r'(patient\\d+)_'."
    )
