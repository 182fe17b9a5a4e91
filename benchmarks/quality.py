"""Image checks on photos with planted faults, beside cleanvision.

python -m benchmarks.quality PHOTOS [--only faults speed search labels thumbnails]
"""

import argparse
import contextlib
import io
import logging
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from benchmarks import quality_data as data
from benchmarks.harness import median_rates, print_setting, print_table
from datamodules import ImageFolderDataModule
from datamodules.images.quality.kinds import NEAR_DUPLICATE, THRESHOLDS
from datamodules.images.quality.layout import MEASURES
from datamodules.images.quality.measure import measure_quality
from datamodules.images.quality.search import find_groups
from datamodules.loading.machine import usable_cores

PEER_KINDS = {
    "low_resolution": "odd_size",
    "blurry": "blurry",
    "overexposed": "light",
    "dark": "dark",
    "blank": "low_information",
    "odd_aspect_ratio": "odd_aspect_ratio",
}
PEER_HASHES = [(kind, size) for kind in ("phash", "whash", "dhash", "ahash") for size in (4, 8)]


def folders(args, half):
    photos = data.halves(args.photos)[half == "report"]
    return (
        data.planted(photos, data.FAULTS, args.work / f"{half}-faults"),
        data.planted(photos, data.COPIES, args.work / f"{half}-copies", reuse_photos=False),
    )


def ours(folder, cache, **options):
    return ImageFolderDataModule(folder, labels=False, clean=False, cache_dir=cache, **options)


def cleanvision(folder, issue_types=None):
    from cleanvision import Imagelab

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        lab = Imagelab(data_path=str(folder), verbose=False)
        lab.find_issues(issue_types, n_jobs=usable_cores(), verbose=False)
    return lab


def files(folder, faults, kind):
    """The files with a clear fault of this kind."""
    numbers = [n for n, fault in enumerate(faults) if fault.kind == kind and fault.clear]
    return {str(path) for number in numbers for path in folder.glob(f"{number}/*")}


def untouched(folder):
    return set(map(str, folder.glob("untouched/*")))


def f1(flagged, bad, good):
    return 2 * len(flagged & bad) / (len(flagged & (bad | good)) + len(bad))


def found_copies(groups):
    """Copies grouped with their own original, and untouched photos grouped with another photo."""
    flagged = set()
    for group in groups:
        originals = {Path(item).name for item in group if Path(item).parent.name == "untouched"}
        mixed = len({Path(item).name for item in group}) > 1
        for item in group:
            is_original = Path(item).parent.name == "untouched"
            if mixed if is_original else Path(item).name in originals:
                flagged.add(item)
    return flagged


def our_flags(args, half):
    with_faults, with_copies = folders(args, half)
    flags, groups = defaultdict(set), defaultdict(set)
    for issue in ours(with_faults, args.work / "cache").report.flagged:
        flags[issue.issue].add(issue.item)
    for finding in ours(with_copies, args.work / "cache").report.findings:
        if finding.kind == NEAR_DUPLICATE:
            for item, twin in zip(finding.items, finding.twins, strict=True):
                groups[twin] |= {item, twin}
    return {**flags, NEAR_DUPLICATE: found_copies(groups.values())}


def peer_flags(args):
    """Cleanvision's flags with its defaults, and with what gave its best F1 on the tuning half."""
    (tune_faults, tune_copies), (faults, copies) = (folders(args, h) for h in ("tune", "report"))
    tune, report = cleanvision(tune_faults).issues, cleanvision(faults).issues
    default, tuned, good = {}, {}, untouched(tune_faults)
    for kind, name in PEER_KINDS.items():
        bad, scores = files(tune_faults, data.FAULTS, kind), tune[f"{name}_score"]
        values = np.unique(scores[list(bad | good)])
        cuts = (values[1:] + values[:-1]) / 2
        cut = max(cuts, key=lambda cut: f1(set(scores.index[scores < cut]), bad, good))
        default[kind] = set(report.index[report[f"is_{name}_issue"]])
        tuned[kind] = set(report.index[report[f"{name}_score"] < cut])

    def peer_copies(folder, hash_type, hash_size):
        options = {"near_duplicates": {"hash_type": hash_type, "hash_size": hash_size}}
        info = cleanvision(folder, options).info
        return found_copies(info["near_duplicates"]["sets"])

    bad, good = files(tune_copies, data.COPIES, NEAR_DUPLICATE), untouched(tune_copies)
    best = max(PEER_HASHES, key=lambda choice: f1(peer_copies(tune_copies, *choice), bad, good))
    default[NEAR_DUPLICATE] = peer_copies(copies, "phash", 8)
    tuned[NEAR_DUPLICATE] = peer_copies(copies, *best)
    return default, tuned


