"""Drawn parameters, as both engines take them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Blend(NamedTuple):
    """Sample i becomes ``kept[i] * x[i] + (1 - kept[i]) * x[partners[i]]``."""

    partners: np.ndarray
    kept: np.ndarray
