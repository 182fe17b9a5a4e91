"""Rows in JSON."""

from datamodules.sources.chunks import TOO_DEEP, TOO_LARGE, Chunk, Unreadable, parse_line
from datamodules.sources.json_files import read_json
from datamodules.sources.origins import as_json_line
from datamodules.sources.records import JSON_FORMATS

__all__ = [
    *("JSON_FORMATS", "TOO_DEEP", "TOO_LARGE", "Chunk", "Unreadable"),
    *("as_json_line", "parse_line", "read_json"),
]
