"""Keeps credentials apart from URLs, so that an address can be shown and saved anywhere."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fsspec import available_protocols

from datamodules.errors import DataError

_URL = re.compile(
    r"""
    (?P<protocol> (?:\S*::)? [\w+-]+:// )
    (?P<user>
        (?: (?<=http://)|(?<=https://) ) [^/]*@  # Elsewhere, as in Azure, this is part of the host.
      | [^/]*:[^/]*@
      | (?<!file://) [^/:@\s\[]+ : (?!\d{1,5}[/?]) [^@\s]*@ (?:[^/@]*@)*  # A password with a "/".
    )?
    (?P<rest> .*? )
    (?P<query> \?[^?/=\s]+=\S* | \?[\w-]{16,} )?  # Any other "?" is a wildcard.
    """,
    re.VERBOSE,
)
_URL_IN_TEXT = re.compile(r"""\b\w+://[^\s'"]*""")
_WITH_ONE_SLASH = re.compile(r"(s3a?|gs|gcs|az|abfss?|hf|https?|file):[/\\](?!/)")
_SAME_PROTOCOLS = {"http": "https", "s3a": "s3", "gs": "gcs"}
_SHORTEST_SECRET = 6


@dataclass(frozen=True, eq=False, repr=False)
class Access:
    """The credentials and the cache folder that a DataModule was given.

    Attributes:
        storage_options: For fsspec: one set for all URLs, or a set for each protocol.
        secrets: For each URL that came with them, its "user:password@" and its query string.
        cache_dir: Where copies of files and the lists of archives' members go.
    """

    storage_options: Mapping[str, Any] = field(default_factory=dict)
    secrets: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    cache_dir: str | os.PathLike[str] | None = None

    def taking_secrets_of(self, url: str) -> tuple[str, "Access"]:
        """The URL without its credentials, and an access that has them."""
        bare, secrets = split_secrets(url)
        if not any(secrets):
            return url, self
        if self.secrets.get(bare, secrets)[1] != secrets[1]:
            raise DataError(
                f"Two addresses differ only in what follows {bare}?, which is taken for a "
                "signature. Download the files, or give addresses that end in their names."
            )
        return bare, replace(self, secrets={**self.secrets, bare: secrets})

    def secrets_for(self, url: str) -> tuple[str, str]:
        """A query string holds for all below its URL, and a password for its whole server."""
        above = [known for known in self.secrets if f"{url}/".startswith(f"{known}/")]
        if above:
            return self.secrets[max(above, key=len)]
        server = url.split("/")[:3]
        users = (
            user for known, (user, _) in self.secrets.items() if known.split("/")[:3] == server
        )
        return next(users, ""), ""

    def options_for(self, protocol: str) -> dict[str, Any]:
        """The options for one protocol, from one set for all or from a set for each."""
        if not is_by_protocol(self.storage_options):
            return dict(self.storage_options)
        by_protocol = {protocol_of(name): value for name, value in self.storage_options.items()}
        return dict(by_protocol.get(protocol, {}))

    def hide(self, text: str) -> str:
        """A library's message without any of the credentials."""
        passwords = [user.partition(":")[2].removesuffix("@") for user, _ in self.secrets.values()]
        text = without_credentials(text)
        for secret in _texts_in([self.storage_options, list(self.secrets.values()), passwords]):
            if len(secret) >= _SHORTEST_SECRET and "://" not in secret:
                text = text.replace(secret, "...")
        return text

    @cached_property
    def key(self) -> int:
        """The same for equal accesses in one process."""
        return hash(repr((self.storage_options, self.secrets, self.cache_dir)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Access, (self.storage_options, self.secrets, self.cache_dir)  # Without `key`.


_current: ContextVar[Access] = ContextVar("access", default=Access())  # noqa: B039
_answers: ContextVar[dict[Any, Any] | None] = ContextVar("answers", default=None)


def current_access() -> Access:
    """That of the DataModule that is looking at its data. A `File` keeps it from then on."""
    return _current.get()


def answers() -> dict[Any, Any]:
    """What servers have said within the present `using`, so that nothing is asked twice."""
    known = _answers.get()
    return {} if known is None else known


@contextmanager
def using(access: Access) -> Iterator[None]:
    """Each `File` that is made within it has this access."""
    known = answers() if access is current_access() else {}
    access_token, answers_token = _current.set(access), _answers.set(known)
    try:
        yield
    finally:
        _current.reset(access_token)
        _answers.reset(answers_token)


def split_secrets(text: str) -> tuple[str, tuple[str, str]]:
    """A URL without its "user:password@" and its query string, and those two. Other text stays."""
    match = _URL.fullmatch(text) if "://" in text else None
    if not match or not (match["user"] or match["query"]):
        return text, ("", "")
    bare = match["protocol"] + match["rest"].rstrip("/")
    return bare, (match["user"] or "", match["query"] or "")


def without_credentials(text: str) -> str:
    """The text, with no "user:password@" in its URLs, and no query, which may hold a signature."""
    return _URL_IN_TEXT.sub(lambda url: split_secrets(url[0])[0], split_secrets(text)[0])


def refuse_url_as_path(path: str) -> None:
    """`Path("s3://bucket")` is "s3:/bucket", which would be taken for a local folder."""
    if match := _WITH_ONE_SLASH.match(path):
        raise DataError(
            f"A path starts with {match[0]}, but a URL starts with {match[1]}://. "
            "Give URLs as strings, since pathlib.Path drops one of the slashes."
        )


def protocol_of(url: str) -> str:
    protocol = url.partition("://")[0].rpartition("::")[2].lower()
    return _SAME_PROTOCOLS.get(protocol, protocol)


def is_by_protocol(storage_options: Mapping[str, Any]) -> bool:
    return all(
        isinstance(value, Mapping) and name in available_protocols()
        for name, value in storage_options.items()
    )


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
