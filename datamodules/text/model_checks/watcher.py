"""Has the language models of a LightningModule checked when they get their first batch."""

from collections.abc import Mapping
from typing import Any

import lightning as L

from datamodules.text.batches import NO_LOSS, text_positions
from datamodules.text.model_checks.calls import CallChecker


def check_language_models(module: Any) -> None:
    """Has the module's Hugging Face models checked on the first batch of each stage of this run.

    A fault raises a `DataError` before the optimiser's first step.
    """
    trainer = module.trainer
    others = [callback for callback in trainer.callbacks if not isinstance(callback, ModelWatcher)]
    trainer.callbacks = [ModelWatcher(), *others]


class ModelWatcher(L.Callback):
    """Has the first batch of each stage watched. It takes itself out when the run ends."""

    def __init__(self) -> None:
        self._begun_stages: set[str] = set()
        self._finished_stages: set[str] = set()
        self._checker: CallChecker | None = None

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._start("train", module, batch)

    def on_validation_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._start("val", module, batch)

    def on_test_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._start("test", module, batch)

    def on_after_backward(self, *_: Any) -> None:
        if self._checker:
            self._checker.check_compiled_calls()

    def on_train_batch_end(self, *_: Any) -> None:
        self.on_after_backward()
        self._stop()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.on_train_batch_end()

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self.on_train_batch_end()

    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._stop()
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]

    on_exception = teardown

    def _start(self, stage: str, module: L.LightningModule, batch: Any) -> None:
        self._stop()
        is_ours = isinstance(batch, Mapping) and batch.keys() >= {"input_ids", "labels"}
        if stage in self._finished_stages or not is_ours:
            return
        # While each row has one sequence, a module that drops `position_ids` cannot be told from
        # one that unpacks the rows. So the first batch with neighbours is watched too.
        is_packed = "position_ids" in batch
        has_neighbours = is_packed and _has_neighbours(batch)
        is_first = stage not in self._begun_stages
        self._begun_stages.add(stage)
        if has_neighbours or not is_packed:
            self._finished_stages.add(stage)
        if is_first or has_neighbours:
            self._checker = CallChecker(module, batch, has_neighbours, may_probe=is_first)

    def _stop(self) -> None:
        if self._checker:
            self._checker.close()
        self._checker = None


def _has_neighbours(batch: Mapping[str, Any]) -> bool:
    """Whether a token with loss follows another sequence in its row."""
    is_after_first = (text_positions(batch["position_ids"])[..., 1:] == 0).cumsum(-1) > 0
    return bool((is_after_first & (batch["labels"][..., 1:] != NO_LOSS)).any())
