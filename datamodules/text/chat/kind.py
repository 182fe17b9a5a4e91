"""Chats as a kind of data."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, get_args

import numpy as np
import torch

from augment import TextAugmentation
from datamodules.cache import Entry
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images.quality import kinds as image_kinds
from datamodules.loading.run import Run
from datamodules.loading.source import Split
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.readers.origins import Origin, find_origins, refuse_missing
from datamodules.sources.files import File
from datamodules.sources.finding import is_address
from datamodules.sources.ledger import Ledger
from datamodules.sources.stored_listings import listed
from datamodules.text.chat.arguments import ChatArguments
from datamodules.text.chat.batching import Batcher
from datamodules.text.chat.cleaning import Variants
from datamodules.text.chat.conversion import converted
from datamodules.text.chat.export import as_dataset
from datamodules.text.chat.findings import describe_groups, flag_overlap, usable_chats
from datamodules.text.chat.formats.fields import check_fields, combined
from datamodules.text.chat.formats.pictures import as_plain_data
from datamodules.text.chat.formats.reader import ChatReader, RowFormat
from datamodules.text.chat.grouping import join_by_pictures
from datamodules.text.chat.mixture import Mixture
from datamodules.text.chat.preparation import ChatPreparation
from datamodules.text.chat.store import ChatNames, ChatStore
from datamodules.text.chat.templates.formatter import TrainOn
from datamodules.text.chat.templates.remarks import FLAGS
from datamodules.text.chat.templates.rendering import unread_variables
from datamodules.text.chat.tokens import Overlong
from datamodules.text.chat.viewer import ChatViewer
from datamodules.text.chat.vocabulary import ChatVocabulary, template_date
from datamodules.text.model_checks.watcher import check_language_models, refuse_small_embeddings
from datamodules.text.quality.findings import NEAR_DUPLICATE
from datamodules.text.review import FLAG_KINDS, TextArguments, TextReview
from datamodules.text.tokenizer import padding_id

_JOINS = "joins_near_duplicates"
_WHOLE_REPLIES = "keeps_replies_whole"
_PICTURE_THRESHOLDS = {
    kind: threshold
    for kind, threshold in image_kinds.THRESHOLDS.items()
    if kind not in (image_kinds.NEAR_DUPLICATE, image_kinds.SUSPECT_LABEL)
}


class Chats(Kind):
    """A split's data is a store of tokenised chats. Its rows are chats, packed or not."""

    flag_kinds = (*FLAG_KINDS, *FLAGS, *_PICTURE_THRESHOLDS)
    takes_pictures: ClassVar[bool] = True
    preparation_type: ClassVar[type[ChatPreparation]] = ChatPreparation
    store_type: ClassVar[type[ChatStore]] = ChatStore
    _batcher: Batcher  # It is made when the data is opened.

    def __init__(
        self,
        given: ChatArguments,
        text: TextArguments,
        train_on: TrainOn = "assistant",
        augment: list[TextAugmentation] | None = None,
        variants: int = 1,
    ) -> None:
        self.review = TextReview(text, _PICTURE_THRESHOLDS)
        self.max_length = checks.whole_number("max_length", given.max_length, least=2)
        self.packing = checks.switch("packing", given.packing)
        self.train_on = checks.one_of("train_on", train_on, get_args(TrainOn))
        self.clean = checks.switch("clean", given.clean)
        self.overlong = checks.one_of("overlong", given.overlong, get_args(Overlong))
        self.max_lost = checks.number("max_lost", given.max_lost)
        self.variants = checks.whole_number("variants", variants)
        self.augment = _text_augmentations(augment)
        if not isinstance(given.chat_template_kwargs, Mapping | None):
            found = given.chat_template_kwargs
            raise DataError(f"chat_template_kwargs must be a dict, not {found!r}.")
        self.chat_template_kwargs = dict(given.chat_template_kwargs or {})
        if given.predict is not None and self.train_on == "all":
            raise DataError('predict needs to know where replies begin, so not train_on="all".')
        self._data = given.data
        self._evaluation_data = {"val": given.val, "test": given.test, "predict": given.predict}
        self._mixture = Mixture(given.data, given.weights)
        checks.switch("add_tokens", given.add_tokens)
        self.vocabulary = ChatVocabulary(
            given.tokenizer, given.chat_template, self.chat_template_kwargs, given.add_tokens
        )
        self._format = RowFormat.checked(given.columns, given.roles, not self.takes_pictures)
        if given.convert is not None and not callable(given.convert):
            raise DataError(f"convert must be a function of one row, not {given.convert!r}.")
        self._convert = given.convert
        self._stop_tokens: list[str] = []
        self._pictures: Any = None
        self._training_origins: list[Origin] = []

    @property
    def tokenizer(self) -> Any:
        return self.vocabulary.tokenizer

    @property
    def _processor(self) -> Any:
        return self.vocabulary.processor if self.takes_pictures else None

    @property
    def chat_templates(self) -> Mapping[str, str]:
        return self.vocabulary.templates

    @property
    def stop_token_ids(self) -> list[int]:
        """Known once the data is open."""
        stops = (
            self.tokenizer.encode(stop, add_special_tokens=False) for stop in self._stop_tokens
        )
        return [ids[0] for ids in stops if len(ids) == 1]

    def check_paths(self) -> None:
        for source in (self._data, *self._evaluation_data.values()):
            refuse_missing(source)

    def check_settings(self, settings: Settings) -> None:
        self.review.check_drop(settings.drop)

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        if self.augment:  # Variants depend on the seed, so another seed must reopen the data.
            metadata["variant_seed"] = settings.seed
        if date := template_date(self.chat_templates, self._addresses(settings), settings.cache):
            metadata["template_date"] = date
        # A checkpoint from before near-duplicates were joined keeps its split, or its model would
        # be validated on chats that it was trained on.
        has_old_split = bool(restored.settings) and _JOINS not in restored.metadata
        is_wanted = math.isfinite(self.review.thresholds[NEAR_DUPLICATE])
        metadata[_JOINS] = is_wanted and not has_old_split
        # Likewise, one from before replies were kept whole keeps its samples.
        metadata[_WHOLE_REPLIES] = not restored.settings or _WHOLE_REPLIES in restored.metadata
        return metadata

    def replaced(self, restored: Restored) -> Collection[str]:
        is_turned_off = not math.isfinite(self.review.thresholds[NEAR_DUPLICATE])
        return ["variant_seed", _JOINS] if is_turned_off else ["variant_seed"]

    def open(self, context: Context) -> Splits:
        report = context.report
        options, cache = self._mixture.weights is None, context.settings.cache
        origins, self._mixture.source_of_origin = listed(
            cache, "origins", options, report.ledger, self._find_origins
        )
        entry = self._open_entry(origins, context)
        self._stop_tokens = entry.details["stop_tokens"]
        self._batcher = Batcher(
            padding_id(self.tokenizer), self.max_length, self.packing, self._mixture, self._pictures
        )
        self._training_origins = origins["train"]
        stores = {split: self.store_type(entry, split) for split in origins}
        accounts = [
            (origin.name, account)
            for split, store in stores.items()
            for origin, account in zip(origins[split], store.details["accounts"], strict=True)
        ]
        check_fields(combined(accounts), self._format, report.ledger)
        chats: dict[Any, SplitData[ChatStore]] = {}
        for split, store in stores.items():
            names = ChatNames(store, origins[split])
            clean = self.clean and split != "predict"  # Each row gets its prediction.
            chats[split] = usable_chats(store, names, split, clean, self.max_lost, report)
        flag_overlap(chats, report)
        if self._pictures:
            from datamodules.text.chat.pictures.faults import flag_pictures

            if self.review.loss_model:
                raise DataError("loss_model sees no pictures, so it cannot score these chats.")
            flag_pictures(chats, self._pictures, self.review.thresholds, report)
        train, joins = stores["train"], context.metadata[_JOINS]
        variants = train.variants_of if self.augment else None
        keys = train.split_keys(joins)
        if "val" not in chats and context.settings.split_rule.val_split != 0:
            report.notes += describe_groups(train, joins)
            if self._pictures and joins:
                groups = self._pictures.near_duplicate_groups(context.settings.cache)
                keys = join_by_pictures(keys, train.table, groups[train.pictures_and_chats()[0]])
        chats["train"] = replace(chats["train"], split_keys=keys, variants=variants)
        return chats

    def _find_origins(self, ledger: Ledger) -> tuple[dict[str, list[Origin]], list[int]]:
        """The origins of each split, and the number of the source of each that is trained on."""
        plain = as_plain_data if self._processor else lambda data: data
        given = {
            split: find_origins(plain(data), split, ledger=ledger)[split]
            for split, data in self._evaluation_data.items()
            if data is not None
        }
        held_out = {
            origin.identity
            for split, some in given.items()
            if split != "predict"
            for origin in some
        }
        found = self._mixture.find_origins(ledger, held_out, plain)
        for split in given.keys() & found.keys():
            for origin in found[split]:
                if origin.identity not in held_out:
                    ledger.close([origin.name], "file" if origin.file else "split", f"{split}=")
        return found | given, self._mixture.source_of_origin

    def _addresses(self, settings: Settings) -> str:
        """The files, folders and globs that were given. They stay the same as a folder grows."""
        given = [self._data, *self._evaluation_data.values()]
        sources = (some if isinstance(some, list | tuple) else [some] for some in given)
        paths = (File.at(s).identity for some in sources for s in some if is_address(s))
        return settings.cache.listings.get("addresses", None, partial(", ".join, paths))

    def _open_entry(self, origins: dict[str, list[Origin]], context: Context) -> Entry:
        settings = context.settings
        self._format = replace(self._format, ignore=frozenset(settings.ignore))
        preparation = self.preparation_type(
            tokenizer=self.tokenizer,
            templates=self.chat_templates,
            template_kwargs=self.chat_template_kwargs,
            date=context.metadata.get("template_date"),
            row_format=self._format,
            train_on=self.train_on,
            max_length=self.max_length,
            overlong=self.overlong,
            clean=self.clean,
            variants=Variants(self.augment, self.variants, settings.seed) if self.augment else None,
            workers=settings.workers.num_workers,
            keeps_replies_whole=context.metadata[_WHOLE_REPLIES],
            processor=self._processor,
        )
        others = [
            origin.identity for some in origins.values() for origin in some if not origin.file
        ]
        source = ", ".join(filter(None, [self._addresses(settings), *others]))
        with ExitStack() as open_files:
            if self._convert is not None:
                source += ", converted"
                origins = self._converted(origins, context.report.ledger, open_files)
            preparation = preparation.with_pictures(settings.cache, source, origins)
            self._pictures = preparation.pictures
            return preparation.open(settings.cache, source, origins)

    def _converted(
        self, origins: dict[str, list[Origin]], ledger: Ledger, open_files: ExitStack
    ) -> dict[str, list[Origin]]:
        def convert(row: Any) -> Any:
            assert self._convert is not None
            return as_plain_data(self._convert(row)) if self._processor else self._convert(row)

        reader = ChatReader(self._format)
        results = {
            split: [converted(origin, convert, reader, open_files) for origin in some]
            for split, some in origins.items()
        }
        ledger.merge(reader.account(""))
        return results

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return ChatViewer(
            items, self.tokenizer, self.max_length, self.clean, self.train_on, self._pictures
        )

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        def is_held_out(rows: np.ndarray) -> np.ndarray:
            return np.isin(rows, context.splits["val"].rows.array())

        return self.review.checks(viewer, context, is_held_out)

    def rows(self, items: Splits, context: Context) -> Splits:
        return {
            split: part.only(part.data.with_samples(part.rows.array()))
            if part.data.has_samples
            else part
            for split, part in items.items()
        }

    def notes(self, prepared: Prepared) -> Iterator[str]:
        train = prepared.split("train")
        if self._mixture.weights is not None:
            yield self._mixture.describe(train)
        yield from self._mixture.describe_loss(train, self._training_origins)
        if self._pictures:
            how = (
                "cached" if self._pictures.layout["cached"] else "too large to cache, so made anew"
            )
            yield f"{len(self._pictures.records):,} pictures. The processor's pixels are {how}."
        if added := self._added_tokens():
            yield f"New tokens for the chat template: {', '.join(added)}."
        if self.packing:
            packed = self._batcher.pack("train", train)
            yield f"packing: {len(packed.groups):,} training rows, {packed.fill:.1%} full."
        for name in unread_variables(self.chat_templates, self.chat_template_kwargs):
            yield f"chat_template_kwargs has {name!r}, which the template never reads."
        if self.chat_templates and not self.stop_token_ids:
            stop = self._stop_tokens[0]
            yield f"The template's stop, {stop}, is not one token of this tokenizer."

    def check_model(self, module: torch.nn.Module, prepared: Prepared) -> None:
        refuse_small_embeddings(
            module, list(self.vocabulary.added_token_pieces), self._added_tokens()
        )
        check_language_models(module)

    def _added_tokens(self) -> list[str]:
        return self.tokenizer.convert_ids_to_tokens(list(self.vocabulary.added_token_pieces))

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        chats, shuffle = prepared.split(split), prepared.settings.shuffle
        return self._batcher.batches(split, chats, shuffle, run.world_size)

    def to_dataset(self, split: Split, prepared: Prepared) -> Any:
        if self._pictures:
            raise DataError("to_dataset holds only tokens. For pictures, use the loaders.")
        chats, seed = prepared.split(split), prepared.settings.seed
        return as_dataset(chats.data, self._batcher.chats_in_an_epoch(split, chats, seed))


def _text_augmentations(given: Any) -> list[TextAugmentation]:
    if given is None:
        return []
    operations = list(given) if isinstance(given, list | tuple) else [given]
    for operation in operations:
        if not isinstance(operation, TextAugmentation):
            raise DataError(f"augment takes text augmentations from `augment`, not {operation!r}.")
    return operations
