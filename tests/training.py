"""An ordinary LightningModule that knows nothing of this package, and a quiet Trainer."""

import lightning as L
import torch

from datamodules.loading.transfer import tensors_in


class Toy(L.LightningModule):
    """Its weights depend on every batch that it saw, their order, and its dropout's draws."""

    def __init__(self, features, one_cycle=True):
        super().__init__()
        self.features, self.one_cycle = features, one_cycle
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            layers = torch.nn.Linear(3, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1)
        self.net = torch.nn.Sequential(*layers)
        self.seen, self.evaluated = [], []

    def training_step(self, batch, batch_idx):
        self.seen.append(as_bytes(batch))
        features = self.features(batch).to(self.dtype)
        return (self.net(features)[:, 0] - features[:, 0]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.evaluated.append(batch)

    def test_step(self, batch, batch_idx):
        self.evaluated.append(batch)

    def predict_step(self, batch, batch_idx):
        return batch

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)
        if not self.one_cycle:
            return optimizer
        steps = self.trainer.estimated_stepping_batches + 2
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def weights(self):
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters()])


def quiet_trainer(**options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return L.Trainer(**{**defaults, **options})


def as_bytes(batch):
    return b"".join(t.detach().cpu().double().numpy().tobytes() for t in tensors_in(batch))


def ready(datamodule):
    datamodule.prepare_data()
    datamodule.setup("fit")
    return datamodule


class SaveAt(L.Callback):
    """Saves at every call of a hook. `saved` has each path, and the batches behind it."""

    def __init__(self, folder, hook="on_train_batch_end"):
        self.folder, self.saved = folder, []
        setattr(self, hook, self.save)

    def save(self, trainer, model, *_):
        path = self.folder / f"{len(self.saved)}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append((path, len(getattr(model, "seen", ()))))
