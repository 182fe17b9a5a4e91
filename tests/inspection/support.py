"""Reads a report's files back."""

import csv
from html.parser import HTMLParser

import numpy as np

from datamodules import MemmapDataModule


class Parsed(HTMLParser):
    """A page's elements, and the text that a reader sees."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text, self.marked, self._open = [], "", [], None
        self.feed(html)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))
        self._open = name

    def handle_endtag(self, name):
        self._open = None

    def handle_data(self, text):
        self.text += "" if self._open == "style" else f"{text}|"
        self.marked += [text] * (self._open == "mark")

    def count(self, name):
        return sum(element == name for element, _ in self.elements)


def read_page(folder):
    return Parsed((folder / "report.html").read_text(encoding="utf-8"))


def read_issues(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_issues(path, rows, **dialect):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def numbers(count=20, **options):
    """Row i holds the number i. Its class is "even" or "odd"."""
    values = np.arange(count, dtype=np.float32)[:, None]
    labels = np.array(["even", "odd"])[np.arange(count) % 2]
    return MemmapDataModule(values, labels, **{"val_split": 0, **options})


def rows_left(data):
    return data.parts["train"].rows.array().tolist()
