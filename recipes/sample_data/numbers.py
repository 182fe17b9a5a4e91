"""A table, a time series and arrays, each with a pattern that a small model can learn."""

import datetime
from pathlib import Path

import numpy as np

from recipes.sample_data.writing import PathLike, write_csv, write_new


def table(path: PathLike = "customers.csv") -> Path:
    """Writes 500 customers: `customer_id`, `age`, `monthly_spend`, `plan` and `churned`.

    `plan` is text, and `churned` is "yes" or "no". Ten of the ages are missing.
    """
    rng = np.random.default_rng(0)
    rows = []
    for number in range(500):
        age, spend = int(rng.integers(18, 80)), round(rng.uniform(5, 120), 2)
        plan = rng.choice(["basic", "plus", "family"])
        risk = spend / 30 - age / 15 + (plan == "basic") + rng.normal(0, 0.5)
        rows.append(
            {
                "customer_id": 1000 + number,
                "age": "" if number % 50 == 49 else age,
                "monthly_spend": spend,
                "plan": plan,
                "churned": "yes" if risk > 0 else "no",
            }
        )
    return write_new(path, lambda file: write_csv(file, rows))


def series(path: PathLike = "sales.csv") -> Path:
    """Writes 365 days of three shops: `date`, `shop`, `temperature` and `sales`."""
    rng = np.random.default_rng(0)
    rows = []
    for shop, usual_sales in {"north": 100, "south": 140, "west": 80}.items():
        for day in range(365):
            date = datetime.date(2023, 1, 1) + datetime.timedelta(day)
            temperature = round(rng.normal(15, 4), 1)
            weekend_sales = 30 if date.weekday() >= 5 else 0
            sales = round(usual_sales + weekend_sales + temperature + rng.normal(0, 4), 2)
            rows.append({"date": date, "shop": shop, "temperature": temperature, "sales": sales})
    return write_new(path, lambda file: write_csv(file, rows))


def arrays(path: PathLike = "arrays") -> Path:
    """Writes `x.npy`, with 1,000 rows of 16 floats, and `y.npy`, with their three classes."""

    def write(root: Path) -> None:
        rng = np.random.default_rng(0)
        y = rng.integers(3, size=1000)
        x = rng.normal(size=(3, 16))[y] + rng.normal(size=(1000, 16))
        root.mkdir()
        np.save(root / "x.npy", x.astype(np.float32))
        np.save(root / "y.npy", y)

    return write_new(path, write)
