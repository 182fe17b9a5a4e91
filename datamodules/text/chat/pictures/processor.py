"""Runs a vision-language processor on one picture at a time, and joins the results as it would."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from augment.kernels import buffers
from augment.kernels.lazy import lazy_kernel
from datamodules.cache import digest
from datamodules.errors import DataError

PIXELS = "pixel_values"
Arrays = dict[str, np.ndarray]


class Processed(NamedTuple):
    """One picture as the model takes it.

    Attributes:
        text: What stands for it in the chat, such as one image token for each patch.
        arrays: The model's arguments. `PIXELS` may be uint8, and is then yet to be normalised.
        typed_ids: For each argument that marks the picture's tokens, the ids that it marks.
    """

    text: str
    arrays: Arrays
    typed_ids: dict[str, list[int]]


class PictureProcessor:
    """Wraps a `transformers` processor.

    Attributes:
        token: What the chat template writes for a picture.
        images: Its image processor.
    """

    def __init__(self, processor: Any) -> None:
        self.processor, self.images = processor, processor.image_processor
        if not getattr(processor, "image_token", None):
            raise self._unsupported("it has no image_token")
        self.token = str(processor.image_token)

    def fingerprint(self) -> str:
        import transformers

        parts = self.processor, self.images
        described = [[type(part).__name__, part.to_json_string()] for part in parts]
        return digest([transformers.__version__, described])

    def __call__(self, image: Any) -> Processed:
        arrays = self._run([[image]])
        ids = arrays.pop("input_ids")
        arrays.pop("attention_mask", None)
        typed = [name for name in arrays if name.endswith("token_type_ids")]
        typed_ids = {name: np.unique(ids[arrays.pop(name) == 1]).tolist() for name in typed}
        text = self.processor.tokenizer.decode(ids[0].tolist(), clean_up_tokenization_spaces=False)
        for name, values in arrays.items():
            if name.endswith("mask"):  # As int64, SmolVLM's would be nearly as large as its pixels.
                arrays[name] = values.astype(bool)
        if PIXELS in arrays:
            arrays[PIXELS] = self._as_bytes(arrays[PIXELS])
        return Processed(text, arrays, typed_ids)

    def join(self, rows: Sequence[Sequence[Arrays]], by_row: bool) -> Arrays:
        """A batch's arrays, from those of each row's pictures.

        They follow each other along the first axis. Or, `by_row`, that axis has the rows of the
        batch, and each row's pictures follow each other along the second, padded with zeros.
        """
        pictures = [picture for row in rows for picture in row]
        joined = {}
        for name, first in pictures[0].items() if pictures else ():
            is_bytes = name == PIXELS and first.dtype == np.uint8 and self._scale is not None
            dtype = np.float32 if is_bytes else first.dtype
            if by_row:
                groups = [[picture[name][0] for picture in row] for row in rows]
            else:
                groups = [[picture[name] for picture in pictures]]
            most = max(sum(map(len, group)) for group in groups)
            out = buffers.empty((len(groups), most, *first.shape[2 if by_row else 1 :]), dtype)
            for target, group in zip(out, groups, strict=True):
                at = 0
                for values in group:
                    self._copy(values, target[at : at + len(values)])
                    at += len(values)
                target[at:] = 0
            joined[name] = out if by_row else out[0]
        return joined

    def try_out(self) -> dict[str, Any]:
        """Learns the layout from made-up pictures, and checks that `join` gives the same batch."""
        from PIL import Image

        noise = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
        wide, tall = Image.fromarray(noise[:56]), Image.fromarray(noise[:, :112])
        try:
            expected = self._run([[wide, tall], [wide]])
            first, second = self(wide), self(tall)
            by_row = len(expected[PIXELS]) == 2
            found = self.join([[first.arrays, second.arrays], [first.arrays]], by_row)
        except (ValueError, KeyError, TypeError) as error:
            raise self._unsupported(f"a trial batch failed with {error!r}") from error
        for name, values in found.items():
            if not np.array_equal(values, expected[name]):
                raise self._unsupported(f"its {name} depends on the other pictures of a batch")
        size = sum(values.nbytes for values in self.join([[second.arrays]], by_row).values())
        return {"by_row": by_row, "typed_ids": first.typed_ids, "picture_bytes": size}

    def _run(self, rows: list[list[Any]]) -> Arrays:
        """The processor's output. Several rows have unequal tokens, which are left out."""
        texts = [self.token * len(row) for row in rows]
        output = self.processor(text=texts, images=rows, add_special_tokens=False)
        is_ragged = len(rows) > 1
        by_token = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
        return {k: np.asarray(v) for k, v in output.items() if not (is_ragged and k in by_token)}

    @cached_property
    def _scale(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Each channel's mean and std from 0 to 255, rounded just as transformers does."""
        images = self.images
        if not (getattr(images, "do_rescale", None) and getattr(images, "do_normalize", None)):
            return None
        mean, std = (
            (torch.tensor(values) * (1.0 / images.rescale_factor)).expand(3).numpy().copy()
            for values in (images.image_mean, images.image_std)
        )
        return mean, std

    def _as_bytes(self, pixels: np.ndarray) -> np.ndarray:
        """A quarter of the size, if normalising those bytes gives back the very same floats."""
        has_channels = pixels.shape[-1] % 3 == 0 if pixels.ndim < 3 else pixels.shape[-3] == 3
        if self._scale is None or pixels.dtype != np.float32 or not has_channels:
            return pixels
        pixels, small = np.ascontiguousarray(pixels), np.empty(pixels.shape, np.uint8)
        is_exact = _to_bytes(_by_channel(pixels), *self._scale, _by_channel(small))
        return small if is_exact else pixels

    def _copy(self, values: np.ndarray, out: np.ndarray) -> None:
        if values.shape != out.shape:
            raise self._unsupported("its pictures differ in more than their number of patches")
        if values.dtype == np.uint8 and out.dtype == np.float32:
            assert self._scale is not None
            _normalise(_by_channel(values), *self._scale, _by_channel(out))
        else:
            out[:] = values

    def _unsupported(self, reason: str) -> DataError:
        return DataError(
            f"Pictures cannot be prepared with {type(self.processor).__name__}: {reason}. "
            "Processors like those of SmolVLM, Qwen-VL, Gemma 3 and LLaVA can be used."
        )


def grid_positions(positions: np.ndarray, is_picture: np.ndarray, grids: np.ndarray) -> np.ndarray:
    """Qwen-VL's four rows of positions: those that part the chats, then time, height and width.

    The model works them out by itself for padded rows, but would take a packed row for one chat.

    Args:
        positions: Each token's place in its chat, as (rows, length).
        is_picture: Whether it stands for a part of a picture.
        grids: Each picture's height and width in tokens.
    """
    flat = np.tile(positions.ravel(), (4, 1))
    places, chat_starts = np.flatnonzero(is_picture), np.flatnonzero(flat[0] == 0)
    chat_ends, done = np.append(chat_starts[1:], positions.size), 0
    for height, width in grids.tolist():
        start, size = places[done], height * width
        chat_end = chat_ends[chat_starts.searchsorted(start, side="right") - 1]
        in_grid = np.indices((1, height, width)).reshape(3, -1)
        flat[1:, start : start + size] = flat[1, start] + in_grid
        # The text goes on after the picture's longer side.
        flat[1:, start + size : chat_end] -= size - max(height, width)
        done += size
    return flat.reshape(4, *positions.shape)


def _by_channel(pixels: np.ndarray) -> np.ndarray:
    """As (pieces, 3, values). A piece is an image or, as in Qwen-VL, a flattened patch."""
    size = pixels.shape[-1] // 3 if pixels.ndim < 3 else pixels.shape[-2] * pixels.shape[-1]
    return pixels.reshape(-1, 3, size)


@lazy_kernel
def _normalise(values: np.ndarray, mean: np.ndarray, std: np.ndarray, out: np.ndarray) -> None:
    for piece in range(len(values)):
        for channel in range(3):
            source, target = values[piece, channel], out[piece, channel]
            centre, spread = mean[channel], std[channel]
            for at in range(len(source)):
                target[at] = (np.float32(source[at]) - centre) / spread


@lazy_kernel
def _to_bytes(pixels: np.ndarray, mean: np.ndarray, std: np.ndarray, out: np.ndarray) -> bool:
    """The inverse of `_normalise`. Returns whether it is exact."""
    wrong = 0
    for piece in range(len(pixels)):
        for channel in range(3):
            source, target = pixels[piece, channel], out[piece, channel]
            centre, spread = mean[channel], std[channel]
            for at in range(len(source)):
                value = np.uint8(np.int32(source[at] * spread + centre + np.float32(0.5)))
                target[at] = value
                wrong += (np.float32(value) - centre) / spread != source[at]
    return wrong == 0
