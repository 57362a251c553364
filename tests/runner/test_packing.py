from hypothesis import given
from hypothesis import strategies as st

from lidc_agent.backends.interface import ComputeNode, Supply
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.gossip import Capacity
from lidc_agent.protocol.resources import Resources
from lidc_agent.runner.capacity.packing import Need, Packing

SMALL, LARGE = Resources(4, 4096, 1000), Resources(16, 8192, 1000)


def idle(*sizes):
    return tuple(ComputeNode(size, size) for size in sizes)


def test_a_job_needs_one_node_and_small_jobs_leave_the_large_node_whole():
    packing = Packing(Supply(idle(SMALL, LARGE)))
    assert packing.obstacle(Need(Resources(17, 1)), may_queue=True)
    packing.add("small", Need(Resources(4, 1)))
    assert packing.obstacle(Need(LARGE), may_queue=False) is None


def test_an_attempt_that_the_cluster_already_counts_is_not_counted_twice():
    packing = Packing(Supply((ComputeNode(SMALL, Resources(2, 4096)),)))
    packing.add("running", Need(Resources(2, 1)), placed=True)
    assert packing.capacity().fits_now(Resources(2, 1))
    packing.add("reserved", Need(Resources(2, 1)))
    assert not packing.capacity().fits_now(Resources(1, 1))


def test_disk_is_one_pool_for_all_nodes():
    pool = Resources(100, 10**6, 1000)
    packing = Packing(Supply(idle(SMALL, SMALL), total=ComputeNode(pool, pool)))
    packing.add("first", Need(Resources(1, 1, 600)))
    assert [packing.obstacle(Need(Resources(1, 1, disk)), True) is None for disk in (400, 401)] == [
        True,
        False,
    ]


def test_a_queued_claim_takes_the_room_that_comes_free():
    packing = Packing(Supply(idle(SMALL), queue_places=1))
    for key in "ab":
        assert packing.obstacle(Need(SMALL), may_queue=True) is None
        packing.add(key, Need(SMALL))
    assert "all 1 places" in packing.obstacle(Need(SMALL), may_queue=True)
    packing.remove("a")
    assert (packing.capacity().queue_places, packing.capacity().fits_now(SMALL)) == (1, False)


@given(st.lists(st.builds(Resources, st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=80))
def test_any_mix_of_nodes_is_announced_within_bounds_and_hides_no_job_that_could_run(sizes):
    announced = decode(encode(Packing(Supply(idle(*sizes))).capacity()), Capacity)
    assert all(announced.could_fit(size) for size in sizes)


def test_a_limit_on_one_attempt_is_announced_and_still_lets_the_node_fill():
    most = Resources(4, 1024, 1000)
    packing = Packing(Supply(idle(LARGE), most_per_attempt=most))
    assert [(shape.size, shape.nodes) for shape in packing.capacity().shapes] == [(most, 4)]
    for number in range(4):
        assert packing.capacity().fits_now(Resources(4, 1024))
        assert not packing.capacity().fits_now(Resources(5, 1))
        packing.add(number, Need(Resources(4, 1024)))
    assert not packing.capacity().fits_now(Resources(1, 1))


def test_a_free_node_of_another_partition_is_no_room():
    nodes = (
        ComputeNode(SMALL, Resources(), frozenset({"short"})),
        ComputeNode(LARGE, LARGE, frozenset({"big"})),
    )
    packing = Packing(Supply(nodes))
    found = [
        packing.obstacle(Need(SMALL, 1, frozenset({name})), may_queue=False) for name in ("short", "big")
    ]
    assert found == [f"it is busy, with no room for {SMALL}", None]


def test_a_job_on_several_nodes_takes_its_size_from_each():
    packing = Packing(Supply(idle(SMALL, SMALL, LARGE)))
    assert packing.obstacle(Need(Resources(4, 1), 4), may_queue=False)
    packing.add("mpi", Need(Resources(4, 1), 3))
    assert [packing.capacity().fits_now(Resources(cpu, 1)) for cpu in (12, 13)] == [True, False]
    assert packing.obstacle(Need(Resources(1, 1), 2), may_queue=False)
    packing.remove("mpi")
    assert packing.obstacle(Need(Resources(4, 1), 3), may_queue=False) is None
