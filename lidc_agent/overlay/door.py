"""The listener's side of a link. Until it has proven itself, a connection can do nothing but try to."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face, Scope
from lidc_agent.net.name import Name
from lidc_agent.net.packet import Data, Interest, make_data
from lidc_agent.overlay.gossip import Gossip
from lidc_agent.overlay.links import Links
from lidc_agent.overlay.view import View, introduce
from lidc_agent.protocol.codec import VERSION, Model, decode, encode
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.links import HELLO, JOIN, LINK, Hello, Join, Link, Welcome, challenge_text
from lidc_agent.trust.chain import Credential, Identity, verify_chain
from lidc_agent.trust.invitations import Invitation, Invitations
from lidc_agent.trust.keys import PublicKey, Untrusted
from lidc_agent.trust.keystore import Keystore

log = logging.getLogger(__name__)

HANDSHAKE_S = 10.0
MAX_STRANGERS = 128
MAX_COMMAND_LINKS_PER_ORG = 256


class Door:
    def __init__(
        self,
        endpoint: Endpoint,
        view: View,
        links: Links,
        gossip: Gossip,
        me: Credential,
        keystore: Keystore,
        invitations: Invitations,
        host: Host,
    ) -> None:
        self._endpoint = endpoint
        self._view = view
        self._links = links
        self._gossip = gossip
        self._me = me
        self._keystore = keystore
        self._invitations = invitations
        self._host = host
        self._challenges: dict[Face, bytes] = {}
        self._command_links: Counter[Org] = Counter()
        self._serve(HELLO, self._hello)
        self._serve(LINK, self._link)
        self._serve(JOIN, self._join)

    def accept(self, face: Face) -> None:
        if len(self._challenges) >= MAX_STRANGERS:
            next(iter(self._challenges)).close()  # The oldest, so that idlers cannot keep members out.
        self._endpoint.forwarder.attach(face)
        self._challenges[face] = self._host.secret(16)
        face.on_close.append(self._forget)
        asyncio.get_running_loop().call_later(HANDSHAKE_S, self._turn_away, face)

    def _turn_away(self, face: Face) -> None:
        if face in self._challenges:
            face.close()

    def _forget(self, face: Face) -> None:
        self._challenges.pop(face, None)

    def _serve(self, name: Name, handler: Callable[[bytes, Face], Model]) -> None:
        async def answer(interest: Interest, face: Face) -> Data | None:
            if face not in self._challenges:
                return None
            try:
                reply = handler(interest.parameters, face)
            except LidcError as error:
                log.debug("refused a connection: %s", error)
                reply = Welcome(VERSION, str(error)[:1000])
            return make_data(interest.name, encode(reply))

        self._endpoint.serve(name, answer)

    def _hello(self, parameters: bytes, face: Face) -> Hello:
        return Hello(VERSION, self._challenges[face], self._me.identity.certs)

    def _check_proof(self, key: PublicKey, proof: bytes, face: Face) -> None:
        key.verify(proof, challenge_text(self._challenges[face], self._me.key.public.der))

    def _link(self, parameters: bytes, face: Face) -> Welcome:
        link = decode(parameters, Link)
        self._check_proof(verify_chain(link.certs).key, link.proof, face)
        if not self._gossip.left:
            self._gossip.learn(link.introductions)
        peer = self._view.keyring.member(link.certs, self._host.now()).principal
        if link.lane == "command" and peer.role in ("agent", "user"):
            self._add_command_link(peer, face)
        elif peer.role != "agent" or peer == self._me.principal:
            raise Untrusted(f"{peer} cannot hold a link to this agent")
        elif self._gossip.left:
            raise LidcError("it has left the overlay")
        else:
            self._links.add(peer, link.lane, face)
            self._gossip.sync_with(verify_chain(link.certs))
        self._forget(face)
        return Welcome(VERSION)

    def _add_command_link(self, peer: Principal, face: Face) -> None:
        if self._command_links[peer.org] >= MAX_COMMAND_LINKS_PER_ORG:
            raise LidcError(f"{peer.org.name} already has {MAX_COMMAND_LINKS_PER_ORG} programs connected")
        self._command_links[peer.org] += 1
        face.on_close.append(lambda _: self._command_links.subtract([peer.org]))
        face.scope = Scope.USER

    def _join(self, parameters: bytes, face: Face) -> Welcome:
        join = decode(parameters, Join)
        self._check_proof(PublicKey(join.key), join.proof, face)
        # A join that is refused does not spend the invitation.
        with self._invitations.redeeming(join.secret, join.key) as invitation:
            if invitation.kind == "org":
                return self._admit_org(join)
            return self._certify(join, invitation)

    def _admit_org(self, join: Join) -> Welcome:
        newcomer = verify_chain(join.certs)
        newcomer.check_valid(self._host.now())
        org = newcomer.principal.org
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
        return Welcome(VERSION)

    def _certify(self, join: Join, invitation: Invitation) -> Welcome:
        assert invitation.name
        certify, now, name = self._keystore.certify, self._host.now(), invitation.name
        if invitation.kind == "user":
            welcome = Welcome(VERSION, user=certify("user", name, PublicKey(join.key), now))
        elif join.user is None:
            raise LidcError("a cluster must name its first user")
        else:
            admin = self._keystore.has("root")
            # A user is known by name, so a newcomer that could choose its own could read another's data.
            same = (
                admin
                and self._keystore.has("user")
                and self._keystore.identity("user").principal.name == join.user
            )
            user = join.user if same else f"{join.user[:30]}.{name[:32]}"
            welcome = Welcome(
                VERSION,
                agent=certify("agent", name, PublicKey(join.key), now),
                user=certify("user", user, PublicKey(join.user_key), now),
                issuer=certify("issuer", name, PublicKey(join.issuer_key), now) if admin else (),
            )
        self._invitations.remember(Identity.claimed(welcome.user))
        log.info("the %s %s joined by invitation", invitation.kind, name)
        return welcome
