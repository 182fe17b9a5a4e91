"""Trains your own LightningModule on a folder of photos, with balanced classes and mixup."""

import lightning as L
import torch
from torch import Tensor, nn

from datamodules import ImageFolderDataModule
from recipes import sample_data


class Classifier(L.LightningModule):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(3, 16, 3, stride=2),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(32, num_classes),
        )

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, y = batch  # With mixup, y holds class probabilities, which cross_entropy accepts.
        return nn.functional.cross_entropy(self.network(x), y)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        x, y = batch
        self.log("val_loss", nn.functional.cross_entropy(self.network(x), y), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    root = sample_data.photos("photos")  # Put the path of your own folder here.
    dm = ImageFolderDataModule(root, image_size=32, batch_size=16, balance="oversample", mixup=0.2)
    trainer = L.Trainer(max_epochs=3, log_every_n_steps=1)
    trainer.fit(Classifier(dm.num_classes), dm)
    print(dm.report)
    print(f"Validation loss: {trainer.callback_metrics['val_loss']:.2f}")
