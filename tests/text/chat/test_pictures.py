"""Chats with pictures give what the model's own processor gives, padded or packed."""

import base64
import json
import shutil

import lightning as L
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from datamodules import DataError
from datamodules.cache import drafts
from datamodules.images.quality import search
from datamodules.text.chat.pictures import store
from recipes.causal_lm import CausalLM
from tests.cache.elsewhere import WithoutTheCache, entries_in
from tests.text.chat.vision_models import FAMILIES, make_model, make_processor
from tests.text.support import chat, module, trained
from tests.training import quiet_trainer

SIZES = {"a": (40, 60), "b": (70, 30), "c": (32, 32)}
ROWS = [
    chat("<image>what is it", "four", "and two", "it is") | {"images": ["a.png"]},
    chat("hello", "there") | {"images": []},
    chat("two <image> plus <image>", "two") | {"images": ["b.png", "c.png"]},
    chat("how", "you", "<image>\nand", "the number") | {"images": ["c.png"]},
]


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    for name, size in SIZES.items():
        small = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
        small.resize(size, Image.Resampling.NEAREST).save(tmp_path / f"{name}.png")
    return tmp_path


def from_file(folder, rows, family="qwen", tokenizer=None, **options):
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return module(folder / "chats.jsonl", tokenizer or make_processor(family), **options)


def test_what_reads_the_cache_is_built_here_if_the_workers_cannot(folder, monkeypatch):
    monkeypatch.setattr(drafts, "sync", lambda path: None)  # Its thread would miss the folder.
    data = from_file(folder, ROWS, cache_dir=folder / "here")
    data.prepare()
    data.cache_dir = folder / "elsewhere"
    with pytest.warns(UserWarning, match="A worker cannot open the cache's files"):
        data.prepare(WithoutTheCache(folder / "elsewhere"))
    assert entries_in(folder / "elsewhere") == entries_in(folder / "here")


def test_pictures_are_read_from_beside_data_in_an_archive_or_a_bucket(folder, s3, tmp_path_factory):
    expected = first_batch(from_file(folder, ROWS, val_split=0))
    archive = shutil.make_archive(tmp_path_factory.mktemp("packed") / "a", "gztar", folder)
    for place in (archive, s3.upload(folder)):
        data = module(f"{place}/chats.jsonl", make_processor("qwen"), val_split=0)
        assert_same(first_batch(data), expected)


def first_batch(data):
    return next(iter(data.train_dataloader()))


def assert_same(found, expected):
    for name, values in expected.items():
        assert not torch.is_tensor(values) or torch.equal(found[name], values), name


