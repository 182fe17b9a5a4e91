"""Fine-tunes ResNet-18 over five folds, fed by this project and by a plain torchvision pipeline.

python -m benchmarks.image_folder_accuracy PHOTOS [--weights model.safetensors]

Both get the same files and initial weights, and the settings of recipes/image_folder.yaml.
"""

import argparse
import copy
import logging
import os
import statistics
import tempfile
from collections import defaultdict

import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.harness import print_setting, print_table
from datamodules import ImageFolderDataModule
from datamodules.loading.machine import usable_cores
from recipes.training import lr_factor

NETWORK, BATCH, CROP_SCALE, LEARNING_RATE = "resnet18.a1_in1k", 32, (0.25, 1.0), 1e-3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def torchvision_loaders(dm, size):
    """Pillow and torchvision on the files of the DataModule's own fold."""
    finish = [
        v2.PILToTensor(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(dm.mean, dm.std),
    ]
    views = {
        "train": [v2.RandomResizedCrop(size, CROP_SCALE), v2.RandomHorizontalFlip()],
        "val": [v2.Resize(size), v2.CenterCrop(size)],
    }
    for split, view in views.items():
        dataset = ImageFolder(dm.root, v2.Compose(view + finish))
        paths = set(dm.items(range(len(dm.parts[split].rows)), split))
        dataset.samples = [sample for sample in dataset.samples if sample[0] in paths]
        training = split == "train"
        workers = min(usable_cores(), 12) if training else 0
        yield DataLoader(
            dataset,
            BATCH,
            training,
            num_workers=workers,
            persistent_workers=training,
            pin_memory=DEVICE == "cuda",
        )


def fine_tune(start, train, val, epochs):
    """The accuracy after the last epoch."""
    model = copy.deepcopy(start).to(DEVICE, memory_format=torch.channels_last)
    weights, biases = (
        [p for p in model.parameters() if (p.ndim > 1) == big] for big in (True, False)
    )
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE, weight_decay=0.05, fused=True)
    steps = epochs * len(train)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: lr_factor(step, steps, round(steps / 20))
    )

    def logits(x):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            return model(x.to(DEVICE, memory_format=torch.channels_last)).float()

    for _ in range(epochs):
        for x, y in train:
            F.cross_entropy(logits(x), y.to(DEVICE), label_smoothing=0.1).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    model.eval()
    with torch.no_grad():
        return (
            torch.cat([logits(x).argmax(1).cpu() == y.cpu() for x, y in val]).float().mean().item()
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a folder of class folders")
    parser.add_argument("--weights", help=f"a local copy of timm/{NETWORK}")
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--storage", nargs="+", default=["raw", "jpeg"])
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    print_setting("torch", "torchvision", "timm")

    root, scores = os.path.abspath(args.photos), defaultdict(list)
    overlay = {"file": args.weights} if args.weights else None
    num_classes = ImageFolderDataModule(root).num_classes
    torch.manual_seed(0)
    start = timm.create_model(
        NETWORK, True, pretrained_cfg_overlay=overlay, num_classes=num_classes
    )
    scale = start.pretrained_cfg["mean"], start.pretrained_cfg["std"]
    with tempfile.TemporaryDirectory() as cache:
        for fold in range(args.folds):
            for storage in args.storage:
                dm = ImageFolderDataModule(
                    root,
                    image_size=args.size,
                    batch_size=BATCH,
                    crop_scale=CROP_SCALE,
                    normalize=scale,
                    storage=storage,
                    fold=fold,
                    num_folds=args.folds,
                    seed=fold,
                    channels_last=True,
                    cache_dir=cache,
                    device=DEVICE,
                )
                loaders = dm.train_dataloader(), dm.val_dataloader()
                scores[f"ours, {storage}"].append(fine_tune(start, *loaders, args.epochs))
            loaders = torchvision_loaders(dm, args.size)
            scores["torchvision"].append(fine_tune(start, *loaders, args.epochs))
    rows = [
        (
            name,
            " ".join(f"{score:.1%}" for score in own),
            f"{statistics.mean(own):.1%}",
            f"{statistics.stdev(own) / len(own) ** 0.5:.1%}",
        )
        for name, own in scores.items()
    ]
    print_table(("Pipeline", "Folds", "Mean", "Standard error"), rows)


if __name__ == "__main__":
    main()
