"""What a DataModule knows of its data, and when that must be prepared again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from datamodules.cache import DamagedCacheError
from datamodules.common.access import using
from datamodules.errors import MissingFileError
from datamodules.loading.source import Split
from datamodules.preparing import prepare
from datamodules.preparing.arguments import call_with
from datamodules.preparing.class_settings import ClassArguments, ClassSettings
from datamodules.preparing.credentials import separate
from datamodules.preparing.kind import Context, Kind, Prepared
from datamodules.preparing.restored import STATE_VERSION, Restored
from datamodules.preparing.settings import WORKER_ARGUMENTS, Settings
from datamodules.preparing.split_record import SPLIT_ARGUMENTS
from datamodules.sources.stored_listings import StoredListings

# Changing one of these needs new loaders, but no new preparation.
_LOADER_ARGUMENTS = ("batch_size", "drop_last", "device", "accumulate", *WORKER_ARGUMENTS)


class DataState:
    """The arguments, the kind that they make, a loaded checkpoint, and the prepared data.

    Args:
        kind_type: Makes the kind from the arguments that it names.
        arguments: Every argument of the DataModule.
        title: Heads the report.
        may_lack_data: The paths in the arguments need not exist until the data is read.
        data_arguments: Those that may name the data's files, with the main one first.

    Attributes:
        found_seed: The seed to use if neither the arguments nor a checkpoint give one.
    """

    def __init__(
        self,
        kind_type: type[Kind],
        arguments: Mapping[str, Any],
        title: str,
        may_lack_data: bool,
        data_arguments: Sequence[str] = (),
    ) -> None:
        self.kind_type, self.arguments = kind_type, dict(arguments)
        self.title, self.may_lack_data = title, may_lack_data
        self._data_arguments = data_arguments
        self.restored = Restored()
        self.found_seed: int | None = None
        self.kind: Any = self._new_kind(arguments)
        self._settings = self._checked(self.arguments, self.kind)
        self._prepared: Prepared | None = None
        self._only_predicts = self._only_evaluates = False

    @property
    def settings(self) -> Settings:
        seeds = (self.arguments["seed"], self.restored.seed, self.found_seed)
        seed = next((int(seed) for seed in seeds if seed is not None), 0)
        return self._settings if seed == self._settings.seed else replace(self._settings, seed=seed)

    @property
    def is_prepared(self) -> bool:
        return self._prepared is not None

    @property
    def prepared(self) -> Prepared:
        if self._prepared is None:
            try:
                self._prepared = self._prepare()
            except DamagedCacheError:  # The entry is now marked as damaged, so it is rebuilt.
                self.kind = self._new_kind(self.arguments)
                self._prepared = self._prepare()
        return self._prepared

    @property
    def context(self) -> Context:
        """The metadata and the checkpoint in use. Reading it prepares nothing."""
        if self._prepared is not None:
            return self._prepared
        with self.reaching():
            return prepare.resolve(self.kind, self.settings, self.restored)

    @property
    def statistics(self) -> dict[str, Any]:
        restored = prepare.restored_statistics(self.kind, self.restored)
        return restored or dict(self.prepared_for("train").statistics)

    def prepared_for(self, split: Split) -> Prepared:
        """A kind may open the predict split alone, and is opened again when another is needed."""
        if self._only_predicts and split != "predict":
            self._only_predicts = False
            if self._prepared is not None and self._prepared.only_predicts:
                self._prepared = None
        return self.prepared

    def prepare_stage(self, stage: str | None) -> Prepared:
        """The data for one of the Trainer's stages, prepared again if it has changed."""
        with self.reaching():
            has_changed = self._prepared is not None and self.kind.has_changed(self._prepared)
        if has_changed:
            self.kind, self._prepared = self._new_kind(self.arguments), None
        if stage in ("validate", "test") and self._prepared is None:
            self._only_evaluates = True
        elif stage in ("fit", None) and self._only_evaluates:
            self._only_evaluates, self._prepared = False, None
        if stage == "predict" and self._prepared is None:
            self._only_predicts = True
        return self.prepared_for("predict" if stage == "predict" else "train")

    def restore(self, restored: Restored) -> None:
        self.restored = restored
        self._carry_over()

    def use_seed(self, seed: int | None) -> None:
        """Take the seed that the ranks agreed on, in place of this rank's own."""
        if self.arguments["seed"] is None:
            self.found_seed = seed
        else:
            self.arguments["seed"] = seed
        self._carry_over()

    def assign(self, name: str, value: Any) -> None:
        """Change an argument. A wrong value changes nothing."""
        arguments = {**self.arguments, name: value}
        kind = self.kind if name in _LOADER_ARGUMENTS else self._new_kind(arguments)
        settings = self._checked(arguments, kind)
        if name in SPLIT_ARGUMENTS:  # The next fold is a new run.
            self.restored = replace(self.restored, split=None, version=STATE_VERSION)
        if kind is self.kind:  # Its cache holds what it has listed so far.
            settings = replace(settings, cache=self._settings.cache)
        else:
            self.kind, self._prepared = kind, None
        self._settings, self.arguments = settings, arguments
        self._carry_over()

    def adjust(self, name: str, value: Any, announce: Callable[[Kind, Prepared], None]) -> None:
        """Change an argument in the middle of a run, which keeps its statistics and its cache.

        `announce` gets the new kind and data before they take effect, and may refuse them.
        """
        arguments, before = {**self.arguments, name: value}, self.prepared
        kind = self._new_kind(arguments)
        self._checked(arguments, kind)
        metadata = {**self.restored.metadata, **kind.adjusted(before)}
        restored = replace(self.restored, metadata=metadata, statistics=before.statistics)
        with self.reaching():
            if prepare.resolve(kind, before.settings, restored).metadata != before.metadata:
                after = prepare.prepare(kind, before.settings, restored, self.title)
                announce(kind, after)
                self._prepared = after
        self.kind, self.arguments = kind, arguments
        self.restore(restored)

    def reaching(self) -> AbstractContextManager[None]:
        """Within it, each `File` that is made has the credentials of these arguments."""
        return using(separate(self.arguments, self._data_arguments)[1])

    def _new_kind(self, arguments: Mapping[str, Any]) -> Any:
        bare, access = separate(arguments, self._data_arguments)
        with using(access):
            return call_with(self.kind_type, bare)

    def _checked(self, arguments: dict[str, Any], kind: Kind) -> Settings:
        with using(separate(arguments, self._data_arguments)[1]):
            return self._settings_for(arguments, kind)

    def _settings_for(self, arguments: dict[str, Any], kind: Kind) -> Settings:
        classes = ClassSettings()
        if ClassArguments.declared_arguments.keys() <= arguments.keys():
            classes = call_with(ClassSettings.check, arguments)
        more = {"classes": classes, "flag_kinds": kind.flag_kinds}
        settings = call_with(Settings.check, arguments | more)
        cache, paths = settings.cache, {n: arguments.get(n) for n in self._data_arguments}
        is_chosen = bool(arguments["cache_dir"] or cache.remote)
        cache.listings = StoredListings(
            cache, type(kind).__name__, paths, is_chosen, settings.require_source
        )
        if not self.may_lack_data:
            try:
                kind.check_paths()
            except MissingFileError:
                if not cache.listings.are_recalled:
                    with cache.listings.explaining():
                        raise
        kind.check_settings(settings)
        return settings

    def _prepare(self) -> Prepared:
        with self.reaching():
            return prepare.prepare(
                self.kind,
                self.settings,
                self.restored,
                self.title,
                self._only_predicts,
                self._only_evaluates,
            )

    def _carry_over(self) -> None:
        if self._prepared is not None:
            with self.reaching():
                self._prepared = prepare.carry_over(
                    self._prepared, self.kind, self.settings, self.restored
                )
