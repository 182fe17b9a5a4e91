"""Files shaped like well-known data sets load within two tries, and lose no row silently."""

import numpy as np
import pandas as pd
import pytest

from datamodules import DataError, MemmapDataModule
from tests.arrays.reading import in_order, joined
from tests.training import ready

COUNT = 200
ROW = np.arange(COUNT)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def with_gaps(values, every):
    return pd.Series(values).mask(ROW % every == 0)


def test_titanic(tmp_path, rng):
    frame = pd.DataFrame(
        {
            "PassengerId": ROW + 1,
            "Survived": rng.integers(2, size=COUNT),
            "Pclass": rng.integers(1, 4, COUNT),
            "Name": [f'Smith{n}, Mr. John "Jack"' for n in ROW],
            "Sex": rng.choice(["male", "female"], COUNT),
            "Age": with_gaps(rng.integers(2, 160, COUNT) / 2, 5),
            "Ticket": [f"A/5 {21171 + n}" if n % 4 == 0 else str(113803 + n // 2) for n in ROW],
            "Fare": rng.random(COUNT).round(4) * 100,
            "Cabin": pd.Series([f"C{n}" for n in ROW]).where(ROW % 4 == 1),
            "Embarked": with_gaps(rng.choice(list("SCQ"), COUNT), 90),
        }
    )
    frame[:150].to_csv(tmp_path / "train.csv", index=False)
    frame[150:].drop(columns="Survived").to_csv(tmp_path / "test.csv", index=False)
    frame[150:][["PassengerId", "Survived"]].to_csv(tmp_path / "gender_submission.csv", index=False)

    data = in_order(tmp_path, "Survived")
    x, y = joined(data.train_dataloader())
    has_age = frame[:150].dropna(subset="Age")
    assert data.feature_names[:5] == ["Pclass", "Age", "Fare", "Sex=female", "Sex=male"]
    assert (
        np.allclose(x[:, :3], has_age[["Pclass", "Age", "Fare"]]) and (y == has_age.Survived).all()
    )
    dropped = [issue.item for issue in data.report.dropped if issue.item.startswith("train")]
    assert dropped == [f"train/{row}" for row in range(0, 150, 5)]
    assert "'Name', 'Ticket', 'Cabin'" in data.summary()

    new = MemmapDataModule(tmp_path / "test.csv")
    new.load_state_dict(data.state_dict())
    new.setup("predict")
    for module in (data, new):
        x, index = joined(module.predict_dataloader())
        assert np.allclose(x[:, 1], frame.Age[150:].fillna(has_age.Age.median()))
        assert module.keys_of(index).to_pydict() == {"PassengerId": list(map(str, range(151, 201)))}


def test_house_prices(tmp_path, rng):
    frame = pd.DataFrame(
        {
            "Id": ROW + 1,
            "MSZoning": rng.choice(["RL", "RM", "C (all)"], COUNT),
            "LotFrontage": with_gaps(rng.integers(21, 300, COUNT), 6),
            "Alley": pd.Series(rng.choice(["Grvl", "Pave"], COUNT)).where(ROW % 15 == 0),
            "HouseStyle": rng.choice(["1Story", "2Story", "1.5Fin", "SLvl"], COUNT),
            "YrSold": rng.integers(2006, 2011, COUNT),
            "SalePrice": rng.integers(70, 170, COUNT) * 1500,
        }
    )
    frame.to_csv(tmp_path / "train.csv", index=False, na_rep="NA", float_format="%d")
    with pytest.raises(DataError, match="task='regression'"):
        ready(in_order(tmp_path / "train.csv", "SalePrice"))
    data = in_order(tmp_path / "train.csv", "SalePrice", task="regression")
    x, y = joined(data.train_dataloader())
    whole = frame.dropna(subset="LotFrontage")
    assert (x[:, :2] == whole[["LotFrontage", "YrSold"]]).all(axis=None)
    assert (y == whole.SalePrice).all() and len(y) + len(data.report.dropped) == COUNT


def test_adult(tmp_path, rng):
    columns = {
        "age": rng.integers(17, 90, COUNT),
        "workclass": rng.choice(["State-gov", "Private", "?"], COUNT),
        "fnlwgt": rng.integers(12_000, 900_000, COUNT),
        "education": rng.choice(["Bachelors", "11th", "7th-8th", "HS-grad"], COUNT),
        "income": rng.choice(["<=50K", ">50K"], COUNT),
    }
    lines = (", ".join(map(str, row)) for row in zip(*columns.values(), strict=True))
    (tmp_path / "adult.data").write_text("\n".join(lines) + "\n\n")
    with pytest.raises(DataError, match="column_names"):
        ready(in_order(tmp_path / "adult.data", "income"))
    data = in_order(tmp_path / "adult.data", "income", column_names=list(columns))
    x, y = joined(data.train_dataloader())
    assert (x[:, :2] == np.c_[columns["age"], columns["fnlwgt"]]).all()
    assert (x[:, data.feature_names.index("workclass=?")] == (columns["workclass"] == "?")).all()
    assert [data.classes[number] for number in y] == columns["income"].tolist()

    # The test file has a title, and a full stop behind each label.
    text = (tmp_path / "adult.data").read_text().replace("K\n", "K.\n")
    (tmp_path / "adult.test").write_text("|1x3 Cross validator\n" + text)
    options = {"column_names": list(columns), "test": tmp_path / "adult.test"}
    with pytest.raises(DataError, match=r"adult.test has the label '<=50K\.'.*spell them alike"):
        ready(in_order(tmp_path / "adult.data", "income", **options))
    options["test"].write_text(options["test"].read_text().replace(".\n", "\n"))
    data = in_order(tmp_path / "adult.data", "income", **options)
    np.testing.assert_equal(joined(data.test_dataloader()), (x, y))


def test_ett(tmp_path, rng):
    values = rng.normal(size=(COUNT, 3)).astype(np.float32)
    frame = pd.DataFrame(values, columns=["HUFL", "HULL", "OT"])
    frame.insert(0, "date", pd.date_range("2016-07-01", periods=COUNT, freq="h"))
    frame.to_csv(tmp_path / "ETTh1.csv", index=False)
    x, y = joined(in_order(tmp_path / "ETTh1.csv", "OT", window=24, horizon=6).train_dataloader())
    starts = np.arange(COUNT - 29)[:, None]
    assert (x == values[starts + np.arange(24)]).all()
    assert (y == values[starts + np.arange(24, 30), 2]).all()
