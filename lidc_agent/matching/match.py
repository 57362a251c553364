"""Matches a job and a cluster, in both directions. `explaining` puts an objection into words when someone asks."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from lidc_agent.matching.ads import Description, JobAd, NodeAd
from lidc_agent.matching.quotas import exceeded
from lidc_agent.matching.rules import Check, Guard
from lidc_agent.protocol.partitions import Obstacle

Side = Literal["job", "data", "send", "accept", "cluster"]
Cause = Literal["closed", "app", "code", "feature", "isolation", "user", "untimed", "quota", "rule", Obstacle]


class Objection(Struct, frozen=True, gc=False):
    """Why a job and a cluster do not match."""

    job: JobAd
    seen: Description
    side: Side
    cause: Cause
    node: NodeAd | None = None
    guard: Guard | None = None
    check: Check | None = None


def match(job: JobAd, seen: Description, send: Sequence[Guard]) -> NodeAd | Objection:
    """`send` has our org's gates towards that cluster: at least one, and the job must pass all."""
    if not send:
        return Objection(job, seen, "send", "closed")
    for guard in send:
        if (guard.apps is not None or guard.personal) and (cause := _barred(job, guard)):
            return Objection(job, seen, "send", cause, None, guard)
    accept = seen.guard
    if accept is None:
        return Objection(job, seen, "accept", "closed")
    if (accept.apps is not None or accept.personal) and (cause := _barred(job, accept)):
        return Objection(job, seen, "accept", cause, None, accept)
    if job.app in seen.code_apps and not (seen.terms.any_code or job.app in accept.named_apps):
        return Objection(job, seen, "accept", "code")
    if job.features and not job.features <= seen.features:
        return Objection(job, seen, "cluster", "feature")
    if job.app in seen.unisolated_apps and seen.terms.unisolated and job.owner != seen.terms.unisolated.user:
        return Objection(job, seen, "cluster", "isolation")

    wanted, objection = job.resources, None
    for nodes in seen.alternatives_for(job.app):
        for node in nodes:
            size = node.size
            if (
                wanted.cpu <= size.cpu
                and wanted.memory_mib <= size.memory_mib
                and wanted.gpu <= size.gpu
                and wanted.disk_mib <= size.disk_mib
            ):
                found = _objection(job, seen, node, send, accept)
                if found is None:
                    return node
                # A closure ends by itself, so it says more than another partition's lasting limit.
                if objection is None or (found.cause == "closure" and objection.side == "cluster"):
                    objection = found
                break
    return objection or Objection(job, seen, "cluster", "size")


def would_send(job: JobAd, seen: Description, send: Sequence[Guard]) -> bool:
    """Whether we would send the job there. It ignores room, time, quotas and the cluster's own rules."""
    if seen.guard is None or any(_barred(job, guard) for guard in (*send, seen.guard)):
        return False
    nodes = (node for nodes in seen.alternatives for node in nodes)
    return any(_our_objection(job, seen, node, send) is None for node in nodes)


def _barred(job: JobAd, guard: Guard) -> Cause | None:
    if guard.apps is not None and job.app not in guard.apps:
        return "app"
    return "user" if guard.personal and not guard.admits(job.owner.name, job.groups) else None


def _objection(
    job: JobAd, seen: Description, node: NodeAd, send: Sequence[Guard], accept: Guard
) -> Objection | None:
    runtime_s = job.runtime_s or node.default_runtime_s or 0
    if obstacle := node.partition.obstacle_besides_size(job.resources, job.nodes, runtime_s, seen.now):
        return Objection(job, seen, "cluster", obstacle, node)
    for quota in seen.quotas:
        if exceeded(quota, job.total, 1, job.total.cpu * runtime_s):
            return Objection(job, seen, "accept", "quota", node)
        if quota.cpu_s is not None and not runtime_s:
            return Objection(job, seen, "accept", "untimed", node)
    if job.nodes > 1 and node.total and not job.total.fits(node.total):
        return Objection(job, seen, "cluster", "job size", node)
    if objection := _our_objection(job, seen, node, send):
        return objection
    for check in accept.checks:
        for one in job.per_image or (job,):
            if not check.holds(node.ad, one.ad, seen.minute):
                return Objection(one, seen, "accept", "rule", node, None, check)
    return None


def _our_objection(job: JobAd, seen: Description, node: NodeAd, send: Sequence[Guard]) -> Objection | None:
    if job.per_image:
        return next(filter(None, (_our_objection(one, seen, node, send) for one in job.per_image)), None)
    mine, its, minute = job.ad, node.ad, seen.minute
    for bound in job.data_checks:
        if not bound.holds(job.as_data_sees_it.ad, its, minute):
            return Objection(job.as_data_sees_it, seen, "data", "rule", node, None, bound)
    if (check := job.require) is not None and not check.holds(mine, its, minute):
        return Objection(job, seen, "job", "rule", node, None, check)
    for guard in send:
        for check in guard.checks:
            if not check.holds(mine, its, minute):
                return Objection(job, seen, "send", "rule", node, None, check)
    return None