def processed(processor, folder, rows):
    """The batch that the processor itself gives."""
    conversations = []
    for row in rows:
        names, messages = iter(row["images"]), []
        for message in row["messages"]:
            texts = message["content"].replace("<image>", "\0<image>\0").split("\0")
            parts = [
                {"type": "image", "image": Image.open(folder / next(names))}
                if text == "<image>"
                else {"type": "text", "text": text}
                for text in filter(None, texts)
            ]
            messages.append(message | {"content": parts})
        conversations.append(messages)
    options = {"padding": True, "padding_side": "right"}
    return processor.apply_chat_template(
        conversations,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_cached", [True, False])
def test_a_batch_is_the_processors_own(folder, family, is_cached, monkeypatch):
    if not is_cached:
        monkeypatch.setattr(store, "MOST_CACHED_BYTES", 0)
    data = from_file(folder, ROWS, family, num_workers=0)
    assert ("pixels are cached" in data.summary()) == is_cached
    batch = first_batch(data)
    rows = sorted(
        ROWS, key=lambda row: -processed(data.processor, folder, [row])["input_ids"].numel()
    )
    expected = processed(data.processor, folder, rows)
    assert batch.keys() - expected.keys() == {"labels", "num_items_in_batch"}
    assert_same(batch, expected)
    replies = [[text.partition("<")[0].strip() for text in texts] for texts in trained(data)]
    assert replies == [["four", "it is"], ["there"], ["two"], ["you", "the number"]]


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_logits_equal_those_of_each_chat_alone(folder, family):
    rows = [*ROWS, *(chat("<image>a", "two " * n) | {"images": ["b.png"]} for n in (1, 30))]
    data, model = from_file(folder, rows, family, packing=True), make_model(family)
    data.max_length = 3 * int(data.parts["train"].data.table["length"].max())
    batch = first_batch(data)
    assert 1 < len(batch["input_ids"]) < len(rows)
    packed, ids = model(**batch).logits.flatten(0, 1), batch["input_ids"].flatten()
    for row in rows:
        alone = processed(data.processor, folder, [row])
        own = alone["input_ids"][0]
        (start,) = (ids.unfold(0, len(own), 1) == own).all(1).nonzero()[0]
        expected = model(**alone).logits[0]
        torch.testing.assert_close(packed[start : start + len(own)], expected, atol=1e-4, rtol=0)


def test_a_module_that_holds_back_qwens_text_positions_is_refused(folder):
    data = from_file(folder, ROWS, packing=True, val=folder / "chats.jsonl")
    network, trainer = L.LightningModule(), L.Trainer(barebones=True, accelerator="cpu")
    network.model = make_model("qwen")
    network.validation_step = lambda batch, *_: network.model(**batch).loss
    trainer.validate(network, data)
    network.validation_step = lambda batch, *_: network.model(
        **batch | {"position_ids": batch["position_ids"][1:]}
    )
    with pytest.raises(DataError, match="apart"):
        trainer.validate(network, data)


def test_every_way_to_give_a_picture_gives_the_same_batch(folder, monkeypatch):
    monkeypatch.chdir(folder)
    content, image = (folder / "a.png").read_bytes(), Image.open(folder / "a.png")
    encoded, text = base64.b64encode(content).decode(), {"type": "text", "text": "what"}
    parts = [
        {"type": "image", "image": image},
        {"type": "image", "path": folder / "a.png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
        {"inline_data": {"mime_type": "image/png", "data": encoded}},
    ]
    sources = [[chat([part, text], "four")] for part in parts]
    sources.append([chat([{"type": "image"}, text], "four") | {"images": [content]}])
    sources.append([{"image": "a.png", "question": "what", "answer": "four"}])
    datasets = pytest.importorskip("datasets")
    sources.append(datasets.Dataset.from_list([chat("<image>what", "four") | {"image": image}]))
    expected = first_batch(from_file(folder, [chat("<image>what", "four") | {"images": ["a.png"]}]))
    for source in sources:
        assert_same(first_batch(module(source, make_processor("qwen"))), expected)


def test_bad_rows_are_dropped_by_name_and_come_back_once_mended(folder):
    (folder / "broken.png").write_bytes((folder / "a.png").read_bytes()[:60])
    (folder / "copy.png").write_bytes((folder / "a.png").read_bytes())
    bad = {
        "missing.png: a missing": chat("<image>", "a") | {"images": ["missing.png"]},
        "broken.png": chat("<image>", "a") | {"images": ["broken.png"]},
        "not fetched": chat("<image>", "a") | {"images": ["https://example.invalid/a.png"]},
        "2 marks for pictures, and 1": chat("<image><image>", "a") | {"images": ["a.png"]},
        "0 marks for pictures, and 1": chat("no mark", "a") | {"images": ["a.png"]},
        "1 marks for pictures, and 0": chat("<image>", "a"),
        "input_audio": chat([{"type": "input_audio", "input_audio": {"data": "AA=="}}], "a"),
        "same chat as": ROWS[0] | {"images": ["copy.png"]},
    }
    good = [*ROWS, *(row | {"images": ["b.png"]} for row in (ROWS[0], ROWS[3]))]
    good += [chat(f"hello {number}", "there") for number in range(3)]
    data = from_file(folder, [*good, *bad.values()])
    reasons = {issue.item.rpartition(":")[2]: issue.reason for issue in data.report.dropped}
    assert len(reasons) == len(bad)
    for line, words in enumerate(bad, len(good) + 1):
        assert words in reasons[str(line)]
    Image.new("RGB", (40, 40)).save(folder / "missing.png")
    mended = module(folder / "chats.jsonl", make_processor("qwen"))
    assert mended.report.counts == {"train": len(good) + 1}
    assert [i.item[-3:] for i in mended.report.flagged if i.issue == "blank"] == [":10"]
    mended.drop = ["blank"]
    assert mended.report.counts == {"train": len(good)}


@pytest.mark.parametrize("column", ["videos", "audio"])
def test_audio_and_video_are_refused_by_name(folder, column):
    with pytest.raises(DataError, match=f"'{column}'"):
        from_file(folder, [ROWS[0] | {column: ["a.mp4"]}]).prepare_data()


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_no_cut_falls_inside_a_picture_and_no_picture_has_loss(folder, train_on):
    rows, model = [chat("hi <image> and <image>", "two two", "<image>", "b")], make_model("qwen")
    rows[0]["images"] = ["a.png", "b.png", "c.png"]
    data = from_file(folder, rows, train_on=train_on, max_lost=1)
    whole = first_batch(data)
    places = (whole["mm_token_type_ids"][0] == 1).nonzero()[:, 0].tolist()
    for max_length in (places[-1], places[1], places[-6]) if train_on == "all" else (places[-1],):
        data.max_length = max_length
        batch = first_batch(data)
        assert (batch["labels"][batch["mm_token_type_ids"] == 1] == -100).all()
        grids = batch.get("image_grid_thw", torch.zeros(0, 3))
        assert batch["mm_token_type_ids"].sum() == grids.prod(1).sum() / 4 < len(places)
        assert model(**batch).loss.isfinite()


def test_chats_that_share_a_picture_stay_on_one_side(folder):
    for number in range(20):
        Image.new("L", (28, 28), 9 * number).save(folder / f"{number}.png")
    rows = [chat(f"<image>ask {n // 20}", "yes") | {"images": [f"{n % 20}.png"]} for n in range(60)]
    data = from_file(folder, rows, val_split=0.25)
    train, val = ({row % 20 for row in data.parts[s].rows.array()} for s in ("train", "val"))
    assert len(val) == 5 and not train & val


def test_near_duplicate_pictures_stay_on_one_side_and_their_chats_are_not_flagged(folder):
    rng, rows = np.random.default_rng(0), []
    (folder / "small").mkdir()
    for number in range(12):
        picture = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((96, 96))
        picture.save(folder / f"{number}.png")
        picture.resize((64, 64)).save(folder / "small" / f"{number}.jpg")
        for path in (f"{number}.png", f"small\\{number}.jpg"):
            rows.append(chat(f"<image>ask {len(rows)}", "yes") | {"images": [path]})
    data = from_file(folder, [*rows, chat("hello", "there")], val_split=0.35)
    train, val = ({row // 2 for row in data.parts[s].rows.array()} for s in ("train", "val"))
    assert len(train | val) == 13 and len(val) >= 4 and not train & val
    assert "near duplicate" not in {issue.issue for issue in data.report.flagged}


def test_the_split_does_not_depend_on_where_the_data_lies(folder, monkeypatch, tmp_path_factory):
    def first_two_are_alike(hashes, *_):
        return np.array([0, 0, *range(2, len(hashes))]), np.zeros(len(hashes), np.float32)

    # Near its threshold, the real search also depends on the order of the pictures.
    monkeypatch.setattr(search, "find_groups", first_two_are_alike)
    rows = [chat(f"<image>ask {name}", "yes") | {"images": [f"{name}.png"]} for name in "bca"]
    rows.append(chat("hello", "there"))  # A group of over half the chats would not be joined.
    for _ in range(4):
        moved = shutil.copytree(folder, tmp_path_factory.mktemp("moved") / "data")
        keys = from_file(moved, rows, val_split=0.34).parts["train"].split_keys
        assert keys[0] == keys[1] != keys[2]


def test_a_saved_processor_is_found_by_name_and_the_report_shows_pictures(folder):
    make_processor("smolvlm").save_pretrained(folder / "model")
    expected = first_batch(from_file(folder, ROWS, "smolvlm", packing=True))
    data = module(folder / "chats.jsonl", folder / "model", packing=True)
    assert_same(first_batch(data), expected)
    assert data.show_batch()._repr_html_().count("data:image/") == 4


@pytest.mark.filterwarnings("error:.*could not be checked")
@pytest.mark.parametrize(("family", "lora_rank"), [("smolvlm", 2), ("qwen", 0), ("gemma", 0)])
def test_the_recipe_has_the_models_own_loss_and_saves_the_processor(folder, family, lora_rank):
    make_model(family).save_pretrained(folder / "base")
    data = from_file(folder, ROWS, family, packing=True, val=folder / "chats.jsonl")
    recipe = CausalLM(folder / "base", lora_rank=lora_rank, lr=0.01, output_dir=folder / "out")
    padded = first_batch(from_file(folder, ROWS, family))
    trainer = quiet_trainer(max_epochs=2)
    before = trainer.validate(recipe, data, verbose=False)[0]["val_loss"]
    assert before == pytest.approx(make_model(family)(**padded).loss.item(), rel=1e-4)
    trainer.fit(recipe, data)
    saved = transformers.AutoModelForImageTextToText.from_pretrained(folder / "out")
    again = first_batch(module(folder / "chats.jsonl", folder / "out"))
    assert_same(again, padded)
    assert saved(**again).loss < before


def test_a_tag_in_the_text_names_a_picture(folder):
    tagged = from_file(folder, [chat("<img>a.png</img>what is it", "four")])
    found = first_batch(tagged)
    marked = [chat("<image>what is it", "four") | {"images": ["a.png"]}]
    assert_same(found, first_batch(from_file(folder, marked)))


def test_all_pictures_of_a_file_start_from_one_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "data").mkdir()
    rows = [chat("<image>what", name) | {"images": [f"{name}.png"]} for name in SIZES]
    assert len(trained(from_file(folder / "data", rows))) == 3
    for name in "ab":
        shutil.copy(f"{name}.png", "data")
    (dropped,) = from_file(folder / "data", rows).report.dropped
    assert dropped.item.endswith(":3") and "c.png: a missing file" in dropped.reason


def test_pictures_with_grids_but_plain_positions_are_packed(folder):
    qwen = make_processor("qwen")
    images = transformers.VideoLlama3ImageProcessor(patch_size=7, min_pixels=196, max_pixels=4000)
    processor = transformers.VideoLlama3Processor(
        images, qwen.tokenizer, transformers.VideoLlama3VideoProcessor(), qwen.chat_template
    )
    padded = first_batch(from_file(folder, ROWS, tokenizer=processor))
    packed = first_batch(from_file(folder, ROWS, tokenizer=processor, packing=True))
    positions = [at for length in padded["attention_mask"].sum(1) for at in range(length)]
    assert sorted(packed["position_ids"][0].tolist()) == sorted(positions)
    assert packed["pixel_values"].shape == padded["pixel_values"].shape

    class Module(L.LightningModule):
        def test_step(self, batch):
            self.model(**batch)

    module_for_qwen = Module()
    module_for_qwen.model = make_model("qwen")
    shutil.copy(folder / "chats.jsonl", folder / "test.jsonl")
    data = from_file(folder, ROWS, tokenizer=processor, packing=True, test=folder / "test.jsonl")
    with pytest.raises(DataError, match="qwen2_vl model numbers.*packing=False"):
        quiet_trainer().test(module_for_qwen, data)
