"""From a listing and its cache to the splits that are ready to be checked and carved."""

from collections.abc import Sequence

import numpy as np
import xxhash

from datamodules.images.cleaning import Cleaner
from datamodules.images.folder_data import FolderData, Images
from datamodules.images.listing.listing import Listing
from datamodules.images.storage import store
from datamodules.images.storage.store import Store
from datamodules.loading.rows import Rows
from datamodules.loading.source import Split
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import Splits
from datamodules.targets.spelling import notes_on_odd_classes


def training_splits(
    listing: Listing,
    images: Store,
    classes: Sequence[str],
    clean: bool,
    group_by: str | None,
    near_groups: np.ndarray,
    report: Report,
) -> Splits:
    """Every split that the user gave. A test set without labels is only for predicting."""
    report.ledger.merge(listing.report.ledger.state())
    report.notes += listing.report.notes
    report.findings += listing.report.findings
    cleaner = Cleaner(listing, images, report)
    splits: tuple[Split, ...] = ("train", "val", "test", "predict")
    listed = {split: listing.rows_of(split) for split in splits}
    rows = {split: cleaner.readable(split, own) for split, own in listed.items() if len(own)}
    held_out = np.concatenate([rows.get(split, np.empty(0, np.int64)) for split in splits[1:3]])

    targets = None
    if any(label is not None for label in listing.labels):
        if "test" in rows and all(listing.labels[row] is None for row in listed["test"].tolist()):
            rows.setdefault("predict", rows.pop("test"))
            report.note("The test images have no labels, so they are only for predicting.")
        for split in [split for split in splits[:3] if split in rows]:
            rows[split] = cleaner.labelled(split, rows[split], classes)
        targets = listing.encode(classes)
        report.notes += notes_on_odd_classes(classes)
        if listing.multi_label and (left_out := listing.classes_in("train") - set(classes)):
            report.ledger.close(sorted(left_out), "label", "classes")
    else:
        report.note("There are no labels, so a batch is x alone. A label file goes in labels=.")

    keys, labels = None, None if listing.multi_label else targets
    if "train" in rows:
        if clean:
            rows["train"] = cleaner.without_copies(rows["train"], held_out)
        keys = cleaner.split_keys(rows["train"], held_out, group_by)
        if "val" not in rows:
            cleaner.tie_near_duplicates(keys, rows["train"], near_groups, labels)
    content = xxhash.xxh3_64(images.records["file_hash"].tobytes())
    content.update(b"" if targets is None else targets.data)
    shared, names = Images(listing, images, targets), listing.originals.names
    return {
        split: FolderData(shared, Rows.of(own), names, labels, keys, content.hexdigest())
        for split, own in rows.items()
    }


def prediction_split(listing: Listing, images: Store, report: Report | None = None) -> FolderData:
    """The images to predict, else the test set, else all. Copies stay: each file gets an answer."""
    choices = (listing.rows_of("predict"), listing.rows_of("test"), np.arange(len(listing.splits)))
    rows = next(own for own in choices if len(own))
    if report is not None:
        report.findings += [found for found in listing.report.findings if found.action == "skipped"]
        Cleaner(listing, images, report).readable("predict", rows)
    rows = rows[images.records["encoding"][rows] != store.UNREADABLE]
    return FolderData(Images(listing, images, None), Rows.of(rows), listing.originals.names)
