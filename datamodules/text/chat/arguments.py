"""The arguments of every DataModule that puts its rows into a chat template."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any

from datamodules.preparing.arguments import ArgumentGroup
from datamodules.text.chat.tokens import Overlong


class ChatArguments(ArgumentGroup):
    """A DataModule describes again those that mean more, or something else, for its own rows.

    Args:
        data: JSONL, JSON, CSV or parquet (compressed too), a folder, a glob, a Hub name, a
            `datasets` object, a list of dicts, or a list of such sources.
        tokenizer: The model's Hub name or folder, or a tokenizer.
        chat_template: In place of the tokenizer's template: "chatml", "llama3", another model's
            name, Jinja text or a .jinja file.
        chat_template_kwargs: Variables for the template, such as {"enable_thinking": False},
            which also leaves the replies' reasoning out.
        val: Validation data, in any form that `data` takes.
        test: Test data, in any form that `data` takes.
        weights: For each source in `data`, its share of the samples in an epoch.
        roles: What your own roles mean, such as {"customer": "user"}. None drops their rows.
        max_lost: The share of reply tokens that `max_length` and the template may remove.
            Losing more is an error.
        convert: A function from a row of your own to one of the known shapes, or to None to leave
            the row out. It runs each time that the data is opened.
        add_tokens: Add the template's markers that the tokenizer lacks to a copy of it, which is
            then `dm.tokenizer`. The model's embeddings must be resized to match.
        predict: The rows to predict on, which may be prompts with no reply. By default `test`,
            else all of `data`.
        column_names: The names of the columns of a CSV or TSV file that has no header.
    """

    data: Any
    tokenizer: Any
    max_length: int = 2048
    packing: bool = False
    clean: bool = True
    chat_template: str | Path | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    val: Any = None
    test: Any = None
    weights: list[float] | None = None
    columns: dict[str, str] | None = None
    roles: dict[str, str | None] | None = None
    overlong: Overlong = "truncate"
    max_lost: float = 0.5
    _: KW_ONLY
    convert: Callable[[Any], Any] | None = None
    add_tokens: bool = True
    predict: Any = None
    column_names: list[str] | None = None
