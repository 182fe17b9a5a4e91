"""Recognises folders whose targets are not their names: masks, boxes, captions or a label file."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence

from datamodules.common.names import split_named
from datamodules.errors import DataError
from datamodules.images.formats import suffix_of
from datamodules.images.listing.image_files import NOT_AN_IMAGE, ImageFiles
from datamodules.images.listing.matching import stem_of
from datamodules.sources.files import File, unless_unreadable
from datamodules.targets.tasks import NEEDS, OtherTask, other_task_error

MASK_WORD = (
    r"masks?|labels?|annot(?:ations?)?|anns?|gts?|ground[ _-]?truths?|trimaps?|mattes?"
    r"|segs?|segmentations?|segmaps?"
)
IMAGE_WORD = r"images?|imgs?|jpegimages|photos?|pictures?|frames?|inputs?|originals?|rgb|raw|sat"
MASK_FOLDER = re.compile(
    rf"(?<![a-z])(?:(?:train|val|test)?(?:{MASK_WORD})|gtfine|gtcoarse|segmentation[a-z]+)(?![a-z])"
)
IMAGE_FOLDER = re.compile(rf"(?<![a-z])(?:{IMAGE_WORD}|leftimg8bit)(?![a-z])")
MASK_AFFIX = re.compile(rf"[ _.-](?:{MASK_WORD})(?:[ _-]?\d)?$|^(?:{MASK_WORD})[ _-]")
_IMAGE_AFFIX = re.compile(rf"[ _.-](?:{IMAGE_WORD})$|^(?:{IMAGE_WORD})[ _-]")

_NAMES_TO_TRY = 500
_FILES_TO_OPEN = 8
_BYTES_TO_READ = 1 << 16
_MOST_MASK_COLOURS = 32
_LARGEST_MASK_PIXELS = 1 << 24

_ANNOTATION_MARKS: dict[OtherTask, re.Pattern[str]] = {
    "detection": re.compile(
        r'<bndbox>|"(?:bbox|iscrowd|shapes|supercategory)"\s*:|\bx_?min\W+y_?min\b'
        r"|\A\d+(?:[ \t]+(?:[01]|[01]?\.\d+|\d\.?\d*e-\d+)){4,}\s*$",  # A line of YOLO.
        re.MULTILINE,
    ),
    "captioning": re.compile(r'"(?:captions?|text|sentences)"\s*:'),
}
_ANNOTATION_SUFFIXES = ("txt", "xml", "json", "jsonl", "csv", "tsv", "caption")
_OWN_PREDICTIONS = re.compile(r"path,.*\bconfidence\b")


def find_masks(found: ImageFiles) -> dict[str, str]:
    """The files that are masks of other images, each with the name of its image, or "".

    A class may well be called "mask", so it takes the images that they belong to as well.
    """
    return _masks_beside_their_images(found.images) or _masks_in_folders(found)


def mask_error(found: ImageFiles, masks: dict[str, str]) -> DataError:
    mask, image = next(iter(masks.items()))
    evidence = f"{found.root} holds {len(masks):,} masks, such as {mask}"
    return other_task_error(
        "segmentation",
        f"{evidence} for {image}" if image else evidence,
        'If the top folders really are classes, pass task="classification" or list them in '
        "classes=. Masks inside a class folder are then left out.",
    )


def unused_annotations(found: ImageFiles) -> DataError | None:
    """The error for a folder without classes, if other files in it say what its images show."""
    texts = [
        name
        for name, reason in found.skipped.items()
        if reason == NOT_AN_IMAGE and suffix_of(name) in _ANNOTATION_SUFFIXES
    ]
    if not texts:
        return None
    stems = {_bare_name(name) for name in found.images}
    sidecars = [name for name in texts if _bare_name(name.rpartition(".")[0]) in stems]
    shared = sorted(set(texts).difference(sidecars), key=lambda name: (name.count("/"), name))
    otherwise = "To train on the images alone, pass labels=False."
    for name in _sample(sidecars, _FILES_TO_OPEN):
        text = start_and_end(found.root / name)
        is_prose = suffix_of(name) in ("txt", "caption") and re.search(r"[^\W\d]{2}", text)
        if task := _task_of_text(text) or ("captioning" if is_prose else None):
            evidence = f"The images in {found.root} have annotation files, such as {name}"
            return other_task_error(task, evidence, otherwise)
    tasks: dict[OtherTask | None, str] = {}
    for name in shared[:_FILES_TO_OPEN]:
        text = start_and_end(found.root / name)
        if _lists_images(text, stems) and not _OWN_PREDICTIONS.match(text):
            tasks.setdefault(_task_of_text(text), name)
    if named := [task for task in _ANNOTATION_MARKS if task in tasks]:
        task, *others = named
        evidence = f"{tasks[task]} annotates the images in {found.root}"
        for other in others:
            otherwise = f"For {other}, as in {tasks[other]}, use {NEEDS[other]}. {otherwise}"
        return other_task_error(task, evidence, otherwise)
    if None in tasks:
        return DataError(
            f"{found.root} has no class folders, but {tasks[None]} lists its images. If it holds "
            f"their labels, pass labels={tasks[None]!r}. {otherwise}"
        )
    return None


def _sample(names: Sequence[str], count: int) -> list[str]:
    return sorted(random.Random(0).sample(names, min(count, len(names))))


def _bare_name(name: str) -> str:
    return stem_of(name.rpartition("/")[2]).lower()


def _subject(name: str) -> str:
    """What an image and its mask have in common: "7" for "img_7.jpg" and for "7_mask.png"."""
    return _IMAGE_AFFIX.sub("", MASK_AFFIX.sub("", _bare_name(name)))


def _masks_beside_their_images(names: Sequence[str]) -> dict[str, str]:
    """Such as x_mask.png beside x.png. A few such pairs among many images are chance."""

    def is_marked(name: str) -> bool:
        return bool(MASK_AFFIX.search(_bare_name(name)))

    def place(name: str) -> tuple[str, str]:
        return name.rpartition("/")[0], _subject(name)

    sample = _sample(names, _NAMES_TO_TRY)
    if 20 * sum(map(is_marked, sample)) < len(sample):
        return {}
    images = {place(name): name for name in names if not is_marked(name)}
    marked = {name: images.get(place(name), "") for name in names if is_marked(name)}
    pairs = {mask: image for mask, image in marked.items() if image}
    # The classes of "mask/mask_1.jpg" and "none/1.jpg" never meet, since their folders differ.
    return pairs if 10 * len(pairs) >= len(names) and 2 * len(pairs) >= len(marked) else {}


def _masks_in_folders(found: ImageFiles) -> dict[str, str]:
    """Such as masks/ beside images/, or train_masks/ beside train/."""
    folders = {name.rpartition("/")[0] for name in found.images}
    marked = {folder for folder in folders if MASK_FOLDER.search(folder.lower())}
    if not marked or marked == folders:
        return {}
    plain = {folder for folder in folders - marked if "mask" not in folder.lower()}
    by_folder = defaultdict(list)
    for name in found.images:
        by_folder[name.rpartition("/")[0]].append(name)
    images = {_subject(name): name for folder in sorted(plain) for name in by_folder[folder]}
    partners = {other_words(folder) for folder in plain if _is_named_for_images(folder)}
    masks: dict[str, str] = {}
    for folder in sorted(marked):
        pairs = {name: images.get(_subject(name), "") for name in by_folder[folder]}
        if other_words(folder) in partners or _show_masks(found.root, pairs):
            masks |= pairs
    return masks


def _is_named_for_images(folder: str) -> bool:
    return bool(IMAGE_FOLDER.search(folder.lower()) or split_named(folder.rpartition("/")[2]))


def other_words(folder: str) -> tuple[str, ...]:
    """The words of a folder's path that do not say whether it holds images or masks."""
    text = re.sub(r"(?<![a-z])(train|val|test)(?=annot|mask|label)", r"\1 ", folder.lower())
    return tuple(re.findall(r"[^\W_]+", IMAGE_FOLDER.sub("", MASK_FOLDER.sub("", text))))


