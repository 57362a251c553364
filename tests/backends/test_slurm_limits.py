"""What a job can get from Slurm, for sites that the lab is too small to be."""

import os
from dataclasses import replace

import pytest

from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.backends.local.records import SETUP_READY
from lidc_agent.backends.slurm import batch, configuration, nodes, pending
from lidc_agent.backends.slurm.accounting import Accounting, Association, Qos
from lidc_agent.backends.slurm.commands import SlurmError
from lidc_agent.backends.slurm.configuration import ClusterSettings, Reservation
from lidc_agent.backends.slurm.jobs import Listed
from lidc_agent.backends.slurm.limits import Route, Site, SlurmLimits, Target
from lidc_agent.errors import LidcError
from lidc_agent.protocol.resources import Resources

SINFO = """\
a1|cpu*|mixed|8/24/0/32|1000|400|10|(null)|(null)|
a1|gpu|mixed|8/24/0/32|1000|400|10|(null)|(null)|
a2|cpu*|idle*|0/32/0/32|1000|0|N/A|(null)|(null)|
a3|cpu*|planned|0/32/0/32|1000|0|10|(null)|(null)|
g1|gpu|idle~|0/8/0/8|500|0|N/A|gpu:a100:2(S:0-1),gpu:v100:1|gpu:a100:1(IDX:0,2),gpu:v100:0|
"""
SMALL, HOUR = Resources(1, 100), 3600


def site(cpu="", **more):
    partitions = (
        f"PartitionName=cpu Default=YES State=UP MaxTime=1-00:00:00 {cpu}\nPartitionName=gpu State=UP"
    )
    return Site(partitions=configuration.parse_partitions(partitions), nodes=nodes.parse(SINFO, {}), **more)


def route(site, size=SMALL, count=1, runtime_s=None, target=Target()):  # noqa: B008
    return SlurmLimits(site, target).route(target, size, count, runtime_s, now=0)


def with_accounting(site, qoses, version=(24, 11)):
    ours = Association(frozenset({"normal"}), limits={("MaxWall", ""): HOUR})
    accounting = Accounting("lab", {("lab", ""): ours}, qoses, {"lab": "physics", "physics": "root"})
    settings = ClusterSettings("c", version, enforced=frozenset({"associations", "limits", "qos"}))
    return replace(site, settings=settings, accounting=accounting)


def test_sinfo_of_a_larger_cluster_is_read():
    found = nodes.parse(SINFO, {})
    free = {name: (node.free.cpu, node.free.memory_mib, node.free.gpu) for name, node in found.items()}
    assert free == {"a1": (24, 600, 0), "a3": (0, 0, 0), "g1": (8, 500, 2)}
    assert found["a1"].partitions == {"cpu", "gpu"}
    with pytest.raises(LidcError, match=r"20\.11 or newer"):
        nodes.parse("a1 cpu up\n", {})


def test_without_real_memory_a_node_has_the_most_that_was_seen_free_and_a_job_asks_for_none():
    line = "a1|cpu*|idle|0/4/0/4|1|0|{}|(null)|(null)|\n"
    found = nodes.parse(line.format(2000), nodes.parse(line.format(9000), {}))
    assert found["a1"].size.memory_mib == 8192
    assert route(replace(site(), nodes=found)) == Route(("cpu",), None, asks_for_memory=False)


@pytest.mark.parametrize(
    ("setting", "fits", "does_not"),
    [
        ("MaxMemPerNode=300", (Resources(1, 300), 1), (Resources(1, 301), 1)),
        ("MaxMemPerCPU=10", (Resources(1, 320), 1), (Resources(1, 321), 1)),
        ("MaxCPUsPerNode=6", (Resources(6, 1), 2), (Resources(7, 1), 1)),
        ("MaxNodes=1", (SMALL, 1), (SMALL, 2)),
        ("MinNodes=2", (SMALL, 2), (SMALL, 1)),
        ("", (SMALL, 2), (SMALL, 3)),
    ],
)
def test_a_partitions_own_limits_hold(setting, fits, does_not):
    assert route(site(setting), *fits)
    assert not route(site(setting), *does_not)


