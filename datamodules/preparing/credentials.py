"""Takes the credentials out of a DataModule's arguments, before a kind of data can show them."""

import operator
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

from datamodules.common.access import (
    Access,
    is_by_protocol,
    protocol_of,
    refuse_url_as_path,
    split_secrets,
)
from datamodules.errors import DataError

OPTIONS = "storage_options"
_DEEPEST = 2  # Lists of addresses by split.


def separate(
    arguments: Mapping[str, Any], locations: Collection[str]
) -> tuple[dict[str, Any], Access]:
    """The arguments with bare URLs in `locations`, and the access that reaches those."""
    options = arguments.get(OPTIONS)
    if not isinstance(options, Mapping | None) or not all(
        isinstance(k, str) for k in options or ()
    ):
        raise DataError(f"{OPTIONS} must be a dict of options, not a {type(options).__name__}.")
    access = Access(dict(options or {}), cache_dir=arguments.get("cache_dir"))
    protocols = {protocol_of(url) for url in [str(access.cache_dir)] if "://" in url}

    def bare(value: Any, depth: int) -> Any:
        nonlocal access
        if isinstance(value, PurePath):
            refuse_url_as_path(str(value))
        if isinstance(value, str) and "://" in value:
            if (protocol := protocol_of(value)).isalnum() and protocol != "file":
                protocols.add(protocol)
            value, access = access.taking_secrets_of(value)
        elif depth and type(value) is dict:
            items = {key: bare(item, depth - 1) for key, item in value.items()}
            return value if all(items[key] is value[key] for key in value) else items
        elif depth and _may_list_addresses(value):
            listed = [bare(item, 0) for item in value]
            return value if all(map(operator.is_, listed, value)) else type(value)(listed)
        return value

    names = [name for name in locations if name in arguments]
    changed = {name: bare(arguments[name], _DEEPEST) for name in names}
    if len(protocols) > 1 and not is_by_protocol(access.storage_options):
        raise DataError(
            f"The URLs have the protocols {' and '.join(sorted(protocols))}, so {OPTIONS} must say "
            f"which it is for, as in {{{max(protocols)!r}: {{...}}}}."
        )
    return {**arguments, **changed}, access


def without_credentials_in(name: str, value: Any) -> Any:
    """The value of an argument or of a config's key, as it may be saved or shown."""
    if name == OPTIONS:
        return None
    if isinstance(value, str):
        return split_secrets(value)[0]
    if type(value) is dict:
        return {key: without_credentials_in(key, item) for key, item in value.items()}
    if _may_list_addresses(value):
        return type(value)(without_credentials_in("", item) for item in value)
    return value


def _may_list_addresses(value: Any) -> bool:
    """A list of anything else is data, and may be long."""
    return type(value) in (list, tuple) and any(isinstance(i, str | PurePath) for i in value[:9])
