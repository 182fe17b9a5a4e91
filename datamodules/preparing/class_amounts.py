"""How much of each class there is in samples that hold several, as masks and boxes do."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ClassAmounts:
    """Entry `i` says that the row `rows[i]` has `amounts[i]` of the class `classes[i]`.

    A row and a class may occur together more than once, as they do with an entry for each box.

    Attributes:
        num_rows: The rows of the whole data, those without any class too.
        unit: What is counted, such as "pixels" or "boxes".
        lost: How many of those were left out of the training data, unasked.
    """

    rows: np.ndarray
    classes: np.ndarray
    amounts: np.ndarray
    num_rows: int
    num_classes: int
    unit: str
    lost: int = 0

    def totals(self, rows: np.ndarray, draws: np.ndarray | float = 1.0) -> np.ndarray:
        """The amount of each class in `rows`, if each of them is drawn `draws` times."""
        times = np.zeros(self.num_rows)
        times[rows] = draws
        totals = np.bincount(self.classes, self.amounts * times[self.rows], self.num_classes)
        return np.ceil(totals.round(6)).astype(np.int64)

    def rarest(self, among: np.ndarray) -> np.ndarray:
        """For every row, that of its classes which the fewest of the rows `among` have.

        As `SplitData.labels`, this puts rare classes on both sides of a split, and lets `balance`
        draw them more often. A row without any class gets `num_classes`.
        """
        width = max(self.num_classes, 1)
        rows, classes = np.divmod(np.unique(self.rows * np.int64(width) + self.classes), width)
        is_counted = np.zeros(self.num_rows, bool)
        is_counted[among] = True
        holders = np.bincount(classes[is_counted[rows]], minlength=self.num_classes)
        by_rarity = np.lexsort((self.totals(among), holders))
        ranks = np.full(self.num_rows, self.num_classes)
        np.minimum.at(ranks, rows, np.argsort(by_rarity)[classes])
        return np.append(by_rarity, self.num_classes)[ranks]
