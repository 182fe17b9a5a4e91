"""Augmentations for English and Chinese prose. They leave code and numbers as written."""

from augment.text.base import TextAugmentation
from augment.text.sentences import ReorderSentences
from augment.text.synonyms import ReplaceSynonyms

__all__ = ["ReorderSentences", "ReplaceSynonyms", "TextAugmentation"]
