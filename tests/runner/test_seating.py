from hypothesis import given
from hypothesis import strategies as st

from lidc_agent.backends.interface import Node, Supply
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.gossip import Capacity
from lidc_agent.protocol.resources import Resources
from lidc_agent.runner.seating import Seating

SMALL, LARGE = Resources(4, 4096, 1000), Resources(16, 8192, 1000)


def idle(*sizes):
    return tuple(Node(size, size) for size in sizes)


def test_a_job_needs_one_node_and_small_jobs_leave_the_large_node_whole():
    seating = Seating(Supply(idle(SMALL, LARGE)))
    assert seating.obstacle(Resources(17, 1), may_queue=True)
    seating.add("small", Resources(4, 1))
    assert seating.obstacle(LARGE, may_queue=False) is None


def test_an_attempt_that_the_cluster_already_counts_is_not_counted_twice():
    seating = Seating(Supply((Node(SMALL, Resources(2, 4096)),)))
    seating.add("running", Resources(2, 1), placed=True)
    assert seating.capacity().fits_now(Resources(2, 1))
    seating.add("reserved", Resources(2, 1))
    assert not seating.capacity().fits_now(Resources(1, 1))


def test_disk_is_one_pool_for_all_nodes():
    pool = Resources(100, 10**6, 1000)
    seating = Seating(Supply(idle(SMALL, SMALL), total=Node(pool, pool)))
    seating.add("first", Resources(1, 1, 600))
    assert [seating.obstacle(Resources(1, 1, disk), True) is None for disk in (400, 401)] == [True, False]


def test_a_queued_claim_takes_the_room_that_comes_free():
    seating = Seating(Supply(idle(SMALL), queue_places=1))
    for key in "ab":
        assert seating.obstacle(SMALL, may_queue=True) is None
        seating.add(key, SMALL)
    assert "all 1 places" in seating.obstacle(SMALL, may_queue=True)
    seating.remove("a", SMALL)
    assert (seating.capacity().queue_places, seating.capacity().fits_now(SMALL)) == (1, False)


@given(st.lists(st.builds(Resources, st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=80))
def test_any_mix_of_nodes_is_announced_within_bounds_and_hides_no_job_that_could_run(sizes):
    announced = decode(encode(Seating(Supply(idle(*sizes))).capacity()), Capacity)
    assert all(announced.could_fit(size) for size in sizes)
