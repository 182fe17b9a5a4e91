"""LightningModules, the command line, and one short script for each task."""

import importlib
from typing import Any

# Imported on first use, so that `datamodules --help` need not wait for torch.
_HOMES = {
    "CausalLM": "causal_lm",
    "Detector": "detector",
    "DPO": "preference_lm",
    "ImageClassifier": "image_classifier",
    "ImageTextModel": "image_text",
    "MLP": "mlp",
    "Segmenter": "segmenter",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
