"""The same files give the same batches, wherever they lie."""

import shutil

import pytest
import torch

from datamodules.loading.transfer import tensors_in
from tests.s3_server import REFUSED_KEY, SECRET


class Address(str):
    def __truediv__(self, name):
        return Address(f"{self}/{name}")


def batches_of(dm):
    dm.setup("fit")
    loaders = (dm.train_dataloader(), dm.val_dataloader())
    return [
        tensor.clone() for loader in loaders for batch in loader for tensor in tensors_in(batch)
    ]


def test_a_folder_a_zip_and_s3_give_the_same_batches(case, s3, tmp_path, monkeypatch):
    if not any(case.folder.iterdir()) or not case.reads_addresses:
        pytest.skip("it is not given files")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", REFUSED_KEY)  # Only storage_options can get in.
    options = {"num_workers": 0, "storage_options": s3.options}
    expected = batches_of(case.make(num_workers=0))
    for address in (
        shutil.make_archive(tmp_path / "a", "zip", case.folder),
        s3.upload(case.folder),
    ):
        dm = type(case)(Address(address)).make(**options)
        torch.testing.assert_close(batches_of(dm), expected, rtol=0, atol=0)
        assert SECRET not in str([dm, dm.hparams, dm.state_dict(), dm.summary()])
    assert s3.bytes_sent
