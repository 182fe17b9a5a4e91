"""Which classes a checkpoint may have the parser build. Anyone may have written the file."""

import importlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from jsonargparse import Namespace

from datamodules.common.extras import require_library_of

# Their classes transform batches, or train and log on this machine.
TRUSTED_MODULES = (
    *("augment", "albumentations", "torchvision.transforms", "torch.nn", "torch.optim"),
    *(f"lightning.pytorch.{name}" for name in ("callbacks", "strategies", "profilers")),
    *(f"lightning.pytorch.plugins.{name}" for name in ("precision", "io")),
    *(f"lightning.pytorch.loggers.{name}" for name in ("csv_logs", "tensorboard")),
    "lightning.fabric.plugins.environments",
    *("datamodules.tuning.monitor", "datamodules.loading.resume", "recipes.sharding"),
)
# A class is often named by one of these, which only pass it on.
_REEXPORTERS = ("lightning", "datamodules")


def untrusted_part(value: Any, modules: Sequence[str] = TRUSTED_MODULES) -> str | None:
    """The first class or function in an option's value that is from none of the modules."""
    if isinstance(value, Namespace):
        value = value.as_dict()
    if isinstance(value, Mapping):
        if "class_path" in value and not _is_trusted_class(str(value["class_path"]), modules):
            return str(value["class_path"])
        if value.get("trust_remote_code"):
            return "trust_remote_code"
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        return next(filter(None, (untrusted_part(item, modules) for item in value)), None)
    if callable(value) and not isinstance(value, os.PathLike):
        home = getattr(value, "__module__", None) or ""
        return None if _is_within(home, modules) else f"{home}.{getattr(value, '__name__', value)}"
    return None


def _is_trusted_class(path: str, modules: Sequence[str]) -> bool:
    module, _, name = path.rpartition(".")
    if not _is_within(module, (*modules, *_REEXPORTERS)):
        return False
    require_library_of(path)
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ImportError:
        return False
    return isinstance(found, type) and _is_within(found.__module__, modules)


def _is_within(module: str, packages: Sequence[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)
