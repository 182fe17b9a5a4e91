"""Open, check, drop, split and measure. Only here do a checkpoint's values meet the data's."""

from dataclasses import replace
from typing import Any, get_args

import numpy as np

from datamodules.errors import DataError
from datamodules.loading.source import Split
from datamodules.preparing import copies, scoring, selection, summary
from datamodules.preparing.exclusions import Exclusions
from datamodules.preparing.kind import Context, Kind, Prepared
from datamodules.preparing.outcome import check_outcome
from datamodules.preparing.report import Report
from datamodules.preparing.restored import Restored
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.split_record import HeldOut, hold_out


def prepare(
    kind: Kind,
    settings: Settings,
    restored: Restored,
    title: str = "",
    only_predicts: bool = False,
    only_evaluates: bool = False,
) -> Prepared:
    """The splits of the data, ready to be read.

    Args:
        title: Heads the report.
        only_predicts: Only the predict split is needed.
        only_evaluates: Nothing will be trained, so the main data need not be fit for that.
    """
    predict_split = settings.predict_split or kind.predict_split
    only_predicts = only_predicts and predict_split is None
    report = Report(title, settings.ignore)
    context = resolve(kind, settings, restored, checks_data=not only_predicts)
    context = replace(context, report=report, only_predicts=only_predicts)

    items = _open(kind, context)
    # A trained model may well be given a single class.
    if "train" in items and not (only_predicts or only_evaluates or restored.metadata):
        check_outcome(items["train"], context.classes, kind.remedies)
    context = _with_recorded_exclusions(items, context)
    selection.exclude_items(items, context.settings.exclusions, report)
    selection.refuse_empty(items)
    viewer = kind.viewer(dict(items), context)
    waiting = scoring.checks(settings.scorers, viewer, settings.cache, report)
    waiting += kind.checks(viewer, context)
    selection.run_checks(waiting, only=settings.drop)
    selection.drop_flagged(items, settings.drop, settings.exclusions.kept, report)
    selection.refuse_empty(items)

    rows = kind.rows(items, context)
    held_out = _hold_out(rows, "val" in kind.streamed, context)
    splits = context.splits
    splits.update(_final_splits(rows, held_out, context))
    if predict_split is not None:
        if predict_split not in splits:
            raise DataError(f"predict_split is {predict_split!r}, but there is no such split.")
        splits["predict"] = splits[predict_split]

    statistics = restored_statistics(kind, restored)
    if statistics is None:
        measured_on = splits.get("train") or splits.get("predict")
        measured = kind.measure(measured_on, context) if measured_on else {}
        statistics = {**measured, **context.restored.statistics}

    prepared = Prepared(
        **vars(context), statistics=statistics, viewer=viewer, waiting=waiting, held_out=held_out
    )
    summary.describe_targets(prepared)
    report.notes += kind.notes(prepared)
    settings.cache.listings.store()
    for note in settings.cache.notes:
        report.warn(note)
    return prepared


def resolve(
    kind: Kind, settings: Settings, restored: Restored, checks_data: bool = False
) -> Context:
    """The metadata in use. The arguments come first, then the checkpoint, then the data.

    Args:
        checks_data: The data's labels will be used, so it may have no class that is new.
    """
    kept = restored.without(kind.replaced(restored))
    with settings.cache.listings.explaining():
        described = kind.describe(settings, kept)
    metadata = {**described, **kept.metadata}
    if "classes" in metadata:
        restored.refuse_other_classes(metadata["classes"])
    if checks_data:
        restored.refuse_new_classes(described.get("classes", ()))
    return Context(settings, kept, metadata, Report())


def restored_statistics(kind: Kind, restored: Restored) -> dict[str, Any] | None:
    """The checkpoint's statistics, if it has all that are needed."""
    if not restored.statistics or restored.statistics.keys() & kind.replaced(restored):
        return None
    return dict(restored.statistics)


