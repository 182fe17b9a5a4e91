"""Tiny made-up data sets, for trying things out without a download.

Each function writes the same data every time, and returns its path. If the path is already in use,
nothing is written, so your own files are safe.
"""

from recipes.sample_data.images import boxes, captions, masks, photos, picture_chats
from recipes.sample_data.numbers import arrays, series, table
from recipes.sample_data.texts import chats, corpus, preferences

__all__ = [
    "arrays",
    "boxes",
    "captions",
    "chats",
    "corpus",
    "masks",
    "photos",
    "picture_chats",
    "preferences",
    "series",
    "table",
]
