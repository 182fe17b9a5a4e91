"""Renders chats with a model's own template, in the sandbox that transformers gives it."""

import os
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from datamodules.errors import DataError, MissingFileError
from datamodules.text.chat.formats.messages import Message

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_FACTS = frozenset(("first", "last", "index", "index0", "length"))


class TemplateRefusal(Exception):
    """The template raised an error on a chat."""


def find_templates(tokenizer: Any, given: str | os.PathLike[str] | None) -> dict[str, str]:
    """The template's source under "default", and under "tool_use" if tools have their own."""
    own = tokenizer.chat_template or {}
    own = {"default": own} if isinstance(own, str) else own
    if given is None:
        if "default" not in own:
            raise DataError(
                "The tokenizer has no chat template, as is usual for a base model. Pass "
                "chat_template= with Jinja text or a .jinja file, or use the instruct model's "
                "tokenizer."
            )
        return {name: own[name] for name in ("default", "tool_use") if name in own}
    if isinstance(given, str) and ("{{" in given or "{%" in given or given in own):
        return {"default": own.get(given, given)}
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(os.path.expanduser(given)):
        raise MissingFileError(f"chat_template={given!r} is neither Jinja text nor a file.")
    try:
        return {"default": Path(given).expanduser().read_text(encoding="utf-8-sig")}
    except UnicodeDecodeError:
        raise DataError(f"{given} is not UTF-8 text. Save it as UTF-8.") from None


class Renderer:
    """Gives the text of `apply_chat_template`, without copying each chat on the way.

    Args:
        source: The Jinja template.
        variables: The tokenizer's special tokens and the user's `chat_template_kwargs`.
        now: What the template's clock shows.
    """

    def __init__(self, source: str, variables: Mapping[str, Any], now: datetime) -> None:
        self.source = source
        self.template = _compile(source)
        self._variables = {
            **self.template.globals,
            "strftime_now": now.strftime,
            "tools": None,
            "documents": None,
            **variables,
        }

    def __call__(
        self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False
    ) -> str:
        """The chat's text; with `prompt`, followed by the generation prompt."""
        variables = {**self._variables, "messages": messages, "add_generation_prompt": prompt}
        if tools:
            variables["tools"] = tools
        try:
            sandbox = self.template.environment
            context = sandbox.context_class(sandbox, variables, None, self.template.blocks)
            return "".join(self.template.root_render_func(context))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateRefusal(str(error) or type(error).__name__) from None


@lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    from jinja2 import TemplateSyntaxError

    try:
        return _sandbox().from_string(source)
    except TemplateSyntaxError as error:
        raise DataError(
            f"The chat template is not valid Jinja: line {error.lineno}: {error}"
        ) from None


@lru_cache(maxsize=1)
def _sandbox() -> Any:
    """transformers' sandbox with the same rules, and shortcuts that halve rendering time."""
    from jinja2.runtime import LoopContext
    from transformers.utils.chat_template_utils import _compile_jinja_template

    sandbox = _compile_jinja_template("").environment.overlay()
    checked_attribute, undefined = sandbox.getattr, sandbox.undefined

    def attribute(owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else undefined(obj=owner, name=name)
        if kind is LoopContext and name in _LOOP_FACTS:
            return getattr(owner, name)
        return checked_attribute(owner, name)

    verdicts: dict[tuple[type, str], bool] = {}
    is_safe = sandbox.is_safe_attribute

    def is_safe_remembered(owner: Any, name: str, value: Any) -> bool:
        key = (type(owner), name)
        if key not in verdicts:
            verdicts[key] = is_safe(owner, name, value)
        return verdicts[key]

    sandbox.getattr, sandbox.is_safe_attribute = attribute, is_safe_remembered
    return sandbox
