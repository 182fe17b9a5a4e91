"""Hugging Face data sets: objects, names on the Hub and saved folders."""

import re
import shutil
import sys
from typing import Any

import xxhash

from datamodules.cache import Draft, Entry
from datamodules.errors import DataError, MissingFileError, SourceError
from datamodules.sources.backends import local_cache
from datamodules.sources.files import File
from datamodules.sources.folders import list_folder

_HUB_NAME = re.compile(
    r"(?P<path>(?P<owner>\w[\w.-]*)/[\w.-]+)(:(?P<name>[\w.+=,-]*)(:(?P<split>\w[^/]*))?)?"
)
_FILE_FORMATS = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|pq|txt|bin|np[yz])")
# Only the names that `save_to_disk` gives become local paths.
_SAVED_FILE = re.compile(
    r"(\w[\w.]*/)?(data-\d+-of-\d+\.arrow|(state|dataset_info|dataset_dict)\.json)"
)
_saved_copies: dict[str, Entry] = {}  # An entry stays on the disk for as long as it is held.


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a heavy library that the user is not using."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_frame(value: Any) -> bool:
    """Whether it is a table in memory: of pandas, Polars or Arrow."""
    kinds = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"))
    return any(is_instance(value, *kind) for kind in kinds)


def is_dataset(value: Any) -> bool:
    """Whether it is a `Dataset` or a `DatasetDict`."""
    return is_instance(value, "datasets", "Dataset") or is_instance(
        value, "datasets", "DatasetDict"
    )


def is_hub_name(given: Any) -> bool:
    """Whether it looks like "owner/name[:config[:split]]", and not like a mistyped path."""
    match = _HUB_NAME.fullmatch(given) if isinstance(given, str) else None
    if not match or _FILE_FORMATS.fullmatch(File(match["path"]).format):
        return False
    return not File(match["owner"]).exists()


def is_saved_dataset(folder: File) -> bool:
    """Whether `save_to_disk` wrote the folder."""
    if not folder.is_folder():
        return False
    has_state = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_state or (folder / "dataset_dict.json").is_file()


def load_saved(folder: File) -> Any:
    """The `Dataset` or `DatasetDict` that `save_to_disk` wrote."""
    import datasets

    try:
        return datasets.load_from_disk(folder.path if folder.is_on_disk else _copy_of(folder))
    except SourceError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise DataError(f"The data set in {folder} is damaged ({error}). Save it again.") from None


def _copy_of(folder: File) -> str:
    """`datasets` maps its files, so it needs them on a disk."""
    stamps = list_folder(folder).stamps
    names = [name for name in stamps if _SAVED_FILE.fullmatch(name)]

    def build(draft: Draft) -> dict[str, Any]:
        for name in names:
            (draft.folder / name).parent.mkdir(exist_ok=True)
            with (folder / name).open() as source, (draft.folder / name).open("wb") as target:
                shutil.copyfileobj(source, target)
        return {}

    entry = local_cache(folder.access).entry("saved", folder.path, {}, stamps, build)
    _saved_copies[folder.path] = entry
    return str(entry.folder)


def load_from_hub(name: str) -> Any:
    """The `DatasetDict` of that name, or a `Dataset` if the name has a split."""
    import datasets

    match = _HUB_NAME.fullmatch(name)
    assert match is not None
    options = {key: match[key] for key in ("name", "split") if match[key]}
    try:
        return datasets.load_dataset(match["path"], **options)
    except (OSError, ValueError) as error:
        raise MissingFileError(
            f"There is no file or folder {name}, and it could not be loaded from the Hugging Face "
            f"Hub either: {error} To choose a config, a split or both, write "
            f"{match['path']}:CONFIG, {match['path']}::SPLIT or {match['path']}:CONFIG:SPLIT."
        ) from error


def dataset_identity(dataset: Any) -> str:
    """Tells a `Dataset` object from others. The library has no public name for its fingerprint."""
    return f"dataset {dataset._fingerprint}"


def dataset_stamp(dataset: Any) -> str:
    """Changes with the content. The fingerprint alone does not, since it is saved and restored."""
    digest = xxhash.xxh3_128(dataset_identity(dataset).encode())
    for cached in dataset.cache_files:
        file = File(cached["filename"])
        # A file that was deleted while it is mapped cannot change any more.
        digest.update(file.stamp().encode() if file.exists() else b"deleted")
    if not dataset.cache_files:
        for batch in dataset.data.to_batches():
            digest.update(batch.serialize())
    return digest.hexdigest()
