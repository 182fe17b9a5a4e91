import numpy as np
import pytest
import torch.nn.functional as F
from PIL import Image

from datamodules import DataError
from recipes.command import main
from recipes.command_line.predictions import MaskWriter
from recipes.segmenter import Segmenter
from tests.images.masks.scenes import plain, with_values, write
from tests.training import quiet_trainer


class Oracle(Segmenter):
    """Gives the ground truth."""

    def on_validation_batch_start(self, batch, *_):
        self.truth = batch[1]

    def forward(self, x):
        if self.trainer.predicting:
            return x[:, [2, 0, 1]].float()  # The colours show the classes.
        return F.one_hot(self.truth.clamp(0), 3).permute(0, 3, 1, 2).float()


def test_ground_truth_scores_1(tmp_path):
    write(tmp_path, seeds=range(6), paint=with_values(0, 128, 255))
    write(tmp_path, seeds=range(3), paint=with_values(0, 128, 255), height=60, width=25)
    data = plain(tmp_path, image_size=160, val_split=0.7, batch_size=2)
    scores = quiet_trainer().validate(Oracle(3), data, verbose=False)[0]
    assert scores["val_miou"] == scores["val_iou/128"] == 1


def test_predictions_are_masks_like_the_users_and_replace_only_our_own(tmp_path):
    root, out = write(tmp_path / "data", paint=with_values(0, 128, 255)), tmp_path / "out"

    def predict():
        quiet_trainer(callbacks=[MaskWriter(out)]).predict(Oracle(3), plain(root, image_size=192))

    predict()
    predict()
    for number in range(4):
        ours, theirs = (np.array(Image.open(f / f"{number}.png")) for f in (out, root / "masks"))
        assert (ours == theirs).mean() > 0.999
    Image.open(out / "1.png").rotate(180).save(out / "1.png")
    with pytest.raises(DataError, match="would overwrite"):
        predict()
    with pytest.raises(DataError, match="lies in"):
        MaskWriter(root / "masks", [root])


def test_the_command_trains_and_predicts_on_images_without_masks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["datamodules"])
    write(tmp_path / "data", paint=with_values(0, 128, 255))
    write(tmp_path / "new", "sub/{}.jpg", None, [9], height=30, width=70)
    data = ["--data", "SegmentationDataModule", "--data.root", "data", "--data.image_size", "32"]
    classes = ["--data.classes", "{0: sky, 128: thing, 255: thing}"]
    main(["fit", "--model", "Segmenter", *data, *classes, "--trainer.max_epochs", "1"])
    checkpoint = next(tmp_path.rglob("*.ckpt"))
    main(["predict", "--ckpt_path", str(checkpoint), "--data.root", "new"])
    mask = np.array(Image.open(tmp_path / "predictions/0.png"))
    assert mask.shape == (30, 70) and set(mask.ravel()) <= {0, 128}
