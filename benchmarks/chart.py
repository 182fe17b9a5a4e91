"""Writes the tables of docs/benchmarks.md and draws docs/images/speed.png, both from results/."""

from matplotlib.figure import Figure

from benchmarks import page

# Each bar's label, benchmark and work.
BARS = [
    ("CIFAR-10 batches", "cifar10", "CIFAR-10 batches"),
    ("Photos from the raw cache", "image_folder", "Photos from the raw cache, float32"),
    ("Photos from the JPEG cache", "image_folder", "Photos from the JPEG cache, float32"),
    ("Photos from the original files", "image_folder", "Photos from the original files, uint8"),
    ("Building the raw cache", "image_folder", "Building the raw cache"),
    ("Building the JPEG cache", "image_folder", "Building the JPEG cache"),
    ("timm's recipe, raw cache", "image_recipes", "timm's recipe from the raw cache"),
    ("Two SimCLR views, raw cache", "image_recipes", "Two SimCLR views from the raw cache"),
    ("Images with masks", "segmentation", "Masks: crop and flip, 512 px"),
    ("Images with boxes", "detection", "Boxes: mosaic, scale, colour and flip, 640 px"),
    ("Captioned photos, raw cache", "captions", "Captioned photos from the raw cache"),
    ("Photos from S3, first epoch", "remote", "Photos from S3, first epoch"),
    ("Tokens from S3, first epoch", "remote", "Token windows from S3, first epoch"),
    ("Preparing chats", "chat_preparation", "20 MB of en_mtbench101 to packed batches"),
    ("Preparing preference pairs", "preference", "8 MB of preference pairs to packed batches"),
    ("Token windows from the disk", "arrays_tokens", "Shuffled token windows"),
    ("Shuffled 4 KB rows", "arrays", "Shuffled 4 KB rows"),
    ("Preparing 100 MB of CSV", "tables", "100 MB of CSV to the first batch"),
]


def draw():
    labels, ratios, notes = [], [], []
    for label, benchmark, work in reversed(BARS):
        (result,) = (one for one in page.read_results(benchmark) if one["work"] == work)
        peer, ratio = next(iter(page.ratios_of(result).items()))
        labels.append(label)
        ratios.append(ratio)
        notes.append(f"{page.as_ratio(ratio)} {page.library_of(peer)}")
    figure = Figure((8, 0.33 * len(BARS) + 0.9), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, ratios, color=["#2b6cb0" if r >= 1 else "#a0aec0" for r in ratios])
    axes.bar_label(bars, notes, padding=5, bbox={"facecolor": "white", "linewidth": 0, "pad": 1})
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.3 * max(ratios)), xlabel="Speed against the fastest peer (the line is 1x)")
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(page.PAGE.parent / "images" / "speed.png", dpi=100)


if __name__ == "__main__":
    page.PAGE.write_text(page.with_tables(page.PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    draw()
