"""Renders chats with a model's own template."""

import json
import os
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from datamodules.errors import DataError, MissingFileError
from datamodules.text.chat.formats.chat import Message

NO_TEMPLATE = (
    "The tokenizer has no chat template, as is usual for a base model. Pass chat_template= with "
    "'chatml', another model's name, Jinja text or a .jinja file, or use the instruct model's "
    "tokenizer."
)
THINKING_SWITCHES = ("enable_thinking", "thinking")

# Tools are defined and called as in Hermes and Qwen, whose form inference servers can parse.
_TOOL_DEFINITIONS = (
    "You may call these functions:\n<tools>\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}</tools>\n"
    'Write each call as <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>'
)
_CONTENT_AND_CALLS = (
    "{% if 'tool_calls' in message %}{{ message['content'] or '' }}"
    "{% for call in message['tool_calls'] or [] %}"
    "{% if message['content'] or not loop.first %}{{ '\\n' }}{% endif %}<tool_call>\n"
    "{{ {'name': call['function']['name'], 'arguments': call['function']['arguments']} | tojson }}"
    "\n</tool_call>{% endfor %}{% else %}{{ message['content'] }}{% endif %}"
)


def _turn_template(opening: str, closing: str) -> str:
    """A template that puts each message between two texts. ROLE in `opening` is its role."""
    return (
        "{% if tools %}"
        + opening.replace("ROLE", "system")
        + _TOOL_DEFINITIONS
        + closing
        + "{% endif %}{% for message in messages %}"
        + opening.replace("ROLE", "{{ message['role'] }}")
        + _CONTENT_AND_CALLS
        + closing
        + "{% endfor %}{% if add_generation_prompt %}"
        + opening.replace("ROLE", "assistant")
        + "{% endif %}"
    )


NAMED_TEMPLATES = {
    "chatml": _turn_template("<|im_start|>ROLE\n", "<|im_end|>\n"),
    "llama3": "{{ bos_token }}"
    + _turn_template("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>"),
}


class TemplateRefusal(Exception):
    """The template raised an error on a chat."""


def find_templates(own: Any, given: str | os.PathLike[str] | None) -> dict[str, str]:
    """The template's source under "default", and under "tool_use" if tools have their own.

    Args:
        own: The tokenizer's `chat_template`.
        given: The user's: Jinja text, a file, or the name of one of `own` or `NAMED_TEMPLATES`.
    """
    own = own or {}
    own = {"default": own} if isinstance(own, str) else own
    if given is None:
        if "default" not in own:
            raise DataError(NO_TEMPLATE)
        return {name: own[name] for name in ("default", "tool_use") if name in own}
    if isinstance(given, str) and ("{{" in given or "{%" in given or given in own):
        return {"default": own.get(given, given)}
    if isinstance(given, str) and given.lower() in NAMED_TEMPLATES and not os.path.isfile(given):
        return {"default": NAMED_TEMPLATES[given.lower()]}
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(os.path.expanduser(given)):
        raise MissingFileError(
            f"chat_template={given!r} is neither Jinja text nor a file, a model's Hub name or "
            f"folder, or one of {', '.join(NAMED_TEMPLATES)}."
        )
    try:
        return {"default": Path(given).expanduser().read_text(encoding="utf-8-sig")}
    except UnicodeDecodeError:
        raise DataError(f"{given} is not UTF-8 text. Save it as UTF-8.") from None


@lru_cache(maxsize=8)
def variables_read(source: str) -> set[str]:
    """The names that a template takes from its caller."""
    from jinja2.meta import find_undeclared_variables

    return find_undeclared_variables(_compile(source).environment.parse(source))


def _turns_thinking_off(source: str, variables: Mapping[str, Any]) -> bool:
    """Refuses a switch that the template knows by the other name, since it would have no effect."""
    given = {name: variables[name] for name in THINKING_SWITCHES if name in variables}
    if not given:
        return False
    read = [name for name in THINKING_SWITCHES if name in variables_read(source)]
    if read and given.keys().isdisjoint(read):
        ((name, value),) = given.items()
        raise DataError(
            f"chat_template_kwargs has {name!r}, but this template's switch is {read[0]!r}. Pass "
            f"chat_template_kwargs={ {read[0]: value} }."
        )
    return any(given.get(name) is False for name in read)


def with_defaults(source: str, variables: Mapping[str, Any]) -> str:
    """A template that takes these values for the variables that its caller does not give."""
    lines = [
        f"{{% set {name} = {name} if {name} is defined and {name} is not none else {value!r} %}}\n"
        for name, value in json.loads(json.dumps(dict(variables), default=str)).items()
        if name.isidentifier() and name in source
    ]
    return "".join(lines) + source


class Renderer:
    """Gives the text of `apply_chat_template`, without copying each chat on the way.

    `variables` are the tokenizer's special tokens and the user's `chat_template_kwargs`, and `now`
    is what the template's clock shows.
    """

    def __init__(self, source: str, variables: Mapping[str, Any], now: datetime) -> None:
        self.source = source
        self.template = _compile(source)
        self.is_thinking_off = _turns_thinking_off(source, variables)
        self._variables = {
            **self.template.globals,
            "strftime_now": now.strftime,
            "tools": None,
            "documents": None,
            **variables,
        }

    def tested_strings(self) -> set[str]:
        """The strings that the template compares something with, or passes to a function."""
        from jinja2 import nodes

        tree = self.template.environment.parse(self.source)
        return {
            constant.value
            for test in tree.find_all((nodes.Compare, nodes.Call))
            for constant in test.find_all(nodes.Const)
            if isinstance(constant.value, str)
        }

    def __call__(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        documents: list[Any] | None = None,
        prompt: bool = False,
    ) -> str:
        """The chat's text; with `prompt`, followed by the generation prompt."""
        variables = self._variables.copy()
        variables["messages"], variables["add_generation_prompt"] = messages, prompt
        # The user's variables may give tools or documents for the chats that have none.
        if tools or variables["tools"] is None:
            variables["tools"] = tools
        if documents or variables["documents"] is None:
            variables["documents"] = documents
        try:
            sandbox = self.template.environment
            context = sandbox.context_class(sandbox, variables, None, self.template.blocks)
            return "".join(self.template.root_render_func(context))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateRefusal(str(error) or type(error).__name__) from None


@lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    from jinja2 import TemplateSyntaxError

    from datamodules.text.chat.templates.sandbox import ChatSandbox

    try:
        return ChatSandbox().from_string(source)
    except TemplateSyntaxError as error:
        raise DataError(
            f"The chat template is not valid Jinja: line {error.lineno}: {error}"
        ) from None
