"""The DataModule itself: it joins a kind of data to Lightning."""

import os
import weakref
from concurrent.futures import Executor
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.cache import digest
from datamodules.cache.executors import TASKS_IN_FLIGHT, building_on
from datamodules.common import checks
from datamodules.common.outputs import existing_paths
from datamodules.errors import DataError
from datamodules.inspection import show
from datamodules.inspection.page import Page
from datamodules.loading import ranks, run
from datamodules.loading.loader import BaseLoader, Loader
from datamodules.loading.rest_of_epoch import StepShape
from datamodules.loading.resume import ExactResume, add_callbacks
from datamodules.loading.source import Split
from datamodules.preparing import run_settings, selection, summary
from datamodules.preparing.arguments import declare, in_use, record_arguments
from datamodules.preparing.credentials import OPTIONS
from datamodules.preparing.kind import Kind, Prepared
from datamodules.preparing.loaders import make_loader
from datamodules.preparing.report import Report
from datamodules.preparing.restored import TRAINING_DATA, Restored
from datamodules.preparing.run_settings import describe, plain_arguments, setting
from datamodules.preparing.settings import Settings, SharedArguments
from datamodules.preparing.split_data import Splits
from datamodules.preparing.state import DataState

if TYPE_CHECKING:
    from datamodules.tuning.search import Tuning

_STAGE_SPLITS: dict[str, tuple[Split, ...]] = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
}
_IS_LOADING_CHECKPOINT = ContextVar("is_loading_checkpoint", default=False)
_USE_LIGHTNING = (
    "Take the Trainer and the LightningModule from the `lightning` package: write "
    "`import lightning.pytorch as pl` in place of `import pytorch_lightning as pl`."
)


