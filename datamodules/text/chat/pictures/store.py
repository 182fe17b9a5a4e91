"""A data set's pictures: checked by the image cache, and then kept as the processor gives them.

The processor's result is often many times the size of the file. Where there is no room for that,
only each picture's tokens are kept, and the processor runs again for each batch.
"""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xxhash
from tqdm.auto import tqdm

from datamodules.cache import (
    Blobs,
    Cache,
    Draft,
    Spans,
    Unit,
    UnitResult,
    stable_groups,
    write_blobs,
)
from datamodules.errors import DataError
from datamodules.images.formats import Unreadable
from datamodules.images.quality.faults import AMPLE_SIDE, flag_faults
from datamodules.images.quality.kinds import NEAR_DUPLICATE, THRESHOLDS
from datamodules.images.quality.near_duplicates import NearDuplicates
from datamodules.images.storage.build import open_store
from datamodules.images.storage.copies import identities
from datamodules.images.storage.decode import decode
from datamodules.images.storage.ingest import DecodeSettings, to_bytes
from datamodules.images.storage.store import UNREADABLE
from datamodules.loading.rows import Rows
from datamodules.preparing.report import Report
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import Numbered, SplitData, Splits
from datamodules.readers.origins import Namer
from datamodules.text.chat.formats.chat import BadChat, Picture
from datamodules.text.chat.formats.names import RowFormat
from datamodules.text.chat.formats.pictures import PictureSource
from datamodules.text.chat.pictures.listing import ChatOriginals, folder_of, key_of, list_pictures
from datamodules.text.chat.pictures.processor import Arrays, PictureProcessor, grid_positions
from datamodules.text.inputs import Found
from datamodules.text.store import TextStore

MOST_CACHED_BYTES = 32_000_000_000

_VERSION = 1
_PICTURES_IN_A_UNIT, _SHOWN_PICTURES = 32, 4
_GRIDS, _TOKEN_TYPES = "image_grid_thw", "mm_token_type_ids"
_AS_THEY_ARE = DecodeSettings(max_size=None, channels=3, value_range=None, jpeg_quality=90)


