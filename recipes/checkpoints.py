"""Reads checkpoints as data. Anyone may have written one, so it never chooses what code runs."""

import glob
import importlib
import inspect
import io
import os
import pickle
import re
import types
import typing
from collections import abc
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from pathlib import Path
from typing import Any

import fsspec
import torch
import yaml
from jsonargparse import get_loader

from datamodules.base import BaseDataModule
from datamodules.common.extras import require_library_of
from datamodules.errors import DataError, MissingFileError

# Under this key, a checkpoint has the record of its run.
RUN_KEY = "datamodules_run"
# In the folder of a sharded checkpoint, this file has all but the weights and the optimiser.
PLAIN_PART = "meta.pt"

# A checkpoint may name the classes of these. They transform batches, or train and log locally.
_ALLOWED_PACKAGES = (
    *("augment", "albumentations", "torchvision.transforms", "torch.nn", "torch.optim"),
    *(f"lightning.pytorch.{name}" for name in ("callbacks", "strategies", "profilers")),
    *(f"lightning.pytorch.plugins.{name}" for name in ("precision", "io")),
    *(f"lightning.pytorch.loggers.{name}" for name in ("csv_logs", "tensorboard")),
    "lightning.fabric.plugins.environments",
    *("datamodules.tuning.monitor", "datamodules.loading.resume", "recipes.sharding"),
)
# Those classes are often named through these modules, which also hold others.
_REEXPORTING_MODULES = (
    *("lightning", "lightning.pytorch", "lightning.pytorch.loggers", "lightning.pytorch.plugins"),
    *("datamodules", "datamodules.tuning"),
)
_PLAIN_TYPES = (str, int, float, type(None), os.PathLike, Enum, timedelta)
# Text that names neither a class nor a module, such as "ddp" or "BILINEAR".
_WORD = re.compile(r"[a-z0-9_:-]*|[A-Z0-9_]+")
_SHARD_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(n for n, value in vars(torch).items() if isinstance(value, torch.dtype))),
    **dict.fromkeys(("pathlib", "pathlib._local"), ("PosixPath", "WindowsPath")),
}


class Checkpoint:
    """The plain values in a checkpoint. A local one's tensors stay on disk until they are read.

    Args:
        path: A file, a URL, or the folder of a sharded checkpoint.
        argument: The option that named it.

    Attributes:
        classes: Under "model" the model's import path, if the command line started the run. Under
            "data" the name of the DataModule's class, if it is one of this package's sort.
        config: The options of the run, if the command line started it.
        config_files: The files that the run was given, and the one that it wrote.
    """

    def __init__(self, path: str | Path, argument: str = "ckpt_path") -> None:
        self.location, self.argument = os.path.expanduser(path), argument
        self.path = Path(self.location)
        self.content = content = _load(self.location, argument)
        self.model_arguments = _named_values(content.get("hyper_parameters"))
        self.classes = {"model": str(self.model_arguments.pop("_class_path", "")), "data": ""}
        self.model_arguments.pop("_instantiator", None)
        self.data_state = {}
        for name, state in content.items():
            if isinstance(state, dict) and {"facts", "statistics"} <= state.keys():
                self.classes["data"], self.data_state = str(name), state
        record = _named_values(content.get(RUN_KEY))
        self.config = _named_values(record.get("config"))
        self.config_files = [Path(name) for name in record.get("config_files", [])]
        self._run_folder = Path(record["folder"]) if "folder" in record else None
        # The DataModule's own list lacks objects and long lists, which the run's options have.
        options = _named_values(self.config.get("data"))
        options = _named_values(options.get("init_args")) if "class_path" in options else options
        self.data_arguments = options | _named_values(content.get("datamodule_hyper_parameters"))
        if self.classes["data"] == "ChatSFTDataModule":
            # Version 0.1.0 added no tokens, so its weights would not fit a model that has them.
            self.data_arguments.setdefault("add_tokens", False)

    def weights(self, like: torch.nn.Module) -> dict[str, torch.Tensor]:
        """The saved tensors. Those of a sharded checkpoint must have the shapes of `like`."""
        if not self.path.is_dir():
            return dict(self.content["state_dict"])
        weights = like.state_dict()
        load_shards({"state_dict": weights}, self.path)
        return weights

    def locate_input(self, value: Any) -> Any:
        """The value, with each relative path in it made to name the run's file from here."""
        if isinstance(value, list):
            return [self.locate_input(item) for item in value]
        if isinstance(value, dict):
            return {key: self.locate_input(item) for key, item in value.items()}
        if not _is_relative(value):
            return value
        for folder in self._folders():
            if os.path.exists(folder / value) or next(glob.iglob(value, root_dir=folder), None):
                return value if folder == Path.cwd() else str(folder / value)
        return value

    def locate_output(self, value: Any) -> Any:
        folder = self._folders()[0]
        return str(folder / value) if _is_relative(value) and folder != Path.cwd() else value

    def _folders(self) -> list[Path]:
        """Where the run's relative paths may start from, the likeliest first."""
        here, own = Path.cwd(), self.path.resolve()
        folders = [here, *own.parents[:-1]]
        if self._run_folder is None or not self._run_folder.is_dir():
            return folders
        # A project that was copied with its checkpoints has its own copy of the data too.
        was_copied = own.is_relative_to(here) and not own.is_relative_to(self._run_folder)
        return [*folders, self._run_folder] if was_copied else [self._run_folder, *folders]


