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
from datamodules.text.batches import NO_LOSS, PACKING_KEYS
from datamodules.text.model_checks.isolation import leak_error
from recipes import output_folder
from recipes.packed_attention import prepare_for_packing
from recipes.pretrained import adapter_folder, load_model, most_positions, save_model, with_lora
from recipes.schedule import Decay, with_schedule
from recipes.sharding import Shards, wants_shards
from recipes.token_loss import Losses, batch_losses
from recipes.window_loss import WindowLoss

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
            run's log folder, unless the Trainer's checkpointing is off. It must be new,
            empty, or one that a recipe wrote.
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
        self.save_hyperparameters(ignore=["model"] if is_built else [])
        checks.whole_number("lora_rank", lora_rank, least=0)
        checks.one_of("dtype", dtype, ("float32", "bfloat16"))
        if not lora_rank and (lora_alpha or lora_dropout or lora_targets):
            raise DataError("lora_alpha, lora_dropout and lora_targets need a lora_rank.")
        if is_built and (from_config or config or dtype != "float32"):
            raise DataError("from_config, config and dtype need a model's name, not a built model.")
        if from_config or model is None:
            usual_lr = 6e-4
        elif lora_rank:
            usual_lr = 2e-4
        else:
            usual_lr = 2e-5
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
        self._train_loss = WindowLoss()
        self._output_folder: Path | None = None

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._output_folder = self._checked_output_folder()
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
        losses = self._losses(batch)
        return losses.tokens, losses.rows

    def _losses(self, batch: Batch) -> Losses:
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
                    raise leak_error(self.model)
                self._packed_arguments = prepare_for_packing(self.model)
            inputs = {name: value for name, value in inputs.items() if name not in PACKING_KEYS}
            inputs |= self._packed_arguments(batch["position_ids"])
        return batch_losses(self.model, inputs | {"use_cache": False}, labels)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        losses = self._losses(batch)
        summed, count = losses.tokens.sum(), len(losses.tokens)
        self._train_loss.log(self, batch_idx, summed, count, prog_bar=True)
        loss = summed / batch.get("num_items_in_batch", max(count, 1))
        if losses.balancing is None:
            return loss
        self.log("balancing_loss", losses.balancing.detach(), batch_size=1)
        return loss + losses.balancing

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
        folder = self._output_folder or self._checked_output_folder()
        if folder is None:
            return
        model = self._shards.whole() if self._shards else self.model
        if trainer.is_global_zero:
            save_model(model, trainer.datamodule, folder)
            rank_zero_info(f"Saved the model to {folder}")

    def _checked_output_folder(self) -> Path | None:
        """Where this fit will save the model, if anywhere. Rank 0 looks, and all ranks refuse."""
        trainer: Any = self.trainer
        if trainer.fast_dev_run or not (self.output_dir or trainer.checkpoint_callback):
            return None
        if "://" in (self.output_dir or ""):
            raise DataError(f"output_dir must be a local folder, not {self.output_dir!r}.")
        log_dir = trainer.log_dir or "."
        folder = Path(self.output_dir or Path(log_dir, "model")).expanduser()
        tokenizer = getattr(trainer.datamodule, "tokenizer", None)
        inputs = [getattr(source, "name_or_path", "") for source in (self.model, tokenizer)]
        checkpoint_folders = [getattr(c, "dirpath", None) for c in trainer.checkpoint_callbacks]
        run_folders = [log_dir, *filter(None, checkpoint_folders)]
        refusal = None
        if trainer.is_global_zero:
            try:
                for output in filter(None, (folder, adapter_folder(self.model, folder))):
                    output_folder.refuse_unsafe(output, inputs, run_folders)
            except DataError as error:
                refusal = str(error)
        if refusal := trainer.strategy.broadcast(refusal):
            raise DataError(refusal)
        return folder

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
