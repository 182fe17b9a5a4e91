"""Fuzzes the reader of CSV and TSV files, and compares its own parser with Arrow's."""

import gzip
from pathlib import Path

from datamodules.readers.delimited import open_delimited
from datamodules.readers.table import read_table
from datamodules.sources.files import File
from fuzz import harness

EXAMPLES = [
    b'file,label\na.jpg,cat\nb.jpg,"big, ""old""\ndog"\n',
    b"\xef\xbb\xbfsep=;\r\nMy pets;\r\n;\r\nfile;label;kg\r\na.jpg;cat;4,5\r\nb.jpg;dog;\r\n",
    b"# A comment\n\tfile\tlabel\r0\ta.jpg\tcaf\xc3\xa9\r1\tb.jpg\tlabel\r",
    b'file | label | label\n a.jpg | "x" | x\nfile | label | label\n',
    b"a.jpg,1\nb.jpg,2\n",
    gzip.compress(b"file,label\n" + b"a.jpg,cat\n" * 100, mtime=0),
]
TOKENS = [*(bytes([mark]) for mark in b',;\t|"\n\r '), b'""', b"sep=", b"label", b"\xef\xbb\xbf"]
KNOWN = ("file", "label")


def is_image(cell: str) -> bool:
    return cell.endswith(".jpg")


def read(data: bytes, folder: Path) -> None:
    path = folder / ("table.csv.gz" if data.startswith(b"\x1f") else "table.csv")
    path.write_bytes(data)
    table = open_delimited(path, KNOWN, is_image)
    rows = list(table.rows())
    assert table.columns and all(len(cells) == len(table.columns) for _, cells in rows)
    assert [line for line, _ in rows] == sorted({line for line, _ in rows})
    if len(set(table.names)) == len(table.names):
        whole = read_table(File.at(path), KNOWN, is_data=is_image).to_pydict()
        for at, name in enumerate(table.names):
            cells = [row[at] for _, row in rows]
            assert whole.get(name, [""] * len(rows)) == cells
        list(table.records())


if __name__ == "__main__":
    harness.run(read, EXAMPLES, TOKENS)