def newest_checkpoint(folder: Path, data_class: str) -> Checkpoint | None:
    """The latest one that a run with this DataModule left under `folder`."""
    paths = folder.glob("lightning_logs/*/checkpoints/*.ckpt")
    by_age = map(Checkpoint, sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True))
    return next((found for found in by_age if found.classes["data"] == data_class), None)


def _load(location: str, argument: str) -> dict[str, Any]:
    subject, path = f"{argument} {location}", Path(location)
    if (path / "config.json").is_file() or (path / "adapter_config.json").is_file():
        raise DataError(f"{subject} is a saved model, not a checkpoint. Give it as --model.model.")
    if path.is_dir() and not (path / PLAIN_PART).is_file():
        raise DataError(f"{subject} is a folder, but no sharded checkpoint. Name a .ckpt file.")
    if path.suffix in (".yaml", ".yml") and path.is_file():
        raise DataError(f"{subject} is a config, not a checkpoint. Give it as --config.")
    try:
        if "://" in location:
            with fsspec.open(location) as stream:
                content = torch.load(stream, "cpu", weights_only=True)
        else:
            file = path / PLAIN_PART if path.is_dir() else path
            content = torch.load(file, "cpu", weights_only=True, mmap=True)
    except FileNotFoundError:
        raise MissingFileError(f"{subject} does not exist. Check the path.") from None
    except PermissionError:
        raise
    except Exception as error:  # An unpickler can fail in nearly any way.
        if named := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
            raise DataError(
                f"{subject} holds pickled objects, such as {named[1]:.100}, which could run code. "
                "If you trust it, save the model's state_dict() and give that to --init_from."
            ) from None
        raise DataError(f"{subject} is damaged, or is not a checkpoint.") from error
    if isinstance(content, dict) and (path.is_dir() or _are_weights(content.get("state_dict"))):
        return content
    if not _are_weights(content):
        raise DataError(f"{subject} is not a checkpoint that Lightning saved.")
    if argument == "ckpt_path":
        raise DataError(f"{subject} holds only weights. Start a run from them with --init_from.")
    return {"state_dict": content}


def _are_weights(value: Any) -> bool:
    return isinstance(value, dict) and any(map(torch.is_tensor, value.values()))


def _named_values(value: Any) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else ()
    return {name: item for name, item in items if isinstance(name, str) and name.isidentifier()}


def _is_relative(value: Any) -> bool:
    if not isinstance(value, str) or not value or "://" in value or "\n" in value:
        return False
    return not os.path.isabs(os.path.expanduser(value))


# Sharded checkpoints.


def load_shards(state: dict[str, Any], folder: Path) -> None:
    """As `torch.distributed.checkpoint.load`, which would unpickle anything."""
    import torch.distributed.checkpoint as shards

    try:
        with (folder / ".metadata").open("rb") as file:
            index = _ShardIndexUnpickler(file).load()
        index.storage_meta = index.storage_meta or shards.metadata.StorageMeta()
    except Exception as error:
        raise DataError(f"{folder} is no sound sharded checkpoint: {error}") from error

    class Reader(shards.FileSystemReader):
        def read_metadata(self, *_: Any, **__: Any) -> Any:
            return index

    class Planner(shards.DefaultLoadPlanner):
        def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
            torch.save(torch.load(value, weights_only=True), checked := io.BytesIO())
            super().load_bytes(read_item, io.BytesIO(checked.getvalue()))

    try:
        shards.load(state, storage_reader=Reader(folder), planner=Planner())
    except shards.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise DataError(f"{folder} is damaged, or is of another model: {cause!s:.300}") from None


