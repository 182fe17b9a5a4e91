"""From a kind's `Batches` to a loader, with the order and the augmentations that were asked for."""

from collections.abc import Callable
from dataclasses import replace

from datamodules.cache.fetch_ahead import FetchAhead, rows_in_a_shard
from datamodules.loading import buckets, shard_shuffle
from datamodules.loading.augmented import Augmented, WithExtras
from datamodules.loading.loader import Loader
from datamodules.loading.order import ByQuota, EveryRow, Order, Repeated, balanced_counts
from datamodules.loading.plan import Plan
from datamodules.loading.run import Run
from datamodules.loading.source import Split, TokenSource
from datamodules.loading.streams.loader import Stream, StreamLoader
from datamodules.preparing.kind import Batches, Kind, Prepared
from datamodules.preparing.settings import Settings

_SHARDS_FETCHED_IN_ORDER = 8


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
    fetch_ahead = None
    if settings.cache.remote:
        order, fetch_ahead = _for_remote_cache(order, batches, split, settings)
    if batches.repeats > 1 and not isinstance(order, shard_shuffle.ShardShuffle):
        order = Repeated(order, batches.repeats)
    tokens = source if isinstance(source, TokenSource) else None
    plan = Plan(order, split, settings.batch_size, settings.seed, settings.drop_last, tokens=tokens)
    if augmenter:
        source = Augmented(source, augmenter, batches.arrange)
    if batches.extras:
        source = WithExtras(source, batches.extras)
    loader = Loader(source, plan, settings.workers, find_run, fetch_ahead)
    if batches.dataset is not None:
        loader.dataset = batches.dataset
    return loader


def _for_remote_cache(
    order: Order, batches: Batches, split: Split, settings: Settings
) -> tuple[Order, FetchAhead | None]:
    """An order that needs few shards at a time, and what fetches them."""
    shard_rows = rows_in_a_shard(batches.stored, order) if batches.stored else None
    if shard_rows is None:
        return order, None
    pool_rows, least_shards = _SHARDS_FETCHED_IN_ORDER * shard_rows, shard_shuffle.LEAST_POOL_SHARDS
    if split == "train" and settings.shuffle:
        if len(order) <= least_shards * shard_rows:  # It is one pool, and keeps its full shuffle.
            pool_rows = len(order) * batches.repeats
        elif isinstance(order, buckets.ByBucket):
            order = buckets.ByBucket(order.rows, order.buckets, True, shard_rows)
            pool_rows = buckets.POOL_SHARDS * shard_rows
        else:
            order = shard_shuffle.ShardShuffle(order, shard_rows, batches.repeats, least_shards)
    return order, FetchAhead(batches.stored, settings.cache.disk, pool_rows)


def _usual_order(split: Split, prepared: Prepared) -> Order:
    settings, data = prepared.settings, prepared.split(split)
    if split != "train":
        return EveryRow(data.rows, shuffle=False)
    if settings.classes.balance == "none":
        return EveryRow(data.rows, settings.shuffle)
    quotas = balanced_counts(data.class_counts(len(prepared.classes)), settings.classes.balance)
    assert data.labels is not None
    return ByQuota(data.rows, data.labels, quotas, settings.shuffle)