def faults(args):
    flags, peers = our_flags(args, "report"), peer_flags(args)
    with_faults, with_copies = folders(args, "report")
    rows, strengths, alarms = [], [], set()
    for kind in dict.fromkeys(fault.kind for fault in data.FAULTS + data.COPIES):
        is_copy = kind == NEAR_DUPLICATE
        folder, planted = (with_copies, data.COPIES) if is_copy else (with_faults, data.FAULTS)
        bad, good, flagged = files(folder, planted, kind), untouched(folder), flags.get(kind, set())
        alarms |= {Path(item).name for item in flagged & good}
        scores = [f"{f1(f[kind], bad, good):.3f}" if kind in f else "none" for f in (flags, *peers)]
        found = f"{len(flagged & bad) / len(bad):.1%} of {len(bad)}"
        rows.append((kind, THRESHOLDS[kind], found, len(flagged & good), *scores))
        shares = (
            (fault, np.mean([str(path) in flagged for path in folder.glob(f"{number}/*")]))
            for number, fault in enumerate(planted)
            if fault.kind == kind
        )
        cells = (f"{f.name}{'' if f.clear else ' (mild)'}: {share:.0%}" for f, share in shares)
        strengths.append((kind, "; ".join(cells)))
    header = "Kind", "Threshold", "Clear faults found", "Untouched flagged", "F1"
    print_table((*header, "cleanvision F1, defaults", "cleanvision F1, tuned"), rows)
    print_table(("Kind", "Found, by strength"), strengths)
    print(f"Untouched photos with any flag: {len(alarms)} of {len(good)}\n")


def speed(args):
    """From the files to every flag. Ours also writes its cache, which is empty each time."""
    folder = folders(args, "report")[0]
    count = len(list(folder.glob("*/*")))

    def with_ours():
        with tempfile.TemporaryDirectory(dir=args.work) as cache:
            ours(folder, cache).report.flagged  # noqa: B018
        return count

    def with_peer():
        cleanvision(folder)
        return count

    with_ours()
    rates = median_rates({"ours": with_ours, "cleanvision": with_peer}, args.rounds, warm_up=False)
    rows = [(name, f"{rate:,.0f}", f"{rates['ours'] / rate:.1f}x") for name, rate in rates.items()]
    print_table((f"All checks on {count:,} files", "images/s", "Ours against it"), rows)


def search(args):
    """A hundredth of the images are copies of one, and another hundredth are in pairs."""
    rows = []
    for count in args.counts:
        hashes, sketches, pairs, alike = data.many_sketches(args.photos, args.work, count, _look)
        find_groups(hashes[:10], sketches, 1)
        start = time.perf_counter()
        groups, _ = find_groups(hashes, sketches, THRESHOLDS[NEAR_DUPLICATE])
        seconds = time.perf_counter() - start
        paired = np.mean(groups[pairs[0]] == groups[pairs[1]])
        largest = np.bincount(groups[alike]).max()
        rows.append((f"{count:,}", f"{seconds:.1f}", f"{paired:.1%}", f"{largest} of {len(alike)}"))
    print_table(("Images", "Seconds", "Pairs found", "Alike images in one group"), rows)


def _look(pixels):
    measures = np.zeros(1, MEASURES)[0]
    sketch = measure_quality(pixels, measures)
    return measures["hash"], sketch


def labels(args):
    photos = data.distinct(args.photos)
    names = [path.relative_to(args.photos).as_posix() for path in photos]
    classes = sorted({path.parent.name for path in photos})
    rows = []
    for seed in range(args.rounds):
        rng = np.random.default_rng(seed)
        given = np.array([classes.index(path.parent.name) for path in photos])
        swaps = rng.choice(len(photos), round(0.05 * len(photos)), replace=False)
        given[swaps] = (given[swaps] + rng.integers(1, len(classes), len(swaps))) % len(classes)
        table = args.work / "labels.csv"
        lines = (f"{name},{classes[label]}\n" for name, label in zip(names, given, strict=True))
        table.write_text("file,label\n" + "".join(lines))
        options = {"label_model": args.model, "cache_dir": args.work / "cache"}
        report = ImageFolderDataModule(args.photos, table, **options).report
        suspects = [issue for issue in report.flagged if issue.issue == "suspect_label"]
        swapped = {str(photos[swap].absolute()) for swap in swaps}
        found = [issue for issue in suspects[: len(photos) // 10] if issue.item in swapped]
        named = sum(issue.reason.endswith(Path(issue.item).parent.name) for issue in found)
        rows.append((seed, len(suspects), f"{len(found)} of {len(swaps)}", named))
    print_table(("Seed", "Flagged", "Swaps flagged and in the top 10%", "True class named"), rows)


def thumbnails(args):
    if args.thumbnails:
        dm = ImageFolderDataModule(args.thumbnails, image_size=32, cache_dir=args.work / "cache")
        counts, total = Counter(i.issue for i in dm.report.flagged), sum(dm.report.counts.values())
        rows = [(kind, counts[kind], f"{counts[kind] / total:.2%}") for kind in dm.flag_kinds[:8]]
        print_table(
            ("Kind", f"Flagged of {total:,}", "Share"), [*rows, ("leak", counts["leak"], "")]
        )


def main():
    parts = {f.__name__: f for f in (faults, speed, search, labels, thumbnails)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of ImageNet-size JPEGs")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--thumbnails", type=Path, help="CIFAR-10 as folders")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--counts", type=int, nargs="+", default=[10**4, 10**5, 10**6])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, help="keep the made files here for the next run")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    print_setting("cleanvision", "pillow", "numba")
    with tempfile.TemporaryDirectory() as temporary:
        args.work = Path(args.work or temporary).absolute()
        args.work.mkdir(exist_ok=True)
        for name in args.only:
            parts[name](args)


if __name__ == "__main__":
    main()
