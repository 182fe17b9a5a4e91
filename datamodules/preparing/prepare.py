"""Open, check, drop, split and measure. Only here do a checkpoint's values meet the data's."""

from dataclasses import replace
from typing import Any, get_args

import numpy as np

from datamodules.errors import DataError
from datamodules.loading.source import Split
from datamodules.preparing import copies, scoring, selection
from datamodules.preparing.kind import Context, Kind, Prepared
from datamodules.preparing.report import Report
from datamodules.preparing.restored import Restored
from datamodules.preparing.settings import Settings
from datamodules.preparing.split import hold_out_validation
from datamodules.preparing.split_data import SplitData, Splits


def resolve_metadata(kind: Kind, settings: Settings, restored: Restored) -> dict[str, Any]:
    """The arguments come first, then the checkpoint, then the data."""
    kept = restored.without(kind.replaced(restored))
    with settings.cache.listings.explaining():
        return {**kind.describe(settings, kept), **kept.metadata}


def restored_statistics(kind: Kind, restored: Restored) -> dict[str, Any] | None:
    """The checkpoint's statistics, if it has all that are needed."""
    if not restored.statistics or restored.statistics.keys() & kind.replaced(restored):
        return None
    return dict(restored.statistics)


def prepare(
    kind: Kind, settings: Settings, restored: Restored, title: str = "", only_predicts: bool = False
) -> Prepared:
    """The splits of the data, ready to be read. `title` heads the report."""
    report = Report(title, settings.ignore)
    metadata = resolve_metadata(kind, settings, restored)
    kept = restored.without(kind.replaced(restored))
    only_predicts = only_predicts and kind.predict_split is None
    context = Context(settings, kept, metadata, report, only_predicts)

    items = _open(kind, context)
    viewer = kind.viewer(dict(items), context)
    waiting = scoring.checks(settings.scorers, viewer, settings.cache, report)
    waiting += kind.checks(viewer, context)
    selection.run_checks(waiting, only=settings.drop)
    selection.drop_flagged(items, settings.drop, settings.exclusions.kept, report)
    selection.refuse_empty(items)
    splits = context.splits
    splits.update(_split(kind.rows(items, context), "val" in kind.streamed, context))
    if kind.predict_split is not None:
        if kind.predict_split not in splits:
            raise DataError(f"predict_split is {kind.predict_split!r}, but there is no such split.")
        splits["predict"] = splits[kind.predict_split]

    statistics = restored_statistics(kind, restored)
    if statistics is None:
        measured_on = splits.get("train") or splits.get("predict")
        measured = kind.measure(measured_on, context) if measured_on else {}
        statistics = {**measured, **kept.statistics}

    prepared = Prepared(**vars(context), statistics=statistics, viewer=viewer, waiting=waiting)
    if "train" in splits and splits["train"].labels is not None:
        report.notes += settings.classes.notes(splits["train"], context.classes)
    report.notes += kind.notes(prepared)
    settings.cache.listings.store()
    report.notes += settings.cache.notes
    return prepared


def carry_over(
    prepared: Prepared, kind: Kind, settings: Settings, restored: Restored
) -> Prepared | None:
    """`prepared` for another seed, loader setting or checkpoint, or None if it does not hold."""
    if resolve_metadata(kind, settings, restored) != prepared.metadata:
        return None
    kept = restored.without(kind.replaced(restored))
    statistics = {**prepared.statistics, **kept.statistics}
    return replace(prepared, settings=settings, restored=kept, statistics=statistics)


def _open(kind: Kind, context: Context) -> Splits:
    if (new_labels := context.settings.exclusions.new_labels) and not kind.can_relabel:
        raise DataError(
            f"exclude relabels {min(new_labels)}, which only ImageFolderDataModule can do. "
            "Correct the label in the data, and change the action to keep."
        )
    with context.settings.cache.listings.explaining():
        items, report = dict(kind.open(context)), context.report
    if not context.only_predicts:  # Data to predict on often has fewer columns.
        report.ledger.refuse_needless_ignores()
    if "train" in items:
        items["train"] = copies.with_identities(items["train"])
    copies.drop_copies(items, context.settings.exclusions, report)
    selection.unflag_dropped(report)
    has_val = "val" in items or "val" in kind.streamed
    if "train" in items and not has_val and context.settings.split_rule.val_split != 0:
        items["train"] = copies.with_split_keys(items["train"], report)
    items = kind.after_copies(items, context)
    for name, split in items.items():
        report.refuse_heavy_loss(name, kept=len(split.rows))
    selection.exclude_items(items, context.settings.exclusions, report)
    selection.refuse_empty(items)
    return items


def _split(given: Splits, has_val_stream: bool, context: Context) -> Splits:
    """The training, validation, test and predict splits that these rows give."""
    settings, report, splits = context.settings, context.report, dict(given)
    rule = settings.split_rule
    if "val" in splits or has_val_stream:
        if rule.fold is not None:
            raise DataError("fold needs data with no validation set of its own. Leave one out.")
        if rule.val_split:
            report.note("val_split is not used, since the data has a validation set of its own.")
    elif "train" in splits:
        splits["train"], val = hold_out_validation(splits["train"], rule, report)
        if len(val.rows):
            splits["val"] = val
        elif rule.val_split != 0:
            report.warn("No validation split: too few samples or groups to hold one out.")
        selection.refuse_empty(splits)

    train = splits.get("train")
    if train and settings.subset is not None and settings.subset < len(train.rows):
        splits["train"] = train.only(rule.subset(train, settings.subset))
        report.note(f"subset: training on {settings.subset:,} of {len(train.rows):,} samples.")
    report.counts = {name: len(splits[name].rows) for name in get_args(Split) if name in splits}

    if train and train.variants:
        originals = splits["train"].rows.array()
        extra = train.variants(originals)
        splits["train"] = train.only(np.concatenate([originals, extra]))
        report.note(f"augment: {len(extra):,} reworded samples are added to the training split.")
    stand_in = given.get("test") or given.get("train") or given.get("val")
    if stand_in and "predict" not in splits:
        splits["predict"] = _for_predicting(stand_in, settings)
    return splits


def _for_predicting(split: SplitData[Any], settings: Settings) -> SplitData[Any]:
    if split.rows_to_predict is None:
        return split
    excluded = split.find(settings.exclusions) if settings.exclusions else ()
    return split.only(split.rows_to_predict).without(np.array(list(excluded), np.int64))