class PictureStore:
    """Pictures are numbered by their pixels, so copies share a number.

    Attributes:
        records: The image cache's record of each.
        layout: What `PictureProcessor.try_out` found, and whether pixels are "cached".
        key: Changes whenever a row's pictures could give other tokens or numbers.
    """

    def __init__(self, cache: Cache, source: str, originals: ChatOriginals, processor: Any) -> None:
        self.originals, self.processor = originals, PictureProcessor(processor)
        count = len(originals.names)
        self._images = open_store(cache, source, originals, _AS_THEY_ARE, "none")
        records = self._images.records
        readable = np.flatnonzero(records["encoding"] != UNREADABLE)
        readable = readable[np.argsort(originals.positions[readable])]
        self._identities, firsts, numbers = np.unique(
            identities(records)[readable], return_index=True, return_inverse=True
        )
        self._original_rows, self._numbers = readable[firsts], np.full(count, -1)
        self._numbers[readable] = numbers
        self.records = records[self._original_rows]
        settings = {"version": _VERSION, "processor": self.processor.fingerprint()}
        stamp = xxhash.xxh3_128_hexdigest(self._identities.data)
        entry = cache.entry("chat-pixels", source, settings, stamp, self._build)
        self._blobs, self.layout = Blobs(entry), entry.details
        self.key = [settings, stamp, xxhash.xxh3_128_hexdigest(self._numbers.data)]
        self.key.append(xxhash.xxh3_128_hexdigest(originals.keys.data))

    def find(self, source: PictureSource, namer: Namer) -> Picture:
        """A picture of one of an origin's rows. Raises `BadChat` if it cannot be used."""
        keys, key = self.originals.keys, np.uint64(key_of(source, folder_of(namer)))
        row = int(keys.searchsorted(key))
        if row == len(keys) or keys[row] != key:
            raise DataError(
                "The data's pictures changed between two readings. Leave the data alone while it "
                "is prepared, and take any random transform off the data set."
            )
        name = source if isinstance(source, str) else "its picture"
        if (number := int(self._numbers[row])) < 0:
            raise BadChat(f"{name}: {self._images.why_unreadable(row)}", "unreadable picture")
        header = self._header(number)
        if (problem := header.get("problem")) is not None:
            raise BadChat(f"{name}: the processor refuses it ({problem})", "unreadable picture")
        return Picture(number, int(self._identities[number]), self.processor.token, header["text"])

    def near_duplicate_groups(self, cache: Cache) -> np.ndarray:
        """For each picture, a number that it shares with its resized, cropped or edited copies."""
        # The search depends on the order, and that of the originals depends on the data's path.
        order = np.argsort(self.originals.positions[self._original_rows])
        rows, threshold = self._original_rows[order], THRESHOLDS[NEAR_DUPLICATE]
        return NearDuplicates.of(cache, self._images, threshold, rows).groups[np.argsort(order)]

    def _pixels(self, number: int) -> np.ndarray:
        """The whole picture, upright, as uint8 (height, width, 1 or 3)."""
        row = int(self._original_rows[number])
        try:
            pixels = decode(self.originals.read(row)).pixels
        except Unreadable as reason:
            name = self.originals.names[row] or "A picture"
            raise DataError(f"{name} is now {reason}. Start again.") from None
        low, high = (float(end(self.records["range"][number])) for end in (np.min, np.max))
        return to_bytes(pixels, (low, high if high > low else low + 1))

    def first_few(self, numbers: np.ndarray) -> list[np.ndarray]:
        """The pixels of as many of a chat's pictures as the report shows."""
        return [self._pixels(number) for number in numbers[:_SHOWN_PICTURES].tolist()]

    def spans(self, numbers: np.ndarray) -> list[Spans]:
        """Where in the cache `add_to` finds these pictures."""
        return self._blobs.spans(np.concatenate([2 * numbers, 2 * numbers + 1]))

    def add_to(self, batch: dict[str, Any], numbers: list[np.ndarray]) -> dict[str, Any]:
        """A batch of tokens with its pictures. `numbers` are those of each row's, in order."""
        rows = [[self._arrays(number) for number in row.tolist()] for row in numbers]
        arrays = self.processor.join(rows, self.layout["by_row"])
        for name, ids in self.layout["typed_ids"].items():
            arrays[name] = np.isin(batch["input_ids"].numpy(), ids).astype(np.int64)
        if "position_ids" in batch and self._has_grid_positions():
            positions, merged = batch["position_ids"].numpy(), self.processor.images.merge_size
            grids = arrays.get(_GRIDS, np.empty((0, 3), np.int64))[:, 1:] // merged
            arrays["position_ids"] = grid_positions(positions, arrays[_TOKEN_TYPES] == 1, grids)
        return batch | {name: torch.from_numpy(values) for name, values in arrays.items()}

    def packing_layouts(self, store: TextStore, chats: np.ndarray) -> np.ndarray | None:
        """For each chat, a number that is equal where its pictures' tokens lie at the same places.

        In Gemma 3, the tokens of a picture see each other. Its sliding layers look those tokens up
        by `position_ids`, and so always in a packed row's first chat. Under another layout, text
        would see the text after it. The result is None for models that have no such tokens.
        """
        ids = [token for some in self.layout["typed_ids"].values() for token in some]
        if not ids or self._has_grid_positions():
            return None
        numbers, layouts = {b"": 0}, np.zeros(len(chats), np.int64)
        for at in np.flatnonzero(store.table["pictures"][chats]):
            is_picture = np.isin(store.read(chats[at, None])[0], ids)
            edges = np.flatnonzero(np.diff(is_picture, prepend=False, append=False))
            layouts[at] = numbers.setdefault(edges.tobytes(), len(numbers))
        return layouts

    def _has_grid_positions(self) -> bool:
        """Whether tokens have places in their picture's grid too, as in Qwen-VL.

        Such a model is told which tokens those are. VideoLLaMA3 has grids, but is not told.
        """
        has_grids = _GRIDS in self.processor.images.model_input_names
        return has_grids and _TOKEN_TYPES in self.layout["typed_ids"]

    def flag(self, chats: Splits, thresholds: Mapping[str, float], report: Report) -> None:
        """A chat is flagged once for each kind of fault, by its worst picture."""
        count, found = len(self.records), Report()
        every = SplitData(None, Rows(count), Numbered("picture", count))
        flag_faults({"train": every}, self.records, AMPLE_SIDE, thresholds, found)
        for finding in found.findings:
            assert finding.rows is not None
            ranks = np.full(count, count)  # A finding lists its worst pictures first.
            ranks[finding.rows] = np.arange(len(finding.rows))
            for split, part in chats.items():
                numbers, owners = part.data.pictures_and_chats()
                worst = np.full(len(part.data.table), count)
                np.minimum.at(worst, owners, ranks[numbers])
                rows = part.rows.array()
                rows = rows[worst[rows] < count]
                if len(rows):
                    own, items = finding.only(worst[rows]), part.names_of(rows)
                    report.findings.append(replace(own, split=split, items=items, rows=rows))

    def _arrays(self, number: int) -> Arrays:
        """What `PictureProcessor.join` takes."""
        if not self.layout["cached"]:
            return self.processor(self._image(number)).arrays
        data, arrays = self._blobs[2 * number + 1], {}
        for name, (dtype, shape, start, stop) in self._header(number)["arrays"].items():
            values = data[start:stop].view(dtype)
            arrays[name] = (
                values.reshape(shape) if len(values) > 1 else np.broadcast_to(values, shape)
            )
        return arrays

    def _image(self, number: int) -> Any:
        from PIL import Image

        pixels = self._pixels(number)
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")

    def _header(self, number: int) -> dict[str, Any]:
        return json.loads(self._blobs[2 * number].tobytes())

    def _build(self, draft: Draft) -> dict[str, Any]:
        layout, count = self.processor.try_out(), len(self._identities)
        # One picture that is larger than most stands for all.
        large = np.argsort(self.records["original_shape"].prod(1, np.int64))[count * 3 // 4 :][:1]
        needed = count * sum(len(self._blobs_of(int(n), True)[1]) for n in large)
        cached = needed <= min(MOST_CACHED_BYTES, shutil.disk_usage(draft.folder).free // 4)
        headers: dict[bytes, bytes] = {}
        inbox = draft.inbox

        def blobs(run: slice) -> Iterator[bytes]:
            for number in range(run.start, run.stop):
                if cached:
                    yield from self._blobs_of(number, with_arrays=True)
                else:  # A picture's tokens depend on its size alone.
                    size = self.records["original_shape"][number].tobytes()
                    if size not in headers:
                        headers[size] = self._blobs_of(number, with_arrays=False)[0]
                    yield from (headers[size], b"")

        def build_unit(run: slice) -> UnitResult:
            return UnitResult({}, blobs=write_blobs(inbox, blobs(run)))

        runs = list(stable_groups(self._identities, _PICTURES_IN_A_UNIT)) or [slice(0, 0)]
        units = [Unit([cached, self._identities[run].tolist()], run) for run in runs]
        with tqdm(total=len(units), desc="Preparing pictures", delay=2, disable=None) as bar:
            draft.build_units(units, build_unit, on_result=lambda _: bar.update())
        return layout | {"cached": cached}

    def _blobs_of(self, number: int, with_arrays: bool) -> tuple[bytes, bytes]:
        """A header of JSON, and the arrays that it describes. A constant array keeps one value."""
        image = self._image(number)
        try:
            text, arrays, _ = self.processor(image)
        except ValueError as error:
            return json.dumps({"problem": str(error)[:200]}).encode(), b""
        places, pieces, end = {}, [], 0
        for name, values in arrays.items() if with_arrays else ():
            is_constant = values.dtype == bool and values.all()
            pieces.append((values.flat[:1] if is_constant else values).tobytes())
            places[name] = values.dtype.str, values.shape, end, end + len(pieces[-1])
            end += len(pieces[-1])
        return json.dumps({"text": text, "arrays": places}).encode(), b"".join(pieces)


def open_pictures(
    found: Collection[Found], rows: RowFormat, processor: Any, settings: Settings
) -> PictureStore | None:
    """Prepares the data's pictures, whose sizes decide the tokens. None if it has none."""
    source = ", ".join(split.name for split in found)
    origins = [origin for split in found for origin in split.origins]
    originals = list_pictures(settings.cache, source, origins, rows, settings.workers.num_workers)
    return PictureStore(settings.cache, source, originals, processor) if originals.names else None
