"""One way to read each place that a table can be in: a block of rows at a time, through Arrow."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.sources.files import File
from datamodules.sources.hub import is_instance
from datamodules.sources.parquet import open_parquet
from datamodules.sources.records import PARQUET_FORMATS
from datamodules.sources.tables import refuse_repeated_columns
from datamodules.tables.delimited import BLOCK_BYTES, DelimitedFile

_MOST_BLOCK_ROWS = 1 << 16


class Reader:
    """A file, a `datasets.Dataset` or a pandas DataFrame.

    Attributes:
        name: What messages call it.
        columns: The names of its columns.
        usual_mark: The decimal mark to assume if no cell shows it.
    """

    def __init__(self, place: Any, name: str, known: Collection[str]) -> None:
        self._place, self.name = place, name
        self._delimited: DelimitedFile | None = None
        self.usual_mark: str | None = "."
        if isinstance(place, File) and place.format in PARQUET_FORMATS:
            with open_parquet(place) as parquet:
                self.columns = list(parquet.schema_arrow.names)
        elif isinstance(place, File):
            self._delimited = DelimitedFile(place, known)
            self.columns = self._delimited.names
            if self._delimited.table.delimiter == ";":
                self.usual_mark = None
        else:
            self.columns = list(map(str, getattr(place, "column_names", None) or place.columns))
            refuse_repeated_columns(self.columns, name)

    def blocks(self) -> Iterator[Any]:
        """What `parse` takes. Drawing them is cheap, and parsing can run on any thread."""
        if self._delimited:
            yield from self._delimited.blocks()
        elif isinstance(self._place, File):
            with open_parquet(self._place) as parquet:
                groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
                sizes = (group.total_byte_size // max(group.num_rows, 1) for group in groups)
                rows = self._block_rows(max(sizes, default=0))
                for batch in parquet.iter_batches(rows):
                    yield pa.Table.from_batches([batch])
        elif hasattr(self._place, "iloc"):
            rows = self._block_rows(0)
            for start in range(0, len(self._place), rows):
                some = self._place.iloc[start : start + rows]
                yield arrow_table({str(name): values for name, values in some.items()})
        else:
            row_bytes = self._place.data.nbytes // max(len(self._place.data), 1)
            for rows in self._place.with_format("arrow").iter(self._block_rows(row_bytes)):
                yield _with_class_labels(rows, self._place.features)

    def parse(
        self, block: Any, marks: Mapping[str, str | None], categories: Collection[str] = ()
    ) -> Any:
        """The block as an Arrow table. See `DelimitedFile.parse`."""
        return self._delimited.parse(block, marks, categories) if self._delimited else block

    def _block_rows(self, row_bytes: int) -> int:
        rows = BLOCK_BYTES // max(row_bytes, 8 * len(self.columns), 1)
        return min(max(rows, 1), _MOST_BLOCK_ROWS)


def _with_class_labels(rows: Any, features: Mapping[str, Any]) -> Any:
    """The numbers of a `ClassLabel` column are categories, and -1 stands for none."""
    for at, name in enumerate(rows.column_names):
        if is_instance(features[name], "datasets", "ClassLabel"):
            numbers = pc.if_else(pc.less(rows[name], 0), None, rows[name])
            rows = rows.set_column(at, name, numbers.dictionary_encode())
    return rows


def arrow_table(columns: Mapping[str, Any]) -> Any:
    """From lists or pandas columns. One that mixes numbers and text becomes text."""
    arrays = {}
    for name, values in columns.items():
        try:
            arrays[name] = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            arrays[name] = pa.array([str(value) for value in values], pa.string())
    try:
        return pa.table(arrays)
    except pa.ArrowInvalid as error:
        raise DataError(f"The columns differ in length ({error}).") from None
