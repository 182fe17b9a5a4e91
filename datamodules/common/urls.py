"""Keeps the credentials that a URL may hold out of messages and stored files."""

import re

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(\bhttps?://[^\s?]*)\?[^\s'\"]*")


def without_credentials(text: str) -> str:
    """The text, with no "user:password@" in its URLs, and no query, which may hold a signature."""
    return _QUERY.sub(r"\1", _USER.sub("", text))
