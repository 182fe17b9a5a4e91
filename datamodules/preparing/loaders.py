"""From a kind's `Batches` to a loader, with the order and the augmentations that were asked for."""

from collections.abc import Callable
from dataclasses import replace

from datamodules.cache.read_ahead import reading_ahead
from datamodules.loading.augmented import Augmented
from datamodules.loading.loader import Loader
from datamodules.loading.order import ByQuota, EveryRow, Order, Repeated, balanced_counts
from datamodules.loading.plan import Plan
from datamodules.loading.run import Run
from datamodules.loading.shard_shuffle import ShardShuffle
from datamodules.loading.source import Split, TokenSource
from datamodules.loading.streams import Stream, StreamLoader
from datamodules.preparing.kind import Kind, Prepared


def make_loader(
    kind: Kind,
    split: Split,
    prepared: Prepared,
    find_run: Callable[[], Run],
    stream_start: dict | None = None,
) -> Loader | StreamLoader:
    """`stream_start` is where a stream goes on from, after a checkpoint."""
    settings, run = prepared.settings, find_run()
    if split not in kind.streamed:
        prepared.split(split)  # This raises if there is no such data.
    batches = kind.batches(split, prepared, run)
    source, num_classes = batches.source, len(prepared.classes)
    augmenter = settings.classes.augmenter(split == "train", num_classes, run, batches.then)
    if isinstance(source, Stream):
        stream = replace(source, augmenter=augmenter)
        return StreamLoader(stream, settings.workers, find_run, stream_start)

    order = _usual_order(split, prepared) if batches.order is None else batches.order
    is_shuffled = split == "train" and settings.shuffle
    order, read_ahead = reading_ahead(batches.stored, order, is_shuffled, batches.repeats)
    if batches.repeats > 1 and not isinstance(order, ShardShuffle):
        order = Repeated(order, batches.repeats)
    tokens = source if isinstance(source, TokenSource) else None
    plan = Plan(order, split, settings.batch_size, settings.seed, settings.drop_last, tokens=tokens)
    if augmenter or batches.arrange or batches.extras:
        source = Augmented(source, augmenter, batches.arrange, batches.extras)
    loader = Loader(source, plan, settings.workers, find_run, read_ahead)
    if batches.dataset is not None:
        loader.dataset = batches.dataset
    return loader


def _usual_order(split: Split, prepared: Prepared) -> Order:
    settings, data = prepared.settings, prepared.split(split)
    if split != "train":
        return EveryRow(data.rows, shuffle=False)
    if settings.classes.balance == "none":
        return EveryRow(data.rows, settings.shuffle)
    quotas = balanced_counts(data.class_counts(len(prepared.classes)), settings.classes.balance)
    assert data.labels is not None
    return ByQuota(data.rows, data.labels, quotas, settings.shuffle)
