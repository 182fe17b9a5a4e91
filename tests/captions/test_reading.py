import json

import datasets
import numpy as np
import pandas as pd
import pytest

from datamodules import DataError
from tests.captions.support import captioned, captions_in, issues, jsonl
from tests.images.photos import picture, put, write

EXPECTED = {"a.png": ["a cat, asleep", "un chat très las"], "b.png": ["007"], "c.png": ["a dog"]}
PAIRS = [(name, text) for name, texts in EXPECTED.items() for text in texts]


def as_text_files(root, name=lambda image: image[:-4] + ".txt"):
    for image, texts in EXPECTED.items():
        put(root / name(image), ("\ufeff" + "\r\n".join(texts) + "\r\n\r\n").encode())


def as_coco(root):
    images = [{"id": n, "file_name": name, "coco_url": name} for n, name in enumerate(EXPECTED)]
    annotations = [{"image_id": list(EXPECTED).index(name), "caption": t} for name, t in PAIRS]
    document = {"info": {}, "images": images, "annotations": annotations}
    put(root / "annotations/captions_train2017.json", json.dumps(document).encode())


def as_flickr(root):
    lines = (f"{name}#{n}\t{text}" for n, (name, text) in enumerate(PAIRS))
    (root / "captions.txt").write_text("\n".join(lines))


def as_karpathy(root):
    rows = [{"filename": k, "sentences": [{"raw": t} for t in v]} for k, v in EXPECTED.items()]
    (root / "captions.json").write_text(json.dumps({"images": rows, "dataset": "pets"}))


LAYOUTS = {
    "text files": as_text_files,
    "full names": lambda root: as_text_files(root, lambda image: image + ".caption"),
    "metadata": lambda root: jsonl(
        root / "metadata.jsonl", [{"file_name": k, "text": v} for k, v in EXPECTED.items()]
    ),
    "csv": lambda root: pd.DataFrame(PAIRS, columns=["image", "words"]).to_csv(
        root / "captions.csv"
    ),
    "csv of lists": lambda root: pd.DataFrame(EXPECTED.items(), columns=["file", "caption"]).to_csv(
        root / "metadata.csv", index=False
    ),
    "csv of arrays": lambda root: pd.DataFrame(
        {"file": list(EXPECTED), "caption": list(map(np.array, EXPECTED.values()))}
    ).to_csv(root / "metadata.csv", index=False),
    "parquet": lambda root: pd.DataFrame(PAIRS, columns=["file_name", "text"]).to_parquet(
        root / "metadata.parquet"
    ),
    "mapping": lambda root: (root / "captions.json").write_text(json.dumps(EXPECTED)),
    "coco": as_coco,
    "flickr": as_flickr,
    "karpathy": as_karpathy,
}


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "photos", *EXPECTED)
    return tmp_path / "photos"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_captions(root, layout):
    LAYOUTS[layout](root)
    dm = captioned(root)
    assert captions_in(dm) == EXPECTED
    assert not [one for one in dm.report if one.action in ("dropped", "skipped")]
    assert "Captions: " in dm.summary()


def test_captions_may_lie_in_a_folder_of_their_own(root, tmp_path):
    as_text_files(tmp_path / "texts")
    assert captions_in(captioned(root, tmp_path / "texts")) == EXPECTED


def test_a_text_file_may_be_one_caption(root):
    as_text_files(root)
    whole = captions_in(captioned(root, split_lines=False))["a.png"]
    assert whole == ["\n".join(EXPECTED["a.png"])]


def test_two_sources_are_a_tie(root):
    as_text_files(root)
    jsonl(root / "metadata.jsonl", [{"file_name": "a.png", "text": "other"}])
    with pytest.raises(DataError, match=r"'\.txt' or 'metadata\.jsonl'.*captions="):
        captioned(root).prepare_data()
    assert captions_in(captioned(root, ".txt")) == EXPECTED
    assert captions_in(captioned(root, "metadata.jsonl")) == {"a.png": ["other"]}


def test_no_captions_are_an_error_unless_predicting(root):
    with pytest.raises(DataError, match="No captions were found"):
        captioned(root).prepare_data()
    dm = captioned(root)
    dm.setup("predict")
    ((x, index),) = dm.predict_dataloader()
    assert len(x) == len(index) == 3


def test_what_lacks_its_other_half_is_reported(root):
    as_text_files(root)
    write(root, "bare.png", "latin.png")
    (root / "gone.txt").write_text("a bird")
    (root / "latin.txt").write_bytes("très".encode("latin-1"))
    dm = captioned(root)
    assert captions_in(dm) == EXPECTED
    assert list(issues(dm, "missing")) == ["gone.txt"]
    assert list(issues(dm, "uncaptioned")) == ["bare.png"]
    assert "UTF-8" in issues(dm, "unreadable caption")["latin.png"].reason


def test_metadata_means_the_images_of_its_own_folder(tmp_path):
    for split, names in {"train": "123", "val": "14"}.items():
        write(tmp_path, *(f"{split}/{name}.png" for name in names))
        rows = [{"file_name": f"{n}.png", "text": f"{split} {n}"} for n in "1234"]
        jsonl(tmp_path / split / "metadata.jsonl", rows)
    dm = captioned(tmp_path)
    assert captions_in(dm) == {f"train/{n}.png": [f"train {n}"] for n in "123"}
    assert captions_in(dm, "val") == {f"val/{n}.png": [f"val {n}"] for n in "14"}
    assert {"4.png", "2.png", "3.png"} == set(issues(dm, "missing"))


def test_an_image_with_a_held_out_caption_is_not_trained_on(root):
    splits = ["val", "train", "train", "train"]
    rows = [{"file": f, "text": t, "split": s} for (f, t), s in zip(PAIRS, splits, strict=True)]
    dm = captioned(root, jsonl(root / "rows.jsonl", rows))
    assert captions_in(dm, "val") == {"a.png": EXPECTED["a.png"]}
    assert "a.png" not in captions_in(dm)


def test_rows_of_a_data_set_that_repeat_an_image_are_one_sample():
    images = [picture(n) for n in (0, 0, 1, 1, 1, 2, 2)]
    data = datasets.Dataset.from_dict({"image": images, "text": list("abcdefg"), "id": range(7)})
    dm = captioned(data)
    assert list(captions_in(dm).values()) == [["a", "b"], ["c", "d", "e"], ["f", "g"]]
    assert not issues(dm, "clashing captions") and "'id'" in dm.summary()


def test_captions_in_a_data_frame(root):
    frame = pd.DataFrame(PAIRS, columns=["image", "caption"])
    assert captions_in(captioned(root, captions=frame)) == EXPECTED


def test_a_caption_in_brackets_is_no_list(root):
    texts = ['["Untitled" 1990]', "[1]", "[photo]"]
    dm = captioned(root, pd.DataFrame({"image": list(EXPECTED), "caption": texts}))
    assert list(captions_in(dm).values()) == [[text] for text in texts]


def test_coco_with_one_id_for_two_images_is_refused(root):
    images = [{"id": 1, "file_name": name} for name in EXPECTED]
    document = {"images": images, "annotations": [{"image_id": 1, "caption": "a cat"}]}
    put(root / "captions.json", json.dumps(document))
    with pytest.raises(DataError, match="one id to two images"):
        captioned(root).setup("fit")


def test_coco(real_data):
    dm = captioned(real_data / "vision/coco", image_size=64)
    found = captions_in(dm) | captions_in(dm, "val")
    assert len(found) == 33 and set(map(len, found.values())) == {5}
    assert not [one for one in dm.report.flagged if "caption" in one.issue] + dm.report.dropped
