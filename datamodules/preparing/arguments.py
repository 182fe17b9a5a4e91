"""Arguments that are declared once, as annotated attributes, and show everywhere.

A DataModule declares its own arguments as a dataclass does, and inherits groups of shared ones.
`declare` gathers them into its signature and its docstring. Real dataclasses would not do, since
Lightning's `save_hyperparameters` stores every field of one, data sets included.
"""

import difflib
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from inspect import Parameter
from typing import Any, ClassVar, TypeVar, dataclass_transform, get_origin

from datamodules.errors import UnknownArgumentError
from datamodules.preparing.credentials import without_credentials_in

T = TypeVar("T")

_ARGS_HEADING = "\n\nArgs:\n"


@dataclass_transform(eq_default=False)
class ArgumentGroup:
    """Annotated attributes with defaults, described under "Args:" in the class's docstring.

    The arguments in the three lists below may change between a checkpoint and its resume. Each
    class lists only its own, and a DataModule gets those of all its groups.

    Attributes:
        location_arguments: Those that name the data's files, with the main one first.
        side_arguments: Those that name other files. They join `location_arguments`.
        machine_arguments: Those that do not change which samples are trained on, or their values.
    """

    declared_arguments: ClassVar[dict[str, Parameter]] = {}
    location_arguments: ClassVar[tuple[str, ...]] = ()
    side_arguments: ClassVar[tuple[str, ...]] = ()
    machine_arguments: ClassVar[tuple[str, ...]] = ()
    # A class's own arguments come before its groups', except those that follow another here.
    placed_after: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.declared_arguments = _declared_by(cls)
        cls.side_arguments = _gathered(cls, "side_arguments")
        cls.location_arguments = _gathered(cls, "location_arguments", "side_arguments")
        cls.machine_arguments = _gathered(cls, "machine_arguments")

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)


class Argument:
    """The attribute for one argument. Assigning it goes through its owner's `assign`.

    Args:
        read: Gives the value in use, where that is more than what the user gave.
    """

    def __init__(self, name: str, read: Callable[[Any], Any] | None) -> None:
        self.name, self.read = name, read

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self
        if self.name not in vars(instance):
            raise AttributeError(self.name)
        return self.read(instance) if self.read else vars(instance)[self.name]

    def __set__(self, instance: Any, value: Any) -> None:
        instance.assign(self.name, value)


def in_use(name: str) -> Callable[[T], T]:
    """Mark the method that gives the value of the argument `name` when it is read back."""

    def mark(method: Any) -> Any:
        method.reads_argument = name
        return method

    return mark


def declare(cls: Any, construct: Callable[..., None]) -> None:
    """Give a class an `__init__` with all of its arguments, which passes them to `construct`."""
    parameters: dict[str, Parameter] = {}
    descriptions: dict[str, str] = {}
    for group in cls.__mro__:
        if issubclass(group, ArgumentGroup):
            parameters |= {n: p for n, p in group.declared_arguments.items() if n not in parameters}
            descriptions = _descriptions(group) | descriptions
    ordered = sorted(parameters.values(), key=lambda parameter: parameter.kind)
    for name, earlier in cls.placed_after.items():
        ordered.remove(parameters[name])
        ordered.insert(ordered.index(parameters[earlier]) + 1, parameters[name])
    signature = inspect.Signature([Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), *ordered])

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        for name in kwargs.keys() - parameters.keys():
            close = difflib.get_close_matches(name, parameters, n=1)
            known = ", ".join(sorted(parameters))
            advice = f"Did you mean {close[0]}?" if close else f"It takes {known}."
            raise UnknownArgumentError(f"{type(self).__name__} has no argument {name!r}. {advice}")
        construct(self, **_bound(signature, self, args, kwargs))

    listed = "\n".join(descriptions[p.name] for p in ordered if p.name in descriptions)
    summary = inspect.cleandoc(cls.__doc__ or cls.__name__).partition(_ARGS_HEADING)[0]
    cls.__doc__ = summary + _ARGS_HEADING + listed
    __init__.__signature__ = signature  # type: ignore[attr-defined]
    __init__.__annotations__ = {p.name: p.annotation for p in ordered}
    __init__.__qualname__, __init__.__module__ = f"{cls.__qualname__}.__init__", cls.__module__
    cls.__init__, cls.declared_arguments = __init__, {p.name: p for p in ordered}
    readers = _readers(cls)
    for name in parameters:
        setattr(cls, name, Argument(name, readers.get(name)))


