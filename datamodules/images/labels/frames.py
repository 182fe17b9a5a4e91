"""The frames of a video: how to recognise them, and their order in time."""

import re
from dataclasses import replace

import numpy as np

from datamodules.images.labels.target import from_folders
from datamodules.images.target import ImageData
from datamodules.preparing.kind import Context
from datamodules.preparing.split_data import SplitData

_FEWEST_FRAMES = 50
_PAIRS_TO_TRY = 500
# How far apart neighbours look, as a share of the distance between any two images.
_NEIGHBOUR_DISTANCE = 0.6
_NUMBER = re.compile(r"\d+")


def with_hold_out(
    train: SplitData[ImageData], hold_out: str | None, context: Context
) -> SplitData[ImageData]:
    """Follows the argument `hold_out`. Without it, frames are held out by their tail."""
    if hold_out == "random":
        return replace(train, folds=None)
    if hold_out is None:
        has_columns = not {"group", "fold"}.isdisjoint(train.data.samples.cell_names)
        is_decided = has_columns or context.settings.split_rule.val_split == 0
        if is_decided or not _look_like_frames(train):
            return train
        taken = "the last images, since they look like a video's frames"
        context.report.ledger.note_choice("Validation split", taken, "hold_out= or group_by=")
    return replace(train, hold_out="tail", times=_times(train), folds=None)


def _look_like_frames(images: SplitData[ImageData]) -> bool:
    """Whether images resemble the next in the listing far more than others of their class."""
    rows, labels, keys = images.rows.array(), images.labels, images.split_keys
    if len(rows) < _FEWEST_FRAMES or keys is None:
        return False
    classes = np.zeros(len(rows), np.int64) if labels is None else labels[rows]
    order = np.argsort(classes, kind="stable")
    rows, classes = rows[order], classes[order]
    rng = np.random.default_rng(0)
    positions = rng.integers(0, len(rows) - 1, _PAIRS_TO_TRY)
    # Edited copies of a photo are neighbours too, but a random split keeps those together.
    positions = positions[keys[rows[positions]] != keys[rows[positions + 1]]]
    if not len(positions):
        return False
    starts, ends = (classes.searchsorted(classes[positions], side) for side in ("left", "right"))  # type: ignore[call-overload]
    hashes = images.data.store.records["measures"]["hash"]

    def distance_to(others: np.ndarray) -> float:
        differences = hashes[rows[positions]].astype(np.float32) - hashes[rows[others]]
        return float(np.median(np.linalg.norm(differences, axis=1)))

    return distance_to(positions + 1) < _NEIGHBOUR_DISTANCE * distance_to(
        rng.integers(starts, ends)
    )


def _times(train: SplitData[ImageData]) -> np.ndarray:
    """For each sample, its time from 0 to 1 among the training images of its own video.

    Each class is a video of its own, unless a table's classes come and go in the course of one.
    The numbers in the names give the order. If the names are not numbered, the label file does.
    """
    samples, rows, labels = train.data.samples, train.rows.array(), train.labels
    names, is_table = list(samples.paths), not from_folders(samples).all()
    series = {_NUMBER.sub("", names[row]) for row in rows.tolist()}
    if is_table and 2 * len(series) > len(rows):
        rows = rows[np.argsort(samples.first_rows[rows], kind="stable")]
    else:
        rows = np.array(sorted(rows.tolist(), key=lambda row: _with_padded_numbers(names[row])))
    found = np.zeros(len(names))
    videos = np.zeros(len(rows), np.int64) if labels is None else labels[rows]
    if is_table and np.count_nonzero(np.diff(videos)) >= len(np.unique(videos)):
        videos = np.zeros_like(videos)
    order = np.argsort(videos, kind="stable")
    rows, videos = rows[order], videos[order]
    positions = np.arange(len(rows)) - videos.searchsorted(videos)
    found[rows] = (positions + 1) / np.bincount(videos)[videos]
    if videos.any():  # A class's only image stays in training.
        found[rows[positions == 0]] = 0
    return found


def _with_padded_numbers(name: str) -> str:
    """Sorts several times faster than `natural_key`, in a third of the memory."""
    return _NUMBER.sub(lambda number: number[0].zfill(20), name)
