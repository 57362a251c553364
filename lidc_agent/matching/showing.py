"""Applies a policy's `show` table, which decides how a cluster appears to one org and to the whole overlay."""

import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from lidc_agent.matching.policy import Accept, Show
from lidc_agent.protocol.gossip import Attributes, Capacity, Profile, Shape
from lidc_agent.protocol.partitions import Partition, grouped, shortest
from lidc_agent.protocol.resources import UNLIMITED, Resources
from lidc_agent.protocol.terms import MAX_ALTERNATIVES, Shown, Terms


def terms_of(
    accept: Accept | None,
    profile: Profile,
    shapes: Sequence[Shape],
    size: Resources = UNLIMITED,
    partitions: Mapping[str, Mapping[str, Partition]] | None = None,
) -> Terms:
    """Build the terms for one org, private rules included. `size` limits all the nodes together.

    `partitions` has those of each app. Without it, every app can use every node.
    """
    if accept is None:
        return Terms()
    apps_of: dict[Partition, list[str]] = {}
    if partitions is None:
        apps_of[Partition(grouped((shape.size, shape.nodes) for shape in shapes))] = []
    for app, usable in (partitions or {}).items():
        for partition in dict.fromkeys(one.capped(size) for one in usable.values()):
            apps_of.setdefault(partition, []).append(app)
    quota = accept.quota
    size = size.capped(_most([Show(cpu=quota.cpu, memory_mib=quota.memory_mib, gpu=quota.gpu)]))
    alternatives = []
    for show in accept.show:
        total = sum((shape.size.capped(_most([show])) * shape.nodes for shape in shapes), Resources())
        shown = [
            Shown(
                overlaid(profile.attributes, show.attributes),
                *_limited(partition, profile, accept, show),
                total.capped(size),
                None if len(apps) == len(partitions or ()) else tuple(apps),
            )
            for partition, apps in apps_of.items()
        ]
        # A job takes the first that suits it, and one with no limit of its own should get the longest.
        alternatives += sorted(shown, key=_untimed_job_s, reverse=True)
    return Terms(
        accept.gate,
        tuple(alternatives[:MAX_ALTERNATIVES]),
        accept.quota,
        accept.user_quota,
        accept.rank or "",
        accept.any_code,
    )


def _limited(
    partition: Partition, profile: Profile, accept: Accept, show: Show
) -> tuple[Partition, int | None]:
    """The partition within the admin's own limits, and the time limit that we give to a job that has none."""
    cap_s = shortest(profile.max_runtime_s, show.max_runtime_s)
    longest_s = shortest(partition.max_runtime_s, cap_s)
    counts_hours = accept.quota.cpu_s is not None or accept.user_quota.cpu_s is not None
    default_s = None
    if profile.default_runtime_s or cap_s or counts_hours or profile.pause:
        default_s = shortest(profile.default_runtime_s or partition.default_runtime_s, longest_s)
    return replace(partition.capped(_most([show])).closed(profile.pause), max_runtime_s=longest_s), default_s


def _untimed_job_s(shown: Shown) -> float:
    return shown.default_runtime_s or shown.partition.default_runtime_s or math.inf


def announced(terms: Terms) -> Terms:
    if terms.gate is None:
        return terms
    public = tuple(rule for rule in terms.gate.rules if not rule.private)
    return replace(terms, gate=replace(terms.gate, rules=public), has_private=public != terms.gate.rules)


def totals(accept: Accept, shapes: Sequence[Shape]) -> tuple[Resources, ...]:
    """For each alternative, the most that the org may hold at once: no more than all the nodes that it sees."""

    def total(index: int, most: int) -> int:
        seen = sum(min(most, shape.size.amounts()[index]) * shape.nodes for shape in shapes)
        return most if most == UNLIMITED.cpu else seen

    return tuple(Resources(*map(total, range(4), _most([show]).amounts())) for show in accept.show)


def public_profile(profile: Profile, shows: Sequence[Show]) -> Profile:
    return replace(profile, attributes=overlaid(profile.attributes, shows[0].attributes))


def public_capacity(capacity: Capacity, shows: Sequence[Show]) -> Capacity:
    most = _most(shows)
    shapes = (
        Shape(s.size.capped(most), s.nodes, tuple(f.capped(most) for f in s.free)) for s in capacity.shapes
    )
    return capacity if most == UNLIMITED else replace(capacity, shapes=tuple(shapes))


def overlaid(under: Attributes, over: Attributes) -> Attributes:
    covered = set(map(str.lower, over))
    return {name: value for name, value in under.items() if name.lower() not in covered} | over


def _most(shows: Sequence[Show]) -> Resources:
    amounts = ((show.cpu, show.memory_mib, show.disk_mib, show.gpu) for show in shows)
    return Resources(
        *(max(UNLIMITED.cpu if n is None else n for n in kind) for kind in zip(*amounts, strict=True))
    )