def carry_over(
    prepared: Prepared, kind: Kind, settings: Settings, restored: Restored
) -> Prepared | None:
    """`prepared` for another seed, loader setting or checkpoint, or None if it does not hold."""
    context = resolve(kind, settings, restored)
    if context.metadata != prepared.metadata:
        return None
    held_out = prepared.held_out
    if held_out is not None and restored.split != prepared.restored.split:
        if restored.split != prepared.split_record:
            return None
        held_out = held_out._replace(is_unverified=False)
    kept = context.restored
    statistics = {**prepared.statistics, **kept.statistics}
    return replace(
        prepared, settings=settings, restored=kept, statistics=statistics, held_out=held_out
    )


def _open(kind: Kind, context: Context) -> Splits:
    """The kind's items, without copies and leaks, and with the keys that decide the split."""
    settings, report = context.settings, context.report
    if (new_labels := settings.exclusions.new_labels) and not kind.can_relabel:
        raise DataError(
            f"exclude relabels {min(new_labels)}, which this DataModule cannot do. "
            "Correct the label in the data, and change the action to keep."
        )
    with settings.cache.listings.explaining():
        items = dict(kind.open(context))
    if not context.only_predicts:  # Data to predict on often has fewer columns.
        report.ledger.refuse_needless_ignores()
    if "train" in items:
        items["train"] = copies.with_identities(items["train"])
    copies.drop_copies(items, settings.exclusions, report)
    selection.unflag_dropped(report)
    has_val = "val" in items or "val" in kind.streamed
    if "train" in items and not has_val and settings.split_rule.val_split != 0:
        items["train"] = copies.with_split_keys(items["train"], report)
    items = kind.after_copies(items, context)
    for name, split in items.items():
        report.refuse_heavy_loss(name, kept=len(split.rows))
    return items


def _with_recorded_exclusions(items: Splits, context: Context) -> Context:
    """Without an `exclude` of its own, a run leaves out what the checkpoint's run left out."""
    record, given = context.restored.split, context.settings.exclusions
    if record is None or given or given.tables or context.only_predicts:
        return context
    if record.had_corrections:
        context.report.warn(
            "The checkpoint's run kept or relabelled samples through exclude. Pass that file again."
        )
    if not (names := record.excluded_names(items)):
        return context
    context.report.note(f"{len(names):,} samples stay excluded, as in the checkpoint's run.")
    return replace(context, settings=replace(context.settings, exclusions=Exclusions(names)))


def _hold_out(rows: Splits, has_val_stream: bool, context: Context) -> HeldOut | None:
    """The two sides of the main data. Beside a supplied validation set, one side is empty."""
    rule, report, whole = context.settings.split_rule, context.report, rows.get("train")
    if "val" in rows or has_val_stream:
        if rule.fold is not None:
            raise DataError("fold needs data with no validation set of its own. Leave one out.")
        if rule.val_split:
            report.note("val_split is not used, since the data has a validation set of its own.")
        return HeldOut(whole, whole.only(np.empty(0, np.int64)), rule) if whole else None
    if whole is None:
        return None
    record = None if context.only_predicts else context.restored.split
    held_out = hold_out(whole, rule, record, report)
    if not len(held_out.val.rows) and rule.val_split != 0:
        reason = "too few samples or groups to hold one out"
        if held_out.rule is not rule:
            reason = "the checkpoint's run held out none of these samples"
        elif not context.only_predicts:
            copies.refuse_inseparable_groups(whole)
        report.warn(f"No validation split: {reason}.")
    return held_out


def _final_splits(given: Splits, held_out: HeldOut | None, context: Context) -> Splits:
    """The training, validation, test and predict splits that these rows give."""
    settings, report, splits = context.settings, context.report, dict(given)
    if held_out is not None:
        splits["train"] = held_out.train
        if len(held_out.val.rows):
            splits["val"] = held_out.val
        selection.refuse_empty(splits)

    train = splits.get("train")
    if train and settings.subset is not None and settings.subset < len(train.rows):
        splits["train"] = train.only(settings.split_rule.subset(train, settings.subset))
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
