"""Looks after a language model's weights: new tokens, shards, checkpoints and the saved folder."""

from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from datamodules.errors import DataError
from recipes import lora, weights
from recipes.checkpoints import RecipeModel
from recipes.model_folder import checked_output_folder
from recipes.new_tokens import NewTokens, tokens_for, with_tokens
from recipes.pretrained import save_model, warn_of_other_tokenizer
from recipes.sharding import FullySharded, Shards, saves_whole_checkpoints, wants_shards

CHECKPOINT_KEY = "language_model"


class CheckpointedLM(RecipeModel):
    """Holds a Hugging Face model. A subclass says how it is trained.

    Args:
        network: The model, with its LoRA adapter if it has one.
        start: The fingerprint of the weights with which the run began.
        base_fingerprint: That of the model without any adapter, if it is known.
        is_from_scratch: Whether those were random, and so cannot be loaded again.
        adapter: The saved adapter that the run began with.
        output_dir: Where `fit` saves the model.
    """

    def __init__(
        self,
        network: Any,
        start: str,
        base_fingerprint: str | None,
        is_from_scratch: bool,
        adapter: str | None,
        output_dir: str | None,
    ) -> None:
        super().__init__()
        self.model: Any = network.train()
        self.output_dir = output_dir
        self._start, self._is_from_scratch, self._adapter = start, is_from_scratch, adapter
        self._base_fingerprint = base_fingerprint
        self._first_tokens: NewTokens = {"pieces": {}, "trained": lora.trained_rows(network)}
        self._new_tokens = self._first_tokens
        self._vocabulary = lora.vocabulary_size(network)
        self._shards: Shards | None = None
        self._output_folder: Path | None = None

    @property
    def _data(self) -> Any:
        return getattr(self._trainer, "datamodule", None)

    def forward(self, **batch: Any) -> Any:
        return self.model(**batch)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._output_folder = self._checked_output_folder()
            if not self._is_from_scratch:
                warn_of_other_tokenizer(self.model, getattr(self._data, "tokenizer", None))
        if not self._shards:
            self.add_tokens(tokens_for(self.model, self._data, self._new_tokens))

    def add_tokens(self, tokens: NewTokens) -> None:
        """Gives the model embeddings for the template's markers, which LoRA then trains too."""
        self.model, self._new_tokens = with_tokens(self.model, tokens), tokens
        self._vocabulary = lora.vocabulary_size(self.model)

    def configure_model(self) -> None:
        is_wanted = self._trainer is not None and wants_shards(self.trainer)
        # `FullySharded` calls `shard` itself, once any checkpoint has said what the model trains.
        if is_wanted and not isinstance(self.trainer.strategy, FullySharded):
            self.shard()

    def shard(self) -> None:
        if not self._shards:
            self._shards = Shards(self.model, self.trainer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY] = {
            "new_tokens": self._new_tokens,
            "start": self._start if self._needs_its_start() else None,
        }
        if self._omits_frozen_weights():
            weights.drop_frozen(self, checkpoint["state_dict"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(CHECKPOINT_KEY, {})
        if saved.get("start") not in (None, self._start):
            raise DataError(
                "The checkpoint's run began with other weights than this model has, and the "
                "checkpoint does not hold them. Give the model that it began with."
            )
        if self._shards:
            # Shards cannot be filled into a checkpoint that has no frozen weights.
            self.strict_loading = not self._omits_frozen_weights()
            return
        self.add_tokens(saved.get("new_tokens", self._first_tokens))
        if saved.get("start") and "state_dict" in checkpoint:
            weights.restore_frozen(self, checkpoint["state_dict"])

    def _omits_frozen_weights(self) -> bool:
        can_be_loaded_again = lora.is_adapted(self.model) and not self._is_from_scratch
        return can_be_loaded_again and (not self._shards or saves_whole_checkpoints(self.trainer))

    def _needs_its_start(self) -> bool:
        """Whether a checkpoint is right only beside the weights with which its run began."""
        return self._omits_frozen_weights()

    def on_fit_end(self) -> None:
        folder = self._output_folder or self._checked_output_folder()
        if folder is None:
            return
        model = self._shards.whole() if self._shards else self.model
        if self.trainer.is_global_zero:
            save_model(model, self._data, folder, self._base_fingerprint)
            rank_zero_info(f"Saved the model to {folder}")

    def _checked_output_folder(self) -> Path | None:
        return checked_output_folder(self.trainer, self.model, self.output_dir, self._adapter)
