"""Trains any Hugging Face causal language model, whole or with LoRA."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.text.batches import NO_LOSS, PACKING_KEYS, PICTURE_KEYS
from datamodules.text.model_checks.probing import leak_error
from recipes import lora, pretrained, weights
from recipes.checkpoints import Checkpoint, code_in
from recipes.output_folder import checked_output_folder, save_model
from recipes.packed_attention import prepare_for_packing
from recipes.pretrained import load_model, most_positions, warn_of_other_tokenizer
from recipes.sharding import Shards, check_strategy
from recipes.token_loss import Batch, Losses, batch_losses, count_tokens, split_sequences
from recipes.training import Decay, RecipeModel

_CHECKPOINT_KEY = "language_model"
_TOKENS_IN_A_SAMPLE, _TOKENS_IN_A_PREDICTION = 48, 256
_LR_FROM_SCRATCH = 6e-4
_ARCHITECTURE = ("from_config", "config", "lora_rank", "lora_alpha", "lora_targets")


class CausalLM(RecipeModel):
    """Every token with loss weighs the same, in training steps and in the reported losses.

    Args:
        model: A Hub name or a folder, also that of a saved adapter; from Python, also a model.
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
        adapter: A saved LoRA adapter to go on training, on top of `model`.
        sample_replies: How many prompts the model answers at each validation, for the log.
        max_new_tokens: The longest reply that is generated. By default 48 tokens in validation and
            256 in `predict`. With 0, nothing is generated.
        init_from: A checkpoint of a run that began with `model`. Its weights, with any adapter
            merged in, take that model's place. The command line's `--init_from` sets it.
    """

    usual_lr, usual_lora_lr = 2e-5, 2e-4
    # If so, a checkpoint is right only beside the weights with which its run began.
    has_reference = False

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
        adapter: str | None = None,
        sample_replies: int = 3,
        max_new_tokens: int | None = None,
        init_from: str | None = None,
    ) -> None:
        is_built = isinstance(model, torch.nn.Module)
        model = model if is_built or model is None else str(model)
        adapter = adapter and os.path.expanduser(adapter)
        base, saved_adapter = model, adapter
        if not is_built and not adapter and (its_base := lora.base_of_adapter(model)):
            base, saved_adapter = its_base, os.path.expanduser(model)
        if not is_built and str(base).endswith(".ckpt"):  # An adapter of such a run names it.
            base, init_from = None, base
        elif init_from and adapter:
            raise DataError("Give adapter or init_from, not both.")
        elif init_from:  # If `model` is an adapter, the earlier run has it already.
            base, saved_adapter = model, None
        is_from_scratch = (from_config or model is None) and not init_from
        if saved_adapter and (lora_rank or is_from_scratch):
            raise DataError(
                "A saved adapter has its own rank, and needs the trained model that it was made "
                "for. Name that model, and leave out lora_rank and from_config."
            )
        checks.whole_number("lora_rank", lora_rank, least=0)
        checks.one_of("dtype", dtype, ("float32", "bfloat16"))
        if not lora_rank and (lora_alpha or lora_dropout or lora_targets):
            raise DataError("lora_alpha, lora_dropout and lora_targets need a lora_rank.")
        if is_built and (from_config or config or init_from or dtype != "float32"):
            raise DataError("from_config, config, dtype and init_from need a model's name.")
        usual_lr = self.usual_lora_lr if lora_rank or saved_adapter else self.usual_lr
        usual_lr = _LR_FROM_SCRATCH if is_from_scratch else usual_lr
        super().__init__(usual_lr if lr is None else lr, weight_decay, warmup, decay)
        self.sample_replies = checks.whole_number("sample_replies", sample_replies, least=0)
        checks.optional_whole_number("max_new_tokens", max_new_tokens, least=0)
        self.max_new_tokens = max_new_tokens

        if init_from:
            network = _trained_network(Checkpoint(init_from, "init_from"), base, config, dtype)
        else:
            network = model if is_built else load_model(base, from_config, config or {}, dtype)
        if gradient_checkpointing:
            network.gradient_checkpointing_enable({"use_reentrant": False})
        self._most_positions = most_positions(network)
        is_plain = not lora.is_adapted(network)
        self._base_fingerprint = weights.fingerprint_of(network) if is_plain else None
        if saved_adapter:
            network = lora.with_saved_adapter(network, saved_adapter, self._base_fingerprint)
        self._start = weights.fingerprint_of(network)
        if lora_rank:
            alpha = lora_alpha or 2 * lora_rank
            network = lora.with_lora(network, lora_rank, alpha, lora_dropout, lora_targets)
        self.model: Any = network.train()
        self.output_dir = output_dir and str(output_dir)
        self._is_from_scratch, self._adapter = is_from_scratch, saved_adapter
        self._first_tokens: lora.NewTokens = {"pieces": {}, "trained": lora.trained_rows(network)}
        self._new_tokens = self._first_tokens
        self._vocabulary = lora.vocabulary_size(network)

        self.save_hyperparameters(ignore=["model"] if is_built else [])
        for name, value in self.hparams.items():  # A subclass's own arguments are as it got them.
            if isinstance(value, os.PathLike):
                self.hparams[name] = os.fspath(value)
        self._packed_arguments: Callable[[Tensor], Batch] | None = None
        self._cudnn_was_enabled = True
        self._shards: Shards | None = None
        self._output_folder: Path | None = None
        self._tokens_seen, self._step_started = 0, time.perf_counter()
        self._evaluation_sums: Counter[str] = Counter()

    def forward(self, **batch: Any) -> Any:
        return self.model(**batch)

    # Setting up.

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._output_folder = self._checked_output_folder()
            if not self._is_from_scratch:
                warn_of_other_tokenizer(self.model, getattr(self._data, "tokenizer", None))
        if not self._shards:
            self.add_tokens(lora.tokens_for(self.model, self._data, self._new_tokens))
        # cuDNN's attention builds a plan for each new shape, and nearly every batch has one.
        self._cudnn_was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)

    def teardown(self, stage: str) -> None:
        torch.backends.cuda.enable_cudnn_sdp(self._cudnn_was_enabled)

    def add_tokens(self, tokens: lora.NewTokens) -> None:
        """Gives the model embeddings for the template's markers, which LoRA then trains too."""
        self.model, self._new_tokens = lora.with_tokens(self.model, tokens), tokens
        self._vocabulary = lora.vocabulary_size(self.model)

    def configure_model(self) -> None:
        if self._trainer is not None:
            check_strategy(self.trainer)

    def shard(self) -> None:
        """`FullySharded` calls it, once any checkpoint has said what the model trains."""
        if not self._shards:
            # The packing check tries things that may fail, which a sharded model does not survive.
            with suppress(DataError):
                self._prepare_for_packing()
            self._shards = Shards(self.model, self.trainer)

    def _prepare_for_packing(self) -> None:
        self._packed_arguments = prepare_for_packing(self.model)

    # Saving.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_CHECKPOINT_KEY] = {
            "new_tokens": self._new_tokens,
            "start": self._start if self.has_reference or self._omits_frozen_weights() else None,
            "tokens": self._tokens_seen,
        }
        if self._omits_frozen_weights():
            for name in self._frozen_weights():
                checkpoint["state_dict"].pop(name, None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(_CHECKPOINT_KEY, {})
        if saved.get("start") not in (None, self._start):
            raise DataError(
                "The checkpoint's run began with other weights than this model has, and the "
                "checkpoint does not hold them. Give the model that it began with."
            )
        self._tokens_seen = saved.get("tokens", 0)
        if self._shards:
            # Shards cannot be filled into a checkpoint that has no frozen weights.
            self.strict_loading = not self._omits_frozen_weights()
            return
        self.add_tokens(saved.get("new_tokens", self._first_tokens))
        if saved.get("start") and "state_dict" in checkpoint:
            checkpoint["state_dict"] = self._frozen_weights() | checkpoint["state_dict"]

    def on_fit_end(self) -> None:
        if folder := self._output_folder or self._checked_output_folder():
            model = self._shards.whole() if self._shards else self.model
            if self.trainer.is_global_zero:
                save_model(model, self._data, folder, self._base_fingerprint)
                rank_zero_info(f"Saved the model to {folder}")

    def _checked_output_folder(self) -> Path | None:
        return checked_output_folder(self.trainer, self.model, self.output_dir, self._adapter)

    def _frozen_weights(self) -> dict[str, Tensor]:
        named = self.named_parameters(remove_duplicate=False)
        return {name: weight.detach() for name, weight in named if not weight.requires_grad}

    def _omits_frozen_weights(self) -> bool:
        can_be_loaded_again = lora.is_adapted(self.model) and not self._is_from_scratch
        return can_be_loaded_again and not (self._shards and self._shards.are_saved_apart)

    # Losses.

    def losses(self, batch: Batch, with_accuracy: bool = False) -> Losses:
        ids: Tensor = batch["input_ids"]
        if (highest := int(ids.max())) >= self._vocabulary:
            raise DataError(
                f"The data has token id {highest:,}, but the model has {self._vocabulary:,} "
                "tokens. Use the model's own tokenizer, or resize its embeddings."
            )
        self._refuse_overlong(batch)
        inputs = {k: v for k, v in batch.items() if k not in ("labels", "num_items_in_batch")}
        if "pixel_values" in inputs and not hasattr(self.model.config, "vision_config"):
            raise DataError(
                f"The chats have pictures, but this {self.model.config.model_type} model reads "
                "only text. Give CausalLM a model from AutoModelForImageTextToText."
            )
        # A picture's tokens may see each other, so those rows keep the model's own attention.
        is_text = inputs.keys().isdisjoint(PICTURE_KEYS)
        if is_text and "position_ids" in inputs and "attention_mask" not in inputs:
            if self._packed_arguments is None:
                if self._shards:
                    raise leak_error(self.model)
                self._prepare_for_packing()
            inputs = {name: value for name, value in inputs.items() if name not in PACKING_KEYS}
            assert self._packed_arguments is not None
            inputs = self._packed_arguments(batch["position_ids"]) | inputs
        inputs["use_cache"] = False
        return batch_losses(self.model, inputs, batch["labels"], with_accuracy)

    def summed_metrics(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor | int, Losses]:
        """The "loss" and other metrics, each summed over the batch's items, and their number."""
        losses = self.losses(batch, with_accuracy=True)
        assert losses.is_right is not None
        sums = {"loss": losses.tokens.sum(), "token_accuracy": losses.is_right.sum()}
        return sums, len(losses.tokens), losses

    def _refuse_overlong(self, batch: Batch) -> None:
        length, most = batch["input_ids"].shape[1], self._most_positions
        if most and length > most and "position_ids" in batch:
            length = int(batch["position_ids"].max()) + 1
        if most and length > most:
            raise DataError(
                f"A sequence has {length:,} tokens, but the model has {most:,} positions. "
                f"Set the data's max_length or seq_len to {most} at most."
            )

    # Training.

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        sums, count, losses = self.summed_metrics(batch)
        if self._trainer is not None:
            self._log_step(sums, count, count_tokens(batch), batch_idx)
        loss = sums["loss"] / (batch.get("num_items_in_batch") or max(int(count), 1))
        if losses.balancing is None:
            return loss
        self.log("balancing_loss", losses.balancing.detach(), batch_size=1)
        return loss + losses.balancing

    def _log_step(
        self, sums: dict[str, Tensor], count: Tensor | int, tokens: Tensor, batch_idx: int
    ) -> None:
        totals, is_whole = self._add_to_window([*sums.values(), count, tokens], batch_idx)
        for name, mean in zip(sums, totals[:-2] / totals[-2].clamp(min=1), strict=True):
            self.log(f"train_{name}", mean, prog_bar=name == "loss", batch_size=1)
        if is_whole:
            step_tokens, now = int(totals[-1]), time.perf_counter()
            self._tokens_seen += step_tokens
            self.log("tokens", float(self._tokens_seen), batch_size=1)
            self.log("tokens_per_second", step_tokens / (now - self._step_started), batch_size=1)
            self._step_started = now

    def on_train_epoch_start(self) -> None:
        self._step_started = time.perf_counter()

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        if hasattr(norm, "full_tensor"):  # Under FSDP, each rank has the norm of its shards.
            norm = norm.full_tensor()
        self.log_dict({"grad_norm": norm, "lr": optimizer.param_groups[0]["lr"]}, batch_size=1)

    def _new_optimizer(self, **options: Any) -> torch.optim.Optimizer:
        is_scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        fused = self.device.type in ("cpu", "cuda") and not is_scaled
        return super()._new_optimizer(fused=fused, **options)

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

    # Evaluating and predicting.

    def _evaluate(self, split: str, batch: Batch, batch_idx: int) -> None:
        sums, count, _ = self.summed_metrics(batch)
        self._evaluation_sums.update({n: float(v) for n, v in {**sums, "count": count}.items()})
        if batch_idx == 0 and self.sample_replies and self._trainer and self.trainer.validating:
            self._log_replies(batch)

    def predict_step(self, batch: tuple[Batch, Tensor], batch_idx: int) -> dict[str, Any]:
        """Each item's scores, and the reply that the model gives to its last prompt."""
        inputs, index = batch
        columns: dict[str, Any] = {"index": index, **self._scores_to_predict(inputs)}
        if self._generates():
            prompts = [pretrained.prompt_of(*some) for some in self._sampled_sequences(inputs)]
            columns["reply"] = self._generate(prompts, _TOKENS_IN_A_PREDICTION)
        return columns

    def _scores_to_predict(self, batch: Batch) -> dict[str, Tensor]:
        """Each row's mean loss."""
        losses, places, *_ = self.losses(batch)
        rows = places // batch["input_ids"].shape[1]
        counts = torch.bincount(rows, minlength=len(batch["input_ids"]))
        sums = losses.new_zeros(len(counts)).index_add(0, rows, losses)
        return {"loss": sums / counts.clamp(min=1), "tokens": counts}

    def _log_metrics(self, split: str) -> None:
        sums, self._evaluation_sums = self._evaluation_sums, Counter()
        self._step_started = time.perf_counter()
        if not sums:
            return
        own = torch.tensor(list(sums.values()), dtype=torch.float32, device=self.device)
        *totals, count = self.trainer.strategy.reduce(own, reduce_op="sum").tolist()
        means = {name: total / max(count, 1) for name, total in zip(sums, totals, strict=False)}
        if "token_accuracy" in means:
            means["perplexity"] = math.exp(min(means["loss"], 80))
        # The values are already those of all ranks, so averaging them changes nothing.
        self.log_dict({f"{split}_{n}": v for n, v in means.items()}, prog_bar=True, sync_dist=True)

    def _sampled_sequences(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """The ids and labels of one sequence for each of the batch's items."""
        return split_sequences(batch, one_a_row=self.trainer.predicting)

    def _log_replies(self, batch: Batch) -> None:
        if not self._generates() or not (self._shards or self.trainer.is_global_zero):
            return
        sequences = self._sampled_sequences(batch)
        with_loss = [(ids, labels) for ids, labels in sequences if (labels != NO_LOSS).any()]
        # A rank that has only fillers must still take part, if the model is sharded.
        chosen = (with_loss or sequences)[: self.sample_replies]
        prompts = [pretrained.prompt_of(*sequence) for sequence in chosen]
        replies = self._generate(prompts, _TOKENS_IN_A_SAMPLE)
        if self.trainer.is_global_zero:
            texts = [self._data.tokenizer.decode(prompt) for prompt in prompts]
            pretrained.log_replies(self.trainer, texts, replies)

    def _generates(self) -> bool:
        """Text needs a tokenizer, and prompts with pictures need more than their tokens."""
        tokenizer, processor = (getattr(self._data, n, None) for n in ("tokenizer", "processor"))
        is_text = tokenizer is not None and processor is None
        return is_text and self.max_new_tokens != 0 and hasattr(self.model, "generate")

    def _generate(self, prompts: list[Tensor], usual_tokens: int) -> list[str]:
        most_tokens = self.max_new_tokens or usual_tokens
        return pretrained.generate(self.model, self._data, prompts, most_tokens, bool(self._shards))


def _trained_network(
    checkpoint: Checkpoint, model: str | None, config: dict[str, Any] | None, dtype: str
) -> Any:
    """The model that the checkpoint's run had made, as if that run had saved it."""
    saved = checkpoint.model_arguments
    if "lora_rank" not in saved:
        raise DataError(f"init_from {checkpoint.location} is not of a language-model recipe.")
    arguments = {name: saved[name] for name in _ARCHITECTURE if name in saved}
    if code := code_in(CausalLM, "config", saved.get("config")):
        raise DataError(f"init_from {checkpoint.location} has {code:.200}, which would run code.")
    for name in ("model", "adapter", "init_from"):
        arguments[name] = checkpoint.locate_input(saved.get(name))
    arguments["model"] = model or arguments["model"]
    arguments["config"] = (saved.get("config") or {}) | (config or {})
    earlier = CausalLM(**arguments, dtype=dtype)  # type: ignore[arg-type]
    content = dict(checkpoint.content)
    earlier.on_load_checkpoint(content)
    earlier.load_state_dict(content.get("state_dict") or checkpoint.weights(earlier))
    network = earlier.model.merge_and_unload() if lora.is_adapted(earlier.model) else earlier.model
    # A new adapter is right only on these weights, so it must not name the model before them.
    network.name_or_path = str(checkpoint.path.absolute())
    return network.requires_grad_(True)
