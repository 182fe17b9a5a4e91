"""Checks how a LightningModule gives its first batch to its language models.

A model alone proves nothing. It may be a judge that never sees the batch, or the module may
unpack the rows, build a mask or compute the loss by itself. And a sound model leaks if the module
holds back `position_ids`. So each model is tried with the arguments that it really gets.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from datamodules.errors import DataError
from datamodules.text.batches import (
    NO_LOSS,
    PICTURE_KEYS,
    packing_arguments,
    text_positions,
)
from datamodules.text.model_checks.probing import (
    NO_PACKING,
    ignores_divisor,
    keeps_sequences_apart,
    leak_error,
    loss_in,
)

Arguments = dict[str, Any]  # What a model was called with, apart from what is None.

# Any other tensor, such as `seq_idx`, may be the module's own way to keep sequences apart.
_USUAL_TENSORS = frozenset(
    (
        "input_ids",
        "labels",
        "shift_labels",
        "num_items_in_batch",
        "position_ids",
        "cu_seq_lens_q",
        "cu_seq_lens_k",
        *PICTURE_KEYS,
    )
)


def check_language_models(module: Any) -> None:
    """Has the module's Hugging Face models checked on the first batch of each stage of this run.

    A fault raises a `DataError` before the optimiser's first step.
    """
    trainer = module.trainer
    others = [callback for callback in trainer.callbacks if not isinstance(callback, ModelWatcher)]
    trainer.callbacks = [ModelWatcher(), *others]


class ModelWatcher(L.Callback):
    """Has the first batch of each stage watched. It takes itself out when the run ends.

    It also corrects the logged loss. A model divides by `num_items_in_batch`, the mean number of
    tokens in a step's batches, so one batch's loss is far from its loss per token. If the module
    logs that very value in its first step, each step logs the true one under the same name.
    """

    def __init__(self) -> None:
        self._begun_stages: set[str] = set()
        self._finished_stages: set[str] = set()
        self._checker: CallChecker | None = None
        self._logged_losses: dict[str, dict[str, Any]] = {}  # By name, the arguments of `log`.

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._start("train", module, batch)

    def on_validation_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._start("val", module, batch)

    def on_test_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._start("test", module, batch)

    def on_after_backward(self, *_: Any) -> None:
        if self._checker:
            self._checker.check_compiled_calls()

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, *_: Any
    ) -> None:
        if isinstance(outputs, Mapping) and "loss" in outputs:
            # Lightning has divided what the module returned.
            loss = outputs["loss"] * trainer.accumulate_grad_batches
            if self._checker and self._checker.scaled_loss is not None:
                self._logged_losses = _logged_as(trainer, self._checker.scaled_loss, loss)
            for name, options in self._logged_losses.items():
                tokens = (batch["labels"][:, 1:] != NO_LOSS).sum().clamp(min=1)
                module.log(name, loss * batch["num_items_in_batch"] / tokens, **options)
        self.on_validation_batch_end()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.on_after_backward()
        self._stop()

    on_test_batch_end = on_validation_batch_end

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


def _logged_as(trainer: Any, loss: Tensor, returned: Tensor) -> dict[str, dict[str, Any]]:
    """The names under which this step logged the model's loss, if it also returned that loss."""

    def is_loss(value: Tensor) -> bool:
        tolerance = 2 * torch.finfo(loss.dtype).eps
        return math.isclose(float(value), float(loss), rel_tol=tolerance)

    metrics = trainer.callback_metrics if float(loss) and is_loss(returned) else {}
    return {
        name: {
            "prog_bar": name in trainer.progress_bar_metrics,
            "logger": None if name in trainer.logged_metrics else False,
            "batch_size": 1,
        }
        for name, value in list(metrics.items())
        # With on_epoch=True, the plain name stands for the epoch's mean, which is right as it is.
        if f"{name}_step" not in metrics and value.numel() == 1 and is_loss(value)
    }


def _has_neighbours(batch: Mapping[str, Any]) -> bool:
    """Whether a token with loss follows another sequence in its row."""
    is_after_first = (text_positions(batch["position_ids"])[..., 1:] == 0).cumsum(-1) > 0
    return bool((is_after_first & (batch["labels"][..., 1:] != NO_LOSS)).any())


def vocabulary_size(module: nn.Module) -> int | None:
    """The largest of the module's models, since another may be a judge with its own tokenizer."""
    configs = [model.config.get_text_config() for model in language_models(module)]
    return max((c.vocab_size for c in configs if hasattr(c, "vocab_size")), default=None)


