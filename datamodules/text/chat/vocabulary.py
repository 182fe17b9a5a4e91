"""The tokenizer and the chat template in use, made to fit each other."""

import copy
import os
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from datamodules.cache import Cache, digest
from datamodules.errors import DataError
from datamodules.preparing.arguments import in_use
from datamodules.sources.hub import is_hub_name
from datamodules.text.chat.templates.formatter import ChatFormatter
from datamodules.text.chat.templates.grammar import MARKER
from datamodules.text.chat.templates.rendering import find_templates
from datamodules.text.tokenizer import is_processor, load_tokenizer, load_tokenizer_or_processor


class ChatVocabulary:
    """Adds to a copy of the tokenizer the template's markers that it would spell in pieces.

    A model that has to spell out "<|im_end|>" seldom learns to stop, and no server would notice if
    it did. Markers that the model's own template has as plain text stay so, since it knows them.

    Attributes:
        templates: The template in use, under "default", and under "tool_use" if tools have their
            own. It is empty if there is none, since rows that hold their tokens need no template.
        tokenizer: The original, or a copy that has the template in use and all of its markers.
        processor: The vision-language processor, with `tokenizer` in it; None if there is none.
        added_token_pieces: For each new id, the ids with which the original tokenizer spells it.
    """

    def __init__(
        self, tokenizer: Any, chat_template: Any, variables: Mapping[str, Any], add_tokens: bool
    ) -> None:
        loaded = load_tokenizer_or_processor(tokenizer)
        self.processor = loaded if is_processor(loaded) else None
        self.tokenizer = self._original = loaded.tokenizer if self.processor else loaded
        self._variables, own = variables, loaded.chat_template or self._original.chat_template
        lender = _model_named(chat_template)
        self.templates = _templates_of(loaded, own, chat_template, lender)
        missing = self._missing(str(own or ""), chat_template, lender) if add_tokens else []
        if missing:
            self.tokenizer = copy.deepcopy(self._original)
            self.tokenizer.add_tokens(missing)
        if missing or chat_template is not None:
            self.tokenizer, templates = copy.copy(self.tokenizer), self.templates
            self.tokenizer.chat_template = templates if len(templates) > 1 else templates["default"]
            if self.processor:
                self.processor = copy.copy(loaded)
                self.processor.tokenizer = self.tokenizer
                self.processor.chat_template = self.tokenizer.chat_template
        known = self._original.get_vocab() if missing else {}
        self.added_tokens = [token.content for token in missing if token.content not in known]
        to_id = self.tokenizer.convert_tokens_to_ids
        self.added_token_pieces = {to_id(text): self._spell(text) for text in self.added_tokens}

    def single_token_ids(self, texts: list[str]) -> list[int]:
        """The ids of those of the texts that are one token."""
        spelt = (self.tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return [ids[0] for ids in spelt if len(ids) == 1]

    @property
    def marker_token_ids(self) -> list[int]:
        """The tokens that open and close turns, and any others that were added."""
        markers = self._grammar.turn_markers if self._grammar else set()
        ids = {i for marker, i in self.tokenizer.get_added_vocab().items() if marker in markers}
        return sorted(ids | self.added_token_pieces.keys())

    @cached_property
    def _grammar(self) -> Any:
        """None for a template that cannot be used, which is an error once a chat needs it."""
        if not self.templates:
            return None
        try:
            formatter = ChatFormatter(
                self._original, self.templates, self._variables, "assistant", datetime.now()
            )
        except DataError:
            return None
        return formatter.usual.grammar

    def _missing(self, own: str, given: Any, lender: Any) -> list[Any]:
        """The `AddedToken`s of the `given` template that the model has never seen as plain text."""
        from tokenizers import AddedToken

        source, eos = "".join(self.templates.values()), self._original.eos_token
        if given is None and eos and (eos in source or "eos_token" in source):
            return []  # The usual case, which saves a warm start from trying the template out.
        added_before = self._original.get_added_vocab()

        def lacks(text: str) -> bool:
            return text not in added_before and len(self._spell(text)) > 1

        if lender is not None:
            used = (t for t in lender.added_tokens_decoder.values() if t.content in source)
            return [token for token in used if token.content.strip() and lacks(token.content)]
        if not any(map(lacks, set(re.findall(MARKER, source)))) or self._grammar is None:
            return []
        markers = sorted(filter(lacks, self._grammar.turn_markers))
        # Without its stop token, no model was trained on this template with this tokenizer.
        if not lacks(self._grammar.after_text.last):
            markers = [marker for marker in markers if given and marker not in own]
        return [AddedToken(marker, special=True, normalized=False) for marker in markers]

    def _spell(self, text: str) -> list[int]:
        return self._original.encode(text, add_special_tokens=False)


def _model_named(given: Any) -> Any:
    """The tokenizer of the model that `chat_template` names, if it names one."""
    if not isinstance(given, str | os.PathLike) or str(given).endswith(".jinja"):
        return None
    is_model = os.path.isdir(os.path.expanduser(given)) or is_hub_name(given)
    return load_tokenizer(given) if is_model else None


def _templates_of(loaded: Any, own: Any, given: Any, lender: Any) -> dict[str, str]:
    if lender is not None:
        if not lender.chat_template:
            raise DataError(f"chat_template names {given}, which has none.")
        return find_templates(lender.chat_template, None)
    templates = find_templates(own, given) if own or given is not None else {}
    if is_processor(loaded) and loaded.tokenizer.encode("")[:1] == [loaded.tokenizer.bos_token_id]:
        # A processor puts this token before the text of a template that does not write it.
        for name, text in templates.items():
            if "bos_token" not in text and loaded.tokenizer.bos_token not in text:
                templates[name] = "{{ bos_token }}" + text
    return templates


def today() -> str:
    return datetime.now().date().isoformat()


def template_date(templates: Mapping[str, str], source: str, cache: Cache) -> str | None:
    """The day on which the source was first prepared, or None if no template reads the clock.

    The cache remembers it, so that the next day's run has the same tokens.
    """
    if not any("strftime_now" in template for template in templates.values()):
        return None
    settings = {"template": digest(dict(templates))}
    entry = cache.entry("chat-date", source, settings, None, lambda _: {"date": today()})
    return entry.details["date"]


class TemplateProperties:
    """A part of each DataModule whose kind is `Chats` or builds on it."""

    _data_state: Any

    @property
    def chat_templates(self) -> Mapping[str, str]:
        """The template in use, under "default", and under "tool_use" if tools have their own."""
        return self._data_state.kind.vocabulary.templates

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens with which the model learns to end a reply or a tool call."""
        stops = self._data_state.prepared.split("train").data.details["stop_tokens"]
        return self._data_state.kind.vocabulary.single_token_ids(stops)

    @property
    def added_token_ids(self) -> list[int]:
        """The template's markers that `tokenizer` gained. The model needs embeddings for them."""
        return list(self.added_token_pieces)

    @property
    def added_token_pieces(self) -> dict[int, list[int]]:
        """For each added id, the ids that spelt it. Their mean embedding is a good start."""
        return self._data_state.kind.vocabulary.added_token_pieces

    @property
    def marker_token_ids(self) -> list[int]:
        """The tokens that open and close turns, and all added ones."""
        return self._data_state.kind.vocabulary.marker_token_ids

    @property
    def processor(self) -> Any:
        """The vision-language processor, or None for a model that takes only text."""
        return self._data_state.kind.vocabulary.processor

    @in_use("tokenizer")
    def _tokenizer(self) -> Any:
        return self._data_state.kind.vocabulary.tokenizer
