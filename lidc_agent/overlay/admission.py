"""The inviter's side of an invitation: admits an org, or certifies one of our own clusters or users."""

import logging

from lidc_agent.errors import LidcError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.overlay.gossip import Gossip
from lidc_agent.overlay.records import introduce
from lidc_agent.overlay.view import View
from lidc_agent.protocol.codec import decode
from lidc_agent.protocol.identity import Chain, Principal, Role, check_not_guest
from lidc_agent.protocol.links import (
    Join,
    Welcome,
    challenge_text,
)
from lidc_agent.protocol.versions import PROTOCOL_VERSION
from lidc_agent.trust.chain import Credential, Identity, verify_chain
from lidc_agent.trust.invitations import Invitation, Invitations
from lidc_agent.trust.keys import PublicKey, Untrusted
from lidc_agent.trust.keystore import Keystore

log = logging.getLogger(__name__)


class Admission:
    def __init__(
        self,
        view: View,
        gossip: Gossip,
        me: Credential,
        keystore: Keystore,
        invitations: Invitations,
        audit: Audit,
        host: Host,
    ) -> None:
        self._view = view
        self._gossip = gossip
        self._me = me
        self._keystore = keystore
        self._invitations = invitations
        self._audit = audit
        self._host = host

    def join(self, parameters: bytes, challenge: bytes, account: str | None = None) -> Welcome:
        """With an `account`, a login node's kernel vouches for the user, who then needs no invitation."""
        join = decode(parameters, Join)
        PublicKey(join.key).verify(join.proof, challenge_text(challenge, self._me.key.public.der))
        if account:
            return self._enrol(join, account)
        # A join that is refused does not spend the invitation.
        with self._invitations.redeeming(join.secret, join.key) as invitation:
            if invitation.kind == "org":
                return self._admit_org(join)
            return self._certify(join, invitation)

    def _admit_org(self, join: Join) -> Welcome:
        newcomer = verify_chain(join.certs)
        newcomer.check_valid(self._host.now())
        org = newcomer.principal.org
        self._view.check_not_blocked(org)
        if newcomer.key.der != join.key or newcomer.principal.role != "agent":
            raise Untrusted("only an org's agent can join it to an overlay")
        if org == self._view.org:
            raise LidcError(
                "the token is for another org; for one of our own clusters, use `lidc invite --cluster`"
            )
        if org.name.lower() == self._view.org.name.lower():
            raise LidcError(f"the inviting org is also called {org.name}; run `lidc init` under another name")
        self._gossip.learn([introduce(self._me, org, self._host.now())])
        if org not in self._view.members:
            raise LidcError("the overlay cannot take another member")
        log.info("%s joined by invitation; its key is %s", org.name, org.key)
        return Welcome(PROTOCOL_VERSION)

    def _enrol(self, join: Join, account: str) -> Welcome:
        if self._view.revocations.has_revoked(user := Principal(self._view.org, "user", account)):
            raise LidcError(f"{user} has been revoked, and can come back only by an invitation")
        mark = f"unix={self._me.principal.name}"
        return Welcome(
            PROTOCOL_VERSION, user=self._issue("user", account, join.key, mark), above=self._above()
        )

    def _certify(self, join: Join, invitation: Invitation) -> Welcome:
        name, keystore = invitation.name, self._keystore
        assert name
        if invitation.kind == "user":
            return Welcome(PROTOCOL_VERSION, user=self._issue("user", name, join.key), above=self._above())
        if join.user is None:
            raise LidcError("a cluster must name its first user")
        root = keystore.identity("root") if keystore.has("root") else None
        admin = root and root.certs == self._above()[1:] and not self._view.revocations.against(root)
        # A user is known by name, so a newcomer that could choose its own could read another's data.
        same = admin and keystore.has("user") and keystore.identity("user").principal.name == join.user
        user = join.user if same else f"{join.user[:30]}.{name[:32]}"
        return Welcome(
            PROTOCOL_VERSION,
            agent=self._issue("agent", name, join.key),
            user=self._issue("user", user, join.user_key, f"on={name}"),
            issuer=self._issue("issuer", name, join.issuer_key) if admin else b"",
            above=self._above(),
        )

    def _above(self) -> Chain:
        return self._keystore.identity("issuer").certs

    def _issue(self, role: Role, name: str, key: bytes, mark: str = "") -> bytes:
        org, now, revocations = self._view.org, self._host.now(), self._view.revocations
        if not self._keystore.has("issuer"):
            raise LidcError("it has no issuing key; its admin can run `lidc keys issue`")
        subjects = [Principal(org, "user" if role == "user" else "agent", name)]
        check_not_guest(subjects[0])
        if mark:
            subjects.append(Principal(org, "agent", mark.partition("=")[2]))
        start = max(revocations.earliest_start(subject, now) for subject in subjects)
        issued = Identity.claimed(self._keystore.certify(role, name, PublicKey(key), now, start, mark))
        self._invitations.remember(issued)
        how = "by its Unix account" if issued.chain[0].enrolled else "by invitation"
        self._audit.record(
            "certified", issued.principal, f"as {'a' if role == 'user' else 'an'} {role}, {how}"
        )
        log.info("the %s %s joined %s", role, name, how)
        return issued.certs[0]