class BaseDataModule(SharedArguments, L.LightningDataModule):
    """A subclass names its `kind_type`, and declares its own arguments as a dataclass would.

    Every argument is also an attribute. Assigning one checks it, and applies to later loaders.
    """

    kind_type: ClassVar[type[Kind]]

    def __init_subclass__(cls, **options: Any) -> None:
        inherited = cls.declared_arguments
        super().__init_subclass__(**options)
        if "kind_type" in vars(cls):
            declare(cls, BaseDataModule.__init__)
            return
        cls.declared_arguments = inherited
        if "__init__" in vars(cls):
            cls.__init__ = record_arguments(cls.__init__)  # type: ignore[method-assign]

    def __init__(self, **arguments: Any) -> None:
        L.LightningDataModule.__init__(self)
        vars(self).update(arguments)
        self._data_state = self._new_state(_IS_LOADING_CHECKPOINT.get())
        self._data_state.found_seed = run.global_seed()
        self._fitting = self._model_checked = False
        self._last_summary = ""
        self._last_ranks: dict[str, int] = {}
        self._shard_shuffle: dict[str, str] = {}
        self._loaders: weakref.WeakSet[BaseLoader] = weakref.WeakSet()
        self._training_loader: BaseLoader | None = None
        self._next_epochs: dict[int, int] = {}
        # A user's subclass is rebuilt from its own arguments, not from those that it passes on.
        self.hparams.update(plain_arguments(vars(self).get("_own_arguments", arguments)))
        self._hparams_initial = dict(self.hparams)

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """As Lightning's. The data need not be there until it is read."""
        token = _IS_LOADING_CHECKPOINT.set(True)
        try:
            # Lightning's instantiator would import whatever class the checkpoint names.
            kwargs.setdefault("_instantiator", None)
            return super().load_from_checkpoint(*args, **kwargs)
        finally:
            _IS_LOADING_CHECKPOINT.reset(token)

    # Arguments.

    @property
    def given_arguments(self) -> dict[str, Any]:
        """Every argument, as it was given."""
        return {name: vars(self)[name] for name in self.declared_arguments}

    @property
    def checked_settings(self) -> Settings:
        """The shared arguments in their checked form."""
        return self._data_state.settings

    @in_use("seed")
    def _seed_in_use(self) -> int:
        return self._data_state.settings.seed

    @property
    def input_paths(self) -> list[Path]:
        """The files and folders that the arguments name."""
        places = (vars(self).get(name) for name in self.location_arguments)
        return [path for place in places for path in existing_paths(place)]

    def assign(self, name: str, value: Any) -> None:
        """Change an argument, as `dm.name = value` does. A wrong value changes nothing."""
        if "_data_state" not in vars(self) or value is vars(self)[name]:
            vars(self)[name] = value
            return
        trainer: Any = run.running(self.trainer)
        has_trained = self._training_loader is not None and (trainer or self._next_epochs)
        keeps_loader = trainer and not trainer.reload_dataloaders_every_n_epochs
        if has_trained and name in self._data_state.kind.adjustable:
            self._data_state.adjust(name, value, partial(self._replace_sources, name))
        # Lightning's batch size finder asks for new loaders itself.
        elif has_trained and keeps_loader and name != "batch_size":
            raise DataError(
                f"{name} cannot change now, since the Trainer would go on with the loader that it "
                "has. Give the Trainer reload_dataloaders_every_n_epochs=1."
            )
        else:
            self._data_state.assign(name, value)
        vars(self)[name] = value
        if name in self.hparams or "_own_arguments" not in vars(self):
            self.hparams.pop(name, None)
            self.hparams.update(plain_arguments({name: value}))

    def _replace_sources(self, name: str, kind: Kind, after: Prepared) -> None:
        """Make the loaders that a running Trainer holds read the adjusted data."""
        if not run.running(self.trainer):
            return
        loaders = [loader for loader in self._loaders if isinstance(loader, Loader)]
        for split in {loader.split for loader in loaders}:
            if after.split(split).describe() != self.prepared.split(split).describe():
                raise DataError(
                    f"{name} cannot change now, since the {split} data would change with it. "
                    "Either its files have changed, or drop names an issue that depends on it."
                )
        made = [make_loader(kind, loader.split, after, self._run) for loader in loaders]
        for loader, new in zip(loaders, made, strict=True):
            assert isinstance(new, Loader)
            loader.replace_source(new.source)

    # What users ask.

    @property
    def prepared(self) -> Prepared:
        """The splits, statistics and report. The data is prepared when this is first read."""
        return self._data_state.prepared

    @property
    def parts(self) -> Splits:
        """The splits in use."""
        return self.prepared.splits

    @property
    def model_metadata(self) -> dict[str, Any]:
        """What a model is built for, such as the classes. Reading it prepares nothing."""
        return dict(self._data_state.context.metadata)

    @property
    def statistics(self) -> dict[str, Any]:
        """Those of a loaded checkpoint, else those of the training split."""
        return self._data_state.statistics

    @property
    def classes(self) -> list[Any]:
        """The class names in label order: those of a loaded checkpoint, else those of the data."""
        return list(self.model_metadata.get("classes", ()))

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def class_counts(self) -> np.ndarray:
        """Training samples (or pixels, or boxes) of each class, before balancing."""
        return self._data_state.prepared_for("train").split("train").class_totals(self.num_classes)

    @property
    def class_weights(self) -> torch.Tensor:
        """Loss weights that even out whatever imbalance `balance` leaves. They average 1."""
        train = self._data_state.prepared_for("train").split("train")
        return self._data_state.settings.classes.weights(train, self.num_classes)

    @property
    def report(self) -> Report:
        """What was found, dropped and flagged. Reading it runs the checks that have waited."""
        prepared = self.prepared
        selection.run_checks(prepared.waiting)
        prepared.report.render = partial(show.findings, self._subject(prepared))
        return prepared.report

    def prepare(
        self, executor: Executor | None = None, tasks_in_flight: int = TASKS_IN_FLIGHT
    ) -> None:
        """Scan, clean and cache the data now. The result is the same wherever it is built.

        Args:
            executor: Builds the cache, such as a Dask client's `get_executor()`. Its workers must
                see the data at the same paths or URLs. By default this machine does it.
            tasks_in_flight: How many tasks the executor has at a time. Give it a few for each core.
        """
        with building_on(executor, checks.whole_number("tasks_in_flight", tasks_in_flight)):
            self._data_state.prepare_stage(None)

    def summary(self) -> str:
        """The report in short, without running the checks that have waited."""
        return summary.summary(self.prepared.report, self.prepared.waiting)

    def preview(self) -> str:
        """A few samples as text for a terminal."""
        prepared = self._data_state.prepared_for("train")
        train = prepared.splits.get("train")
        return prepared.viewer.preview(train) if train else ""

    def items(self, index: Any, split: Split = "predict") -> Any:
        """The paths or ids of samples: a list, or one for a single number.

        Args:
            index: That of a predict batch. For another split, places in its unshuffled order.
            split: The split that the samples are from.
        """
        numbers = index.cpu().numpy() if isinstance(index, torch.Tensor) else np.asarray(index)
        data = self._data_state.prepared_for(split).split(split)
        rows = numbers.reshape(-1).astype(np.int64)
        if split != "predict":
            if len(rows) and not 0 <= rows.min() <= rows.max() < len(data.rows):
                raise DataError(f"index must be from 0 to {len(data.rows) - 1} for {split}.")
            rows = self._data_state.kind.unshuffled_rows(split, self.prepared)(rows)
        found = [None if row < 0 else data.names[row] for row in rows.tolist()]
        return found if numbers.ndim else found[0]

    def inspect(self, out: str | os.PathLike | None = "report") -> Page:
        """Print the summary, and return the whole report as a page, which a notebook shows.

        Args:
            out: The folder to write report.html and issues.csv into, or None.
        """
        page_path = None if out is None else show.claim_page(out)
        self.prepare_data()
        subject = self._subject(self._data_state.prepared_for("train"))
        print(self.report)
        if preview := self.preview():
            print(f"\n{preview}")
        return show.whole_report(subject, page_path)

    def show_batch(self, split: Split = "train", count: int = 24) -> Page:
        """The first `count` samples of a batch as the model gets it, for a notebook to show."""
        return show.batch(self._subject(self._data_state.prepared_for(split)), split, count)

    def tune(
        self,
        model: L.LightningModule | None = None,
        out: str | os.PathLike | None = "tuned.yaml",
        seconds: float = 40,
        **trainer_options: Any,
    ) -> "Tuning":
        """Time worker settings, print the table, and adopt the best.

        Args:
            model: Also find the largest batch that fits it, and take the cheapest setting that
                keeps it fed rather than the fastest.
            out: Where to write the result as YAML for `datamodules --config`, or None.
            seconds: About how long to take, once the data is prepared.
            trainer_options: For the Trainer that runs the model, such as `precision`.
        """
        from datamodules.tuning.search import claim_config, tune

        path = None if out is None else claim_config(out)
        tuning = tune(self, model, seconds, trainer_options)
        print(tuning)
        if path:
            tuning.write(path, class_path=f"{type(self).__module__}.{type(self).__qualname__}")
        return tuning

    def __repr__(self) -> str:
        """The arguments that differ from their defaults. Nothing is read for it."""
        shown = self.given_arguments | {OPTIONS: None}
        described = {name: describe(value) for name, value in shown.items()}
        changed = (
            f"{name}={text:.100}"
            for name, text in described.items()
            if text != describe(self.declared_arguments[name].default)
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    __str__ = __repr__

    def __iter__(self) -> NoReturn:
        # A Trainer from `pytorch_lightning` takes this class for a loader, and ends up here.
        raise DataError(f"A DataModule is not a loader: use train_dataloader(). {_USE_LIGHTNING}")

    # Lightning's hooks.

    @property
    def trainer(self) -> L.Trainer | None:
        return vars(self).get("trainer")

    @trainer.setter
    def trainer(self, trainer: L.Trainer | None) -> None:
        if any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__):
            raise DataError(f"This Trainer is from pytorch_lightning. {_USE_LIGHTNING}")
        vars(self)["trainer"] = trainer

    def prepare_data(self) -> None:
        trainer = run.running(self.trainer)
        # A Trainer calls this on one rank of each node. In `setup`, all ranks share the work.
        if trainer is None or trainer.world_size == 1:
            self._data_state.prepare_stage(trainer.state.fn if trainer else None)

    def setup(self, stage: str | None = None) -> None:
        trainer = run.running(self.trainer)
        if stage in ("fit", None):
            self._share_seed(trainer)
            self._note_ranks(trainer)
        if trainer:
            add_callbacks(trainer, stage)
            self._fitting |= stage == "fit"
        self._model_checked, self._training_loader = False, None
        if trainer or stage in ("fit", None):
            ranks.agree(partial(self._set_up_stage, stage or "fit"), bool(trainer))
        else:  # In the user's own loop, one rank may evaluate by itself.
            self._set_up_stage(stage or "fit")
        self._announce()

    def train_dataloader(self) -> Any:
        loader = self._training_loader = self._loader("train")
        loader.count_epochs_with(self._next_epochs)
        if self.trainer and self.trainer.training and not self._fitting:
            rank_zero_warn(
                f"Call super().setup(stage) in {type(self).__name__}.setup. Without it, ranks "
                "that were seeded apart overlap, and resuming is not exact."
            )
        return loader

    def val_dataloader(self) -> Any:
        state = self._data_state
        if "val" in state.prepared_for("val").splits or "val" in state.kind.streamed:
            return self._loader("val")
        # An empty list is Lightning's way to say "none", and the summary has said why.
        return []

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        return self._loader("predict")

    def teardown(self, stage: str | None = None) -> None:
        self._training_loader = None
        for loader in list(self._loaders):
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def state_dict(self) -> dict[str, Any]:
        statistics, split = self.statistics, self._data_state.prepared_for("train").split_record
        settings, metadata = self.run_settings(), self.model_metadata
        return Restored(self.seed, settings, metadata, statistics, split).state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._data_state.restore(Restored.from_state(state_dict))

    def check_resume(self, mid_epoch: bool) -> tuple[StepShape, StepShape] | None:
        """As `run_settings.check_resume`, for the loaded checkpoint."""
        return run_settings.check_resume(self.prepared, self.run_settings(), mid_epoch)

    def run_settings(self) -> dict[str, Any]:
        """Everything that shapes the training batches, as plain values."""
        state, settings = self._data_state, {}
        for name, value in self.given_arguments.items():
            if name in self.location_arguments or name in self.machine_arguments:
                continue
            settings[name] = setting(value)
            is_default = settings[name] == setting(self.declared_arguments[name].default)
            if is_default and name in state.kind.restorable:
                settings[name] = state.restored.settings.get(name, setting(getattr(self, name)))
        settings["seed"] = self.seed
        if train := self.parts.get("train"):
            settings[TRAINING_DATA] = train.describe()
        return settings | self._shard_shuffle | self._last_ranks

    def __getstate__(self) -> dict[str, Any]:
        # Another process opens the cache for itself, rather than receive a copy of it.
        state = self._data_state
        carried = state.may_lack_data, state.restored, state.found_seed
        return vars(self) | {"_data_state": carried, "_loaders": None, "_training_loader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loaders=weakref.WeakSet())
        may_lack_data, restored, found_seed = state["_data_state"]
        self._data_state = self._new_state(may_lack_data)
        self._data_state.restored, self._data_state.found_seed = restored, found_seed

    # Setting up, and making loaders.

    def _new_state(self, may_lack_data: bool) -> DataState:
        data = [name for name in self.location_arguments if name not in self.side_arguments]
        title = type(self).__name__
        return DataState(self.kind_type, self.given_arguments, title, may_lack_data, data)

    def _set_up_stage(self, stage: str) -> dict[str, str]:
        """Prepare, check the loaders, and describe what all ranks must have in common."""
        prepared = self._data_state.prepare_stage(stage)
        for split in _STAGE_SPLITS.get(stage, ()):
            if split in prepared.splits:  # Whatever is wrong with a loader shows before step 1.
                self._check_loader(split, prepared)
        if run.distributed_ranks()[1] == 1:
            return {}
        described = {name: str(value) for name, value in self.run_settings().items()}
        described["the list of classes"] = digest(self.classes)[:8]
        if stage != "fit":
            del described["seed"]  # Ranks share one only for training.
        for split in _STAGE_SPLITS.get(stage, ("predict",)):
            if split != "train" and split in prepared.splits:
                described[f"the {split} data"] = prepared.splits[split].describe()
        return described

    def _note_ranks(self, trainer: L.Trainer | None) -> None:
        """As the run was set up. A callback may change the accumulation from epoch to epoch."""
        now = self._run()
        given = self._data_state.settings.accumulate
        if trainer and given not in (1, now.accumulate):
            raise DataError(
                f"accumulate={given} is for training without a Trainer. Leave it out, and give the "
                f"Trainer accumulate_grad_batches={given}."
            )
        if trainer or now.world_size > 1:
            self._last_ranks[run_settings.RANKS] = now.world_size
            self._last_ranks[run_settings.ACCUMULATION] = now.accumulate

    def _announce(self) -> None:
        if (text := self.summary()) != self._last_summary:
            self._last_summary = text
            summary.announce(self.prepared, self._places())

    def _share_seed(self, trainer: L.Trainer | None) -> None:
        if (given := vars(self)["seed"]) is None:
            self._data_state.use_seed(run.shared_seed(self._data_state.found_seed, trainer))
        elif trainer:
            vars(self)["seed"] = shared = run.shared_seed(given, trainer)
            self._data_state.use_seed(shared)

    def _run(self) -> run.Run:
        if trainer := run.running(self.trainer):
            return run.trainer_run(trainer)
        return run.plain_run(self._data_state.settings.device, self._data_state.settings.accumulate)

    def _loader(self, split: Split) -> Any:
        prepared = self._data_state.prepared_for(split)
        if self._last_summary and prepared.restored.settings:
            self._announce()  # A Trainer loads a checkpoint after `setup`, and it may change much.
        if prepared.may_leak and prepared.splits.get(split) is prepared.splits["val"]:
            rank_zero_warn(
                "The checkpoint may have been trained on some of these validation samples: the "
                "data or its split differs from that of its run, and it cannot tell how. Give it "
                "the data and arguments of its run, or a validation set of your own."
            )
        stream_start = begun_elsewhere = None
        if trainer := run.running(self.trainer):
            if not self._model_checked:  # Only now is the model sure to be built and in place.
                self._data_state.kind.check_model(trainer.lightning_module, prepared)
                self._model_checked = True
            if split == "train" and (callback := ExactResume.of(trainer)):
                stream_start = callback.stream_start(trainer)
                begun_elsewhere = callback.begun_elsewhere()
        loader = make_loader(self._data_state.kind, split, prepared, self._run, stream_start)
        if begun_elsewhere and isinstance(loader, Loader):
            loader.finish_epoch(*begun_elsewhere)
        self._loaders.add(loader)
        return loader

    def _check_loader(self, split: Split, prepared: Prepared) -> None:
        loader = make_loader(self._data_state.kind, split, prepared, self._run)
        assert isinstance(loader, Loader)
        plan = loader.plan(self._run())
        if split == "train":
            how = plan.order.shards and f"by shards of {plan.order.shards}"
            self._shard_shuffle = {run_settings.SHUFFLE: how} if how else {}
        if len(plan) and plan.repeats:
            note = f"{plan.repeats} training samples are repeated to even out the batches."
            prepared.report.note(note)

    def _places(self) -> dict[str, Any]:
        """The arguments that say where the data is, without credentials."""
        given = plain_arguments(self.given_arguments)
        return {name: given[name] for name in self.location_arguments if given.get(name)}

    def _subject(self, prepared: Prepared) -> show.Subject:
        return show.Subject(self._data_state.kind, prepared, self._places(), self.run_settings())
