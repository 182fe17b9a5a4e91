import lightning as L
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from augment import Compose, Flip, Normalize
from datamodules import CIFAR10DataModule, DataError, ImageFolderDataModule
from tests.images.photos import picture, plain, put, write

PETS = [f"{label}/{number}.png" for label in ("cat", "dog") for number in range(10)]


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    return write(tmp_path_factory.mktemp("pets"), *PETS)


def test_a_default_batch_is_finished_floats_and_class_numbers(pets):
    x, y = next(iter(ImageFolderDataModule(pets).train_dataloader()))
    assert (x.shape, x.dtype, x.is_contiguous()) == ((18, 3, 224, 224), torch.float32, True)
    assert (y.shape, y.dtype) == ((18,), torch.int64)


def test_one_black_and_one_white_image_have_a_deviation_of_a_half(tmp_path):
    for name, shade in {"train/1.png": 0, "train/2.png": 255, "val/3.png": 200}.items():
        put(tmp_path / name, Image.new("L", (5, 9), shade))
    dm = ImageFolderDataModule(tmp_path)
    assert dm.mean == dm.std == pytest.approx((0.5, 0.5, 0.5))


def test_validation_is_fixed_and_has_hard_labels_with_every_augmentation_on(pets):
    dm = ImageFolderDataModule(pets, image_size=8, mixup=1, cutmix=1, balance="oversample")
    ((x, y),), ((again, _),) = dm.val_dataloader(), dm.val_dataloader()
    assert torch.equal(x, again)
    assert y.tolist() == [0, 1]
    assert next(iter(dm.train_dataloader()))[1].shape == (18, 2)


@pytest.mark.parametrize("storage", ["raw", "jpeg", "none"])
def test_a_transform_gets_whole_colour_images_at_full_size(tmp_path, storage):
    put(tmp_path / "grey.png", picture(0, 50, 70).convert("L"))
    ((x, _),) = plain(
        tmp_path, transform=v2.Identity(), eval_transform=v2.Identity(), storage=storage
    ).predict_dataloader()
    assert x.shape == (1, 3, 50, 70)
    assert abs(x[0, 2].numpy() - np.asarray(picture(0, 50, 70).convert("L"), float)).max() < 6


def test_albumentations_draws_differ_by_sample_and_epoch_but_not_by_workers(tmp_path):
    A = pytest.importorskip("albumentations")
    for number in range(20):
        put(tmp_path / f"{number}.png", picture(0, 40, 40))

    def two_epochs(workers):
        pipeline = A.Compose([A.RandomCrop(8, 8), A.GaussNoise(p=1)])
        options = {"transform": pipeline, "clean": False, "batch_size": 5, "num_workers": workers}
        loader = plain(tmp_path, **options).train_dataloader()
        return torch.cat([*loader, *loader])

    inline = two_epochs(0)
    assert len(inline.unique(dim=0)) == 40
    assert torch.equal(inline, two_epochs(2))


def test_a_checkpoint_overrides_what_new_images_would_give(pets, tmp_path):
    trained = ImageFolderDataModule(pets, image_size=(6, 10), channels=1, resize="pad")
    torch.save(trained.state_dict(), tmp_path / "state.pt")
    dm = ImageFolderDataModule(
        write(tmp_path / "new", "dog/1.png", "dog/2.png"), val_split=0, task="classification"
    )
    dm.prepare_data()
    dm.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    ((x, y),) = dm.train_dataloader()
    assert (dm.classes, dm.mean, x.shape, y.tolist()) == (
        ["cat", "dog"],
        trained.mean,
        (2, 1, 6, 10),
        [1, 1],
    )


class Passing(L.LightningModule):
    def predict_step(self, batch):
        return batch


def predict(dm):
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    return trainer.predict(Passing(), dm)


def test_predicting_is_not_stopped_by_faults_that_matter_only_in_training(pets, tmp_path):
    for name in ("june/1.png", "june/2.png", "july/1.png", "3.png"):
        put(tmp_path / name, picture(0))
    dm = ImageFolderDataModule(tmp_path)
    dm.load_state_dict(ImageFolderDataModule(pets, image_size=8).state_dict())
    ((x, index),) = predict(dm)
    assert sorted(dm.items(index)) == sorted(map(str, tmp_path.rglob("*.png")))
    assert x.shape == (4, 3, 8, 8)
    with pytest.raises(DataError, match="'july', 'june', which the checkpoint was not trained on"):
        dm.setup("fit")


def test_predicting_without_a_checkpoint_scales_by_the_training_split(pets):
    dm = ImageFolderDataModule(pets, image_size=8, val_split=0.5)
    predict(dm)
    assert dm.mean == ImageFolderDataModule(pets, image_size=8, val_split=0.5).mean


@pytest.mark.parametrize(
    "options",
    [
        {"image_size": 0},
        {"image_size": (8, 8, 3)},
        {"crop_scale": (0.5, 0.1)},
        {"crop_scale": 0.5},
        {"resize": "fit"},
        {"channels": 0},
        {"value_range": (5, 5)},
        {"storage": "png"},
        {"max_size": -1},
        {"jpeg_quality": 101},
        {"classes": "cat"},
        {"classes": ["cat", "cat"]},
        {"labels": [0, 1]},
        {"group_by": 3},
        {"val": 0.2},
    ],
)
def test_a_wrong_argument_is_named_at_construction(pets, options):
    with pytest.raises(DataError, match=next(iter(options))):
        ImageFolderDataModule(pets, **options)


def test_a_checkpoint_is_not_evaluated_without_the_eval_transform_it_was_trained_with(pets):
    resize = v2.Resize((8, 8))
    state = plain(pets, transform=resize, eval_transform=resize).state_dict()
    (forgetful := plain(pets)).load_state_dict(state)
    with pytest.raises(DataError, match="trained with .*eval_transform"):
        forgetful.predict_dataloader()
    (same := plain(pets, eval_transform=resize)).load_state_dict(state)
    assert len(next(iter(same.predict_dataloader()))[0]) == 20


@pytest.mark.parametrize("module", [ImageFolderDataModule, CIFAR10DataModule])
def test_a_normalize_among_the_augmentations_is_refused(pets, module):
    for augment in ([Normalize(0.5, 0.25)], [Compose([Flip(), Normalize(0.5, 0.25)])]):
        with pytest.raises(DataError, match=r"normalize=\(\[0.5\], \[0.25\]\)"):
            module(pets, augment=augment)


def test_pipelines_that_normalise_differently_are_refused(pets):
    floats = [v2.Resize((8, 8)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    normalised = v2.Compose([*floats, v2.Normalize([0.5] * 3, [0.25] * 3)])
    options = {"transform": normalised, "val_split": 0.25}
    with pytest.raises(DataError, match="Give both the same Normalize"):
        plain(pets, eval_transform=v2.Compose(floats), **options).val_dataloader()
    assert len(plain(pets, eval_transform=normalised, **options).val_dataloader()) == 1
