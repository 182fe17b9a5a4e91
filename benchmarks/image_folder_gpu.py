"""Image folders on a GPU: the loader beside a tuned DataLoader and DALI, and ResNet-50 fed by it.

python -m benchmarks.image_folder_gpu PHOTOS
"""

import argparse
import importlib.util
import logging
import tempfile

import torch
import torch.nn.functional as F
import torchvision

from benchmarks import image_folder_data as data
from benchmarks import image_folder_peers as peers
from benchmarks.harness import median_rates, print_setting, print_table
from datamodules import ImageFolderDataModule
from datamodules.loading.machine import usable_cores

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def ours(args, photos, cache, storage, batch_size):
    return ImageFolderDataModule(
        photos,
        image_size=args.size,
        batch_size=batch_size,
        storage=storage,
        max_size=512,
        val_split=0,
        drop_last=True,
        channels_last=True,
        cache_dir=cache,
        device=DEVICE,
    ).train_dataloader()


class TunedDataLoader:
    """A worker on every core, pinned uint8 batches, and normalisation on the device."""

    def __init__(self, photos, size, batch_size):
        options = {"pin_memory": DEVICE == "cuda", "prefetch_factor": 4, "drop_last": True}
        self.loader = peers.torchvision_loader(photos, size, batch_size, usable_cores(), **options)
        self.mean, self.std = (
            torch.tensor(255 * values, dtype=torch.float32, device=DEVICE).view(3, 1, 1)
            for values in (peers.MEAN, peers.STD)
        )

    def __iter__(self):
        for x, y in self.loader:
            x = x.to(DEVICE, non_blocking=True)
            yield (x - self.mean).div_(self.std), y.to(DEVICE, non_blocking=True)


def epoch_of(batches, step=lambda x, y: None):
    def run():
        count = 0
        for x, y in batches:
            step(x, y)
            count += len(x)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return count

    return run


def loaders(args, photos, cache):
    batch_size = args.batch_size // 2
    contenders = {"DataLoader": TunedDataLoader(photos, args.size, batch_size)}
    for storage in ("raw", "jpeg", "none"):
        contenders[f"ours, {storage}"] = ours(args, photos, cache, storage, batch_size)
    if (
        DEVICE == "cuda"
        and importlib.util.find_spec("nvidia")
        and importlib.util.find_spec("nvidia.dali")
    ):
        contenders["DALI"] = peers.DaliLoader(photos, args.size, batch_size, usable_cores(), True)
    else:
        print("DALI is skipped: it is not installed, or there is no GPU.\n")
    rates = median_rates({name: epoch_of(one) for name, one in contenders.items()}, args.rounds)
    rivals = [name for name in rates if not name.startswith("ours")]
    rows = [
        (name, f"{rate:,.0f}", *(f"{rate / rates[rival]:.2f}x" for rival in rivals))
        for name, rate in rates.items()
    ]
    print_table(("Loader alone", "images/s", *(f"Against {rival}" for rival in rivals)), rows)


def training(args, photos, cache):
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)

    def step(x, y):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    raw, jpeg = (ours(args, photos, cache, storage, args.batch_size) for storage in ("raw", "jpeg"))
    constant = [next(iter(raw))] * len(raw)
    epoch_of(constant[:4], step)()
    feeds = {"a constant batch": constant, "ours, raw": raw, "ours, jpeg": jpeg}
    contenders = {name: epoch_of(feed, step) for name, feed in feeds.items()}
    rates = median_rates(contenders, args.rounds, warm_up=False)
    rows = [
        (name, f"{rate:,.0f}", f"{rate / rates['a constant batch']:.1%}")
        for name, rate in rates.items()
    ]
    print_table(("ResNet-50 fed by", "images/s", "Of the constant batch"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="class folders of ImageNet-size JPEGs")
    parser.add_argument("--count", type=int, default=8000, help="distinct files to make")
    parser.add_argument("--batch_size", type=int, default=256, help="the loaders alone use half")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    print(
        torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU: this only tests the script."
    )
    print_setting("torch", "torchvision")
    with tempfile.TemporaryDirectory() as work:
        photos = data.distinct_photos(args.photos, work, args.count)
        loaders(args, photos, f"{work}/cache")
        training(args, photos, f"{work}/cache")


if __name__ == "__main__":
    main()
