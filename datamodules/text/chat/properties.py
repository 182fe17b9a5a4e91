"""What DataModules with a chat template tell a model about it."""

from collections.abc import Callable, Mapping
from typing import Any

from datamodules.preparing.arguments import in_use


class TemplateProperties:
    """A part of each DataModule whose kind is `Chats` or builds on it."""

    _data_state: Any
    prepare_data: Callable[[], None]

    @property
    def chat_templates(self) -> Mapping[str, str]:
        """The template in use, under "default", and under "tool_use" if tools have their own."""
        return self._data_state.kind.chat_templates

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens with which the model learns to end a reply or a tool call."""
        self.prepare_data()
        return self._data_state.kind.stop_token_ids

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
        return self._data_state.kind.tokenizer
