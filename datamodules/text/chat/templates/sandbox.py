"""The Jinja sandbox for chat templates, which come from the Hub and so are untrusted programs.

It has the filters, globals and tags that `apply_chat_template` offers, and gives the same text.
"""

import json
from collections.abc import Callable
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

_ABSENT = object()
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0", "length"))
_TEXT_METHODS = frozenset(("startswith", "endswith", "split", "strip", "lstrip", "rstrip"))
# `json.dumps` would make a new encoder for each call.
_usual_json = json.JSONEncoder(ensure_ascii=False).encode


class ChatSandbox(ImmutableSandboxedEnvironment):
    """Jinja's rules for safety, with shortcuts for the attributes that templates use most.

    The sandbox of transformers makes the preparation of chats up to 60% slower.
    """

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self.filters["tojson"] = _to_json
        self.globals.update(raise_exception=_raise, dict=_DictMaker(), namespace=_Namespace)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        if kind is str and attribute in _TEXT_METHODS:
            return getattr(obj, attribute)
        if kind is _Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, _ABSENT)
            if value is not _ABSENT:
                return value
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for transformers. Here it only writes its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("write"), [], [], body, lineno=line)

    def write(self, caller: Callable[[], str]) -> str:
        return caller()


class _DictMaker:
    """Stands for `dict`, through whose unbound methods a template could change a message."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Namespace(Namespace):
    """Takes no private names, with which a template could pose as another kind of object."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe in a namespace")
        Namespace.__setitem__(self, name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    if ensure_ascii or indent is not None or separators or sort_keys:
        return json.dumps(
            value,
            ensure_ascii=ensure_ascii,
            indent=indent,
            separators=separators,
            sort_keys=sort_keys,
        )
    return _usual_json(value)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
