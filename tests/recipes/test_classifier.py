import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from datamodules import DatasetDataModule
from recipes.mlp import MLP
from tests.training import quiet_trainer


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_train_loss_is_that_of_the_whole_accumulation_window(task):
    x = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
    y = x[:, :2] if task == "regression" else torch.arange(12) % 2
    model = MLP(3, 2, task, hidden=[], dropout=0)
    expected = (F.mse_loss if task == "regression" else F.cross_entropy)(model(x), y).item()
    trainer = quiet_trainer(max_epochs=1, accumulate_grad_batches=3)
    trainer.fit(model, DatasetDataModule(TensorDataset(x, y), batch_size=4, val_split=0))
    assert trainer.callback_metrics["train_loss"].item() == pytest.approx(expected, rel=1e-5)
