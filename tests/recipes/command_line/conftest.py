import pytest

from tests.released.inputs import write_memmap


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with x.npy and y.npy."""
    (folder := tmp_path / "project").mkdir()
    write_memmap(folder)
    monkeypatch.chdir(folder)
    return folder
