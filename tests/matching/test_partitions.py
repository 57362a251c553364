"""What a cluster shows of its partitions, and how a job matches them."""

import pytest

from lidc_agent.classad import AbsTime
from lidc_agent.matching.ads import Description
from lidc_agent.matching.explaining import explain
from lidc_agent.matching.match import Objection, match
from lidc_agent.matching.showing import terms_of
from lidc_agent.protocol.gossip import Profile, Shape
from lidc_agent.protocol.partitions import Closure, NodeGroup, Partition
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.versions import MULTI_NODE
from tests.matching.scenes import RUNNER, Pair, job

HOUR = 3600
NODE = Resources(4, 8192, 1000)
MAIN = Partition((NodeGroup(NODE, 3),), 48 * HOUR, 48 * HOUR, max_nodes=100)
SHORT = Partition((NodeGroup(NODE, 1),), HOUR, HOUR)


@pytest.fixture
def matched(tmp_path):
    def matched(one, accept="", main=MAIN, **profile):
        pair = Pair(tmp_path, f"[accept]\n{accept}")
        partitions = {"blast": {"short": SHORT, "main": main}, "quick": {"short": SHORT}}
        terms = terms_of(pair.accept, Profile(**profile), [Shape(NODE, 3, ())], partitions=partitions)
        found = match(one, Description(RUNNER, terms, (), AbsTime(0), 1, features=[MULTI_NODE]), pair.send)
        return explain(found).text if isinstance(found, Objection) else found

    return matched


def test_a_job_with_no_time_gets_one_only_if_the_admin_has_set_one_or_counts_hours(matched):
    cases = (
        matched(job()),
        matched(job(), default_runtime_s=4 * HOUR),
        matched(job(app="quick"), default_runtime_s=4 * HOUR),
        matched(job(), max_runtime_s=9 * HOUR),
        matched(job(), "quota.cpu_hours = 100"),
    )
    assert [node.default_runtime_s for node in cases] == [None, 4 * HOUR, HOUR, 9 * HOUR, 48 * HOUR]


def test_before_maintenance_only_a_job_that_ends_in_time_is_taken(matched):
    main = MAIN.closed(Closure("reserved for maintenance", 10 * HOUR, 12 * HOUR))
    assert matched(job(time=9 * HOUR), main=main).max_runtime_s == 48 * HOUR
    assert matched(job(), main=main).max_runtime_s == HOUR
    assert matched(job(time=10 * HOUR), main=main) == (
        "its nodes are reserved for maintenance from 1970-01-01 10:00 UTC until 1970-01-01 12:00 UTC, "
        "and the job may run for 10h"
    )


@pytest.mark.parametrize(
    "accept",
    [
        "quota.cpu = 8",
        'quota.mem = "1GiB"',
        "quota.cpu_hours = 9",
        'require = [{ expr = "TARGET.RequestCpus <= 8" }]',
    ],
)
def test_rules_and_quotas_count_all_of_a_jobs_nodes(matched, accept):
    refused = [isinstance(matched(job(cpu=4, time=HOUR, nodes=nodes), accept), str) for nodes in (2, 3)]
    assert refused == [False, True]
