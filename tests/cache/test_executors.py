import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from datamodules import DataError
from datamodules.cache.executors import building_on
from tests.cache.test_builder import assert_holds, build_entry, work

NUMBERS = [5, 3, 6, 1, 2]


def work_until_six(inbox, number):
    if number == 6:
        raise MemoryError("too large")
    return work(inbox, number)


def refuse(inbox, number):
    raise DataError("a.jpg is gone.")


def test_a_failed_executor_gives_one_error_and_the_next_try_does_only_the_rest(tmp_path):
    with (
        ThreadPoolExecutor(1) as executor,
        building_on(executor, tasks_in_flight=1),
        pytest.raises(DataError, match=r"executor failed.*MemoryError: too large"),
    ):
        build_entry(tmp_path, NUMBERS, work_until_six)
    entry = build_entry(tmp_path, NUMBERS)
    assert_holds(entry, NUMBERS)
    assert entry.details["new"] == [6, 1, 2]


def test_an_error_in_the_data_names_the_worker(tmp_path):
    with (
        ThreadPoolExecutor(1) as executor,
        building_on(executor, 2),
        pytest.raises(DataError, match=r"^a.jpg is gone. \(This was on a worker on "),
    ):
        build_entry(tmp_path, NUMBERS, refuse)


def test_what_cannot_be_sent_or_is_no_executor_is_named(tmp_path):
    lock = threading.Lock()
    with (
        ThreadPoolExecutor(1) as executor,
        building_on(executor, 2),
        pytest.raises(DataError, match=r"cannot be sent.*lock"),
    ):
        build_entry(tmp_path, NUMBERS, lambda inbox, number: lock)
    with pytest.raises(DataError, match="executor must be"), building_on(os, 2):
        pass


def test_no_secret_is_written_into_the_cache(tmp_path):
    def look_for_the_secret(secret, inbox, number):
        for path in filter(Path.is_file, tmp_path.rglob("*")):
            assert secret not in path.read_bytes(), path
        return work(inbox, number)

    with ThreadPoolExecutor(1) as executor, building_on(executor, tasks_in_flight=1):
        entry = build_entry(tmp_path, NUMBERS, partial(look_for_the_secret, b"wJalrXUtnFEMI"))
    assert_holds(entry, NUMBERS)
