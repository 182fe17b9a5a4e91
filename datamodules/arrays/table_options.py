"""The arguments that only a table takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from datamodules.arrays.features import differs_from_checkpoint
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.tables.encoding import Categorical
from datamodules.tables.schema import ColumnType, Schema


@dataclass(frozen=True)
class TableOptions:
    """The arguments of these names."""

    categorical: Categorical | None
    min_frequency: int | None
    column_types: Mapping[str, ColumnType] | None
    decimal: str | None

    def __post_init__(self) -> None:
        checks.one_of("categorical", self.categorical, (*get_args(Categorical), None))
        checks.optional_whole_number("min_frequency", self.min_frequency)
        checks.one_of("decimal", self.decimal, (".", ",", None))
        if not isinstance(self.column_types, Mapping | None):
            raise DataError(
                f"column_types must be like {{'postcode': 'category'}}, not {self.column_types!r}."
            )
        for name, sort in self.types.items():
            checks.one_of(f"column_types[{name!r}]", sort, get_args(ColumnType))

    @property
    def types(self) -> dict[str, ColumnType]:
        return {str(name): sort for name, sort in (self.column_types or {}).items()}

    @property
    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def state(self, schema: Schema) -> dict[str, Any]:
        """What a checkpoint says of the table."""
        return {
            "schema": schema.state(),
            "categorical": self.categorical or "one-hot",
            "min_frequency": self.min_frequency and int(self.min_frequency),
            "column_types": self.types,
        }

    def refuse_changes(self, metadata: Mapping[str, Any]) -> None:
        """A checkpoint's model depends on all but `decimal`."""
        trained = metadata.get("table") or {}
        asked = {**vars(self), "column_types": self.types or None}
        for name in ("categorical", "min_frequency", "column_types"):
            if metadata and asked[name] not in (None, trained.get(name)):
                raise differs_from_checkpoint(name, asked[name], trained.get(name) or None)
