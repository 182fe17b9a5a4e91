import pytest

from recipes import sample_data


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("name", sample_data.__all__)
def test_it_is_the_same_each_time_and_replaces_nothing(name, tmp_path, caplog):
    make = getattr(sample_data, name)
    for folder in ("a", "b"):
        assert make(tmp_path / folder / "made") == tmp_path / folder / "made"
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != {}

    (tmp_path / "a" / "mine").write_text("mine")
    before = contents(tmp_path)
    make(tmp_path / "a" / "mine")
    make(tmp_path / "a")
    assert contents(tmp_path) == before
    assert caplog.text.count("already exists") == 2


def test_an_empty_folder_is_filled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(IsADirectoryError):
        sample_data.chats(".")
    sample_data.arrays(".")
    assert sorted(p.name for p in tmp_path.iterdir()) == ["x.npy", "y.npy"]
