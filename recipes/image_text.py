"""A pretrained model that embeds images and text alike, such as SigLIP or CLIP."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.common import checks
from datamodules.errors import DataError
from recipes.training import RecipeModel
from recipes.weights import transformers_model


class ImageTextModel(RecipeModel):
    """Fine-tunes with the model's own contrastive loss, over the pairs of each batch.

    Its accuracy is the share of images whose own caption scores highest in their batch. `predict`
    gives each image's embedding.

    Args:
        model: The Hub name or folder of a transformers model.
        lr: AdamW's peak learning rate.
        weight_decay: AdamW's decay of the weights.
        warmup: The share of all steps over which the learning rate rises.
        freeze_images: Train the text tower alone, which is quicker and forgets less.
    """

    def __init__(
        self,
        model: str = "google/siglip-base-patch16-224",
        lr: float = 1e-5,
        weight_decay: float = 0.0,
        warmup: float = 0.1,
        freeze_images: bool = False,
    ) -> None:
        from transformers import AutoModel

        super().__init__(lr, weight_decay, warmup)
        self.save_hyperparameters()
        self.net = transformers_model(AutoModel, model, pretrained=True, settings={})
        if not hasattr(self.net, "logit_scale"):
            raise DataError(f"model must be like SigLIP or CLIP, not a {type(self.net).__name__}.")
        self.net.vision_model.requires_grad_(not checks.switch("freeze_images", freeze_images))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss, count = self._evaluate("train", batch, batch_idx), len(batch["input_ids"])
        self._log_train_loss(loss * count, count, batch_idx)
        return loss

    def predict_step(self, batch: Any) -> dict[str, Tensor]:
        inputs, index = batch
        features = self.net.get_image_features(**_as_inputs(inputs)).pooler_output
        return {"index": index, "embedding": F.normalize(features.float())}

    def _new_optimizer(self, **options: Any) -> torch.optim.Optimizer:
        return super()._new_optimizer(betas=(0.9, 0.95), **options)

    def _evaluate(self, split: str, batch: Any, batch_idx: int) -> Any:
        output = self.net(**_as_inputs(batch), return_loss=True)
        best = output.logits_per_image.argmax(1)
        # Another image's caption is right too, if it has the same words.
        is_right = (batch["input_ids"][best] == batch["input_ids"]).all(1)
        scores = {f"{split}_accuracy": is_right.float().mean()}
        if split != "train":
            scores[f"{split}_loss"] = output.loss
        self.log_dict(scores, prog_bar=True, batch_size=len(best), sync_dist=split != "train")
        return output.loss


def _as_inputs(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, dict):
        raise DataError("The model needs tokens. Give the data its name as the processor.")
    return batch
