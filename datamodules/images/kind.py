"""The one kind of data for photos: list, join, cache, and clean. A subclass adds its target."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import xxhash

from datamodules.cache import address_of
from datamodules.cache.listings import Listed
from datamodules.errors import DataError, MissingFileError
from datamodules.images.photos import RESTORABLE, PhotoArguments, Photos, Place
from datamodules.images.quality import faults, kinds
from datamodules.images.quality.near_duplicates import NearDuplicates
from datamodules.images.samples import roots
from datamodules.images.samples.listing import Annotations, Listing
from datamodules.images.samples.matching import find_items
from datamodules.images.samples.originals import Vanished
from datamodules.images.samples.reading import ColumnOptions, MissingTarget, Reading, Selected
from datamodules.images.samples.splits import find_lists
from datamodules.images.samples.table import Samples, open_samples
from datamodules.images.storage.store import UNREADABLE, Store
from datamodules.images.target import ANNOTATED_SPLITS, Candidates, ImageData, Target
from datamodules.loading.rows import Rows
from datamodules.preparing.copies import GROUP_FLAGS
from datamodules.preparing.kind import Context, Kind, Prepared
from datamodules.preparing.report import Report
from datamodules.preparing.restored import Restored
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import Identities, SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.readers.table import distinct_cells
from datamodules.sources.files import File

if TYPE_CHECKING:
    import pyarrow as pa


class PhotoSplit(SplitData[ImageData]):
    def find(self, names: Iterable[str]) -> dict[int, str]:
        return find_items(self.data.samples.paths, names)


class PhotoKind(Kind):
    """All splits share one table of samples and one store of pixels.

    A subclass says where its annotations are (`find`), which of their columns are the target
    (`select`), and what the target is as arrays (`encode`). It also makes the `batches`.

    Args:
        columns: What the subclass says of its columns. The shared arguments are added to it.

    Attributes:
        voc_folder: The folder of Pascal VOC's ImageSets/ whose lists give the split.
        reading_options: JSON values for every other argument that `find` or `select` looks at.
    """

    flag_kinds: ClassVar[tuple[str, ...]] = (
        *(kind for kind in kinds.KINDS if kind != kinds.SUSPECT_LABEL),
        *GROUP_FLAGS,
    )
    restorable: ClassVar[tuple[str, ...]] = RESTORABLE
    voc_folder: ClassVar[str] = "Main"
    reading_options: Any = None

    def __init__(
        self, root: Place, given: PhotoArguments, photos: Photos, columns: ColumnOptions
    ) -> None:
        self.photos, self.pipeline, self.review = photos, photos.pipeline, photos.review
        self._given = {"root": root, "val": given.val, "test": given.test, "predict": given.predict}
        names = ("image_column", "column_names", "split_column", "group_by", "fold_column")
        self.columns = replace(columns, **{name: _column_argument(given, name) for name in names})
        self._samples: Samples | None = None

    @abstractmethod
    def find(self, listing: Listing) -> Reading:
        """The annotations of images that are not given by a table. It may raise `MissingTarget`."""

    @abstractmethod
    def select(self, annotations: Annotations, columns: list[str]) -> Selected:
        """The target among the `columns` of a table. It may raise `MissingTarget`."""

    @abstractmethod
    def encode(self, candidates: Candidates, context: Context) -> Target:
        """The target of all samples. It drops the candidates that have none that can be used."""

    def paired_folders(self) -> list[File]:
        """Folders outside the roots whose pictures go with the images, as masks do."""
        return []

    @cached_property
    def roots(self) -> dict[str | None, Any]:
        is_table = self.columns.column_names is not None
        return {
            "train" if argument == "root" else argument: roots.locate_root(argument, one, is_table)
            for argument, one in self._given.items()
            if one is not None or argument == "root"
        }

    def check_paths(self) -> None:
        _ = self.roots

    def check_settings(self, settings: Settings) -> None:
        self.review.check_drop(settings.drop)
        self.pipeline.check_augmentations(settings.classes.operations)

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        return self.photos.describe(restored)

    def replaced(self, restored: Restored) -> Collection[str]:
        return self.photos.replaced(restored)

    def samples(self, settings: Settings) -> Samples:
        """The table of samples. The source is listed once, however often this is called."""

        def look() -> Listed:
            self._samples = self._list_and_join(settings)
            return Listed(address_of(self._samples.entry.folder))

        if self._samples is None:
            options = [self.columns, self.reading_options, sorted(settings.ignore)]
            address = settings.cache.listings.listed("samples", options, look).details
            if self._samples is None:  # The source is gone, and the cache stands in for it.
                if (entry := settings.cache.reopen(address)) is None:
                    raise MissingFileError(f"{address} is gone.")
                self._samples = Samples(entry, None)
        return self._samples

    def open(self, context: Context) -> Splits:
        try:
            return self._open(context)
        except Vanished:  # The listing may be as old as the first look at `classes`.
            self._samples = None
            return self._open(context)

    def after_copies(self, items: Splits, context: Context) -> Splits:
        if not context.only_predicts:
            store, review = next(iter(items.values())).data.store, self.review
            side = min(context.metadata["image_size"])
            ranks = faults.flag_faults(
                items, store.records, side, review.thresholds, context.report, review.own_kinds
            )
            self._near_duplicates(store, context).flag(items, ranks, context.report)
        return items

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return self.photos.viewer(items, context)

    def measure(self, train: SplitData[Any], context: Context) -> dict[str, Any]:
        return self.photos.measure(train, context)

    def notes(self, prepared: Prepared) -> Iterator[str]:
        return self.photos.notes(prepared)

    def _list_and_join(self, settings: Settings) -> Samples:
        cache, report = settings.cache, Report(ignore=settings.ignore)
        outside = self.paired_folders()
        places = self.roots | ({None: outside} if outside else {})
        listing = roots.list_roots(places, self.columns, cache, report)
        try:
            reading = Reading(lambda: listing.tables) if listing.tables else self.find(listing)
        except MissingTarget as error:
            reading = Reading(list, missing_target=str(error), not_samples=error.not_samples)
        if reading.split_lists is None:
            lists = find_lists(listing, self.voc_folder, reading.files)
            reading = replace(reading, split_lists=lists)
        return open_samples(
            cache, listing, reading, self.select, self.columns, self.reading_options
        )

    def _open(self, context: Context) -> Splits:
        from datamodules.images.storage import build, unused

        samples, report = self.samples(context.settings), context.report
        if not context.only_predicts:
            samples.require_target()
        settings = self.photos.decode_settings(context)
        store = build.open_store(
            context.settings.cache, samples.source, samples.originals, settings, self.photos.storage
        )
        samples.add_to_report(report, only_skipped=context.only_predicts)
        unused.note_unused_parts(store, samples.paths, samples.splits, report)
        candidates = Candidates(samples, store, report)
        if context.only_predicts:  # Copies stay, since each file gets an answer.
            candidates.add("predict", _rows_to_predict(samples))
            data, rows = ImageData(samples, store, Target()), Rows.of(candidates.rows["predict"])
            return {"predict": PhotoSplit(data, rows, samples.paths)}
        for split in (*ANNOTATED_SPLITS, "predict"):
            if len(listed := samples.in_split(split)):
                candidates.add(split, listed)
        return self._annotated_splits(candidates, context)

    def _annotated_splits(self, candidates: Candidates, context: Context) -> Splits:
        from datamodules.images.storage.copies import identities

        samples, store = candidates.samples, candidates.store
        # An image is a leak even if its held-out copy is dropped for want of a target.
        supplied = dict(candidates.rows)
        if "dropped" in samples.cell_names:
            texts, indices = distinct_cells(samples.cells["dropped"])
            reasons = {row: texts[index] for row, index in enumerate(indices) if texts[index]}
            candidates.drop("dropped in the table", reasons, requested=True)
        target = self.encode(candidates, context)

        file_hashes = store.records["file_hash"]
        fingerprint = xxhash.xxh3_64(file_hashes.tobytes())
        fingerprint.update(target.content())
        shared = Identities(
            identities(store.records),
            samples.groups,
            target.agree,
            lambda: self._near_duplicates(store, context).groups,
            drop_copies=self.photos.clean,
            noun="pixels",
            short_names=samples.paths.short,
            hash_rows=file_hashes.__getitem__,
        )
        to_predict = _rows_to_predict(samples)
        to_predict = to_predict[store.records["encoding"][to_predict] != UNREADABLE]
        values = target.regression_targets()
        whole = PhotoSplit(
            ImageData(samples, store, target),
            Rows(len(samples)),
            samples.paths,
            target.labels,
            # Keys come from the files' content, so renaming or relabelling an image changes none.
            split_keys=np.ascontiguousarray(file_hashes),
            fingerprint=fingerprint.hexdigest(),
            rows_to_predict=Rows.of(to_predict),
            amounts=target.amounts,
            folds=samples.folds,
            target_values=None if values is None else values.__getitem__,
        )
        return {
            split: replace(
                whole.only(rows), identities=replace(shared, supplied_rows=supplied.get(split))
            )
            for split, rows in candidates.rows.items()
        }

    def _near_duplicates(self, store: Store, context: Context) -> NearDuplicates:
        threshold = self.review.thresholds[kinds.NEAR_DUPLICATE]
        return NearDuplicates.of(context.settings.cache, store, threshold)


def to_table(prepared: Prepared) -> "pa.Table":
    """The table of samples, with each one's final split, or the reason why it has none."""
    import pyarrow as pa

    data: ImageData = next(iter(prepared.splits.values())).data
    samples = data.samples
    splits, dropped = _final_splits(prepared, samples)
    sample_of_row, target = data.target.to_table(samples)
    bare = np.setdiff1d(np.arange(len(samples)), sample_of_row)
    every = np.concatenate([sample_of_row, bare])
    order = np.argsort(every, kind="stable")
    of_samples, of_target = every[order], pa.array(order, mask=order >= len(sample_of_row))
    columns = {"image": samples.as_cells(samples.originals).take(of_samples)}
    columns |= {name: cells.take(of_target) for name, cells in target.items()}
    for name in samples.cell_names:
        if name != "dropped":
            columns.setdefault(name.removeprefix("extra "), samples.cells[name].take(of_samples))
    columns["split"] = pa.array(splits, pa.string()).take(of_samples)
    columns["dropped"] = pa.array(dropped, pa.string()).take(of_samples)
    return pa.table(columns)


