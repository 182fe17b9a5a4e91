"""Chats, and preference pairs, as kinds of data."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, get_args

import numpy as np
import torch

from augment import TextAugmentation
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images.quality import kinds as image_kinds
from datamodules.loading.hashing import derive_key
from datamodules.loading.order import EveryRow
from datamodules.loading.rows import Rows
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.copies import GROUP_FLAGS
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_columns import SplitArguments
from datamodules.preparing.split_data import Identities, SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.readers.origins import find_origins
from datamodules.sources.ledger import Ledger
from datamodules.text.chat import findings
from datamodules.text.chat.arguments import ChatArguments
from datamodules.text.chat.conversion import Converter
from datamodules.text.chat.formats.fields import check_fields, combined
from datamodules.text.chat.formats.names import RowFormat
from datamodules.text.chat.formats.pictures import as_plain_data
from datamodules.text.chat.preparation import ChatBuilder, PairBuilder, Variants
from datamodules.text.chat.sources import ChatSource, PackedChats, PairSource
from datamodules.text.chat.store import ChatStore, PairStore, join_by_pictures
from datamodules.text.chat.templates.formatter import FLAGS, TrainOn
from datamodules.text.chat.templates.rendering import variables_read
from datamodules.text.chat.tokens import Overlong
from datamodules.text.chat.vocabulary import ChatVocabulary, template_date
from datamodules.text.inputs import Inputs, distinct_or_numbered
from datamodules.text.model_checks.watcher import check_language_models, refuse_small_embeddings
from datamodules.text.quality.checks import (
    NEAR_DUPLICATE,
    OVERLAP,
    THRESHOLDS,
    TextArguments,
    TextReview,
)
from datamodules.text.split_cells import SplitCells
from datamodules.text.store import usable_records
from datamodules.text.tokenizer import padding_id
from datamodules.text.viewer import TextViewer

_PICTURE_THRESHOLDS = {
    kind: threshold
    for kind, threshold in image_kinds.THRESHOLDS.items()
    if kind not in (image_kinds.NEAR_DUPLICATE, image_kinds.SUSPECT_LABEL)
}

Part = SplitData[ChatStore]


class Chats(Kind):
    """A split's data is a `ChatStore`. Its items are chats, and its rows are their samples."""

    flag_kinds = (*THRESHOLDS, *FLAGS, *GROUP_FLAGS, *_PICTURE_THRESHOLDS)
    reads_pairs: ClassVar[bool] = False

    def __init__(
        self,
        given: ChatArguments,
        text: TextArguments,
        split_arguments: SplitArguments,
        train_on: TrainOn = "assistant",
        augment: list[TextAugmentation] | None = None,
        variants: int = 1,
    ) -> None:
        self.review = TextReview(text, _PICTURE_THRESHOLDS)
        self.max_length = checks.whole_number("max_length", given.max_length, least=2)
        self.packing = checks.switch("packing", given.packing)
        self.train_on = checks.one_of("train_on", train_on, get_args(TrainOn))
        self.max_lost = checks.number("max_lost", given.max_lost)
        self.variants = checks.whole_number("variants", variants)
        self.augment = _text_augmentations(augment)
        checks.one_of("overlong", given.overlong, get_args(Overlong))
        checks.switch("add_tokens", given.add_tokens)
        self.clean = checks.switch("clean", given.clean)
        if not isinstance(variables := given.chat_template_kwargs, Mapping | None):
            raise DataError(f"chat_template_kwargs must be a dict, not {variables!r}.")
        if given.predict is not None and self.train_on == "all":
            raise DataError('predict needs to know where replies begin, so not train_on="all".')
        if given.convert is not None and not callable(given.convert):
            raise DataError(f"convert must be a function of one row, not {given.convert!r}.")
        others = {"val": given.val, "test": given.test, "predict": given.predict}
        self._inputs = Inputs(given.data, given.weights, others)
        self._format = RowFormat.checked(given.columns, given.roles, self.reads_pairs)
        self._given, self._split_arguments = given, split_arguments
        self._variables = dict(variables or {})
        self._packed: dict[Split, PackedChats] = {}

    @cached_property
    def vocabulary(self) -> ChatVocabulary:
        tokenizer, template = self._given.tokenizer, self._given.chat_template
        return ChatVocabulary(tokenizer, template, self._variables, self._given.add_tokens)

    def check_paths(self) -> None:
        self._inputs.check_paths()

    def check_settings(self, settings: Settings) -> None:
        self.review.check_drop(settings.drop)

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        if self.augment:  # Variants depend on the seed, so another seed must reopen the data.
            metadata["variant_seed"] = settings.seed
        name = self._inputs.name(settings.cache)
        if date := template_date(self.vocabulary.templates, name, settings.cache):
            metadata["template_date"] = date
        return metadata

    def replaced(self, restored: Restored) -> Collection[str]:
        return ["variant_seed"]

    def open(self, context: Context) -> Splits:
        settings, report = context.settings, context.report
        row_format = replace(self._format, ignore=frozenset(settings.ignore))
        cells = SplitCells(self._split_arguments, [*settings.ignore, *row_format.columns.values()])
        stores = self._open_stores(row_format, cells, context)
        self._packed = {}
        identities = partial(
            Identities,
            drop_copies=self.clean,
            drop_evaluation_repeats=self.clean,
            leak_flag=OVERLAP,
            noun=stores["train"].noun,
        )
        advice = partial(findings.advice, max_lost=self.max_lost)
        splits = usable_records(stores, cells, identities, advice, report)
        accounts = (account for store in stores.values() for account in store.accounts())
        check_fields(combined(accounts), row_format, report.ledger)
        for store in stores.values():
            findings.refuse_unknown_origins(store)
        if "val" not in splits and settings.split_rule.val_split != 0:
            splits["train"] = self._with_split_keys(splits["train"], context)
        if self.augment:
            splits["train"] = replace(splits["train"], variants=stores["train"].variants_of)
        return {
            split: replace(part, fingerprint=part.data.details["content"])
            for split, part in splits.items()
        }

    def after_copies(self, items: Splits, context: Context) -> Splits:
        for split, part in items.items():
            findings.report_changes(part, split, self.max_lost, context.report)
        if pictures := items["train"].data.pictures:
            if self.review.loss_model:
                raise DataError("loss_model sees no pictures, so it cannot score these chats.")
            pictures.flag(items, self.review.thresholds, context.report)
        return items

    def viewer(self, items: Splits, context: Context) -> Viewer:
        limit, pictures = ("max_length", self.max_length), items["train"].data.pictures
        return TextViewer(items, self.vocabulary.tokenizer, limit, True, pictures)

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        return self.review.checks(viewer, context, True, marks_replies=self.train_on != "all")

    def rows(self, items: Splits, context: Context) -> Splits:
        return {split: _with_samples(part) for split, part in items.items()}

    def notes(self, prepared: Prepared) -> Iterator[str]:
        train, vocabulary = prepared.split("train"), self.vocabulary
        yield from self._describe_sources(train)
        if pictures := train.data.pictures:
            how = "cached" if pictures.layout["cached"] else "too large to cache, so made anew"
            yield f"{len(pictures.records):,} pictures. The processor's pixels are {how}."
        if vocabulary.added_tokens:
            yield f"New tokens for the chat template: {', '.join(vocabulary.added_tokens)}."
        if self.packing and not self.reads_pairs:
            packed = self._pack("train", train)
            yield f"packing: {len(packed.groups):,} training rows, {packed.fill:.1%} full."
        for name in self._variables:
            if all(name not in variables_read(one) for one in vocabulary.templates.values()):
                yield f"chat_template_kwargs has {name!r}, which the template never reads."
        stops = train.data.details["stop_tokens"]
        if vocabulary.templates and not vocabulary.single_token_ids(stops):
            yield f"The template's stop, {stops[0]}, is not one token of this tokenizer."

    def check_model(self, module: torch.nn.Module, prepared: Prepared) -> None:
        added_ids = list(self.vocabulary.added_token_pieces)
        refuse_small_embeddings(module, added_ids, self.vocabulary.added_tokens)
        check_language_models(module)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        part, shuffle = prepared.split(split), prepared.settings.shuffle and split == "train"
        source = self._source(split, part, run.world_size)
        rows = Rows(len(source.groups)) if isinstance(source, PackedChats) else part.rows
        if split != "train" or self._inputs.weights is None:
            return Batches(source, EveryRow(rows, shuffle), stored=[source.spans])
        order = self._inputs.order(part.rows, part.data.sources(), shuffle)
        if isinstance(source, PackedChats):
            order = self._inputs.order(rows, source.groups, shuffle, samples=order.sizes)
        return Batches(source, order, stored=[source.spans])

    def to_dataset(self, split: Split, prepared: Prepared) -> Any:
        """With weights, the rows for training are one epoch's draw."""
        part = prepared.split(split)
        if part.data.pictures:
            raise DataError("to_dataset holds only tokens. For pictures, use the loaders.")
        if split != "train" or self._inputs.weights is None:
            return part.data.to_dataset(part.rows.array())
        order = self._inputs.order(part.rows, part.data.sources(), shuffle=False)
        drawn = order.for_epoch(derive_key(prepared.settings.seed))
        return part.data.to_dataset(drawn(np.arange(len(order))))

    def _open_stores(
        self, row_format: RowFormat, cells: SplitCells, context: Context
    ) -> dict[str, ChatStore]:
        settings, ledger, given = context.settings, context.report.ledger, self._given
        processor = None if self.reads_pairs else self.vocabulary.processor
        plain = as_plain_data if processor else lambda data: data
        names = given.column_names

        def finder(data: Any, split: str, ledger: Ledger) -> Any:
            return find_origins(plain(data), split, ledger=ledger, column_names=names)

        found, pictures = self._inputs.find(settings.cache, ledger, finder, names), None
        with ExitStack() as stack:
            if (convert := given.convert) is not None:
                converter = Converter(lambda row: plain(convert(row)), row_format, cells)
                found = stack.enter_context(closing(converter)).apply(found, ledger)
            if processor:
                from datamodules.text.chat.pictures.store import open_pictures  # A slow import.

                pictures = open_pictures(found.values(), row_format, processor, settings)
            variants = Variants(self.augment, self.variants, settings.seed)
            builder = (PairBuilder if self.reads_pairs else ChatBuilder)(
                tokenizer=self.vocabulary.tokenizer,
                templates=self.vocabulary.templates,
                template_kwargs=self._variables,
                date=context.metadata.get("template_date"),
                row_format=row_format,
                column_names=names,
                cells=cells,
                train_on=self.train_on,
                max_length=self.max_length,
                overlong=self._given.overlong,
                clean=self.clean,
                variants=variants if self.augment else None,
                workers=settings.workers.num_workers,
                pictures=pictures,
            )
            store_type = PairStore if self.reads_pairs else ChatStore
            return {
                split: store_type(builder.open(settings.cache, split, own), own, pictures)
                for split, own in found.items()
            }

    def _with_split_keys(self, train: Part, context: Context) -> Part:
        store, joins = train.data, math.isfinite(self.review.thresholds[NEAR_DUPLICATE])
        keys = store.split_keys(joins)
        if joins and (count := store.details["too_many_to_join"]):
            context.report.warn(
                f"{count:,} chats are near-duplicates of each other. That is too many for one side "
                "of the split, which flatters the validation scores. Pass val= of your own."
            )
        if joins and store.pictures:
            alike = store.pictures.near_duplicate_groups(context.settings.cache)
            keys = join_by_pictures(keys, store.table, alike[store.pictures_and_chats()[0]])
        if train.identities and train.identities.groups is not None:  # They replace the keys.
            train = replace(train, identities=replace(train.identities, similar=lambda: keys))
        return replace(train, split_keys=keys)

    def _source(self, split: Split, part: Any, world_size: int) -> ChatSource:
        pad_id = padding_id(self.vocabulary.tokenizer)
        if self.reads_pairs:
            return PairSource(part.data, pad_id, self.max_length, self.packing)
        if self.packing and split != "predict":
            return self._pack(split, part, 1 if split == "train" else world_size)
        return ChatSource(part.data, pad_id, self.max_length)

    def _pack(self, split: Split, part: Part, least_rows: int = 1) -> PackedChats:
        """Each split is packed once. In evaluation, `least_rows` gives every rank a row."""
        store, rows, pad_id = part.data, part.rows.array(), padding_id(self.vocabulary.tokenizer)
        pack = partial(PackedChats, store, pad_id, self.max_length, rows)
        if split not in self._packed:
            sources = store.sources()[rows] if split == "train" else np.zeros_like(rows)
            self._packed[split] = pack(sources)
        if len(self._packed[split].groups) < least_rows:
            return pack(np.arange(len(rows)) % least_rows)
        return self._packed[split]

    def _describe_sources(self, train: Part) -> Iterator[str]:
        """Each weighted source's share of an epoch. Without weights, each file's."""
        store, rows = train.data, train.rows.array()
        loss_tokens = store.table["loss_tokens"][rows]
        if self._inputs.weights is None:
            names = distinct_or_numbered(store.names.origins)
            tokens = np.bincount(store.origins()[rows], loss_tokens, len(names))
        else:
            order = self._inputs.order(train.rows, store.sources(), shuffle=False)
            names = self._inputs.source_names()
            yield from self._inputs.describe(order, store.noun)
            tokens = np.bincount(order.strata[rows], loss_tokens, len(names))
            tokens *= order.quotas / np.maximum(order.sizes, 1)
        yield from findings.describe_loss(tokens, names)


class Pairs(Chats):
    """A split's data is a `PairStore`. Pairs are packed a batch at a time, if at all."""

    flag_kinds = (*Chats.flag_kinds, findings.CONTRADICTORY, findings.LENGTH_BIAS)
    reads_pairs = True

    def after_copies(self, items: Splits, context: Context) -> Splits:
        items, report = super().after_copies(items, context), context.report
        for split in (split for split in items if split != "predict"):
            items[split] = findings.without_contradictions(items[split], split, self.clean, report)
        findings.flag_length_bias(items["train"], report)
        return items


def _with_samples(chats: Part) -> Part:
    """The further samples of a chat follow its first one, also to its side of the split."""
    parts, keys = chats.data.table["part"], chats.split_keys
    if not parts.any():
        return chats
    keys = None if keys is None else keys[np.arange(len(parts)) - parts]
    return replace(chats, split_keys=keys).only(chats.data.with_parts(chats.rows.array()))


def _text_augmentations(given: Any) -> list[TextAugmentation]:
    if given is None:
        return []
    operations = list(given) if isinstance(given, list | tuple) else [given]
    for operation in operations:
        if not isinstance(operation, TextAugmentation):
            raise DataError(f"augment takes text augmentations from `augment`, not {operation!r}.")
    return operations
