"""Trains a causal language model on preference pairs, by DPO or one of its kin."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm
from xxhash import xxh3_64_intdigest

from datamodules import PreferenceDataModule
from datamodules.cache import Draft, Entry, digest
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.run import distributed_ranks, gather_from_all_ranks
from datamodules.loading.source import Split
from datamodules.text.batches import NO_LOSS
from datamodules.text.model_checks.probing import probing
from recipes import weights
from recipes.causal_lm import CausalLM
from recipes.packed_attention import can_share_prompts, with_shared_prompts
from recipes.token_loss import Batch, Losses, sequence_numbers, split_sequences

Loss = Literal["dpo", "ipo", "hinge"]

_SPLITS: dict[str, Any] = {"fit": ("train", "val"), "validate": ("val",)}
_VERSION = 1
_SCORE = np.dtype([("chat", "u8"), ("log_probability", "f8")])
_NO_CHAT = 0


class DPO(CausalLM):
    """Every pair weighs the same. The reference is the model as it was before training.

    Args:
        model: A Hub name or a folder, also that of a saved adapter; from Python, also a model.
        beta: The higher it is, the closer the model stays to the reference.
        loss: "dpo", "ipo" (on each reply's mean over its tokens), or "hinge" as in SLiC.
        lr: The peak learning rate of AdamW. By default 1e-6, or 1e-5 with LoRA.
    """

    usual_lr, usual_lora_lr = 1e-6, 1e-5
    has_reference = True

    def __init__(
        self,
        model: Any = None,
        beta: float = 0.1,
        loss: Loss = "dpo",
        lr: float | None = None,
        **options: Any,
    ) -> None:
        options.pop("_class_path", None)  # `load_from_checkpoint` passes on all that was saved.
        super().__init__(model, lr=lr, **options)
        self.beta = checks.number("beta", beta)
        if not self.beta:
            raise DataError("beta must be above 0.")
        self.loss = checks.one_of("loss", loss, get_args(Loss))
        self._has_new_adapter = bool(options.get("lora_rank"))
        self._reference_digest = self._digest_of(self.model)
        self._scores = ReferenceScores()
        self._can_share_prompts = False
        # Dropout would be noise between the model and its reference. LoRA's own was asked for.
        for name, module in self.model.named_modules():
            if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in name:
                module.p = 0.0
            if isinstance(getattr(module, "attention_dropout", None), float):
                module.attention_dropout = 0.0
        # By the time that the reference is needed, a checkpoint may have replaced the weights.
        self._new_reference: Callable[[], DPO]
        if isinstance(model, torch.nn.Module) or self._is_from_scratch:
            self._new_reference = partial(copy.deepcopy, copy.deepcopy(self).cpu())
        else:
            self._new_reference = partial(DPO, model, **options)

    def setup(self, stage: str) -> None:
        import transformers

        super().setup(stage)
        data, trainer = self._data, self.trainer
        if not isinstance(data, PreferenceDataModule):
            raise DataError("DPO needs a PreferenceDataModule, given to the Trainer as datamodule.")
        device, precision = trainer.strategy.root_device, trainer.precision_plugin
        reference = {
            "weights": self._reference_digest,
            "added_tokens": digest(sorted(self._new_tokens["pieces"].items())),
            "precision": trainer.precision,
            "device": device.type,
            "transformers": transformers.__version__,
        }
        load_reference = cache(self._load_reference)

        def score(batch: Batch) -> Tensor:
            lm = load_reference()
            batch = lm.transfer_batch_to_device(batch, device, 0)
            with probing(lm.model), precision.forward_context():
                return _log_probabilities(lm.losses(batch), batch)[0]

        self._scores = ReferenceScores()
        for split in _SPLITS.get(stage, (stage,)):
            if split in data.parts:
                self._scores.load(data, split, reference, score)

    def _load_reference(self) -> "DPO":
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices):
            lm = self._new_reference()
        if self._digest_of(lm.model) != self._reference_digest:
            raise DataError("The model's files have changed since it was loaded. Start again.")
        lm.add_tokens(self._new_tokens)
        self.trainer.precision_plugin.convert_module(lm)
        return lm.to(self.trainer.strategy.root_device)

    def _digest_of(self, model: Any) -> str:
        """Of the weights and the config. A new adapter is random, but changes no output yet."""
        state = model.state_dict()
        tensors = (x for n, x in state.items() if not (self._has_new_adapter and ".lora_" in n))
        settings = {k: v for k, v in model.config.to_dict().items() if not k.startswith("_")}
        return digest([weights.digest_of(tensors), repr(sorted(settings.items()))])

    def _prepare_for_packing(self) -> None:
        super()._prepare_for_packing()
        self._can_share_prompts = can_share_prompts(self.model)

    def losses(self, batch: Batch, with_accuracy: bool = False) -> Losses:
        """On a CPU, the prompt of a packed pair goes through the model once for both replies."""
        may_share = "position_ids" in batch and batch["input_ids"].is_cpu
        if may_share and self._packed_arguments is None and not self._shards:
            self._prepare_for_packing()
        if not (may_share and self._can_share_prompts):
            return super().losses(batch, with_accuracy)
        shorter, kept = with_shared_prompts(batch)
        losses = super().losses(shorter, with_accuracy)
        return losses._replace(places=kept[losses.places])

    def _rewards(self, batch: Batch) -> tuple[Tensor, Tensor, Losses]:
        """For the chosen chats and the rejected ones, their rewards and their tokens with loss."""
        losses = self.losses(batch)
        own, counts = _log_probabilities(losses, batch)
        rewards = self.beta * (own - self._scores.of(batch).to(own.dtype).to(own.device))
        return rewards.float().view(2, -1), counts.view(2, -1), losses

    def summed_metrics(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor | int, Losses]:
        rewards, counts, losses = self._rewards(batch)
        margins, is_real = rewards[0] - rewards[1], counts[0] > 0
        if self.loss == "ipo":
            means = rewards / self.beta / counts.clamp(min=1)
            pair_losses = (means[0] - means[1] - 1 / (2 * self.beta)) ** 2
        elif self.loss == "hinge":
            pair_losses = F.relu(1 - margins)
        else:
            pair_losses = -F.logsigmoid(margins)
        sums = {
            "loss": (pair_losses * is_real).sum(),
            "accuracy": (margins > 0).sum(),
            "margin": margins.sum(),
            "chosen_reward": rewards[0].sum(),
        }
        return sums, is_real.sum(), losses

    def _sampled_sequences(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        chats = split_sequences(batch)
        return chats[: len(chats) // 2]

    def _scores_to_predict(self, batch: Batch) -> dict[str, Tensor]:
        chosen, rejected = self._rewards(batch)[0]
        return {"chosen_reward": chosen, "rejected_reward": rejected}


def _log_probabilities(losses: Losses, batch: Batch) -> tuple[Tensor, Tensor]:
    """For each chat, the sum over its tokens with loss, and their number."""
    numbers = sequence_numbers(batch)
    chats, count = numbers[losses.places], int(numbers[-1]) + 1
    # The loss is a small difference of large sums. Apple's GPUs have no float64.
    tokens = losses.tokens if chats.device.type == "mps" else losses.tokens.double()
    sums = tokens.new_zeros(count).index_add(0, chats, tokens)
    return -sums, torch.bincount(chats, minlength=count)


class _NotCached(Exception):
    pass


class ReferenceScores:
    """For each chat of some splits, the reference's log-probability of its tokens with loss.

    A cache entry is keyed by the reference's weights, its config and the precision. Within it, a
    chat is found by a hash of its tokens and labels. So no value can be taken for another's.
    """

    def __init__(self) -> None:
        self._scores = np.zeros(1, _SCORE)  # Fillers have no tokens with loss.
        self._chats = self._scores["chat"].copy()

    def load(
        self,
        data: PreferenceDataModule,
        split: Split,
        reference: Mapping[str, Any],
        score: Callable[[Batch], Tensor],
    ) -> None:
        """Adds a split's scores. Every rank must call it, and does its share of any that are new.

        Args:
            data: Its cache keeps them.
            split: Whose pairs to score.
            reference: All that tells this reference from another.
            score: Gives the log-probability of each chat in a batch.
        """
        part = data.prepared.split(split)
        source = f"{part.data.folder.parent} ({split})"
        settings = {"version": _VERSION, **reference}
        stamp = [part.data.folder.name, part.rows.digest()]

        def open_entry(scores: np.ndarray | None) -> Entry:
            def build(draft: Draft) -> dict[str, Any]:
                if scores is None:
                    raise _NotCached
                np.save(draft.folder / "scores.npy", scores)
                return {}

            return data.checked_settings.cache.entry("reference", source, settings, stamp, build)

        entry = None
        with suppress(_NotCached):
            entry = open_entry(None)
        is_everywhere = all(gather_from_all_ranks(entry is not None))
        if entry is None or not is_everywhere:
            rank, world_size = distributed_ranks()
            batches = data.each_pair_once(split, rank, world_size)
            count = -(-len(part.rows) // (world_size * data.batch_size))
            shown = tqdm(batches, f"Reference, {split}", count, delay=2, disable=rank > 0 or None)
            own = _scored(shown, score)
            entry = open_entry(np.concatenate(gather_from_all_ranks(own)))
        scores = np.concatenate([self._scores, np.load(entry.folder / "scores.npy")])
        self._chats, firsts = np.unique(scores["chat"], return_index=True)
        self._scores = scores[firsts]

    def of(self, batch: Batch) -> Tensor:
        """The score of each chat in the batch, as float64 on the CPU."""
        chats = _hashes(batch)
        places = self._chats.searchsorted(chats).clip(max=len(self._chats) - 1)
        if (self._chats[places] != chats).any():
            raise DataError(
                "The reference has not scored this batch. Give the Trainer a PreferenceDataModule "
                "and not its loaders, and do not change the data or the batches during a run."
            )
        return torch.from_numpy(self._scores["log_probability"][places])


def _scored(batches: Iterable[Batch], score: Callable[[Batch], Tensor]) -> np.ndarray:
    found = [np.empty(0, _SCORE)]
    for batch in batches:
        chats = _hashes(batch)
        found.append(np.empty(len(chats), _SCORE))
        found[-1]["chat"], found[-1]["log_probability"] = chats, score(batch).cpu().numpy()
    return np.concatenate(found)


def _hashes(batch: Batch) -> np.ndarray:
    hashes = []
    for ids, labels in split_sequences(batch):
        both = np.stack([ids.numpy(), labels.numpy()])
        hashes.append(xxh3_64_intdigest(both.data) if (both[1] != NO_LOSS).any() else _NO_CHAT)
    return np.array(hashes, np.uint64)
