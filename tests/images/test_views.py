"""The evaluation view beside timm's, `preprocess`, repeats, views, and sizes that change."""

import pickle
import shutil
from collections import Counter

import jsonargparse
import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision.transforms import v2

import augment as A
from datamodules import DataError, ImageFolderDataModule
from datamodules.images.crops.precise import plan_crops, run_jobs
from tests.images.photos import decibels, encoded, picture, pixels_of, plain, put
from tests.training import as_bytes, quiet_trainer

SIDES = st.integers(1, 90)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Twelve photos, each of a class of its own. The larger ones are shrunk by the cache."""
    root = tmp_path_factory.mktemp("photos")
    for number in range(12):
        image = picture(number, 30 + 9 * number, 141 - 5 * number)
        image = image.convert("L") if number == 3 else image
        suffix, kind = ("png", "PNG") if number % 3 == 0 else ("jpg", "JPEG")
        put(root / f"{number:02}" / f"a.{suffix}", encoded(image, kind))
    return root


def make(root, **options):
    usual = {"image_size": 16, "batch_size": 6, "val_split": 0, "num_workers": 0, "clean": False}
    return ImageFolderDataModule(root, **{**usual, **options})


class Recorder(L.LightningModule):
    """Follows a schedule of image sizes, and keeps what it was given."""

    def __init__(self, sizes=()):
        super().__init__()
        self.weight, self.sizes, self.seen = torch.nn.Parameter(torch.zeros(1)), sizes, []
        self.caches, self.validated = [], []

    def on_train_epoch_start(self):
        if self.sizes:
            self.trainer.datamodule.image_size = self.sizes[self.current_epoch]
        self.caches.append(self.trainer.datamodule.parts["train"].data.store.entry.folder)

    def training_step(self, batch):
        self.seen.append(batch[0].clone())
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated.append(batch[0].shape[-1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from([1, 3]), st.booleans())
def test_bicubic_resizing_is_within_two_levels_of_pillow(height, width, rows, columns, depth, flip):
    # Pillow clips between its two passes, which shows only where a filter overshoots the range.
    pixels = np.random.default_rng(height).integers(64, 192, (height, width, depth), np.uint8)
    box, size = np.array([[0, 0, height, width]]), np.array([[rows, columns]])
    job = (pixels.ctypes.data, width * depth, depth, height, width, flip, 0, 0, rows, columns, 0)
    out = np.empty((1, rows, columns, depth), np.uint8)
    run_jobs(np.hstack(([job], plan_crops(box, box[:, 2:], size, "bicubic")[1])), out)
    image = Image.fromarray(pixels[..., 0] if depth == 1 else pixels)
    wanted = np.atleast_3d(image.resize((columns, rows), Image.Resampling.BICUBIC))
    assert abs(out[0].astype(int) - (wanted[:, ::-1] if flip else wanted)).max() <= 2


def distances_from_timm(root, size, resize="crop", storage="auto", **view):
    data = pytest.importorskip("timm.data")
    mode = {"crop": "center", "stretch": "squash", "pad": "border"}[resize]
    theirs = data.create_transform(size, crop_mode=mode, normalize=False, mean=(0, 0, 0), **view)
    seen = pixels_of(plain(root, image_size=size, resize=resize, storage=storage, **view))
    images = (ImageOps.exif_transpose(Image.open(root / name)).convert("RGB") for name in seen)
    wanted = (theirs(image).permute(1, 2, 0) for image in images)
    return list(map(decibels, seen.values(), wanted))


@pytest.mark.parametrize(
    ("size", "resize", "crop_pct", "interpolation"),
    [
        (64, "crop", 0.875, "bicubic"),
        (64, "crop", 1.0, "bicubic"),
        (64, "crop", 0.9, "bilinear"),
        (64, "crop", 1.0, "bilinear"),
        ((48, 70), "crop", 0.95, "bicubic"),
        (64, "stretch", 0.9, "bicubic"),
        (64, "pad", 0.9, "bicubic"),
    ],
)
def test_the_evaluation_view_is_timms(root, size, resize, crop_pct, interpolation):
    view = {"crop_pct": crop_pct, "interpolation": interpolation}
    assert min(distances_from_timm(root, size, resize, **view)) > 48


@pytest.mark.parametrize("storage", ["raw", "jpeg", "none"])
def test_large_jpegs_with_odd_sides_are_not_shifted_whichever_way_up(tmp_path, storage):
    """They are decoded at half their size, which is rounded up."""
    for orientation in (1, 2, 4, 6, 8):
        rng, exif = np.random.default_rng(orientation), Image.Exif()
        exif[0x0112] = orientation
        image = Image.fromarray(rng.integers(0, 256, (90, 90), np.uint8)).resize((897, 901))
        put(tmp_path / f"{orientation}.jpg", encoded(image, "JPEG", exif=exif))
    view = {"crop_pct": 0.875, "interpolation": "bicubic"}
    assert min(distances_from_timm(tmp_path, 112, storage=storage, **view)) > 40


def test_real_photos_are_within_40_decibels_of_timms_view(real_data):
    view = {"crop_pct": 0.95, "interpolation": "bicubic"}
    assert min(distances_from_timm(real_data / "flowers/tulips", 224, **view)) > 40


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"storage": "jpeg", "crop_pct": 0.8, "interpolation": "bicubic"},
        {"storage": "none", "resize": "pad", "normalize": "raw", "channels": 1},
        {"eval_transform": v2.Resize((9, 7)), "transform": v2.Resize((9, 7))},
    ],
)
def test_preprocess_gives_exactly_what_evaluation_gives(root, options):
    dm = make(root, **options)
    for x, index in dm.predict_dataloader():
        for name, wanted in zip(dm.items(index), x, strict=True):
            with Image.open(name) as image, open(name, "rb") as file:
                for form in (name, file.read(), image, image):  # Then it has been loaded.
                    assert torch.equal(dm.preprocess(form), wanted)


def test_preprocess_sees_changes_to_a_pillow_image(root):
    dm = make(root, normalize="raw")
    with Image.open(root / "01/a.jpg") as image:
        image.paste((1, 2, 3), (0, 0, *image.size))
        assert dm.preprocess(image).flatten(1).unique(dim=1).tolist() == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("image", "message"), [(b"text", "cannot be read"), ("gone.jpg", "gone.jpg"), (3, "not a int")]
)
def test_preprocess_names_what_is_no_image(root, image, message):
    with pytest.raises(DataError, match=message):
        make(root).preprocess(image)


@pytest.mark.parametrize("normalize", ["dataset", "imagenet"])
def test_a_checkpoint_preprocesses_without_its_data(root, tmp_path, normalize):
    copy = shutil.copytree(root, tmp_path / "copy")
    view = {"crop_pct": 0.7, "interpolation": "bicubic", "normalize": normalize}
    dm = make(copy, cache_dir=tmp_path / "cache", **view)
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Recorder(), dm)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    wanted = dm.preprocess(root / "11/a.jpg")
    shutil.rmtree(copy)
    shutil.rmtree(tmp_path / "cache")
    loaded = ImageFolderDataModule.load_from_checkpoint(tmp_path / "last.ckpt")
    assert torch.equal(pickle.loads(pickle.dumps(loaded)).preprocess(root / "11/a.jpg"), wanted)
    with pytest.raises(FileNotFoundError, match="copy"):
        loaded.train_dataloader()


def test_the_crop_and_the_filter_follow_a_checkpoint_unless_they_are_given(root):
    state = make(root, crop_pct=0.7, interpolation="bicubic").state_dict()
    dm = make(root, crop_pct=0.9)
    assert (dm.crop_pct, dm.interpolation) == (0.9, "bilinear")
    dm.load_state_dict(state)
    assert (dm.crop_pct, dm.interpolation) == (0.9, "bicubic")


def test_repeats_put_several_draws_of_every_image_into_one_step(root):
    batches = list(make(root, repeats=3).train_dataloader())
    assert sorted(label for _, y in batches for label in y.unique().tolist()) == list(range(12))
    for x, y in batches:
        assert list(Counter(y.tolist()).values()) == [3, 3]
        assert len(x.unique(dim=0)) == 6


@pytest.mark.parametrize("options", [{}, {"transform": v2.RandomResizedCrop(16)}])
def test_views_are_separate_draws_whatever_the_workers(root, options):
    dm = make(root, views=2, augment=[A.ColorJitter()], **options)
    batches = list(dm.train_dataloader())
    (first, second), y = batches[0]
    assert first.shape == second.shape == (6, 3, 16, 16) and y.shape == (6,)
    assert (first != second).flatten(1).any(1).all()
    dm = make(root, views=2, augment=[A.ColorJitter()], num_workers=2, **options)
    assert list(map(as_bytes, dm.train_dataloader())) == list(map(as_bytes, batches))
    assert next(iter(dm.predict_dataloader()))[0].shape == (6, 3, 16, 16)


def test_views_show_the_same_images_each_with_its_own_settings(root):
    views = [{}, {"augment": [A.Flip(1)]}, {"size": 8, "count": 2}]
    dm = make(root, views=views, labels=False, crop=False, flip=False)
    x = next(iter(dm.train_dataloader()))
    assert isinstance(x, list) and [view.shape[-1] for view in x] == [16, 16, 8, 8]
    assert torch.equal(x[0].flip(3), x[1])
    assert "x[3]: float32 (6, 3, 8, 8)" in dm.show_batch()._repr_html_()
    assert "Flip(p=1.0" in dm.run_settings()["views"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": 2, "mixup": 0.2}, "views cannot go with mixup"),
        ({"views": [{"scale": 1}]}, r"views\[0\] must be a dict"),
        ({"views": [{}, {"size": 0}]}, r"views\[1\], size"),
        ({"views": [{"size": 8}], "transform": v2.Resize(4)}, "transform replaces"),
        ({"views": [{"crop_scale": (0.1, 0.2)}], "crop": False}, "crop=False"),
        ({"views": [{"augment": [A.Normalize(0, 1)]}]}, "Normalize"),
        ({"views": []}, "views"),
        ({"repeats": 0}, "repeats"),
        ({"crop_pct": 87.5}, "crop_pct"),
        ({"interpolation": "lanczos"}, "interpolation"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(root, options, message):
    with pytest.raises(DataError, match=message):
        make(root, **options)


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_the_image_size_changes_between_epochs_and_resumes_exactly(root, tmp_path):
    sizes = [16, 8, 12, 24]
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5)
    workers = {"num_workers": 1, "worker_type": "process", "persistent_workers": True}
    model, dm = Recorder(sizes), make(root, val=root, **workers)
    means = dm.mean
    quiet_trainer(max_epochs=4, callbacks=[saver], enable_checkpointing=True).fit(model, dm)
    assert [x.shape[-1] for x in model.seen] == [16, 16, 8, 8, 12, 12, 24, 24]
    assert model.validated[-8:] == [16, 16, 8, 8, 12, 12, 24, 24]
    assert model.caches[0] == model.caches[1] == model.caches[2] != model.caches[3]
    assert dm.mean == means

    resumed = Recorder(sizes)
    dm = make(root, val=root, image_size=None)
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5)
    trainer = quiet_trainer(max_epochs=4, callbacks=[saver], enable_checkpointing=True)
    trainer.fit(resumed, dm, ckpt_path=tmp_path / "step=5.ckpt")
    assert list(map(as_bytes, resumed.seen)) == list(map(as_bytes, model.seen[5:]))


@pytest.mark.parametrize("place", ["augment", "views"])
def test_random_erasing_acts_after_normalisation(root, place):
    erasing = [A.RandomErasing(1, "const")]
    options = (
        {"augment": erasing, "mixup": 1}
        if place == "augment"
        else {"views": [{"augment": erasing}]}
    )
    x, _ = next(iter(make(root, normalize="imagenet", **options).train_dataloader()))
    x = x if place == "augment" else x[0]
    assert (x == 0).all(1).flatten(1).any(1).all()


def test_views_come_from_yaml_and_go_with_extras(root):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(ImageFolderDataModule, "data")
    config = parser.parse_string(
        f"""
        data:
          root: {root}
          image_size: 16
          extras: [index]
          repeats: 2
          views:
            - augment: [RandAugment, {{class_path: Solarize, init_args: {{p: 1}}}}]
            - {{size: 8, crop_scale: [0.1, 0.3], count: 2}}
        """
    )
    dm = parser.instantiate(parser.parse_string(parser.dump(config))).data
    assert dm.views[0].augment == [A.RandAugment(), A.Solarize(p=1)]
    x, y, extras = next(iter(dm.train_dataloader()))
    assert [view.shape[-1] for view in x] == [16, 8, 8]
    assert len(y) == len(extras["index"]) == 2 * len(extras["index"].unique())
