import random

import numpy as np
import pytest
import torch

from datamodules.loading import global_random


def draws():
    return np.random.standard_normal(3).tolist(), global_random.draw_from_each()


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("normals", [0, 1, 2, 701])
def test_the_users_draws_go_on_as_if_nothing_had_happened(bits, normals):
    """An odd number of normal draws leaves one over, which NumPy keeps outside its words."""

    def begin():
        np.random.set_bit_generator(bits(3))
        random.seed(3)
        torch.manual_seed(3)
        np.random.standard_normal(normals)

    usual = np.random.get_bit_generator()
    try:
        begin()
        expected = draws()
        begin()
        with global_random.seeded(5):
            draws()
        assert draws() == expected
    finally:
        np.random.set_bit_generator(usual)


def test_the_seeded_draws_are_those_that_checkpoints_depend_on():
    seed = (2**32 - 1 << 32) + 7
    with global_random.seeded(seed):
        assert global_random.draw_from_each() == (
            random.Random(seed).random(),
            np.random.RandomState([2**32 - 1, 7, 1]).random(),
            torch.rand((), generator=torch.Generator().manual_seed(seed)).item(),
        )
