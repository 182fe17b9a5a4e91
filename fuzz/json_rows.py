"""Fuzzes the readers of JSON and JSON lines, and compares them with the standard parser."""

import json
from contextlib import suppress
from pathlib import Path

from datamodules.errors import DataError
from datamodules.readers import json_rows
from datamodules.readers.json_rows import Unreadable
from datamodules.readers.origins import read_file
from datamodules.sources.files import File
from fuzz import harness

ROWS = [{"text": 'é "a"\n]', "n": -1.5e3}, {"messages": [{"role": "user", "content": None}]}, {}]
EXAMPLES = [
    text.encode()
    for text in (
        json.dumps(ROWS),
        json.dumps(ROWS * 9, indent=1, ensure_ascii=False),
        json.dumps({"version": 1, "data": ROWS, "more": [1]}, indent=2),
        json.dumps(ROWS, indent=1) * 2,
        "\ufeff" + "\r\n".join(map(json.dumps, ROWS)),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    )
]
TOKENS = [
    *(bytes([mark]) for mark in b'[]{}",:\\\n\r 9'),
    b'"data":[',
    b"\\ud800",
    b"NaN",
    b"1e999",
]


def read(data: bytes, folder: Path) -> None:
    file = File.at(folder / ("rows.json" if len(data) % 2 else "rows.jsonl"))
    Path(file).write_bytes(data)
    with suppress(DataError):
        json_rows.read_json(file)
    numbered = [pair for chunk in read_file(file) for pair in chunk]
    numbers, rows = [number for number, _ in numbered], [row for _, row in numbered]
    assert numbers == sorted(set(numbers))
    try:
        expected = json.loads(data.decode())
    except (ValueError, RecursionError):
        return
    is_array_of_rows = isinstance(expected, list) and all(type(row) is dict for row in expected)
    if is_array_of_rows and not any(isinstance(row, Unreadable) for row in rows):
        assert repr(rows) == repr(expected)


if __name__ == "__main__":
    json_rows.CHUNK_BYTES = 64  # Rows then cross the ends of the blocks that are read.
    harness.run(read, EXAMPLES, TOKENS)
