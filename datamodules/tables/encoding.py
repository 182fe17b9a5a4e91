"""The numbers that a table's categories get, from the training split alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.tables.schema import Categorical, Schema, category_key

NUMBERS, CODES = "numbers", "codes"  # The keys of a batch with categorical="codes".


@dataclass(frozen=True)
class Encoding:
    """A category's code is its place in its column's list. Any other value gets the next code.

    Attributes:
        categories: For each text column, in order. "" stands for an empty cell.
    """

    schema: Schema
    categories: list[list[str]]
    categorical: Categorical

    def state(self) -> dict[str, Any]:
        return vars(self).copy() | {"schema": self.schema.state()}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Encoding":
        return cls(Schema.from_state(state["schema"]), state["categories"], state["categorical"])

    @property
    def code_counts(self) -> list[int]:
        return [len(categories) + 1 for categories in self.categories]

    @property
    def feature_names(self) -> list[str]:
        """A name for each value of a row's inputs."""
        if self.categorical == "codes":
            return [*self.schema.number_names, *self.schema.categories]
        names = self.schema.number_names
        for column, categories in zip(self.schema.categories, self.categories, strict=True):
            names += [f"{column}={one or '(empty)'}" for one in (*categories, "(other)")]
        return names

    def codes(self, keys: np.ndarray) -> np.ndarray:
        """From rows that hold a `category_key` for each text column."""
        codes = np.empty(keys.shape, np.int64)
        for at, (known, their_codes) in enumerate(self._lookups):
            places = known.searchsorted(keys[..., at])
            codes[..., at] = their_codes[np.where(known[places] == keys[..., at], places, -1)]
        return codes

    def join(self, numbers: Tensor | None, codes: Tensor | None, dtype: torch.dtype) -> Any:
        """A model's inputs. A table may lack either sort of column, but not both."""
        if codes is None:
            assert numbers is not None
            if self.categorical == "one-hot":
                return numbers
            codes = numbers.new_empty((*numbers.shape[:-1], 0), dtype=torch.int64)
        if numbers is None:
            numbers = codes.new_empty((*codes.shape[:-1], 0), dtype=dtype)
        if self.categorical == "codes":
            return {NUMBERS: numbers, CODES: codes}
        if not self.categories:
            return numbers
        *starts, width = np.cumsum([numbers.shape[-1], *self.code_counts]).tolist()
        x = numbers.new_zeros((*codes.shape[:-1], width))
        x[..., : starts[0]] = numbers
        return x.scatter_(-1, codes + codes.new_tensor(starts), 1)

    @cached_property
    def _lookups(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each column's keys, ascending, with their codes. The last stands for all other keys."""
        lookups = []
        for categories in self.categories:
            codes = {category: code for code, category in enumerate(categories)}
            if set(categories) <= {"true", "false", ""}:  # Databases give booleans as 1 and 0.
                digits = {"1": "true", "0": "false"}
                codes |= {digit: codes[word] for digit, word in digits.items() if word in codes}
            keys = np.array([*map(category_key, codes), np.iinfo(np.int64).max], np.int64)
            order = keys.argsort()
            lookups.append((keys[order], np.array([*codes.values(), len(categories)])[order]))
        return lookups