class _ShardIndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _SHARD_INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"its .metadata names {module}.{name}.")
        return super().find_class(module, name)


# Saved arguments.


def parameter_of(owner: type, name: str) -> inspect.Parameter | None:
    """A constructor's parameter, also where `**options` passes it on to a base class."""
    for base in owner.__mro__[:-1]:
        with suppress(NameError, TypeError, ValueError):
            parameters = inspect.signature(base, eval_str=True).parameters
            if name in parameters:
                return parameters[name]
            if all(other.kind != other.VAR_KEYWORD for other in parameters.values()):
                break
    return None


def code_in(owner: type, name: str, value: Any) -> str | None:
    """What the parser might import, call or load for this argument, beyond the allowed classes."""
    return _code_in(value, _resolves_text(owner, name))


def _code_in(value: Any, resolves_text: bool) -> str | None:
    if isinstance(value, str):
        return _code_in_text(value, resolves_text)
    if isinstance(value, dict):
        if "class_path" in value:
            return _code_in_class(value)
        for key, item in value.items():
            # With these, transformers runs code from a model's folder or from the Hub.
            is_hub_kernel = "_implementation" in str(key) and "/" in str(item)
            if is_hub_kernel or (key in ("trust_remote_code", "auto_map") and item):
                return key
        resolves_text = resolves_text or not value.keys().isdisjoint(("init_args", "dict_kwargs"))
        value = list(value.values())
    if isinstance(value, list | tuple):
        return next(filter(None, (_code_in(item, resolves_text) for item in value)), None)
    return None if isinstance(value, int | float | None) else type(value).__name__


def _code_in_text(text: str, resolves_text: bool) -> str | None:
    structure = None
    with suppress(yaml.YAMLError, ValueError):
        structure = get_loader("yaml")(text)  # The parser reads every value like this.
    if isinstance(structure, dict | list):
        return _code_in(structure, resolves_text)
    if isinstance(structure, str) and structure != text and (code := _code_in(structure, False)):
        return code  # It reads some values twice.
    is_word = _WORD.fullmatch(text) and not os.path.isfile(text)
    is_dtype = isinstance(vars(torch).get(text.removeprefix("torch.")), torch.dtype)
    return None if not resolves_text or is_word or is_dtype or _allowed_class(text) else text


def _code_in_class(spec: dict[str, Any]) -> str | None:
    path = str(spec["class_path"])
    groups = [value for key, value in spec.items() if key != "class_path"]
    owner = _allowed_class(path)
    if owner is None or not all(isinstance(group, dict) for group in groups):
        return path
    found = (code_in(owner, name, value) for group in groups for name, value in group.items())
    return next(filter(None, found), None)


def _allowed_class(path: str) -> type | None:
    """The name is checked before its module is imported, and the class's true home afterwards."""
    module, _, name = path.rpartition(".")
    if "__" in module or not (_is_allowed(module) or module in _REEXPORTING_MODULES):
        return None
    require_library_of(path)
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None
    return found if isinstance(found, type) and _is_allowed(found.__module__) else None


def _is_allowed(module: str) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in _ALLOWED_PACKAGES)


def _resolves_text(owner: type, name: str) -> bool:
    """Whether the parser may take text here for the name of a class, a function or a config."""
    parameter = parameter_of(owner, name)
    if parameter is None:
        return True
    hint = parameter.annotation
    if hint is parameter.empty:
        hint = Any if parameter.default is parameter.empty else type(parameter.default)
    # Where our DataModules take a path or an object, text is a path.
    choices = typing.get_args(hint) if isinstance(hint, types.UnionType) else ()
    if issubclass(owner, BaseDataModule) and (choices[:1] == (str,) or choices[:2] == (bool, str)):
        return False
    return _has_objects(hint)


def _has_objects(hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint in (Any, ..., list, tuple, dict) or origin is typing.Literal:
        return False
    if origin in (abc.Callable, type):
        return True
    if origin is typing.Annotated:
        return _has_objects(arguments[0])
    if origin:
        return any(map(_has_objects, arguments))
    return not (isinstance(hint, type) and issubclass(hint, _PLAIN_TYPES))
