"""This agent's view of the overlay: the newest valid record of each kind, and what follows from them.

A member is our own org, or an org that a member has introduced. Only members' records are kept.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from hashlib import sha256

from lidc_agent.errors import LidcError
from lidc_agent.net import name as names
from lidc_agent.net.packet import parse_data
from lidc_agent.overlay.liveness import Liveness
from lidc_agent.protocol.gossip import Capacity, Introduction, Profile, Revocation, Rotation, Version
from lidc_agent.protocol.identity import ORGS, Chain, Org, Principal
from lidc_agent.protocol.request import capability, home_tag
from lidc_agent.trust import signed
from lidc_agent.trust.chain import Credential, Identity
from lidc_agent.trust.keyring import Keyring
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.revocations import Revocations

log = logging.getLogger(__name__)

MAX_MEMBERS = 4096
MAX_INTRODUCED_PER_ORG = 1024
MAX_CLUSTERS_PER_ORG = 256
MAX_REVOKED_PER_ORG = 10_000
_AGENT_PREFIX = len(ORGS) + 4


@dataclass(frozen=True)
class Record:
    # Names the record's subject: a newer version replaces the older one with the same key.
    key: bytes
    version: Version
    wire: bytes
    origin: Principal
    body: Introduction | Profile | Capacity | Revocation | Rotation


@dataclass
class Cluster:
    identity: Identity
    profile: Profile
    version: Version
    liveness: Liveness
    capacity: Capacity | None = None
    # Why we have no dealings with it: it is revoked, or its org is blocked.
    barred: str = ""

    @property
    def principal(self) -> Principal:
        return self.identity.principal

    @property
    def usable(self) -> bool:
        return not (self.profile.left or self.barred) and self.liveness.state != "dead"


def introduce(by: Credential, org: Org, now: float, in_return: bool = False) -> bytes:
    return signed.sign(by, Introduction(org, int(now), in_return), names.generic(org.name))


def announce(by: Credential, body: Profile | Capacity, version: Version) -> bytes:
    suffix = names.numbered(names.VERSION, version[0]) + names.numbered(names.SEQUENCE, version[1])
    return signed.sign(by, body, suffix, with_certs=isinstance(body, Profile))


def declare(issuer: Credential, body: Revocation | Rotation) -> bytes:
    suffix = (
        (body.role, body.name) if isinstance(body, Revocation) else (str(len(issuer.identity.certs) - 1),)
    )
    return signed.sign(issuer, body, names.generic(*suffix))


class View:
    def __init__(self, org: Org, issued: Callable[[names.Name], Chain] = lambda name: ()) -> None:
        self.org = org
        self._issued = issued
        self.keyring = Keyring(
            lambda org: org in self.members, self._certs_of, lambda who: self.revocations.against(who)
        )
        # Keys of orgs. Their records are still kept and passed on: others may be members through them.
        self.blocked: frozenset[str] = frozenset()
        self.forget()

    def forget(self) -> None:
        # Each member, with the orgs that introduced it.
        self.members: dict[Org, list[Org]] = {self.org: []}
        self.clusters: dict[Principal, Cluster] = {}
        # In the order first learnt, so every record comes after those that it needs.
        self.records: dict[bytes, Record] = {}
        self._routes: dict[names.Name, dict[Principal, Cluster]] = {}
        self._by_prefix: dict[names.Name, Cluster] = {}
        self._introduced: Counter[Org] = Counter()
        self._cluster_count: Counter[Org] = Counter()
        self._summary = 0
        self.revocations = Revocations()
        self._revoked: Counter[Org] = Counter()

    @property
    def summary(self) -> bytes:
        return self._summary.to_bytes(16)

    def offering(self, app: str) -> list[Cluster]:
        """The next hops of /ndn/k8s/compute/app=<app>, dead ones included."""
        return [cluster for cluster in self._routes.get(capability(app), {}).values() if not cluster.barred]

    def has_barred(self, peer: Principal) -> str:
        return self.clusters[peer].barred if peer in self.clusters else ""

    def has_gone(self, peer: Principal) -> str:
        """Why it is gone for good, if it is."""
        left = peer in self.clusters and self.clusters[peer].profile.left
        return self.has_barred(peer) or ("it left the overlay" if left else "")

    def check_not_blocked(self, org: Org) -> None:
        if org.key in self.blocked:
            raise Untrusted(f"the admin of {self.org.name} has blocked {org.name}")

    def block(self, keys: frozenset[str]) -> None:
        self.blocked = keys
        for cluster in self.clusters.values():
            self._judge(cluster)

    def home_of(self, job_id: str, org: Org) -> Cluster | None:
        """A job's home is always of its owner's org, so no other org can claim its tag."""
        tag = job_id.partition("-")[0]
        return next((c for p, c in self.clusters.items() if p.org == org and home_tag(p) == tag), None)

    def path_from(self, org: Org) -> list[bytes]:
        """The fewest introductions that lead from an org to ours, in that order; none if there is no way."""
        introductions: defaultdict[Org, list[Record]] = defaultdict(list)
        for record in self.records.values():
            if isinstance(record.body, Introduction):
                introductions[record.body.org].append(record)
        paths: dict[Org, list[bytes]] = {self.org: []}
        reached = [self.org]
        for guest in reached:
            for record in introductions[guest]:
                if record.origin.org not in paths:
                    paths[record.origin.org] = [record.wire, *paths[guest]]
                    reached.append(record.origin.org)
        return paths.get(org, [])

    def standing_of(self, org: Org) -> str:
        """How an org came to be a member, for an admin to judge its key by."""
        found = [
            (r.origin.org.name, r.body) for r in self.records.values() if isinstance(r.body, Introduction)
        ]
        inviters = [by for by, body in found if body.org == org and not body.in_return]
        guests = [by for by, body in found if body.org == org and body.in_return]
        return f"introduced by {', '.join(inviters)}" if inviters else f"the inviter of {', '.join(guests)}"

    def accept_all(self, wires: Iterable[bytes], now: float, monotonic: float = 0) -> list[Record]:
        """Return the records that were news. One that is not valid is dropped alone."""
        news = []
        for wire in wires:
            try:
                news.append(self.accept(wire, now, monotonic))
            except LidcError as error:
                log.debug("dropped a record: %s", error)
        return [record for record in news if record]

    def accept(self, wire: bytes, now: float, monotonic: float) -> Record | None:
        """Take a record in. Returns None for one that is not news, and raises for one that is not valid."""
        name = parse_data(wire).name
        kind, *rest = name[_AGENT_PREFIX:] or (b"\x08\x00",)
        if names.text_of(kind) == "introduction":
            return self._accept_introduction(wire, name)
        if names.text_of(kind) in ("revocation", "rotation"):
            return self._accept_declaration(wire, name, now)
        if len(rest) != 2:
            raise Untrusted("a record's name has no version")
        version = names.number_of(rest[0], names.VERSION), names.number_of(rest[1], names.SEQUENCE)
        key = _key(name[: _AGENT_PREFIX + 1])
        if key in self.records and self.records[key].version >= version:
            return None
        if max(version) > 2**52:
            raise Untrusted("a record's version is out of range")
        body: Profile | Capacity
        if names.text_of(kind) == "profile":
            signer, body = signed.verify(wire, Profile, self.keyring, now)
            self._set_profile(signer, body, version, monotonic)
        else:
            signer, body = signed.verify(wire, Capacity, self.keyring, now)
            if signer.principal not in self.clusters:
                raise Untrusted(f"{signer.principal} has announced no profile")
            self.clusters[signer.principal].capacity = body
        return self._keep(Record(key, version, wire, signer.principal, body))

    def _accept_introduction(self, wire: bytes, name: names.Name) -> Record | None:
        claimed = signed.unverified(wire, Introduction)
        key = _key(name[: len(ORGS) + 2] + claimed.org.prefix)
        if key in self.records:
            return None
        signer, body = signed.verify(wire, Introduction, self.keyring, claimed.issued_at)
        by = signer.principal.org
        if self._introduced[by] >= MAX_INTRODUCED_PER_ORG:
            raise LidcError(f"{by.name} has introduced {MAX_INTRODUCED_PER_ORG:,} orgs, which is the limit")
        if body.org not in self.members and len(self.members) >= MAX_MEMBERS:
            raise LidcError(f"the overlay has {MAX_MEMBERS:,} members, which is the limit")
        self._introduced[by] += 1
        self.members.setdefault(body.org, []).append(by)
        return self._keep(Record(key, (0, 0), wire, signer.principal, body))

    def _accept_declaration(self, wire: bytes, name: names.Name, now: float) -> Record | None:
        key, body = _key(name[: len(ORGS) + 2] + name[_AGENT_PREFIX : _AGENT_PREFIX + 1]), None
        if names.text_of(name[_AGENT_PREFIX]) == "revocation":
            body = signed.unverified(wire, Revocation)
            key = _key((key, *names.generic(body.role, body.name)))
        version = body.through if body else len(signed.claimed_signer(wire).certs) - 2, 0
        if version <= (self.records[key].version if key in self.records else (0, 0)):
            return None
        declared: Revocation | Rotation
        if body:
            signer, declared = signed.verify(wire, Revocation, self.keyring, now)
            org = signer.principal.org
            if body.through > now:
                raise Untrusted("a revocation cannot cover certificates that are yet to be made")
            if key not in self.records and self._revoked[org] >= MAX_REVOKED_PER_ORG:
                raise LidcError(f"{org.name} has revoked {MAX_REVOKED_PER_ORG:,} names, which is the limit")
            self._revoked[org] += key not in self.records
            self.revocations.add(org, body)
        else:
            signer, declared = signed.verify(wire, Rotation, self.keyring, now)
            self.revocations.rotate(signer, declared.kept)
        for cluster in (c for peer, c in self.clusters.items() if peer.org == signer.principal.org):
            self._judge(cluster)
        # It goes to the end: what its subject had signed until now must still be read before it.
        if replaced := self.records.pop(key, None):
            self._summarize(replaced)
        return self._keep(Record(key, version, wire, signer.principal, declared))

    def _judge(self, cluster: Cluster) -> None:
        """A revoked cluster's announcements go, so that one which later takes its name starts afresh."""
        revoked, peer = self.revocations.against(cluster.identity), cluster.principal
        cluster.barred = revoked or ("our admin has blocked its org" if peer.org.key in self.blocked else "")
        for kind in ("profile", "capacity") if revoked else ():
            if record := self.records.pop(_key(peer.prefix + names.generic(kind)), None):
                self._summarize(record)

    def _set_profile(self, signer: Identity, profile: Profile, version: Version, monotonic: float) -> None:
        principal = signer.principal
        cluster = self.clusters.get(principal)
        if cluster is None:
            if self._cluster_count[principal.org] >= MAX_CLUSTERS_PER_ORG:
                raise LidcError(
                    f"{principal.org.name} has {MAX_CLUSTERS_PER_ORG} clusters, which is the limit"
                )
            self._cluster_count[principal.org] += 1
            cluster = Cluster(signer, profile, version, Liveness(monotonic))
            self.clusters[principal] = self._by_prefix[principal.prefix] = cluster
        for prefix in {capability(offer.name) for offer in cluster.profile.apps} & self._routes.keys():
            self._routes[prefix].pop(principal, None)
            if not self._routes[prefix]:
                del self._routes[prefix]
        cluster.identity, cluster.profile, cluster.version = signer, profile, version
        self._judge(cluster)
        for offer in () if profile.left else profile.apps:
            self._routes.setdefault(capability(offer.name), {})[principal] = cluster

    def _keep(self, record: Record) -> Record:
        for changed in filter(None, (self.records.get(record.key), record)):
            self._summarize(changed)
        self.records[record.key] = record
        return record

    def _summarize(self, record: Record) -> None:
        """Puts a record into the summary, or takes it out."""
        self._summary ^= int.from_bytes(sha256(record.key + repr(record.version).encode()).digest()[:16])

    def _certs_of(self, key_name: names.Name) -> Chain:
        cluster = self._by_prefix.get(key_name[:_AGENT_PREFIX])
        return (
            cluster.identity.certs
            if cluster and cluster.identity.key_name == key_name
            else self._issued(key_name)
        )


def _key(subject: names.Name) -> bytes:
    return sha256(b"".join(subject)).digest()[:12]
