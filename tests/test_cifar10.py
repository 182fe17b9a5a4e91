import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from datamodules import CIFAR10DataModule, DataError
from datamodules.cache import Mapped
from datamodules.images.small import Jitter, ResidentSmallImages, SmallImages
from datamodules.loading.source import Step
from tests import cifar_files
from tests.training import Toy, quiet_trainer, ready

IMAGES, LABELS = cifar_files.made_up()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cifar_files.write_python(tmp_path_factory.mktemp("cifar"), IMAGES, LABELS).parent


@pytest.fixture(scope="module")
def oblong_images(tmp_path_factory):
    np.save(path := tmp_path_factory.mktemp("small") / "images.npy", IMAGES[0, :, :7, :11].copy())
    return Mapped(path)


def whole(loader):
    x, y = zip(*loader, strict=True)
    return torch.cat(x), torch.cat(y)


def archive(writer, kind):
    def write(place, *data):
        inner = writer(place / "unpacked", *data)
        shutil.make_archive(place / "cifar-10", kind, inner.parent, inner.name)
        shutil.rmtree(inner.parent)

    return write


WRITERS = {
    "python": cifar_files.write_python,
    "python-2": lambda *given: cifar_files.write_python(*given, protocol=2),
    "python-5": lambda *given: cifar_files.write_python(*given, protocol=5),
    "binary": cifar_files.write_binary,
    "parquet": cifar_files.write_parquet,
    "python.tar.gz": archive(cifar_files.write_python, "gztar"),
    "binary.zip": archive(cifar_files.write_binary, "zip"),
    "inner/binary.zip": lambda place, *data: WRITERS["binary.zip"](place / "inner", *data),
}


@pytest.mark.parametrize("layout", WRITERS)
def test_every_layout_gives_the_same_pixels(tmp_path, layout):
    WRITERS[layout](tmp_path, IMAGES, LABELS)
    options = {"normalize": "raw", "crop": False, "flip": False, "shuffle": False, "val_split": 0}
    data = CIFAR10DataModule(tmp_path, download=False, **options)
    for loader, part in (
        (data.train_dataloader(), slice(5)),
        (data.test_dataloader(), slice(5, 6)),
    ):
        x, y = whole(loader)
        assert np.array_equal(x.permute(0, 2, 3, 1), np.concatenate(IMAGES[part]))
        assert y.dtype == torch.int64 and y.tolist() == LABELS[part].ravel().tolist()


@given(st.integers(0, 6), st.booleans(), st.booleans(), st.integers(0, 99))
def test_crops_are_windows_of_the_padded_image_on_any_device(
    oblong_images, padding, reflect, flip, key
):
    jitter = Jitter(padding, reflect, flip)
    source = SmallImages(oblong_images, LABELS[0], jitter)
    step = Step(np.arange(30) % 10, np.arange(30), "train", key=key)
    x, _ = source.read(step)
    sides = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    padded = np.pad(oblong_images.array, sides, "reflect" if reflect else "constant")
    for image, (row, top, left, mirrored) in zip(x, jitter.draw(step).T, strict=True):
        window = padded[row, top : top + 7, left : left + 11]
        assert np.array_equal(image.permute(1, 2, 0), window[:, ::-1] if mirrored else window)
    assert ResidentSmallImages(source, torch.device("cpu")).read(step)[0].equal(x)


def test_shifts_and_flips_are_even_and_alternating_flips_alternate():
    rows = np.arange(32_400)
    _, tops, lefts, flips = Jitter(4, flip=True).draw(Step(rows, rows, "train"))
    counts = np.bincount((tops * 9 + lefts) * 2 + flips)
    assert len(counts) == 162 and counts.min() > 150 and counts.max() < 250
    jitter = Jitter(flip=True, alternate_from=0)
    first, second = (jitter.draw(Step(rows, rows, "train", epoch))[3] for epoch in (0, 1))
    assert np.all(first != second) and first.mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("channels_last", [False, True])
def test_statistics_are_the_training_splits(folder, channels_last):
    data = CIFAR10DataModule(folder, crop=False, flip=False, channels_last=channels_last)
    x, _ = next(iter(data.train_dataloader()))
    assert x.dtype == torch.float32 and len(x) == 45 and x.is_contiguous() != channels_last
    assert x.mean((0, 2, 3)).abs().max() < 1e-4 and (x.std((0, 2, 3)) - 1).abs().max() < 1e-4


def test_black_and_white_images_have_a_deviation_of_a_half(tmp_path):
    images = np.zeros_like(IMAGES)
    images[:, ::2] = 255
    cifar_files.write_binary(tmp_path, images, LABELS)
    assert CIFAR10DataModule(tmp_path, val_split=0).std == pytest.approx([0.5] * 3)


