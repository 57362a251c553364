"""`lidc policy test`: tries a request against the folder's policies, with no running agent."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from lidc_agent.admin.membership import stored_view
from lidc_agent.admin.policies import stored_policy_set
from lidc_agent.admin.shipped_apps import ShippedApps
from lidc_agent.apps.catalog import select
from lidc_agent.backends.interface import partitions_by_app
from lidc_agent.errors import LidcError, UsageError, suggestion
from lidc_agent.folder.backend import make_backend
from lidc_agent.folder.catalog import Catalog
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.profile import base_profile, completed, zone_of
from lidc_agent.home.validation import check_constraints, sizes_of
from lidc_agent.host.clock import Host
from lidc_agent.matching import showing
from lidc_agent.matching.ads import Description, JobAd
from lidc_agent.matching.changes import smallest_change
from lidc_agent.matching.explaining import explain
from lidc_agent.matching.hours import cluster_time, read_time
from lidc_agent.matching.match import Objection, match
from lidc_agent.matching.policy import Accept
from lidc_agent.matching.rules import Guard, guard_of
from lidc_agent.protocol.gossip import Profile, Shape
from lidc_agent.protocol.identity import Principal, check_label
from lidc_agent.protocol.jobs import Verdict
from lidc_agent.protocol.partitions import NO_BOOKING, Booking, NodeGroup, Partition
from lidc_agent.protocol.request import MAX_NODES, Request
from lidc_agent.protocol.resources import UNLIMITED
from lidc_agent.protocol.terms import Gate
from lidc_agent.runner.capacity.packing import Packing


@dataclass(frozen=True)
class PolicyTestResult:
    """What the policies say to a request."""

    # This cluster first. For one of our own users, also what [send] says of each other cluster with the app.
    verdicts: list[Verdict]
    accept: Accept | None


async def try_request(
    folder: Folder, user: str, groups: tuple[str, ...], request: Request, at: str | None, host: Host
) -> PolicyTestResult:
    check_constraints(request)
    policy_set = stored_policy_set(folder, host)
    view = stored_view(folder, host)
    me = folder.keystore.identity("agent").principal
    name, _, org_name = user.partition("@")
    orgs = {org.name.lower(): org for org in (*view.members, *policy_set.partners, me.org)}
    if (org := orgs.get((org_name or me.org.name).lower())) is None:
        raise LidcError(f"there is no org named {org_name!r}.{suggestion(org_name, orgs)}")
    if groups and org == me.org:
        raise UsageError(
            f"our own users' groups come from [groups] in {me.org.name}.toml, so leave --group out"
        )
    owner = Principal(org, "user", check_label(name, "a user"))
    accept = policy_set(org).accept
    home = (
        me
        if org == me.org
        else next((p for p in view.clusters if p.org == org), replace(owner, role="agent"))
    )
    profile, shapes, partitions = await _own_cluster(folder, host, accept.booking if accept else NO_BOOKING)
    now = cluster_time(host.now(), profile.utc_offset_s)
    time = now if at is None else read_time(at, now, zone_of(folder))
    others = [c for c in view.offering(request.app) if c.principal != me] if org == me.org else []
    offers = select(
        [*profile.apps, *(o for c in others for o in c.profile.apps)], request.app, request.version
    )
    if not offers:
        raise LidcError(
            f"{me} does not offer {request.app_label}; it offers {', '.join(map(str, profile.apps)) or 'no app'}"
        )
    sizes, groups = sizes_of(request, offers[0]), policy_set.groups_of(name) if org == me.org else groups

    def verdicts(
        peer: Principal, its: Profile, terms: Accept | None, nodes: tuple[Shape, ...], yes: str
    ) -> Iterator[Verdict]:
        # A cluster that has our offset now is taken to change to summer time with us.
        offset_s = time.offset_s if its.utc_offset_s == profile.utc_offset_s else its.utc_offset_s
        seen = Description(
            peer,
            showing.terms_of(terms, its, nodes, partitions=partitions if peer == me else _anywhere(its)),
            its.apps,
            cluster_time(time.seconds, offset_s),
            0 if peer == home else None,
            features=its.features,
        )
        send = policy_set(peer.org).guards if org == me.org else (guard_of(Gate()),)
        for size in sizes if select(its.apps, request.app, request.version) else ():
            job = JobAd(owner, home, request, size.resources, size.runtime_s, groups)
            yield replace(_verdict(job, seen, send, yes), size=str(size) if len(sizes) > 1 else "")

    found = list(verdicts(me, profile, accept, shapes, "accepts it"))
    for cluster in others:
        anything = Accept(any_code=True), (Shape(UNLIMITED, 1, ()),)
        found += verdicts(cluster.principal, cluster.profile, *anything, "it may be sent there")
    return PolicyTestResult(found, accept)


def _anywhere(profile: Profile) -> dict[str, Mapping[str, Partition]]:
    """Another cluster's nodes are not known here, and [send] does not depend on them."""
    boundless = Partition((NodeGroup(UNLIMITED, MAX_NODES),), max_nodes=MAX_NODES)
    return {offer.name.lower(): {"": boundless} for offer in profile.apps}


def _verdict(job: JobAd, seen: Description, send: tuple[Guard, ...], yes: str) -> Verdict:
    found = match(job, seen, send)
    if isinstance(found, Objection):
        return replace(explain(found, show_private=True), change=smallest_change(found, send))
    return Verdict(str(seen.cluster), yes)


async def _own_cluster(
    folder: Folder, host: Host, booking: Booking
) -> tuple[Profile, tuple[Shape, ...], dict[str, Mapping[str, Partition]] | None]:
    backend = make_backend(folder)
    backend.expect(frozenset([booking]))
    await backend.open(lambda: None)
    try:
        catalog = Catalog(folder.apps, backend, ShippedApps(folder).read)
        supply = backend.supply()
        if supply.problem and not supply.nodes:
            raise LidcError(f"this cluster's size is unknown: {supply.problem}")
        await asyncio.to_thread(catalog.refresh)
        profile = completed(base_profile(folder), backend, zone_of(folder), host)
        offers = tuple(app.offer for app in catalog.apps)
        return (
            replace(profile, apps=offers),
            Packing(supply).capacity().shapes,
            partitions_by_app(catalog.apps, supply.limits, booking),
        )
    finally:
        await backend.close()
