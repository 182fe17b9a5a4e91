"""Finds out whether a model divides its loss by `num_items_in_batch`."""

from typing import Any

from torch import Tensor

from datamodules.text.model_checks.probing import made_up_ids, probing


def loss_in(output: Any) -> Tensor | None:
    """The loss in a Hugging Face model's output, which may also be a tuple."""
    loss = output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) and loss.ndim == 0 else None


def ignores_divisor(model: Any) -> bool:
    ids = made_up_ids(model, 1, 8)
    with probing(model):
        whole, quarter = (
            loss_in(model(input_ids=ids, labels=ids.clone(), num_items_in_batch=divisor))
            for divisor in (1.0, 4.0)
        )
    return whole is not None and quarter is not None and bool(quarter > 0.9 * whole)
