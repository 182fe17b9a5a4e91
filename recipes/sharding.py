"""Fully sharded data parallelism (torch's FSDP2) for language models."""

import copy
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, StrategyRegistry

from datamodules.errors import DataError
from recipes.lora import is_adapted

NAME = "fsdp2"


class FullySharded(ModelParallelStrategy):
    """Lightning's engine for FSDP2, with every device a data-parallel rank.

    Args:
        save_distributed_checkpoint: Have each rank write its own shard into a checkpoint folder,
            rather than rank 0 one ordinary file.
    """

    def __init__(self, save_distributed_checkpoint: bool = False) -> None:
        super().__init__(1, 1, save_distributed_checkpoint)
        self.saves_shards = save_distributed_checkpoint

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()

    def setup(self, trainer: L.Trainer) -> None:
        # Gathered weights that were made in inference mode could not be trained afterwards.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False
        super().setup(trainer)


StrategyRegistry.register(NAME, FullySharded, "FSDP2 over all devices", override=True)


def wants_shards(trainer: L.Trainer) -> bool:
    strategy = trainer.strategy
    if not isinstance(strategy, FSDPStrategy | ModelParallelStrategy):
        return False
    if isinstance(strategy, FSDPStrategy) or strategy.device_mesh["tensor_parallel"].size() > 1:
        raise DataError(f"CausalLM is sharded by FSDP2 over all devices: use strategy={NAME!r}.")
    if trainer.precision == "16-mixed":
        raise DataError("FSDP2 has no loss scaling: use precision='bf16-mixed' or '32-true'.")
    return True


def saves_whole_checkpoints(trainer: L.Trainer) -> bool:
    return isinstance(trainer.strategy, FullySharded) and not trainer.strategy.saves_shards


class Shards:
    """Shards a model in place, a decoder layer at a time, and can put a whole one together."""

    def __init__(self, model: Any, trainer: L.Trainer) -> None:
        from torch.distributed.fsdp import (
            MixedPrecisionPolicy,
            fully_shard,
            register_fsdp_forward_method,
        )

        self._model = model
        weightless = {
            id(p): torch.nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad)
            for p in model.parameters()
        }
        self._empty_twin = copy.deepcopy(model, weightless)
        is_mixed = trainer.precision == "bf16-mixed"
        policy = MixedPrecisionPolicy(torch.bfloat16 if is_mixed else None, torch.float32)
        mesh = trainer.strategy.device_mesh["data_parallel"]  # type: ignore[attr-defined]
        layer_types = model._no_split_modules or ()
        layers = [module for module in model.modules() if type(module).__name__ in layer_types]
        for module in [*reversed(layers), model]:  # Inner ones first.
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        if is_adapted(model):  # Its `generate` goes past its own forward pass.
            register_fsdp_forward_method(model, "generate")

    def whole(self) -> Any:
        """An ordinary model on rank 0's CPU, and None elsewhere. Every rank must call it."""
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights: dict[str, Any] = get_model_state_dict(self._model, options=options)
        if not weights:
            return None
        # Layers that share a parameter then share it in the copy too.
        filled = {
            id(p): torch.nn.Parameter(weights[name], p.requires_grad)
            for name, p in self._empty_twin.named_parameters()
        }
        model = copy.deepcopy(self._empty_twin, filled)
        model.load_state_dict(weights)
        return model
