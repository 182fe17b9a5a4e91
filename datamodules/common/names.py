"""The conventional names. Without an argument, only they say what a column, file or folder is for.

docs/names.md prints these tables. Case, spaces, dots, hyphens and underscores do not matter.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from datamodules.common.plain_text import some
from datamodules.errors import DataError

# If a table has several columns for one role, the earliest name counts.
COLUMNS = {
    "image": (
        *("image", "img", "path", "file_path", "image_path", "img_path", "file_name", "file"),
        *("image_name", "img_name", "image_file", "image_file_name", "image_id", "img_id", "id"),
    ),
    "label": (
        *("label", "labels", "class", "classes", "class_name", "label_name", "target", "targets"),
        *("category", "categories", "category_name", "tags", "class_id", "label_id", "category_id"),
    ),
    "mask": ("mask", "masks", "mask_path", "segmentation", "annotation", "label_map"),
    "mask values": ("mask_values",),
    "image and label": ("image_id_class_id", "image_label"),
    "run lengths": ("encoded_pixels", "rle", "rle_mask", "mask_rle"),
    "box": ("bbox", "bboxes", "box", "boxes", "bounding_box"),
    "objects": ("objects", "annotations", "annotation", "instances", "faces"),
    "object class": (
        *("class_name", "label_name", "category_name", "class", "classes", "label", "labels"),
        *("category", "categories", "name", "class_id", "label_id", "category_id", "target"),
    ),
    "crowd": ("is_crowd", "is_group_of"),
    "rotation": ("rotation", "angle"),
    "image height": ("image_height", "img_height", "height"),
    "image width": ("image_width", "img_width", "width"),
    "caption": (
        *("caption", "captions", "text", "txt", "sentence", "sentences", "sentences_raw"),
        *("prompt", "description", "comment", "alt_text"),
    ),
    "document": ("text", "content", "document", "raw_content", "body", "story", "code"),
    "split": ("split", "partition", "subset", "set", "phase", "usage"),
    "group": (
        *("group", "group_id", "patient_id", "patient", "subject_id", "person_id", "speaker_id"),
        *("case_id", "study_id", "slide_id", "lesion_id", "video_id", "video"),
    ),
    "fold": ("fold", "kfold", "fold_id", "cv_fold"),
    "id": (
        *("id", "index", "row_id", "row_number", "row_num", "row_no", "uuid", "guid", "sample_id"),
        *("record_id", "passenger_id", "customer_id", "user_id", "unnamed: 0", "index_level_0"),
    ),
    "time": ("datetime", "timestamp", "date", "time", "ds"),
    "time parts": ("year", "month", "day", "hour", "minute", "second"),
    "dropped": ("dropped",),
    "exclude": ("exclude", "excluded", "ignore", "skip", "discard", "do_not_use"),
    "weight": ("sample_weight", "loss_weight"),
}

# The columns of a box: two for a point, and two for the opposite corner or for the size.
BOX_CORNERS = ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom")
BOX_POINTS = {
    "xywh": ("xmin ymin", "left top", "bbox_x bbox_y", "x y"),
    "cxcywh": ("cx cy", "x_center y_center", "center_x center_y"),
}
BOX_SIZES = ("w h", "bbox_width bbox_height", "box_width box_height", "width height")

SPLITS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "holdout", "heldout"),
    "predict": ("predict", "pred", "unlabeled", "unlabelled"),
}

# A split's word may stand before or after these: "train_masks", "valannot", "images_test".
FOLDERS = {
    "images": ("images", "image", "imgs", "img", "JPEGImages", "leftImg8bit"),
    "masks": (
        *("masks", "mask", "labels", "label", "annotations", "annotation", "annot", "ann", "gt"),
        *("ground_truth", "trimaps", "segmentation", "SegmentationClass", "gtFine", "anns", "xmls"),
    ),
}
# What follows an image's name in that of its mask, as in "7_mask.png".
MASK_ENDINGS = ("mask", "label", "gt", "seg", "segmentation")
# What may stand in an image's name where its mask's has one of those, as in "7_sat.jpg".
IMAGE_ENDINGS = ("image", "img", "sat", "leftImg8bit")

_SPLIT_OF_WORD = {word: split for split, words in SPLITS.items() for word in words}
# Patterns around the word: "train_images", "seg_train", "val2017" and "test-00001-of-00008".
_SPLIT_NAME = re.compile(
    rf"(?:seg|images?|imgs?|data)?({'|'.join(_SPLIT_OF_WORD)})(?:set|data|images|imgs)?"
    r"(?:\d+(?:of\d+[0-9a-f]*)?)?"
)
_ROLE_OF_WORD = {word.replace("_", "").lower(): role for role in FOLDERS for word in FOLDERS[role]}
_SPLIT_WORD = f"({'|'.join(_SPLIT_OF_WORD)})?"
_FOLDER_NAME = re.compile(rf"{_SPLIT_WORD}({'|'.join(_ROLE_OF_WORD)}){_SPLIT_WORD}")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def column_key(name: str) -> str:
    """The form in which names are compared: "Image ID" and "image_id" are one name."""
    return re.sub(r"[\s_.-]+", "", name).casefold()


def find_columns(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    """The columns that have one of `names`, in the order of the names."""
    exact = list(columns)
    by_key = {column_key(column): column for column in reversed(exact)}
    matches = (name if name in exact else by_key.get(column_key(name)) for name in names)
    return list(dict.fromkeys(filter(None, matches)))


def find_column(columns: Iterable[str], names: Iterable[str]) -> str | None:
    """The column that has the earliest of `names`."""
    return next(iter(find_columns(columns, names)), None)


def require_column(columns: Iterable[str], name: str, argument: str, where: str) -> str:
    """The column that the user named with `argument`."""
    columns = list(columns)
    if column := find_column(columns, [name]):
        return column
    raise DataError(f"{argument}={name!r}, but the columns of {where} are {some(columns, 30)}.")


def split_named(name: str) -> str | None:
    """The split that a whole name or cell stands for, as "Valid" and "test2017" do."""
    match = _SPLIT_NAME.fullmatch(column_key(name))
    return _SPLIT_OF_WORD[match[1]] if match else None


@lru_cache(maxsize=4096)
def role_of_folder(name: str) -> str | None:
    """The key of `FOLDERS` that a folder is named for."""
    match = _FOLDER_NAME.fullmatch(column_key(name))
    return _ROLE_OF_WORD[match[2]] if match else None


@lru_cache(maxsize=4096)
def split_of_folder(name: str) -> str | None:
    """The split that a folder is named for, as "val" and "train_masks" are."""
    match = _FOLDER_NAME.fullmatch(column_key(name))
    return _SPLIT_OF_WORD.get(match[1] or match[3]) if match else split_named(name)


def splits_of_paths(paths: Sequence[str]) -> list[str | None]:
    """The split of each relative path, or None if its name gives none.

    A path has a split if the file or one of its folders is named for one. A word inside a longer
    name counts only in a set of names that differ in that word, one of which says "train". So
    "x_test.csv" is a test file beside "x_train.csv", but "web_dev.jsonl" is never one by itself.
    """
    marked = [_without_split_word(path) for path in paths]
    with_training = {rest for split, rest in marked if split == "train"}
    return [
        _split_of_parts(path) or (split if rest in with_training else None)
        for path, (split, rest) in zip(paths, marked, strict=True)
    ]


def splits_of_siblings(names: Sequence[str]) -> dict[str, str]:
    """The splits of names such as "cars_train" and "cars_test", which count only together."""
    marked = {name: _without_split_word(name) for name in names}
    with_training = {rest for split, rest in marked.values() if split == "train"}
    complete = with_training & {rest for split, rest in marked.values() if split != "train"}
    return {name: split for name, (split, rest) in marked.items() if split and rest in complete}


def _split_of_parts(path: str) -> str | None:
    splits = (split_named(part.partition(".")[0]) for part in path.split("/"))
    return next(filter(None, splits), None)


def _without_split_word(path: str) -> tuple[str | None, tuple[str, ...]]:
    """The split of the path's last such word, and its other words. Numbers do not count."""
    words = [word.lower() for word in _WORD.findall(path)]
    for position in reversed(range(len(words))):
        if split := _SPLIT_OF_WORD.get(words[position]):
            return split, (*words[:position], "", *words[position + 1 :])
    return None, ()