def _show_masks(root: File, pairs: dict[str, str]) -> bool:
    """Whether most files have a namesake of their size with far more colours than they have."""
    paired = [mask for mask, image in pairs.items() if image]
    if 2 * len(paired) < len(pairs):
        return False
    for mask in _sample(paired, 3):
        mask_size, mask_is_flat = _size_and_flatness(root / mask)
        image_size, image_is_flat = _size_and_flatness(root / pairs[mask])
        if mask_size != image_size or not mask_is_flat or image_is_flat:
            return False
    return True


def _size_and_flatness(file: File) -> tuple[tuple[int, int] | None, bool]:
    from PIL import Image

    formats = ("PNG", "JPEG", "BMP", "GIF", "TIFF")
    # A damaged file can raise nearly anything. It is reported when the images are decoded.
    with (
        unless_unreadable(Exception),
        file.open() as stream,
        Image.open(stream, formats=formats) as image,
    ):
        if image.width * image.height <= _LARGEST_MASK_PIXELS:
            return image.size, image.convert("RGB").getcolors(_MOST_MASK_COLOURS) is not None
    return None, False


def start_and_end(file: File) -> str:
    """COCO's files list all images first, so only their end shows what is annotated."""
    with unless_unreadable(), file.open(decompress=False) as stream:
        start = stream.read(_BYTES_TO_READ)
        stream.seek(max(file.size() - _BYTES_TO_READ, len(start)))
        return (start + stream.read()).decode("utf-8-sig", errors="replace")
    return ""


def _task_of_text(text: str) -> OtherTask | None:
    return next((task for task, mark in _ANNOTATION_MARKS.items() if mark.search(text)), None)


def _lists_images(text: str, stems: set[str]) -> bool:
    """Whether many cells name an image. A line of credits is prose, and so is no such cell."""
    cells = re.split(r'[,;\t|"\r\n]|(?<=\.\w\w\w) (?=\S+\s*$)', text, flags=re.M)
    named = stems.intersection(_bare_name(cell.strip().replace("\\", "/")) for cell in cells)
    return 2 * len(named) >= min(len(stems), 20)
