import numpy as np
import pytest

from datamodules import DataError
from tests.arrays.reading import in_order, joined, numbered

X, Y = numbered(8, 5, 5, 3, dtype=float), np.arange(8) % 2
TRAINED = {"normalize": "standard", "fill": "mean", "channels_first": True, "out_dtype": "float64"}


def beside_checkpoint(labels=Y, **options):
    data = in_order(X + 1, labels, **options)
    data.load_state_dict(in_order(X, labels, **TRAINED).state_dict())
    return data


@pytest.mark.parametrize(
    "options",
    [
        {"normalize": "minmax"},
        {"fill": 0},
        {"feature_axis": 1},
        {"channels_first": False},
        {"task": "regression"},
        {"classes": [1, 0]},
    ],
    ids=str,
)
def test_an_argument_that_the_trained_model_cannot_follow_is_refused(options):
    with pytest.raises(DataError, match=f"{next(iter(options))} is .* checkpoint was trained"):
        beside_checkpoint(**options).setup()


def test_arguments_that_agree_or_are_left_out_give_the_batches_of_training():
    expected = joined(beside_checkpoint().train_dataloader())[0]
    assert (expected.shape, expected.dtype) == ((8, 3, 5, 5), np.float64)
    same = beside_checkpoint(**TRAINED, task="classification", classes=[0, 1])
    assert (joined(same.train_dataloader())[0] == expected).all()


def test_types_and_the_names_of_label_columns_are_obeyed():
    x, y = joined(beside_checkpoint(out_dtype="f2", label_out_dtype="i4").train_dataloader())
    assert (x.dtype, y.dtype) == (np.float16, np.int32)
    assert beside_checkpoint(np.eye(2, dtype=int)[Y], classes=["a", "b"]).classes == ["a", "b"]
