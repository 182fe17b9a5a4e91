import pytest
import torch

from augment.pixels import engines
from tests.augment.batches import noise


@pytest.fixture(params=["compiled", "portable"])
def engine(request, monkeypatch):
    """Runs a test on the CPU's kernels, then on the code that a GPU runs."""
    if request.param == "portable":
        monkeypatch.setattr(engines, "COMPILED_DTYPES", ())


@pytest.fixture(
    params=[{}, {"channels_last": True}, {"channels": 1}, {"dtype": torch.float32}],
    ids=["planes", "channels_last", "grey", "float"],
)
def x(request, engine):
    """A small batch that is not square, in each form that the engines treat differently."""
    return noise(**request.param)
