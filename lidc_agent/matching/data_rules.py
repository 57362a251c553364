"""Decides from a cluster's public profile whether a dataset's --require lets a copy go there."""

from collections.abc import Iterable

from lidc_agent.matching.ads import Description, JobAd
from lidc_agent.matching.hours import cluster_time
from lidc_agent.matching.match import would_send
from lidc_agent.protocol.gossip import Profile
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.partitions import NodeGroup, Partition
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import UNLIMITED, Resources
from lidc_agent.protocol.terms import Gate, Rule, Shown, Terms


def public_description(
    cluster: Principal, profile: Profile, now: float, rtt_ms: float | None, group: str | None
) -> Description:
    """Describe a cluster by its profile alone, as if it accepted any job."""
    partition = Partition((NodeGroup(UNLIMITED),), profile.max_runtime_s)
    terms = Terms(Gate(), (Shown(profile.attributes, partition),))
    time = cluster_time(now, profile.utc_offset_s)
    return Description(cluster, terms, (), time, rtt_ms, group, profile.features)


def may_hold_copy(cluster: Description, rules: Iterable[Rule], user: Principal) -> bool:
    jobs = (JobAd(user, cluster.cluster, Request("copy"), Resources(), None, data=(rule,)) for rule in rules)
    return all(would_send(job, cluster, ()) for job in jobs)