def refuse_small_embeddings(module: nn.Module, ids: Sequence[int], tokens: Sequence[str]) -> None:
    size = vocabulary_size(module)
    if ids and size is not None and size <= max(ids):
        raise DataError(
            f"The chat template's markers {', '.join(tokens)} were added to dm.tokenizer, but the "
            f"model has only {size:,} embeddings. Call "
            "model.resize_token_embeddings(len(dm.tokenizer)), and under LoRA also train the rows "
            "dm.added_token_ids. Or pass add_tokens=False, to keep the markers as plain text."
        )


def language_models(module: nn.Module) -> list[Any]:
    """Outer ones come first: a wrapper such as peft's, the model in it, and then its backbone."""
    return [
        inner
        for inner in module.modules()
        if not isinstance(inner, L.LightningModule)
        and hasattr(inner, "get_input_embeddings")
        and hasattr(getattr(inner, "config", None), "get_text_config")
    ]


class CallChecker:
    """Hooks the models of a module that is about to get `batch`, until it is closed.

    Args:
        has_neighbours: Whether some row of the batch has several sequences.
        may_probe: Whether models may be run. Under FSDP, all ranks must do so at the same batch.

    Attributes:
        scaled_loss: What a model gave that divided by the batch's `num_items_in_batch`, if a step
            has several batches.
    """

    def __init__(
        self,
        module: L.LightningModule,
        batch: Mapping[str, Any],
        has_neighbours: bool,
        may_probe: bool,
    ) -> None:
        self._trainer, self._batch = module.trainer, dict(batch)
        self._has_neighbours, self._may_probe = has_neighbours, may_probe
        self._models = language_models(module)
        self._checked: set[nn.Module] = set()
        self._compiled_calls: dict[int, Arguments] = {}  # By the number of the model.
        self._is_closed = False
        self.scaled_loss: Tensor | None = None
        self._handles = [
            model.register_forward_pre_hook(
                partial(self._before_call, number), prepend=True, with_kwargs=True
            )
            for number, model in enumerate(self._models)
        ]

    def check_compiled_calls(self) -> None:
        """No model can be probed inside a compiled graph, so those calls are checked afterwards."""
        for number in sorted(self._compiled_calls):
            self._check(self._models[number], self._compiled_calls.pop(number))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._is_closed = True

    def _before_call(self, number: int, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._is_closed:  # A compiled graph may keep a hook that was removed.
            return
        arguments = {name: value for name, value in kwargs.items() if value is not None}
        if len(args) > 1:  # What the others mean differs from model to model.
            arguments["unnamed"] = args[1]
        if args:
            arguments["input_ids"] = args[0]
        if torch.compiler.is_compiling():
            self._compiled_calls[number] = arguments
        else:
            torch.compiler.disable(self._check)(model, arguments)

    def _check(self, model: Any, given: Arguments) -> None:
        if model in self._checked:
            return
        self._checked.update(model.modules())
        _refuse_seeing_labels(model, given)
        _refuse_other_positions(model, given)
        if "position_ids" in self._batch and self._gets_packed_rows(given):
            self._check_isolation(model, given)
        if self._may_probe and "num_items_in_batch" in self._batch and "labels" in given:
            self._check_loss(model, given)

    def _gets_packed_rows(self, given: Arguments) -> bool:
        """Whether the model gets the rows with nothing of the module's own to separate them."""
        tensors = {k: v for k, v in given.items() if isinstance(v, Tensor | Mapping)}
        mask = tensors.pop("attention_mask", None)
        if mask is not None and not (
            isinstance(mask, Tensor) and mask.ndim == 2 and mask.max() <= 1
        ):
            return False
        if "input_ids" not in tensors or not tensors.keys() <= _USUAL_TENSORS:
            return False
        rows, length = self._batch["input_ids"].shape
        # A module that shifts the labels by itself may leave out the last token.
        return given["input_ids"].shape in ((rows, length), (rows, length - 1))

    def _check_isolation(self, model: Any, given: Arguments) -> None:
        recomputes = any(getattr(m, "gradient_checkpointing", False) for m in model.modules())
        if recomputes and self._trainer.training and model.training:
            given = given | {"use_cache": False}  # As transformers itself does then.

        def as_given(positions: Tensor) -> dict[str, Any]:
            whole = packing_arguments(positions) | {"attention_mask": torch.ones_like(positions)}
            if "position_ids" in given and given["position_ids"].ndim == 3:
                whole["position_ids"] = positions.expand(len(given["position_ids"]), -1, -1)
            whole["use_cache"] = given.get("use_cache")
            return {name: value for name, value in whole.items() if name in given}

        if given.keys() & {"position_ids", "cu_seq_lens_q"}:
            if not self._may_probe or _probe(keeps_sequences_apart, model, as_given) is not False:
                return
            if not _probe(keeps_sequences_apart, model):
                raise leak_error(model)
        elif not self._has_neighbours:
            return
        raise DataError(
            f"As the module calls it, the {model.config.model_type} model does not keep packed "
            "sequences apart. Call it as model(**batch), with the batch's position_ids and "
            f"use_cache, and with no attention_mask. Or else: {NO_PACKING}"
        )

    def _check_loss(self, model: Any, given: Arguments) -> None:
        """A model's mean loss is right only if each optimiser step has one batch."""
        tokens = int((self._batch["labels"][:, 1:] != NO_LOSS).sum())
        is_uneven = not math.isclose(tokens, self._batch["num_items_in_batch"], rel_tol=1e-3)
        has_several = self._trainer.accumulate_grad_batches * self._trainer.world_size > 1
        kind = model.config.model_type

        def refuse() -> None:
            raise DataError(
                f"This {kind} model ignores num_items_in_batch, so its loss gives a wrong gradient "
                "when a step has several batches. Compute the loss from the logits: sum it over "
                "the tokens, and divide by batch['num_items_in_batch']."
            )

        if "num_items_in_batch" in given and (has_several or is_uneven):
            if _probe(ignores_divisor, model):
                self._when_loss_is_used(model, refuse)
            else:
                self._handles.append(model.register_forward_hook(self._keep_loss))
        elif is_uneven:
            advice = (
                f"The {kind} model does not get the batch's num_items_in_batch, so each batch of a "
                "step weighs the same, however few tokens it has. Call it as model(**batch)."
            )
            self._when_loss_is_used(model, partial(warnings.warn, advice))

    def _keep_loss(self, _: Any, __: Any, output: Any) -> None:
        if (loss := loss_in(output)) is not None:
            self.scaled_loss = loss.detach().clone()

    def _when_loss_is_used(self, model: nn.Module, react: Callable[[], None]) -> None:
        """Reacts if the model's own loss is trained on as it is, neither replaced nor rescaled."""
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        scale = scaler.get_scale() if scaler else 1.0
        plain_gradient = scale / self._trainer.accumulate_grad_batches

        def on_gradient(gradient: Tensor) -> None:
            tolerance = max(1e-5, torch.finfo(gradient.dtype).eps)
            if math.isclose(float(gradient), plain_gradient, rel_tol=tolerance):
                react()

        def after_call(_: Any, __: Any, output: Any) -> None:
            if (loss := loss_in(output)) is not None and loss.requires_grad:
                loss.register_hook(on_gradient)

        self._handles.append(model.register_forward_hook(after_call))


def _refuse_seeing_labels(model: Any, given: Arguments) -> None:
    """A model that is not causal would learn to copy its labels from its input."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    config = model.config
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    is_masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_causal
    if not is_masked and not getattr(config, "is_encoder_decoder", False):
        return
    ids, labels = given.get("input_ids"), given.get("labels")
    if not (isinstance(ids, Tensor) and isinstance(labels, Tensor) and ids.shape == labels.shape):
        return
    has_loss = labels != NO_LOSS
    if has_loss.any() and ids[has_loss].equal(labels[has_loss]):
        raise DataError(
            f"These batches are for causal language models, but {config.model_type} reads its "
            "whole input at once, and so sees the tokens that it is to predict. Use a causal "
            "model, or build this model's input_ids and labels from the batch in your module."
        )


def _refuse_other_positions(model: Any, given: Arguments) -> None:
    """A processor does not say for certain whether its model places tokens in a picture's grid."""
    positions = given.get("position_ids")
    if isinstance(positions, Tensor) and "image_grid_thw" in given:
        wants_grid = any(hasattr(inner, "get_rope_index") for inner in model.modules())
        if wants_grid != (positions.ndim == 3):
            raise DataError(
                f"The {model.config.model_type} model numbers a picture's tokens in another "
                "way than packed rows do. Use packing=False (--data.packing false)."
            )


def _probe(question: Callable[..., bool], model: Any, *more: Any) -> bool | None:
    """The answer; None for a model that cannot run on made-up tokens, which proves no fault."""
    try:
        return question(model, *more)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(f"{type(model).__name__} could not be checked: {error!r}", stacklevel=2)
        return None
