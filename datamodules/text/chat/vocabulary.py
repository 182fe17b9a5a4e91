"""The tokenizer and the chat template in use, made to fit each other."""

import copy
import os
import re
from collections.abc import Callable, Mapping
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

    Args:
        tokenizer: A tokenizer or a vision-language processor, or its name or folder.
        chat_template: The DataModule's argument of that name.
        variables: The user's `chat_template_kwargs`.
        add_tokens: Whether any token may be added.
    """

    def __init__(
        self, tokenizer: Any, chat_template: Any, variables: Mapping[str, Any], add_tokens: bool
    ) -> None:
        self._given, self._chat_template = tokenizer, chat_template
        self._variables, self._add_tokens = variables, add_tokens

    @cached_property
    def templates(self) -> Mapping[str, str]:
        """The template in use, under "default", and under "tool_use" if tools have their own.

        It is empty if there is none, since rows that hold their tokens need no template.
        """
        if self._template_model is not None:
            if not self._template_model.chat_template:
                raise DataError(f"chat_template names {self._chat_template}, which has none.")
            return find_templates(self._template_model.chat_template, None)
        own = self._own_template
        if self._chat_template is None and not own:
            return {}
        templates = find_templates(own, self._chat_template)
        original = self._original
        if is_processor(self._loaded) and original.encode("")[:1] == [original.bos_token_id]:
            # A processor puts this token before the text of a template that does not write it.
            bos = original.bos_token
            return {
                name: text if "bos_token" in text or bos in text else "{{ bos_token }}" + text
                for name, text in templates.items()
            }
        return templates

    @cached_property
    def tokenizer(self) -> Any:
        """The original, or a copy that has the template in use and all of its markers."""
        if self._missing:
            tokenizer = copy.deepcopy(self._original)
            tokenizer.add_tokens(self._missing)
        elif self._chat_template is not None:
            tokenizer = copy.copy(self._original)
        else:
            return self._original
        templates = dict(self.templates)
        tokenizer.chat_template = templates if len(templates) > 1 else templates["default"]
        return tokenizer

    @cached_property
    def added_token_pieces(self) -> dict[int, list[int]]:
        """For each new id, the ids with which the original tokenizer spells it."""
        texts = [token.content for token in self._missing]
        known = self._original.get_vocab() if texts else {}
        to_id = self.tokenizer.convert_tokens_to_ids
        return {to_id(text): self._spell(text) for text in texts if text not in known}

    @property
    def added_tokens(self) -> list[str]:
        return self.tokenizer.convert_ids_to_tokens(list(self.added_token_pieces))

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
    def processor(self) -> Any:
        """The vision-language processor, with `tokenizer` in it; None if there is none."""
        if self._loaded is self._original:
            return None
        if self.tokenizer is self._original:
            return self._loaded
        processor = copy.copy(self._loaded)
        processor.tokenizer, processor.chat_template = self.tokenizer, self.tokenizer.chat_template
        return processor

    @cached_property
    def _loaded(self) -> Any:
        return load_tokenizer_or_processor(self._given)

    @property
    def _original(self) -> Any:
        return self._loaded.tokenizer if is_processor(self._loaded) else self._loaded

    @property
    def _own_template(self) -> Any:
        return self._loaded.chat_template or self._original.chat_template

    @cached_property
    def _template_model(self) -> Any:
        """The tokenizer of the model that `chat_template` names, if it names one."""
        given = self._chat_template
        if not isinstance(given, str | os.PathLike) or str(given).endswith(".jinja"):
            return None
        is_model = os.path.isdir(os.path.expanduser(given)) or is_hub_name(given)
        return load_tokenizer(given) if is_model else None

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

    @cached_property
    def _missing(self) -> list[Any]:
        """The `AddedToken`s to add."""
        from tokenizers import AddedToken

        if not self._add_tokens or not self.templates:
            return []
        source = "".join(self.templates.values())
        if self._template_model is not None:
            tokens = self._template_model.added_tokens_decoder.values()
            wanted = [
                token for token in tokens if token.content.strip() and token.content in source
            ]
        else:
            wanted = [AddedToken(m, special=True, normalized=False) for m in self._markers(source)]
        return [token for token in wanted if self._lacks(token.content)]

    def _markers(self, source: str) -> list[str]:
        """The turn markers that the model has not been trained on as plain text."""
        own, eos = str(self._own_template or ""), self._original.eos_token
        if self._chat_template is None and eos and (eos in source or "eos_token" in source):
            return []  # The usual case, which saves a warm start from trying the template out.
        if not any(map(self._lacks, set(re.findall(MARKER, source)))) or self._grammar is None:
            return []
        markers = sorted(self._grammar.turn_markers)
        if self._lacks(self._grammar.after_text.last):
            return markers  # No model was trained on this template with this tokenizer.
        return [marker for marker in markers if self._chat_template and marker not in own]

    def _lacks(self, text: str) -> bool:
        return text not in self._added_before and len(self._spell(text)) > 1

    @cached_property
    def _added_before(self) -> Mapping[str, int]:
        return self._original.get_added_vocab()

    def _spell(self, text: str) -> list[int]:
        return self._original.encode(text, add_special_tokens=False)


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
    prepare_data: Callable[[], None]

    @property
    def chat_templates(self) -> Mapping[str, str]:
        """The template in use, under "default", and under "tool_use" if tools have their own."""
        return self._data_state.kind.vocabulary.templates

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens with which the model learns to end a reply or a tool call."""
        self.prepare_data()
        kind = self._data_state.kind
        return kind.vocabulary.single_token_ids(kind.stop_tokens)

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
