import copy

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from datamodules import DataError, DatasetDataModule
from recipes import ImageClassifier
from recipes.classifier import Classifier
from recipes.training import lr_factor
from tests.training import SaveAt, quiet_trainer


class Linear(Classifier):
    def __init__(self):
        super().__init__(3, None, False, 0.0, False, 1.0, 0.0, 0.0)
        self.net = torch.nn.Linear(4, 3)

    def forward(self, x):
        return self.net(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def tinted(count, side=32):
    """Noise with a tint that tells the class."""
    y = torch.arange(count) % 3
    x = torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x + torch.eye(3)[y, :, None, None], y)


@pytest.mark.parametrize(("count", "plain_loader"), [(23, False), (20, True)])
def test_accumulation_gives_the_weights_of_large_batches_with_a_short_last_window(
    count, plain_loader
):
    torch.manual_seed(0)
    samples, start = TensorDataset(torch.randn(count, 4), torch.arange(count) % 3), Linear()
    weights = []
    for batch_size, accumulate in ((4, 4), (16, 1)):
        model = copy.deepcopy(start)
        data = DatasetDataModule(samples, batch_size=batch_size, val_split=0)
        trainer = quiet_trainer(
            max_epochs=2, accumulate_grad_batches=accumulate, limit_val_batches=0
        )
        trainer.fit(model, DataLoader(samples, batch_size) if plain_loader else data)
        weights.append(model.net.weight)
    torch.testing.assert_close(*weights)


def test_the_rate_warms_up_and_then_falls_along_a_cosine():
    rates = np.array([lr_factor(step, total=110, warmup_steps=10) for step in range(111)])
    assert rates[0] > 0 and np.all(np.diff(rates[:11]) > 0) and np.all(np.diff(rates[10:]) < 0)
    assert rates[[10, 60, 110]] == pytest.approx([1, 0.5, 0])


def test_the_small_network_learns_and_resumes_exactly(tmp_path):
    def fit(checkpoint=None, **options):
        torch.manual_seed(0)
        model = ImageClassifier(3, widths=(24, 24, 24), tta="shift")
        data = DatasetDataModule(tinted(90, side=16), batch_size=16)
        quiet_trainer(max_epochs=4, **options).fit(model, data, ckpt_path=checkpoint)
        return model

    saver = SaveAt(tmp_path)
    model = fit(callbacks=[saver])
    metrics = model.trainer.callback_metrics
    assert metrics["val_accuracy"] == metrics["val_recall/2"] == 1
    torch.testing.assert_close(fit(saver.saved[14][0]).state_dict(), model.state_dict())


def test_a_timm_network_trains_and_an_unknown_name_is_refused():
    model = ImageClassifier(3, "test_resnet", weighted_loss=True)
    before = model.net.get_classifier().weight.clone()
    quiet_trainer(max_steps=1).fit(model, DatasetDataModule(tinted(12)))
    assert not model.net.get_classifier().weight.equal(before)
    with pytest.raises(DataError, match="network must be"):
        ImageClassifier(3, "resnet19")


def test_training_on_from_trained_weights_keeps_the_whitening():
    model, filters = ImageClassifier(2, widths=(24, 24, 24)), []
    for _ in range(2):
        samples = TensorDataset(torch.randn(4, 3, 24, 24), torch.arange(4) % 2)
        quiet_trainer(max_steps=2).fit(model, DatasetDataModule(samples, val_split=0))
        filters.append(model.net.whitening.filters.clone())
    assert torch.equal(*filters)
