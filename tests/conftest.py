import logging
import os
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from datamodules.loading.machine import old_objects_frozen
from tests.s3_server import s3, s3_server  # noqa: F401

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
# Tests that start a script need the packages of this checkout.
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data: cifar10/, flowers/, chat/ and formats/."""
    if not os.environ.get("DATAMODULES_TEST_DATA"):
        pytest.skip("DATAMODULES_TEST_DATA is not set")
    return Path(os.environ["DATAMODULES_TEST_DATA"])


@pytest.fixture
def quick_collections():
    """Without it, each `gc.collect()` spends a second on the imported libraries."""
    with old_objects_frozen():
        yield


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["DATAMODULES_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _no_cache_of_other_tests(request, tmp_path_factory, monkeypatch):
    """Many tests write the same bytes, which a shared cache would take for one moved source."""
    if "tmp_path" in request.fixturenames and "case" not in request.fixturenames:
        cache = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
        monkeypatch.setenv("DATAMODULES_CACHE", str(cache))


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    """CIFAR-10 has no hosts, other than those that a test serves itself."""
    monkeypatch.setattr("datamodules.images.cifar_kind.MIRRORS", [])


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """No test cuts the power. The one that checks what is synced watches the calls."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def _no_seed_left_over():
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)
