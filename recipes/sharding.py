"""Fully sharded data parallelism (torch's FSDP2) for language models."""

import copy
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, StrategyRegistry

from datamodules.errors import DataError
from recipes.checkpoints import PLAIN_PART, load_shards
from recipes.lora import is_adapted

NAME = "fsdp2"


class FullySharded(ModelParallelStrategy):
    """Lightning's engine for FSDP2, with every device a data-parallel rank.

    A checkpoint is read before the module's `shard` is called, since it says which weights the
    model has and trains. Its tensors are loaded afterwards.

    Args:
        save_distributed_checkpoint: Have each rank write its own shard into a checkpoint folder,
            rather than rank 0 one ordinary file.
    """

    def __init__(self, save_distributed_checkpoint: bool = False) -> None:
        super().__init__(1, 1, save_distributed_checkpoint)
        self.saves_shards = save_distributed_checkpoint
        self._to_load: tuple[Path, dict[str, Any]] | None = None

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        path = Path(self.broadcast(checkpoint_path))
        file = path / PLAIN_PART if path.is_dir() else path
        checkpoint = torch.load(file, "cpu", mmap=True, weights_only=weights_only)
        self._to_load = path, checkpoint
        return checkpoint

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()

    def setup(self, trainer: L.Trainer) -> None:
        # Gathered weights that were made in inference mode could not be trained afterwards.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False
        if shard := getattr(self.lightning_module, "shard", None):
            shard()
        super().setup(trainer)
        if self._to_load:
            (path, checkpoint), self._to_load = self._to_load, None
            if path.is_dir():
                self._load_shards(path, trainer.lightning_module)
            else:
                self._load_whole(checkpoint, trainer.lightning_module)

    def _load_shards(self, folder: Path, module: L.LightningModule) -> None:
        """Lightning's own loading would unpickle whatever the folder holds."""
        from torch.distributed.checkpoint import state_dict

        state: dict[str, Any] = {"state_dict": state_dict.get_model_state_dict(module)}
        for number, optimizer in enumerate(self.optimizers):
            state[f"optimizer_{number}"] = state_dict.get_optimizer_state_dict(module, optimizer)
        load_shards(state, folder)
        module.load_state_dict(state["state_dict"], module.strict_loading)
        for number, optimizer in enumerate(self.optimizers):
            state_dict.set_optimizer_state_dict(module, optimizer, state[f"optimizer_{number}"])

    def _load_whole(self, checkpoint: dict[str, Any], module: L.LightningModule) -> None:
        """Lightning's own loading mixes up the optimiser's state if the run was not sharded."""
        from torch.distributed.checkpoint import state_dict
        from torch.distributed.tensor import DTensor, distribute_tensor

        weights = dict(checkpoint["state_dict"])
        for name, own in module.state_dict().items():
            if isinstance(own, DTensor) and name in weights:
                weights[name] = distribute_tensor(weights[name], own.device_mesh, own.placements)
        module.load_state_dict(weights, module.strict_loading)
        options = state_dict.StateDictOptions(full_state_dict=True)
        for number, optimizer in enumerate(self.optimizers):
            saved = _by_name(checkpoint["optimizer_states"][number], optimizer, module)
            state_dict.set_optimizer_state_dict(module, optimizer, saved, options=options)


def _by_name(
    saved: dict[str, Any], optimizer: torch.optim.Optimizer, module: torch.nn.Module
) -> dict[str, Any]:
    """An optimiser's state by its parameters' names, matched by their places in its groups."""
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != [len(group["params"]) for group in saved["param_groups"]]:
        raise DataError("The checkpoint's run trained other parameters than this model does.")
    name_of = {parameter: name for name, parameter in module.named_parameters()}
    names: dict[int, str] = {}
    groups = []
    for saved_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        groups.append(saved_group | {"params": [name_of[p] for p in group["params"]]})
        names |= dict(zip(saved_group["params"], groups[-1]["params"], strict=True))
    state = {names[number]: values for number, values in saved["state"].items()}
    return {"state": state, "param_groups": groups}


StrategyRegistry.register(NAME, FullySharded, "FSDP2 over all devices", override=True)


def check_strategy(trainer: L.Trainer) -> None:
    if isinstance(trainer.strategy, FullySharded):
        if trainer.precision == "16-mixed":
            raise DataError("FSDP2 has no loss scaling: use precision='bf16-mixed' or '32-true'.")
    elif isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy):
        raise DataError(f"CausalLM is sharded by FSDP2 over all devices: use strategy={NAME!r}.")


class Shards:
    """Shards a model in place, a decoder layer at a time, and can put a whole one together."""

    def __init__(self, model: Any, trainer: Any) -> None:
        from torch.distributed import fsdp

        self._model, self.are_saved_apart = model, trainer.strategy.saves_shards
        weightless = {
            id(p): torch.nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad)
            for p in model.parameters()
        }
        self._empty_twin = copy.deepcopy(model, weightless)
        is_mixed = trainer.precision == "bf16-mixed"
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if is_mixed else None, torch.float32)
        mesh = trainer.strategy.device_mesh["data_parallel"]
        layer_types = model._no_split_modules or ()
        layers = [module for module in model.modules() if type(module).__name__ in layer_types]
        for module in [*reversed(layers), model]:  # Inner ones first.
            fsdp.fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        if is_adapted(model):  # Its `generate` goes past its own forward pass.
            fsdp.register_fsdp_forward_method(model, "generate")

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
