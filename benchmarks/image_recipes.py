"""timm's training recipe and SimCLR's two views, beside timm, torchvision and albumentations.

python -m benchmarks.image_recipes PHOTOS [--only timm simclr]
"""

from functools import partial

import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import augment
from benchmarks import image_folder_data as data
from benchmarks import image_folder_peers as peers
from benchmarks.harness import only, print_setting, record, sample_rates
from datamodules import ImageFolderDataModule
from datamodules.loading.machine import usable_cores

SIZE, BATCH, CORES = 224, 64, usable_cores()
MEAN, STD = peers.MEAN.tolist(), peers.STD.tolist()
POLICY = "rand-m9-mstd0.5-inc1"
OUR_EPOCHS = 3  # So that our turn is not much shorter than a peer's.


def epochs_of(loader, epochs=1):
    return lambda: sum(len(y) for _ in range(epochs) for _, y in loader)


def ours(photos, work, **options):
    """`max_size` is above every photo's size, so all sides crop from the full resolution."""
    usual = {"batch_size": BATCH, "val_split": 0, "max_size": 512, "normalize": "imagenet"}
    dm = ImageFolderDataModule(photos, cache_dir=work / "cache", **usual, **options)
    return epochs_of(dm.train_dataloader(), OUR_EPOCHS)


def compare(own, others, rounds):
    rates = sample_rates(own | others, rounds)
    for work in own:
        record(work, "images/s", rates[work], only(rates, others))


def timm(args, photos):
    from timm.data import create_dataset, create_loader

    def timm_loader(use_prefetcher):
        settings = {"auto_augment": POLICY, "interpolation": "bicubic", "re_prob": 0.25}
        settings |= {"re_mode": "pixel", "num_workers": CORES, "device": torch.device("cpu")}
        dataset, size = create_dataset("", str(photos)), (3, SIZE, SIZE)
        return create_loader(dataset, size, BATCH, True, use_prefetcher=use_prefetcher, **settings)

    operations = [augment.RandAugment(POLICY, fill=(124, 116, 104)), augment.RandomErasing()]
    recipe = partial(ours, photos, args.work, interpolation="bicubic", augment=operations)
    own = {
        "timm's recipe from the raw cache": recipe(storage="raw"),
        "timm's recipe from the JPEG cache": recipe(storage="jpeg"),
    }
    others = {
        "timm": epochs_of(timm_loader(use_prefetcher=False)),
        "timm, with its prefetcher": epochs_of(timm_loader(use_prefetcher=True)),
    }
    compare(own, others, args.rounds)


def torchvision_views():
    """On uint8 tensors, as its performance guide advises."""
    steps = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]
    steps += [v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8), v2.RandomGrayscale(0.2)]
    steps += [v2.RandomApply([v2.GaussianBlur(23)], 0.5)]
    return v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])


def albumentations_views():
    """Its crop has no antialiasing, which is its default and its fastest."""
    import albumentations as A

    steps = [A.RandomResizedCrop((SIZE, SIZE)), A.HorizontalFlip()]
    steps += [A.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8), A.ToGray(p=0.2)]
    steps += [A.GaussianBlur(blur_limit=0, sigma_limit=(0.1, 2.0), p=0.5), A.Normalize(MEAN, STD)]
    pipeline = A.Compose([*steps, A.ToTensorV2()])
    return lambda image: pipeline(image=image)["image"]


def simclr(args, photos):
    def peer(view, read, **options):
        dataset = ImageFolder(photos, lambda image: [view(image), view(image)], loader=read)
        return epochs_of(peers.shuffled_loader(dataset, BATCH, CORES, **options))

    operations = [augment.ColorJitter(0.8, 0.8, 0.8, hue=0.2, p=0.8), augment.Grayscale(0.2)]
    operations += [augment.GaussianBlur(23, p=0.5)]
    views = ours(photos, args.work, storage="raw", views=2, augment=operations)
    own = {"Two SimCLR views from the raw cache": views}
    others = {
        "torchvision": peer(torchvision_views(), peers.read_as_tensor),
        "albumentations": peer(
            albumentations_views(), peers.read_with_opencv, worker_init_fn=peers.one_opencv_thread
        ),
    }
    compare(own, others, args.rounds)


def main():
    print_setting("torch", "torchvision", "pillow", "timm", "albumentations")
    data.run_on_photos(__doc__, (timm, simclr), count=1000, rounds=3)


if __name__ == "__main__":
    main()
