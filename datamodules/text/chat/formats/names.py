"""The conventional names in rows of chats, and the user's arguments that add to them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from datamodules.common.names import column_key
from datamodules.errors import DataError

MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "contents")
PROMPT = ("prompt", "question", "query", "problem")
CHOSEN = ("chosen", "preferred_output", "chosen_response", "response_chosen", "chosen_messages")
REJECTED = (
    *("rejected", "non_preferred_output", "rejected_response", "response_rejected"),
    "rejected_messages",
)
REPLY = (
    *("completion", "output", "response", "solution", "answer", "assistant"),
    *("response_body", "model_output", "chosen", "preferred_output"),
)
# By field, the columns that may stand beside those of any shape.
COMMON_COLUMNS = {
    "system": ("system", "system_prompt", "system_message", "system_instruction", "instructions"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions"),
    "tool_config": ("tool_config",),
    "documents": ("documents",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "label": ("label", "kto_tag"),
}
KNOWN_COLUMNS = (
    *(*MESSAGES, *PROMPT, "instruction", "human", "input", "context", "history"),
    *(*REPLY, *CHOSEN, *REJECTED, "choices", "candidates", "input_ids", "labels"),
    *(name for names in COMMON_COLUMNS.values() for name in names),
)
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}

# With 0 or false, these say "do not train on this". They are the marks of OpenAI, slime,
# LLaMA-Factory, ms-swift, verl and axolotl.
LOSS_MARKS = (
    *("weight", "loss", "step_loss_mask", "loss_weight", "loss_scale", "loss_mask"),
    *("sample_weight", "train", "training", "trainable"),
)
# These columns describe a row and are no part of its chat, so they may vary. So may an id.
METADATA = (
    *("metadata", "meta", "usage", "usage_metadata", "system_fingerprint", "tool_choice"),
    *("timestamp", "created", "created_at", "url", "tags"),
)
# These may vary too, as long as they hold short names: a "source" could be a text to translate.
TAGS = ("source", "dataset", "category", "model", "language", "lang", "license")
LONGEST_TAG = 64

_ID = re.compile(r"(?i:(.*[\s_.-])?(id|idx|uid|uuid|index|hash))|.*[a-z]I[dD]")
# The names below are matched as `column_key` spells them.
_NAME_PATTERNS = {
    "media": r"(input|output)?(image|img|picture|photo|screenshot|audio|video|attachment"
    r"|pixelvalue)s?(url|uri|path|file|filename|name|base64|b64|bytes|data|list)?s?\d*",
    "mark": "|".join(map(column_key, LOSS_MARKS)) + "|(use|is|should)(for)?train(ing)?",
    "label": "label|ktotag",
    "mask": r"(do)?no?t?(train|loss)|skip(train(ing)?|loss)?|exclude[d]?|ignored?|(is)?mask(ed|s)?"
    r"|train(ing)?details?|(loss|turn|message)(weights|masks)|weights|(assistant|completion)masks?",
    "earlier turns": "previousresponseid|cachedcontent",
    "verdict": r"(overall|human)?(labels?|winner.*|prefer.*|better.*|safer.*|choice|verdict|vote)",
    "metadata": "|".join(map(column_key, METADATA)),
    "tag": "|".join(TAGS),
}
_FIELDS = ("messages", "prompt", "completion", "chosen", "rejected", "input", "history")


@lru_cache(maxsize=4096)
def meaning_of(name: str) -> str | None:
    """What the name of an unused field says about it: a key of `_NAME_PATTERNS`, or None."""
    key = column_key(name)
    for meaning, pattern in _NAME_PATTERNS.items():
        if re.fullmatch(pattern, key):
            return meaning
    return "metadata" if _ID.fullmatch(name) else None


@dataclass(frozen=True)
class RowFormat:
    """The arguments that decide how rows are read.

    Attributes:
        columns: The user's column for each of some fields.
        roles: What each role means; None drops the chats that have it.
        pairs: Whether a row is a preference pair.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    roles: Mapping[str, str | None] = field(default_factory=ROLES.copy)
    ignore: frozenset[str] = frozenset()
    pairs: bool = False

    @classmethod
    def checked(cls, columns: Any, roles: Any, pairs: bool = False) -> Self:
        columns, roles = ({} if given is None else given for given in (columns, roles))
        fields = (*_FIELDS, *COMMON_COLUMNS)
        if not isinstance(columns, Mapping) or not all(
            name in fields and isinstance(column, str) for name, column in columns.items()
        ):
            raise DataError(
                f"columns must map some of {', '.join(fields)} to your columns, not {columns!r}."
            )
        if not isinstance(roles, Mapping) or not all(r in (*ROLES, None) for r in roles.values()):
            raise DataError(
                "roles must map your roles to system, user, assistant, tool or None, as in "
                f"{{'customer': 'user'}}, not {roles!r}."
            )
        columns = {"completion" if name == "chosen" else name: c for name, c in columns.items()}
        return cls(columns, ROLES | {name: ROLES.get(r) for name, r in roles.items()}, pairs=pairs)

    def key(self) -> list[Any]:
        """As JSON, for the settings of a cache entry."""
        roles = sorted(map(list, self.roles.items() - ROLES.items()), key=str)
        return [dict(self.columns), roles, sorted(self.ignore), self.pairs]

    @property
    def known_columns(self) -> tuple[str, ...]:
        return (*KNOWN_COLUMNS, *self.columns.values())

    @property
    def names_replies(self) -> bool:
        """Whether the user, and not the data, says which of a pair's replies is better."""
        return self.pairs and not self.columns.keys().isdisjoint(("completion", "rejected"))
