"""Applies a policy's `show` table, which decides how a cluster appears to one org and to the whole overlay."""

from collections.abc import Sequence

from msgspec.structs import replace

from lidc_agent.matching.policy import Accept, Show
from lidc_agent.protocol.gossip import Attributes, Capacity, Profile, Shape
from lidc_agent.protocol.resources import UNLIMITED, Resources
from lidc_agent.protocol.terms import Shown, Terms


def terms_of(
    accept: Accept | None, profile: Profile, shapes: Sequence[Shape], size: Resources = UNLIMITED
) -> Terms:
    """Build the terms for one org, private rules included. `size` limits all the nodes together."""
    if accept is None:
        return Terms()
    quota = accept.quota
    size = size.capped(_most([Show(cpu=quota.cpu, memory_mib=quota.memory_mib, gpu=quota.gpu)]))
    alternatives = tuple(
        Shown(
            overlaid(profile.attributes, show.attributes),
            tuple(dict.fromkeys(shape.size.capped(_most([show])) for shape in shapes)),
            _shortest(profile.max_runtime_s, show.max_runtime_s),
            sum((shape.size.capped(_most([show])) * shape.nodes for shape in shapes), Resources()).capped(
                size
            ),
        )
        for show in accept.show
    )
    return Terms(
        accept.gate, alternatives, accept.quota, accept.user_quota, accept.rank or "", accept.any_code
    )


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


def _shortest(*limits_s: int | None) -> int | None:
    return min(filter(None, limits_s), default=None)