def test_maintenance_on_some_nodes_leaves_the_others_for_long_jobs():
    planned = site(reservations=(Reservation(frozenset({"a1", "other"}), HOUR, 2 * HOUR, True, 64),))
    assert route(planned, runtime_s=2 * HOUR)
    assert [bool(route(planned, count=2, runtime_s=s)) for s in (HOUR, HOUR + 1, None)] == [
        True,
        False,
        False,
    ]


def test_a_reservation_of_a_few_cores_closes_no_node():
    both = frozenset({"a1", "a3"})
    found = [bool(route(site(reservations=(Reservation(both, 1, HOUR, False, cpus),)))) for cpus in (8, 64)]
    assert found == [True, False]


def test_the_partitions_qos_decides_a_limit_unless_the_jobs_overrides_it():
    def longest_s(qoses):
        limited = with_accounting(site("QoS=part"), qoses)
        return max(s for s in range(0, 5 * HOUR, HOUR) if route(limited, runtime_s=s or 1))

    job, part = (Qos({("MaxWall", ""): hours * HOUR}) for hours in (2, 3))
    overriding = replace(job, flags=frozenset({"overpartqos"}))
    cases = {}, {"normal": job}, {"normal": job, "part": part}, {"normal": overriding, "part": part}
    assert [longest_s(qoses) // HOUR for qoses in cases] == [1, 2, 3, 2]


def test_a_default_time_over_the_limit_of_the_qos_is_not_left_to_slurm():
    assert route(site("DefaultTime=04:00:00")).runtime_s is None
    assert route(with_accounting(site("DefaultTime=04:00:00"), {})).runtime_s == HOUR


def test_an_allowed_account_covers_its_children_from_slurm_23_on():
    found = [bool(route(with_accounting(site("AllowAccounts=physics"), {}, v))) for v in ((22, 5), (23, 2))]
    assert found == [False, True]


@pytest.mark.parametrize(
    "reason",
    [
        *(
            "BadConstraints",
            "PartitionTimeLimit",
            "QOSMinCpuNotSatisfied",
            "QOSNotAllowed",
            "AccountNotAllowed",
        ),
        *("MaxMemPerLimit", "QOSMaxWallDurationPerJobLimit", "AssocMaxCpuPerNode"),
        "Job's account not permitted to use this partition (big allows physics not root)",
    ],
)
def test_a_hopeless_reason_counts_only_if_it_lasts(reason):
    def outcomes(partition, *samples):
        patience = pending.Patience()
        verdicts = (patience.verdict(Listed("1", "PENDING", partition, why), at) for at, why in samples)
        return [verdict and verdict.outcome for verdict in verdicts]

    assert outcomes("a", (1, reason), (2, "Resources"), (60, reason), (70, reason)) == [
        None,
        None,
        None,
        "lost",
    ]
    assert outcomes("a,b", (1, reason), (70, reason), (700, reason)) == [None, None, "withdrawn"]
    assert outcomes("a", (1, "QOSMaxCpuPerUserLimit"), (9000, "QOSMaxCpuPerUserLimit")) == [None, None]


@pytest.mark.parametrize("state", ["blocked", "unknown", "unknown*"])
def test_a_node_that_is_blocked_or_has_yet_to_register_still_counts_and_has_no_room(state):
    [node] = nodes.parse(f"a1|cpu*|{state}|0/4/0/4|1000|0|10|(null)|(null)|\n", {}).values()
    assert (node.size.cpu, node.free) == (4, Resources())


@pytest.mark.parametrize(
    ("words", "passes"),
    [
        ("Rate limit exceeded, please retry later", True),
        ("Unable to create job record, try again", True),
        ("Message receive failure", True),
        ("Invalid account or account/partition combination specified", False),
    ],
)
def test_a_busy_controller_is_told_from_a_refusal(words, passes):
    assert SlurmError(f"sbatch: Batch job submission failed: {words}").is_passing == passes


def test_a_job_that_was_suspended_in_its_first_second_is_not_billed_for_that(tmp_path):
    for name, text, written_at in (("progress", SETUP_READY, 1000), ("exit", "0", 5000)):
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (written_at, written_at))
    ended = batch.timed(
        Workspace(tmp_path), Exit("succeeded", ""), Listed("1", "COMPLETED", "a", ends_at=5000)
    )
    assert (ended.ran_s, ended.ended_at) == (1, 5000)