def record_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """Make a subclass's own `__init__` keep what it was called with, as `_own_arguments`."""

    @functools.wraps(init)
    def recording(self: Any, *args: Any, **kwargs: Any) -> None:
        if "_own_arguments" not in vars(self):
            self._own_arguments = _bound(inspect.signature(init), self, args, kwargs)
        init(self, *args, **kwargs)
        for saved in (vars(self).get(name, {}) for name in ("_hparams", "_hparams_initial")):
            saved.update(without_credentials_in("", dict(saved)))  # From `save_hyperparameters`.

    return recording


def call_with(target: Callable[..., T], values: Mapping[str, Any]) -> T:
    """Call `target` with the values that it names. A parameter typed as a group gets that group."""
    chosen = {}
    for name, parameter in inspect.signature(target, eval_str=True).parameters.items():
        group = parameter.annotation
        if isinstance(group, type) and issubclass(group, ArgumentGroup):
            chosen[name] = group(**{member: values[member] for member in group.declared_arguments})
        elif name in values:
            chosen[name] = values[name]
    return target(**chosen)


def _declared_by(cls: type) -> dict[str, Parameter]:
    parameters = {}
    kind: Any = Parameter.POSITIONAL_OR_KEYWORD
    for name, annotation in inspect.get_annotations(cls).items():
        if annotation is KW_ONLY:
            kind = Parameter.KEYWORD_ONLY
        elif get_origin(annotation) is not ClassVar:
            default = vars(cls).get(name, Parameter.empty)
            parameters[name] = Parameter(name, kind, default=default, annotation=annotation)
    return parameters


def _gathered(cls: type, *lists: str) -> tuple[str, ...]:
    """The names in these lists of the class and of its bases, with the shared ones first."""
    owners = cls.__mro__[::-1]
    names = (name for key in lists for owner in owners for name in vars(owner).get(key, ()))
    return tuple(dict.fromkeys(names))


def _descriptions(group: type) -> dict[str, str]:
    """Each entry under "Args:", with its further lines, by the argument's name."""
    section = inspect.cleandoc(group.__doc__ or "").partition(_ARGS_HEADING)[2]
    entries = re.findall(r"^\w+:.*(?:\n .*)*", textwrap.dedent(section), re.MULTILINE)
    return {entry.partition(":")[0]: textwrap.indent(entry, "    ") for entry in entries}


def _readers(cls: type) -> dict[str, Callable[[Any], Any]]:
    """The methods marked `in_use`, and the inherited properties that arguments take over."""
    readers = {}
    for owner in reversed(cls.__mro__):
        for name, member in vars(owner).items():
            if isinstance(member, property) and member.fget:
                readers[name] = member.fget
            elif inspect.isfunction(member) and hasattr(member, "reads_argument"):
                readers[member.reads_argument] = member
    return readers


def _bound(
    signature: inspect.Signature, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The named arguments of a call to `__init__`, with defaults, and with `**options` spread."""
    try:
        call = signature.bind(instance, *args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{type(instance).__name__}: {error}") from None
    call.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in list(call.arguments.items())[1:]:
        kind = signature.parameters[name].kind
        if kind == Parameter.VAR_KEYWORD:
            named |= value
        elif kind != Parameter.VAR_POSITIONAL:
            named[name] = value
    return named
