"""The org policy: an org's partners, [send] terms and groups. One agent signs it, and it binds all the org's agents."""

import logging
from dataclasses import dataclass

from msgspec.structs import replace

from lidc_agent.admin import store
from lidc_agent.errors import LidcError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.matching.policy import PolicySet
from lidc_agent.matching.rules import guard_of
from lidc_agent.net.name import VERSION, numbered
from lidc_agent.protocol.calls import MEDIUM_BYTES
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.terms import OrgPolicy, Partner
from lidc_agent.trust import signed
from lidc_agent.trust.chain import Credential

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredOrgPolicy:
    """The org policy that this agent has stored."""

    wire: bytes
    org_policy: OrgPolicy
    # The cluster that published it, and that publishes each later edit.
    publisher: Principal


class OrgPolicyStore:
    """Stores and publishes the org policy. It stays in force until the next one, even if its publisher is revoked."""

    def __init__(self, database: Database, host: Host) -> None:
        self._database = database
        self._host = host
        self._held: StoredOrgPolicy | None = None

    @property
    def held(self) -> StoredOrgPolicy | None:
        wire = store.read_org_policy(self._database)
        if wire and not (self._held and self._held.wire == wire):
            org_policy = signed.unverified(wire, OrgPolicy)
            signer = signed.claimed_signer(wire).principal
            usable = replace(org_policy, partners=tuple(map(_usable, org_policy.partners)))
            self._held = StoredOrgPolicy(wire, usable, Principal(signer.org, "agent", signer.name))
        return self._held

    @property
    def version(self) -> int:
        return held.org_policy.version if (held := self.held) else 0

    def binding(self, me: Principal) -> OrgPolicy | None:
        """Return the org policy if another agent published it. The publisher follows its own files instead."""
        return held.org_policy if (held := self.held) and held.publisher != me else None

    def publish(self, policy_set: PolicySet, issuer: Credential) -> None:
        # In milliseconds, so that two agents which publish unaware of each other do not tie.
        version = max(self.version + 1, int(1000 * self._host.now()))
        wire = signed.sign(issuer, policy_set.as_org_policy(version), numbered(VERSION, version))
        if len(wire) > MEDIUM_BYTES - 1024:
            raise LidcError("the partners, their [send] terms and the groups take over 2 MiB to publish")
        self.keep(wire)

    def keep(self, wire: bytes) -> None:
        with self._database.transaction():
            store.write_org_policy(self._database, wire)
            held = self.held
            assert held
            names = ", ".join(p.org.name for p in held.org_policy.partners if p.org != held.publisher.org)
            Audit(self._database, self._host).record(
                "published", held.publisher, f"partners: {names or 'none'}"
            )


def _usable(partner: Partner) -> Partner:
    """Close [send] for a partner whose terms this release cannot read."""
    try:
        if partner.send:
            guard_of(partner.send)
    except LidcError as error:
        log.warning("the published [send] terms for %s cannot be read: %s", partner.org.name, error)
        return Partner(partner.org)
    return partner
