import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, TokenDataModule
from datamodules.loading.source import Step
from datamodules.text.pretraining import windows
from tests.text.pretraining.reading import in_order, read, stream_of

IDS = np.arange(100, 200)


def write_llmc(path, ids, magic=20240520, dtype="<u2"):
    path.write_bytes(struct.pack("<3i1012x", magic, 1, len(ids)) + ids.astype(dtype).tobytes())
    return path


def write_megatron(prefix, ids, lengths, documents):
    ids.astype("<i4").tofile(f"{prefix}.bin")
    offsets = (np.cumsum(lengths) - lengths) * 4
    tables = np.array(lengths, "<i4"), offsets.astype("<i8"), np.array(documents, "<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, len(lengths), len(documents))
    prefix.with_suffix(".idx").write_bytes(header + b"".join(t.tobytes() for t in tables))
    return prefix


def test_every_format_gives_its_ids(tmp_path):
    wide = IDS + 119_000
    IDS.astype(np.uint16).tofile(tmp_path / "nano.bin")
    wide.astype(np.uint32).tofile(tmp_path / "wide.bin")
    np.save(tmp_path / "rows.npy", wide.reshape(10, 10).astype(">i4"))
    megatron = write_megatron(tmp_path / "corpus", wide, [40, 60], [0, 1, 2])
    for data in (tmp_path / "nano.bin", write_llmc(tmp_path / "a.bin", IDS), IDS, IDS.tolist()):
        assert read(data) == IDS.tolist()
    for data in (
        write_llmc(tmp_path / "b.bin", wide, 20240801, "<u4"),
        tmp_path / "rows.npy",
        torch.tensor(wide),
        *(f"{megatron}{ending}" for ending in ("", ".bin", ".idx", ".*")),
    ):
        assert read(data) == wide.tolist()
    assert read(tmp_path / "wide.bin", dtype="uint32") == wide.tolist()
    assert read(tmp_path / "wide.bin", vocab_size=119_547) == wide.tolist()


def test_a_folder_has_its_splits_by_name_and_its_shards_in_natural_order(tmp_path):
    for number, ids in enumerate(np.split(IDS, 20)):
        write_llmc(tmp_path / f"web_train_{number}.bin", ids)
    write_llmc(tmp_path / "web_val_0.bin", IDS[:10] + 500)
    (tmp_path / "input.txt").write_text("the text that they came from")
    data = in_order(tmp_path)
    assert stream_of(data.train_dataloader()) == IDS.tolist()
    assert stream_of(data.val_dataloader()) == list(range(600, 610))


def test_the_tail_is_held_out_and_only_padding_has_no_loss():
    data = TokenDataModule(IDS, 8, val_split=0.15, batch_size=16)
    ((train,), (val,)) = data.train_dataloader(), data.val_dataloader()
    assert train["labels"].equal(train["input_ids"]) and train["labels"].max() == 187
    assert train["num_items_in_batch"] == 11 * 7
    assert val["labels"].tolist() == [list(range(188, 196)), [196, 197, 198, 199, *[-100] * 4]]
    assert val["attention_mask"].equal((val["labels"] >= 0).long())


@given(
    st.lists(st.lists(st.integers(0, 4), max_size=20), min_size=1, max_size=5),
    st.integers(2, 9),
    st.booleans(),
)
def test_windows_cover_the_stream_and_their_loss_is_counted_exactly(shards, seq_len, isolate):
    shards = [np.array(ids, np.uint16) for ids in [*shards, [1, 0, 2]]]
    whole = np.concatenate(shards).tolist()
    loader = in_order(shards, seq_len, isolate_documents=isolate, eos_token_id=0).train_dataloader()
    rows = np.append(np.arange(len(loader.dataset)), -1)
    batch = loader.source.read(Step(rows, rows, "train"))
    kept = whole[: len(whole) - (len(whole) % seq_len == 1)]
    assert batch["input_ids"].flatten()[: len(kept)].tolist() == kept
    counts = (batch["labels"][:, 1:] != -100).sum(1).tolist()
    assert counts == [*loader.source.loss_tokens(rows[:-1]), 0]
    if isolate:
        positions = [0]
        for at in range(1, len(kept)):
            positions.append(0 if at % seq_len == 0 or kept[at - 1] == 0 else positions[-1] + 1)
        assert batch["position_ids"].flatten()[: len(kept)].tolist() == positions
        assert batch["use_cache"] is False and "attention_mask" not in batch


def test_megatron_documents_come_from_the_index(tmp_path):
    write_megatron(tmp_path / "a", IDS[:5], [2, 1, 2], [0, 2, 3])
    write_megatron(tmp_path / "b", IDS[:3], [1, 2], [0, 1, 2])
    (batch,) = in_order(tmp_path, isolate_documents=True).train_dataloader()
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0, 0, 1]]
    with pytest.raises(DataError, match="eos_token_id"):
        read(IDS, isolate_documents=True)


def test_offsets_beyond_four_gigabytes(tmp_path):
    with (tmp_path / "big.bin").open("wb") as file:
        file.seek(2**33)
        file.write(IDS.astype(np.uint16).tobytes())
    data = TokenDataModule(tmp_path / "big.bin", 64, val_split=3e-8, vocab_size=200)
    assert stream_of(data.val_dataloader()) == IDS.tolist()


@pytest.mark.parametrize("checked_at_once", [True, False])
def test_an_id_beyond_the_vocabulary_is_named(tmp_path, monkeypatch, checked_at_once):
    monkeypatch.setattr(windows, "MOST_TOKENS_CHECKED_AT_ONCE", checked_at_once * 1000)
    paths = [write_llmc(tmp_path / "a.bin", IDS), write_llmc(tmp_path / "b.bin", IDS % 150 + 51)]
    data = in_order(paths, vocab_size=200)
    with pytest.raises(DataError, match=r"token 49 of \S+b.bin is 200, but the vocabulary has 200"):
        data.prepare_data()
        assert not checked_at_once
        list(data.train_dataloader())


def test_files_that_are_not_what_they_seem_are_refused(tmp_path):
    IDS.astype(np.int32).tofile(tmp_path / "wide.bin")
    (tmp_path / "odd.bin").write_bytes(bytes(33))
    cut = write_llmc(tmp_path / "cut.bin", IDS)
    cut.write_bytes(cut.read_bytes()[:-20])
    for data, message in [
        (tmp_path / "wide.bin", "probably wider"),
        (tmp_path / "odd.bin", "33 bytes"),
        (cut, "1,204 bytes.*1,224"),
        (write_megatron(tmp_path / "m", IDS, [90], [0, 1]), "400 bytes.*360"),
        (IDS / 2, "whole numbers"),
        (IDS - 101, "negative"),
        (IDS[:1], "nothing to predict"),
        (tmp_path / "missing.bin", "missing.bin"),
    ]:
        with pytest.raises(DataError, match=message):
            read(data)
