"""Chats as a kind of data."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from augment import TextAugmentation
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.order import ByQuota, EveryRow
from datamodules.loading.rows import Rows
from datamodules.loading.run import Run
from datamodules.loading.source import Source, Split
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.sources.origins import find_origins, refuse_missing
from datamodules.text.chat.cleaning import Variants
from datamodules.text.chat.findings import flag_overlap, usable_part
from datamodules.text.chat.formats.shapes import ChatReader
from datamodules.text.chat.mixture import Mixture
from datamodules.text.chat.preparation import ChatPreparation
from datamodules.text.chat.sources import PackedChats, PaddedChats
from datamodules.text.chat.store import ChatNames, ChatStore
from datamodules.text.chat.templates.formatter import FLAGS, TrainOn
from datamodules.text.chat.templates.rendering import find_templates, unread_variables
from datamodules.text.chat.tokens import Overlong
from datamodules.text.chat.viewer import ChatViewer
from datamodules.text.model_checks.watcher import check_language_models
from datamodules.text.review import FLAG_KINDS, TextArguments, TextReview
from datamodules.text.tokenizer import load_tokenizer, padding_id


class Chats(Kind):
    """A split's data is a store of tokenised chats. Its rows are chats, packed or not."""

    flag_kinds = (*FLAG_KINDS, *FLAGS)

    def __init__(
        self,
        data: Any,
        tokenizer: Any,
        max_length: int,
        packing: bool,
        train_on: TrainOn,
        clean: bool,
        chat_template: str | Path | None,
        chat_template_kwargs: dict[str, Any] | None,
        val: Any,
        test: Any,
        weights: list[float] | None,
        columns: dict[str, str] | None,
        roles: dict[str, str | None] | None,
        overlong: Overlong,
        max_lost: float,
        augment: list[TextAugmentation] | None,
        variants: int,
        text: TextArguments,
    ) -> None:
        self.review = TextReview(text)
        self.max_length = checks.whole_number("max_length", max_length, least=2)
        self.packing = checks.switch("packing", packing)
        self.train_on = checks.one_of("train_on", train_on, get_args(TrainOn))
        self.clean = checks.switch("clean", clean)
        self.overlong = checks.one_of("overlong", overlong, get_args(Overlong))
        self.max_lost = checks.number("max_lost", max_lost)
        self.variants = checks.whole_number("variants", variants)
        self.augment = _text_augmentations(augment)
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise DataError(f"chat_template_kwargs must be a dict, not {chat_template_kwargs!r}.")
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        self._given = {"val": val, "test": test}
        self._mixture = Mixture(data, weights)
        self._tokenizer, self._chat_template = tokenizer, chat_template
        self._reader = ChatReader(columns, roles)
        self._packed: dict[Split, PackedChats] = {}
        self._stop_tokens: list[str] = []
        for source in (data, val, test):
            refuse_missing(source)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._tokenizer)

    @property
    def chat_templates(self) -> Mapping[str, str]:
        """The template in use, under "default", and under "tool_use" if tools have their own."""
        return find_templates(self.tokenizer, self._chat_template)

    @property
    def stop_token_ids(self) -> list[int]:
        """Known once the data is open."""
        stops = (
            self.tokenizer.encode(stop, add_special_tokens=False) for stop in self._stop_tokens
        )
        return [ids[0] for ids in stops if len(ids) == 1]

    def check_settings(self, settings: Settings) -> None:
        self.review.check_drop(settings.drop)

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        # Variants depend on the seed, so another seed must reopen the data.
        return {"variant_seed": settings.seed} if self.augment else {}

    def replaced(self, restored: Restored) -> Collection[str]:
        return ["variant_seed"]

    def open(self, context: Context) -> Splits:
        settings, report = context.settings, context.report
        origins = self._mixture.find_origins()
        for split, given in self._given.items():
            if given is not None:
                origins[split] = find_origins(given, split)[split]
        entry = ChatPreparation(
            self.tokenizer,
            self.chat_templates,
            self.chat_template_kwargs,
            self._reader,
            self.train_on,
            self.max_length,
            self.overlong,
            self.clean,
            Variants(self.augment, self.variants, settings.seed) if self.augment else None,
            settings.workers.num_workers,
        ).open(settings.cache, origins)
        self._packed, self._stop_tokens = {}, entry.details["stop_tokens"]
        parts: dict[Any, SplitData[ChatStore]] = {}
        for split, some in origins.items():
            store = ChatStore(entry, split)
            part = usable_part(
                store, ChatNames(store, some), split, self.clean, self.max_lost, report
            )
            parts[split] = replace(part, fingerprint=entry.details["splits"][split]["content"])
        flag_overlap(parts, report)
        if self.augment:
            parts["train"] = replace(parts["train"], variants=parts["train"].data.variants_of)
        return parts

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return ChatViewer(items, self.tokenizer, self.max_length, self.clean, self.train_on)

    def checks(self, viewer: Any, context: Context) -> list[Check]:
        def is_held_out(rows: np.ndarray) -> np.ndarray:
            return np.isin(rows, context.splits["val"].rows.array())

        return self.review.checks(viewer, context, is_held_out)

    def notes(self, prepared: Prepared) -> Iterator[str]:
        train = prepared.split("train")
        if self._mixture.weights is not None:
            yield self._mixture.describe(train)
        if self.packing:
            packed = self._pack("train", train, ranks=1)
            yield f"packing: {len(packed.groups):,} training rows, {packed.fill:.1%} full."
        for name in unread_variables(self.chat_templates, self.chat_template_kwargs):
            yield f"chat_template_kwargs has {name!r}, which the template never reads."
        if not self.stop_token_ids:
            stop = self._stop_tokens[0]
            yield f"The template's stop, {stop}, is not one token of this tokenizer."

    def check_model(self, module: torch.nn.Module, prepared: Prepared) -> None:
        check_language_models(module)

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        data, training = prepared.split(split), split == "train"
        source: Source = PaddedChats(data.data, padding_id(self.tokenizer), self.max_length)
        rows, groups = data.rows, None
        if self.packing and split != "predict":
            source = self._pack(split, data, 1 if training else run.world_size)
            rows, groups = Rows(len(source.groups)), source.groups
        shuffle = training and prepared.settings.shuffle
        if not training or self._mixture.weights is None:
            return Batches(source, EveryRow(rows, shuffle))
        strata = self._mixture.sources_of(data.data) if groups is None else groups
        quotas = self._mixture.quotas(data, rows, strata)
        return Batches(source, ByQuota(rows, strata, quotas, shuffle))

    def _pack(self, split: Split, part: SplitData[ChatStore], ranks: int) -> PackedChats:
        chats = part.rows.array()
        pack = partial(PackedChats, part.data, padding_id(self.tokenizer), self.max_length, chats)
        if split not in self._packed:
            sources = self._mixture.sources_of(part.data)[chats] if split == "train" else chats * 0
            self._packed[split] = pack(sources)
        if len(self._packed[split].groups) < ranks:  # Every rank needs a row to evaluate.
            return pack(np.arange(len(chats)) % ranks)
        return self._packed[split]


def _text_augmentations(given: Any) -> list[TextAugmentation]:
    operations = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    for operation in operations:
        if not isinstance(operation, TextAugmentation):
            raise DataError(f"augment takes text augmentations from `augment`, not {operation!r}.")
    return operations
