"""A small run whose weights depend on everything that a resume must bring back."""

import os

import lightning as L
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import IterableDataset, TensorDataset

from datamodules import DatasetDataModule
from tests.training import quiet_trainer

BATCHES = 5  # In an epoch. With two in a window, the last window is short.


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ((row,) for row in self.rows)


def data(kind="map", ranks=1, **options):
    rows = torch.randn(4 * ranks * (BATCHES + 2), 3, generator=torch.Generator().manual_seed(0))
    train, val = rows.split(4 * ranks * BATCHES)
    train = Rows(train) if kind == "stream" else TensorDataset(train)
    options = {"batch_size": 4, "num_workers": 0} | options
    return DatasetDataModule(train, TensorDataset(val), **options)


class Sensitive(L.LightningModule):
    """It has dropout and BatchNorm, and its learning rate follows the monitored value."""

    def __init__(self, scheduler="step"):
        super().__init__()
        self.scheduler = scheduler
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 2)
        self.net = nn.Sequential(*layers)
        self.seen = []

    def configure_model(self):
        if mesh := getattr(self.trainer.strategy, "device_mesh", None):
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.net, mesh=mesh["data_parallel"], reshard_after_forward=True)

    def on_train_start(self):
        torch.rand(1)

    def on_train_epoch_start(self):
        torch.rand(1)

    def training_step(self, batch, batch_idx):
        self.seen.append(batch[0][:, 0].tolist())
        loss = (self.net(batch[0]) - batch[0][:, :2]).square().mean()
        self.log("train_loss", loss, on_step=True, on_epoch=True, batch_size=4)
        return loss

    def validation_step(self, batch, batch_idx):
        loss = (self.net(batch[0]) - torch.rand(1)).square().mean()
        self.log("val_loss", loss, batch_size=4, sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.net(batch[0]).square().mean(), batch_size=4)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)
        if self.scheduler is None:
            return torch.optim.SGD(self.parameters(), 0.05)
        if self.scheduler == "step":
            _ = self.trainer.estimated_stepping_batches  # This makes the loader early.
            config = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
        elif self.scheduler == "epoch":
            config = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5)}
        else:
            config = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)}
            config |= {
                "plateau": {"monitor": "val_loss"},
                "plateau-on-training": {"monitor": "train_loss_epoch"},
                "plateau-by-step": {"monitor": "train_loss_step", "interval": "step"},
            }[self.scheduler]
        return {"optimizer": optimizer, "lr_scheduler": config}

    def lr_scheduler_step(self, scheduler, metric):
        super().lr_scheduler_step(scheduler, metric)
        if metric is not None:
            scheduler.optimizer.param_groups[0]["lr"] /= 1 + float(metric) / 10

    def values(self):
        """This rank's weights and buffers."""
        tensors = self.state_dict().values()
        local = (t.to_local() if hasattr(t, "to_local") else t for t in tensors)
        return torch.cat([t.detach().flatten().float() for t in local])


def fit(model, datamodule, checkpoint=None, **options):
    """A resumed run is seeded otherwise, as a new process may be."""
    L.seed_everything(99 if checkpoint else 1, verbose=False)
    options = {"max_epochs": 3, "accumulate_grad_batches": 2} | options
    trainer = quiet_trainer(**options)
    torch.manual_seed(torch.initial_seed() + trainer.global_rank)
    try:
        trainer.fit(model, datamodule, ckpt_path=checkpoint)
    finally:
        del os.environ["PL_GLOBAL_SEED"]  # Or the next DataModule would be made with it.
    return model
