"""The detection recipe's mAP, fed by DetectionDataModule and by a plain torchvision pipeline.

    python -m benchmarks.detection_accuracy BCCD [--epochs 6]

BCCD is a set in Pascal VOC's layout. Both runs share the recipe's model and settings, the seed,
the split and the evaluation.
"""

import argparse
import time
from pathlib import Path
from xml.etree import ElementTree

import lightning as L
import torch
import yaml
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.harness import print_table
from datamodules import DetectionDataModule
from recipes.detector import Detector

CORNERS = ("xmin", "ymin", "xmax", "ymax")
RECIPE = yaml.safe_load((Path(__file__).parents[1] / "recipes/detection.yaml").read_text())


class Plain(Dataset):
    def __init__(self, paths, classes, size):
        self.paths, self.classes = [Path(path) for path in paths], classes
        steps = [v2.ToImage(), v2.Resize(None, max_size=size), v2.RandomHorizontalFlip()]
        steps += [v2.SanitizeBoundingBoxes(), v2.ToDtype(torch.float32, scale=True)]
        self.transform = v2.Compose(steps)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        image = Image.open(path).convert("RGB")
        objects = ElementTree.parse(path.parents[1] / f"Annotations/{path.stem}.xml").findall(
            "object"
        )
        corners = [[float(own.findtext(f"bndbox/{tag}")) for tag in CORNERS] for own in objects]
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
        labels = torch.tensor([self.classes.index(own.findtext("name")) + 1 for own in objects])
        return self.transform(image, {"boxes": boxes, "labels": labels})


def collate(samples):
    return tuple(map(list, zip(*samples, strict=True)))


class PlainlyFed(DetectionDataModule):
    def train_dataloader(self):
        paths = self.items(range(self.report.counts["train"]), "train")
        dataset = Plain(paths, self.classes, self.image_size)
        return DataLoader(dataset, self.batch_size, shuffle=True, collate_fn=collate)


def train(data_type, arguments):
    L.seed_everything(0)
    data = data_type(arguments.root, **RECIPE["data"])
    model = Detector(len(data.classes), **RECIPE["model"])
    quiet = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    epochs = arguments.epochs
    trainer = L.Trainer(max_epochs=epochs, check_val_every_n_epoch=epochs, **quiet)
    start = time.process_time()
    trainer.fit(model, data)
    scores = [f"{trainer.callback_metrics[name]:.3f}" for name in ("val_map", "val_map_50")]
    return *scores, f"{time.process_time() - start:.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--epochs", type=int, default=RECIPE["trainer"]["max_epochs"])
    arguments = parser.parse_args()
    feeds = {"DetectionDataModule": DetectionDataModule, "torchvision": PlainlyFed}
    rows = [(name, *train(data_type, arguments)) for name, data_type in feeds.items()]
    print_table(["Fed by", "mAP", "mAP at 0.5", "CPU seconds"], rows)
