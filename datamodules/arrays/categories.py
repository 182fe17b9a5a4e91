"""Counts a table's categories in the training rows, and encodes them in batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.arrays.derived import derive_json
from datamodules.arrays.source import ArraySource, Field, torch_dtype
from datamodules.arrays.split_arrays import CATEGORIES, ONLY, SplitArrays
from datamodules.cache import Cache
from datamodules.common.limits import MAX_CATEGORIES
from datamodules.loading.rows import Rows
from datamodules.preparing.report import Report
from datamodules.tables.encoding import Encoding
from datamodules.tables.schema import Categorical, category_key, describe_lookalikes

_RARE_COUNT, _RARE_SHARE = 5, 0.005


def measure_encoding(
    arrays: SplitArrays,
    rows: Rows,
    categorical: Categorical,
    min_frequency: int | None,
    cache: Cache,
    report: Report,
) -> Encoding:
    """Keep the categories that these rows hold often enough, in sorted order."""
    schema, table = arrays.schema, arrays.table
    assert schema is not None and table is not None
    if not schema.categories:
        return Encoding(schema, [], categorical)
    column, most = arrays.inputs[CATEGORIES], MAX_CATEGORIES[categorical]
    least = min_frequency or min(_RARE_COUNT, max(int(_RARE_SHARE * len(rows)), 1))

    def count() -> Any:
        counters: list[Counter[int]] = [Counter() for _ in schema.categories]
        for chunk in rows.chunks(column.block_rows):
            for counter, keys in zip(counters, column.take(chunk).T, strict=True):
                distinct, counts = np.unique(keys, return_counts=True)
                counter.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
        wanted = [
            {key for key, count in counter.most_common(most) if count >= least}
            for counter in counters
        ]
        kept: list[set[str]] = [set() for _ in wanted]
        for block in table.spellings():
            for found, keys, spellings in zip(kept, wanted, block, strict=True):
                found.update(one for one in set(spellings) - found if category_key(one) in keys)
        # An empty cell comes last, where scikit-learn puts a missing value.
        ordered = [sorted(found, key=lambda one: (not one, one)) for found in kept]
        return ordered, list(map(len, counters))

    settings = {"rows": rows.digest(), "least": least, "most": most}
    categories, seen = derive_json(cache, "table-categories", [column], settings, count)
    for name, kept, count_seen in zip(schema.categories, categories, seen, strict=True):
        if lookalikes := describe_lookalikes(name, kept):
            report.note(lookalikes)
        if count_seen > len(kept):
            is_capped = len(kept) == most
            why = f"are not among its {most:,} commonest" if is_capped else "are rare"
            remedy = "categorical" if is_capped else "min_frequency"
            report.note(
                f"{count_seen - len(kept):,} of the {count_seen:,} values of {name!r} {why}, and "
                f"share one place with unseen values. See {remedy}."
            )
    return Encoding(schema, categories, categorical)


@dataclass(frozen=True, kw_only=True)
class CodeField(Field):
    """A table's text columns, as their codes."""

    encoding: Encoding

    def read(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.encoding.codes(self.column.take(rows)))


class TableSource(ArraySource):
    """Joins the numbers and the codes. `dtype` is that of `x` if the table has no numbers."""

    def __init__(
        self,
        inputs: dict[str, Field],
        labels: Field | None,
        label_key: str | None,
        epoch_rows: int,
        encoding: Encoding,
        dtype: np.dtype,
    ) -> None:
        super().__init__(inputs, labels, label_key, epoch_rows)
        self.encoding, self.dtype = encoding, torch_dtype(dtype)
        if encoding.categorical == "one-hot" and CATEGORIES in inputs:
            steps = inputs[CATEGORIES].row_bytes // inputs[CATEGORIES].column.row_bytes
            self.row_bytes += steps * sum(encoding.code_counts) * dtype.itemsize

    @staticmethod
    def with_codes(fields: dict[str, Field], encoding: Encoding) -> dict[str, Field]:
        if CATEGORIES not in fields:
            return fields
        keys = fields[CATEGORIES].column
        return fields | {CATEGORIES: CodeField(keys, keys.dtype, encoding=encoding)}

    def arrange_inputs(self, tensors: Sequence[Tensor]) -> Any:
        by_key = dict(zip(self.keys, tensors, strict=False))
        return self.encoding.join(by_key.get(ONLY), by_key.get(CATEGORIES), self.dtype)
