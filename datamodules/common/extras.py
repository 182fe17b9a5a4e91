"""The libraries that only some features need, and how to install them."""

import importlib
from types import ModuleType

from datamodules.errors import DataError

# The extra of pyproject.toml that brings each library.
EXTRAS = {
    "albumentations": "albumentations",
    "distributed": "dask",
    "peft": "lora",
    "pycocotools": "detection",
    "s3fs": "s3",
}


def import_extra(module: str, needed_for: str) -> ModuleType:
    """Imports a module of an optional library, or raises an error that says how to install it.

    Args:
        module: Such as "pycocotools.mask".
        needed_for: The subject of the error's first sentence, such as "Reading s3:// URLs".
    """
    library = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DataError(
            f"{needed_for} needs {library} ({error}). "
            f"Install it with: pip install 'datamodules[{EXTRAS[library]}]'"
        ) from None


def require_library_of(class_path: str) -> None:
    """Raises that error if a config names a class of an optional library that is missing."""
    library = class_path.partition(".")[0]
    if library in EXTRAS:
        import_extra(library, class_path)
