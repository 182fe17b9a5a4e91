import numpy as np
import pytest

from datamodules.arrays import column, copies, kernels, scaler, statistics
from tests.arrays.reading import in_order, joined


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
def test_numpy_and_the_compiled_loops_give_the_same_split_and_batches(dtype, monkeypatch):
    x = (np.random.default_rng(0).random((300, 5)) * 200).astype(dtype)[np.arange(900) % 300]
    if x.dtype.kind == "f":
        x[::7, 2] = np.inf
    found = []
    for loaded in (None, kernels):
        for module in (column, copies, scaler):
            monkeypatch.setattr(module, "compiled_kernels", lambda *_, loaded=loaded: loaded)
        data = in_order(x, normalize="standard", fill="mean", val_split=0.2)
        batches = joined(data.val_dataloader())
        found.append((batches, data.parts["train"].identities.hash_rows(np.arange(9))))
    np.testing.assert_equal(*found)
    monkeypatch.setattr(statistics, "_MOST_UNCOMPILED_VALUES", 0)
    compiled = in_order(x, normalize="standard", fill="mean", val_split=0.2).scaler
    np.testing.assert_allclose(compiled.center, data.scaler.center, rtol=1e-12)
    np.testing.assert_allclose(compiled.scale, data.scaler.scale, rtol=1e-12)
