"""Checks URLs, and keeps the credentials in them out of messages and stored files."""

import re

from datamodules.errors import DataError

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(\bhttps?://[^\s?]*)\?[^\s'\"]*")
_WITH_ONE_SLASH = re.compile(r"(s3a?|gs|gcs|az|abfss?|hf|https?|file):[/\\](?!/)")


def refuse_url_as_path(path: str) -> None:
    """`Path("s3://bucket")` is "s3:/bucket", which would be taken for a local folder."""
    if match := _WITH_ONE_SLASH.match(path):
        raise DataError(
            f"A path starts with {match[0]}, but a URL starts with {match[1]}://. "
            "Give URLs as strings, since pathlib.Path drops one of the slashes."
        )


def without_credentials(text: str) -> str:
    """The text, with no "user:password@" in its URLs, and no query, which may hold a signature."""
    return _QUERY.sub(r"\1", _USER.sub("", text))
