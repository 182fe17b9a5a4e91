"""Threads stand in for ranks: file locks part them just as they part processes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from datamodules import DataError
from datamodules.cache import drafts
from datamodules.cache.executors import building_on
from tests.cache.test_builder import assert_holds, build_entry, work

NUMBERS = list(range(1, 12))


class Job:
    """A leader and a helper. The leader holds its first unit until the helper has come."""

    def __init__(self, root, in_helper=lambda number: None, numbers=NUMBERS):
        self.root, self.in_helper, self.numbers = root, in_helper, numbers
        self.built = {"leader": [], "helper": []}
        self.leader_began, self.helper_began = threading.Event(), threading.Event()

    def lead(self, inbox, number):
        self.leader_began.set()
        assert self.helper_began.wait(60)
        self.built["leader"].append(number)
        return work(inbox, number)

    def help(self, inbox, number):
        self.helper_began.set()
        self.in_helper(number)
        self.built["helper"].append(number)
        return work(inbox, number)

    def start(self, pool):
        leader = pool.submit(build_entry, self.root, self.numbers, self.lead)
        assert self.leader_began.wait(60)
        return leader, pool.submit(build_entry, self.root, self.numbers, self.help)


@pytest.mark.parametrize("known", [[], [2, 5, 6]])
def test_two_ranks_build_each_unit_once_and_get_the_entry_of_one(tmp_path, known):
    if known:
        build_entry(tmp_path / "shared", known)
    job = Job(tmp_path / "shared")
    with ThreadPoolExecutor(2) as pool:
        entries = [rank.result() for rank in job.start(pool)]
    assert job.built["helper"]
    assert sorted(job.built["leader"] + job.built["helper"] + known) == NUMBERS
    assert_holds(entries[1], NUMBERS)
    assert {entry.key for entry in entries} == {build_entry(tmp_path / "alone", NUMBERS).key}
    assert not list(tmp_path.rglob("*.inbox"))


def test_the_units_of_a_helper_that_dies_are_built_by_the_leader(tmp_path):
    def die(number):
        raise SystemExit

    job = Job(tmp_path, die)
    with ThreadPoolExecutor(2) as pool:
        leader, helper = job.start(pool)
        assert_holds(leader.result(), NUMBERS)
        assert isinstance(helper.exception(), SystemExit)
    assert sorted(job.built["leader"]) == NUMBERS


def test_a_helper_that_hangs_is_not_waited_for_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "PATIENCE_SECONDS", 0.0)
    may_go_on = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        leader, helper = Job(tmp_path, lambda number: may_go_on.wait(60)).start(pool)
        assert_holds(leader.result(), NUMBERS)
        may_go_on.set()
        assert_holds(helper.result(), NUMBERS)


def test_a_helper_takes_over_from_a_leader_that_dies(tmp_path):
    class Dying(Job):
        def lead(self, inbox, number):
            result = super().lead(inbox, number)
            if len(self.built["leader"]) == 2:
                has_died.set()
                raise SystemExit
            return result

    has_died = threading.Event()
    job = Dying(tmp_path, lambda number: has_died.wait(60))
    with ThreadPoolExecutor(2) as pool:
        leader, helper = job.start(pool)
        assert isinstance(leader.exception(), SystemExit)
        assert_holds(helper.result(), NUMBERS)
    assert NUMBERS[0] not in job.built["helper"]


def test_a_helper_raises_what_is_wrong_with_the_data(tmp_path):
    def refuse(number):
        raise DataError("It is broken.")

    with ThreadPoolExecutor(2) as pool, pytest.raises(DataError, match="broken"):
        Job(tmp_path, refuse).start(pool)[1].result()


def test_the_ranks_of_a_node_share_the_build_of_a_remote_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DATAMODULES_CACHE", str(tmp_path / "node"))
    job = Job(f"file://{tmp_path}/bucket")
    with ThreadPoolExecutor(2) as pool:
        entries = [rank.result() for rank in job.start(pool)]
    assert job.built["helper"] and sorted(job.built["leader"] + job.built["helper"]) == NUMBERS
    for entry in entries:
        assert_holds(entry, NUMBERS)


def test_a_leader_with_an_executor_takes_help_too(tmp_path):
    def lead():
        with ThreadPoolExecutor(1) as executor, building_on(executor, tasks_in_flight=1):
            return build_entry(tmp_path, NUMBERS, partial(work_after_a_helper, tmp_path / "began"))

    with ThreadPoolExecutor(1) as pool:
        leader, job = pool.submit(lead), Job(tmp_path)
        while not (tmp_path / "began").exists() and not leader.done():
            time.sleep(0.01)
        assert_holds(build_entry(tmp_path, NUMBERS, job.help), NUMBERS)
    assert job.built["helper"] and NUMBERS[0] not in job.built["helper"]
    assert_holds(leader.result(), NUMBERS)


def work_after_a_helper(began, inbox, number):
    began.touch()
    deadline = time.monotonic() + 60
    while not (inbox / "1.claim").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return work(inbox, number)
