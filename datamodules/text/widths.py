"""How many characters each token stands for, so that tokens can be located without offsets."""

import re
from typing import Any

import numpy as np

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
SPACE_TO_BAR = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def token_widths(rules: dict[str, Any]) -> np.ndarray | None:
    """For each id, the number of characters that begin in the token.

    Args:
        rules: A tokenizer.json. None is returned if it routinely adds or removes text.
    """
    model, added = rules["model"], rules["added_tokens"]
    splitter = rules["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    is_byte_level = any(step.get("type") == "ByteLevel" for step in steps)
    if (
        model["type"] != "BPE"
        or not (is_byte_level or model.get("byte_fallback"))
        or rules["normalizer"] not in (None, {"type": "NFC"}, SPACE_TO_BAR)
        or any(
            step.get("add_prefix_space") or step.get("prepend_scheme") == "always" for step in steps
        )
        or any(token["lstrip"] or token["rstrip"] for token in added)
    ):
        return None
    vocabulary = model["vocab"]
    ids = np.fromiter(vocabulary.values(), np.int64, len(vocabulary))
    widths = np.zeros(max([ids.max(), *(token["id"] for token in added)]) + 1, np.int32)
    if is_byte_level:
        widths[ids] = _characters_begun(list(vocabulary))
    else:
        widths[ids] = [_piece_width(piece) for piece in vocabulary]
    for token in added:
        widths[token["id"]] = len(token["content"])
    return widths


def _piece_width(piece: str) -> int:
    byte = BYTE_TOKEN.fullmatch(piece)
    return int(not 0x80 <= int(byte[1], 16) < 0xC0) if byte else len(piece)


def _characters_begun(pieces: list[str]) -> np.ndarray:
    symbols = np.frombuffer("".join(pieces).encode("utf-32-le"), np.uint32)
    # The byte-level alphabet writes UTF-8's continuation bytes 0xA1 to 0xBF as themselves, and
    # 0x80 to 0xA0 and 0xAD as U+0122 to U+0143.
    continues = ((symbols >= 0xA1) & (symbols <= 0xBF)) | ((symbols >= 0x122) & (symbols <= 0x143))
    begun = np.concatenate([[0], np.cumsum(~continues)])
    return np.diff(begun[np.cumsum([0, *map(len, pieces)])])