def _final_splits(prepared: Prepared, samples: Samples) -> tuple[list[Any], list[Any]]:
    """For each sample its split or None, and the reason if it has none."""
    issues = {issue.item: f"{issue.issue}: {issue.reason}" for issue in prepared.report.dropped}
    splits = np.full(len(samples), None, object)
    for split in ("predict",) if "test" in prepared.splits else ("test", "predict"):
        kept = [row for row in samples.in_split(split) if samples.paths[row] not in issues]
        splits[kept] = "predict"
    for split in ANNOTATED_SPLITS:
        if split in prepared.splits:
            splits[prepared.splits[split].rows.array()] = split
    pairs = zip(splits, samples.paths, strict=True)
    reasons = [None if split else issues.get(path, "in no split") for split, path in pairs]
    return list(splits), reasons


def _rows_to_predict(samples: Samples) -> np.ndarray:
    """The images to predict, else the test set, else all."""
    for split in ("predict", "test"):
        if len(rows := samples.in_split(split)):
            return rows
    return np.arange(len(samples))


def _column_argument(given: PhotoArguments, name: str) -> Any:
    value = getattr(given, name)
    is_list = isinstance(value, list | tuple) and bool(value)
    forms = {"column_names": "a list of names", "group_by": "a name or a list of names"}
    if is_list and name in forms and all(isinstance(one, str) for one in value):
        return list(value)
    if value is None or (isinstance(value, str) and name != "column_names"):
        return value
    raise DataError(f"{name} must be {forms.get(name, 'the name of a column')}, not {value!r}.")
