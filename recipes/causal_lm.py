"""Trains any Hugging Face causal language model, whole or with LoRA."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.text.batches import NO_LOSS
from recipes.packing_check import not_isolated, prepare_for_packing
from recipes.pretrained import load_model, most_positions, save_model, with_lora
from recipes.schedule import Decay, with_schedule
from recipes.sharding import Shards, wants_shards
from recipes.token_loss import token_losses

Batch = dict[str, Any]


class CausalLM(L.LightningModule):
    """Every token with loss weighs the same, in training steps and in the reported losses.

    Args:
        model: A Hub name or a folder; from Python, also a model.
        from_config: Start from random weights, in that model's architecture.
        config: Settings that override the model's. With a `model_type`, they need no `model`.
        lora_rank: Train LoRA adapters of this rank. 0 trains all weights.
        lora_alpha: Their scale. By default twice the rank.
        lora_dropout: Dropout on their input.
        lora_targets: The layers that get them. By default every linear layer but the last.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory.
        dtype: That of the weights. "bfloat16" halves the memory of a model frozen under LoRA.
        lr: The peak learning rate of AdamW. By default 2e-5, 2e-4 with LoRA, 6e-4 from scratch.
        weight_decay: AdamW's decay of the weight matrices.
        warmup: The share of all steps over which the learning rate rises.
        decay: How it then falls to zero.
        output_dir: Where `fit` saves a folder for `from_pretrained`. By default "model" in the
            run's log folder, unless the Trainer's checkpointing is off.
    """

    def __init__(
        self,
        model: Any = None,
        from_config: bool = False,
        config: dict[str, Any] | None = None,
        lora_rank: int = 0,
        lora_alpha: int | None = None,
        lora_dropout: float = 0.0,
        lora_targets: list[str] | None = None,
        gradient_checkpointing: bool = False,
        dtype: Literal["float32", "bfloat16"] = "float32",
        lr: float | None = None,
        weight_decay: float = 0.0,
        warmup: float = 0.03,
        decay: Decay = "cosine",
        output_dir: str | None = None,
    ) -> None:
        super().__init__()
        is_built = isinstance(model, torch.nn.Module)
        model = model if is_built or model is None else str(model)
        output_dir = output_dir and str(output_dir)
        self.save_hyperparameters(ignore=["model"] * is_built)
        checks.whole_number("lora_rank", lora_rank, least=0)
        checks.one_of("dtype", dtype, ("float32", "bfloat16"))
        usual_lr = 6e-4 if from_config or model is None else 2e-4 if lora_rank else 2e-5
        self.lr = checks.number("lr", usual_lr if lr is None else lr)
        self.weight_decay = checks.number("weight_decay", weight_decay)
        self.warmup = checks.number("warmup", warmup, below=1)
        self.decay = checks.one_of("decay", decay, ("cosine", "linear"))
        self.output_dir = output_dir
        network = model if is_built else load_model(model, from_config, config or {}, dtype)
        if gradient_checkpointing:
            network.gradient_checkpointing_enable({"use_reentrant": False})
        self._most_positions = most_positions(network)
        if lora_rank:
            alpha = lora_alpha or 2 * lora_rank
            network = with_lora(network, lora_rank, alpha, lora_dropout, lora_targets)
        self.model: Any = network.train()
        self._vocabulary = network.get_input_embeddings().weight.shape[0]
        self._packed_arguments: Callable[[Tensor], Batch] | None = None
        self._shards: Shards | None = None
        self._cudnn_was_enabled = True
        self._summed_loss, self._num_tokens = 0.0, 0

    def setup(self, stage: str) -> None:
        # cuDNN's attention builds a plan for each new shape, and nearly every batch has one.
        self._cudnn_was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)

    def teardown(self, stage: str) -> None:
        torch.backends.cuda.enable_cudnn_sdp(self._cudnn_was_enabled)

    def configure_model(self) -> None:
        if self._trainer and not self._shards and wants_shards(self.trainer):
            # The packing check tries things that may fail, which a sharded model does not survive.
            with suppress(DataError):
                self._packed_arguments = prepare_for_packing(self.model)
            self._shards = Shards(self.model, self.trainer)

    def forward(self, **batch: Any) -> Any:
        return self.model(**batch)

    def token_losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss of each token that has one, and the row that it is in."""
        ids: Tensor = batch["input_ids"]
        labels: Tensor = batch["labels"] if "labels" in batch else _all_but_padding(batch)
        if (highest := int(ids.max())) >= self._vocabulary:
            raise DataError(
                f"The data has token id {highest:,}, but the model has {self._vocabulary:,} "
                "tokens. Use the model's own tokenizer, or resize its embeddings."
            )
        self._refuse_overlong(batch)
        inputs = {k: v for k, v in batch.items() if k not in ("labels", "num_items_in_batch")}
        if "position_ids" in inputs and "attention_mask" not in inputs:
            if self._packed_arguments is None:
                if self._shards:
                    raise not_isolated(self.model)
                self._packed_arguments = prepare_for_packing(self.model)
            inputs |= self._packed_arguments(inputs["position_ids"])
        losses, places = token_losses(self.model, inputs | {"use_cache": False}, labels)
        return losses, places // ids.shape[1]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        losses, _ = self.token_losses(batch)
        summed, count = losses.sum(), max(len(losses), 1)
        self.log("train_loss", summed.detach() / count, prog_bar=True, batch_size=count)
        return summed / batch.get("num_items_in_batch", count)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        losses, _ = self.token_losses(batch)
        self._summed_loss += float(losses.sum())
        self._num_tokens += len(losses)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_totals("val")

    def on_test_epoch_end(self) -> None:
        self._log_totals("test")

    def predict_step(self, batch: tuple[Batch, Tensor], batch_idx: int) -> dict[str, Tensor]:
        """Each row's mean loss."""
        inputs, index = batch
        losses, rows = self.token_losses(inputs)
        counts = torch.bincount(rows, minlength=len(index))
        sums = losses.new_zeros(len(index)).index_add(0, rows, losses)
        return {"index": index, "loss": sums / counts.clamp(min=1), "tokens": counts}

    def configure_optimizers(self) -> Any:
        learned = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in learned if p.ndim >= 2], "weight_decay": self.weight_decay},
            {"params": [p for p in learned if p.ndim < 2], "weight_decay": 0.0},
        ]
        is_scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        fused = self.device.type in ("cpu", "cuda") and not is_scaled
        optimizer = torch.optim.AdamW([g for g in groups if g["params"]], self.lr, fused=fused)
        return with_schedule(optimizer, self.trainer, self.warmup, self.decay)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        plugin = self.trainer.precision_plugin
        if isinstance(plugin, MixedPrecision) and plugin.scaler is None:
            # Lightning refuses to clip for fused optimisers, though without a scaler it is safe.
            algorithm: Any = gradient_clip_algorithm or "norm"
            Precision.clip_gradients(plugin, optimizer, gradient_clip_val or 0, algorithm)
        else:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_fit_end(self) -> None:
        trainer: Any = self.trainer
        if trainer.fast_dev_run or not (self.output_dir or trainer.checkpoint_callback):
            return
        folder = Path(self.output_dir or Path(trainer.log_dir or ".", "model")).expanduser()
        model = self._shards.whole() if self._shards else self.model
        if trainer.is_global_zero:
            save_model(model, trainer.datamodule, folder)
            rank_zero_info(f"Saved the model to {folder}")

    def _refuse_overlong(self, batch: Batch) -> None:
        length, most = batch["input_ids"].shape[1], self._most_positions
        if most and length > most and "position_ids" in batch:
            length = int(batch["position_ids"].max()) + 1
        if most and length > most:
            raise DataError(
                f"A sequence has {length:,} tokens, but the model has {most:,} positions. "
                f"Set the data's max_length or seq_len to {most} at most."
            )

    def _log_totals(self, split: str) -> None:
        totals = torch.tensor([self._summed_loss, self._num_tokens], dtype=torch.float32)
        self._summed_loss, self._num_tokens = 0.0, 0
        summed, count = self.trainer.strategy.reduce(
            totals.to(self.device), reduce_op="sum"
        ).tolist()
        loss = summed / max(count, 1)
        values = {f"{split}_loss": loss, f"{split}_perplexity": math.exp(min(loss, 80))}
        # The values are already those of all ranks, so averaging them changes nothing.
        self.log_dict(values, prog_bar=True, sync_dist=True)


def _all_but_padding(batch: Batch) -> Tensor:
    """Labels for a batch that has none. A packed sequence's first token cannot be predicted."""
    labels = batch["input_ids"]
    for name in batch.keys() & {"attention_mask", "position_ids"}:
        labels = labels.masked_fill(batch[name] == 0, NO_LOSS)
    return labels
