"""Makes sure, once, that a model keeps packed sequences apart, and picks its attention for them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from datamodules.errors import DataError
from recipes import packed_attention

_FIRST, _SECOND = 10, 6


def prepare_for_packing(model: Any) -> Callable[[Tensor], dict[str, Any]]:
    """Returns what gives the model's further arguments for a packed batch's `position_ids`.

    The model gets `packed_attention` if that gives its own results, and else keeps its attention.
    """
    own = model.config._attn_implementation
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            check = _Check(model)
            if own == "sdpa":
                packed_attention.register()
                model.set_attn_implementation(packed_attention.NAME)
                is_set = model.config._attn_implementation == packed_attention.NAME
                if is_set and check.passes(packed_attention.packed_arguments):
                    return packed_attention.packed_arguments
                if is_set:
                    model.set_attn_implementation(own)
            if check.passes(_no_arguments):
                return _no_arguments
    finally:
        for module, mode in modes.items():
            module.training = mode
        torch.clear_autocast_cache()  # Weights that were cast without gradients would be reused.
    raise not_isolated(model)


def not_isolated(model: Any) -> DataError:
    return DataError(
        f"This {model.config.model_type} model does not keep packed sequences apart: one changed "
        "the logits of the next. Use packing=False (--data.packing false)."
    )


def _no_arguments(position_ids: Tensor) -> dict[str, Any]:
    return {}


class _Check:
    """One sequence after each of two others must give the logits that it gives alone."""

    def __init__(self, model: Any) -> None:
        self._model = model
        embeddings = model.get_input_embeddings().weight
        vocabulary, device = len(embeddings), embeddings.device
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(min(vocabulary, 1000), (2, _FIRST + _SECOND), generator=generator)
        ids[1, _FIRST:] = ids[0, _FIRST:]
        self._ids = ids.to(device)
        self._positions = torch.tensor([[*range(_FIRST), *range(_SECOND)]] * 2, device=device)
        alone = model(input_ids=self._ids[:1, _FIRST:], use_cache=False).logits
        self._alone = alone[0].float()
        # Differences are measured against what a whole leak does, so no logit scale is assumed.
        self._whole_leak = _gap(self._second({})[0], self._alone)
        is_half = alone.dtype != torch.float32 or torch.is_autocast_enabled(device.type)
        self._leak_limit, self._rounding_limit = (0.05, 0.3) if is_half else (1e-3, 0.05)

    def passes(self, more_arguments: Callable[[Tensor], dict[str, Any]]) -> bool:
        try:
            logits = self._second(
                {"position_ids": self._positions, **more_arguments(self._positions)}
            )
        except torch.OutOfMemoryError:
            raise
        except (NotImplementedError, RuntimeError, TypeError, ValueError, IndexError):
            return False
        return (
            _gap(logits[0], logits[1]) <= self._leak_limit * self._whole_leak
            and _gap(logits[0], self._alone) <= self._rounding_limit * self._whole_leak
        )

    def _second(self, arguments: dict[str, Any]) -> Tensor:
        logits = self._model(input_ids=self._ids, use_cache=False, **arguments).logits
        return logits[:, _FIRST:].float()


def _gap(one: Tensor, other: Tensor) -> float:
    return float((one - other).abs().mean())