def test_the_real_data_has_its_known_statistics(real_data, tmp_path):
    sheets = [real_data / "cifar10" / f"{name}.webp" for name in cifar_files.NAMES]
    images = [
        np.asarray(Image.open(sheet).convert("RGB")).reshape(100, 32, 100, 32, 3).swapaxes(1, 2)
        for sheet in sheets
    ]
    labels = [np.array(list(s.with_suffix(".labels").read_text().strip()), int) for s in sheets]
    cifar_files.write_binary(tmp_path, [sheet.reshape(-1, 32, 32, 3) for sheet in images], labels)
    data = CIFAR10DataModule(tmp_path, val_split=0, cache_dir=tmp_path / "cache")
    assert data.mean == pytest.approx([0.49140, 0.48216, 0.44653], abs=1e-5)
    assert data.std == pytest.approx([0.24703, 0.24349, 0.26159], abs=1e-5)
    data = CIFAR10DataModule(tmp_path, cache_dir=tmp_path / "cache")
    assert data.report.counts == {"train": 45_000, "val": 5000, "test": 10_000}
    shutil.rmtree(tmp_path)


def test_mixing_stops_for_the_last_epochs_and_labels_keep_their_shape(folder):
    labels = []
    model = Toy(lambda batch: labels.append(batch[1]) or batch[1][:, :3])
    data = CIFAR10DataModule(folder, cutmix=1.0, mix_off_epochs=1)
    quiet_trainer(max_epochs=2).fit(model, data)
    assert [y.shape for y in labels] == [(45, 10)] * 2
    assert [bool(y.amax(1).eq(1).all()) for y in labels] == [False, True]


@pytest.mark.parametrize(
    "transform",
    [
        transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]),
        v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]),
        transforms.CenterCrop(32),
    ],
    ids=["v1-floats", "v2-floats", "pixels"],
)
def test_a_transforms_result_is_normalised_exactly_once(folder, transform):
    options = {"normalize": (0.5, 0.25), "crop": False, "flip": False, "num_workers": 0}
    ours, theirs = (
        whole(ready(CIFAR10DataModule(folder, transform=t, **options)).train_dataloader())[0]
        for t in (None, transform)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("transform", [transforms.ToTensor(), transforms.Resize(48)])
def test_a_transform_that_evaluation_would_not_match_is_an_error(folder, transform):
    with pytest.raises(DataError, match="eval_transform"):
        ready(CIFAR10DataModule(folder, transform=transform))
    ready(CIFAR10DataModule(folder, transform=transform, eval_transform=transform))


def test_two_transforms_of_different_scale_are_an_error(folder):
    uint8, unit = transforms.RandomHorizontalFlip(), transforms.ToTensor()
    with pytest.raises(DataError, match="^eval_transform returns floats"):
        ready(CIFAR10DataModule(folder, transform=uint8, eval_transform=unit))


def test_a_checkpoint_is_not_evaluated_without_its_eval_transform(folder):
    data = CIFAR10DataModule(folder)
    data.load_state_dict(CIFAR10DataModule(folder, eval_transform=v2.Grayscale(3)).state_dict())
    with pytest.raises(DataError, match="Give eval_transform again"):
        data.test_dataloader()


class Command:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_with_anything_but_arrays_is_refused_unexecuted(tmp_path):
    batch = cifar_files.write_python(tmp_path, IMAGES, LABELS) / "data_batch_3"
    batch.write_bytes(pickle.dumps({b"data": Command(tmp_path / "ran")}))
    with pytest.raises(DataError, match="data_batch_3.*refused"):
        CIFAR10DataModule(tmp_path).prepare_data()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", ["python", "binary", "parquet", "python.tar.gz", "binary.zip"])
def test_a_cut_file_is_named_and_left_in_place(tmp_path, layout):
    WRITERS[layout](tmp_path, IMAGES, LABELS)
    victim = min(path for path in tmp_path.rglob("*") if path.is_file())
    victim.write_bytes(victim.read_bytes()[:-3000])
    with pytest.raises(DataError, match=f"{victim.name}.*(Replace it|Copy it again)"):
        CIFAR10DataModule(tmp_path, download=False).prepare_data()
    assert victim.exists()


def test_a_missing_folder_or_batch_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="data_dir .*nowhere"):
        CIFAR10DataModule(tmp_path / "nowhere", download=False).prepare_data()
    (cifar_files.write_python(tmp_path, IMAGES, LABELS) / "test_batch").unlink()
    with pytest.raises(FileNotFoundError, match="test_batch"):
        CIFAR10DataModule(tmp_path, download=False).prepare_data()
