import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from datamodules import DataError, MemmapDataModule
from datamodules.arrays.scaler import Scaler
from tests.arrays.reading import in_order, joined
from tests.training import ready


@pytest.fixture
def frame():
    rng, count = np.random.default_rng(0), 300
    columns = {
        "town": rng.choice(["Oslo", "Bern", "Lima"], count),
        "price": rng.normal(1e7, 2, count),
        "member": rng.random(count) < 0.3,
        "age": rng.integers(18, 80, count),
        "bought": rng.choice(["no", "yes"], count),
    }
    return pd.DataFrame(columns)


@pytest.fixture
def path(frame, tmp_path):
    frame.to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


def test_values_equal_scikit_learns_fitted_on_the_training_rows(frame, path):
    frame.loc[299, "town"] = "Rome"
    frame.to_csv(path, index=False)
    data = in_order(path, "bought", val_split=0.2, hold_out="tail", normalize="standard")
    x, y = joined(data.val_dataloader())
    numbers, texts = frame[["price", "age"]], frame[["town", "member"]]
    scaled = StandardScaler().fit(numbers[:240]).transform(numbers[240:])
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(texts[:240])
    others = [at for at, name in enumerate(data.feature_names) if name.endswith("(other)")]
    expected = np.hstack([scaled, encoder.transform(texts[240:])])
    assert np.abs(np.delete(x, others, 1) - expected).max() < 1e-5
    assert np.argwhere(x[:, others]).tolist() == [[59, 0]]
    assert [data.classes[number] for number in y] == frame.bought[240:].tolist()


def test_codes_have_a_place_for_rare_values(frame):
    frame.loc[:1, "town"] = "Rome"
    data = in_order(frame, "bought", categorical="codes", min_frequency=3)
    batch = joined(data.train_dataloader())
    assert list(batch) == ["numbers", "codes", "bought"] and data.code_counts == [4, 3]
    codes = frame.town.map({"Bern": 0, "Lima": 1, "Oslo": 2, "Rome": 3})
    assert batch["codes"].dtype == np.int64 and (batch["codes"] == np.c_[codes, frame.member]).all()
    assert "1 of the 4 values of 'town' are rare" in data.summary()


@pytest.mark.parametrize("options", [{}, {"normalize": "robust", "fill": "median"}])
def test_a_checkpoint_transforms_a_raw_row_as_training_did(frame, path, tmp_path, options):
    data = ready(in_order(path, "bought", **options))
    x, _ = joined(data.train_dataloader())
    torch.save({"MemmapDataModule": data.state_dict()}, tmp_path / "model.ckpt")
    scaler = Scaler.from_checkpoint(tmp_path / "model.ckpt")
    row = frame.iloc[5].to_dict()
    for raw in (row, frame.iloc[5], {name: str(value) for name, value in row.items()}):
        assert (scaler.transform(raw) == x[5]).all()
    assert (scaler.transform(frame) == x).all()
    assert scaler.transform([row | {"town": "Rome"}])[0, 2:6].tolist() == [0, 0, 0, 1]
    assert np.allclose(scaler.inverse_transform(x), frame[["price", "age"]])
    with pytest.raises(DataError, match="A row lacks the columns .'age'"):
        scaler.transform(frame.drop(columns="age"))

    new = MemmapDataModule(frame[5:6][["age", "member", "town", "price"]])
    new.load_state_dict(data.state_dict())
    new.setup("predict")
    assert (joined(new.predict_dataloader())[0] == x[5:6]).all()
    new.categorical = "codes"
    with pytest.raises(DataError, match="categorical is 'codes'"):
        new.setup("predict")


def test_a_table_of_text_alone(frame):
    x, y = joined(in_order(frame[["town", "member"]], "member").train_dataloader())
    assert x.shape == (300, 4) and x.dtype == np.float32 and (y == frame.member).all()


def test_suspicious_columns_are_flagged_and_others_are_not(frame, tmp_path):
    def flagged(table, labels):
        data = MemmapDataModule(table, labels, hold_out="tail")
        data.inspect(tmp_path / "report")
        return {(issue.issue, issue.item) for issue in data.report.flagged}

    assert flagged(frame, "bought") == flagged(frame, "price") == set()
    noise = np.random.default_rng(1).random(300)
    suspicious = frame.assign(
        receipt=frame.bought.map({"yes": "sent", "no": "unsent"}),
        paid=(frame.bought == "yes") * 5 + noise,
        shop=1,
        day=np.arange(300),
    )
    assert flagged(suspicious, "bought") == {
        ("gives the label away", "column 'receipt'"),
        ("gives the label away", "column 'paid'"),
        ("constant column", "column 'shop'"),
        ("shifted column", "column 'day'"),
    }
    taxed = frame.assign(tax=frame.price / 5)
    assert flagged(taxed, "price") == {("gives the label away", "column 'tax'")}


def test_raw_rows_as_a_service_gets_them(frame):
    scaler, row = ready(in_order(frame, "bought")).scaler, frame.iloc[0].to_dict()
    rows = [row | {"member": True}, row | {"member": False}]
    as_digits = [row | {"member": 1}, row | {"member": 0}]
    assert (scaler.transform(as_digits) == scaler.transform(rows)).all()
    with pytest.raises(DataError, match="'age' of row 0 has no finite value"):
        scaler.transform(row | {"age": None})
    with pytest.raises(DataError, match="several values for 'price'"):
        scaler.transform(frame[:2].to_dict("list"))


def test_a_competition_folder_with_row_numbers(frame, tmp_path):
    frame.assign(RowNumber=range(len(frame))).to_csv(tmp_path / "train.csv", index=False)
    frame[["bought"]].to_csv(tmp_path / "sample_submission.csv", index=False)
    data = ready(in_order(tmp_path, "bought"))
    assert data.report.counts["train"] == len(frame) and "RowNumber" not in data.feature_names
    assert "sample_submission.csv" in data.summary()
