"""Each augmentation beside its peers: uint8 images in, normalised float32 out.

    python -m benchmarks.augmentations [--sizes 32 224] [--only MixUp Flip] [--device cuda]

Peers that are not installed are left out.
"""

import argparse
import statistics
import time

import numpy as np
import torch

import augment as A
from benchmarks import augmentation_peers as peers
from benchmarks.harness import only, print_setting, record, sample_rates

OPS = [
    A.Crop(padding=4),
    A.Flip(),
    A.Rotate(30),
    A.Affine(20, translate=0.1, scale=0.2, shear=10),
    A.Brightness(0.4),
    A.Contrast(0.4),
    A.Saturation(0.4),
    A.ColorJitter(0.4, 0.4, 0.4),
    A.Cutout(0.5),
    A.MixUp(0.2),
    A.CutMix(1.0),
    A.Mosaic(),
    A.TrivialAugment(),
]
TURN_SECONDS = 0.04


def pictures(count, size):
    """Smooth images with some grain: pure noise would flatter histograms and branches."""
    torch.manual_seed(0)
    smooth = torch.nn.functional.interpolate(torch.rand(count, 3, 6, 6), size, mode="bilinear")
    return (smooth * 235 + torch.rand_like(smooth) * 20).byte()


def ours(op, x, y):
    pipeline = A.Compose([op, A.Normalize(peers.MEAN, peers.STD)])
    pipeline, rng = pipeline.with_num_classes(peers.NUM_CLASSES), np.random.default_rng(0)
    channels_last = x.contiguous(memory_format=torch.channels_last)
    return {
        "ours, contiguous in": lambda: pipeline(x, y, rng)[0],
        "ours, channels last in": lambda: pipeline(channels_last, y, rng)[0],
    }


def turn(make_batch, x):
    """A contender that makes finished batches for a moment."""

    def work():
        images, end = 0, time.perf_counter() + TURN_SECONDS
        while time.perf_counter() < end:
            batch = make_batch()
            images += len(batch)
        if batch.is_cuda:
            torch.cuda.synchronize()
        if (batch.shape, batch.dtype) != (x.shape, torch.float32):
            raise RuntimeError(f"Not a finished batch: {batch.shape}, {batch.dtype}")
        return images

    return work


def compare(op, x, y, rounds):
    """Our figure is that of the slower layout. Peers that draw once for a batch count too."""
    name = type(op).__name__
    own, others = ours(op, x, y), peers.offering(name, x, y)
    rates = sample_rates({key: turn(make, x) for key, make in (own | others).items()}, rounds)
    slower = min(only(rates, own).values(), key=statistics.median)
    work = f"{name}, {x.shape[-1]} px, batch {len(x)}" + (", on a GPU" if x.is_cuda else "")
    record(work, "images/s", slower, only(rates, others))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[32, 224])
    parser.add_argument("--batch_size", type=int, help="default: 512 up to 64 px, else 64")
    parser.add_argument("--only", nargs="+", help="names of operations")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print_setting("torch", "numba", *peers.installed())
    for size in args.sizes:
        count = args.batch_size or (512 if size <= 64 else 64)
        x = pictures(count, size).to(args.device)
        y = torch.randint(peers.NUM_CLASSES, (count,), device=args.device)
        for op in OPS:
            if not args.only or type(op).__name__ in args.only:
                compare(op, x, y, args.rounds)


if __name__ == "__main__":
    main()
