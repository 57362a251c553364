"""Accepts connections. Until the other end has proven who it is, it may send only the handshake."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import islice

from lidc_agent.errors import LidcError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face, Scope
from lidc_agent.net.fair_queue import oldest_of_the_largest
from lidc_agent.net.name import Name
from lidc_agent.net.packet import Data, Interest, make_data
from lidc_agent.overlay.admission import Admission
from lidc_agent.overlay.gossip import Gossip
from lidc_agent.overlay.links import Links, party_of
from lidc_agent.overlay.view import View
from lidc_agent.protocol.codec import Malformed, Model, decode, encode
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.links import (
    HELLO,
    JOIN,
    LINK,
    MAX_TOLD_ADDRESSES,
    Hello,
    Link,
    SealedHandshake,
    Versioned,
    Welcome,
    challenge_text,
    handshake_name,
    ndn_address,
)
from lidc_agent.protocol.versions import PROTOCOL_VERSION, upgrade_advice
from lidc_agent.trust.chain import Credential, Identity, verify_chain
from lidc_agent.trust.keys import PublicKey, Untrusted, seal, unseal

HANDSHAKE_S = 10.0
MAX_STRANGERS = 128
MAX_COMMAND_LINKS_PER_ORG = 256
# An agent need not have announced itself to link, so the limit on clusters does not bound these.
MAX_AGENT_LINKS_PER_ORG = 512


class Listener:
    def __init__(
        self,
        endpoint: Endpoint,
        view: View,
        links: Links,
        gossip: Gossip,
        me: Credential,
        admission: Admission,
        audit: Audit,
        host: Host,
    ) -> None:
        self._audit = audit
        self._endpoint = endpoint
        self._view = view
        self._links = links
        self._gossip = gossip
        self._me = me
        self._admission = admission
        self._host = host
        self._challenges: dict[Face, bytes] = {}
        self._account_lookups: dict[Face, Callable[[int], str]] = {}
        self._command_links: dict[Org, dict[Face, Identity]] = {}
        self._agent_links: dict[Org, dict[Face, Identity]] = {}
        self._serve(HELLO, self._hello)
        self._serve(LINK, self._link)
        self._serve(JOIN, lambda message, face: admission.join(message, self._challenges[face], face.account))

    def accept(self, face: Face, account_of: Callable[[int], str] = str) -> None:
        """On a login node, `account_of` names a uid's account, or raises if it may not use the agent. It may block."""
        if len(self._challenges) >= MAX_STRANGERS:
            # Make way for the new connection. Refusing it would let idle connections keep members out.
            oldest_of_the_largest({stranger: stranger.party for stranger in self._challenges}).close()
        self._endpoint.forwarder.attach(face)
        self._challenges[face] = self._host.secret(16)
        self._account_lookups[face] = account_of
        face.on_close.append(self._forget)
        asyncio.get_running_loop().call_later(HANDSHAKE_S, self._turn_away, face)

    def serve_through_nfd(self) -> None:
        for step, handler in (
            (HELLO, self._say_hello),
            (LINK, self._answer_sealed),
            (JOIN, self._answer_sealed),
        ):
            self._endpoint.serve(
                handshake_name(ndn_address(self._me.principal), step), partial(handler, step)
            )

    def expel(self) -> None:
        """Close the connections of those who have been revoked or blocked."""
        for org, faces in (*self._command_links.items(), *self._agent_links.items()):
            for face, who in list(faces.items()):
                if org.key in self._view.blocked or self._view.revocations.against(who):
                    face.close()

    def _turn_away(self, face: Face) -> None:
        if face in self._challenges:
            face.close()

    def _forget(self, face: Face) -> None:
        self._challenges.pop(face, None)
        self._account_lookups.pop(face, None)

    def _serve(self, name: Name, handler: Callable[[bytes, Face], Model]) -> None:
        async def answer(interest: Interest, face: Face) -> Data | None:
            if face not in self._challenges:
                return None
            try:
                if face.uid is not None and name != HELLO:
                    face.account = await asyncio.to_thread(self._account_lookups[face], face.uid)
                    if face not in self._challenges:
                        return None
                mismatch = None if name == HELLO else self._version_refusal(interest.parameters)
                reply = mismatch or handler(interest.parameters, face)
            except LidcError as error:
                reply = self._refusal(error)
            return make_data(interest.name, encode(reply))

        self._endpoint.serve(name, answer)

    def _hello(self, parameters: bytes, face: Face) -> Hello:
        return Hello(_common_version(parameters), self._challenges[face], self._me.identity.certs)

    async def _say_hello(self, step: Name, interest: Interest, face: Face) -> Data:
        hello = Hello(_common_version(interest.parameters), bytes(16), self._me.identity.certs)
        return make_data(interest.name, encode(hello), self._me)

    async def _answer_sealed(self, step: Name, interest: Interest, face: Face) -> Data | None:
        try:
            handshake = decode(interest.parameters, SealedHandshake)
            key_for = partial(self._me.key.message_key, PublicKey(handshake.key), handshake.salt)
            message = unseal(key_for(b"knock"), handshake.sealed)
        except LidcError:
            return None
        try:
            handler = self._link_back if step == LINK else self._admission.join
            welcome = self._version_refusal(message) or handler(message, handshake.salt)
        except LidcError as error:
            welcome = self._refusal(error)
        return make_data(interest.name, seal(key_for(b"welcome"), encode(welcome), self._host), self._me)

    def _refusal(self, error: LidcError) -> Welcome:
        self._audit.refusal("a connection", str(error))
        return Welcome(PROTOCOL_VERSION, str(error)[:1000])

    def _version_refusal(self, parameters: bytes) -> Welcome | None:
        version = decode(parameters, Versioned).v
        if version == PROTOCOL_VERSION:
            return None
        self._audit.refusal("a connection", upgrade_advice("the dialler", version))
        advice = upgrade_advice(self._me.principal, PROTOCOL_VERSION, version)
        return Welcome(_common_version(parameters), advice)

    def _member(self, link: Link, challenge: bytes) -> Identity:
        verify_chain(link.certs).key.verify(link.proof, challenge_text(challenge, self._me.key.public.der))
        self._view.check_not_blocked(verify_chain(link.certs).principal.org)
        if not self._gossip.left:
            self._gossip.learn(link.introductions)
        return self._view.keyring.member(link.certs, self._host.now())

    def _link_back(self, parameters: bytes, challenge: bytes) -> Welcome:
        """A link through NFD goes one way, so we make our own."""
        who = self._member(link := decode(parameters, Link), challenge)
        if self._gossip.left:
            raise LidcError("it has left the overlay")
        if link.lane == "control" and who.principal.role == "agent" and who.principal != self._me.principal:
            self._links.dial_back(who.principal, partial(self._gossip.sync_with, who))
        return Welcome(PROTOCOL_VERSION)

    def _link(self, parameters: bytes, face: Face) -> Welcome:
        who = self._member(link := decode(parameters, Link), self._challenges[face])
        peer = who.principal
        if link.lane == "command" and peer.role in ("agent", "user"):
            _count(self._command_links, who, face, MAX_COMMAND_LINKS_PER_ORG, "programs connected")
            face.scope, face.wide, face.party = Scope.USER, True, party_of(peer, self._me.principal)
        elif peer.role != "agent" or peer == self._me.principal:
            raise Untrusted(f"{peer} may not link to this agent")
        elif self._gossip.left:
            raise LidcError("it has left the overlay")
        else:
            _count(self._agent_links, who, face, MAX_AGENT_LINKS_PER_ORG, "links to this agent")
            self._links.add(peer, link.lane, face)
            if self._view.layout.flat or peer not in self._view.clusters:
                self._gossip.sync_with(who)
        self._forget(face)
        told = peer.role == "user" and peer.org == self._view.org and face.uid is None
        ours = (
            c
            for other, c in self._view.clusters.items()
            if other.org == peer.org and not self._view.has_gone(other)
        )
        addresses = (address for cluster in ours for address in cluster.profile.addresses[:2]) if told else ()
        return Welcome(PROTOCOL_VERSION, addresses=tuple(islice(addresses, MAX_TOLD_ADDRESSES)))


def _common_version(parameters: bytes) -> int:
    """An older dialler cannot read a newer handshake. We answer in its version, so that it can show our refusal."""
    try:
        return min(decode(parameters, Versioned).v, PROTOCOL_VERSION)
    except Malformed:
        return PROTOCOL_VERSION


def _count(links: dict[Org, dict[Face, Identity]], who: Identity, face: Face, most: int, what: str) -> None:
    faces = links.setdefault(who.principal.org, {})
    if len(faces) >= most:
        raise LidcError(f"{who.principal.org.name} already has {most} {what}, which is the limit")
    faces[face] = who
    face.on_close.append(faces.__delitem__)
