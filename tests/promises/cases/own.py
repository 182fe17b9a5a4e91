"""The example in the manual's page on writing a DataModule, run as it is printed there."""

import re
from pathlib import Path

import numpy as np

from tests.promises.case import Case

PAGE = Path(__file__).parents[3] / "docs" / "your-own-datamodule.md"
EXAMPLE = re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
exec(EXAMPLE, globals())


class ManualExample(Case):
    reads_addresses = False
    augmented = {"mixup": 0.4}
    caches = False

    def write(self, variant=0):
        values = np.random.default_rng(variant).random((self.count, 3))
        table = np.c_[values, np.arange(self.count) % 2]
        np.savetxt(self.folder / "sensors.csv", table, delimiter=",")

    def make(self, **options):
        return globals()["SensorDataModule"](str(self.folder / "sensors.csv"), **options)
