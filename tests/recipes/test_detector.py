import json
from types import SimpleNamespace

import pytest
import torch
from torchvision.models.detection import retinanet
from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor, ResNetConfig

from datamodules import DataError, DetectionDataModule
from recipes import sample_data
from recipes.checkpoints import Checkpoint
from recipes.command import main
from recipes.detector import Detector
from recipes.weights import start_from
from tests.recipes.command_line.support import run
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


def save_detr(folder):
    names = "layers", "attention_heads", "ffn_dim"
    backbone = ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], out_indices=[1])
    sizes = {f"{part}_{name}": 1 for part in ("encoder", "decoder") for name in names}
    config = DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, **sizes)
    DetrForObjectDetection(config).save_pretrained(folder)
    return str(folder)


def test_a_transformers_model_trains_and_predicts_by_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "set", "coco")
    options = f"--model.network={save_detr('detr')}", "--data.root=set", "--data.image_size=32"
    assert run("fit", *options, "--trainer.max_steps=1", recipe="detection").global_step == 1
    run("predict", "--data.root=set/images", recipe="detection")
    results = json.loads((tmp_path / "predictions.json").read_text())
    assert {result["category_id"] for result in results} == {3, 7}


def test_a_transformers_model_gives_its_boxes_in_the_batchs_pixels(tmp_path):
    model = Detector(2, save_detr(tmp_path)).eval()
    images = list(torch.rand(1, 3, 32, 64))
    output = model.net.model(pixel_values=(images[0][None] - model.net.mean) / model.net.std)
    (found,) = DetrImageProcessor().post_process_object_detection(output, 0, [(32, 64)])
    best, (ours,) = found["scores"].argmax(), model(images)
    torch.testing.assert_close(ours["boxes"][0], found["boxes"][best])
    assert ours["labels"][0] == found["labels"][best] + 1


@pytest.mark.parametrize("network", ["detr", "retinanet"])
def test_known_classes_keep_their_rows_in_each_sort_of_head(tmp_path, capsys, network):
    def build(count):
        model = Detector(count, save_detr(tmp_path / "detr"))
        if network == "retinanet":  # Its head alone, with two anchors.
            model.net = torch.nn.Module()
            model.net.head = retinanet.RetinaNetHead(4, 2, count + 1)
        return model

    def rows(model):
        ((layer, _, _, anchors),) = model.class_layers()
        return layer.weight.unflatten(0, (anchors, -1))

    old, new, state = build(2), build(3), {"facts": {"classes": ["b", "c"]}, "statistics": {}}
    torch.save({"state_dict": old.state_dict(), "Data": state}, tmp_path / "old.ckpt")
    data = SimpleNamespace(model_metadata={"classes": ["c", "a", "b"]})
    start_from(Checkpoint(tmp_path / "old.ckpt"), new, data)
    # Beside the classes, DETR has "no object" at the end, and RetinaNet its background in front.
    assert rows(new)[:, [2, 0, 3] if network == "detr" else [0, 3, 1]].equal(rows(old))
    assert "New weights for 'a' in" in capsys.readouterr().out


def test_relative_boxes_are_refused_until_their_format_is_named(tmp_path):
    root = sample_data.boxes(tmp_path / "boxes")
    data = DetectionDataModule(root, image_size=48, target_format="transformers")
    results = []
    for own in next(iter(data.val_dataloader()))["labels"]:
        found = own["image_id"], own["boxes"], own["class_labels"], torch.ones(len(own["boxes"]))
        with pytest.raises(DataError, match="target_format='transformers'"):
            data.to_coco(*found)
        results += data.to_coco(*found, target_format="transformers")
    assert data.mean_average_precision(results)["map"] == pytest.approx(1)
