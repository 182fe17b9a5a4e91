import json

import pytest

from datamodules import ImageCaptionDataModule, ImageFolderDataModule
from datamodules.errors import DataError
from tests.sources.packing import PLAIN, pack, picture, samples_of

CLASSES = {n: str(n % 3) for n in range(12)}


def write_shards(folder, keys, names=("train-0000", "train-0001")):
    """Each shard has six samples, under the same names as in the others."""
    for shard, name in enumerate(names):
        files = {}
        for place in range(6):
            number = 6 * shard + place
            own = {"png": picture(number), **keys(number)}
            files |= {f"s{place}.{key}": value for key, value in own.items()}
        pack(folder / f"{name}.tar", files)
    return folder


def with_class(number):
    return {"cls": b"%d\n" % (number % 3), "depth.npy": b"?"}


def test_shards_are_named_by_braces_a_glob_a_folder_or_a_list(tmp_path, s3):
    write_shards(tmp_path, with_class)
    listed = [tmp_path / "train-0000.tar", tmp_path / "train-0001.tar"]
    remote = s3.upload(tmp_path)
    patterns = (
        f"{top}/{name}.tar" for top in (tmp_path, remote) for name in ("train-{0000..0001}", "*")
    )
    for root in (*patterns, tmp_path, listed, remote):
        dm = ImageFolderDataModule(root, **PLAIN)
        assert samples_of(dm) == CLASSES
        assert "Unused key: 'depth.npy'" in dm.summary()
        assert "non-image" not in dm.summary()


def test_held_out_shards_are_not_trained_on(tmp_path):
    write_shards(tmp_path / "a", with_class, ["train-0", "train-1", "val-0"])
    write_shards(tmp_path / "b", with_class, ["0", "1", "2"])
    for dm in (
        ImageFolderDataModule(tmp_path / "a", **PLAIN),
        ImageFolderDataModule(tmp_path / "b", val=tmp_path / "b/2.tar", **PLAIN),
    ):
        assert samples_of(dm) == CLASSES
        assert dm.report.counts["val"] == 6


def test_the_fields_of_json_are_columns(tmp_path):
    def fields(n):
        return {"json": json.dumps({"label": n % 3, "kind": "xy"[n % 2], "url": "?"}).encode()}

    dm = ImageFolderDataModule(write_shards(tmp_path, fields), **PLAIN)
    assert samples_of(dm) == CLASSES
    assert "'kind', 'url'" in dm.summary()
    dm = ImageFolderDataModule(tmp_path, label_column="kind", ignore="url", **PLAIN)
    assert samples_of(dm) == {n: "xy"[n % 2] for n in CLASSES}


def test_two_pictures_in_a_sample_are_a_tie(tmp_path):
    write_shards(tmp_path, lambda n: with_class(n) | {"right.png": picture(n + 12)})
    with pytest.raises(DataError, match=r"ignore=\['right.png'\]"):
        ImageFolderDataModule(tmp_path, **PLAIN).prepare_data()
    assert samples_of(ImageFolderDataModule(tmp_path, ignore="right.png", **PLAIN)) == CLASSES


def test_captions_come_from_text_or_json_as_img2dataset_writes_them(tmp_path):
    def captions(n):
        fields = {"caption": f"field {n}", "url": f"u{n}", "width": 16}
        return {"txt": b"text %d" % n, "json": json.dumps(fields).encode()}

    write_shards(tmp_path, captions, ["00000", "00001"])
    (tmp_path / "00000.parquet").write_bytes(b"")
    dm = ImageCaptionDataModule(tmp_path, **PLAIN)
    assert samples_of(dm) == {n: f"text {n}" for n in CLASSES}
    assert "Unused columns: 'url', 'width'" in dm.summary()
    for choice in ({"captions": ".json"}, {"caption_column": "caption"}, {"ignore": "txt"}):
        dm = ImageCaptionDataModule(tmp_path, **choice, **PLAIN)
        assert samples_of(dm) == {n: f"field {n}" for n in CLASSES}


def test_shards_of_class_folders_need_no_other_keys(tmp_path):
    for part in range(2):
        own = range(6 * part, 6 * part + 6)
        pack(tmp_path / f"{part}.zip", {f"p{part}/{n % 3}/cat.{n}.png": picture(n) for n in own})
    assert samples_of(ImageFolderDataModule(tmp_path, **PLAIN)) == CLASSES


def test_a_range_of_shards_that_grows_keeps_one_cache(tmp_path):
    write_shards(tmp_path, with_class, ["0", "1", "2"])
    for last in (1, 2):
        root = f"{tmp_path}/{{0..{last}}}.tar"
        dm = ImageFolderDataModule(root, cache_dir=tmp_path / "cache", **PLAIN)
        assert samples_of(dm) == {n: str(n % 3) for n in range(6 * last + 6)}
    assert len(list(tmp_path.glob("cache/images-*"))) == 1
