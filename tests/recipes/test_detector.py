import json

import pytest
import torch

from recipes.command import main
from recipes.detector import Detector
from tests.test_detection import make, write
from tests.training import quiet_trainer


class Oracle(Detector):
    """Gives the ground truth."""

    def on_validation_batch_start(self, batch, *_):
        self.truth = batch[1]

    def forward(self, images, targets=None):
        return [{**own, "scores": torch.ones(len(own["boxes"]))} for own in self.truth]


def test_ground_truth_scores_1(tmp_path):
    data = make(write(tmp_path / "set", "coco"), target_format="torchvision", batch_size=2)
    assert quiet_trainer().validate(Oracle(2), data)[0]["val_map"] == pytest.approx(1)


@pytest.mark.parametrize("network", ["fasterrcnn_mobilenet_v3_large_fpn", "test_resnet"])
def test_the_command_trains_and_writes_coco_results(tmp_path, monkeypatch, network):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["datamodules"])
    write(tmp_path / "set", "coco")
    small = {"rpn_post_nms_top_n_train": 8, "rpn_post_nms_top_n_test": 4, "box_score_thresh": 0}
    model = ["--model", "Detector", "--model.options", json.dumps(small)]
    model += ["--model.network", network]
    data = ["--data", "DetectionDataModule", "--data.root", "set", "--data.image_size", "64"]
    data += ["--data.target_format", "torchvision"]
    main(["fit", *model, *data, "--trainer.max_epochs", "1"])
    checkpoint = str(next(tmp_path.rglob("*.ckpt")))
    main(["predict", "--ckpt_path", checkpoint, "--data.root", "set/images"])
    results = json.loads((tmp_path / "predictions.json").read_text())
    assert {result["category_id"] for result in results} <= {3, 7}
    assert max(result["bbox"][0] + result["bbox"][2] for result in results) <= 100.01
