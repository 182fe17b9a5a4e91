"""Supervised fine-tuning on conversations."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from augment import TextAugmentation
from datamodules.common import checks
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.loading.order import ByQuota, EveryRow, Order
from datamodules.loading.rows import Rows
from datamodules.loading.source import Source, Split
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.sources.origins import find_origins, refuse_missing
from datamodules.text import preview
from datamodules.text.chat.cleaning import Variants
from datamodules.text.chat.findings import flag_overlap, usable_part
from datamodules.text.chat.formats.shapes import ChatReader
from datamodules.text.chat.mixture import Mixture
from datamodules.text.chat.preparation import ChatPreparation
from datamodules.text.chat.sources import PackedChats, PaddedChats
from datamodules.text.chat.store import ChatNames, ChatStore
from datamodules.text.chat.templates.formatter import FLAGS, TrainOn
from datamodules.text.chat.templates.rendering import find_templates
from datamodules.text.chat.tokens import Overlong
from datamodules.text.quality.corpus import Corpus
from datamodules.text.tokenizer import load_tokenizer, padding_id
from datamodules.text_base import TextDataModule

_PREVIEWED_CHATS = 3


class ChatSFTDataModule(TextDataModule):
    """Chats in the model's own template, with loss on the replies and their stop tokens.

    A batch is a dict for `model(**batch)`: `input_ids`, `labels`, and `attention_mask` (padded) or
    `position_ids` and `use_cache` (packed). In training it also has `num_items_in_batch`, which
    makes the model's loss exact under gradient accumulation and DDP.

    Args:
        data: JSONL, JSON, CSV or parquet (compressed too), a folder, a glob, a Hub name, a
            `datasets` object, a list of dicts, or a list of such sources.
        tokenizer: The model's Hub name or folder, or a tokenizer.
        max_length: The most tokens in a chat, and in a packed row.
        packing: Put several chats in a row. `batch_size` then counts rows. The model must keep
            them apart by their positions, as most attention-only models do.
        train_on: What has loss: every reply, the last reply, or all tokens.
        clean: Drop exact duplicates and chats with an empty reply. Rows that cannot be read or
            have no reply are always dropped.
        chat_template: Jinja text or a .jinja file, in place of the tokenizer's template.
        chat_template_kwargs: Variables for the template, such as {"enable_thinking": False}.
        val: Validation data, in any form that `data` takes.
        test: Test data, likewise.
        weights: For each source in `data`, its share of the chats in an epoch.
        columns: Your column for each of messages, prompt, completion, input, system, history,
            reasoning and tools that is not recognised, such as {"prompt": "ask"}.
        roles: What your own roles mean, such as {"customer": "user"}. None drops their chats.
        overlong: What becomes of a chat longer than `max_length`.
        max_lost: The share of reply tokens that `max_length` and the template may take before
            that is an error.
        augment: Text augmentations from `augment`. They reword user turns into extra training rows.
        variants: How many such rows to make of each chat.
        batch_size: Chats, or packed rows, in a batch on each device.
    """

    flag_kinds = (*TextDataModule.flag_kinds, *FLAGS)
    location_arguments = (*TextDataModule.location_arguments, "tokenizer", "chat_template")

    def __init__(
        self,
        data: Any,
        tokenizer: Any,
        max_length: int = 2048,
        packing: bool = False,
        train_on: TrainOn = "assistant",
        clean: bool = True,
        chat_template: str | Path | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        val: Any = None,
        test: Any = None,
        weights: list[float] | None = None,
        columns: dict[str, str] | None = None,
        roles: dict[str, str | None] | None = None,
        overlong: Overlong = "truncate",
        max_lost: float = 0.5,
        augment: list[TextAugmentation] | None = None,
        variants: int = 1,
        batch_size: int = 8,
        **options: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, **options)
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
        """The tokens with which the model learns to end a reply or a tool call."""
        self._data()
        return self._stop_ids()

    def preview(self) -> str:
        part = self.parts["train"]
        shown = [preview.legend()]
        for row in part.rows.take(np.arange(min(_PREVIEWED_CHATS, len(part.rows)))):
            ids, has_loss, _ = part.data.read(row[None])
            title = f"{printable(part.names[row])}: {len(ids)} tokens, {has_loss.sum()} with loss"
            shown.append(f"{title}\n{preview.coloured(self.tokenizer, ids, has_loss)}")
        return "\n\n".join(shown)

    def _open(self, report: Report) -> Splits:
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
            Variants(self.augment, self.variants, self.seed) if self.augment else None,
            self.workers.num_workers,
        ).open(self.cache, origins)
        self._packed, self._stop_tokens = {}, entry.details["stop_tokens"]
        parts: dict[Any, SplitData[ChatStore]] = {}
        for split, some in origins.items():
            store = ChatStore(entry, split)
            part = usable_part(
                store, ChatNames(store, some), split, self.clean, self.max_lost, report
            )
            parts[split] = replace(part, fingerprint=entry.details["splits"][split]["content"])
        flag_overlap(parts, report)
        return parts

    def _corpus(self, part: SplitData[ChatStore]) -> Corpus:
        return part.data.corpus(with_repeats=not self.clean, with_loss=self.train_on != "all")

    def _summarise(self, parts: Splits, report: Report) -> None:
        if self.augment:
            originals = parts["train"].rows.array()
            extra = parts["train"].data.variants_of(originals)
            parts["train"] = parts["train"].only(np.concatenate([originals, extra]))
            report.note(f"augment: {len(extra):,} reworded chats are added to the training split.")
        if self._mixture.weights is not None:
            report.note(self._mixture.describe(parts["train"]))
        if self.packing:
            packed = self._pack("train", parts["train"])
            report.note(f"packing: {len(packed.groups):,} training rows, {packed.fill:.1%} full.")
        if not self._stop_ids():
            report.note(
                f"The template's stop, {self._stop_tokens[0]}, is not one token of this tokenizer."
            )

    def _source(self, split: Split, part: SplitData[ChatStore]) -> Source:
        if self._is_packed(split):
            return self._pack(split, part)
        return PaddedChats(part.data, padding_id(self.tokenizer), self.max_length)

    def _order(self, split: Split, part: SplitData[ChatStore]) -> Order:
        shuffle = self.shuffle and split == "train"
        groups = self._pack(split, part).groups if self._is_packed(split) else None
        rows = part.rows if groups is None else Rows(len(groups))
        if split != "train" or self._mixture.weights is None:
            return EveryRow(rows, shuffle)
        strata = self._mixture.sources_of(part.data) if groups is None else groups
        return ByQuota(rows, strata, self._mixture.quotas(part, rows, strata), shuffle)

    def _facts(self) -> dict[str, Any]:
        # Variants depend on the seed, so a checkpoint with another seed must reopen the data.
        return {"variant_seed": self.seed} if self.augment else {}

    def _is_packed(self, split: Split) -> bool:
        return self.packing and split != "predict"

    def _pack(self, split: Split, part: SplitData[ChatStore]) -> PackedChats:
        chats = part.rows.array()
        pack = partial(PackedChats, part.data, padding_id(self.tokenizer), self.max_length, chats)
        if split not in self._packed:
            sources = self._mixture.sources_of(part.data)[chats] if split == "train" else chats * 0
            self._packed[split] = pack(sources)
        ranks = 1 if split == "train" else self._run().world_size
        if len(self._packed[split].groups) < ranks:  # Every rank needs a row to evaluate.
            return pack(np.arange(len(chats)) % ranks)
        return self._packed[split]

    def _stop_ids(self) -> list[int]:
        stops = (
            self.tokenizer.encode(stop, add_special_tokens=False) for stop in self._stop_tokens
        )
        return [ids[0] for ids in stops if len(ids) == 1]


def _text_augmentations(given: Any) -> list[TextAugmentation]:
    operations = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    for operation in operations:
        if not isinstance(operation, TextAugmentation):
            raise DataError(f"augment takes text augmentations from `augment`, not {operation!r}.")
    return operations
