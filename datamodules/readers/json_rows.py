"""Rows in JSON."""

__all__ = [
    *("JSON_FORMATS", "TOO_DEEP", "TOO_LARGE", "Chunk", "Unreadable"),
    *("as_json_line", "parse_line", "read_json"),
]
