import os

import pytest
from toy_workers import Probe, ask

from sounder._workers import open_pool

pytestmark = pytest.mark.skipif(
    not hasattr(os, "SCHED_BATCH") or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)


@pytest.fixture
def two_cores():
    before = os.sched_getaffinity(0)
    cores = sorted(before)[:2]
    os.sched_setaffinity(0, cores)
    yield [{core} for core in cores]
    os.sched_setaffinity(0, before)


def cores_of_workers_in_step(size):
    with open_pool("local", size) as pool:
        for rank in range(size):
            pool.start(rank, Probe)
        pool.keep_in_step()
        return [os.sched_getaffinity(ask(pool, rank, "pid")) for rank in range(size)]


def test_workers_that_fill_the_machine_get_a_core_each(two_cores):
    assert cores_of_workers_in_step(2) == two_cores


def test_more_workers_than_cores_are_not_pinned(two_cores):
    assert cores_of_workers_in_step(3) == [set.union(*two_cores)] * 3


@pytest.mark.parametrize(("size", "gives_way"), [(1, False), (2, True)])
def test_workers_give_way_to_the_caller_only_if_they_leave_it_no_core(two_cores, size, gives_way):
    own = os.getpriority(os.PRIO_PROCESS, 0)
    with open_pool("local", size) as pool:
        pool.put_caller_first()
        pool.start(0, Probe)
        assert os.getpriority(os.PRIO_PROCESS, ask(pool, 0, "pid")) == min(own + 6 * gives_way, 19)
    assert os.getpriority(os.PRIO_PROCESS, 0) == own
